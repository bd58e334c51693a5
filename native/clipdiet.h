/* clipdiet in C99: all that an app needs around the two towers. See docs/c-library.md.
 *
 * clipdiet_app.h has fewer and larger calls, which most apps will prefer.
 *
 * Compile every .c file beside this header, and link with -lm -lpthread. The files that it reads
 * are little-endian, as every supported CPU is.
 */
#ifndef CLIPDIET_H
#define CLIPDIET_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    CD_OK = 0,
    CD_INVALID, /* an argument is wrong: a size, NaN, a negative or repeated id */
    CD_IO,      /* the system refused; errno says why */
    CD_DAMAGED, /* a file is cut short, fails its checksum or makes no sense */
    CD_VERSION, /* a file comes from a newer clipdiet */
    CD_MODEL,   /* the index holds vectors of another space or image tower */
    CD_EXISTS,  /* the folder for a new index already holds something */
    CD_MEMORY,
    CD_LENGTH,  /* a vector is much longer or shorter than those that the codebook was trained on */
    CD_RUNTIME, /* onnxruntime, or whichever runtime was given, has failed */
    CD_MISMATCH /* this device does not give the golden vectors */
} cd_status;

const char *cd_message(cd_status status);

/* ---- Pixels ---- */

/* Resize upright RGB (3 bytes a pixel) or RGBA (4, alpha ignored) to RGB [size, size, 3], with the
 * antialiased bicubic filter that most towers were trained on. `stride` is in bytes. */
cd_status cd_resize(const uint8_t *pixels, int width, int height, size_t stride, int channels,
                    uint8_t *out, int size);

/* The same with the filter that a bundle's manifest names as `image_filter`. */
typedef enum { CD_BICUBIC, CD_BILINEAR } cd_filter;
cd_status cd_resize_with(cd_filter filter, const uint8_t *pixels, int width, int height,
                         size_t stride, int channels, uint8_t *out, int size);

/* ---- Text ---- */

/* CLIP's number of ids. */
#define CD_CONTEXT 77

typedef struct cd_text cd_text;

/* Reads a bundle's tokenizer.bin and tokens.i8, and any token_rows.u16 and words.txt. Threads may
 * share the result. */
cd_status cd_text_open_any(const char *bundle, cd_text **text);
/* The same, for buffers of CD_CONTEXT: any text input but CLIP's own gives CD_VERSION. */
cd_status cd_text_open(const char *bundle, cd_text **text);
void cd_text_close(cd_text *text);
size_t cd_text_length(const cd_text *text);
size_t cd_text_width(const cd_text *text);

/* Token ids of UTF-8 text, padded to [cd_text_length()]. Returns their number, with the markers and
 * without the padding, or -1 if memory ran out. */
int cd_tokenize(const cd_text *text, const char *utf8, int32_t *ids);

/* The text tower's inputs: tokens [cd_text_length(), cd_text_width()], mask [cd_text_length()]. */
cd_status cd_text_inputs(const cd_text *text, const char *utf8, int8_t *tokens, uint8_t *mask);

/* A tower's output as a unit vector. `zero_point` is in manifest.json. */
void cd_unit_vector(const uint8_t *embedding, size_t dim, int zero_point, float *vector);

/* ---- Codebook ---- */

typedef struct cd_codebook cd_codebook;

/* Reads codebook.u8 and codebook.bin of a bundle or an index. May be shared between threads. */
cd_status cd_codebook_open(const char *folder, cd_codebook **codebook);
void cd_codebook_close(cd_codebook *codebook);
size_t cd_codebook_dim(const cd_codebook *codebook);
size_t cd_code_bytes(const cd_codebook *codebook);

/* A bundle's codebook takes unit vectors. A length that would ruin the code gives CD_LENGTH. */
cd_status cd_encode(const cd_codebook *codebook, const float *vector, size_t dim, uint8_t *code);

/* ---- Index ----
 * A handle belongs to one thread at a time. Any number of handles and processes, Python's too, may
 * use one index: writers take turns, and each call sees all that was committed before it.
 * The first search or change reads each segment against its checksum, and may give CD_DAMAGED. */

typedef struct cd_index cd_index;

/* The largest k of a search. */
#define CD_MOST_HITS 1000000

/* `origin.space` and `image.fingerprint` of manifest.json. Wherever one is taken, NULL skips the
 * check. */
typedef struct {
    const char *space;
    const char *image_tower;
} cd_model;

/* Zero means the default for every field. */
typedef struct {
    const cd_model *model;
    const int64_t *allowed; /* if not NULL, only these ids are returned */
    size_t allowed_count;
    size_t shortlist; /* how many items the scan passes on to be scored in full */
    double probe;     /* the share of a large gallery's partitions that is read */
    int threads;
} cd_search_options;

cd_status cd_index_create(const char *folder, const cd_codebook *codebook, const cd_model *model,
                          cd_index **index);
cd_status cd_index_open(const char *folder, cd_index **index);
void cd_index_close(cd_index *index);
cd_status cd_index_count(cd_index *index, uint64_t *count);
/* All ids, rising, in memory that the caller gives to free(). */
cd_status cd_index_ids(cd_index *index, int64_t **ids, size_t *count);

/* Add or replace vectors [count, dim]. The change is whole, and on disk when it returns. */
cd_status cd_index_add(cd_index *index, const int64_t *ids, const float *vectors, size_t count,
                       size_t dim, const cd_model *model);

/* Ids that are not in the index are passed over. */
cd_status cd_index_remove(cd_index *index, const int64_t *ids, size_t count);

/* Rewrite the files that still hold the codes of removed items. */
cd_status cd_index_compact(cd_index *index);

/* Fills scores and ids [count, k], best first. Empty places get -INFINITY and -1. `options` may be
 * NULL. */
cd_status cd_index_search(cd_index *index, const float *queries, size_t count, size_t dim, size_t k,
                          const cd_search_options *options, float *scores, int64_t *ids);

#ifdef __cplusplus
}
#endif

#endif
