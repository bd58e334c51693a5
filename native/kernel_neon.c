/* The hot loops in NEON, which every 64-bit Arm CPU has. */
#include "internal.h"

#if defined(__aarch64__)
#include <arm_neon.h>

static void project(const int16_t *matrix, size_t rows, size_t dim, const int16_t *vectors,
                    size_t count, int32_t *out) {
    if (dim % 8) {
        cd_portable.project(matrix, rows, dim, vectors, count, out);
        return;
    }
    for (size_t r = 0; r < rows; r++, matrix += dim)
        for (size_t v = 0; v < count; v++) {
            int32x4_t low = vdupq_n_s32(0), high = low;
            for (size_t i = 0; i < dim; i += 8) {
                int16x8_t a = vld1q_s16(matrix + i), b = vld1q_s16(vectors + v * dim + i);
                low = vmlal_s16(low, vget_low_s16(a), vget_low_s16(b));
                high = vmlal_high_s16(high, a, b);
            }
            uint32x4_t sums = vaddq_u32(vreinterpretq_u32_s32(low), vreinterpretq_u32_s32(high));
            out[v * rows + r] = (int32_t)vaddvq_u32(sums);
        }
}

static void table(const uint8_t *centroids, size_t slots, size_t size, const int16_t *weights,
                  int32_t *out) {
    if (size % 16) {
        cd_portable.table(centroids, slots, size, weights, out);
        return;
    }
    for (size_t c = 0; c < size; c += 16) {
        int32x4_t s0 = vdupq_n_s32(0), s1 = s0, s2 = s0, s3 = s0;
        for (size_t slot = 0; slot < slots; slot++) {
            int8x16_t centred = vreinterpretq_s8_u8(
                veorq_u8(vld1q_u8(centroids + slot * size + c), vdupq_n_u8(128)));
            int16x8_t low = vmovl_s8(vget_low_s8(centred)), high = vmovl_high_s8(centred);
            s0 = vmlal_n_s16(s0, vget_low_s16(low), weights[slot]);
            s1 = vmlal_high_n_s16(s1, low, weights[slot]);
            s2 = vmlal_n_s16(s2, vget_low_s16(high), weights[slot]);
            s3 = vmlal_high_n_s16(s3, high, weights[slot]);
        }
        vst1q_s32(out + c, s0);
        vst1q_s32(out + c + 4, s1);
        vst1q_s32(out + c + 8, s2);
        vst1q_s32(out + c + 12, s3);
    }
}

static inline uint8x16_t look_up(const uint8_t *codes, uint8x16_t low_table,
                                 uint8x16_t high_table) {
    uint8x16_t packed = vld1q_u8(codes);
    return vaddq_u8(vqtbl1q_u8(low_table, vandq_u8(packed, vdupq_n_u8(15))),
                    vqtbl1q_u8(high_table, vshrq_n_u8(packed, 4)));
}

static void scan(const uint8_t *codes, size_t blocks, size_t bytes, const uint8_t *lut,
                 uint64_t place, cd_candidates *candidates) {
    for (size_t block = 0; block < blocks; block++, place += CD_BLOCK) {
        uint16x8_t s0 = vdupq_n_u16(0), s1 = s0, s2 = s0, s3 = s0;
        for (size_t j = 0; j < bytes; j++, codes += CD_BLOCK) {
            uint8x16_t low_table = vld1q_u8(lut + 32 * j), high_table = vld1q_u8(lut + 32 * j + 16);
            uint8x16_t a = look_up(codes, low_table, high_table),
                       b = look_up(codes + 16, low_table, high_table);
            s0 = vaddw_u8(s0, vget_low_u8(a));
            s1 = vaddw_high_u8(s1, a);
            s2 = vaddw_u8(s2, vget_low_u8(b));
            s3 = vaddw_high_u8(s3, b);
        }
        if (vmaxvq_u16(vmaxq_u16(vmaxq_u16(s0, s1), vmaxq_u16(s2, s3))) < candidates->floor)
            continue;
        uint16_t sums[CD_BLOCK];
        vst1q_u16(sums, s0);
        vst1q_u16(sums + 8, s1);
        vst1q_u16(sums + 16, s2);
        vst1q_u16(sums + 24, s3);
        for (int i = 0; i < CD_BLOCK; i++)
            if (sums[i] >= candidates->floor)
                candidates->keys[candidates->count++] = cd_key(sums[i], place + i);
    }
}

const cd_kernel *cd_neon(void) {
    static const cd_kernel kernel = {"neon", project, table, scan, cd_look_up, cd_quantize_plainly};
    return &kernel;
}

#else

const cd_kernel *cd_neon(void) { return NULL; }

#endif
