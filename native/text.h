/* The tables of tokenizer.bin, which text.c reads and tokenize.c uses. */
#ifndef CLIPDIET_TEXT_H
#define CLIPDIET_TEXT_H

#include "internal.h"

#define CD_NO_TOKEN 0xFFFFFFFF

enum { CD_CLIP, CD_GEMMA };
enum { CD_LOWERS = 1, CD_TIDIES_SPACES = 2 };

struct cd_text {
    cd_bytes tables, embeddings;
    cd_bytes rows; /* each token's row of `embeddings`, or nothing if each has its own */
    cd_bytes words; /* words.txt, or nothing if typos stay */
    size_t width;
    uint32_t version, kind, flags, length, pad, start, end;
    uint32_t vocabulary, merges, classes, replacements, characters, added_size;
    /* Version 1: left << 16 | right, sorted. Version 2: [merges, 4] of left, right, rank, id. */
    const uint32_t *pairs;
    const uint16_t *merged; /* version 1: each pair's id, which is also its rank */
    const uint32_t *runs;   /* first code point << 2 | class, sorted */
    /* [replacements, 4]: a code point, then up to three that stand for it */
    const uint32_t *replaced;
    const uint32_t *character_ids; /* [characters, 2]: a code point and its id, sorted */
    const uint32_t *added;         /* for each, longest first: its id, length and code points */
    const uint32_t *byte_ids;      /* [256] */
};

/* Write a run of letters to `mended`, or the word of `words` that it is a typo of, which is at most
 * one longer. Returns the length. */
size_t cd_mend_word(cd_bytes words, const uint32_t *points, size_t count, uint32_t *mended);

#endif
