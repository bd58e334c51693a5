/* CLIP's tokenizer from the tables of tokenizer.bin, and the token table. */
#include "internal.h"

#include <errno.h>

#define MOST_CHARACTERS 10000
#define END_OF_WORD 256 /* added to the id of a word's last byte */
#define NO_MERGE 0xFFFF
#define CAPITAL_SIGMA 0x3A3
#define FINAL_SIGMA 0x3C2

enum { OTHER, LETTER, NUMBER, SPACE };

struct cd_text {
    cd_bytes tables, embeddings;
    cd_bytes rows; /* each token's row of `embeddings`, or nothing if each has its own */
    size_t width;
    uint32_t vocabulary, merges, classes, replacements;
    const uint32_t *pairs;  /* left << 16 | right, sorted */
    const uint16_t *merged; /* each pair's id, which is also its rank */
    const uint32_t *runs;   /* first code point << 2 | class, sorted */
    /* [replacements, 4]: a code point, then up to three that stand for it */
    const uint32_t *replaced;
};

static size_t row_of(const cd_text *text, size_t id) {
    return text->rows.data ? ((const uint16_t *)text->rows.data)[id] : id;
}

static cd_status parse(cd_text *text) {
    const uint8_t *header = text->tables.data;
    if (text->tables.size < CD_ALIGNMENT || memcmp(header, "CDTOKENS", 8) ||
        !cd_sealed(text->tables))
        return CD_DAMAGED;
    if (cd_u32(header + 8) != 1) return CD_VERSION;
    cd_sections sections = {text->tables, CD_ALIGNMENT, false};
    text->vocabulary = cd_u32(header + 12);
    text->pairs = cd_take(&sections, text->merges = cd_u32(header + 16), 4);
    text->merged = cd_take(&sections, text->merges, 2);
    text->runs = cd_take(&sections, text->classes = cd_u32(header + 20), 4);
    text->replaced = cd_take(&sections, text->replacements = cd_u32(header + 24), 16);
    if (sections.failed || text->vocabulary < 514 || text->vocabulary >= NO_MERGE)
        return CD_DAMAGED;
    for (uint32_t i = 0; i < text->merges; i++)
        if (text->merged[i] >= text->vocabulary) return CD_DAMAGED;
    if (text->rows.data && text->rows.size != 2 * (size_t)text->vocabulary) return CD_DAMAGED;
    size_t rows = 0;
    for (uint32_t id = 0; id < text->vocabulary; id++)
        if (row_of(text, id) >= rows) rows = row_of(text, id) + 1;
    text->width = text->embeddings.size / rows;
    return text->embeddings.size % rows ? CD_DAMAGED : CD_OK;
}

cd_status cd_text_open(const char *bundle, cd_text **opened) {
    cd_text *text = calloc(1, sizeof *text);
    cd_status status = text ? cd_read_file(bundle, "tokenizer.bin", &text->tables) : CD_MEMORY;
    if (!status) status = cd_map_file(bundle, "tokens.i8", &text->embeddings);
    if (!status) {
        status = cd_read_file(bundle, "token_rows.u16", &text->rows);
        if (status == CD_IO && errno == ENOENT) status = CD_OK;
    }
    if (!status) status = parse(text);
    if (status) cd_text_close(text);
    *opened = status ? NULL : text;
    return status;
}

void cd_text_close(cd_text *text) {
    if (!text) return;
    free(text->tables.data);
    free(text->rows.data);
    cd_unmap(text->embeddings);
    free(text);
}

size_t cd_text_width(const cd_text *text) { return text->width; }

/* How many of `count` sorted keys, `stride` apart, are at most `key`. */
static size_t rank(const uint32_t *keys, size_t count, size_t stride, uint32_t key) {
    size_t low = 0;
    while (low < count) {
        size_t middle = low + (count - low) / 2;
        if (keys[middle * stride] <= key) low = middle + 1;
        else count = middle;
    }
    return low;
}

static int class_of(const cd_text *text, uint32_t point) {
    size_t at = rank(text->runs, text->classes, 1, point << 2 | 3);
    return at ? (int)(text->runs[at - 1] & 3) : OTHER;
}

/* The next code point. Bytes that are not UTF-8 become U+FFFD. */
static uint32_t next_point(const uint8_t **at) {
    static const uint32_t least[] = {0, 0x80, 0x800, 0x10000};
    uint32_t point = *(*at)++;
    if (point < 0x80) return point;
    if (point < 0xC2 || point > 0xF4) return 0xFFFD;
    int more = point >= 0xF0 ? 3 : point >= 0xE0 ? 2 : 1;
    point &= 0x3Fu >> more;
    for (int i = 0; i < more; i++) {
        if ((**at & 0xC0) != 0x80) return 0xFFFD;
        point = point << 6 | (*(*at)++ & 0x3F);
    }
    return point < least[more] || point > 0x10FFFF || point >> 11 == 0x1B ? 0xFFFD : point;
}

/* Lower case, straight quotes and the like, a character at a time. Returns the number of points. */
static size_t clean(const cd_text *text, const uint8_t *at, uint32_t *points) {
    size_t count = 0;
    for (int read = 0; *at && read < MOST_CHARACTERS;) {
        uint32_t point = next_point(&at);
        if (read == 0 && class_of(text, point) == SPACE) continue;
        read++;
        if (point == CAPITAL_SIGMA && count && class_of(text, points[count - 1]) == LETTER) {
            const uint8_t *after = at;
            if (!*after || class_of(text, next_point(&after)) != LETTER) point = FINAL_SIGMA;
        }
        size_t row = rank(text->replaced, text->replacements, 4, point);
        const uint32_t *entry = row ? text->replaced + 4 * (row - 1) : NULL;
        if (!entry || entry[0] != point) points[count++] = point;
        else
            for (int i = 1; i < 4 && entry[i]; i++) points[count++] = entry[i] & 0x1FFFFF;
    }
    return count;
}

/* A word is a contraction's ending, a run of letters, one digit, or a run of anything else. */
static size_t word_length(const cd_text *text, const uint32_t *points, size_t count) {
    static const char *const endings[] = {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"};
    for (size_t e = 0; e < sizeof endings / sizeof *endings; e++) {
        size_t i = 0;
        while (endings[e][i] && i < count && points[i] == (uint32_t)endings[e][i]) i++;
        if (!endings[e][i]) return i;
    }
    int kind = class_of(text, points[0]);
    size_t length = 1;
    while (kind != NUMBER && length < count && class_of(text, points[length]) == kind) length++;
    return length;
}

/* The vocabulary starts with the bytes that print, and goes on with those that do not. */
static uint16_t byte_id(uint32_t byte) {
    if (byte <= 32) return (uint16_t)(188 + byte);
    if (byte <= 126) return (uint16_t)(byte - 33);
    if (byte <= 160) return (uint16_t)(221 + byte - 127);
    return (uint16_t)(byte == 173 ? 255 : byte < 173 ? 94 + byte - 161 : 106 + byte - 174);
}

static size_t spell(const uint32_t *points, size_t count, uint16_t *ids) {
    size_t length = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t point = points[i];
        int more = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
        ids[length++] = byte_id(more ? (0xFF80u >> more & 0xFF) | point >> 6 * more : point);
        while (more--) ids[length++] = byte_id(0x80 | (point >> 6 * more & 0x3F));
    }
    ids[length - 1] += END_OF_WORD;
    return length;
}

static uint16_t merge_of(const cd_text *text, uint16_t left, uint16_t right) {
    uint32_t pair = (uint32_t)left << 16 | right;
    size_t at = rank(text->pairs, text->merges, 1, pair);
    return at && text->pairs[at - 1] == pair ? text->merged[at - 1] : NO_MERGE;
}

/* Join the best-ranked pair wherever it stands, until no pair is in the vocabulary. */
static size_t merge(const cd_text *text, uint16_t *ids, size_t count) {
    for (;;) {
        uint16_t best = NO_MERGE, left = 0, right = 0;
        for (size_t i = 0; i + 1 < count; i++) {
            uint16_t merged = merge_of(text, ids[i], ids[i + 1]);
            if (merged < best) best = merged, left = ids[i], right = ids[i + 1];
        }
        if (best == NO_MERGE) return count;
        size_t kept = 0;
        for (size_t i = 0; i < count; i++) {
            bool joins = i + 1 < count && ids[i] == left && ids[i + 1] == right;
            ids[kept++] = joins ? best : ids[i];
            i += joins;
        }
        count = kept;
    }
}

int cd_tokenize(const cd_text *text, const char *utf8, int32_t ids[CD_CONTEXT]) {
    size_t bytes = strlen(utf8), most = 3 * (bytes < MOST_CHARACTERS ? bytes : MOST_CHARACTERS);
    uint32_t *points = cd_allocate(most, sizeof *points);
    uint16_t *word = cd_allocate(4 * most, sizeof *word);
    int length = -1;
    if (points && word) {
        size_t count = clean(text, (const uint8_t *)utf8, points);
        memset(ids, 0, CD_CONTEXT * sizeof *ids);
        ids[0] = (int32_t)text->vocabulary - 2;
        length = 1;
        for (size_t at = 0, span; at < count && length < CD_CONTEXT - 1; at += span) {
            span = word_length(text, points + at, count - at);
            if (class_of(text, points[at]) == SPACE) continue;
            size_t pieces = merge(text, word, spell(points + at, span, word));
            for (size_t i = 0; i < pieces && length < CD_CONTEXT - 1; i++) ids[length++] = word[i];
        }
        ids[length++] = (int32_t)text->vocabulary - 1;
    }
    free(points);
    free(word);
    return length;
}

cd_status cd_text_inputs(const cd_text *text, const char *utf8, int8_t *tokens, uint8_t *mask) {
    int32_t ids[CD_CONTEXT];
    int length = cd_tokenize(text, utf8, ids);
    if (length < 0) return CD_MEMORY;
    size_t width = text->width;
    for (int i = 0; i < CD_CONTEXT; i++) {
        memcpy(tokens + i * width, text->embeddings.data + row_of(text, ids[i]) * width, width);
        mask[i] = i < length;
    }
    return CD_OK;
}

void cd_unit_vector(const uint8_t *embedding, size_t dim, int zero_point, float *vector) {
    double squares = 0;
    for (size_t i = 0; i < dim; i++) {
        vector[i] = (float)(embedding[i] - zero_point);
        squares += vector[i] * vector[i];
    }
    for (size_t i = 0; squares && i < dim; i++) vector[i] /= (float)sqrt(squares);
}
