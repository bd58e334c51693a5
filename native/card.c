/* A classifier's card: the JSON in its file that gives its labels, settings and checksum.
 * clipdiet/runtime/card.py describes the fields. */
#include "app.h"

#include <stdio.h>
#include <sys/stat.h>

#define NEWEST 3
#define CARD_START "{\"format\": \"clipdiet-classifier\""
#define NO_CHECKSUM "00000000"
#define CHECKSUM_LENGTH (sizeof NO_CHECKSUM - 1)

static bool read_labels(cd_classifier *classifier) {
    cd_json labels = cd_json_get(classifier->card, "labels"), item,
            good = cd_json_get(classifier->card, "good");
    if (!(classifier->labels = calloc(cd_json_count(labels) + 1, sizeof(char *)))) return false;
    char *good_label = cd_json_string(good);
    bool sound = true;
    classifier->good = -1;
    while (sound && cd_json_next(&labels, &item)) {
        char *label = classifier->labels[classifier->label_count++] = cd_json_string(item);
        if ((sound = label != NULL) && good_label && classifier->good < 0 &&
            !strcmp(label, good_label))
            classifier->good = (int)classifier->label_count - 1;
    }
    free(good_label);
    return sound && classifier->label_count && (!good.at || classifier->good >= 0);
}

static bool read_region(cd_json region, cd_box *box) {
    return cd_json_int(cd_json_get(region, "x"), 0, CD_MOST_SIDE, &box->x) &&
           cd_json_int(cd_json_get(region, "y"), 0, CD_MOST_SIDE, &box->y) &&
           cd_json_int(cd_json_get(region, "width"), 1, CD_MOST_SIDE, &box->width) &&
           cd_json_int(cd_json_get(region, "height"), 1, CD_MOST_SIDE, &box->height);
}

static bool take_side(cd_json *array, int *side) {
    cd_json item;
    return cd_json_next(array, &item) && cd_json_int(item, 1, INT32_MAX, side);
}

static bool take_aspect(cd_json *array, double *aspect) {
    cd_json item;
    return cd_json_next(array, &item) && cd_json_number(item, 1e-9, 1e9, aspect);
}

static bool read_layout(cd_json fields, cd_layout *layout) {
    cd_json region = cd_json_get(fields, "region"), tile = cd_json_get(fields, "tile"),
            aspects = cd_json_get(fields, "aspects");
    layout->has_aspects = aspects.at != NULL;
    return cd_json_number(cd_json_get(fields, "overlap"), 0, 0.9, &layout->overlap) &&
           (!region.at || read_region(region, &layout->region)) &&
           (!tile.at ||
            (take_side(&tile, &layout->tile_width) && take_side(&tile, &layout->tile_height))) &&
           (!aspects.at ||
            (take_aspect(&aspects, &layout->tallest) && take_aspect(&aspects, &layout->usual) &&
             take_aspect(&aspects, &layout->widest)));
}

/* An inspector's limit rests on its good examples alone, and a sorter's on all. */
static bool read_trial(cd_json trial, cd_classifier *classifier) {
    cd_json rows = cd_json_get(trial, "confusion"), row, item;
    for (int at = 0, count; cd_json_next(&rows, &row); at++)
        while (cd_json_next(&row, &item)) {
            if (!cd_json_int(item, 0, INT32_MAX, &count)) return false;
            if (!classifier->inspects || at == classifier->good) classifier->tested += count;
        }
    classifier->from_examples = true;
    classifier->strict = cd_json_true(cd_json_get(trial, "strict"));
    return cd_json_number(cd_json_get(trial, "false_alarm_rate"), 1e-12, 1,
                          &classifier->false_alarm_rate) &&
           cd_json_number(cd_json_get(trial, "tiles"), 1, 1e9, &classifier->example_tiles);
}

static bool read_inspection(cd_json inspection, cd_classifier *classifier) {
    cd_port *defect = &classifier->network.outputs[1], *heat = &classifier->network.outputs[2];
    classifier->inspects = true;
    classifier->network.output_count = 3;
    return classifier->good >= 0 &&
           cd_json_number(cd_json_get(inspection, "limit"), 0, 4, &classifier->limit) &&
           cd_read_port(cd_json_get(inspection, "defect"), "defect", defect) &&
           defect->count == 1 &&
           cd_read_port(cd_json_get(inspection, "heatmap"), "heatmap", heat) && heat->rank <= 3;
}

static bool are_allowances(cd_json array) {
    int steps;
    for (cd_json item; cd_json_next(&array, &item);)
        if (!cd_json_int(item, -255, 255, &steps)) return false;
    return true;
}

/* Returns the field that is wrong, or NULL. */
static const char *read_fields(cd_classifier *classifier) {
    cd_json card = classifier->card, trial = cd_json_get(card, "trial"),
            inspection = cd_json_get(card, "inspection");
    cd_network *network = &classifier->network;
    classifier->limit = 1;
    network->output_count = 1;
    if (!read_labels(classifier)) return "labels or good";
    if (!cd_read_image_input(card, network)) return "image_size or image_filter";
    if (!cd_read_port(cd_json_get(card, "output"), "scores", network->outputs) ||
        network->outputs[0].count != classifier->label_count + 1)
        return "output";
    if (!read_layout(cd_json_get(card, "layout"), &classifier->layout)) return "layout";
    if (!are_allowances(cd_json_get(card, "allowances"))) return "allowances";
    if (inspection.at && !read_inspection(inspection, classifier)) return "inspection";
    return trial.at && !read_trial(trial, classifier) ? "trial" : NULL;
}

static cd_json find_card(cd_bytes file) {
    size_t length = sizeof CARD_START - 1;
    for (uint8_t *at = file.data, *end = at + file.size; (at = memchr(at, '{', (size_t)(end - at)));
         at++)
        if ((size_t)(end - at) >= length && !memcmp(at, CARD_START, length))
            return cd_json_parse((cd_bytes){at, (size_t)(end - at)});
    return (cd_json){0};
}

/* The file's CRC-32, with zeros in place of the one that its card may state. */
static uint32_t checksum_of(cd_bytes file, cd_json stated, cd_bytes weights) {
    bool is_stated = stated.at && stated.end - stated.at == CHECKSUM_LENGTH + 2;
    size_t before = is_stated ? (size_t)((const uint8_t *)stated.at + 1 - file.data) : file.size;
    uint32_t crc = cd_crc32(0, file.data, before);
    if (is_stated) {
        size_t after = before + CHECKSUM_LENGTH;
        crc = cd_crc32(cd_crc32(crc, NO_CHECKSUM, CHECKSUM_LENGTH), file.data + after,
                       file.size - after);
    }
    return cd_crc32(crc, weights.data, weights.size);
}

static cd_status parse(cd_classifier *classifier, cd_bytes file, cd_bytes weights) {
    const char *path = classifier->path;
    cd_json card = find_card(file), stated = cd_json_get(card, "checksum");
    int version;
    if (!card.at)
        return cd_fail(CD_DAMAGED,
                       "%s: damaged, or not a classifier that `clipdiet classify --export` wrote",
                       path);
    if (!cd_json_int(cd_json_get(card, "format_version"), 1, NEWEST, &version))
        return cd_fail(CD_VERSION, "%s: this library reads classifiers up to format version %d",
                       path, NEWEST);
    snprintf(classifier->checksum, sizeof classifier->checksum, "%08x",
             (unsigned)checksum_of(file, stated, weights));
    if (version > 1 && !cd_json_is(stated, classifier->checksum))
        return cd_fail(CD_DAMAGED, "%s: damaged, or changed since it was exported (wrong checksum)",
                       path);
    size_t size = (size_t)(card.end - card.at);
    if (!(classifier->card_text = malloc(size))) return cd_about(CD_MEMORY, path);
    memcpy(classifier->card_text, card.at, size);
    classifier->card = (cd_json){classifier->card_text, classifier->card_text + size};
    const char *wrong = read_fields(classifier);
    return wrong ? cd_fail(CD_DAMAGED, "%s: damaged (its card has a wrong %s)", path, wrong)
                 : CD_OK;
}

cd_status cd_card_read(cd_classifier *classifier) {
    const char *path = classifier->path;
    struct stat facts;
    cd_bytes file = {0}, weights = {0};
    if (stat(path, &facts)) return cd_about(CD_IO, path);
    bool is_package = S_ISDIR(facts.st_mode);
    if (is_package && !cd_holds(path, CD_CORE_ML_MODEL))
        return cd_fail(CD_INVALID, "%s: is a folder, and not a classifier's file", path);
    cd_status status =
        is_package ? cd_map_file(path, CD_CORE_ML_MODEL, &file) : cd_map_file(NULL, path, &file);
    if (!status && is_package) status = cd_map_file(path, CD_CORE_ML_WEIGHTS, &weights);
    status = status ? cd_about(status, path) : parse(classifier, file, weights);
    cd_unmap(file);
    cd_unmap(weights);
    return status;
}
