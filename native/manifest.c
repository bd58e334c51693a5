/* A bundle's manifest.json, and access to its files that checks them against it. */
#include "app.h"

#include <errno.h>
#include <stdio.h>

#define OLDEST 2
#define NEWEST 3

static cd_status damaged(const cd_bundle *bundle, const char *name, const char *fault) {
    return cd_fail(CD_DAMAGED, "%s: the bundle is damaged (%s %s)", bundle->folder, name, fault);
}

/* Reads what both towers have. `exact` is true where a manifest leaves it out. */
static bool read_tower(cd_json tower, size_t dim, cd_network *network, char **fingerprint,
                       bool *exact) {
    cd_port *output = &network->outputs[network->output_count++];
    *exact = !cd_json_has(tower, "exact") || cd_json_true(cd_json_get(tower, "exact"));
    return (*fingerprint = cd_json_string(cd_json_get(tower, "fingerprint"))) &&
           cd_read_port(cd_json_get(tower, "output"), "embedding", output) && output->count == dim;
}

static bool read_text_inputs(cd_json tower, cd_network *network) {
    static const char *const names[] = {"tokens", "mask"};
    cd_json inputs = cd_json_get(tower, "inputs"), port;
    for (size_t i = 0; cd_json_next(&inputs, &port); network->input_count = ++i)
        if (i == 2 || !cd_read_port(port, names[i], &network->inputs[i])) return false;
    return network->input_count > 0;
}

/* Returns the field that is wrong, or NULL. */
static const char *read_fields(cd_bundle *bundle) {
    cd_json all = bundle->manifest, origin = cd_json_get(all, "origin"),
            preset = cd_json_get(origin, "preset"), scale = cd_json_get(all, "score_scale"),
            image = cd_json_get(all, "image"), text = cd_json_get(all, "text");
    int dim;
    if (!cd_json_int(cd_json_get(all, "dim"), 1, CD_MOST_DIMS, &dim)) return "dim";
    bundle->dim = (size_t)dim;
    bundle->space = cd_json_string(cd_json_get(origin, "space"));
    if (!bundle->space || !*bundle->space) return "origin.space";
    bundle->of_teacher = cd_json_is(preset, "base") || cd_json_is(preset, "full");
    bundle->lead = NAN;
    if (scale.at && !cd_json_number(cd_json_get(scale, "lead"), -1e6, 1e6, &bundle->lead))
        return "score_scale";
    if (!cd_read_image_input(all, &bundle->image)) return "image_size or image_filter";
    if (!read_tower(image, bundle->dim, &bundle->image, &bundle->image_tower, &bundle->image_exact))
        return "image";
    if (!read_tower(text, bundle->dim, &bundle->text, &bundle->text_tower, &bundle->text_exact))
        return "text";
    return read_text_inputs(text, &bundle->text) ? NULL : "text.inputs";
}

cd_status cd_manifest_read(cd_bundle *bundle) {
    const char *folder = bundle->folder;
    cd_status status = cd_read_file(folder, "manifest.json", &bundle->manifest_text);
    if (status == CD_IO && (errno == ENOENT || errno == ENOTDIR))
        return cd_fail(CD_IO, "%s: not a clipdiet bundle (it has no manifest.json)", folder);
    CD_TRY(cd_about(status, folder));
    cd_json all = bundle->manifest = cd_json_parse(bundle->manifest_text);
    if (!all.at) return damaged(bundle, "manifest.json", "is not JSON");
    if (!cd_json_is(cd_json_get(all, "format"), "clipdiet-bundle"))
        return cd_fail(CD_INVALID, "%s: not a clipdiet bundle (manifest.json is something else)",
                       folder);
    int version;
    if (!cd_json_int(cd_json_get(all, "format_version"), OLDEST, NEWEST, &version))
        return cd_fail(CD_VERSION, "%s: this library reads only bundles of format version %d to %d",
                       folder, OLDEST, NEWEST);
    const char *wrong = read_fields(bundle);
    return wrong ? damaged(bundle, "manifest.json has a wrong", wrong) : CD_OK;
}

static cd_json checksum_of(const cd_bundle *bundle, const char *name) {
    return cd_json_get(cd_json_get(bundle->manifest, "files"), name);
}

bool cd_manifest_lists(const cd_bundle *bundle, const char *name) {
    return checksum_of(bundle, name).at != NULL;
}

cd_status cd_manifest_map(const cd_bundle *bundle, const char *name, cd_bytes *bytes) {
    char path[CD_PATH], hexadecimal[65];
    uint8_t digest[32];
    cd_bytes file;
    if (!cd_manifest_lists(bundle, name)) return damaged(bundle, name, "is not in its manifest");
    CD_TRY(cd_about(cd_path(path, bundle->folder, name), bundle->folder));
    cd_status status = cd_map_file(bundle->folder, name, &file);
    if (status == CD_IO && errno == ENOENT) return damaged(bundle, name, "is missing");
    CD_TRY(cd_about(status, path));
    cd_sha256(file, digest);
    for (int i = 0; i < 32; i++) snprintf(hexadecimal + 2 * i, 3, "%02x", digest[i]);
    bool whole = cd_json_is(checksum_of(bundle, name), hexadecimal);
    if (whole && bytes) *bytes = file;
    else cd_unmap(file);
    return whole ? CD_OK : damaged(bundle, name, "fails its checksum");
}
