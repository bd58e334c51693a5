/* Open an index, and keep up with its writers. */
#include "index.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#define ATTEMPTS 5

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
    if (cd_u32(header + 8) != 1 && cd_u32(header + 8) != 2) return CD_VERSION;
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

static void release_generations(cd_index *index) {
    for (size_t i = 0; i < CD_MOST_GENERATIONS; i++) cd_codebook_close(index->later[i].codebook);
    memset(index->later, 0, sizeof index->later);
}

static cd_status find_codebook(cd_index *index, cd_segment *segment) {
    uint32_t number = CD_GENERATION(segment->number);
    const cd_codebook *first = segment->codebook = index->codebook;
    if (!number) return CD_OK;
    cd_generation *at = index->later;
    while (at->codebook && at->number != number)
        if (++at == index->later + CD_MOST_GENERATIONS) return CD_DAMAGED;
    if (!at->codebook) {
        char name[CD_FILE_NAME], path[CD_PATH];
        snprintf(name, sizeof name, "%u.codebook", (unsigned)(at->number = number));
        CD_TRY(cd_path(path, index->folder, name));
        CD_TRY(cd_codebook_open(path, &at->codebook));
    }
    const cd_codebook *own = segment->codebook = at->codebook;
    bool alike = own->dim == first->dim && own->scan.subspaces == first->scan.subspaces &&
                 own->scan.slots == first->scan.slots &&
                 own->fine.subspaces == first->fine.subspaces;
    return alike ? CD_OK : CD_DAMAGED;
}

/* Files that one of the `old` segments holds are taken over, and not opened again. */
static cd_status open_segment(cd_index *index, cd_segment *segment, cd_segment *old,
                              size_t old_count) {
    char name[CD_FILE_NAME];
    for (size_t i = 0; i < old_count && !segment->file.data; i++) {
        if (old[i].number != segment->number || !old[i].file.data) continue;
        segment->file = old[i].file, segment->verified = old[i].verified;
        old[i].file = (cd_bytes){0};
        if (old[i].dead_number != segment->dead_number) continue;
        segment->stored = old[i].stored;
        old[i].stored = (cd_bytes){0};
    }
    cd_segment_name(name, segment->number, 0);
    if (!segment->file.data) CD_TRY(cd_map_file(index->folder, name, &segment->file));
    CD_TRY(cd_segment_parse(index->codebook, segment));
    if (!segment->dead_number) return CD_OK;

    size_t size = cd_bitmap_size(segment->part.count);
    if (!segment->stored.data) {
        cd_bytes read;
        cd_segment_name(name, segment->number, segment->dead_number);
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
    uint64_t before = index->tail.number;
    release_journal(index);
    CD_TRY(read_journal(index));
    if ((index->tail.number = cd_u64(index->journal.data + 16)) != before)
        release_generations(index);
    const uint8_t *listed = index->journal.data + CD_HEADER + CD_IDENTITY;
    size_t count = cd_u32(listed - 4), old_count = index->count;
    cd_segment *segments = calloc(count + 1, sizeof *segments), *old = index->segments;
    if (!segments) return CD_MEMORY;
    index->segments = segments, index->count = count;
    cd_status status = find_codebook(index, &index->tail);
    for (size_t i = 0; i < count && !status; i++, listed += CD_LISTED) {
        segments[i].number = cd_u64(listed), segments[i].dead_number = cd_u64(listed + 8);
        status = find_codebook(index, &segments[i]);
        if (!status) status = open_segment(index, &segments[i], old, old_count);
    }
    if (status == CD_IO && errno == ENOENT) status = CD_DAMAGED;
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

cd_status cd_index_refresh_and_verify(cd_index *index) {
    CD_TRY(cd_index_refresh(index));
    for (size_t slot = 0; slot < index->count; slot++)
        if (!index->segments[slot].verified) CD_TRY(cd_segment_verify(&index->segments[slot]));
    return CD_OK;
}

cd_status cd_index_open(const char *folder, cd_index **opened) {
    cd_index *index = calloc(1, sizeof *index);
    cd_status status = index ? CD_OK : CD_MEMORY;
    if (!status && !(index->folder = realpath(folder, NULL))) status = CD_IO;
    if (!status) status = cd_codebook_open(folder, &index->codebook);
    if (!status) status = cd_index_refresh(index);
    /* A folder that has been an index, and has lost a file. */
    if (status == CD_IO && errno == ENOENT &&
        (cd_holds(folder, CD_JOURNAL) || cd_holds(folder, "index.lock")))
        status = CD_DAMAGED;
    if (status) cd_index_close(index);
    *opened = status ? NULL : index;
    return status;
}

void cd_index_close(cd_index *index) {
    if (!index) return;
    release_journal(index);
    release(index->segments, index->count);
    release_generations(index);
    cd_codebook_close(index->codebook);
    free(index->folder);
    free(index);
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
