/* Open an index, keep up with its writers, and search it. */
#include "index.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#define ATTEMPTS 5
/* clipdiet/runtime/kernel.py has the same defaults. */
#define SCORED_IN_FULL 2048
#define PROBE 0.12
#define FEWEST_SCANNED 1200000.0

static void release(cd_segment *segments, size_t count) {
    for (size_t i = 0; i < count; i++) {
        cd_unmap(segments[i].file);
        free(segments[i].stored.data);
        free(segments[i].killed);
    }
    free(segments);
}

static void release_journal(cd_index *index) {
    free(index->journal.data);
    free(index->tail.file.data);
    free(index->tail.killed);
    index->journal = (cd_bytes){0};
    index->tail = (cd_segment){0};
}

static cd_status read_journal(cd_index *index) {
    CD_TRY(cd_read_file(index->folder, CD_JOURNAL, &index->journal));
    const uint8_t *header = index->journal.data, *transforms = index->codebook->transforms.data;
    if (index->journal.size < CD_HEADER || memcmp(header, "CDINDEX", 8)) return CD_DAMAGED;
    if (!cd_sealed((cd_bytes){index->journal.data, CD_HEADER})) return CD_DAMAGED;
    if (cd_u32(header + 8) != 1) return CD_VERSION;
    const uint8_t *body = header + CD_HEADER;
    uint64_t length = cd_u64(header + 24);
    if (length < CD_IDENTITY || length > index->journal.size - CD_HEADER) return CD_DAMAGED;
    index->journal.size = CD_HEADER + (size_t)length;
    uint64_t listed = CD_IDENTITY + (uint64_t)cd_u32(body + CD_IDENTITY - 4) * CD_LISTED;
    bool sound =
        cd_crc32(0, body, (size_t)length) == cd_u32(header + 12) && !body[CD_NAME - 1] &&
        !body[2 * CD_NAME - 1] &&
        cd_u32(body + 2 * CD_NAME) == cd_u32(transforms + index->codebook->transforms.size - 4) &&
        listed <= length && (length - listed) % (CD_ENTRY + cd_code_bytes(index->codebook)) == 0;
    return sound ? CD_OK : CD_DAMAGED;
}

/* Files that one of the `old` segments holds are taken over, and not opened again. */
static cd_status open_segment(cd_index *index, cd_segment *segment, cd_segment *old,
                              size_t old_count) {
    char name[CD_FILE_NAME];
    for (size_t i = 0; i < old_count && !segment->file.data; i++) {
        if (old[i].number != segment->number || old[i].dead_generation != segment->dead_generation)
            continue;
        segment->file = old[i].file, segment->stored = old[i].stored;
        old[i].file = old[i].stored = (cd_bytes){0};
    }
    cd_segment_name(name, segment->number, 0);
    if (!segment->file.data) CD_TRY(cd_map_file(index->folder, name, &segment->file));
    CD_TRY(cd_segment_parse(index->codebook, segment));
    if (!segment->dead_generation) return CD_OK;

    size_t size = cd_bitmap_size(segment->part.count);
    if (!segment->stored.data) {
        cd_bytes read;
        cd_segment_name(name, segment->number, segment->dead_generation);
        CD_TRY(cd_read_file(index->folder, name, &read));
        if (read.size != size + 8 || !cd_sealed(read) ||
            cd_u32(read.data + size) > segment->part.count) {
            free(read.data);
            return CD_DAMAGED;
        }
        segment->stored = read;
    }
    segment->part.dead = segment->stored.data;
    segment->dead_count = segment->stored_dead = cd_u32(segment->stored.data + size);
    return CD_OK;
}

static cd_status replay(cd_index *index, const uint8_t *entry) {
    size_t size = CD_ENTRY + cd_code_bytes(index->codebook);
    size_t count = (size_t)(index->journal.data + index->journal.size - entry) / size;
    cd_item *items = cd_allocate(count, sizeof *items);
    cd_status status = items ? CD_OK : CD_MEMORY;
    for (size_t i = 0; i < count && !status; i++, entry += size) {
        const uint8_t *code = entry + CD_ENTRY;
        uint32_t slot = cd_u32(entry + 8);
        items[i] = (cd_item){(int64_t)cd_u64(entry), i, entry[16] ? code : NULL,
                             code + cd_scan_bytes(index->codebook), 1};
        if (slot < index->count)
            status = cd_segment_kill(&index->segments[slot], cd_u32(entry + 12));
        else if (slot != CD_NO_SEGMENT) status = CD_DAMAGED;
    }
    if (!status)
        status = cd_segment_build(index->codebook, items, cd_sort_items(items, count),
                                  &index->tail.file);
    free(items);
    return status ? status : cd_segment_parse(index->codebook, &index->tail);
}

static cd_status load(cd_index *index) {
    release_journal(index);
    CD_TRY(read_journal(index));
    const uint8_t *listed = index->journal.data + CD_HEADER + CD_IDENTITY;
    size_t count = cd_u32(listed - 4), old_count = index->count;
    cd_segment *segments = calloc(count + 1, sizeof *segments), *old = index->segments;
    if (!segments) return CD_MEMORY;
    index->segments = segments, index->count = count;
    cd_status status = CD_OK;
    for (size_t i = 0; i < count && !status; i++, listed += CD_LISTED) {
        segments[i].number = cd_u64(listed), segments[i].dead_generation = cd_u64(listed + 8);
        status = open_segment(index, &segments[i], old, old_count);
        if (status == CD_IO && errno == ENOENT) status = CD_DAMAGED;
    }
    release(old, old_count);
    return status ? status : replay(index, listed);
}

static bool is_current(const cd_index *index) {
    char path[CD_PATH];
    uint8_t header[CD_HEADER];
    int descriptor = index->journal.data && !cd_path(path, index->folder, CD_JOURNAL)
                         ? open(path, O_RDONLY | O_CLOEXEC)
                         : -1;
    if (descriptor < 0) return false;
    bool current = read(descriptor, header, CD_HEADER) == CD_HEADER &&
                   !memcmp(header, index->journal.data, CD_HEADER);
    close(descriptor);
    return current;
}

cd_status cd_index_refresh(cd_index *index) {
    if (is_current(index)) return CD_OK;
    cd_status status = CD_DAMAGED;
    /* A writer may be halfway through the header, or have just swept a segment away. */
    for (int attempt = 0; attempt < ATTEMPTS && status == CD_DAMAGED; attempt++)
        status = load(index);
    if (status) release_journal(index);
    return status;
}

cd_status cd_index_open(const char *folder, cd_index **opened) {
    cd_index *index = calloc(1, sizeof *index);
    cd_status status = index ? CD_OK : CD_MEMORY;
    if (!status && !(index->folder = realpath(folder, NULL))) status = CD_IO;
    if (!status) status = cd_codebook_open(folder, &index->codebook);
    if (!status) status = cd_index_refresh(index);
    if (status) cd_index_close(index);
    *opened = status ? NULL : index;
    return status;
}

void cd_index_close(cd_index *index) {
    if (!index) return;
    release_journal(index);
    release(index->segments, index->count);
    cd_codebook_close(index->codebook);
    free(index->folder);
    free(index);
}

cd_status cd_index_count(cd_index *index, uint64_t *count) {
    CD_TRY(cd_index_refresh(index));
    *count = 0;
    for (size_t slot = 0; slot <= index->count; slot++)
        *count += cd_segment_at(index, slot)->part.count - cd_segment_at(index, slot)->dead_count;
    return CD_OK;
}

cd_status cd_index_check_model(const cd_index *index, const cd_model *model, bool image_tower_too) {
    const char *space = (const char *)index->journal.data + CD_HEADER;
    if (!model || !*space) return CD_OK;
    if (!model->space || (image_tower_too && !model->image_tower)) return CD_INVALID;
    return strcmp(space, model->space) ||
                   (image_tower_too && strcmp(space + CD_NAME, model->image_tower))
               ? CD_MODEL
               : CD_OK;
}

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

cd_status cd_index_search(cd_index *index, const float *queries, size_t count, size_t dim, size_t k,
                          const cd_search_options *given, float *scores, int64_t *ids) {
    cd_search_options options = given ? *given : (cd_search_options){0};
    if (dim != index->codebook->dim || k > 1000000 || !(options.probe >= 0 && options.probe <= 1))
        return CD_INVALID;
    CD_TRY(cd_index_refresh(index));
    CD_TRY(cd_index_check_model(index, options.model, false));
    uint64_t bytes = (index->count + 1) * sizeof(cd_part), live = 0, partitions = 0,
             partitioned = 0;
    for (size_t slot = 0; options.allowed && slot <= index->count; slot++)
        bytes += cd_bitmap_size(cd_segment_at(index, slot)->part.count);
    cd_part *parts = cd_allocate(bytes, 1);
    if (!parts) return CD_MEMORY;

    uint8_t *bits = (uint8_t *)(parts + index->count + 1);
    for (size_t slot = 0; slot <= index->count; slot++) {
        cd_part *part = &parts[slot];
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
    cd_plan plan = {index->codebook,
                    cd_fastest_kernel(),
                    parts,
                    index->count + 1,
                    k,
                    shortlist,
                    (size_t)ceil(fmin(probe, 1) * partitions)};
    long cores = options.threads ? options.threads : sysconf(_SC_NPROCESSORS_ONLN);
    cd_status status = cd_search(&plan, queries, count, cores > 1 ? (int)cores : 1, scores, ids);
    free(parts);
    return status;
}
