/* The index as the library holds it. docs/index-format.md gives the files. */
#ifndef CLIPDIET_INDEX_H
#define CLIPDIET_INDEX_H

#include "internal.h"

#define CD_JOURNAL "index.log"
#define CD_HEADER 36 /* of the journal */
#define CD_NAME 256  /* bytes for the space, and for the image tower */
#define CD_IDENTITY                                                                                \
    (2 * CD_NAME + 8) /* both names, the codebook's checksum, the number of segments */
#define CD_LISTED 16
#define CD_ENTRY 17 /* before its code */
#define CD_NO_SEGMENT 0xFFFFFFFFu
#define CD_FILE_NAME 64
/* The top bits of the journal's number, and of a segment's, say which codebook its codes are in. */
#define CD_GENERATION(number) ((uint32_t)((number) >> 48))
#define CD_MOST_GENERATIONS 32

typedef struct {
    uint32_t number;
    cd_codebook *codebook;
} cd_generation;

typedef struct {
    uint64_t number, dead_number;
    const cd_codebook *codebook;
    cd_bytes file;   /* mapped, or from malloc for the journal's own items */
    cd_bytes stored; /* the file of dead rows, if there is one */
    uint8_t *killed; /* a copy of those bits, made when the first of the others is set */
    uint32_t stored_dead, dead_count;
    bool verified; /* `file` has passed its checksum */
    cd_part part;
} cd_segment;

struct cd_index {
    char *folder;
    cd_codebook *codebook; /* the first generation, whose layout all share */
    cd_generation later[CD_MOST_GENERATIONS];
    cd_bytes journal;     /* the header and what it commits; empty when it has to be read again */
    cd_segment *segments; /* the `count` that the journal lists */
    size_t count;
    cd_segment tail; /* the items that only the journal has */
};

/* An id and its code, wherever that lies. `order` breaks ties between equal ids. */
typedef struct {
    int64_t id;
    size_t order;
    const uint8_t *scan, *fine; /* `scan` is NULL for a removal */
    size_t scan_stride;
} cd_item;

static inline size_t cd_bitmap_size(uint32_t rows) { return ((size_t)rows + 7) / 8; }

/* ---- segment.c ---- */

/* Sort by id, and keep the last in `order` of each. Returns how many are left. */
size_t cd_sort_items(cd_item *items, size_t count);
/* The file of a segment that holds the sorted items which are not removals. */
cd_status cd_segment_build(const cd_codebook *codebook, const cd_item *items, size_t count,
                           cd_bytes *file);
/* Point `part` into `file`. */
cd_status cd_segment_parse(const cd_codebook *codebook, cd_segment *segment);
/* Read all of the file against its checksum, and note the result in `verified`. */
cd_status cd_segment_verify(cd_segment *segment);
/* Whether `id` is alive in `part`, and its row. */
bool cd_part_find(const cd_part *part, int64_t id, uint32_t *row);
cd_status cd_segment_kill(cd_segment *segment, uint32_t row);
void cd_segment_name(char name[CD_FILE_NAME], uint64_t number, uint64_t dead_number);

/* ---- index_read.c ---- */

/* Catch up with what has been committed. */
cd_status cd_index_refresh(cd_index *index);
/* The same, for a caller that reads ids or codes: each segment is verified once. */
cd_status cd_index_refresh_and_verify(cd_index *index);
cd_status cd_index_check_model(const cd_index *index, const cd_model *model, bool image_tower_too);

/* ---- index_items.c: these two see the index as it was at the last refresh ---- */

uint64_t cd_index_live(cd_index *index);
/* The vector that the code of a live id stands for. */
cd_status cd_index_decode(cd_index *index, int64_t id, float *vector);

/* ---- index_write.c ---- */

/* As cd_index_add, for codes [count, code bytes] of the index's newest codebook. Without
 * `codes`, the ids are removed. */
cd_status cd_index_add_codes(cd_index *index, const int64_t *ids, const uint8_t *codes,
                             size_t count);

static inline cd_segment *cd_segment_at(cd_index *index, size_t slot) {
    return slot < index->count ? &index->segments[slot] : &index->tail;
}

#endif
