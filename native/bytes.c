/* Status messages, vectors, checked allocation, and checked reading of bytes that may be damaged.
 */
#include "internal.h"

const char *cd_message(cd_status status) {
    switch (status) {
    case CD_OK: return "done";
    case CD_INVALID: return "invalid argument: a wrong size, NaN, or a negative or repeated id";
    case CD_IO: return "a file could not be read or written";
    case CD_DAMAGED: return "a file is damaged";
    case CD_VERSION: return "a file comes from a newer clipdiet";
    case CD_MODEL: return "the index holds vectors of another embedding space or image tower";
    case CD_EXISTS: return "the folder already holds something";
    case CD_MEMORY: return "out of memory";
    case CD_LENGTH: return "a vector is too long or too short for the codebook: normalise it";
    case CD_RUNTIME: return "the runtime failed";
    case CD_MISMATCH: return "the results are not those of the golden vectors";
    }
    return "unknown status";
}

const void *cd_take(cd_sections *sections, uint64_t count, uint64_t item_size) {
    uint64_t size = sections->bytes.size, offset = sections->offset;
    if (offset > size || (item_size && count > (size - offset) / item_size))
        sections->failed = true;
    if (sections->failed) return NULL;
    sections->offset += cd_aligned(count * item_size);
    return sections->bytes.data + offset;
}

bool cd_finite(const float *values, size_t count) {
    int finite = 1; /* An int, since compilers do not vectorize a loop over a bool. */
    for (size_t i = 0; i < count; i++) finite &= fabsf(values[i]) < 1e19f;
    return finite;
}

float cd_dot(const float *a, const float *b, size_t count) {
    float lanes[8] = {0}, sum = 0; /* Separate sums, which the compiler may keep in one register. */
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        for (int lane = 0; lane < 8; lane++) lanes[lane] += a[i + lane] * b[i + lane];
    for (; i < count; i++) sum += a[i] * b[i];
    for (int lane = 0; lane < 8; lane++) sum += lanes[lane];
    return sum;
}

void cd_normalise(float *vector, size_t count) {
    double squares = 0;
    for (size_t i = 0; i < count; i++) squares += (double)vector[i] * vector[i];
    for (size_t i = 0; squares && i < count; i++) vector[i] /= (float)sqrt(squares);
}

void *cd_allocate(uint64_t count, uint64_t item_size) {
    if (item_size && count > SIZE_MAX / item_size) return NULL;
    return malloc(count && item_size ? (size_t)(count * item_size) : 1);
}

void *cd_allocate_aligned(size_t size) {
#ifdef _WIN32
    return cd_allocate(size, 1);
#else
    void *memory;
    return posix_memalign(&memory, CD_ALIGNMENT, size ? size : 1) ? NULL : memory;
#endif
}
