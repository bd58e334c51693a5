/* Photo search and classification in a few calls, over those of clipdiet.h. See docs/c-library.md.
 *
 * Sizes, scales and labels all come from the model's own files. Threads may share every handle. A
 * call that opens one sets it to NULL if it fails, and closing NULL does nothing.
 */
#ifndef CLIPDIET_APP_H
#define CLIPDIET_APP_H

#include <stdbool.h>

#include "clipdiet.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Why this thread's last call of this header failed, with the file or the value at fault. */
const char *cd_error(void);

/* ---- Pictures ---- */

/* A picture with alpha is put over white. */
typedef enum { CD_RGB, CD_BGR, CD_GREY, CD_RGBA, CD_RGBA_PREMULTIPLIED } cd_pixel_format;

/* Upright sRGB pixels of any size, with a byte a channel. */
typedef struct {
    const uint8_t *pixels;
    int width, height;
    cd_pixel_format format;
    size_t stride; /* bytes from one row to the next, or 0 if rows have no padding */
} cd_picture;

/* The bytes that `picture.pixels` has to hold, or 0 if its other fields describe no picture. */
size_t cd_picture_bytes(cd_picture picture);

/* ---- Runtimes ----
 * clipdiet_onnx.h gives one for onnxruntime. For LiteRT, Core ML or an NPU's own, fill one in. */

typedef enum { CD_UINT8, CD_INT8, CD_FLOAT32 } cd_type;

typedef struct {
    const char *name;
    cd_type type;
    const int64_t *shape;
    size_t rank;
    void *data;
    size_t bytes;
} cd_tensor;

/* A runtime of all zeros runs nothing: a model opens and is checked without its networks. */
typedef struct {
    const char *format;       /* the suffix of its files: "onnx", "tflite" or "mlpackage" */
    const char *compiled_for; /* a device, whose compiled files are loaded if the model has them */
    bool real_outputs;        /* whether it fills CD_FLOAT32 outputs, as Core ML does */
    bool exact;               /* whether it rounds as the CPU kernels of onnxruntime and XNNPACK */
    void *context;            /* for `load`, which is called only while a model is being opened */
    /* `fingerprint` differs between networks, so it can name a cache. */
    cd_status (*load)(void *context, const char *path, const char *fingerprint, void **network);
    /* Fill the data of `outputs`. No two threads run one network at once. */
    cd_status (*run)(void *network, const cd_tensor *inputs, size_t input_count,
                     const cd_tensor *outputs, size_t output_count);
    void (*unload)(void *network);
} cd_runtime;

/* For a runtime to return from `load` or `run`: it makes `cause` the text of cd_error. */
cd_status cd_runtime_failed(const char *cause);

/* ---- A bundle ---- */

typedef struct cd_bundle cd_bundle;

/* Checks each file that it needs against the manifest, and loads both towers. */
cd_status cd_bundle_open(const char *folder, cd_runtime runtime, cd_bundle **bundle);
void cd_bundle_close(cd_bundle *bundle);
size_t cd_bundle_dim(const cd_bundle *bundle);

/* Each fills `vector` [cd_bundle_dim()] with a unit vector. */
cd_status cd_embed_picture(cd_bundle *bundle, cd_picture picture, float *vector);
cd_status cd_embed_text(cd_bundle *bundle, const char *utf8, float *vector);

/* Check the golden vectors, and give CD_MISMATCH if this device computes something else.
 * `lowest_cosine` may be NULL. It gets NAN if no tower was run. */
cd_status cd_bundle_check(cd_bundle *bundle, double *lowest_cosine);

/* ---- Photo search ---- */

typedef struct cd_photos cd_photos;

/* Give one of `text` and `picture`. */
typedef struct {
    const char *text;
    cd_picture picture;
    const int64_t *allowed; /* if not NULL, only these ids are found */
    size_t allowed_count;
} cd_query;

typedef struct {
    int64_t id;
    float score;     /* the cosine, as the stored code estimates it */
    float relevance; /* from 0 to 1, on one scale for all queries */
} cd_hit;

/* Whether the photos hold what was asked for. The nearest are hits in any case. */
typedef enum { CD_NO_MATCH, CD_UNSURE, CD_MATCH } cd_match;

typedef struct {
    size_t count;
    cd_match verdict;
} cd_found;

/* Open the index in `folder`, or create it there. One of another model gives CD_MODEL. `bundle` has
 * to stay open for as long as `photos` is. */
cd_status cd_photos_open(cd_bundle *bundle, const char *folder, cd_photos **photos);
void cd_photos_close(cd_photos *photos);

/* Add a photo, or replace the one that has this id. It is on disk when the call returns. */
cd_status cd_photos_add(cd_photos *photos, int64_t id, cd_picture picture);
/* Ids that are not there are passed over. */
cd_status cd_photos_remove(cd_photos *photos, const int64_t *ids, size_t count);
/* Fills the first `found->count` of `hits` [k], best first. */
cd_status cd_photos_search(cd_photos *photos, cd_query query, cd_hit *hits, size_t k,
                           cd_found *found);
/* All ids, rising, in memory that the caller gives to free(). */
cd_status cd_photos_list(cd_photos *photos, int64_t **ids, size_t *count);
/* Rewrite the files that still hold the codes of removed photos. */
cd_status cd_photos_compact(cd_photos *photos);

/* ---- Classification ---- */

typedef struct cd_classifier cd_classifier;

/* In pixels of the frame, from its top left. */
typedef struct {
    int x, y, width, height;
} cd_box;

typedef struct {
    const char *label; /* NULL for "none of these". It lasts as long as the classifier */
    float score;       /* the best class's share of a softmax over the classes and none */
    float defect;      /* higher is worse, and a frame passes up to cd_classifier_limit() */
    cd_box box;        /* where the frame differs most */
    cd_box tile;       /* the tile that decided */
} cd_verdict;

/* `file` is what `clipdiet classify --export` wrote, in the runtime's format. */
cd_status cd_classifier_open(const char *file, cd_runtime runtime, cd_classifier **classifier);
void cd_classifier_close(cd_classifier *classifier);
float cd_classifier_limit(const cd_classifier *classifier);

/* Judge a frame, with the region and the tiles that the classifier was made with. */
cd_status cd_classify(cd_classifier *classifier, cd_picture frame, cd_verdict *verdict);

/* As cd_bundle_check. It reads FILE.golden, which a kit has beside the classifier's file. */
cd_status cd_classifier_check(cd_classifier *classifier);

#ifdef __cplusplus
}
#endif

#endif
