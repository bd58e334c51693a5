/* A program that knows only the calls of the first release's clipdiet.h, and makes each of them.
 * app BUNDLE INDEX prints a sentence's ids, the sum of its text inputs, and a search's best id. */
#include <stdio.h>

#include "clipdiet.h"

#define MOST 1024
#define CHECK(call)                                                                                \
    if ((status = (call)) != CD_OK) return puts(cd_message(status)), 1

int main(int count, char **arguments) {
    static uint8_t photo[8 * 8 * 4], mask[CD_CONTEXT], embedding[MOST], code[256],
        pixels[4 * 4 * 3];
    static int8_t tokens[CD_CONTEXT * MOST];
    static float vectors[2 * MOST], score;
    int32_t words[CD_CONTEXT];
    int64_t ids[] = {7, 9}, best, sum = 0;
    uint64_t items;
    cd_status status;
    cd_text *text;
    cd_codebook *codebook;
    cd_index *index;
    cd_model model = {"a space", "a tower"};
    cd_search_options options = {&model, ids, 2, 0, 0, 1};
    if (count != 3) return 2;

    CHECK(cd_resize(photo, 8, 8, 32, 4, pixels, 4));
    CHECK(cd_text_open(arguments[1], &text));
    for (int i = 0, n = cd_tokenize(text, "A dog", words); i < n; i++) printf("%d ", (int)words[i]);
    CHECK(cd_text_inputs(text, "A dog", tokens, mask));
    for (size_t i = 0; i < CD_CONTEXT * cd_text_width(text); i++) sum += tokens[i];
    cd_text_close(text);

    CHECK(cd_codebook_open(arguments[1], &codebook));
    size_t dim = cd_codebook_dim(codebook);
    for (size_t v = 0; v < 2; v++) {
        for (size_t i = 0; i < dim; i++) embedding[i] = (uint8_t)(i * i * (2 * v + 3) % 251);
        cd_unit_vector(embedding, dim, 125, vectors + v * dim);
    }
    CHECK(cd_code_bytes(codebook) > sizeof code ? CD_INVALID
                                                : cd_encode(codebook, vectors, dim, code));
    CHECK(cd_index_create(arguments[2], codebook, &model, &index));
    CHECK(cd_index_add(index, ids, vectors, 2, dim, &model));
    cd_index_close(index);
    CHECK(cd_index_open(arguments[2], &index));
    CHECK(cd_index_search(index, vectors + dim, 1, dim, 1, &options, &score, &best));
    CHECK(cd_index_remove(index, ids, 1));
    CHECK(cd_index_count(index, &items));
    printf("%d %d %d\n", (int)sum, (int)best, (int)items);
    cd_index_close(index);
    cd_codebook_close(codebook);
    return 0;
}
