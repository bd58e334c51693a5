// Judge one tile in TFLite Micro. Compile it with classifier.c, in a project that has TFLite Micro.
//
// Resize the frame to CLASSIFIER_SIZE a side first: cd_resize_with does that, and needs only
// resize.c, bytes.c and malloc.
#include <cstring>

#include "classifier.h"
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"
#include "tensorflow/lite/schema/schema_generated.h"

namespace {

alignas(16) uint8_t arena[CLASSIFIER_ARENA_BYTES];

tflite::MicroInterpreter *start() {
    static tflite::MicroMutableOpResolver<CLASSIFIER_OPERATORS> resolver;
    CLASSIFIER_ADD_OPERATORS(resolver);
    static tflite::MicroInterpreter interpreter(tflite::GetModel(classifier_model), resolver, arena,
                                                sizeof arena);
    return interpreter.AllocateTensors() == kTfLiteOk ? &interpreter : nullptr;
}

} // namespace

// `rgb` is [CLASSIFIER_SIZE, CLASSIFIER_SIZE, 3]. Returns an index of classifier_labels,
// CLASSIFIER_CLASSES for "none of these", or -1 if TFLite Micro has logged a failure.
int classify(const uint8_t *rgb) {
    static tflite::MicroInterpreter *interpreter = start();
    if (!interpreter) return -1;
    std::memcpy(interpreter->input(0)->data.uint8, rgb, interpreter->input(0)->bytes);
    if (interpreter->Invoke() != kTfLiteOk) return -1;
    return classifier_decide(interpreter->output(0)->data.uint8);
}
