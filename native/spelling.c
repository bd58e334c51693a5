/* Mend typos by a bundle's words.txt: docs/bundle.md, "A text". */
#include "text.h"

#define SHORTEST 4
#define LONGEST 24

/* Whether one letter left out, added or changed, or two swapped, turn `a` into `b`. */
static bool is_neighbour(const uint8_t *a, size_t a_size, const uint8_t *b, size_t b_size) {
    while (a_size && b_size && *a == *b) a++, b++, a_size--, b_size--;
    while (a_size && b_size && a[a_size - 1] == b[b_size - 1]) a_size--, b_size--;
    if (a_size == 2 && b_size == 2) return a[0] == b[1] && a[1] == b[0];
    return a_size <= 1 && b_size <= 1;
}

/* The first line of `words` that is a neighbour of `word`. None if `word` itself is a line. */
static cd_bytes likeliest(cd_bytes words, const uint8_t *word, size_t size) {
    cd_bytes found = {0};
    for (uint8_t *line = words.data, *end = line + words.size; line < end;) {
        uint8_t *stop = line;
        while (stop < end && *stop != '\n') stop++;
        size_t length = (size_t)(stop - line);
        if (length == size && !memcmp(line, word, size)) return (cd_bytes){0};
        bool is_near = length + 1 >= size && length <= size + 1;
        if (!found.data && is_near && is_neighbour(line, length, word, size))
            found = (cd_bytes){line, length};
        line = stop + (stop < end);
    }
    return found;
}

size_t cd_mend_word(cd_bytes words, const uint32_t *points, size_t count, uint32_t *mended) {
    uint8_t word[LONGEST];
    size_t plain = 0;
    for (; plain < count && plain < LONGEST && points[plain] - 'a' < 26; plain++)
        word[plain] = (uint8_t)points[plain];
    cd_bytes found = {0};
    if (plain == count && count >= SHORTEST) found = likeliest(words, word, count);
    if (!found.data) memcpy(mended, points, count * sizeof *points);
    for (size_t i = 0; i < found.size; i++) mended[i] = found.data[i];
    return found.data ? found.size : count;
}
