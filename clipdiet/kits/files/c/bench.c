/* clipdiet-bench: check and time a model on a device without Python. It prints the JSON of
 * `clipdiet bench --json`, and exits with 1 if the golden vectors fail. */
#include "app.h" /* It times the towers without the resize, which no public call does. */

#include "clipdiet_onnx.h"
#include "index.h"
#include "model.h"
#include "profile.h"

#include <dirent.h>
#include <stdio.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>

#define USAGE                                                                                      \
    "usage: clipdiet-bench MODEL [--runs N] [--threads N] [--accelerator PROVIDER]\n"              \
    "                      [--library PLUGIN] [--compiled-for DEVICE] [--option KEY=VALUE]...\n"
#define QUERY "a dog on a beach"
#define SEARCHED 100000
#define PATIENCE_MS 5000
#define MOST_PHOTOS 24
#define PHOTO_WIDTH 4000
#define PHOTO_HEIGHT 3000
#define MOST_RUNS 1000000
#define MOST_OPTIONS 32

typedef struct {
    const char *path, *provider_options[2 * MOST_OPTIONS + 1];
    int runs;
    cd_onnx_options onnx;
    any_model model;
    cd_network *image;
    cd_index *index;
    uint8_t *noise;
    float *query, *steps;
} trial;

typedef struct {
    double p50, p95;
} latency;

typedef struct {
    char *fault; /* of the golden vectors, or NULL */
    double cosine, cold_start, photos_a_second, peak;
    latency image, text, search;
} figures;

static double milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e3 * (double)now.tv_sec + (double)now.tv_nsec / 1e6;
}

static uint8_t *random_bytes(size_t count) {
    uint8_t *bytes = malloc(count);
    uint64_t state = 1;
    for (size_t i = 0; bytes && i < count; i++)
        bytes[i] = (uint8_t)((state = state * 6364136223846793005u + 1442695040888963407u) >> 56);
    return bytes;
}

/* ---- What is timed ---- */

static cd_status run_image(trial *t) {
    void *pixels = t->noise;
    return cd_network_run(t->image, &pixels, t->steps);
}

static cd_status run_text(trial *t) { return cd_embed_text(t->model.bundle, QUERY, t->query); }

static cd_status run_search(trial *t) {
    cd_search_options options = {.threads = t->onnx.threads};
    float scores[10];
    int64_t ids[10];
    size_t dim = t->model.bundle->dim;
    return cd_about(cd_index_search(t->index, t->query, 1, dim, 10, &options, scores, ids),
                    "search");
}

static int by_time(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double percentile(const double *sorted, int count, double share) {
    double place = share * (count - 1);
    int below = (int)place, above = below + (below + 1 < count);
    return sorted[below] + (sorted[above] - sorted[below]) * (place - below);
}

static cd_status time_calls(trial *t, cd_status (*work)(trial *), latency *found) {
    CD_TRY(work(t)); /* To warm up. */
    double *times = cd_allocate((uint64_t)t->runs, sizeof *times), spent = 0;
    cd_status status = cd_about(times ? CD_OK : CD_MEMORY, "the times");
    int count = 0;
    while (!status && count < t->runs && spent < PATIENCE_MS) {
        double started = milliseconds();
        status = work(t);
        spent += times[count++] = milliseconds() - started;
    }
    if (!status) {
        qsort(times, (size_t)count, sizeof *times, by_time);
        *found = (latency){percentile(times, count, 0.5), percentile(times, count, 0.95)};
    }
    free(times);
    return status;
}

static cd_status fill_index(trial *t, const char *folder) {
    const cd_codebook *codebook = t->model.bundle->codebook;
    int64_t *ids = cd_allocate(SEARCHED, sizeof *ids);
    uint8_t *codes = random_bytes(SEARCHED * cd_code_bytes(codebook));
    for (int i = 0; ids && i < SEARCHED; i++) ids[i] = i;
    cd_status status =
        ids && codes ? cd_index_create(folder, codebook, NULL, &t->index) : CD_MEMORY;
    if (!status) status = cd_index_add_codes(t->index, ids, codes, SEARCHED);
    free(ids);
    free(codes);
    return cd_about(status, folder);
}

static cd_status time_search(trial *t, latency *found) {
    const char *scratch = getenv("TMPDIR"); /* adb's shell sets it. */
    char folder[CD_PATH];
    CD_TRY(cd_about(cd_path(folder, scratch ? scratch : "/tmp", "clipdiet-XXXXXX"), "TMPDIR"));
    if (!mkdtemp(folder)) return cd_about(CD_IO, folder);
    cd_status status = fill_index(t, folder);
    if (!status) status = time_calls(t, run_search, found);
    cd_index_close(t->index);
    DIR *files = opendir(folder);
    for (struct dirent *file; files && (file = readdir(files));)
        unlinkat(dirfd(files), file->d_name, 0);
    if (files) closedir(files);
    rmdir(folder);
    return status;
}

/* From the pixels of a 12-megapixel photo, since C has no decoder. */
static cd_status time_photos(trial *t, figures *found) {
    uint8_t *pixels = random_bytes(3 * (size_t)PHOTO_WIDTH * PHOTO_HEIGHT);
    cd_picture photo = {pixels, PHOTO_WIDTH, PHOTO_HEIGHT, CD_RGB, 0};
    cd_box whole = {0, 0, PHOTO_WIDTH, PHOTO_HEIGHT};
    int count = (int)fmax(2, fmin(fmin(t->runs, MOST_PHOTOS), PATIENCE_MS / found->image.p50));
    cd_status status = cd_about(pixels ? CD_OK : CD_MEMORY, "the photo");
    double started = milliseconds();
    for (int i = 0; i < count && !status; i++)
        status = cd_network_run_on_box(t->image, photo, whole, t->steps);
    found->photos_a_second = 1e3 * count / (milliseconds() - started);
    free(pixels);
    return status;
}

static double peak_megabytes(void) {
    char line[256];
    double kilobytes = NAN;
    FILE *facts = fopen("/proc/self/status", "r");
    while (facts && fgets(line, sizeof line, facts)) sscanf(line, "VmHWM: %lf", &kilobytes);
    if (facts) fclose(facts);
    return kilobytes * 1024 / 1e6;
}

static cd_status measure(trial *t, double started, figures *found) {
    CD_TRY(open_model(t->path, cd_onnx(&t->onnx), &t->model));
    cd_bundle *bundle = t->model.bundle;
    t->image = bundle ? &bundle->image : &t->model.classifier->network;
    t->noise = random_bytes(t->image->inputs[0].count);
    t->query = cd_allocate(cd_bundle_dim(bundle), sizeof *t->query);
    t->steps = cd_allocate(cd_network_steps(t->image), sizeof *t->steps);
    if (!t->noise || !t->query || !t->steps) return cd_about(CD_MEMORY, t->path);
    CD_TRY(bundle ? run_text(t) : run_image(t));
    found->cold_start = milliseconds() - started;

    cd_status golden = check_model(t->model, &found->cosine);
    if (golden && (golden != CD_MISMATCH || !(found->fault = strdup(cd_error())))) return golden;
    CD_TRY(time_calls(t, run_image, &found->image));
    if (bundle) CD_TRY(time_calls(t, run_text, &found->text));
    if (bundle) CD_TRY(time_search(t, &found->search));
    CD_TRY(time_photos(t, found));
    found->peak = peak_megabytes();
    return CD_OK;
}

/* ---- The JSON ---- */

/* Each of these prints `before`, and then a value. NULL and NaN are null. */
static void put_text(const char *before, const char *text) {
    printf("%s%s", before, text ? "\"" : "null");
    for (const unsigned char *at = (const unsigned char *)text; text && *at; at++)
        printf(*at < 32 || *at == '"' || *at == '\\' ? "\\u%04x" : "%c", *at);
    if (text) putchar('"');
}

static void put_number(const char *before, int decimals, double number) {
    if (isfinite(number)) printf("%s%.*f", before, decimals, number);
    else printf("%snull", before);
}

static void put_latency(const char *before, latency times) {
    if (times.p50) printf("%s{\"p50_ms\": %.3f, \"p95_ms\": %.3f}", before, times.p50, times.p95);
    else printf("%snull", before);
}

static void put_figures(const trial *t, const figures *found) {
    put_text("{\"fallback\": ", t->onnx.fallback);
    printf(", \"golden\": {\"ok\": %s", found->fault ? "false" : "true");
    put_number(", \"lowest_cosine\": ", 6, found->cosine);
    printf(", \"faults\": [");
    if (found->fault) put_text("", found->fault);
    put_number("]}, \"cold_start_ms\": ", 0, found->cold_start);
    put_latency(", \"image\": ", found->image);
    put_latency(", \"text\": ", found->text);
    put_latency(", \"search\": ", found->search);
    put_number(", \"photos_a_second\": ", 2, found->photos_a_second);
    put_number(", \"peak_megabytes\": ", 1, found->peak);
    putchar('}');
}

static void put_profile(const trial *t, const figures *found, const char *machine) {
    double multiplications = 0;
    char description[512];
    if (!t->model.bundle ||
        !cd_json_number(
            cd_json_get(cd_json_get(t->model.bundle->manifest, "image"), "multiplications"), 1,
            1e18, &multiplications)) {
        printf("null");
        return;
    }
    snprintf(description, sizeof description, "%s, through %s", machine,
             t->onnx.provider ? t->onnx.provider : "onnx");
    put_text("{\"description\": ", description);
    put_number(", \"gigamacs\": ", 3, multiplications / found->image.p50 / 1e6);
    printf(", %s}", PROFILE_FIELDS);
}

static void report(const trial *t, const figures *found, const char *error) {
    struct utsname system;
    char machine[256];
    bool ok = !error && !found->fault;
    uname(&system);
    snprintf(machine, sizeof machine, "%.64s %.64s, %ld cores", system.sysname, system.machine,
             sysconf(_SC_NPROCESSORS_ONLN));
    printf("{\"ok\": %s", ok ? "true" : "false");
    put_text(", \"machine\": ", machine);
    put_text(", \"kernel\": ", cd_fastest_kernel()->name);
    put_text(", \"results\": [{\"bundle\": ", t->path);
    put_text(", \"backend\": \"onnx\", \"accelerator\": ", t->onnx.provider);
    printf(", \"measured\": %s", error ? "null" : "");
    if (!error) put_figures(t, found);
    put_text(", \"error\": ", error);
    printf("}], \"profile\": %s", ok ? "" : "null");
    if (ok) put_profile(t, found, machine);
    puts("}");
}

/* ---- The command ---- */

static bool read_count(const char *text, int *count) {
    char *rest;
    long number = strtol(text, &rest, 10);
    *count = (int)number;
    return !*rest && number >= 1 && number <= MOST_RUNS;
}

static bool read_option(trial *t, const char *name, char *value, size_t *options) {
    if (!strcmp(name, "--runs")) return read_count(value, &t->runs);
    if (!strcmp(name, "--threads")) return read_count(value, &t->onnx.threads);
    if (!strcmp(name, "--accelerator")) return *(t->onnx.provider = value);
    if (!strcmp(name, "--library")) return *(t->onnx.provider_library = value);
    if (!strcmp(name, "--compiled-for")) return *(t->onnx.compiled_for = value);
    char *equals = strchr(value, '=');
    if (strcmp(name, "--option") || !equals || *options == 2 * MOST_OPTIONS) return false;
    *equals = 0;
    t->provider_options[(*options)++] = value;
    t->provider_options[(*options)++] = equals + 1;
    return true;
}

static bool read_arguments(trial *t, char **words) {
    size_t options = 0;
    for (; *words; words++) {
        if (!strcmp(*words, "--json")) continue;
        if (**words != '-' && !t->path) t->path = *words;
        else if (words[1] && read_option(t, words[0], words[1], &options)) words++;
        else
            return fprintf(stderr, "%s: unknown, or without a value that suits it\n", *words),
                   false;
    }
    t->onnx.provider_options = t->provider_options;
    return t->path &&
           (t->onnx.provider || !(options || t->onnx.provider_library || t->onnx.compiled_for));
}

int main(int argc, char **argv) {
    double started = milliseconds();
    trial t = {.runs = 50};
    figures found = {.cosine = NAN};
    if (argc < 2 || !read_arguments(&t, argv + 1)) return fputs(USAGE, stderr), 2;
    /* A provider may print notes, which would spoil the JSON. */
    int output = dup(STDOUT_FILENO);
    dup2(STDERR_FILENO, STDOUT_FILENO);
    cd_status status = measure(&t, started, &found);
    fflush(stdout);
    dup2(output, STDOUT_FILENO);
    report(&t, &found, status ? cd_error() : NULL);
    fflush(stdout);
    dup2(STDERR_FILENO, STDOUT_FILENO);

    int failed = status || found.fault;
    close_model(t.model);
    void *held[] = {t.noise, t.query, t.steps, found.fault};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) free(held[i]);
    return failed;
}
