/* A tower or a classifier in the app's runtime: its inputs and outputs, and one run of it. */
#include "app.h"

#define MOST_NUMBERS (1 << 26)

bool cd_read_port(cd_json fields, const char *name, cd_port *port) {
    cd_json shape = cd_json_get(fields, "shape"), type = cd_json_get(fields, "dtype"), item;
    *port = (cd_port){.name = name, .count = 1};
    port->type = cd_json_is(type, "int8") ? CD_INT8 : CD_UINT8;
    for (int size; cd_json_next(&shape, &item); port->count *= (size_t)size) {
        if (port->rank == 4 || !cd_json_int(item, 1, (int)(MOST_NUMBERS / port->count), &size))
            return false;
        port->shape[port->rank++] = size;
    }
    return port->rank >= 2 && port->shape[0] == 1 &&
           cd_json_is(cd_json_get(fields, "name"), name) &&
           (port->type == CD_INT8 || cd_json_is(type, "uint8")) &&
           cd_json_number(cd_json_get(fields, "scale"), 1e-12, 1e12, &port->scale) &&
           cd_json_int(cd_json_get(fields, "zero_point"), -128, 255, &port->zero_point);
}

bool cd_read_image_input(cd_json fields, cd_network *network) {
    cd_json filter = cd_json_get(fields, "image_filter");
    int size;
    if (!cd_json_int(cd_json_get(fields, "image_size"), 1, 4096, &size)) return false;
    network->image_size = size;
    network->image_filter = cd_json_is(filter, "bilinear") ? CD_BILINEAR : CD_BICUBIC;
    network->inputs[0] = (cd_port){
        .name = "pixels", .shape = {1, size, size, 3}, .rank = 4, .count = 3 * (size_t)size * size};
    network->input_count = 1;
    return !filter.at || network->image_filter == CD_BILINEAR || cd_json_is(filter, "bicubic");
}

cd_status cd_check_runtime(cd_runtime runtime) {
    if (!runtime.load && !runtime.run) return CD_OK;
    if (runtime.load && runtime.run && runtime.format) return CD_OK;
    return cd_fail(CD_INVALID, "a runtime needs its format, load and run");
}

/* A runtime may fail without having called cd_runtime_failed. */
static void expect_failure(void) { cd_runtime_failed(NULL); }

cd_status cd_network_load(cd_network *network, cd_runtime runtime, const char *path,
                          const char *fingerprint) {
    if (pthread_mutex_init(&network->turn, NULL)) return cd_about(CD_MEMORY, path);
    expect_failure();
    cd_status status = runtime.load(runtime.context, path, fingerprint, &network->loaded);
    if (status) {
        pthread_mutex_destroy(&network->turn);
        return cd_fail(status, "%s: %s", path, cd_error());
    }
    network->runtime = runtime;
    network->is_loaded = true;
    return CD_OK;
}

void cd_network_unload(cd_network *network) {
    if (!network->is_loaded) return;
    if (network->runtime.unload) network->runtime.unload(network->loaded);
    pthread_mutex_destroy(&network->turn);
}

size_t cd_network_steps(const cd_network *network) {
    size_t count = 0;
    for (size_t i = 0; i < network->output_count; i++) count += network->outputs[i].count;
    return count;
}

static cd_tensor tensor(const cd_port *port, bool real, void *data) {
    size_t bytes = port->count * (real ? sizeof(float) : 1);
    return (cd_tensor){port->name, real ? CD_FLOAT32 : port->type, port->shape, port->rank, data,
                       bytes};
}

cd_status cd_network_run(cd_network *network, void *const *given, float *steps) {
    if (!network->is_loaded) return cd_fail(CD_RUNTIME, "the model was opened without a runtime");
    bool real = network->runtime.real_outputs;
    size_t count = cd_network_steps(network);
    float *filled = calloc(count, sizeof *filled); /* It has room for either type. */
    if (!filled) return cd_about(CD_MEMORY, "a network's outputs");
    cd_tensor inputs[CD_MOST_PORTS], outputs[CD_MOST_PORTS];
    for (size_t i = 0; i < network->input_count; i++)
        inputs[i] = tensor(&network->inputs[i], false, given[i]);
    for (size_t i = 0, at = 0; i < network->output_count; at += network->outputs[i++].count)
        outputs[i] = tensor(&network->outputs[i], real, filled + at);

    pthread_mutex_lock(&network->turn);
    expect_failure();
    cd_status status = network->runtime.run(network->loaded, inputs, network->input_count, outputs,
                                            network->output_count);
    pthread_mutex_unlock(&network->turn);

    for (size_t i = 0, at = 0; i < network->output_count; i++) {
        const cd_port *port = &network->outputs[i];
        for (size_t j = 0; j < port->count; j++)
            steps[at++] = real ? ((const float *)outputs[i].data)[j] / (float)port->scale
                               : (float)(((const uint8_t *)outputs[i].data)[j] - port->zero_point);
    }
    free(filled);
    if (!status && !cd_finite(steps, count))
        return cd_fail(CD_RUNTIME, "the runtime put out numbers that are not finite");
    return status;
}

cd_status cd_network_run_on_box(cd_network *network, cd_picture picture, cd_box box, float *steps) {
    void *pixels = malloc(network->inputs[0].count);
    cd_status status = CD_MEMORY;
    if (pixels)
        status = cd_resize_box(network->image_filter, picture, box, pixels, network->image_size);
    status = status ? cd_about(status, "the picture") : cd_network_run(network, &pixels, steps);
    free(pixels);
    return status;
}
