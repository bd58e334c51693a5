/* For golden.c and bench.c, which take a bundle or a classifier alike. */
#include <string.h>
#include <sys/stat.h>

#include "clipdiet_app.h"

/* One of the two is open. */
typedef struct {
    cd_bundle *bundle;
    cd_classifier *classifier;
} any_model;

static inline cd_status open_model(const char *path, cd_runtime runtime, any_model *model) {
    struct stat facts;
    *model = (any_model){NULL, NULL};
    if (!stat(path, &facts) && S_ISDIR(facts.st_mode) && !strstr(path, ".mlpackage"))
        return cd_bundle_open(path, runtime, &model->bundle);
    return cd_classifier_open(path, runtime, &model->classifier);
}

static inline cd_status check_model(any_model model, double *lowest_cosine) {
    if (model.bundle) return cd_bundle_check(model.bundle, lowest_cosine);
    return cd_classifier_check(model.classifier);
}

static inline void close_model(any_model model) {
    cd_bundle_close(model.bundle);
    cd_classifier_close(model.classifier);
}
