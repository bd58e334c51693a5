/* Hold a bundle or a classifier to its golden vectors, as clipdiet/devices/golden.py does. */
#include "app.h"

#include <stdio.h>

#define EXACT_COSINE 0.999
#define INEXACT_COSINE 0.98
#define MOST_STEPS 16 /* that a classifier's output may be off, in the mean */

static cd_status mismatch(const char *fault) { return cd_fail(CD_MISMATCH, "%s", fault); }

static cd_status damaged(const cd_bundle *bundle, const char *name) {
    return cd_fail(CD_DAMAGED, "%s: the bundle is damaged (golden/%s does not fit it)",
                   bundle->folder, name);
}

/* C reads no PNG, so a kit has the golden pixels once more, at half their size. */
static cd_status check_resize(const cd_bundle *bundle, cd_picture picture) {
    cd_bytes expected;
    if (!cd_manifest_lists(bundle, "golden/halved.u8")) return CD_OK;
    CD_TRY(cd_manifest_map(bundle, "golden/halved.u8", &expected));
    int size = (picture.width + 1) / 2;
    uint8_t *halved = cd_allocate(expected.size, 1);
    cd_status status = cd_about(halved ? CD_OK : CD_MEMORY, bundle->folder);
    if (!status && expected.size != 3 * (size_t)size * size) status = damaged(bundle, "halved.u8");
    cd_box whole = {0, 0, picture.width, picture.height};
    if (!status)
        status = cd_about(cd_resize_box(bundle->image.image_filter, picture, whole, halved, size),
                          bundle->folder);
    if (!status && memcmp(halved, expected.data, expected.size))
        status = mismatch("the picture resizes to other pixels");
    free(halved);
    cd_unmap(expected);
    return status;
}

static cd_status check_ids(const cd_bundle *bundle, const char *text, cd_json expected) {
    int32_t *ids = cd_allocate(cd_text_length(bundle->tokenizer), sizeof *ids);
    int count = ids ? cd_tokenize(bundle->tokenizer, text, ids) : -1, id;
    bool same = count >= 0 && cd_json_count(expected) == (size_t)count;
    cd_json item;
    for (int i = 0; same && cd_json_next(&expected, &item); i++)
        same = cd_json_int(item, 0, INT32_MAX, &id) && id == ids[i];
    free(ids);
    if (count < 0) return cd_about(CD_MEMORY, bundle->folder);
    return same ? CD_OK : mismatch("a sentence has other token ids");
}

/* Compare a unit vector with the tower's expected output, and lower `lowest` to their cosine. */
static cd_status check_embedding(const cd_bundle *bundle, const cd_network *tower, cd_json entry,
                                 const float *vector, double *lowest) {
    cd_json expected = cd_json_get(entry, "embedding"), item;
    double product = 0, squares = 0;
    for (size_t i = 0; i < bundle->dim; i++) {
        int stored;
        if (!cd_json_next(&expected, &item) || !cd_json_int(item, 0, 255, &stored))
            return damaged(bundle, "expected.json");
        double step = stored - tower->outputs[0].zero_point;
        product += step * vector[i], squares += step * step;
    }
    double cosine = squares ? fmin(product / sqrt(squares), 1) : 0;
    bool of_image = tower == &bundle->image;
    bool exact = tower->runtime.exact && (of_image ? bundle->image_exact : bundle->text_exact);
    double least = exact ? EXACT_COSINE : INEXACT_COSINE;
    *lowest = fmin(*lowest, cosine);
    if (cosine >= least) return CD_OK;
    return cd_fail(CD_MISMATCH, "the %s tower's cosine is %.4f, below %g",
                   of_image ? "image" : "text", cosine, least);
}

/* It takes the cleaned text, since C leaves out Python's rarer repairs. */
static cd_status check_sentence(cd_bundle *bundle, cd_json entry, float *vector, double *lowest) {
    char *text = cd_json_string(cd_json_get(entry, "cleaned"));
    if (!text) return damaged(bundle, "expected.json");
    cd_status status = check_ids(bundle, text, cd_json_get(entry, "ids"));
    if (!status && bundle->text.is_loaded && !(status = cd_embed_text(bundle, text, vector)))
        status = check_embedding(bundle, &bundle->text, entry, vector, lowest);
    free(text);
    return status;
}

static cd_status check_bundle(cd_bundle *bundle, cd_bytes pixels, cd_json expected, float *vector,
                              double *lowest) {
    cd_network *image = &bundle->image;
    cd_picture picture = {pixels.data, image->image_size, image->image_size, CD_RGB, 0};
    cd_json sentences = cd_json_get(expected, "sentences"), entry;
    if (pixels.size != image->inputs[0].count) return damaged(bundle, "pixels.u8");
    if (!cd_json_count(sentences)) return damaged(bundle, "expected.json");
    CD_TRY(check_resize(bundle, picture));
    if (image->is_loaded) {
        CD_TRY(cd_embed_picture(bundle, picture, vector));
        CD_TRY(check_embedding(bundle, image, cd_json_get(expected, "picture"), vector, lowest));
    }
    while (cd_json_next(&sentences, &entry)) CD_TRY(check_sentence(bundle, entry, vector, lowest));
    return CD_OK;
}

cd_status cd_bundle_check(cd_bundle *bundle, double *lowest_cosine) {
    CD_REQUIRE(bundle);
    cd_bytes pixels = {0}, expected = {0};
    double lowest = NAN;
    float *vector = cd_allocate(bundle->dim, sizeof *vector);
    cd_status status = cd_about(vector ? CD_OK : CD_MEMORY, bundle->folder);
    if (!status) status = cd_manifest_map(bundle, "golden/pixels.u8", &pixels);
    if (!status) status = cd_manifest_map(bundle, "golden/expected.json", &expected);
    if (!status) status = check_bundle(bundle, pixels, cd_json_parse(expected), vector, &lowest);
    if (lowest_cosine) *lowest_cosine = lowest;
    free(vector);
    cd_unmap(pixels);
    cd_unmap(expected);
    return status;
}

/* A card of version 1 or 2 has no golden outputs, so such a file only has to run. */
static cd_status check_outputs(const cd_classifier *classifier, const float *steps) {
    const cd_network *network = &classifier->network;
    for (const cd_port *port = network->outputs; port < network->outputs + network->output_count;
         steps += port++->count) {
        cd_json expected = cd_json_get(cd_json_get(classifier->card, "golden"), port->name), item;
        double off = 0, wanted;
        for (size_t i = 0; expected.at && i < port->count; i++) {
            if (!cd_json_next(&expected, &item) || !cd_json_number(item, -255, 255, &wanted))
                return cd_fail(CD_DAMAGED, "%s: damaged (its card has a wrong golden)",
                               classifier->path);
            off += fabs(rint(steps[i]) - wanted) / (double)port->count;
        }
        if (off > MOST_STEPS)
            return cd_fail(CD_MISMATCH, "its output %s is %.1f steps from the simulation's",
                           port->name, off);
    }
    return CD_OK;
}

cd_status cd_classifier_check(cd_classifier *classifier) {
    CD_REQUIRE(classifier);
    cd_network *network = &classifier->network;
    char path[CD_PATH + 8];
    cd_bytes pixels;
    snprintf(path, sizeof path, "%s.golden", classifier->path);
    CD_TRY(cd_about(cd_read_file(NULL, path, &pixels), path));
    float *steps = cd_allocate(cd_network_steps(network), sizeof *steps);
    void *input = pixels.data;
    cd_status status = cd_about(steps ? CD_OK : CD_MEMORY, path);
    if (pixels.size != network->inputs[0].count)
        status = cd_fail(CD_DAMAGED, "%s: damaged, or made for another classifier", path);
    if (!status && network->is_loaded && !(status = cd_network_run(network, &input, steps)))
        status = check_outputs(classifier, steps);
    free(steps);
    free(pixels.data);
    return status;
}
