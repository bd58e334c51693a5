/* The chance that a search has found what was asked for. It is the twin of
 * clipdiet/gallery/relevance.py, which explains it, and a test holds it to that. */
#include "app.h"

#define MOST_ITEMS 4000
#define STUDENT_LEAD 2.37
#define CLIP_LEAD 3.72

/* By whether the query is a text, and whether the image tower is a teacher's. */
static const struct model {
    double per_fit, per_size, bias, none_below;
} MODELS[2][2] = {{{6.14, -0.18, -3.01, 0.15}, {7.88, -0.24, -2.79, 0.16}},
                  {{1.29, -0.32, -1.97, 0.2}, {1.71, -0.46, -2.38, 0.17}}};

/* How well the query suits the best hit, and how far that falls for each unit of score. */
typedef struct {
    double best, per_score;
} fit;

static fit text_fit(const cd_bundle *bundle, cd_evidence evidence) {
    size_t dim = bundle->dim;
    double best = -INFINITY, spreads = 0, rivals = (double)bundle->rival_count;
    for (size_t i = 0; i < evidence.best_count; i++) {
        const float *hit = evidence.best + i * dim;
        double sum = 0, squares = 0;
        for (size_t r = 0; r < bundle->rival_count; r++) {
            double score = cd_dot(hit, bundle->rivals + r * dim, dim);
            sum += score, squares += score * score;
        }
        double mean = sum / rivals, spread = sqrt(fmax(squares / rivals - mean * mean, 0)) + 1e-6;
        best = fmax(best, (cd_dot(hit, evidence.query, dim) - mean) / spread);
        spreads += spread;
    }
    double stretch = bundle->lead / (bundle->of_teacher ? CLIP_LEAD : STUDENT_LEAD);
    double factor = isnan(stretch) ? 1 : sqrt(fmin(2, fmax(0.5, stretch)));
    return (fit){best / factor, (double)evidence.best_count / spreads / factor};
}

static fit example_fit(size_t dim, cd_evidence evidence) {
    double best = -1;
    for (size_t i = 0; i < evidence.best_count; i++) {
        double product = 0, hit_squares = 0, query_squares = 0;
        for (size_t j = 0; j < dim; j++) {
            double hit = evidence.best[i * dim + j] - evidence.mean[j];
            double query = evidence.query[j] - evidence.mean[j];
            product += hit * query, hit_squares += hit * hit, query_squares += query * query;
        }
        best = fmax(best, product / fmax(sqrt(hit_squares * query_squares), 1e-24));
    }
    return (fit){best, 1};
}

cd_match cd_weigh_hits(const cd_bundle *bundle, cd_evidence evidence, cd_hit *hits, size_t count) {
    bool by_text = !evidence.mean;
    const struct model *model = &MODELS[by_text][bundle->of_teacher];
    fit found = by_text ? text_fit(bundle, evidence) : example_fit(bundle->dim, evidence);
    double size = log(fmax(1, fmin((double)evidence.items, MOST_ITEMS)));
    for (size_t i = 0; i < count; i++) {
        double own = found.best - found.per_score * (hits[0].score - hits[i].score);
        double odds = model->per_fit * own + model->per_size * size + model->bias;
        hits[i].relevance = (float)((1 + tanh(odds / 2)) / 2);
    }
    if (hits[0].relevance < model->none_below) return CD_NO_MATCH;
    return hits[0].relevance < 0.5 ? CD_UNSURE : CD_MATCH;
}
