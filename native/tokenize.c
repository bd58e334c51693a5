/* A sentence to token ids, by CLIP's or Gemma's byte-pair encoding: docs/bundle.md, "A text". */
#include "text.h"

#define MOST_CHARACTERS 10000
#define MOST_MENDED 77 /* a text's first words. Later ones are past the last token */
#define END_OF_WORD 256 /* added to the id of a word's last byte */
#define CAPITAL_SIGMA 0x3A3
#define FINAL_SIGMA 0x3C2
#define SMALL_SIGMA 0x3C3
#define LOW_BAR 0x2581 /* Gemma's space */

enum { OTHER, LETTER, NUMBER, SPACE };

/* A token, with the rank and the id of its merge with the next one. */
typedef struct {
    uint32_t id, rank, merged;
} piece;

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
static size_t replace_characters(const cd_text *text, const uint8_t *at, uint32_t *points) {
    bool trims = text->flags & CD_TIDIES_SPACES;
    size_t count = 0;
    for (int read = 0; *at && read < MOST_CHARACTERS;) {
        uint32_t point = next_point(&at);
        if (trims && read == 0 && class_of(text, point) == SPACE) continue;
        read++;
        size_t row = rank(text->replaced, text->replacements, 4, point);
        const uint32_t *entry = row ? text->replaced + 4 * (row - 1) : NULL;
        if (!entry || entry[0] != point || point == CAPITAL_SIGMA) points[count++] = point;
        else
            for (int i = 1; i < 4 && entry[i]; i++) points[count++] = entry[i] & 0x1FFFFF;
    }
    return count;
}

/* Sigma alone has a lower case that depends on its neighbours. */
static void lower_sigmas(const cd_text *text, uint32_t *points, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (points[i] != CAPITAL_SIGMA) continue;
        bool follows = i > 0 && class_of(text, points[i - 1]) == LETTER;
        bool goes_on = i + 1 < count && class_of(text, points[i + 1]) == LETTER;
        points[i] = follows && !goes_on ? FINAL_SIGMA : SMALL_SIGMA;
    }
}

/* One space for each run of white space, and none at the ends. */
static size_t tidy_spaces(const cd_text *text, uint32_t *points, size_t count) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (class_of(text, points[i]) != SPACE) points[kept++] = points[i];
        else if (kept && points[kept - 1] != ' ') points[kept++] = ' ';
    }
    return kept - (kept && points[kept - 1] == ' ');
}

static size_t clean(const cd_text *text, const char *utf8, uint32_t *points) {
    size_t count = replace_characters(text, (const uint8_t *)utf8, points);
    if (text->flags & CD_LOWERS) lower_sigmas(text, points, count);
    return text->flags & CD_TIDIES_SPACES ? tidy_spaces(text, points, count) : count;
}

/* Copy `points` to `mended`, with the typos mended. Each may add a point. Returns their number. */
static size_t mend(const cd_text *text, const uint32_t *points, size_t count, uint32_t *mended) {
    size_t length = 0, words = text->words.size ? 0 : MOST_MENDED;
    for (size_t at = 0; at < count;) {
        size_t span = 0;
        while (words < MOST_MENDED && at + span < count &&
               class_of(text, points[at + span]) == LETTER)
            span++;
        if (!span) mended[length++] = points[at++];
        else length += cd_mend_word(text->words, points + at, span, mended + length), words++;
        at += span;
    }
    return length;
}

/* Note in the first of two pieces what they merge to. Its rank is CD_NO_TOKEN if they do not. */
static void find_merge(const cd_text *text, piece *pair) {
    uint32_t left = pair[0].id, right = pair[1].id;
    pair->rank = CD_NO_TOKEN;
    if (text->version == 1) {
        uint32_t key = left << 16 | right;
        size_t at = rank(text->pairs, text->merges, 1, key);
        if (at && text->pairs[at - 1] == key) pair->rank = pair->merged = text->merged[at - 1];
        return;
    }
    size_t first = left ? rank(text->pairs, text->merges, 4, left - 1) : 0;
    const uint32_t *rows = text->pairs + 4 * first;
    size_t at = rank(rows + 1, rank(rows, text->merges - first, 4, left), 4, right);
    const uint32_t *row = at ? rows + 4 * (at - 1) : NULL;
    if (row && row[1] == right) pair->rank = row[2], pair->merged = row[3];
}

/* Join the best-ranked pair, the leftmost of equals, until no pair merges. */
static size_t merge(const cd_text *text, piece *pieces, size_t count) {
    for (size_t i = 0; i + 1 < count; i++) find_merge(text, pieces + i);
    while (count > 1) {
        size_t best = 0;
        uint32_t lowest = CD_NO_TOKEN;
        for (size_t i = 0; i + 1 < count; i++)
            if (pieces[i].rank < lowest) best = i, lowest = pieces[i].rank;
        if (lowest == CD_NO_TOKEN) break;
        pieces[best].id = pieces[best].merged;
        count--;
        memmove(pieces + best + 1, pieces + best + 2, (count - best - 1) * sizeof *pieces);
        if (best > 0) find_merge(text, pieces + best - 1);
        if (best + 1 < count) find_merge(text, pieces + best);
    }
    return count;
}

/* CLIP's vocabulary starts with the bytes that print, and goes on with those that do not. */
static uint32_t byte_id(const cd_text *text, uint32_t byte) {
    if (text->kind == CD_GEMMA) return text->byte_ids[byte];
    if (byte <= 32) return 188 + byte;
    if (byte <= 126) return byte - 33;
    if (byte <= 160) return 221 + byte - 127;
    return byte == 173 ? 255 : byte < 173 ? 94 + byte - 161 : 106 + byte - 174;
}

/* A piece for each UTF-8 byte of a code point. Returns their number. */
static size_t spell(const cd_text *text, uint32_t point, piece *pieces) {
    size_t length = 0;
    int more = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
    uint32_t first = more ? (0xFF80u >> more & 0xFF) | point >> 6 * more : point;
    pieces[length++].id = byte_id(text, first);
    while (more--) pieces[length++].id = byte_id(text, 0x80 | (point >> 6 * more & 0x3F));
    return length;
}

/* ---- CLIP ---- */

static uint32_t ascii_lower(uint32_t point) { return point - 'A' < 26 ? point + 32 : point; }

/* A word is a contraction's ending, a run of letters, one digit, or a run of anything else. */
static size_t word_length(const cd_text *text, const uint32_t *points, size_t count) {
    static const char *const endings[] = {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"};
    for (size_t e = 0; e < sizeof endings / sizeof *endings; e++) {
        size_t i = 0;
        while (endings[e][i] && i < count && ascii_lower(points[i]) == (uint32_t)endings[e][i]) i++;
        if (!endings[e][i]) return i;
    }
    int kind = class_of(text, points[0]);
    size_t length = 1;
    while (kind != NUMBER && length < count && class_of(text, points[length]) == kind) length++;
    return length;
}

/* Spell the first word as `*spelt` pieces. Returns the number of points that it took. */
static size_t clip_word(const cd_text *text, const uint32_t *points, size_t count, piece *pieces,
                        size_t *spelt) {
    size_t span = word_length(text, points, count);
    if (class_of(text, points[0]) == SPACE) return span;
    for (size_t i = 0; i < span; i++) *spelt += spell(text, points[i], pieces + *spelt);
    pieces[*spelt - 1].id += END_OF_WORD;
    return span;
}

/* ---- Gemma ---- */

/* The record of the longest added token that `points` start with, or NULL. */
static const uint32_t *added_token(const cd_text *text, const uint32_t *points, size_t count) {
    for (size_t at = 0; at < text->added_size; at += 2 + text->added[at + 1]) {
        const uint32_t *record = text->added + at;
        if (record[2] == points[0] && record[1] <= count &&
            !memcmp(record + 2, points, record[1] * sizeof *points))
            return record;
    }
    return NULL;
}

/* As clip_word. Gemma's word is an added token, or all the text up to the next one. */
static size_t gemma_word(const cd_text *text, const uint32_t *points, size_t count, piece *pieces,
                         size_t *spelt) {
    const uint32_t *record = added_token(text, points, count);
    if (record) {
        pieces[(*spelt)++].id = record[0];
        return record[1];
    }
    size_t span = 0;
    for (; span < count && !added_token(text, points + span, count - span); span++) {
        uint32_t point = points[span] == ' ' ? LOW_BAR : points[span];
        size_t row = rank(text->character_ids, text->characters, 2, point);
        const uint32_t *entry = row ? text->character_ids + 2 * (row - 1) : NULL;
        if (entry && entry[0] == point) pieces[(*spelt)++].id = entry[1];
        else *spelt += spell(text, point, pieces + *spelt);
    }
    return span;
}

/* ---- Both ---- */

static int fill_ids(const cd_text *text, const uint32_t *points, size_t count, piece *pieces,
                    int32_t *ids) {
    size_t length = 0, room = text->length - 1;
    if (text->start != CD_NO_TOKEN) ids[length++] = (int32_t)text->start;
    for (size_t at = 0; at < count && length < room;) {
        size_t spelt = 0;
        at += (text->kind == CD_GEMMA ? gemma_word : clip_word)(text, points + at, count - at,
                                                                pieces, &spelt);
        size_t left = merge(text, pieces, spelt);
        for (size_t i = 0; i < left && length < room; i++) ids[length++] = (int32_t)pieces[i].id;
    }
    ids[length++] = (int32_t)text->end;
    for (size_t i = length; i < text->length; i++) ids[i] = (int32_t)text->pad;
    return (int)length;
}

int cd_tokenize(const cd_text *text, const char *utf8, int32_t *ids) {
    size_t bytes = strlen(utf8), most = 3 * (bytes < MOST_CHARACTERS ? bytes : MOST_CHARACTERS);
    uint32_t *points = cd_allocate(most, sizeof *points);
    uint32_t *mended = cd_allocate(most + MOST_MENDED, sizeof *mended);
    piece *pieces = cd_allocate(4 * (most + MOST_MENDED), sizeof *pieces);
    int length = -1;
    if (points && mended && pieces) {
        size_t count = mend(text, points, clean(text, utf8, points), mended);
        length = fill_ids(text, mended, count, pieces, ids);
    }
    free(points);
    free(mended);
    free(pieces);
    return length;
}
