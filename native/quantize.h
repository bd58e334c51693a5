/* From a vector's coordinates to its code. The loops are plain ones that compilers vectorize, and
 * each kernel includes them so that they are compiled for its own instructions. */
#ifndef CLIPDIET_QUANTIZE_H
#define CLIPDIET_QUANTIZE_H

#include "internal.h"

#ifdef __GNUC__
#define CD_INLINE static inline __attribute__((always_inline))
#else
#define CD_INLINE static inline
#endif

/* Twice the dot product of each of `size` centroids of subspace j with `rest`. Returns the squared
 * length of `rest` there. */
CD_INLINE float cd_products(const cd_layer *layer, uint32_t j, int size, const float *rest,
                            float *restrict products) {
    float squares = 0;
    for (int c = 0; c < size; c++) products[c] = 0;
    for (uint32_t slot = layer->bounds[j]; slot < layer->bounds[j + 1]; slot++) {
        const float *restrict row = layer->real + (size_t)slot * size, x = rest[layer->axes[slot]];
        for (int c = 0; c < size; c++) products[c] += 2 * x * row[c];
        squares += x * x;
    }
    return squares;
}

/* The least of `count` squared distances, up to 256, with its place in the low byte. A float that
 * is not negative compares as its bits do, and a search for the least integer vectorizes. */
CD_INLINE int32_t cd_least(const float *restrict lengths, const float *restrict products,
                           float sign, float squares, int count) {
    int32_t least = INT32_MAX;
    for (int c = 0; c < count; c++) {
        float distance = squares + lengths[c] - sign * products[c];
        int32_t key;
        memcpy(&key, &distance, sizeof key);
        key = (key & -256) | c;
        least = key < least ? key : least;
    }
    return least;
}

/* Choose the nearest centroid of subspace j, and take it off the coordinates. */
CD_INLINE uint8_t cd_take_nearest(const cd_layer *layer, uint32_t j, int size, float *rest) {
    float products[256], squares = cd_products(layer, j, size, rest, products);
    uint8_t best = (uint8_t)cd_least(layer->lengths + (size_t)j * size, products, 1, squares, size);
    for (uint32_t slot = layer->bounds[j]; slot < layer->bounds[j + 1]; slot++)
        rest[layer->axes[slot]] -= layer->real[(size_t)slot * size + best];
    return best;
}

/* The bytes of a trellis-coded layer with the least error in all, by Viterbi's algorithm. */
CD_INLINE void cd_follow_trellis(const cd_layer *layer, const float *rest, uint8_t *code) {
    uint8_t best[CD_MOST_CODE_BYTES][2][2];
    uint16_t took_second[CD_MOST_CODE_BYTES];
    float errors[CD_STATES], products[256];
    for (unsigned state = 0; state < CD_STATES; state++) errors[state] = state ? INFINITY : 0;
    for (uint32_t j = 0; j < layer->subspaces; j++) {
        float squares = cd_products(layer, j, 256, rest, products), least[2][2], next[CD_STATES];
        for (int sign = 0; sign < 2; sign++)
            for (int half = 0; half < 2; half++) {
                int32_t key = cd_least(layer->lengths + (size_t)j * 256 + 128 * half,
                                       products + 128 * half, sign ? -1 : 1, squares, 128);
                best[j][sign][half] = (uint8_t)(128 * half + (key & 127));
                memcpy(&least[sign][half], &key, sizeof key);
            }
        unsigned seconds = 0;
        for (unsigned state = 0; state < CD_STATES; state++) {
            unsigned a = state / 2, b = (state + CD_STATES) / 2;
            float by_a = errors[a] + least[cd_negative(a)][state & 1],
                  by_b = errors[b] + least[cd_negative(b)][state & 1];
            seconds |= (unsigned)(by_b < by_a) << state;
            next[state] = by_b < by_a ? by_b : by_a;
        }
        took_second[j] = (uint16_t)seconds;
        memcpy(errors, next, sizeof errors);
    }
    unsigned state = 0;
    for (unsigned other = 1; other < CD_STATES; other++)
        if (errors[other] < errors[state]) state = other;
    for (uint32_t j = layer->subspaces; j--;) {
        unsigned before = (state + CD_STATES * (took_second[j] >> state & 1)) / 2;
        code[j] = best[j][cd_negative(before)][state & 1];
        state = before;
    }
}

CD_INLINE void cd_quantize(const cd_codebook *book, float *rest, uint8_t *code) {
    for (uint32_t j = 0; j < book->scan.subspaces; j += 2) {
        uint8_t low = cd_take_nearest(&book->scan, j, 16, rest);
        *code++ = (uint8_t)(low | cd_take_nearest(&book->scan, j + 1, 16, rest) << 4);
    }
    if (book->fine.trellis) cd_follow_trellis(&book->fine, rest, code);
    else
        for (uint32_t j = 0; j < book->fine.subspaces; j++)
            code[j] = cd_take_nearest(&book->fine, j, 256, rest);
}

#endif
