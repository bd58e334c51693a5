/* Judge a frame tile by tile. It is the twin of clipdiet/runtime/classifier.py, which explains the
 * rules, and a test holds it to that. */
#include "app.h"

#include <stdio.h>
#include <strings.h>

/* A file that was compiled for a device is named after the checksum of the classifier that it was
 * made from, so that it is never taken for another's. */
static bool find_compiled(const cd_classifier *classifier, cd_runtime runtime, char path[CD_PATH]) {
    int folder = (int)(strrchr(classifier->path, '/') - classifier->path);
    if (!runtime.compiled_for) return false;
    int length = snprintf(path, CD_PATH, "%.*s/%s/%s.%s", folder, classifier->path,
                          runtime.compiled_for, classifier->checksum, runtime.format);
    return length < CD_PATH && cd_holds(NULL, path);
}

static cd_status open_classifier(cd_classifier *classifier, const char *file, cd_runtime runtime) {
    char compiled[CD_PATH];
    if (!(classifier->path = realpath(file, NULL))) return cd_about(CD_IO, file);
    CD_TRY(cd_card_read(classifier));
    if (!runtime.load) return CD_OK;
    const char *path = find_compiled(classifier, runtime, compiled) ? compiled : classifier->path;
    const char *dot = strrchr(path == compiled ? path : file, '.');
    if (!dot || strncasecmp(dot + 1, runtime.format, strlen(runtime.format)))
        return cd_fail(CD_INVALID, "%s: this runtime takes .%s files", file, runtime.format);
    return cd_network_load(&classifier->network, runtime, path, classifier->checksum);
}

cd_status cd_classifier_open(const char *file, cd_runtime runtime, cd_classifier **classifier) {
    CD_REQUIRE(classifier);
    *classifier = NULL;
    CD_REQUIRE(file);
    CD_TRY(cd_check_runtime(runtime));
    cd_classifier *opened = calloc(1, sizeof *opened);
    cd_status status = opened ? open_classifier(opened, file, runtime) : cd_about(CD_MEMORY, file);
    if (status) cd_classifier_close(opened);
    else *classifier = opened;
    return status;
}

void cd_classifier_close(cd_classifier *classifier) {
    if (!classifier) return;
    cd_network_unload(&classifier->network);
    for (size_t i = 0; i < classifier->label_count; i++) free(classifier->labels[i]);
    void *held[] = {classifier->labels, classifier->card_text, classifier->path, classifier};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) free(held[i]);
}

float cd_classifier_limit(const cd_classifier *classifier) {
    return classifier ? (float)classifier->limit : NAN;
}

/* By how many steps the limit is wider, since each tile is a chance of a false alarm. */
static cd_status find_allowance(const cd_classifier *classifier, size_t tiles, int *allowance) {
    if (classifier->strict) {
        double chances = fmax(1, (double)tiles / classifier->example_tiles);
        double needed = ceil(chances / classifier->false_alarm_rate - 1 - 1e-6);
        if (needed > classifier->tested)
            return cd_fail(CD_INVALID,
                           "a false-alarm rate of %g on frames of %zu tiles needs %.0f examples "
                           "like these, and there are %.0f",
                           classifier->false_alarm_rate, tiles, needed, classifier->tested);
    }
    cd_json allowances = cd_json_get(classifier->card, "allowances"), item;
    *allowance = 0;
    while (tiles-- && cd_json_next(&allowances, &item)) cd_json_int(item, -255, 255, allowance);
    return CD_OK;
}

/* All in steps. */
typedef struct {
    double *scores; /* of the classes, and then of none */
    double defect;
    double claim; /* the tile with the highest one decides */
    cd_box tile, box;
} judged;

/* The first of the highest, other than the one at `except`. */
static size_t highest(const double *values, size_t count, size_t except) {
    size_t best = except == 0;
    for (size_t i = 0; i < count; i++)
        if (i != except && values[i] > values[best]) best = i;
    return best;
}

#define ALL SIZE_MAX

static cd_status judge_tile(cd_classifier *classifier, cd_picture frame, int allowance,
                            float *steps, judged *one) {
    cd_network *network = &classifier->network;
    size_t none = classifier->label_count;
    CD_TRY(cd_network_run_on_box(network, frame, one->box = one->tile, steps));
    for (size_t i = 0, count = cd_network_steps(network); i < count; i++)
        steps[i] = rintf(steps[i]);
    for (size_t i = 0; i <= none; i++) one->scores[i] = steps[i];
    if (!classifier->inspects) {
        if (one->scores[none] == 0) one->scores[none] -= allowance;
        return CD_OK;
    }
    one->claim = one->defect = (double)steps[none + 1] - allowance;
    one->scores[classifier->good] = classifier->limit * CD_STEPS_TO_LIMIT - one->defect;
    const cd_port *heat = &network->outputs[2];
    size_t columns = (size_t)heat->shape[heat->rank - 1];
    return cd_hot_box(steps + none + 2, heat->count / columns, columns, one->tile, &one->box);
}

static size_t commonest_class(const judged *tiles, size_t count, size_t classes) {
    size_t best = 0;
    double most = -INFINITY;
    for (size_t c = 0; c < classes; c++) {
        double sum = 0;
        for (size_t t = 0; t < count; t++) sum += tiles[t].scores[c];
        if (sum > most) most = sum, best = c;
    }
    return best;
}

/* For class scores alone: the tile that decides is least like the good or the commonest class. */
static void weigh_margins(const cd_classifier *classifier, judged *tiles, size_t count) {
    size_t none = classifier->label_count;
    bool has_good = classifier->good >= 0;
    size_t usual = has_good ? (size_t)classifier->good : commonest_class(tiles, count, none);
    for (judged *one = tiles; one < tiles + count; one++) {
        const double *scores = one->scores;
        double unknown = scores[none] - scores[highest(scores, none, ALL)];
        double margin = scores[highest(scores, none + 1, usual)] - scores[usual] +
                        0.5 * (highest(scores, none + 1, ALL) != usual);
        one->claim = has_good || classifier->from_examples ? margin : -unknown;
        one->defect = CD_STEPS_TO_LIMIT + (has_good ? margin : unknown);
    }
}

/* The middle one of the tiles that have the highest claim. */
static const judged *deciding(const judged *tiles, size_t count) {
    double most = -INFINITY;
    size_t equals = 0;
    for (size_t t = 0; t < count; t++) most = fmax(most, tiles[t].claim);
    for (size_t t = 0; t < count; t++) equals += tiles[t].claim == most;
    for (size_t before = equals / 2;; tiles++)
        if (tiles->claim == most && !before--) return tiles;
}

static cd_verdict verdict_of(const cd_classifier *classifier, const judged *one) {
    size_t none = classifier->label_count, best = highest(one->scores, none + 1, ALL);
    double scale = classifier->network.outputs[0].scale, top = one->scores[best], all = 0;
    for (size_t i = 0; i <= none; i++) all += exp((one->scores[i] - top) * scale);
    double share = exp((one->scores[highest(one->scores, none, ALL)] - top) * scale) / all;
    return (cd_verdict){best < none ? classifier->labels[best] : NULL, (float)share,
                        (float)(fmax(one->defect, 0) / CD_STEPS_TO_LIMIT), one->box, one->tile};
}

cd_status cd_classify(cd_classifier *classifier, cd_picture frame, cd_verdict *verdict) {
    CD_REQUIRE(verdict);
    *verdict = (cd_verdict){.score = NAN, .defect = NAN};
    CD_REQUIRE(classifier);
    CD_TRY(cd_check_picture(frame));
    cd_box *boxes;
    size_t count, width = classifier->label_count + 1;
    int allowance = 0;
    CD_TRY(cd_cut_tiles(&classifier->layout, frame.width, frame.height, &boxes, &count));
    judged *tiles = cd_allocate(count, sizeof *tiles);
    double *scores = cd_allocate(count, width * sizeof *scores);
    float *steps = cd_allocate(cd_network_steps(&classifier->network), sizeof *steps);
    cd_status status = tiles && scores && steps ? find_allowance(classifier, count, &allowance)
                                                : cd_about(CD_MEMORY, "the frame");
    for (size_t t = 0; t < count && !status; t++) {
        tiles[t] = (judged){.scores = scores + t * width, .tile = boxes[t]};
        status = judge_tile(classifier, frame, allowance, steps, &tiles[t]);
    }
    if (!status && !classifier->inspects) weigh_margins(classifier, tiles, count);
    if (!status) *verdict = verdict_of(classifier, deciding(tiles, count));
    void *held[] = {boxes, tiles, scores, steps};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++) free(held[i]);
    return status;
}
