/* The runtime for onnxruntime. Compile onnx.c with its headers, and link with -lonnxruntime. */
#ifndef CLIPDIET_ONNX_H
#define CLIPDIET_ONNX_H

#include "clipdiet_app.h"

#ifdef __cplusplus
extern "C" {
#endif

struct OrtSessionOptions;

/* Zero means the default for every field. They are read only while a model is being opened. */
typedef struct {
    int threads;
    /* An execution provider, such as "QNNExecutionProvider". The CPU's by default. */
    const char *provider;
    /* The provider's own library, if it is a plugin. That takes onnxruntime 1.23. */
    const char *provider_library;
    /* The provider's options: a key, its value, the next key, and NULL at the end. */
    const char *const *provider_options;
    /* The device of `export --device`, whose compiled files the provider is to load. */
    const char *compiled_for;
    /* For what has a call of its own, such as CUDA and NNAPI. */
    cd_status (*configure)(struct OrtSessionOptions *session_options, void *context);
    void *context;
    /* Set by opening, if a provider was asked for and some or all of the work runs on the CPU. */
    const char *fallback;
} cd_onnx_options;

/* `options` may be NULL. It turns onnxruntime's telemetry off for the process. */
cd_runtime cd_onnx(cd_onnx_options *options);

#ifdef __cplusplus
}
#endif

#endif
