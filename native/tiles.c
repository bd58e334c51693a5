/* Where a frame's tiles lie, and where its heat is. These are the twins of `Layout.boxes` in
 * clipdiet/runtime/tiles.py and of `hot_box` in heat.py, and a test holds them to those. */
#include "app.h"

#define MOST_TILES 1024

static cd_box tile_size(const cd_layout *layout, cd_box region) {
    double width = region.width, height = region.height;
    if (layout->tile_width) width = layout->tile_width, height = layout->tile_height;
    else if (layout->has_aspects && width / height > layout->widest)
        width = ceil(height * layout->usual - 1e-6);
    else if (layout->has_aspects && width / height < layout->tallest)
        height = ceil(width / layout->usual - 1e-6);
    return (cd_box){0, 0, (int)fmax(1, fmin(width, region.width)),
                    (int)fmax(1, fmin(height, region.height))};
}

static int tiles_along(int length, int side, double overlap) {
    return 1 + (int)ceil((length - side) / fmax(1, side * (1 - overlap)) - 1e-9);
}

/* Where tile `i` of `count` starts, if the last one starts at `last`. */
static int start_of(int i, int count, int last) {
    return count > 1 ? (int)rint(i * ((double)last / (count - 1))) : 0;
}

cd_status cd_cut_tiles(const cd_layout *layout, int width, int height, cd_box **tiles,
                       size_t *count) {
    cd_box region = layout->region.width ? layout->region : (cd_box){0, 0, width, height};
    if (region.x + region.width > width || region.y + region.height > height)
        return cd_fail(CD_INVALID, "the region %d,%d,%d,%d lies outside the %dx%d frame", region.x,
                       region.y, region.width, region.height, width, height);
    cd_box tile = tile_size(layout, region);
    int across = tiles_along(region.width, tile.width, layout->overlap);
    int down = tiles_along(region.height, tile.height, layout->overlap);
    if ((long long)across * down > MOST_TILES)
        return cd_fail(CD_INVALID, "a %dx%d frame has %lld tiles of %dx%d, and the most is %d",
                       width, height, (long long)across * down, tile.width, tile.height,
                       MOST_TILES);
    *count = (size_t)(across * down);
    if (!(*tiles = cd_allocate(*count, sizeof **tiles))) return cd_about(CD_MEMORY, "the frame");
    for (int i = 0; i < across * down; i++) {
        tile.x = region.x + start_of(i % across, across, region.width - tile.width);
        tile.y = region.y + start_of(i / across, down, region.height - tile.height);
        (*tiles)[i] = tile;
    }
    return CD_OK;
}

static int by_heat(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

/* The first patch and the one after the last, along each side. */
typedef struct {
    size_t left, right, top, bottom;
} extent;

/* Spread from `peak` over the patches that reach `least`, and cool each one that is met. */
static extent spread(float *heat, size_t rows, size_t columns, size_t peak, float least,
                     size_t *waiting) {
    extent found = {columns, 0, rows, 0};
    size_t count = 0;
    heat[waiting[count++] = peak] = -INFINITY;
    while (count) {
        size_t at = waiting[--count], x = at % columns, y = at / columns;
        if (x < found.left) found.left = x;
        if (x >= found.right) found.right = x + 1;
        if (y < found.top) found.top = y;
        if (y >= found.bottom) found.bottom = y + 1;
        for (size_t row = y - (y > 0); row <= y + 1 && row < rows; row++)
            for (size_t column = x - (x > 0); column <= x + 1 && column < columns; column++)
                if (heat[at = row * columns + column] >= least)
                    heat[waiting[count++] = at] = -INFINITY;
    }
    return found;
}

cd_status cd_hot_box(const float *heat, size_t rows, size_t columns, cd_box tile, cd_box *box) {
    size_t count = rows * columns, peak = 0, *waiting = cd_allocate(count, sizeof *waiting);
    float *copy = cd_allocate(count, sizeof *copy);
    bool ready = waiting && copy;
    if (ready) {
        for (size_t i = 0; i < count; i++) peak = heat[i] > heat[peak] ? i : peak;
        qsort(memcpy(copy, heat, count * sizeof *copy), count, sizeof *copy, by_heat);
        float median = (copy[(count - 1) / 2] + copy[count / 2]) / 2;
        memcpy(copy, heat, count * sizeof *copy);
        extent hot = spread(copy, rows, columns, peak, (median + heat[peak]) / 2, waiting);
        uint64_t width = (uint64_t)tile.width, height = (uint64_t)tile.height;
        int left = (int)(hot.left * width / columns), right = (int)(hot.right * width / columns);
        int top = (int)(hot.top * height / rows), bottom = (int)(hot.bottom * height / rows);
        *box = (cd_box){tile.x + left, tile.y + top, right > left ? right - left : 1,
                        bottom > top ? bottom - top : 1};
    }
    free(waiting);
    free(copy);
    return cd_about(ready ? CD_OK : CD_MEMORY, "the heat map");
}
