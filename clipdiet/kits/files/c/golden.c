/* golden MODEL: exits with 0 if this build gives the model's golden vectors. */
#include <math.h>
#include <stdio.h>

#include "model.h"

#ifdef WITH_ONNX
#include "clipdiet_onnx.h"
#define RUNTIME cd_onnx(NULL)
#else
#define RUNTIME ((cd_runtime){0})
#endif

int main(int argc, char **argv) {
    if (argc != 2) return puts("usage: golden MODEL"), 2;
    any_model model;
    double cosine = NAN;
    int failed = open_model(argv[1], RUNTIME, &model) || check_model(model, &cosine);
    if (failed) fprintf(stderr, "%s\n", cd_error());
    else if (!RUNTIME.load) puts("The files are whole. No network was run, for lack of a runtime.");
    else if (model.bundle) printf("The golden vectors pass, at cosine %.5f.\n", cosine);
    else puts("The golden outputs pass.");
    close_model(model);
    return failed;
}
