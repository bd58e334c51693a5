/* Reading, mapping and durably writing files, on POSIX. */
#include "internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

cd_status cd_path(char path[CD_PATH], const char *folder, const char *name) {
    int length = snprintf(path, CD_PATH, "%s%s%s", folder ? folder : "", folder ? "/" : "", name);
    return length >= 0 && length < CD_PATH ? CD_OK : CD_INVALID;
}

bool cd_holds(const char *folder, const char *name) {
    char path[CD_PATH];
    int cause = errno;
    bool there = !cd_path(path, folder, name) && !access(path, F_OK);
    errno = cause;
    return there;
}

cd_status cd_close(int descriptor, cd_status status) {
    int cause = errno;
    close(descriptor);
    errno = cause;
    return status;
}

static cd_status open_file(const char *folder, const char *name, int *descriptor, size_t *size) {
    char path[CD_PATH];
    struct stat facts;
    CD_TRY(cd_path(path, folder, name));
    /* Without O_NONBLOCK, a pipe in a file's place would wait for its writer. */
    if ((*descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)) < 0) return CD_IO;
    if (fstat(*descriptor, &facts)) return cd_close(*descriptor, CD_IO);
    if ((uint64_t)facts.st_size > SIZE_MAX / 2) return cd_close(*descriptor, CD_MEMORY);
    *size = (size_t)facts.st_size;
    return CD_OK;
}

cd_status cd_read_file(const char *folder, const char *name, cd_bytes *bytes) {
    int descriptor;
    size_t size;
    *bytes = (cd_bytes){0};
    CD_TRY(open_file(folder, name, &descriptor, &size));
    if (!(bytes->data = cd_allocate_aligned(size))) return cd_close(descriptor, CD_MEMORY);
    while (bytes->size < size) {
        ssize_t got = read(descriptor, bytes->data + bytes->size, size - bytes->size);
        if (got == 0) break;
        if (got > 0) bytes->size += (size_t)got;
        else if (errno != EINTR) {
            free(bytes->data);
            *bytes = (cd_bytes){0};
            return cd_close(descriptor, CD_IO);
        }
    }
    return cd_close(descriptor, CD_OK);
}

cd_status cd_map_file(const char *folder, const char *name, cd_bytes *bytes) {
    int descriptor;
    size_t size;
    *bytes = (cd_bytes){0};
    CD_TRY(open_file(folder, name, &descriptor, &size));
    if (size == 0) return cd_close(descriptor, CD_DAMAGED);
    void *data = mmap(NULL, size, PROT_READ, MAP_SHARED, descriptor, 0);
    if (data == MAP_FAILED) return cd_close(descriptor, CD_IO);
    *bytes = (cd_bytes){data, size};
    return cd_close(descriptor, CD_OK);
}

void cd_unmap(cd_bytes bytes) {
    if (bytes.data) munmap(bytes.data, bytes.size);
}

cd_status cd_write_at(int descriptor, const void *data, size_t size, uint64_t offset) {
    for (size_t done = 0; done < size;) {
        ssize_t wrote =
            pwrite(descriptor, (const uint8_t *)data + done, size - done, (off_t)(offset + done));
        if (wrote > 0) done += (size_t)wrote;
        else if (wrote == 0 || errno != EINTR) return CD_IO;
    }
    return CD_OK;
}

cd_status cd_sync(int descriptor) {
#ifdef F_FULLFSYNC /* Apple's fsync stops at the drive's cache. */
    if (fcntl(descriptor, F_FULLFSYNC) == 0) return CD_OK;
#endif
    return fsync(descriptor) ? CD_IO : CD_OK;
}

cd_status cd_sync_folder(const char *folder) {
    int descriptor = open(folder, O_RDONLY | O_CLOEXEC);
    return descriptor < 0 ? CD_IO : cd_close(descriptor, cd_sync(descriptor));
}

cd_status cd_replace_file(const char *folder, const char *name, cd_bytes bytes) {
    char partial_name[96], partial[CD_PATH], path[CD_PATH];
    snprintf(partial_name, sizeof partial_name, ".%s.partial", name);
    CD_TRY(cd_path(partial, folder, partial_name));
    CD_TRY(cd_path(path, folder, name));
    int descriptor = open(partial, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (descriptor < 0) return CD_IO;
    cd_status status = cd_write_at(descriptor, bytes.data, bytes.size, 0);
    status = cd_close(descriptor, status ? status : cd_sync(descriptor));
    if (status == CD_OK && rename(partial, path) == 0) return cd_sync_folder(folder);
    int cause = errno;
    unlink(partial);
    errno = cause;
    return CD_IO;
}

cd_status cd_codebook_open(const char *folder, cd_codebook **codebook) {
    cd_bytes centroids, transforms;
    *codebook = NULL;
    CD_TRY(cd_read_file(folder, "codebook.u8", &centroids));
    cd_status status = cd_read_file(folder, "codebook.bin", &transforms);
    if (status) free(centroids.data);
    return status ? status : cd_codebook_parse(centroids, transforms, codebook);
}
