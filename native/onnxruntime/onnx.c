/* Run networks through onnxruntime's C API.
 *
 * With CD_ONNX_LIBRARY defined as a file's name, that library is loaded when it is first needed.
 * Its symbols carry its version, so a program that is linked to it works with that one release
 * alone. */
#ifndef _DEFAULT_SOURCE
#define _DEFAULT_SOURCE 1
#endif

#include "clipdiet_onnx.h"

#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define WITH_PLUGINS 23
#define MOST_OPTIONS 64
#define MOST_DEVICES 8
#define MOST_TENSORS 8

#define TRY(call)                                                                                  \
    do {                                                                                           \
        cd_status tried_ = (call);                                                                 \
        if (tried_ != CD_OK) return tried_;                                                        \
    } while (0)

/* These last as long as the process, as a plugin has to once a session has used it. */
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static const OrtApi *ort;
static OrtEnv *environment;
static OrtMemoryInfo *host_memory;

static cd_status checked(OrtStatus *status) {
    if (!status) return CD_OK;
    cd_runtime_failed(ort->GetErrorMessage(status));
    ort->ReleaseStatus(status);
    return CD_RUNTIME;
}

static cd_status find_api(void) {
    const OrtApiBase *(*get_base)(void);
#ifdef CD_ONNX_LIBRARY
    void *library = dlopen(CD_ONNX_LIBRARY, RTLD_NOW);
    void *symbol = library ? dlsym(library, "OrtGetApiBase") : NULL;
    if (!symbol) return cd_runtime_failed(dlerror());
    memcpy(&get_base, &symbol, sizeof symbol);
#else
    get_base = OrtGetApiBase;
#endif
    ort = get_base()->GetApi(ORT_API_VERSION < WITH_PLUGINS ? ORT_API_VERSION : WITH_PLUGINS);
    return ort ? CD_OK : cd_runtime_failed("onnxruntime is older than the headers of this build");
}

static cd_status start(void) {
    if (host_memory) return CD_OK;
    /* Otherwise onnxruntime stores a device id and uploads its use. */
    setenv("ORT_DISABLE_TELEMETRY", "1", 0);
    TRY(find_api());
    if (!environment)
        TRY(checked(ort->CreateEnv(ORT_LOGGING_LEVEL_ERROR, "clipdiet", &environment)));
    TRY(checked(ort->DisableTelemetryEvents(environment)));
    return checked(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &host_memory));
}

typedef struct {
    const char *keys[MOST_OPTIONS], *values[MOST_OPTIONS];
    size_t count;
} pairs;

#if ORT_API_VERSION >= WITH_PLUGINS
static cd_status find_devices(const char *provider, const OrtEpDevice **devices, size_t *count) {
    const OrtEpDevice *const *all;
    size_t all_count;
    TRY(checked(ort->GetEpDevices(environment, &all, &all_count)));
    for (size_t i = *count = 0; i < all_count && *count < MOST_DEVICES; i++)
        if (!strcmp(ort->EpDevice_EpName(all[i]), provider)) devices[(*count)++] = all[i];
    return CD_OK;
}

static cd_status add_plugin(OrtSessionOptions *settings, cd_onnx_options *options,
                            const pairs *given) {
    const OrtEpDevice *devices[MOST_DEVICES];
    size_t count, on_cpu = 0;
    TRY(find_devices(options->provider, devices, &count));
    if (!count) {
        TRY(checked(ort->RegisterExecutionProviderLibrary(environment, options->provider,
                                                          options->provider_library)));
        TRY(find_devices(options->provider, devices, &count));
    }
    if (!count) {
        checked(ort->UnregisterExecutionProviderLibrary(environment, options->provider));
        return cd_runtime_failed("the provider's library has no device of that name here");
    }
    for (size_t i = 0; i < count; i++)
        on_cpu +=
            ort->HardwareDevice_Type(ort->EpDevice_Device(devices[i])) == OrtHardwareDeviceType_CPU;
    if (on_cpu == count)
        options->fallback = "all, since the provider has no device here but the CPU";
    return checked(ort->SessionOptionsAppendExecutionProvider_V2(
        settings, environment, devices, count, given->keys, given->values, given->count));
}
#else
static cd_status add_plugin(OrtSessionOptions *settings, cd_onnx_options *options,
                            const pairs *given) {
    (void)settings, (void)options, (void)given;
    return cd_runtime_failed("a provider's library needs the headers of onnxruntime 1.23 or later");
}
#endif

static cd_status add_provider(OrtSessionOptions *settings, cd_onnx_options *options) {
    pairs given = {.count = 0};
    for (const char *const *at = options->provider_options; at && *at; at += 2, given.count++) {
        if (!at[1] || given.count == MOST_OPTIONS)
            return cd_runtime_failed("a provider takes up to 64 options, each with a value");
        given.keys[given.count] = at[0], given.values[given.count] = at[1];
    }
    if (options->provider_library) return add_plugin(settings, options, &given);
    return checked(ort->SessionOptionsAppendExecutionProvider(
        settings, options->provider, given.keys, given.values, given.count));
}

static cd_status configure(OrtSessionOptions *settings, cd_onnx_options *options,
                           bool without_cpu) {
    if (options->threads < 0) return cd_runtime_failed("threads must be 0 or more");
    TRY(checked(ort->SetIntraOpNumThreads(settings, options->threads)));
    /* Idle threads that spin would drain the battery, and take the cores from the decoders. */
    TRY(checked(ort->AddSessionConfigEntry(settings, "session.intra_op.allow_spinning", "0")));
    if (without_cpu)
        TRY(checked(ort->AddSessionConfigEntry(settings, "session.disable_cpu_ep_fallback", "1")));
    if (options->provider) TRY(add_provider(settings, options));
    return options->configure ? options->configure(settings, options->context) : CD_OK;
}

static cd_status create_session(const char *path, cd_onnx_options *options, bool without_cpu,
                                OrtSession **session) {
    OrtSessionOptions *settings = NULL;
    pthread_mutex_lock(&starting);
    cd_status status = start();
    if (!status) status = checked(ort->CreateSessionOptions(&settings));
    if (!status) status = configure(settings, options, without_cpu);
    pthread_mutex_unlock(&starting);
    if (!status) status = checked(ort->CreateSession(environment, path, settings, session));
    if (settings) ort->ReleaseSessionOptions(settings);
    return status;
}

static cd_status load(void *context, const char *path, const char *fingerprint, void **network) {
    cd_onnx_options defaults = {0}, *options = context ? context : &defaults;
    OrtSession *session = NULL;
    (void)fingerprint;
    cd_status status = create_session(path, options, options->provider != NULL, &session);
    if (status && options->provider && !(status = create_session(path, options, false, &session)))
        options->fallback = "the operators that the provider does not take";
    *network = session;
    return status;
}

/* Tensors over the library's own memory. onnxruntime checks their shapes against the file's. */
static cd_status wrap(const cd_tensor *tensors, size_t count, const char **names,
                      OrtValue **values) {
    for (size_t i = 0; i < count; i++) {
        const cd_tensor *tensor = &tensors[i];
        ONNXTensorElementDataType type = tensor->type == CD_INT8
                                             ? ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8
                                             : ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
        names[i] = tensor->name;
        TRY(checked(ort->CreateTensorWithDataAsOrtValue(host_memory, tensor->data, tensor->bytes,
                                                        tensor->shape, tensor->rank, type,
                                                        &values[i])));
    }
    return CD_OK;
}

static cd_status run(void *network, const cd_tensor *inputs, size_t input_count,
                     const cd_tensor *outputs, size_t output_count) {
    const char *names[MOST_TENSORS];
    OrtValue *values[MOST_TENSORS] = {0};
    cd_status status = wrap(inputs, input_count, names, values);
    if (!status) status = wrap(outputs, output_count, names + input_count, values + input_count);
    if (!status)
        status =
            checked(ort->Run(network, NULL, names, (const OrtValue *const *)values, input_count,
                             names + input_count, output_count, values + input_count));
    for (size_t i = 0; i < input_count + output_count; i++)
        if (values[i]) ort->ReleaseValue(values[i]);
    return status;
}

static void unload(void *network) { ort->ReleaseSession(network); }

cd_runtime cd_onnx(cd_onnx_options *options) {
    bool on_cpu = !options || !(options->provider || options->configure);
    return (cd_runtime){.format = "onnx",
                        .compiled_for = options ? options->compiled_for : NULL,
                        .exact = on_cpu,
                        .context = options,
                        .load = load,
                        .run = run,
                        .unload = unload};
}
