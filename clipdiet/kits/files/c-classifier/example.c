#include "clipdiet_onnx.h"
#include "ppm.h"

int main(int argc, char **argv) {
    if (argc < 3) return puts("usage: example CLASSIFIER FRAME.ppm..."), 2;
    cd_classifier *classifier;
    cd_verdict verdict;
    int failed = cd_classifier_open(argv[1], cd_onnx(NULL), &classifier);
    for (int i = 2; i < argc && !failed; i++)
        if (!(failed = cd_classify(classifier, read_ppm(argv[i]), &verdict)))
            printf("%s %.3f\n", verdict.label ? verdict.label : "none", verdict.defect);
    if (failed) fprintf(stderr, "%s\n", cd_error());
    cd_classifier_close(classifier);
    return failed;
}
