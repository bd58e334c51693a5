/* Open a bundle, and embed pictures and texts with its towers. */
#include "app.h"

#include <stdio.h>

static cd_status open_tokenizer(cd_bundle *bundle) {
    static const char *const optional[] = {"token_rows.u16", "words.txt"};
    if (!cd_manifest_lists(bundle, "tokenizer.bin"))
        return cd_fail(CD_INVALID, "%s: has no tokenizer.bin, since C cannot follow its tokenizer",
                       bundle->folder);
    CD_TRY(cd_manifest_map(bundle, "tokenizer.bin", NULL));
    CD_TRY(cd_manifest_map(bundle, "tokens.i8", NULL));
    /* The tokenizer reads these wherever they lie, even if another bundle left them behind. */
    for (size_t i = 0; i < sizeof optional / sizeof *optional; i++)
        if (cd_manifest_lists(bundle, optional[i]) || cd_holds(bundle->folder, optional[i]))
            CD_TRY(cd_manifest_map(bundle, optional[i], NULL));
    CD_TRY(cd_about(cd_text_open_any(bundle->folder, &bundle->tokenizer), bundle->folder));

    const cd_port *tokens = &bundle->text.inputs[0], *mask = &bundle->text.inputs[1];
    size_t length = cd_text_length(bundle->tokenizer), width = cd_text_width(bundle->tokenizer);
    if (tokens->count == (uint64_t)length * width &&
        (bundle->text.input_count == 1 || mask->count == length))
        return CD_OK;
    return cd_fail(CD_DAMAGED, "%s: the bundle is damaged (its tokens do not fit its text tower)",
                   bundle->folder);
}

static cd_status open_codebook(cd_bundle *bundle) {
    CD_TRY(cd_manifest_map(bundle, "codebook.u8", NULL));
    CD_TRY(cd_manifest_map(bundle, "codebook.bin", NULL));
    CD_TRY(cd_about(cd_codebook_open(bundle->folder, &bundle->codebook), bundle->folder));
    if (cd_codebook_dim(bundle->codebook) == bundle->dim) return CD_OK;
    return cd_fail(CD_DAMAGED, "%s: the bundle is damaged (its codebook does not fit its towers)",
                   bundle->folder);
}

/* A float16 that is infinite or NaN comes out as a large number. */
static float from_half(const uint8_t *at) {
    int exponent = at[1] >> 2 & 31, fraction = (at[1] & 3) << 8 | at[0];
    float size = ldexpf((float)(exponent ? 1024 + fraction : 2 * fraction), exponent - 25);
    return at[1] >> 7 ? -size : size;
}

static cd_status read_rivals(cd_bundle *bundle) {
    cd_bytes file;
    if (!cd_manifest_lists(bundle, "rivals.f16")) return CD_OK;
    CD_TRY(cd_manifest_map(bundle, "rivals.f16", &file));
    size_t count = file.size / 2 / bundle->dim;
    if ((bundle->rivals = cd_allocate(count, bundle->dim * sizeof(float)))) {
        bundle->rival_count = count;
        for (size_t i = 0; i < count * bundle->dim; i++)
            bundle->rivals[i] = from_half(file.data + 2 * i);
    }
    cd_unmap(file);
    return cd_about(bundle->rivals ? CD_OK : CD_MEMORY, bundle->folder);
}

/* Check the file `name`, or all files in it if it is a Core ML package. */
static cd_status check_tower(const cd_bundle *bundle, const char *name, const char *format) {
    static const char *const parts[] = {"Manifest.json", CD_CORE_ML_MODEL, CD_CORE_ML_WEIGHTS};
    bool is_package = !strcmp(format, "mlpackage");
    for (size_t i = 0; i < (is_package ? sizeof parts / sizeof *parts : 1); i++) {
        char part[CD_PATH];
        if (is_package) CD_TRY(cd_about(cd_path(part, name, parts[i]), name));
        const char *file = is_package ? part : name;
        if (i == 0 && !cd_manifest_lists(bundle, file))
            return cd_fail(CD_INVALID, "%s: has no %s. `clipdiet export` writes the other formats.",
                           bundle->folder, name);
        CD_TRY(cd_manifest_map(bundle, file, NULL));
    }
    return CD_OK;
}

static cd_status load_tower(cd_bundle *bundle, cd_runtime runtime, const char *tower,
                            const char *fingerprint, cd_network *network) {
    char plain[64], compiled[CD_PATH], path[CD_PATH];
    snprintf(plain, sizeof plain, "%s.%s", tower, runtime.format);
    bool is_compiled = runtime.compiled_for && !cd_path(compiled, runtime.compiled_for, plain) &&
                       cd_manifest_lists(bundle, compiled);
    const char *name = is_compiled ? compiled : plain;
    CD_TRY(check_tower(bundle, name, runtime.format));
    CD_TRY(cd_about(cd_path(path, bundle->folder, name), bundle->folder));
    return cd_network_load(network, runtime, path, fingerprint);
}

static cd_status open_bundle(cd_bundle *bundle, const char *folder, cd_runtime runtime) {
    if (!(bundle->folder = realpath(folder, NULL))) return cd_about(CD_IO, folder);
    CD_TRY(cd_manifest_read(bundle));
    CD_TRY(open_tokenizer(bundle));
    CD_TRY(open_codebook(bundle));
    CD_TRY(read_rivals(bundle));
    if (!runtime.load) return CD_OK;
    CD_TRY(load_tower(bundle, runtime, "image", bundle->image_tower, &bundle->image));
    return load_tower(bundle, runtime, "text", bundle->text_tower, &bundle->text);
}

cd_status cd_bundle_open(const char *folder, cd_runtime runtime, cd_bundle **bundle) {
    CD_REQUIRE(bundle);
    *bundle = NULL;
    CD_REQUIRE(folder);
    CD_TRY(cd_check_runtime(runtime));
    cd_bundle *opened = calloc(1, sizeof *opened);
    cd_status status = opened ? open_bundle(opened, folder, runtime) : cd_about(CD_MEMORY, folder);
    if (status) cd_bundle_close(opened);
    else *bundle = opened;
    return status;
}

void cd_bundle_close(cd_bundle *bundle) {
    if (!bundle) return;
    cd_network_unload(&bundle->image);
    cd_network_unload(&bundle->text);
    cd_text_close(bundle->tokenizer);
    cd_codebook_close(bundle->codebook);
    void *held[] = {bundle->folder,
                    bundle->manifest_text.data,
                    bundle->space,
                    bundle->image_tower,
                    bundle->text_tower,
                    bundle->rivals,
                    bundle};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) free(held[i]);
}

size_t cd_bundle_dim(const cd_bundle *bundle) { return bundle ? bundle->dim : 0; }

cd_status cd_embed_picture(cd_bundle *bundle, cd_picture picture, float *vector) {
    CD_REQUIRE(bundle);
    CD_REQUIRE(vector);
    CD_TRY(cd_check_picture(picture));
    cd_box whole = {0, 0, picture.width, picture.height};
    CD_TRY(cd_network_run_on_box(&bundle->image, picture, whole, vector));
    cd_normalise(vector, bundle->dim);
    return CD_OK;
}

cd_status cd_embed_text(cd_bundle *bundle, const char *utf8, float *vector) {
    CD_REQUIRE(bundle);
    CD_REQUIRE(utf8);
    CD_REQUIRE(vector);
    void *inputs[] = {malloc(bundle->text.inputs[0].count),
                      malloc(cd_text_length(bundle->tokenizer))};
    cd_status status = CD_MEMORY;
    if (inputs[0] && inputs[1])
        status = cd_text_inputs(bundle->tokenizer, utf8, inputs[0], inputs[1]);
    status = status ? cd_about(status, "the text") : cd_network_run(&bundle->text, inputs, vector);
    if (!status) cd_normalise(vector, bundle->dim);
    free(inputs[0]);
    free(inputs[1]);
    return status;
}
