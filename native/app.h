/* What the files behind clipdiet_app.h share. */
#ifndef CLIPDIET_APP_INTERNAL_H
#define CLIPDIET_APP_INTERNAL_H

#include "internal.h"

#include <pthread.h>

#include "clipdiet_app.h"

/* The files of an .mlpackage. */
#define CD_CORE_ML_MODEL "Data/com.apple.CoreML/model.mlmodel"
#define CD_CORE_ML_WEIGHTS "Data/com.apple.CoreML/weights/weight.bin"

/* ---- error.c ---- */

/* Set the text of cd_error, as printf would write it, and return `status`. */
__attribute__((format(printf, 2, 3))) cd_status cd_fail(cd_status status, const char *format, ...);
/* Pass on the status of a call that sets no such text. A failure gets one that names `subject`. */
cd_status cd_about(cd_status status, const char *subject);

#define CD_REQUIRE(pointer)                                                                        \
    do {                                                                                           \
        if (!(pointer)) return cd_fail(CD_INVALID, "%s: %s is NULL", __func__, #pointer);          \
    } while (0)

/* ---- json.c ---- */

/* The text of one value. `at` is NULL for one that is absent, null or malformed. */
typedef struct {
    const char *at, *end;
} cd_json;

/* The value that `bytes` start with. Whatever follows it is ignored. */
cd_json cd_json_parse(cd_bytes bytes);
cd_json cd_json_get(cd_json object, const char *key);
/* Whether the key is there, even with a null. */
bool cd_json_has(cd_json object, const char *key);
/* Take the first item off `*array`. Returns false if it has none, or is no array. */
bool cd_json_next(cd_json *array, cd_json *item);
size_t cd_json_count(cd_json array);
/* Whether the value is the string `text`, which needs no escapes. */
bool cd_json_is(cd_json value, const char *text);
bool cd_json_true(cd_json value);
/* These two return false unless it is such a number, from `least` to `most`. */
bool cd_json_number(cd_json value, double least, double most, double *number);
bool cd_json_int(cd_json value, int least, int most, int *number);
/* A string as UTF-8, from malloc. NULL if it is no string. */
char *cd_json_string(cd_json value);

/* ---- sha256.c ---- */

void cd_sha256(cd_bytes bytes, uint8_t digest[32]);

/* ---- picture.c ---- */

/* Gives CD_INVALID, with the cause, unless `picture` is one. */
cd_status cd_check_picture(cd_picture picture);
/* Resize one box of a picture that has been checked to RGB [size, size, 3]. */
cd_status cd_resize_box(cd_filter filter, cd_picture picture, cd_box box, uint8_t *out, int size);

/* ---- network.c ---- */

#define CD_MOST_PORTS 3

/* An input or output. The real value is (integer - zero_point) * scale. */
typedef struct {
    const char *name;
    cd_type type;
    int64_t shape[4];
    size_t rank, count;
    double scale;
    int zero_point;
} cd_port;

/* A tower or a classifier, in its runtime. */
typedef struct {
    cd_port inputs[CD_MOST_PORTS], outputs[CD_MOST_PORTS];
    size_t input_count, output_count;
    int image_size;
    cd_filter image_filter;
    cd_runtime runtime;
    void *loaded;
    bool is_loaded;
    pthread_mutex_t turn;
} cd_network;

/* Read a port that has to be called `name`, which must outlast it. */
bool cd_read_port(cd_json fields, const char *name, cd_port *port);
/* Give a network its one input, by the `image_size` and `image_filter` of a manifest or card. */
bool cd_read_image_input(cd_json fields, cd_network *network);
cd_status cd_check_runtime(cd_runtime runtime);
cd_status cd_network_load(cd_network *network, cd_runtime runtime, const char *path,
                          const char *fingerprint);
void cd_network_unload(cd_network *network);
/* The numbers of all outputs together. */
size_t cd_network_steps(const cd_network *network);
/* Fill `steps` with one output after the other, each in steps from its zero point. */
cd_status cd_network_run(cd_network *network, void *const *inputs, float *steps);
cd_status cd_network_run_on_box(cd_network *network, cd_picture picture, cd_box box, float *steps);

/* ---- manifest.c ---- */

struct cd_bundle {
    char *folder;
    cd_bytes manifest_text;
    cd_json manifest;
    char *space, *image_tower, *text_tower;
    size_t dim;
    bool of_teacher; /* whether the image tower is the teacher's own */
    bool image_exact, text_exact;
    double lead; /* of its `score_scale`, or NAN if it states none */
    cd_network image, text;
    cd_text *tokenizer;
    cd_codebook *codebook;
    float *rivals; /* [rival_count, dim] */
    size_t rival_count;
};

/* Read manifest.json of `bundle->folder`, and fill the fields that come from it. */
cd_status cd_manifest_read(cd_bundle *bundle);
bool cd_manifest_lists(const cd_bundle *bundle, const char *name);
/* Map a file, if it has the manifest's checksum. With `bytes` NULL it is only checked. */
cd_status cd_manifest_map(const cd_bundle *bundle, const char *name, cd_bytes *bytes);

/* ---- relevance.c ---- */

#define CD_CANDIDATES 20 /* of the best hits are looked at */

typedef struct {
    const float *query, *mean; /* `mean` is that of photos, and NULL for a text */
    const float *best;         /* what the best hits' codes stand for, [best_count, dim] */
    size_t best_count;
    uint64_t items; /* how many photos were searched */
} cd_evidence;

/* Give each of `hits`, which are best first, its relevance. Returns the verdict. */
cd_match cd_weigh_hits(const cd_bundle *bundle, cd_evidence evidence, cd_hit *hits, size_t count);

/* ---- card.c ---- */

#define CD_STEPS_TO_LIMIT 64

/* How a frame is cut into tiles. A `region` or a tile without a width is absent. */
typedef struct {
    cd_box region;
    int tile_width, tile_height;
    double overlap;
    bool has_aspects;
    double tallest, usual, widest;
} cd_layout;

struct cd_classifier {
    char *path, *card_text, checksum[9];
    cd_json card;
    char **labels;
    size_t label_count;
    int good; /* the good class, or -1 */
    cd_layout layout;
    bool from_examples, strict, inspects;
    /* Of the leave-one-out trial: its rate, an example's tiles, and how many were tested. */
    double false_alarm_rate, example_tiles, tested;
    double limit;
    cd_network network; /* its outputs are the scores, and an inspector's defect and heat map */
};

/* Read the card in the file at `classifier->path`, and hold the file to its checksum. */
cd_status cd_card_read(cd_classifier *classifier);

/* ---- tiles.c ---- */

/* The tiles of a frame, row by row, from malloc. */
cd_status cd_cut_tiles(const cd_layout *layout, int width, int height, cd_box **tiles,
                       size_t *count);
/* The box around the peak of a tile's heat map [rows, columns]. */
cd_status cd_hot_box(const float *heat, size_t rows, size_t columns, cd_box tile, cd_box *box);

#endif
