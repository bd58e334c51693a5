#include "clipdiet_onnx.h"
#include "ppm.h"

int main(int argc, char **argv) {
    if (argc < 4) return puts("usage: example MODEL INDEX QUERY PHOTO.ppm..."), 2;
    cd_bundle *bundle = NULL;
    cd_photos *photos = NULL;
    cd_hit hits[5];
    cd_found found = {0};
    int failed = cd_bundle_open(argv[1], cd_onnx(NULL), &bundle) || cd_photos_open(bundle, argv[2], &photos);
    for (int i = 4; i < argc && !failed; i++) failed = cd_photos_add(photos, i, read_ppm(argv[i]));
    if (!failed) failed = cd_photos_search(photos, (cd_query){.text = argv[3]}, hits, 5, &found);
    for (size_t i = 0; i < found.count; i++) printf("%d %.3f\n", (int)hits[i].id, hits[i].relevance);
    if (failed) fprintf(stderr, "%s\n", cd_error());
    cd_photos_close(photos), cd_bundle_close(bundle);
    return failed;
}
