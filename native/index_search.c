/* Search an index: each generation of its codebook alone, and then the best of all. */
#include "index.h"

#include <unistd.h>

/* clipdiet/runtime/index/search.py has the same defaults. */
#define SCORED_IN_FULL 2048
#define PROBE 0.12
#define FEWEST_SCANNED 1200000.0

/* Mark as dead, in `bits`, all that is not allowed. Returns the number of rows that are left. */
static uint32_t restrict_part(cd_part *part, const cd_search_options *options, uint8_t *bits) {
    uint32_t live = 0, row;
    memset(bits, 255, cd_bitmap_size(part->count));
    for (size_t i = 0; i < options->allowed_count; i++) {
        if (!cd_part_find(part, options->allowed[i], &row)) continue;
        live += cd_bit(bits, row);
        bits[row >> 3] &= (uint8_t)~(1 << (row & 7));
    }
    part->dead = bits;
    return live;
}

static cd_status search_generation(cd_index *index, const cd_codebook *codebook,
                                   const float *queries, size_t count, size_t k,
                                   cd_search_options options, float *scores, int64_t *ids) {
    uint64_t bytes = (index->count + 1) * sizeof(cd_part), live = 0, partitions = 0,
             partitioned = 0;
    for (size_t slot = 0; options.allowed && slot <= index->count; slot++)
        bytes += cd_bitmap_size(cd_segment_at(index, slot)->part.count);
    cd_part *parts = cd_allocate(bytes, 1);
    if (!parts) return CD_MEMORY;

    uint8_t *bits = (uint8_t *)(parts + index->count + 1);
    size_t part_count = 0;
    for (size_t slot = 0; slot <= index->count; slot++) {
        if (cd_segment_at(index, slot)->codebook != codebook) continue;
        cd_part *part = &parts[part_count++];
        *part = cd_segment_at(index, slot)->part;
        uint32_t rows = part->count - cd_segment_at(index, slot)->dead_count;
        if (options.allowed)
            rows = restrict_part(part, &options, bits), bits += cd_bitmap_size(part->count);
        live += rows, partitions += part->partitions, partitioned += part->partitions ? rows : 0;
    }
    size_t shortlist = options.shortlist;
    if (!shortlist && live <= SCORED_IN_FULL) shortlist = (size_t)live;
    if (!shortlist) {
        size_t large = 80 + 8 * k + (size_t)(live < 800000 ? live / 200 : 3800 + live / 4000);
        size_t small = live / 90 > 20 + 10 * k ? (size_t)(live / 90) : 20 + 10 * k;
        shortlist = small < large ? small : large;
    }
    shortlist = shortlist < k ? k : shortlist;
    shortlist = shortlist <= live ? shortlist : live ? (size_t)live : 1;
    double probe =
        options.probe ? options.probe
        : options.allowed
            ? 1
            : fmax(PROBE, fmax(FEWEST_SCANNED, 4.0 * shortlist) / fmax(1, (double)partitioned));
    cd_plan plan = {codebook,
                    cd_fastest_kernel(),
                    parts,
                    part_count,
                    k,
                    shortlist,
                    (size_t)ceil(fmin(probe, 1) * partitions)};
    long cores = options.threads ? options.threads : sysconf(_SC_NPROCESSORS_ONLN);
    cd_status status = cd_search(&plan, queries, count, cores > 1 ? (int)cores : 1, scores, ids);
    free(parts);
    return status;
}

/* Leave in the first ranking the best `k` of both. Of equal scores, the lower id comes first. */
static void merge(float *scores, int64_t *ids, const float *more, const int64_t *more_ids,
                  size_t k) {
    size_t a = 0, b = 0;
#define AHEAD(a, b) (scores[a] > more[b] || (scores[a] == more[b] && ids[a] < more_ids[b]))
    while (a + b < k) AHEAD(a, b) ? a++ : b++;
    while (b) {
        size_t to = a + b - 1;
        if (a && !AHEAD(a - 1, b - 1)) a--, scores[to] = scores[a], ids[to] = ids[a];
        else b--, scores[to] = more[b], ids[to] = more_ids[b];
    }
#undef AHEAD
}

cd_status cd_index_search(cd_index *index, const float *queries, size_t count, size_t dim, size_t k,
                          const cd_search_options *given, float *scores, int64_t *ids) {
    cd_search_options options = given ? *given : (cd_search_options){0};
    if (dim != index->codebook->dim || k > CD_MOST_HITS ||
        !(options.probe >= 0 && options.probe <= 1))
        return CD_INVALID;
    CD_TRY(cd_index_refresh_and_verify(index));
    CD_TRY(cd_index_check_model(index, options.model, false));
    CD_TRY(search_generation(index, index->codebook, queries, count, k, options, scores, ids));
    if (!index->later[0].codebook) return CD_OK;

    float *more = cd_allocate(count, k * sizeof *more);
    int64_t *more_ids = cd_allocate(count, k * sizeof *more_ids);
    cd_status status = more && more_ids ? CD_OK : CD_MEMORY;
    for (size_t g = 0; g < CD_MOST_GENERATIONS && index->later[g].codebook && !status; g++) {
        status = search_generation(index, index->later[g].codebook, queries, count, k, options,
                                   more, more_ids);
        for (size_t at = 0; at < count * k && !status; at += k)
            merge(scores + at, ids + at, more + at, more_ids + at, k);
    }
    free(more);
    free(more_ids);
    return status;
}
