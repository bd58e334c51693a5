/* The classifier as a C array, for TFLite Micro. */
#ifndef CLASSIFIER_H
#define CLASSIFIER_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CLASSIFIER_SIZE @SIZE@
#define CLASSIFIER_FILTER @FILTER@ /* for cd_resize_with */
#define CLASSIFIER_CLASSES @CLASSES@
#define CLASSIFIER_MODEL_BYTES @BYTES@
#define CLASSIFIER_ARENA_BYTES @ARENA@ /* @ARENA_SOURCE@ */
#define CLASSIFIER_OPERATORS @OPERATOR_COUNT@
#define CLASSIFIER_ADD_OPERATORS(resolver) (@OPERATORS@)

extern const unsigned char classifier_model[CLASSIFIER_MODEL_BYTES];
extern const char *const classifier_labels[CLASSIFIER_CLASSES];

/* From the first output, for a frame of one tile: its class, or CLASSIFIER_CLASSES for none. */
static inline int classifier_decide(const uint8_t *scores) {
    int best = 0, most = 0;
    for (int i = 0; i <= CLASSIFIER_CLASSES; i++) {
        int score = scores[i] + (@ALLOWANCE@);
        if (i == 0 || score > most) best = i, most = score;
    }
    return best;
}

#ifdef __cplusplus
}
#endif

#endif
