/* What an index holds: how many items, their ids, and the vectors that their codes stand for. */
#include "index.h"

uint64_t cd_index_live(cd_index *index) {
    uint64_t count = 0;
    for (size_t slot = 0; slot <= index->count; slot++)
        count += cd_segment_at(index, slot)->part.count - cd_segment_at(index, slot)->dead_count;
    return count;
}

cd_status cd_index_count(cd_index *index, uint64_t *count) {
    CD_TRY(cd_index_refresh(index));
    *count = cd_index_live(index);
    return CD_OK;
}

static int by_value(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

cd_status cd_index_ids(cd_index *index, int64_t **ids, size_t *count) {
    *ids = NULL, *count = 0;
    CD_TRY(cd_index_refresh_and_verify(index));
    uint64_t rows = 0;
    for (size_t slot = 0; slot <= index->count; slot++)
        rows += cd_segment_at(index, slot)->part.count;
    if (!(*ids = cd_allocate(rows, sizeof **ids))) return CD_MEMORY;
    for (size_t slot = 0; slot <= index->count; slot++) {
        const cd_part *part = &cd_segment_at(index, slot)->part;
        for (uint32_t row = 0; row < part->count; row++)
            if (!cd_bit(part->dead, row)) (*ids)[(*count)++] = part->ids[row];
    }
    qsort(*ids, *count, sizeof **ids, by_value);
    return CD_OK;
}

/* Where a row's scan code lies. Within each partition the rows rise. */
static bool find_position(const cd_part *part, uint32_t row, uint32_t *position) {
    *position = row;
    for (uint32_t p = 0; p < part->partitions; p++) {
        uint32_t low = part->starts[p], high = part->starts[p + 1];
        while (low < high) {
            *position = low + (high - low) / 2;
            if (part->rows[*position] == row) return true;
            if (part->rows[*position] < row) low = *position + 1;
            else high = *position;
        }
    }
    return !part->partitions;
}

cd_status cd_index_decode(cd_index *index, int64_t id, float *vector) {
    for (uint32_t slot = 0, row, position; slot <= index->count; slot++) {
        const cd_segment *segment = cd_segment_at(index, slot);
        const cd_part *part = &segment->part;
        if (!cd_part_find(part, id, &row) || !find_position(part, row, &position)) continue;
        uint8_t code[CD_MOST_CODE_BYTES];
        size_t scan_bytes = cd_scan_bytes(index->codebook),
               fine_bytes = index->codebook->fine.subspaces;
        for (size_t j = 0; j < scan_bytes; j++)
            code[j] = cd_scan_code(part, scan_bytes, position)[j * CD_BLOCK];
        memcpy(code + scan_bytes, part->fine + row * fine_bytes, fine_bytes);
        cd_decode(segment->codebook, code, vector);
        return CD_OK;
    }
    return CD_DAMAGED;
}
