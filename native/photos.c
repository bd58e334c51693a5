/* Photo search: a bundle's towers in front of an index. */
#include "app.h"

#include "index.h"

struct cd_photos {
    cd_bundle *bundle;
    cd_model model;
    cd_index *index;
    /* For the index alone, so that a search need not wait while a photo is embedded. */
    pthread_mutex_t turn;
};

static cd_index *take(cd_photos *photos) {
    pthread_mutex_lock(&photos->turn);
    return photos->index;
}

/* End the turn, and put the index's `status` into words. */
static cd_status give_back(cd_photos *photos, cd_status status) {
    cd_about(status, photos->index->folder);
    pthread_mutex_unlock(&photos->turn);
    return status;
}

/* An index that names no model is taken for the bundle's if it has the bundle's codebook. */
static cd_status check_model(const cd_photos *photos, const char *folder) {
    const char *space = (const char *)photos->index->journal.data + CD_HEADER;
    const cd_codebook *ours = photos->bundle->codebook, *theirs = photos->index->codebook;
    bool same_codebook =
        ours->transforms.size == theirs->transforms.size &&
        !memcmp(ours->transforms.data, theirs->transforms.data, ours->transforms.size);
    if (*space
            ? ours->dim == theirs->dim && !cd_index_check_model(photos->index, &photos->model, true)
            : same_codebook)
        return CD_OK;
    return cd_fail(
        CD_MODEL,
        "%s: holds the photos of another model (%s, image tower %s), and this one is %s, "
        "%s. Add the photos again, in a new folder.",
        folder, *space ? space : "unnamed", *space ? space + CD_NAME : "unnamed",
        photos->model.space, photos->model.image_tower);
}

static cd_status open_index(cd_photos *photos, const char *folder) {
    cd_status status = CD_EXISTS;
    if (!cd_holds(folder, CD_JOURNAL) && !cd_holds(folder, "index.lock"))
        status = cd_index_create(folder, photos->bundle->codebook, &photos->model, &photos->index);
    /* Looked for again, since another process may just have created it. */
    if (status == CD_EXISTS && (cd_holds(folder, CD_JOURNAL) || cd_holds(folder, "index.lock")))
        status = cd_index_open(folder, &photos->index);
    CD_TRY(cd_about(status, folder));
    return check_model(photos, folder);
}

cd_status cd_photos_open(cd_bundle *bundle, const char *folder, cd_photos **photos) {
    CD_REQUIRE(photos);
    *photos = NULL;
    CD_REQUIRE(bundle);
    CD_REQUIRE(folder);
    if (!bundle->rival_count)
        return cd_fail(CD_VERSION,
                       "%s: has no rivals.f16, which relevance needs. "
                       "`clipdiet export --for` adds it.",
                       bundle->folder);
    cd_photos *opened = calloc(1, sizeof *opened);
    if (!opened || pthread_mutex_init(&opened->turn, NULL)) {
        free(opened);
        return cd_about(CD_MEMORY, folder);
    }
    opened->bundle = bundle;
    opened->model = (cd_model){bundle->space, bundle->image_tower};
    cd_status status = open_index(opened, folder);
    if (status) cd_photos_close(opened);
    else *photos = opened;
    return status;
}

void cd_photos_close(cd_photos *photos) {
    if (!photos) return;
    cd_index_close(photos->index);
    pthread_mutex_destroy(&photos->turn);
    free(photos);
}

/* The ids of a gallery stand for the files in its catalogue, which C does not keep up to date. */
static cd_status check_writable(const cd_photos *photos) {
    const char *folder = photos->index->folder;
    if (!cd_holds(folder, "photos.sqlite")) return CD_OK;
    return cd_fail(CD_INVALID, "%s: is a gallery, which only `clipdiet index` may change", folder);
}

cd_status cd_photos_add(cd_photos *photos, int64_t id, cd_picture picture) {
    CD_REQUIRE(photos);
    CD_TRY(check_writable(photos));
    if (id < 0) return cd_fail(CD_INVALID, "an id must be 0 or more, not %lld", (long long)id);
    size_t dim = photos->bundle->dim;
    float *vector = cd_allocate(dim, sizeof *vector);
    if (!vector) return cd_about(CD_MEMORY, "the picture");
    cd_status status = cd_embed_picture(photos->bundle, picture, vector);
    if (!status)
        status = give_back(photos, cd_index_add(take(photos), &id, vector, 1, dim, &photos->model));
    free(vector);
    return status;
}

cd_status cd_photos_remove(cd_photos *photos, const int64_t *ids, size_t count) {
    CD_REQUIRE(photos);
    CD_TRY(check_writable(photos));
    if (count) CD_REQUIRE(ids);
    return give_back(photos, cd_index_remove(take(photos), ids, count));
}

cd_status cd_photos_list(cd_photos *photos, int64_t **ids, size_t *count) {
    CD_REQUIRE(ids);
    CD_REQUIRE(count);
    *ids = NULL, *count = 0;
    CD_REQUIRE(photos);
    return give_back(photos, cd_index_ids(take(photos), ids, count));
}

cd_status cd_photos_compact(cd_photos *photos) {
    CD_REQUIRE(photos);
    return give_back(photos, cd_index_compact(take(photos)));
}

/* One search's memory. */
typedef struct {
    size_t wanted;
    float *scores, *query, *mean, *best;
    int64_t *ids;
} scratch;

static cd_status find(const cd_photos *photos, cd_index *index, cd_query query, scratch s,
                      cd_hit *hits, size_t k, cd_found *found) {
    size_t dim = photos->bundle->dim, count = 0;
    cd_search_options options = {&photos->model, query.allowed, query.allowed_count, 0, 0, 0};
    CD_TRY(cd_index_search(index, s.query, 1, dim, s.wanted, &options, s.scores, s.ids));
    /* No call from here on looks at the disk again, so no writer can take a hit away. */
    cd_evidence evidence = {s.query, query.text ? NULL : s.mean, s.best, 0, cd_index_live(index)};
    if (query.allowed && query.allowed_count < evidence.items) evidence.items = query.allowed_count;
    for (; count < s.wanted && s.ids[count] >= 0; count++) {
        if (count < k) hits[count] = (cd_hit){s.ids[count], s.scores[count], 0};
        if (count < CD_CANDIDATES)
            CD_TRY(cd_index_decode(index, s.ids[count], s.best + dim * evidence.best_count++));
    }
    cd_codebook_mean(index->codebook, s.mean);
    found->count = count < k ? count : k;
    if (count) found->verdict = cd_weigh_hits(photos->bundle, evidence, hits, found->count);
    return CD_OK;
}

static cd_status check_query(cd_query query, size_t k) {
    if (!query.text == !query.picture.pixels)
        return cd_fail(CD_INVALID, "a search needs either a text or a picture, and not both");
    if (query.text && !query.text[strspn(query.text, " \t\n\v\f\r")])
        return cd_fail(CD_INVALID, "the text to search for is empty");
    if (query.allowed_count) CD_REQUIRE(query.allowed);
    if (k < 1 || k > CD_MOST_HITS)
        return cd_fail(CD_INVALID, "k must be from 1 to %d", CD_MOST_HITS);
    return CD_OK;
}

cd_status cd_photos_search(cd_photos *photos, cd_query query, cd_hit *hits, size_t k,
                           cd_found *found) {
    CD_REQUIRE(found);
    *found = (cd_found){0, CD_NO_MATCH};
    CD_REQUIRE(photos);
    CD_TRY(check_query(query, k));
    CD_REQUIRE(hits);
    size_t dim = photos->bundle->dim;
    scratch s = {.wanted = k > CD_CANDIDATES ? k : CD_CANDIDATES};
    s.ids = cd_allocate(s.wanted, sizeof *s.ids);
    s.scores = cd_allocate(s.wanted + (2 + CD_CANDIDATES) * dim, sizeof *s.scores);
    cd_status status = cd_about(s.ids && s.scores ? CD_OK : CD_MEMORY, "the search");
    if (!status) {
        s.query = s.scores + s.wanted, s.mean = s.query + dim, s.best = s.mean + dim;
        status = query.text ? cd_embed_text(photos->bundle, query.text, s.query)
                            : cd_embed_picture(photos->bundle, query.picture, s.query);
    }
    if (!status) status = give_back(photos, find(photos, take(photos), query, s, hits, k, found));
    free(s.ids);
    free(s.scores);
    return status;
}
