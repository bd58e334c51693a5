/* The pixel formats that an app may bring, as the RGB that the resize takes. */
#include "app.h"

static size_t channels_of(cd_pixel_format format) {
    return format == CD_GREY ? 1 : format == CD_RGB || format == CD_BGR ? 3 : 4;
}

static size_t stride_of(cd_picture picture) {
    return picture.stride ? picture.stride : (size_t)picture.width * channels_of(picture.format);
}

/* Returns why the fields other than `pixels` describe no picture, or NULL. */
static const char *fault_of(cd_picture picture) {
    if ((unsigned)picture.format > CD_RGBA_PREMULTIPLIED) return "has an unknown format";
    if (picture.width < 1 || picture.height < 1) return "is empty";
    if (picture.width > CD_MOST_SIDE || picture.height > CD_MOST_SIDE) return "is too large";
    if (stride_of(picture) < (size_t)picture.width * channels_of(picture.format))
        return "has a stride that is shorter than a row";
    return stride_of(picture) > SIZE_MAX / 2 / (size_t)picture.height ? "has too long a stride"
                                                                      : NULL;
}

size_t cd_picture_bytes(cd_picture picture) {
    if (fault_of(picture)) return 0;
    return stride_of(picture) * (size_t)(picture.height - 1) +
           (size_t)picture.width * channels_of(picture.format);
}

cd_status cd_check_picture(cd_picture picture) {
    const char *fault = fault_of(picture);
    if (!fault && !picture.pixels) fault = "has no pixels";
    if (!fault) return CD_OK;
    return cd_fail(CD_INVALID, "the %dx%d picture %s", picture.width, picture.height, fault);
}

static void from_bgr(const uint8_t *row, size_t width, uint8_t *rgb) {
    for (size_t x = 0; x < 3 * width; x += 3)
        rgb[x] = row[x + 2], rgb[x + 1] = row[x + 1], rgb[x + 2] = row[x];
}

static void from_grey(const uint8_t *row, size_t width, uint8_t *rgb) {
    for (size_t x = 0; x < width; x++) rgb[3 * x] = rgb[3 * x + 1] = rgb[3 * x + 2] = row[x];
}

static void from_rgba(const uint8_t *row, size_t width, uint8_t *rgb) {
    for (const uint8_t *end = row + 4 * width; row < end; row += 4)
        for (int c = 0; c < 3; c++)
            *rgb++ = (uint8_t)((row[c] * row[3] + 255 * (255 - row[3]) + 127) / 255);
}

static void from_premultiplied(const uint8_t *row, size_t width, uint8_t *rgb) {
    for (const uint8_t *end = row + 4 * width; row < end; row += 4)
        for (int c = 0; c < 3; c++)
            *rgb++ = row[c] < row[3] ? (uint8_t)(row[c] + 255 - row[3]) : 255;
}

cd_status cd_resize_box(cd_filter filter, cd_picture picture, cd_box box, uint8_t *out, int size) {
    static const cd_to_rgb converters[] = {NULL, from_bgr, from_grey, from_rgba,
                                           from_premultiplied};
    size_t stride = stride_of(picture);
    const uint8_t *corner =
        picture.pixels + (size_t)box.y * stride + (size_t)box.x * channels_of(picture.format);
    cd_rows rows = {corner, box.width, box.height, stride, 3, converters[picture.format]};
    return cd_resize_rows(filter, rows, out, size);
}
