/* Fuzzes every loader: fuzz SEED_FOLDER WORK_FOLDER ROUNDS [SEED].
 *
 * A round damages one file of the seed folder, which holds a tokenizer and perhaps an index of
 * several generations, and then uses all of them. Checksums are made right again, so that the
 * damage reaches the code behind them. It prints how many rounds opened everything, and how many
 * were refused. Both folders are absolute paths. */
#include "index.h"

#include <glob.h>
#include <libgen.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_FILES 32

static struct {
    char name[256];
    cd_bytes bytes;
} seeds[MOST_FILES];
static size_t seed_count;
static bool has_index;
static uint64_t state = 1;

static uint32_t below(uint64_t limit) {
    state = state * 6364136223846793005ull + 1442695040888963407ull;
    return (uint32_t)((state >> 32) * limit >> 32);
}

/* Linked with --wrap=fsync: the rounds need no disk. */
int __wrap_fsync(int descriptor) { return descriptor < 0; }

static void damage(cd_bytes *file) {
    static const uint32_t edges[] = {0,          1,          2,          31,        32,
                                     255,        256,        0xFFFF,     0x10000,   0x7F800000,
                                     0x7FC00000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF};
    if (below(10) == 0) file->size = below(file->size);
    for (int edits = 1 + below(4); edits-- && file->size >= 64;) {
        size_t region = below(3), last = file->size - 4;
        size_t at = region == 0   ? 8 + below(56)
                    : region == 1 ? last - below(last < 2048 ? last : 2048)
                                  : below(last);
        at &= below(8) ? ~(size_t)3 : ~(size_t)0;
        uint32_t kind = below(3), old = cd_u32(file->data + at);
        uint32_t value = kind == 0   ? edges[below(sizeof edges / sizeof *edges)]
                         : kind == 1 ? old + below(9) - 4
                                     : below(1ull << 32);
        memcpy(file->data + at, &value, 4);
    }
}

static void seal(uint8_t *at, const uint8_t *from, size_t size) {
    uint32_t checksum = cd_crc32(0, from, size);
    memcpy(at, &checksum, 4);
}

/* The journal comes last, because it names the codebook by its checksum. */
static void reseal(cd_bytes *files, size_t damaged) {
    const char *name = seeds[damaged].name;
    cd_bytes file = files[damaged];
    if (file.size < 64) return;
    if (strstr(name, ".segment"))
        seal(file.data + 16, file.data + 64, file.size - 64), seal(file.data + 20, file.data, 20);
    if (strstr(name, ".bin") || strstr(name, ".dead"))
        seal(file.data + file.size - 4, file.data, file.size - 4);
    for (size_t i = 0; i < seed_count; i++) {
        if (strcmp(seeds[i].name, CD_JOURNAL) || files[i].size < CD_HEADER + CD_IDENTITY) continue;
        uint8_t *header = files[i].data;
        if (!strcmp(name, "codebook.bin"))
            memcpy(header + CD_HEADER + 2 * CD_NAME, file.data + file.size - 4, 4);
        if (cd_u64(header + 24) <= files[i].size - CD_HEADER)
            seal(header + 12, header + CD_HEADER, (size_t)cd_u64(header + 24));
        seal(header + 32, header, 32);
    }
}

static cd_status put(const char *folder, const char *name, cd_bytes bytes) {
    char path[CD_PATH];
    CD_TRY(cd_path(path, folder, name));
    const char *last = strrchr(path, '/') + 1, *parent = dirname(path);
    mkdir(parent, 0700);
    return cd_replace_file(parent, last, bytes);
}

static bool use_text(const char *folder) {
    char sentence[64] = "It's a d\xC3\xA9j\xC3\xA0 vu<eos> dog piza";
    for (size_t i = strlen(sentence); i + 1 < sizeof sentence; i++)
        sentence[i] = (char)(1 + below(255));
    cd_text *text;
    if (cd_text_open_any(folder, &text)) return false;
    int8_t *tokens = cd_allocate(cd_text_length(text), cd_text_width(text));
    uint8_t *mask = cd_allocate(cd_text_length(text), 1);
    if (tokens && mask) cd_text_inputs(text, sentence, tokens, mask);
    free(tokens);
    free(mask);
    cd_text_close(text);
    return true;
}

static bool use(const char *folder) {
    static float vectors[40 * CD_MOST_DIMS], scores[40];
    int64_t ids[40], found[40];
    cd_index *index;
    bool opened = use_text(folder);
    if (!has_index) return opened;
    if (cd_index_open(folder, &index)) return false;
    size_t dim = cd_codebook_dim(index->codebook);
    for (size_t i = 0; i < 40 * dim; i++) vectors[i] = (float)below(200) / 100 - 1;
    for (int i = 0; i < 40; i++) ids[i] = 17 * i;
    cd_search_options some = {.allowed = ids, .allowed_count = 40, .threads = 1},
                      few = {.probe = 0.3, .shortlist = 12, .threads = 1};
    cd_index_search(index, vectors, 2, dim, 10, &some, scores, found);
    cd_index_search(index, vectors, 2, dim, 10, &few, scores, found);
    cd_index_add(index, ids, vectors, 1 + below(40), dim, NULL);
    cd_index_remove(index, ids, below(40));
    cd_index_search(index, vectors, 1, dim, 40, NULL, scores, found);
    cd_index_close(index);
    return opened;
}

int main(int count, char **arguments) {
    if (count < 4) return 2;
    if (count > 4) state = strtoull(arguments[4], NULL, 10);
    glob_t found;
    if (chdir(arguments[1]) || glob("*", GLOB_MARK, NULL, &found)) return 2;
    has_index = access(CD_JOURNAL, F_OK) == 0;
    if ((has_index && glob("*/*", GLOB_APPEND, NULL, &found)) || found.gl_pathc > MOST_FILES)
        return 2;
    for (char **name = found.gl_pathv; *name; name++) {
        if ((*name)[strlen(*name) - 1] == '/' || strstr(*name, ".lock")) continue;
        strcpy(seeds[seed_count].name, *name);
        if (cd_read_file(".", *name, &seeds[seed_count++].bytes)) return 2;
    }
    globfree(&found);
    long rounds = atol(arguments[3]), opened = 0;
    for (long round = 0; round < rounds; round++) {
        cd_bytes files[MOST_FILES];
        size_t damaged = below(seed_count);
        for (size_t i = 0; i < seed_count; i++) {
            files[i] = (cd_bytes){cd_allocate(seeds[i].bytes.size, 1), seeds[i].bytes.size};
            memcpy(files[i].data, seeds[i].bytes.data, files[i].size);
        }
        damage(&files[damaged]);
        reseal(files, damaged);
        for (size_t i = 0; i < seed_count; i++) {
            if (put(arguments[2], seeds[i].name, files[i])) return 2;
            free(files[i].data);
        }
        opened += use(arguments[2]);
    }
    printf("%ld %ld\n", opened, rounds - opened);
    return 0;
}
