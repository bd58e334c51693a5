/* The antialiased resize: across, then down, each rounded to bytes, as Pillow does it. */
#include "internal.h"

#define FRACTION 22 /* bits of a weight */

typedef struct {
    int *first, *count, taps;
    int32_t *weights; /* [size, taps] */
} filter;

/* Keys' cubic with a = -1/2. */
static double cubic(double x) {
    x = fabs(x);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

static double triangle(double x) { return fmax(1 - fabs(x), 0); }

/* To shrink, the curve is widened by the same factor. That is the antialiasing. */
static bool make_filter(cd_filter kind, int from, int to, filter *f) {
    double scale = (double)from / to, width = scale > 1 ? scale : 1;
    double (*curve)(double) = kind == CD_BILINEAR ? triangle : cubic;
    double reach = kind == CD_BILINEAR ? width : 2 * width;
    f->taps = 2 * (int)ceil(reach) + 1;
    f->first = cd_allocate(2 * (uint64_t)to, sizeof(int));
    f->weights = cd_allocate((uint64_t)to * f->taps, sizeof(int32_t));
    if (!f->first || !f->weights) return false;
    f->count = f->first + to;
    for (int i = 0; i < to; i++) {
        double centre = (i + 0.5) * scale, total = 0;
        int first = (int)fmax(centre - reach + 0.5, 0), end = (int)fmin(centre + reach + 0.5, from);
        for (int x = first; x < end; x++) total += curve((x - centre + 0.5) / width);
        for (int x = first; x < end; x++) {
            double weight = curve((x - centre + 0.5) / width) / total;
            f->weights[(size_t)i * f->taps + (x - first)] =
                (int32_t)lround(weight * (1 << FRACTION));
        }
        f->first[i] = first;
        f->count[i] = end - first;
    }
    return true;
}

/* Output pixel i, from a line of pixels that lie `step` bytes apart. */
static inline void apply(const filter *f, int i, const uint8_t *line, size_t step, uint8_t *out) {
    const int32_t *weights = f->weights + (size_t)i * f->taps, half = 1 << (FRACTION - 1);
    int32_t sums[3] = {half, half, half};
    line += f->first[i] * step;
    for (int tap = 0; tap < f->count[i]; tap++)
        for (int c = 0; c < 3; c++) sums[c] += line[tap * step + c] * weights[tap];
    for (int c = 0; c < 3; c++)
        out[c] = sums[c] < 0 ? 0 : sums[c] >> FRACTION > 255 ? 255 : (uint8_t)(sums[c] >> FRACTION);
}

cd_status cd_resize(const uint8_t *pixels, int width, int height, size_t stride, int channels,
                    uint8_t *out, int size) {
    return cd_resize_with(CD_BICUBIC, pixels, width, height, stride, channels, out, size);
}

cd_status cd_resize_with(cd_filter kind, const uint8_t *pixels, int width, int height,
                         size_t stride, int channels, uint8_t *out, int size) {
    if (kind != CD_BICUBIC && kind != CD_BILINEAR) return CD_INVALID;
    if (width < 1 || height < 1 || size < 1 || width > CD_MOST_SIDE || height > CD_MOST_SIDE ||
        size > 4096)
        return CD_INVALID;
    if ((channels != 3 && channels != 4) || stride < (size_t)width * channels) return CD_INVALID;
    return cd_resize_rows(kind, (cd_rows){pixels, width, height, stride, (size_t)channels, NULL},
                          out, size);
}

cd_status cd_resize_rows(cd_filter kind, cd_rows rows, uint8_t *out, int size) {
    filter across = {0}, down = {0};
    size_t row = 3 * (size_t)size;
    uint8_t *narrow = cd_allocate(rows.height, row), *rgb = cd_allocate(rows.width, 3);
    bool ready = narrow && rgb && make_filter(kind, rows.width, size, &across) &&
                 make_filter(kind, rows.height, size, &down);
    for (int y = 0; ready && y < rows.height; y++) {
        const uint8_t *line = rows.pixels + y * rows.stride;
        if (rows.convert) rows.convert(line, (size_t)rows.width, rgb), line = rgb;
        for (int x = 0; x < size; x++) apply(&across, x, line, rows.step, narrow + y * row + 3 * x);
    }
    for (int y = 0; ready && y < size; y++)
        for (int x = 0; x < size; x++) apply(&down, y, narrow + 3 * x, row, out + y * row + 3 * x);
    void *held[] = {narrow, rgb, across.first, across.weights, down.first, down.weights};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) free(held[i]);
    return ready ? CD_OK : CD_MEMORY;
}
