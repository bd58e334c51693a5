/* Lets the Python tests call the C library in any build of it: native, sanitized or under qemu.
 * A request is a line of words and then raw bytes. The reply is "status size\n" and raw bytes. */
#define _DEFAULT_SOURCE 1
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "clipdiet.h"

static char words[8][4096];
static void *held[8];
static int held_count, tracing;

static void *hold(size_t size) { return held[held_count++] = calloc(size + !size, 1); }

static void *receive(size_t size) {
    void *data = hold(size);
    if (fread(data, 1, size, stdin) != size) exit(3);
    return data;
}

static void reply(int status, const void *data, size_t size) {
    printf("%d %zu\n", status, status ? 0 : size);
    if (!status && size) fwrite(data, 1, size, stdout);
    fflush(stdout);
}

/* Linked with --wrap=fsync. The test looks at the disk, and then lets the call go on. */
int __real_fsync(int descriptor);
int __wrap_fsync(int descriptor) {
    if (tracing) {
        printf("fsync %d\n", descriptor);
        fflush(stdout);
        getchar();
    }
    return __real_fsync(descriptor);
}

static size_t number(int i) { return (size_t)strtoull(words[i], NULL, 10); }

static int is(const char *name) { return !strcmp(words[0], name); }

int main(void) {
    cd_index *index = NULL;
    cd_codebook *codebook = NULL;
    cd_text *text = NULL;
    char line[16384], space[4096], tower[4096];
    cd_model named = {space, tower}, *model = NULL;
    signal(SIGXFSZ, SIG_IGN);
    while (fgets(line, sizeof line, stdin)) {
        int count = 0;
        for (char *word = strtok(line, "\t\n"); word && count < 8; word = strtok(NULL, "\t\n"))
            strcpy(words[count++], word);
        if (is("model")) {
            model = count > 1 ? &named : NULL;
            strcpy(space, words[1]);
            strcpy(tower, words[2]);
            reply(0, NULL, 0);
        } else if (is("trace")) {
            tracing = 1;
            reply(0, NULL, 0);
        } else if (is("limit")) {
            struct rlimit limit = {number(1), RLIM_INFINITY};
            reply(setrlimit(RLIMIT_FSIZE, &limit), NULL, 0);
        } else if (is("codebook")) {
            cd_codebook_close(codebook);
            reply(cd_codebook_open(words[1], &codebook), NULL, 0);
        } else if (is("encode")) {
            size_t n = number(1), dim = number(2), bytes = cd_code_bytes(codebook);
            float *vectors = receive(4 * n * dim);
            uint8_t *codes = hold(n * bytes);
            int status = 0;
            for (size_t i = 0; i < n && !status; i++)
                status = cd_encode(codebook, vectors + i * dim, dim, codes + i * bytes);
            reply(status, codes, n * bytes);
        } else if (is("create") || is("open")) {
            cd_index_close(index);
            reply(is("open") ? cd_index_open(words[1], &index)
                             : cd_index_create(words[1], codebook, model, &index),
                  NULL, 0);
        } else if (is("count")) {
            uint64_t items;
            reply(cd_index_count(index, &items), &items, 8);
        } else if (is("ids")) {
            int64_t *ids;
            size_t n;
            int status = cd_index_ids(index, &ids, &n);
            reply(status, held[held_count++] = ids, 8 * n);
        } else if (is("compact")) {
            reply(cd_index_compact(index), NULL, 0);
        } else if (is("add")) {
            int64_t *ids = receive(8 * number(1));
            reply(cd_index_add(index, ids, receive(4 * number(1) * number(2)), number(1), number(2),
                               model),
                  NULL, 0);
        } else if (is("remove")) {
            reply(cd_index_remove(index, receive(8 * number(1)), number(1)), NULL, 0);
        } else if (is("search")) {
            size_t n = number(1), dim = number(2), k = number(3);
            float *queries = receive(4 * n * dim);
            cd_search_options options = {model, NULL, 0, number(4), atof(words[5]), atoi(words[6])};
            if (count > 7) options.allowed = receive(8 * (options.allowed_count = number(7)));
            int64_t *ids = hold(12 * n * k);
            reply(cd_index_search(index, queries, n, dim, k, &options, (float *)(ids + n * k), ids),
                  ids, 12 * n * k);
        } else if (is("resize")) {
            size_t size = number(5);
            uint8_t *pixels = receive(number(2) * number(3)), *out = hold(3 * size * size);
            int width = atoi(words[1]), height = atoi(words[2]), channels = atoi(words[4]);
            reply(count > 6 ? cd_resize_with((cd_filter)atoi(words[6]), pixels, width, height,
                                             number(3), channels, out, (int)size)
                            : cd_resize(pixels, width, height, number(3), channels, out, (int)size),
                  out, 3 * size * size);
        } else if (is("text")) {
            cd_text_close(text);
            reply(cd_text_open(words[1], &text), NULL, 0);
        } else if (is("any-text")) {
            cd_text_close(text);
            reply(cd_text_open_any(words[1], &text), NULL, 0);
        } else if (is("tokenize")) {
            int32_t *ids = hold(4 * cd_text_length(text));
            int length = cd_tokenize(text, receive(number(1)), ids);
            reply(length < 0, ids, 4 * (size_t)length);
        } else if (is("inputs")) {
            size_t length = cd_text_length(text), size = length * cd_text_width(text);
            uint8_t *out = hold(size + length);
            reply(cd_text_inputs(text, receive(number(1)), (int8_t *)out, out + size), out,
                  size + length);
        } else if (is("unit")) {
            float *vector = hold(4 * number(1));
            cd_unit_vector(receive(number(1)), number(1), atoi(words[2]), vector);
            reply(0, vector, 4 * number(1));
        } else return 2;
        while (held_count) free(held[--held_count]);
    }
    cd_index_close(index);
    cd_codebook_close(codebook);
    cd_text_close(text);
    return 0;
}
