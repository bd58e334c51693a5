/* Reading tokenizer.bin and the token table, and making the text tower's inputs. */
#include "text.h"

#include <errno.h>

#define CLIP_BYTE_IDS 512 /* each byte within a word, and at its end */
#define MOST_TOKENS (1u << 24)
#define MOST_LENGTH (1u << 16)

static size_t row_of(const cd_text *text, size_t id) {
    return text->rows.data ? ((const uint16_t *)text->rows.data)[id] : id;
}

/* Whether `count` ids, `stride` apart, are all in the vocabulary. */
static bool are_tokens(const cd_text *text, const uint32_t *ids, size_t count, size_t stride) {
    for (size_t i = 0; i < count; i++)
        if (ids[i * stride] >= text->vocabulary) return false;
    return true;
}

static void take_cleaning(cd_text *text, cd_sections *sections) {
    text->runs = cd_take(sections, text->classes, 4);
    text->replaced = cd_take(sections, text->replacements, 16);
}

/* Version 1 is CLIP's tokenizer, with CLIP's cleaning and length. */
static cd_status parse_version_1(cd_text *text, cd_sections *sections) {
    text->pairs = cd_take(sections, text->merges, 4);
    text->merged = cd_take(sections, text->merges, 2);
    take_cleaning(text, sections);
    if (sections->failed || text->vocabulary >= 0xFFFF) return CD_DAMAGED;
    for (uint32_t i = 0; i < text->merges; i++)
        if (text->merged[i] >= text->vocabulary) return CD_DAMAGED;
    text->kind = CD_CLIP;
    text->flags = CD_LOWERS | CD_TIDIES_SPACES;
    text->length = CD_CONTEXT;
    text->start = text->vocabulary - 2;
    text->end = text->vocabulary - 1;
    return CD_OK;
}

static cd_status take_spelling(cd_text *text, cd_sections *sections) {
    text->character_ids = cd_take(sections, text->characters, 8);
    text->added = cd_take(sections, text->added_size, 4);
    text->byte_ids = cd_take(sections, 256, 4);
    if (sections->failed || !are_tokens(text, text->byte_ids, 256, 1) ||
        !are_tokens(text, text->character_ids + 1, text->characters, 2))
        return CD_DAMAGED;
    for (size_t at = 0; at < text->added_size; at += 2 + text->added[at + 1]) {
        size_t left = text->added_size - at;
        if (left < 3 || text->added[at] >= text->vocabulary) return CD_DAMAGED;
        if (text->added[at + 1] == 0 || text->added[at + 1] > left - 2) return CD_DAMAGED;
    }
    return CD_OK;
}

static cd_status parse_version_2(cd_text *text, cd_sections *sections) {
    const uint8_t *header = text->tables.data;
    text->kind = cd_u32(header + 28);
    text->flags = cd_u32(header + 32);
    text->width = cd_u32(header + 36);
    text->length = cd_u32(header + 40);
    text->pad = cd_u32(header + 44);
    text->start = cd_u32(header + 48);
    text->end = cd_u32(header + 52);
    text->characters = cd_u32(header + 56);
    text->added_size = cd_u32(header + 60);
    if (text->kind > CD_GEMMA || text->flags > (CD_LOWERS | CD_TIDIES_SPACES)) return CD_VERSION;
    text->pairs = cd_take(sections, text->merges, 16);
    take_cleaning(text, sections);
    if (sections->failed || !text->width || text->length < 2 || text->length > MOST_LENGTH ||
        !are_tokens(text, text->pairs + 3, text->merges, 4))
        return CD_DAMAGED;
    return text->kind == CD_GEMMA ? take_spelling(text, sections) : CD_OK;
}

/* Every token must have a row. Version 1 does not state the width, which follows from them. */
static cd_status check_rows(cd_text *text) {
    if (text->rows.data && text->rows.size != 2 * (size_t)text->vocabulary) return CD_DAMAGED;
    size_t rows = 0, size = text->embeddings.size;
    for (uint32_t id = 0; id < text->vocabulary; id++)
        if (row_of(text, id) >= rows) rows = row_of(text, id) + 1;
    if (text->version == 1) {
        text->width = size / rows;
        return size % rows ? CD_DAMAGED : CD_OK;
    }
    return size % text->width || size / text->width < rows ? CD_DAMAGED : CD_OK;
}

static cd_status parse(cd_text *text, uint32_t newest) {
    const uint8_t *header = text->tables.data;
    if (text->tables.size < CD_ALIGNMENT || memcmp(header, "CDTOKENS", 8) ||
        !cd_sealed(text->tables))
        return CD_DAMAGED;
    text->version = cd_u32(header + 8);
    if (text->version < 1 || text->version > newest) return CD_VERSION;
    text->vocabulary = cd_u32(header + 12);
    text->merges = cd_u32(header + 16);
    text->classes = cd_u32(header + 20);
    text->replacements = cd_u32(header + 24);
    cd_sections sections = {text->tables, CD_ALIGNMENT, false};
    CD_TRY((text->version == 1 ? parse_version_1 : parse_version_2)(text, &sections));
    uint32_t count = text->vocabulary;
    if (count > MOST_TOKENS || (text->kind == CD_CLIP && count < CLIP_BYTE_IDS + 2))
        return CD_DAMAGED;
    if (text->pad >= count || text->end >= count) return CD_DAMAGED;
    if (text->start >= count && text->start != CD_NO_TOKEN) return CD_DAMAGED;
    return check_rows(text);
}

static cd_status read_if_there(const char *bundle, const char *name, cd_bytes *bytes) {
    cd_status status = cd_read_file(bundle, name, bytes);
    return status == CD_IO && errno == ENOENT ? CD_OK : status;
}

static cd_status open_text(const char *bundle, uint32_t newest, cd_text **opened) {
    cd_text *text = calloc(1, sizeof *text);
    cd_status status = text ? cd_read_file(bundle, "tokenizer.bin", &text->tables) : CD_MEMORY;
    if (!status) status = cd_map_file(bundle, "tokens.i8", &text->embeddings);
    if (!status) status = read_if_there(bundle, "token_rows.u16", &text->rows);
    if (!status) status = read_if_there(bundle, "words.txt", &text->words);
    if (!status) status = parse(text, newest);
    if (status) cd_text_close(text);
    *opened = status ? NULL : text;
    return status;
}

cd_status cd_text_open(const char *bundle, cd_text **text) { return open_text(bundle, 1, text); }

cd_status cd_text_open_any(const char *bundle, cd_text **text) {
    return open_text(bundle, 2, text);
}

void cd_text_close(cd_text *text) {
    if (!text) return;
    free(text->tables.data);
    free(text->rows.data);
    free(text->words.data);
    cd_unmap(text->embeddings);
    free(text);
}

size_t cd_text_width(const cd_text *text) { return text->width; }

size_t cd_text_length(const cd_text *text) { return text->length; }

cd_status cd_text_inputs(const cd_text *text, const char *utf8, int8_t *tokens, uint8_t *mask) {
    int32_t *ids = cd_allocate(text->length, sizeof *ids);
    int length = ids ? cd_tokenize(text, utf8, ids) : -1;
    size_t width = text->width;
    for (int i = 0; length >= 0 && i < (int)text->length; i++) {
        memcpy(tokens + i * width, text->embeddings.data + row_of(text, ids[i]) * width, width);
        mask[i] = i < length;
    }
    free(ids);
    return length < 0 ? CD_MEMORY : CD_OK;
}

void cd_unit_vector(const uint8_t *embedding, size_t dim, int zero_point, float *vector) {
    for (size_t i = 0; i < dim; i++) vector[i] = (float)(embedding[i] - zero_point);
    cd_normalise(vector, dim);
}
