/* Lets the Python tests call clipdiet_app.h with onnxruntime. Driver.kt does the same for Kotlin.
 * A request and its reply are each a line of words between tabs. */
#define _DEFAULT_SOURCE 1
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "clipdiet_onnx.h"

static char *rest;
static uint8_t *pixels;
static cd_bundle *bundle;
static cd_photos *photos;
static cd_classifier *classifier;

static char *word(void) { return strsep(&rest, "\t\n"); }

/* Its width, height, format and stride, and the file of its bytes. */
static cd_picture picture(void) {
    cd_picture read = {0};
    read.width = atoi(word()), read.height = atoi(word());
    read.format = (cd_pixel_format)atoi(word()), read.stride = (size_t)atol(word());
    size_t size = cd_picture_bytes(read);
    FILE *file = fopen(word(), "rb");
    free(pixels);
    read.pixels = pixels = malloc(size + !size);
    if (fread(pixels, 1, size, file) != size) exit(3);
    fclose(file);
    return read;
}

/* Ids between commas, or "all". */
static int64_t *ids(size_t *count) {
    static int64_t read[256];
    char *text = word();
    *count = 0;
    if (!strcmp(text, "all")) return NULL;
    for (char *id = strtok(text, ","); id; id = strtok(NULL, ",")) read[(*count)++] = atoll(id);
    return read;
}

static void close_all(void) {
    cd_photos_close(photos), cd_bundle_close(bundle), cd_classifier_close(classifier);
    photos = NULL, bundle = NULL, classifier = NULL;
}

static cd_status open_all(void) {
    char *model = word(), *index = word(), file[4096], manifest[4096];
    cd_status status = CD_OK;
    close_all();
    snprintf(file, sizeof file, "%s/classifier.onnx", model);
    snprintf(manifest, sizeof manifest, "%s/manifest.json", model);
    if (!access(file, F_OK)) status = cd_classifier_open(file, cd_onnx(NULL), &classifier);
    if (status || (classifier && access(manifest, F_OK))) return status;
    status = cd_bundle_open(model, cd_onnx(NULL), &bundle);
    return status ? status : cd_photos_open(bundle, index, &photos);
}

static cd_status search(bool by_text) {
    cd_hit hits[256];
    cd_query query = {0};
    cd_found found;
    size_t k = (size_t)atol(word());
    query.allowed = ids(&query.allowed_count);
    if (by_text) query.text = word();
    else query.picture = picture();
    cd_status status = cd_photos_search(photos, query, hits, k, &found);
    if (!status) printf("%d\t", found.verdict);
    for (size_t i = 0; i < found.count; i++)
        printf("%lld\t%.9g\t%.9g\t", (long long)hits[i].id, hits[i].score, hits[i].relevance);
    return status;
}

static cd_status classify(void) {
    cd_verdict v;
    cd_status status = cd_classify(classifier, picture(), &v);
    if (!status)
        printf("%s\t%.9g\t%.9g\t%.9g\t%d,%d,%d,%d\t%d,%d,%d,%d\t", v.label ? v.label : "", v.score,
               v.defect, cd_classifier_limit(classifier), v.box.x, v.box.y, v.box.width,
               v.box.height, v.tile.x, v.tile.y, v.tile.width, v.tile.height);
    return status;
}

static cd_status answer(const char *command) {
    size_t count;
    int64_t *some;
    if (!strcmp(command, "open")) return open_all();
    if (!strcmp(command, "text") || !strcmp(command, "like")) return search(*command == 't');
    if (!strcmp(command, "classify")) return classify();
    if (!strcmp(command, "compact")) return cd_photos_compact(photos);
    if (!strcmp(command, "close")) return close_all(), CD_OK;
    if (!strcmp(command, "check")) {
        cd_status status = bundle ? cd_bundle_check(bundle, NULL) : CD_OK;
        return status || !classifier ? status : cd_classifier_check(classifier);
    }
    if (!strcmp(command, "add")) {
        int64_t id = atoll(word());
        return cd_photos_add(photos, id, picture());
    }
    if (!strcmp(command, "remove"))
        return some = ids(&count), cd_photos_remove(photos, some, count);
    cd_status status = cd_photos_list(photos, &some, &count);
    for (size_t i = 0; i < count; i++) printf("%lld\t", (long long)some[i]);
    free(some);
    return status;
}

int main(void) {
    char line[16384];
    while ((rest = fgets(line, sizeof line, stdin))) {
        cd_status status = answer(word());
        if (status) printf("%s\t", cd_error());
        printf("%d\n", status);
        fflush(stdout);
    }
    close_all();
    free(pixels);
    return 0;
}
