/* The hot loops in AVX2. Only these functions are compiled for it, and the CPU is asked first. */
#include "internal.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define INLINE static inline __attribute__((always_inline)) AVX2

INLINE __m256i load(const void *at) { return _mm256_loadu_si256(at); }

INLINE __m256i load_twice(const void *at) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(at));
}

static AVX2 void project(const int16_t *matrix, size_t rows, size_t dim, const int16_t *vector,
                         int32_t *out) {
    size_t r = 0;
    for (; dim % 16 == 0 && r + 4 <= rows; r += 4, matrix += 4 * dim) {
        __m256i a = _mm256_setzero_si256(), b = a, c = a, d = a;
        for (size_t i = 0; i < dim; i += 16) {
            __m256i x = load(vector + i);
            a = _mm256_add_epi32(a, _mm256_madd_epi16(x, load(matrix + i)));
            b = _mm256_add_epi32(b, _mm256_madd_epi16(x, load(matrix + dim + i)));
            c = _mm256_add_epi32(c, _mm256_madd_epi16(x, load(matrix + 2 * dim + i)));
            d = _mm256_add_epi32(d, _mm256_madd_epi16(x, load(matrix + 3 * dim + i)));
        }
        __m256i sums = _mm256_hadd_epi32(_mm256_hadd_epi32(a, b), _mm256_hadd_epi32(c, d));
        __m128i total =
            _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
        _mm_storeu_si128((void *)(out + r), total);
    }
    cd_portable.project(matrix, rows - r, dim, vector, out + r);
}

/* Two slots at a time: their bytes are interleaved, and one multiply-add takes both weights. */
static AVX2 void table(const uint8_t *centroids, size_t slots, size_t size, const int16_t *weights,
                       int32_t *out) {
    if (size % 32) {
        cd_portable.table(centroids, slots, size, weights, out);
        return;
    }
    int32_t of_zero_point = 0;
    for (size_t slot = 0; slot < slots; slot++) of_zero_point -= 128 * weights[slot];
    const __m256i zero = _mm256_setzero_si256();
    for (size_t c = 0; c < size; c += 32) {
        __m256i s0 = _mm256_set1_epi32(of_zero_point), s1 = s0, s2 = s0, s3 = s0;
        for (size_t slot = 0; slot < slots; slot += 2) {
            bool pair = slot + 1 < slots;
            __m256i first = load(centroids + slot * size + c);
            __m256i second = pair ? load(centroids + (slot + 1) * size + c) : zero;
            __m256i both =
                pair ? _mm256_set1_epi32((int32_t)cd_u32((const uint8_t *)(weights + slot)))
                     : _mm256_set1_epi16(weights[slot]);
            __m256i low = _mm256_unpacklo_epi8(first, second),
                    high = _mm256_unpackhi_epi8(first, second);
            s0 = _mm256_add_epi32(s0, _mm256_madd_epi16(both, _mm256_unpacklo_epi8(low, zero)));
            s1 = _mm256_add_epi32(s1, _mm256_madd_epi16(both, _mm256_unpackhi_epi8(low, zero)));
            s2 = _mm256_add_epi32(s2, _mm256_madd_epi16(both, _mm256_unpacklo_epi8(high, zero)));
            s3 = _mm256_add_epi32(s3, _mm256_madd_epi16(both, _mm256_unpackhi_epi8(high, zero)));
        }
        _mm256_storeu_si256((void *)(out + c), _mm256_permute2x128_si256(s0, s1, 0x20));
        _mm256_storeu_si256((void *)(out + c + 8), _mm256_permute2x128_si256(s2, s3, 0x20));
        _mm256_storeu_si256((void *)(out + c + 16), _mm256_permute2x128_si256(s0, s1, 0x31));
        _mm256_storeu_si256((void *)(out + c + 24), _mm256_permute2x128_si256(s2, s3, 0x31));
    }
}

/* Bytes are summed in 16-bit lanes without widening them: `all` holds even + 256 * odd, and wraps.
 */
INLINE void add_byte(const uint8_t *codes, __m256i low_table, __m256i high_table, __m256i *all,
                     __m256i *odd) {
    const __m256i nibble = _mm256_set1_epi8(15);
    __m256i packed = load(codes);
    __m256i low = _mm256_shuffle_epi8(low_table, _mm256_and_si256(packed, nibble));
    __m256i high =
        _mm256_shuffle_epi8(high_table, _mm256_and_si256(_mm256_srli_epi16(packed, 4), nibble));
    __m256i pair = _mm256_add_epi8(low, high);
    *all = _mm256_add_epi16(*all, pair);
    *odd = _mm256_add_epi16(*odd, _mm256_srli_epi16(pair, 8));
}

INLINE uint64_t *keep(__m256i all, __m256i odd, __m256i below_floor, uint64_t place,
                      uint64_t *keys) {
    __m256i even = _mm256_sub_epi16(all, _mm256_slli_epi16(odd, 8));
    uint32_t passed =
        ((uint32_t)_mm256_movemask_epi8(_mm256_cmpgt_epi16(even, below_floor)) & 0x55555555u) |
        ((uint32_t)_mm256_movemask_epi8(_mm256_cmpgt_epi16(odd, below_floor)) & 0xAAAAAAAAu);
    if (passed) {
        uint16_t sums[2][16];
        _mm256_storeu_si256((void *)sums[0], even);
        _mm256_storeu_si256((void *)sums[1], odd);
        for (; passed; passed &= passed - 1) {
            int i = __builtin_ctz(passed);
            *keys++ = cd_key(sums[i & 1][i >> 1], place + i);
        }
    }
    return keys;
}

/* Two blocks at a time share the loads of the tables. */
INLINE void scan_blocks(const uint8_t *codes, size_t blocks, size_t bytes, const uint8_t *lut,
                        uint64_t place, cd_candidates *candidates) {
    const __m256i below_floor = _mm256_set1_epi16((int16_t)(candidates->floor - 1));
    const size_t stride = bytes * CD_BLOCK;
    uint64_t *keys = candidates->keys + candidates->count;
    for (size_t block = 0; block < blocks; block += 2, place += 2 * CD_BLOCK) {
        bool two = block + 1 < blocks;
        const uint8_t *a = codes + block * stride, *b = two ? a + stride : a;
        __m256i all_a = _mm256_setzero_si256(), odd_a = all_a, all_b = all_a, odd_b = all_a;
#pragma GCC unroll 2
        for (size_t at = 0; at < stride; at += CD_BLOCK) {
            __m256i low_table = load_twice(lut + at), high_table = load_twice(lut + at + 16);
            __builtin_prefetch((const void *)((uintptr_t)a + 2 * at + 4096));
            add_byte(a + at, low_table, high_table, &all_a, &odd_a);
            add_byte(b + at, low_table, high_table, &all_b, &odd_b);
        }
        keys = keep(all_a, odd_a, below_floor, place, keys);
        if (two) keys = keep(all_b, odd_b, below_floor, place + CD_BLOCK, keys);
    }
    candidates->count = (size_t)(keys - candidates->keys);
}

static AVX2 void scan(const uint8_t *codes, size_t blocks, size_t bytes, const uint8_t *lut,
                      uint64_t place, cd_candidates *candidates) {
    if (bytes == 16)
        scan_blocks(codes, blocks, 16, lut, place, candidates); /* The usual size, as a constant. */
    else scan_blocks(codes, blocks, bytes, lut, place, candidates);
}

const cd_kernel *cd_avx2(void) {
    static const cd_kernel kernel = {"avx2", project, table, scan};
    return __builtin_cpu_supports("avx2") ? &kernel : NULL;
}

#else

const cd_kernel *cd_avx2(void) { return NULL; }

#endif
