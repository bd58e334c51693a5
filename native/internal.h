/* What the library's files share. Every .c file includes this first. */
#ifndef CLIPDIET_INTERNAL_H
#define CLIPDIET_INTERNAL_H

#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE 1
#endif
#ifndef _DARWIN_C_SOURCE
#define _DARWIN_C_SOURCE 1
#endif
#ifndef _FILE_OFFSET_BITS
#define _FILE_OFFSET_BITS 64
#endif

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "clipdiet.h"

#define CD_BLOCK 32
#define CD_RUN 32 /* blocks scanned between two looks at the candidates */
#define CD_ALIGNMENT 64
#define CD_MOST_SCAN_BYTES 16
#define CD_MOST_CODE_BYTES 256
#define CD_MOST_DIMS 8192
#define CD_MOST_SIDE (1 << 20) /* of a picture */
#define CD_PATH 4096

#define CD_TRY(call)                                                                               \
    do {                                                                                           \
        cd_status tried_ = (call);                                                                 \
        if (tried_ != CD_OK) return tried_;                                                        \
    } while (0)

static inline uint32_t cd_u32(const uint8_t *at) {
    uint32_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline uint64_t cd_u64(const uint8_t *at) {
    uint64_t value;
    memcpy(&value, at, sizeof value);
    return value;
}

static inline uint64_t cd_aligned(uint64_t size) {
    return (size + CD_ALIGNMENT - 1) / CD_ALIGNMENT * CD_ALIGNMENT;
}

static inline bool cd_bit(const uint8_t *bits, size_t at) {
    return bits && bits[at >> 3] >> (at & 7) & 1;
}

/* ---- bytes.c ---- */

typedef struct {
    uint8_t *data;
    size_t size;
} cd_bytes;

/* Successive arrays of a file, each at a multiple of 64 bytes. `failed` is set if one overruns. */
typedef struct {
    cd_bytes bytes;
    uint64_t offset;
    bool failed;
} cd_sections;

const void *cd_take(cd_sections *sections, uint64_t count, uint64_t item_size);
bool cd_finite(const float *values, size_t count);
float cd_dot(const float *a, const float *b, size_t count);
/* Scale to length 1, unless it is all zeros. */
void cd_normalise(float *vector, size_t count);
/* As malloc, but checked for overflow and never of size zero. */
void *cd_allocate(uint64_t count, uint64_t item_size);
/* As malloc, but on a cache line where the system has a call for that. */
void *cd_allocate_aligned(size_t size);

/* ---- checksum.c ---- */

uint32_t cd_crc32(uint32_t crc, const void *data, size_t size);
/* Whether cd_crc32 runs on instructions that this CPU has for it. */
bool cd_crc32_is_fast(void);
/* Whether the last four bytes are the CRC-32 of the others. */
bool cd_sealed(cd_bytes bytes);

/* ---- files.c ---- */

/* Wherever `folder` is NULL, `name` is a whole path. */
cd_status cd_path(char path[CD_PATH], const char *folder, const char *name);
/* Whether there is such a file. It leaves errno as it was. */
bool cd_holds(const char *folder, const char *name);
/* Close a file and return `status`, without overwriting the errno of what failed before. */
cd_status cd_close(int descriptor, cd_status status);
cd_status cd_read_file(const char *folder, const char *name, cd_bytes *bytes);
cd_status cd_map_file(const char *folder, const char *name, cd_bytes *bytes);
void cd_unmap(cd_bytes bytes);
cd_status cd_write_at(int descriptor, const void *data, size_t size, uint64_t offset);
cd_status cd_sync(int descriptor);
cd_status cd_sync_folder(const char *folder);
/* Write aside, sync, rename. */
cd_status cd_replace_file(const char *folder, const char *name, cd_bytes bytes);

/* ---- resize.c ---- */

typedef void (*cd_to_rgb)(const uint8_t *row, size_t width, uint8_t *rgb);

typedef struct {
    const uint8_t *pixels;
    int width, height;
    size_t stride, step; /* bytes between rows, and between the RGB pixels of one */
    cd_to_rgb convert;   /* NULL if the rows are RGB already */
} cd_rows;

cd_status cd_resize_rows(cd_filter filter, cd_rows rows, uint8_t *out, int size);

/* ---- codebook.c ---- */

typedef struct {
    uint32_t subspaces, slots, size; /* `size` centroids in each subspace: 16 or 256 */
    const uint32_t *bounds, *axes;
    const float *steps;
    const uint8_t *centroids; /* [slots, size] */
    float *real;              /* the same in real numbers */
    float *lengths;           /* each centroid's squared length, [subspaces, size] */
    bool trellis;
} cd_layer;

struct cd_codebook {
    cd_bytes centroids, transforms;
    uint32_t dim, axes;
    const int16_t *encoder, *decoder;
    const float *encoder_scales, *decoder_scales;
    cd_layer scan, fine;
    double shortest, longest; /* of the vectors that it can hold */
};

/* Takes over both buffers, which come from malloc, even if it fails. */
cd_status cd_codebook_parse(cd_bytes centroids, cd_bytes transforms, cd_codebook **codebook);

/* As cd_encode, by a codebook that may be a later generation of `first`, whose lengths count. */
cd_status cd_encode_by(const cd_codebook *first, const cd_codebook *codebook, const float *vector,
                       size_t dim, uint8_t *code);

/* The mean of the vectors that it was trained on, and the vector that a code stands for. */
void cd_codebook_mean(const cd_codebook *codebook, float *mean);
void cd_decode(const cd_codebook *codebook, const uint8_t *code, float *vector);

static inline size_t cd_scan_bytes(const cd_codebook *codebook) {
    return codebook->scan.subspaces / 2;
}

/* In a trellis-coded layer, the top bits of the bytes 1, 3 and 4 places before a byte give its
 * sign. A state holds the last four of them, the latest lowest. */
#define CD_STATES 16

static inline unsigned cd_negative(unsigned state) { return (state ^ state >> 2 ^ state >> 3) & 1; }

/* The same for the eight bytes of `word`, which follow those of `last`, in the top bit of each. */
static inline uint64_t cd_negatives(uint64_t word, uint64_t last) {
    return (word << 8 ^ word << 24 ^ word << 32) ^ (last >> 56 ^ last >> 40 ^ last >> 32);
}

/* ---- kernel_*.c: the hot loops, once for each kind of CPU ---- */

/* Candidates, each `score << 48 | ~place`, so that a larger key is better and no two are equal. */
typedef struct {
    uint64_t *keys;
    size_t count;
    uint16_t floor; /* lower scores are not kept */
} cd_candidates;

#define CD_LAST_PLACE 0xFFFFFFFFFFFFull

static inline uint64_t cd_key(uint16_t score, uint64_t place) {
    return (uint64_t)score << 48 | (CD_LAST_PLACE - place);
}

typedef struct {
    const char *name;
    /* out[v][r] = matrix[r] . vectors[v], for `count` vectors */
    void (*project)(const int16_t *matrix, size_t rows, size_t dim, const int16_t *vectors,
                    size_t count, int32_t *out);
    /* out[c] = sum over the slots s of weights[s] * (centroids[s][c] - 128) */
    void (*table)(const uint8_t *centroids, size_t slots, size_t size, const int16_t *weights,
                  int32_t *out);
    /* Append, in any order, the positions of up to CD_RUN blocks that reach the floor. `lut` is
     * [bytes, 2, 16], with entries up to 127. There is room for all. */
    void (*scan)(const uint8_t *codes, size_t blocks, size_t bytes, const uint8_t *lut,
                 uint64_t place, cd_candidates *candidates);
    /* The sum over j of +-tables[j][code[j]]. */
    int32_t (*look_up)(const int32_t *tables, const uint8_t *code, size_t bytes, bool trellis);
    /* The code of a vector's coordinates, which it uses up. */
    void (*quantize)(const cd_codebook *codebook, float *coordinates, uint8_t *code);
} cd_kernel;

int32_t cd_look_up(const int32_t *tables, const uint8_t *code, size_t bytes, bool trellis);
void cd_quantize_plainly(const cd_codebook *codebook, float *coordinates, uint8_t *code);
int32_t cd_look_up_avx2(const int32_t *tables, const uint8_t *code, size_t bytes, bool trellis);

extern const cd_kernel cd_portable;
/* Each is NULL unless this CPU can run it. */
const cd_kernel *cd_avx512(void);
const cd_kernel *cd_avx2(void);
const cd_kernel *cd_neon(void);
/* Those that it can run, from the fastest on, and then NULL. */
const cd_kernel *cd_kernel_at(size_t place);

static inline const cd_kernel *cd_fastest_kernel(void) { return cd_kernel_at(0); }

/* ---- search.c ---- */

typedef struct {
    uint32_t count, partitions;
    const int64_t *ids;
    const uint8_t *fine, *blocks, *centroids;
    const uint32_t *starts, *rows;
    const uint8_t *dead; /* a bit for each row, or NULL */
} cd_part;

/* Clamped, so that a damaged file cannot lead outside the arrays. */
static inline uint32_t cd_row_at(const cd_part *part, uint32_t position) {
    if (!part->partitions) return position;
    return part->rows[position] < part->count ? part->rows[position] : part->count - 1;
}

static inline const uint8_t *cd_scan_code(const cd_part *part, size_t bytes, uint32_t position) {
    return part->blocks + (size_t)(position / CD_BLOCK) * bytes * CD_BLOCK + position % CD_BLOCK;
}

typedef struct {
    const cd_codebook *codebook;
    const cd_kernel *kernel;
    const cd_part *parts;
    size_t part_count, k, shortlist, probes;
} cd_plan;

cd_status cd_search(const cd_plan *plan, const float *queries, size_t count, int threads,
                    float *scores, int64_t *ids);

/* ---- shortlist.c ---- */

typedef struct {
    uint32_t part, start, stop;
} cd_range;

/* Move the largest `keep` of `count` distinct keys to the front, with the least of them last. */
void cd_select(uint64_t *keys, size_t count, size_t keep);

/* The keys of the best `plan->shortlist` live rows in `ranges`. The caller frees `best->keys`. */
cd_status cd_shortlist(const cd_plan *plan, const cd_range *ranges, size_t range_count,
                       const uint8_t *lut, int threads, cd_candidates *best);

/* ---- threads.c ---- */

#define CD_MOST_THREADS 64

/* Run `work(context, i, count)` for each i below `count`, at once where threads can be had. */
cd_status cd_parallel(int count, cd_status (*work)(void *context, int i, int count), void *context);

#endif
