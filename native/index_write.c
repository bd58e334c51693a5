/* Create and change an index, as clipdiet/runtime/index/writer.py does. It makes no partitions. */
#include "index.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <unistd.h>

#ifndef CD_MOST_ENTRIES
#define CD_MOST_ENTRIES 2048
#endif
#define LARGE (1u << 20)

static void put32(uint8_t *at, uint32_t value) { memcpy(at, &value, 4); }

static void put64(uint8_t *at, uint64_t value) { memcpy(at, &value, 8); }

static void fill_header(uint8_t header[CD_HEADER], uint64_t number, uint64_t length,
                        uint32_t checksum) {
    memcpy(header, "CDINDEX", 8);
    put32(header + 8, CD_GENERATION(number) ? 2 : 1);
    put32(header + 12, checksum);
    put64(header + 16, number);
    put64(header + 24, length);
    put32(header + 32, cd_crc32(0, header, 32));
}

/* The caller leaves room for the header at the start of `journal`. */
static cd_status write_journal(const char *folder, cd_bytes journal, uint64_t number) {
    size_t length = journal.size - CD_HEADER;
    fill_header(journal.data, number, length, cd_crc32(0, journal.data + CD_HEADER, length));
    return cd_replace_file(folder, CD_JOURNAL, journal);
}

static cd_status name_model(uint8_t *body, const cd_model *model) {
    if (!model->space || !model->image_tower || strlen(model->space) >= CD_NAME ||
        strlen(model->image_tower) >= CD_NAME)
        return CD_INVALID;
    memset(body, 0, 2 * CD_NAME);
    memcpy(body, model->space, strlen(model->space));
    memcpy(body + CD_NAME, model->image_tower, strlen(model->image_tower));
    return CD_OK;
}

static cd_status append(cd_index *index, const cd_item *items, size_t count) {
    size_t code_bytes = cd_code_bytes(index->codebook), size = count * (CD_ENTRY + code_bytes);
    uint8_t *entries = calloc(size, 1), *entry = entries, header[CD_HEADER];
    if (!entries) return CD_MEMORY;
    for (size_t i = 0; i < count; i++, entry += CD_ENTRY + code_bytes) {
        put64(entry, (uint64_t)items[i].id);
        put32(entry + 8, CD_NO_SEGMENT);
        for (uint32_t slot = 0, row; slot < index->count; slot++)
            if (cd_part_find(&index->segments[slot].part, items[i].id, &row))
                put32(entry + 8, slot), put32(entry + 12, row);
        if ((entry[16] = items[i].scan != NULL))
            memcpy(entry + CD_ENTRY, items[i].scan, code_bytes);
    }
    const uint8_t *old = index->journal.data;
    fill_header(header, cd_u64(old + 16), cd_u64(old + 24) + size,
                cd_crc32(cd_u32(old + 12), entries, size));
    char path[CD_PATH];
    int descriptor =
        cd_path(path, index->folder, CD_JOURNAL) ? -1 : open(path, O_WRONLY | O_CLOEXEC);
    bool failed = descriptor < 0 || cd_write_at(descriptor, entries, size, index->journal.size) ||
                  cd_sync(descriptor) || cd_write_at(descriptor, header, CD_HEADER, 0) ||
                  cd_sync(descriptor);
    if (descriptor >= 0) close(descriptor);
    free(entries);
    return failed ? CD_IO : CD_OK;
}

static bool merges(const cd_segment *segment, uint64_t size) {
    uint32_t rows = segment->part.count;
    if (size >= 4 * LARGE && segment->dead_count < rows) return false;
    return 4 * (uint64_t)segment->dead_count > rows || (rows < LARGE && rows <= 2 * size);
}

/* Write `added` and the live rows of the segments marked in `merged` as segment `number`. Only
 * those of its generation go into it, and they are then no longer marked. */
static cd_status write_segment(cd_index *index, bool *merged, const cd_item *added,
                               size_t added_count, uint64_t number) {
    size_t count = added_count, scan_bytes = cd_scan_bytes(index->codebook);
    for (size_t slot = 0; slot <= index->count; slot++)
        count += merged[slot] ? cd_segment_at(index, slot)->part.count : 0;
    cd_item *items = cd_allocate(count, sizeof *items);
    if (!items) return CD_MEMORY;
    for (count = 0; count < added_count; count++) items[count] = added[count];
    for (size_t slot = 0; slot <= index->count; slot++) {
        const cd_segment *segment = cd_segment_at(index, slot);
        const cd_part *part = &segment->part;
        if (!merged[slot] || CD_GENERATION(segment->number) != CD_GENERATION(number)) continue;
        merged[slot] = false;
        for (uint32_t position = 0; position < part->count; position++) {
            uint32_t row = cd_row_at(part, position);
            if (cd_bit(part->dead, row)) continue;
            const uint8_t *fine = part->fine + (size_t)row * index->codebook->fine.subspaces;
            items[count++] = (cd_item){part->ids[row], 0, cd_scan_code(part, scan_bytes, position),
                                       fine, CD_BLOCK};
        }
    }
    char name[CD_FILE_NAME];
    cd_bytes file = {0};
    cd_segment_name(name, number, 0);
    cd_status status = cd_segment_build(index->codebook, items, cd_sort_items(items, count), &file);
    if (!status) status = cd_replace_file(index->folder, name, file);
    free(items);
    free(file.data);
    return status;
}

static cd_status write_dead(const cd_index *index, const cd_segment *segment, uint64_t number) {
    char name[CD_FILE_NAME];
    size_t size = cd_bitmap_size(segment->part.count);
    put32(segment->killed + size, segment->dead_count);
    put32(segment->killed + size + 4, cd_crc32(0, segment->killed, size + 4));
    cd_segment_name(name, segment->number, number);
    return cd_replace_file(index->folder, name, (cd_bytes){segment->killed, size + 8});
}

static uint8_t *list_segment(uint8_t *listed, uint64_t number, uint64_t dead_number) {
    put64(listed, number);
    put64(listed + 8, dead_number);
    return listed + CD_LISTED;
}

/* Commit `items` by writing segments and an empty journal. `purge` drops all dead rows. The caller
 * gives `journal` room for one more segment than there is now, and sets `merged` all false. */
static cd_status write_checkpoint(cd_index *index, const cd_item *items, size_t count, bool purge,
                                  uint8_t *journal, bool *merged) {
    uint64_t number = cd_u64(index->journal.data + 16) + 1, size = 0;
    for (size_t i = 0; i < count; i++) {
        size += items[i].scan != NULL;
        for (uint32_t slot = 0, row; slot <= index->count; slot++)
            if (cd_part_find(&cd_segment_at(index, slot)->part, items[i].id, &row))
                CD_TRY(cd_segment_kill(cd_segment_at(index, slot), row));
    }
    for (size_t slot = index->count + 1; slot--;) {
        cd_segment *segment = cd_segment_at(index, slot);
        bool alike = segment->codebook == index->tail.codebook;
        merged[slot] = slot == index->count || (alike && merges(segment, size)) ||
                       (purge && segment->dead_count);
        if (!merged[slot]) continue;
        CD_TRY(cd_segment_verify(segment)); /* Again: a fresh checksum must not hide damage. */
        if (alike) size += segment->part.count - segment->dead_count;
    }
    uint8_t *first = journal + CD_HEADER + CD_IDENTITY, *listed = first;
    for (size_t slot = 0; slot < index->count; slot++) {
        const cd_segment *segment = &index->segments[slot];
        if (merged[slot]) continue;
        if (segment->killed) CD_TRY(write_dead(index, segment, number));
        listed =
            list_segment(listed, segment->number, segment->killed ? number : segment->dead_number);
    }
    for (size_t slot = 0; slot < index->count; slot++) { /* Each earlier generation apart. */
        const cd_segment *segment = &index->segments[slot];
        uint64_t age = CD_GENERATION(number) - CD_GENERATION(segment->number);
        if (!merged[slot] || !age || segment->dead_count == segment->part.count) continue;
        CD_TRY(write_segment(index, merged, NULL, 0, number - (age << 48)));
        listed = list_segment(listed, number - (age << 48), 0);
    }
    if (size) {
        CD_TRY(write_segment(index, merged, items, count, number));
        listed = list_segment(listed, number, 0);
    }
    memcpy(journal, index->journal.data, CD_HEADER + CD_IDENTITY);
    put32(first - 4, (uint32_t)((listed - first) / CD_LISTED));
    return write_journal(index->folder, (cd_bytes){journal, (size_t)(listed - journal)}, number);
}

/* Delete the segment files that the journal does not name. Readers keep what they have mapped. */
static void sweep(cd_index *index) {
    DIR *folder = opendir(index->folder);
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        const char *file = entry->d_name, *stem = file + (*file == '.'),
                   *suffix = stem + strspn(stem, "0123456789-");
        bool stale = suffix > stem &&
                     (!strcmp(suffix, ".segment") || !strcmp(suffix, ".dead") ||
                      !strcmp(suffix, ".segment.partial") || !strcmp(suffix, ".dead.partial"));
        for (size_t i = 0; stale && i < 2 * index->count; i++) {
            char name[CD_FILE_NAME];
            cd_segment_name(name, index->segments[i / 2].number,
                            i % 2 ? index->segments[i / 2].dead_number : 0);
            stale = strcmp(name, file) != 0;
        }
        if (stale) unlinkat(dirfd(folder), file, 0);
    }
    if (folder) closedir(folder);
}

/* Mark the journal in memory as stale, so that the next call reads the file again. */
static void forget(cd_index *index) { index->journal.data[0] = 0; }

static size_t entries_start(const cd_index *index) {
    return CD_HEADER + CD_IDENTITY + index->count * CD_LISTED;
}

static cd_status checkpoint(cd_index *index, const cd_item *items, size_t count, bool purge) {
    uint8_t *journal = malloc(entries_start(index) + CD_LISTED);
    bool *merged = calloc(index->count + 1, sizeof *merged);
    cd_status status = journal && merged
                           ? write_checkpoint(index, items, count, purge, journal, merged)
                           : CD_MEMORY;
    int cause = errno;
    free(journal);
    free(merged);
    uint64_t before = cd_u64(index->journal.data + 16);
    forget(index);
    /* If the new journal took its place but was not synced, a power cut may bring back the old. */
    if (cd_index_refresh(index) == CD_OK && (!status || cd_u64(index->journal.data + 16) == before))
        sweep(index);
    errno = cause;
    return status;
}

static cd_status commit(cd_index *index, cd_item *items, size_t count, const cd_model *model) {
    CD_TRY(cd_index_check_model(index, model, true));
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        bool matters = items[i].scan != NULL;
        for (uint32_t slot = 0, row; slot <= index->count && !matters; slot++)
            matters = cd_part_find(&cd_segment_at(index, slot)->part, items[i].id, &row);
        if (matters) items[kept++] = items[i];
    }
    if (!kept) return CD_OK;

    bool names = model && !index->journal.data[CD_HEADER];
    size_t entries =
        (index->journal.size - entries_start(index)) / (CD_ENTRY + cd_code_bytes(index->codebook));
    if (!names && entries + kept <= CD_MOST_ENTRIES) return append(index, items, kept);
    if (names) CD_TRY(name_model(index->journal.data + CD_HEADER, model));
    return checkpoint(index, items, kept, false);
}

/* Give `ids` their codes, or remove them if `codes` is NULL. */
static cd_status set_codes(cd_index *index, const int64_t *ids, const uint8_t *codes, size_t count,
                           const cd_model *model) {
    cd_item *items = cd_allocate(count, sizeof *items);
    if (!items) return CD_MEMORY;
    for (size_t i = 0; i < count; i++) {
        const uint8_t *code = codes ? codes + i * cd_code_bytes(index->codebook) : NULL;
        items[i] =
            (cd_item){ids[i], i, code, code ? code + cd_scan_bytes(index->codebook) : NULL, 1};
    }
    size_t distinct = cd_sort_items(items, count);
    bool invalid = codes && count && (distinct < count || items[0].id < 0);
    cd_status status = invalid ? CD_INVALID : commit(index, items, distinct, model);
    free(items);
    return status;
}

/* Wait to be the only writer, and catch up with the last. The caller calls `unlock` in any case. */
static cd_status lock(cd_index *index, int *descriptor) {
    char path[CD_PATH];
    *descriptor = -1;
    CD_TRY(cd_path(path, index->folder, "index.lock"));
    if ((*descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666)) < 0) return CD_IO;
    while (flock(*descriptor, LOCK_EX))
        if (errno != EINTR) return CD_IO;
    return cd_index_refresh_and_verify(index);
}

static cd_status unlock(int descriptor, cd_status status) {
    return descriptor < 0 ? status : cd_close(descriptor, status);
}

/* Vectors are coded under the lock, since another writer may have updated the codebook. */
cd_status cd_index_add(cd_index *index, const int64_t *ids, const float *vectors, size_t count,
                       size_t dim, const cd_model *model) {
    if (count && !vectors) return CD_INVALID;
    size_t code_bytes = cd_code_bytes(index->codebook);
    uint8_t *codes = cd_allocate(count, code_bytes);
    if (!codes) return CD_MEMORY;
    int held;
    cd_status status = lock(index, &held);
    for (size_t i = 0; i < count && !status; i++)
        status = cd_encode_by(index->codebook, index->tail.codebook, vectors + i * dim, dim,
                              codes + i * code_bytes);
    if (!status) status = set_codes(index, ids, codes, count, model);
    free(codes);
    return unlock(held, status);
}

cd_status cd_index_add_codes(cd_index *index, const int64_t *ids, const uint8_t *codes,
                             size_t count) {
    int held;
    cd_status status = lock(index, &held);
    return unlock(held, status ? status : set_codes(index, ids, codes, count, NULL));
}

cd_status cd_index_remove(cd_index *index, const int64_t *ids, size_t count) {
    return cd_index_add_codes(index, ids, NULL, count);
}

cd_status cd_index_compact(cd_index *index) {
    int held;
    cd_status status = lock(index, &held);
    return unlock(held, status ? status : checkpoint(index, NULL, 0, true));
}

/* The folder may be new, empty, or hold what a creation with this codebook left when it was
 * stopped. */
static cd_status check_vacant(const char *path, const cd_codebook *codebook) {
    DIR *folder = opendir(path);
    if (!folder) return CD_IO;
    cd_status status = CD_OK;
    for (struct dirent *entry; !status && (entry = readdir(folder));) {
        const cd_bytes *ours = !strcmp(entry->d_name, "codebook.u8")    ? &codebook->centroids
                               : !strcmp(entry->d_name, "codebook.bin") ? &codebook->transforms
                                                                        : NULL;
        cd_bytes there = {0};
        if (ours) status = cd_read_file(path, entry->d_name, &there);
        bool same = ours && there.size == ours->size && !memcmp(there.data, ours->data, ours->size);
        if (!status && !same && entry->d_name[0] != '.') status = CD_EXISTS;
        free(there.data);
    }
    closedir(folder);
    return status;
}

cd_status cd_index_create(const char *folder, const cd_codebook *codebook, const cd_model *model,
                          cd_index **index) {
    uint8_t journal[CD_HEADER + CD_IDENTITY] = {0};
    char parent[CD_PATH];
    struct timeval now;
    *index = NULL;
    if (model) CD_TRY(name_model(journal + CD_HEADER, model));
    memcpy(journal + CD_HEADER + 2 * CD_NAME,
           codebook->transforms.data + codebook->transforms.size - 4, 4);
    CD_TRY(cd_path(parent, folder, ".."));
    if (mkdir(folder, 0777) && errno != EEXIST) return CD_IO;
    /* A lock on the folder itself keeps two creations apart, and leaves no file in a stranger's. */
    int held = open(folder, O_RDONLY | O_CLOEXEC);
    cd_status status = held < 0 || flock(held, LOCK_EX) ? CD_IO : check_vacant(folder, codebook);
    gettimeofday(&now, NULL);
    if (!status) status = cd_replace_file(folder, "codebook.u8", codebook->centroids);
    if (!status) status = cd_replace_file(folder, "codebook.bin", codebook->transforms);
    if (!status)
        status = write_journal(folder, (cd_bytes){journal, sizeof journal},
                               cd_crc32(0, &now, sizeof now));
    if (!status) status = cd_sync_folder(parent);
    CD_TRY(unlock(held, status));
    return cd_index_open(folder, index);
}
