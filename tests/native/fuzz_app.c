/* Fuzzes the loaders behind clipdiet_app.h: fuzz_app ROUNDS [SEED], in a bundle's folder that also
 * holds the classifiers a.onnx and b.onnx.
 *
 * A round damages one file, and then uses all that reads it. It prints how many rounds opened the
 * model, and how many were refused. */
#include "app.h"

#include <stdio.h>

static uint64_t state = 1;

static size_t below(size_t limit) {
    state = state * 6364136223846793005ull + 1442695040888963407ull;
    return (size_t)((state >> 32) * limit >> 32);
}

/* The rounds need no disk, and every checksum is zero so that damage reaches the code behind it. */
int __wrap_fsync(int descriptor) { return descriptor < 0; }

void __wrap_cd_sha256(cd_bytes bytes, uint8_t digest[32]) {
    memset(digest, 0 * (int)bytes.size, 32);
}

/* Put another piece of JSON in place of a number, or of a few bytes anywhere. */
static void damage(cd_bytes *file) {
    static const char *const pieces[] = {
        "0",    "1",     "2",   "-1",   "3",       "17",      "255",        "4096",       "0.5",
        "1e99", "1e-99", "1.e", "NaN",  "null",    "true",    "2147483647", "4294967296", "[]",
        "{}",   "[1,1]", "\"",  "\\",   "\"\\u\"", "\\ud83d", ",",          ":",          "[[[[",
        "]",    "}",     "",    "\"\"", "\x80",    "1048576"};
    if (below(20) == 0) file->size = below(file->size);
    for (size_t edits = 1 + below(2); edits-- && file->size;) {
        const char *piece = pieces[below(sizeof pieces / sizeof *pieces)];
        size_t at = below(file->size), end = at + below(4), length = strlen(piece);
        if (below(4)) {
            while (at < file->size && (at < 1 || !strchr(" [", file->data[at - 1]) ||
                                       file->data[at] < '0' || file->data[at] > '9'))
                at++;
            for (end = at; end < file->size && !strchr(",]}", file->data[end]);) end++;
        }
        end = end < file->size ? end : file->size;
        memmove(file->data + at + length, file->data + end, file->size - end);
        memcpy(file->data + at, piece, length);
        file->size += length - (end - at);
    }
}

static cd_status load(void *context, const char *path, const char *fingerprint, void **network) {
    *network = context;
    return *path && fingerprint ? CD_OK : CD_RUNTIME;
}

/* It touches each tensor's last byte, as a real runtime would. */
static cd_status run(void *network, const cd_tensor *inputs, size_t input_count,
                     const cd_tensor *outputs, size_t output_count) {
    (void)network;
    for (size_t i = 0; i < input_count; i++)
        state += ((uint8_t *)inputs[i].data)[inputs[i].bytes - 1];
    for (size_t i = 0; i < output_count; i++)
        for (size_t j = 0; j < outputs[i].bytes; j++)
            ((uint8_t *)outputs[i].data)[j] = (uint8_t)(98 + below(8));
    return CD_OK;
}

static const cd_runtime RUNTIME = {.format = "onnx", .load = load, .run = run};
static uint8_t pixels[120 * 40];
static const cd_picture FRAME = {pixels, 120, 40, CD_GREY, 0};

static bool use_bundle(void) {
    cd_bundle *bundle;
    cd_photos *photos;
    cd_hit hits[3];
    cd_found found;
    /* Without a runtime, the check goes on past the first embedding. */
    if (cd_bundle_open(".", below(2) ? RUNTIME : (cd_runtime){0}, &bundle)) return false;
    cd_bundle_check(bundle, NULL);
    if (!cd_photos_open(bundle, "index", &photos)) {
        cd_photos_add(photos, (int64_t)below(30), FRAME);
        cd_photos_search(photos, (cd_query){.text = "a dog"}, hits, 3, &found);
        cd_photos_search(photos, (cd_query){.picture = FRAME}, hits, 3, &found);
    }
    cd_photos_close(photos);
    cd_bundle_close(bundle);
    return true;
}

static bool use_classifier(const char *name) {
    cd_classifier *classifier;
    cd_verdict verdict;
    if (cd_classifier_open(name, RUNTIME, &classifier)) return false;
    cd_classifier_check(classifier);
    cd_classify(classifier, FRAME, &verdict);
    cd_classifier_close(classifier);
    return true;
}

static void put(const char *name, cd_bytes bytes) {
    FILE *file = fopen(name, "wb");
    if (!file || fwrite(bytes.data, 1, bytes.size, file) != bytes.size || fclose(file)) exit(2);
}

int main(int count, char **arguments) {
    static const char *const names[] = {"a.onnx",        "b.onnx",     "manifest.json",
                                        "manifest.json", "rivals.f16", "golden/expected.json"};
    if (count < 2 || !use_bundle() || !use_classifier("a.onnx") || !use_classifier("b.onnx"))
        return 2;
    if (count > 2) state = strtoull(arguments[2], NULL, 10);
    long rounds = atol(arguments[1]), opened = 0;
    for (long round = 0; round < rounds; round++) {
        const char *name = names[below(sizeof names / sizeof *names)];
        cd_bytes seed;
        if (cd_read_file(NULL, name, &seed)) return 2;
        cd_bytes file = {memcpy(malloc(seed.size + 64), seed.data, seed.size), seed.size};
        damage(&file);
        put(name, file);
        opened += strstr(name, ".onnx") ? use_classifier(name) : use_bundle();
        put(name, seed);
        free(file.data);
        free(seed.data);
    }
    printf("%ld %ld\n", opened, rounds - opened);
    return 0;
}
