/* Read a codebook, and encode and decode vectors with it. */
#include "internal.h"

static bool take_layer(cd_sections *transforms, cd_sections *centroids, const uint8_t *sizes,
                       uint32_t size, uint32_t axes, cd_layer *layer) {
    layer->subspaces = cd_u32(sizes);
    layer->slots = cd_u32(sizes + 4);
    layer->size = size;
    layer->bounds = cd_take(transforms, (uint64_t)layer->subspaces + 1, 4);
    layer->axes = cd_take(transforms, layer->slots, 4);
    layer->steps = cd_take(transforms, layer->slots, 4);
    layer->centroids = cd_take(centroids, layer->slots, size);
    if (transforms->failed || centroids->failed || layer->slots > axes) return false;
    for (uint32_t j = 0; j < layer->subspaces; j++)
        if (layer->bounds[j] >= layer->bounds[j + 1]) return false;
    for (uint32_t slot = 0; slot < layer->slots; slot++)
        if (layer->axes[slot] >= axes) return false;
    return layer->bounds[0] == 0 && layer->bounds[layer->subspaces] == layer->slots &&
           cd_finite(layer->steps, layer->slots);
}

/* Estimate the accepted vector lengths of a codebook whose file records none.
 * clipdiet/runtime/pq/lengths.py explains each step. */
static void estimate_lengths(cd_codebook *book) {
    const int16_t *mean = book->decoder + (size_t)book->axes * book->dim;
    double mean_scale = book->decoder_scales[book->axes], centre = 0, spread = 0, along = 0;
    for (size_t i = 0; i < book->dim; i++) centre += mean[i] * mean[i] * mean_scale * mean_scale;
    const cd_layer *layers[] = {&book->scan, &book->fine};
    for (int l = 0; l < 2; l++)
        for (uint32_t j = 0, slot = 0; slot < layers[l]->slots; slot++) {
            const cd_layer *layer = layers[l];
            j += slot == layer->bounds[j + 1];
            const uint8_t *centroids = layer->centroids + (size_t)slot * layer->size;
            const int16_t *row = book->decoder + (size_t)layer->axes[slot] * book->dim;
            int64_t squares = 0, row_squares = 0, product = 0;
            for (uint32_t c = 0; c < layer->size; c++)
                squares += (centroids[c] - 128) * (centroids[c] - 128);
            for (size_t i = 0; i < book->dim; i++)
                row_squares += row[i] * row[i], product += row[i] * mean[i];
            double size = layer->bounds[j + 1] - layer->bounds[j];
            double step = (double)layer->steps[slot] * book->decoder_scales[layer->axes[slot]];
            double variance = (double)squares / layer->size * step * step * size / (size + 2);
            spread += variance * (double)row_squares;
            along += variance * pow((double)product * mean_scale, 2);
        }
    double length = sqrt(centre + spread);
    double narrowness = centre ? fmin(fmax(1 - 3.5 * sqrt(along) / centre, 0), 1 / 1.15) : 0;
    bool like_unit = length >= 0.75 && length <= 1.05;
    book->shortest = (like_unit ? length : length / 2) * narrowness;
    book->longest =
        like_unit ? fmax(length, 1) : sqrt(centre + 2 * spread * book->dim / book->axes);
    book->longest /= fmax(narrowness, 1 / 8.0);
}

/* Work out what encoding reads. */
static bool make_real(cd_layer *layer) {
    size_t size = layer->size, bytes = (layer->slots + layer->subspaces) * size * sizeof(float);
    if (!(layer->real = cd_allocate_aligned(bytes))) return false;
    layer->lengths = layer->real + layer->slots * size;
    memset(layer->real, 0, bytes);
    for (uint32_t j = 0; j < layer->subspaces; j++)
        for (uint32_t slot = layer->bounds[j]; slot < layer->bounds[j + 1]; slot++)
            for (size_t c = 0; c < size; c++) {
                float x = (float)(layer->centroids[slot * size + c] - 128) * layer->steps[slot];
                layer->real[slot * size + c] = x;
                layer->lengths[j * size + c] += x * x;
            }
    return true;
}

static cd_status parse(cd_codebook *book) {
    const uint8_t *header = book->transforms.data;
    if (book->transforms.size < CD_ALIGNMENT || memcmp(header, "CDCODEBK", 8)) return CD_DAMAGED;
    if (!cd_sealed(book->transforms)) return CD_DAMAGED;
    book->fine.trellis = cd_u32(header + 8) == 2;
    if (cd_u32(header + 8) != 1 && !book->fine.trellis) return CD_VERSION;
    if (cd_crc32(0, book->centroids.data, book->centroids.size) != cd_u32(header + 36))
        return CD_DAMAGED;
    book->dim = cd_u32(header + 12);
    book->axes = cd_u32(header + 16);
    if (!book->dim || book->dim > CD_MOST_DIMS || book->axes > book->dim) return CD_DAMAGED;

    cd_sections transforms = {book->transforms, CD_ALIGNMENT, false},
                centroids = {book->centroids, 0, false};
    book->encoder = cd_take(&transforms, book->axes, 2 * book->dim);
    book->encoder_scales = cd_take(&transforms, book->axes, 4);
    book->decoder = cd_take(&transforms, book->axes + 1, 2 * book->dim);
    book->decoder_scales = cd_take(&transforms, book->axes + 1, 4);
    bool sound = take_layer(&transforms, &centroids, header + 20, 16, book->axes, &book->scan) &&
                 take_layer(&transforms, &centroids, header + 28, 256, book->axes, &book->fine) &&
                 book->scan.subspaces % 2 == 0 && cd_scan_bytes(book) <= CD_MOST_SCAN_BYTES &&
                 book->fine.subspaces > 0 && cd_code_bytes(book) <= CD_MOST_CODE_BYTES &&
                 cd_finite(book->encoder_scales, book->axes) &&
                 cd_finite(book->decoder_scales, book->axes + 1);
    if (!sound) return CD_DAMAGED;
    float lengths[2];
    memcpy(lengths, header + 40, sizeof lengths);
    book->shortest = lengths[0], book->longest = lengths[1];
    if (!book->longest) estimate_lengths(book);
    return make_real(&book->scan) && make_real(&book->fine) ? CD_OK : CD_MEMORY;
}

cd_status cd_codebook_parse(cd_bytes centroids, cd_bytes transforms, cd_codebook **codebook) {
    cd_codebook *book = calloc(1, sizeof *book);
    cd_status status = CD_MEMORY;
    if (book) {
        book->centroids = centroids;
        book->transforms = transforms;
        status = parse(book);
    }
    if (!book) free(centroids.data), free(transforms.data);
    else if (status) cd_codebook_close(book);
    *codebook = status ? NULL : book;
    return status;
}

void cd_codebook_close(cd_codebook *codebook) {
    if (!codebook) return;
    free(codebook->centroids.data);
    free(codebook->transforms.data);
    free(codebook->scan.real);
    free(codebook->fine.real);
    free(codebook);
}

size_t cd_codebook_dim(const cd_codebook *codebook) { return codebook->dim; }

size_t cd_code_bytes(const cd_codebook *codebook) {
    return cd_scan_bytes(codebook) + codebook->fine.subspaces;
}

void cd_codebook_mean(const cd_codebook *book, float *mean) {
    const int16_t *row = book->decoder + (size_t)book->axes * book->dim;
    for (size_t i = 0; i < book->dim; i++) mean[i] = row[i] * book->decoder_scales[book->axes];
}

/* Add one centroid of subspace j to a vector. */
static void add_centroid(const cd_codebook *book, const cd_layer *layer, uint32_t j, uint8_t chosen,
                         float sign, float *vector) {
    for (uint32_t slot = layer->bounds[j]; slot < layer->bounds[j + 1]; slot++) {
        const int16_t *row = book->decoder + (size_t)layer->axes[slot] * book->dim;
        float weight = sign * layer->real[(size_t)slot * layer->size + chosen] *
                       book->decoder_scales[layer->axes[slot]];
        for (size_t i = 0; i < book->dim; i++) vector[i] += weight * row[i];
    }
}

void cd_decode(const cd_codebook *book, const uint8_t *code, float *vector) {
    cd_codebook_mean(book, vector);
    for (uint32_t j = 0; j < book->scan.subspaces; j++)
        add_centroid(book, &book->scan, j, code[j / 2] >> 4 * (j % 2) & 15, 1, vector);
    code += cd_scan_bytes(book);
    for (uint32_t j = 0, state = 0; j < book->fine.subspaces; state = state << 1 | code[j++] >> 7) {
        float sign = book->fine.trellis && cd_negative(state) ? -1 : 1;
        add_centroid(book, &book->fine, j, code[j], sign, vector);
    }
}

cd_status cd_encode(const cd_codebook *book, const float *vector, size_t dim, uint8_t *code) {
    return cd_encode_by(book, book, vector, dim, code);
}

cd_status cd_encode_by(const cd_codebook *first, const cd_codebook *book, const float *vector,
                       size_t dim, uint8_t *code) {
    if (dim != book->dim || !cd_finite(vector, dim)) return CD_INVALID;
    double squares = 0;
    for (size_t i = 0; i < dim; i++) squares += (double)vector[i] * vector[i];
    if (sqrt(squares) < first->shortest || sqrt(squares) > first->longest) return CD_LENGTH;
    float *centred = cd_allocate(dim + book->axes, sizeof(float));
    if (!centred) return CD_MEMORY;
    float *rest = centred + dim;
    cd_codebook_mean(book, centred);
    for (size_t i = 0; i < dim; i++) centred[i] = vector[i] - centred[i];
    for (size_t axis = 0; axis < book->axes; axis++) {
        const int16_t *row = book->encoder + axis * dim;
        float lanes[8] = {0},
              sum = 0; /* Separate sums, which the compiler may keep in one register. */
        size_t i = 0;
        for (; i + 8 <= dim; i += 8)
            for (int lane = 0; lane < 8; lane++) lanes[lane] += row[i + lane] * centred[i + lane];
        for (; i < dim; i++) sum += row[i] * centred[i];
        for (int lane = 0; lane < 8; lane++) sum += lanes[lane];
        rest[axis] = sum * book->encoder_scales[axis];
    }
    cd_fastest_kernel()->quantize(book, rest, code);
    free(centred);
    return CD_OK;
}
