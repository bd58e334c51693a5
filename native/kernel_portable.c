/* The hot loops in plain C, and the choice of a kernel. */
#include "quantize.h"

/* Sums are unsigned so that a damaged file makes them wrap, as SIMD does, and nothing worse. */
static void project(const int16_t *matrix, size_t rows, size_t dim, const int16_t *vectors,
                    size_t count, int32_t *out) {
    for (size_t r = 0; r < rows; r++, matrix += dim)
        for (size_t v = 0; v < count; v++) {
            uint32_t sum = 0;
            for (size_t i = 0; i < dim; i++) sum += (uint32_t)(matrix[i] * vectors[v * dim + i]);
            out[v * rows + r] = (int32_t)sum;
        }
}

static void table(const uint8_t *restrict centroids, size_t slots, size_t size,
                  const int16_t *weights, int32_t *restrict out) {
    memset(out, 0, size * sizeof *out);
    for (size_t slot = 0; slot < slots; slot++, centroids += size) {
        int16_t weight = weights[slot];
        for (size_t c = 0; c < size; c++) out[c] += weight * (int16_t)(centroids[c] - 128);
    }
}

static void scan(const uint8_t *codes, size_t blocks, size_t bytes, const uint8_t *lut,
                 uint64_t place, cd_candidates *candidates) {
    for (size_t block = 0; block < blocks; block++, place += CD_BLOCK) {
        uint16_t sums[CD_BLOCK] = {0};
        for (size_t j = 0; j < bytes; j++, codes += CD_BLOCK)
            for (int i = 0; i < CD_BLOCK; i++)
                sums[i] += lut[32 * j + (codes[i] & 15)] + lut[32 * j + 16 + (codes[i] >> 4)];
        for (int i = 0; i < CD_BLOCK; i++)
            if (sums[i] >= candidates->floor)
                candidates->keys[candidates->count++] = cd_key(sums[i], place + i);
    }
}

int32_t cd_look_up(const int32_t *tables, const uint8_t *code, size_t bytes, bool trellis) {
    int32_t sum = 0;
    unsigned state = 0;
    for (size_t j = 0; j < bytes; j++, tables += 256) {
        int32_t negative = -(int32_t)(cd_negative(state) & trellis);
        sum += (tables[code[j]] ^ negative) - negative;
        state = state << 1 | code[j] >> 7;
    }
    return sum;
}

void cd_quantize_plainly(const cd_codebook *book, float *rest, uint8_t *code) {
    cd_quantize(book, rest, code);
}

const cd_kernel cd_portable = {"portable", project, table, scan, cd_look_up, cd_quantize_plainly};

const cd_kernel *cd_kernel_at(size_t place) {
    const cd_kernel *all[] = {cd_avx512(), cd_avx2(), cd_neon(), &cd_portable};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++)
        if (all[i] && !place--) return all[i];
    return NULL;
}
