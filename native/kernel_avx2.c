/* The hot loops in AVX2. Only these functions are compiled for it, and the CPU is asked first. */
#include "quantize.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))
#define INLINE static inline __attribute__((always_inline)) AVX2

INLINE __m256i load(const void *at) { return _mm256_loadu_si256(at); }

INLINE __m256i load_twice(const void *at) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(at));
}

INLINE __m128i totals(const __m256i sums[4]) {
    __m256i both =
        _mm256_hadd_epi32(_mm256_hadd_epi32(sums[0], sums[1]), _mm256_hadd_epi32(sums[2], sums[3]));
    return _mm_add_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
}

/* Four rows against one vector or two. */
INLINE void project_tile(const int16_t *matrix, size_t rows, size_t dim, const int16_t *vectors,
                         int count, int32_t *out) {
    __m256i sums[2][4];
    for (int v = 0; v < count; v++)
        for (int r = 0; r < 4; r++) sums[v][r] = _mm256_setzero_si256();
    for (size_t i = 0; i < dim; i += 16)
        for (int r = 0; r < 4; r++) {
            __m256i row = load(matrix + r * dim + i);
            for (int v = 0; v < count; v++)
                sums[v][r] = _mm256_add_epi32(sums[v][r],
                                              _mm256_madd_epi16(row, load(vectors + v * dim + i)));
        }
    for (int v = 0; v < count; v++) _mm_storeu_si128((void *)(out + v * rows), totals(sums[v]));
}

/* The matrix is too large for the nearest caches, so each part of it serves all the vectors. */
static AVX2 void project(const int16_t *matrix, size_t rows, size_t dim, const int16_t *vectors,
                         size_t count, int32_t *out) {
    if (dim % 16 || rows < 4) {
        cd_portable.project(matrix, rows, dim, vectors, count, out);
        return;
    }
    for (size_t next = 0; next < rows; next += 4) {
        size_t r = next + 4 <= rows ? next : rows - 4, v = 0;
        for (; v + 2 <= count; v += 2)
            project_tile(matrix + r * dim, rows, dim, vectors + v * dim, 2, out + v * rows + r);
        if (v < count)
            project_tile(matrix + r * dim, rows, dim, vectors + v * dim, 1, out + v * rows + r);
    }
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

/* The scores of a run, and a queue of its blocks that have rows to hand over. Whether a row reaches
 * the floor is a coin toss, so nothing here branches on it. */
typedef struct {
    uint16_t sums[CD_RUN][2][16];
    uint64_t queue[CD_RUN]; /* block << 32 | a bit for each row */
} passing;

INLINE size_t note(passing *run, size_t queued, size_t block, __m256i all, __m256i odd,
                   __m256i below_floor) {
    __m256i even = _mm256_sub_epi16(all, _mm256_slli_epi16(odd, 8));
    uint32_t passed =
        ((uint32_t)_mm256_movemask_epi8(_mm256_cmpgt_epi16(even, below_floor)) & 0x55555555u) |
        ((uint32_t)_mm256_movemask_epi8(_mm256_cmpgt_epi16(odd, below_floor)) & 0xAAAAAAAAu);
    _mm256_storeu_si256((void *)run->sums[block][0], even);
    _mm256_storeu_si256((void *)run->sums[block][1], odd);
    run->queue[queued] = (uint64_t)block << 32 | passed;
    return queued + (passed != 0);
}

/* Two blocks at a time share the loads of the tables. */
INLINE void scan_blocks(const uint8_t *codes, size_t blocks, size_t bytes, const uint8_t *lut,
                        uint64_t place, cd_candidates *candidates) {
    const __m256i below_floor = _mm256_set1_epi16((int16_t)(candidates->floor - 1));
    const size_t stride = bytes * CD_BLOCK;
    passing run;
    size_t queued = 0;
    for (size_t block = 0; block < blocks; block += 2) {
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
        queued = note(&run, queued, block, all_a, odd_a, below_floor);
        if (two) queued = note(&run, queued, block + 1, all_b, odd_b, below_floor);
    }
    uint64_t *keys = candidates->keys + candidates->count;
    /* Each pass hands over a row of every block in the queue, and keeps those that have more. */
    for (size_t left; queued; queued = left)
        for (size_t at = left = 0; at < queued; at++) {
            uint64_t entry = run.queue[at], block = entry >> 32;
            int i = __builtin_ctzll(entry);
            *keys++ = cd_key(run.sums[block][i & 1][i >> 1], place + block * CD_BLOCK + i);
            run.queue[left] = entry &= entry - 1;
            left += (uint32_t)entry != 0;
        }
    candidates->count = (size_t)(keys - candidates->keys);
}

static AVX2 void scan(const uint8_t *codes, size_t blocks, size_t bytes, const uint8_t *lut,
                      uint64_t place, cd_candidates *candidates) {
    if (bytes == 16)
        scan_blocks(codes, blocks, 16, lut, place, candidates); /* The usual size, as a constant. */
    else scan_blocks(codes, blocks, bytes, lut, place, candidates);
}

/* The entries are loaded one by one, since a gather instruction is slow on many CPUs. */
AVX2 int32_t cd_look_up_avx2(const int32_t *t, const uint8_t *code, size_t bytes, bool trellis) {
    if (bytes % 8) return cd_look_up(t, code, bytes, trellis);
    __m256i sums = _mm256_setzero_si256();
    for (uint64_t last = 0; bytes; bytes -= 8, code += 8, t += 8 * 256) {
        __m256i shares = _mm256_setr_epi32(
            t[code[0]], (t + 256)[code[1]], (t + 512)[code[2]], (t + 768)[code[3]],
            (t + 1024)[code[4]], (t + 1280)[code[5]], (t + 1536)[code[6]], (t + 1792)[code[7]]);
        uint64_t word = trellis ? cd_u64(code) : 0;
        __m128i signs = _mm_cvtsi64_si128((int64_t)(cd_negatives(word, last) | 0x0101010101010101));
        sums = _mm256_add_epi32(sums, _mm256_sign_epi32(shares, _mm256_cvtepi8_epi32(signs)));
        last = word;
    }
    __m128i half = _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
    half = _mm_add_epi32(half, _mm_shuffle_epi32(half, 0x4E));
    return _mm_cvtsi128_si32(_mm_add_epi32(half, _mm_shuffle_epi32(half, 0xB1)));
}

static __attribute__((target("avx2,fma"))) void quantize(const cd_codebook *book, float *rest,
                                                         uint8_t *code) {
    cd_quantize(book, rest, code);
}

const cd_kernel *cd_avx2(void) {
    static const cd_kernel kernel = {"avx2", project, table, scan, cd_look_up_avx2, quantize};
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &kernel : NULL;
}

#else

const cd_kernel *cd_avx2(void) { return NULL; }

#endif
