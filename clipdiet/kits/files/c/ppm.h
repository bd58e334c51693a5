/* The example's photos are binary PPM files, since C has no decoder: magick photo.jpg photo.ppm */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>

#include "clipdiet_app.h"

/* The header's next number, with the one space after it. 0 if there is none. */
static inline int ppm_number(FILE *file) {
    int c = getc(file), number = 0;
    for (int in_comment = 0; c != EOF && (in_comment || isspace(c) || c == '#'); c = getc(file))
        in_comment = c == '#' || (in_comment && c != '\n');
    for (; isdigit(c) && number < 100000; c = getc(file)) number = 10 * number + c - '0';
    return isspace(c) ? number : 0;
}

/* The pixels last until the next call. A file that cannot be read ends the program. */
static inline cd_picture read_ppm(const char *path) {
    static uint8_t *pixels;
    FILE *file = fopen(path, "rb");
    if (!file) perror(path), exit(2);
    cd_picture picture = {0};
    if (getc(file) == 'P' && getc(file) == '6')
        picture.width = ppm_number(file), picture.height = ppm_number(file);
    size_t size = ppm_number(file) == 255 ? cd_picture_bytes(picture) : 0;
    free(pixels);
    if (!size || !(picture.pixels = pixels = malloc(size)) || fread(pixels, 1, size, file) != size)
        fprintf(stderr, "%s: not a whole binary PPM file of 8 bits\n", path), exit(2);
    fclose(file);
    return picture;
}
