/* The hot loops in AVX-512 with VNNI. The CPUs that have VBMI too run these at their full clock. */
#include "quantize.h"

#if defined(__x86_64__) && defined(__GNUC__) && (defined(__clang__) || __GNUC__ >= 8)
#include <immintrin.h>

#ifdef __clang__
#define AVX512 __attribute__((target("avx512bw,avx512vl,avx512vnni"), min_vector_width(512)))
#else
#define AVX512 __attribute__((target("avx512bw,avx512vl,avx512vnni,prefer-vector-width=512")))
#endif
#define INLINE static inline __attribute__((always_inline)) AVX512

#define ROWS 8 /* of the matrix at once, since a multiply-add takes several cycles */

INLINE __m512i load(const void *at) { return _mm512_loadu_si512(at); }

INLINE __m256i halves_added(__m512i x) {
    return _mm256_add_epi32(_mm512_castsi512_si256(x), _mm512_extracti64x4_epi64(x, 1));
}

/* The sum of each of four vectors. */
INLINE __m128i totals(const __m512i *sums) {
    __m256i both =
        _mm256_hadd_epi32(_mm256_hadd_epi32(halves_added(sums[0]), halves_added(sums[1])),
                          _mm256_hadd_epi32(halves_added(sums[2]), halves_added(sums[3])));
    return _mm_add_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
}

static AVX512 void project(const int16_t *matrix, size_t rows, size_t dim, const int16_t *vectors,
                           size_t count, int32_t *out) {
    if (dim % 32 || rows < ROWS) {
        cd_avx2()->project(matrix, rows, dim, vectors, count, out);
        return;
    }
    for (size_t next = 0; next < rows; next += ROWS)
        for (size_t first = next + ROWS <= rows ? next : rows - ROWS, v = 0; v < count; v++) {
            __m512i sums[ROWS];
#pragma GCC unroll 8
            for (int r = 0; r < ROWS; r++) sums[r] = _mm512_setzero_si512();
            for (size_t i = 0; i < dim; i += 32) {
                __m512i part = load(vectors + v * dim + i);
#pragma GCC unroll 8
                for (int r = 0; r < ROWS; r++)
                    sums[r] =
                        _mm512_dpwssd_epi32(sums[r], part, load(matrix + (first + r) * dim + i));
            }
            _mm_storeu_si128((void *)(out + v * rows + first), totals(sums));
            _mm_storeu_si128((void *)(out + v * rows + first + 4), totals(sums + 4));
        }
}

/* As in AVX2, two slots at a time. The unpacking works within each quarter of a vector, so the
 * bytes are first moved to where it leaves the sums in order. */
static AVX512 void table(const uint8_t *centroids, size_t slots, size_t size,
                         const int16_t *weights, int32_t *out) {
    const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const __m512i zero = _mm512_setzero_si512();
    int32_t of_zero_point = 0;
    for (size_t slot = 0; slot < slots; slot++) of_zero_point -= 128 * weights[slot];
    for (size_t c = 0; c < size; c += 64) {
        __mmask64 there = size - c >= 64 ? ~0ull : (1ull << (size - c)) - 1;
        __m512i s0 = _mm512_set1_epi32(of_zero_point), s1 = s0, s2 = s0, s3 = s0;
        for (size_t slot = 0; slot < slots; slot += 2) {
            bool pair = slot + 1 < slots;
            const uint8_t *row = centroids + slot * size + c;
            __m512i first = _mm512_permutexvar_epi32(order, _mm512_maskz_loadu_epi8(there, row));
            __m512i second =
                pair ? _mm512_permutexvar_epi32(order, _mm512_maskz_loadu_epi8(there, row + size))
                     : zero;
            __m512i both =
                pair ? _mm512_set1_epi32((int32_t)cd_u32((const uint8_t *)(weights + slot)))
                     : _mm512_set1_epi16(weights[slot]);
            __m512i low = _mm512_unpacklo_epi8(first, second),
                    high = _mm512_unpackhi_epi8(first, second);
            s0 = _mm512_dpwssd_epi32(s0, both, _mm512_unpacklo_epi8(low, zero));
            s1 = _mm512_dpwssd_epi32(s1, both, _mm512_unpackhi_epi8(low, zero));
            s2 = _mm512_dpwssd_epi32(s2, both, _mm512_unpacklo_epi8(high, zero));
            s3 = _mm512_dpwssd_epi32(s3, both, _mm512_unpackhi_epi8(high, zero));
        }
        _mm512_mask_storeu_epi32(out + c, (__mmask16)there, s0);
        if (there >> 16) _mm512_mask_storeu_epi32(out + c + 16, (__mmask16)(there >> 16), s1);
        if (there >> 32) _mm512_mask_storeu_epi32(out + c + 32, (__mmask16)(there >> 32), s2);
        if (there >> 48) _mm512_mask_storeu_epi32(out + c + 48, (__mmask16)(there >> 48), s3);
    }
}

/* One load takes two bytes of each of a block's rows, and all 32 tables stay in registers. */
static AVX512 void scan(const uint8_t *codes, size_t blocks, size_t bytes, const uint8_t *lut,
                        uint64_t place, cd_candidates *candidates) {
    if (bytes != 16) {
        cd_avx2()->scan(codes, blocks, bytes, lut, place, candidates);
        return;
    }
    const __m512i nibble = _mm512_set1_epi8(15),
                  floor = _mm512_set1_epi16((int16_t)candidates->floor);
    __m512i lows[8], highs[8];
#pragma GCC unroll 8
    for (int j = 0; j < 8; j++) {
        __m512i four = load(lut + 64 * j);
        lows[j] = _mm512_shuffle_i32x4(four, four, 0xA0),
        highs[j] = _mm512_shuffle_i32x4(four, four, 0xF5);
    }
    /* The even rows' sums and then the odd ones', and a queue of block << 32 | a bit for each. */
    uint16_t sums[CD_RUN][CD_BLOCK];
    uint64_t queue[CD_RUN];
    size_t queued = 0;
    for (size_t block = 0; block < blocks; block++, codes += 16 * CD_BLOCK) {
        __m512i all = _mm512_setzero_si512(), odd = all;
#pragma GCC unroll 8
        for (int j = 0; j < 8; j++) {
            __builtin_prefetch((const void *)((uintptr_t)codes + 64 * j + 2048));
            __m512i packed = load(codes + 64 * j);
            __m512i low = _mm512_shuffle_epi8(lows[j], _mm512_and_si512(packed, nibble));
            __m512i high = _mm512_shuffle_epi8(
                highs[j], _mm512_and_si512(_mm512_srli_epi16(packed, 4), nibble));
            __m512i pair = _mm512_add_epi8(low, high);
            all = _mm512_add_epi16(all, pair),
            odd = _mm512_add_epi16(odd, _mm512_srli_epi16(pair, 8));
        }
        __m512i even = _mm512_sub_epi16(all, _mm512_slli_epi16(odd, 8));
        __m512i total = _mm512_add_epi16(_mm512_shuffle_i64x2(even, odd, 0x44),
                                         _mm512_shuffle_i64x2(even, odd, 0xEE));
        uint32_t passed = _mm512_cmpge_epu16_mask(total, floor);
        _mm512_storeu_si512(sums[block], total);
        queue[queued] = (uint64_t)block << 32 | passed;
        queued += passed != 0;
    }
    uint64_t *keys = candidates->keys + candidates->count;
    for (size_t left; queued; queued = left)
        for (size_t at = left = 0; at < queued; at++) {
            uint64_t entry = queue[at], block = entry >> 32;
            int i = __builtin_ctzll(entry);
            *keys++ = cd_key(sums[block][i], place + block * CD_BLOCK + 2 * (i & 15) + (i >> 4));
            queue[left] = entry &= entry - 1;
            left += (uint32_t)entry != 0;
        }
    candidates->count = (size_t)(keys - candidates->keys);
}

static AVX512 void quantize(const cd_codebook *book, float *rest, uint8_t *code) {
    cd_quantize(book, rest, code);
}

const cd_kernel *cd_avx512(void) {
    static const cd_kernel kernel = {"avx512", project, table, scan, cd_look_up_avx2, quantize};
    bool runs = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512vbmi");
    return runs && cd_avx2() ? &kernel : NULL;
}

#else

const cd_kernel *cd_avx512(void) { return NULL; }

#endif
