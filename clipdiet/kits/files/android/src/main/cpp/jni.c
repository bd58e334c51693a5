/* The calls of Native.kt. Texts travel as UTF-8 in byte arrays, since JNI's own strings spell emoji
 * otherwise. */
#include <jni.h>
#include <stdlib.h>
#include <string.h>

#include "clipdiet_onnx.h"

#define NATIVE(type, name) JNIEXPORT type JNICALL Java_clipdiet_kit_Native_##name
#define HANDLE(value) ((void *)(intptr_t)(value))
#define MOST_WORDS 136

static jbyteArray to_bytes(JNIEnv *env, const char *text) {
    jsize size = text ? (jsize)strlen(text) : 0;
    jbyteArray bytes = text ? (*env)->NewByteArray(env, size) : NULL;
    if (bytes) (*env)->SetByteArrayRegion(env, bytes, 0, size, (const jbyte *)text);
    return bytes;
}

/* Throw a ClipdietException unless `status` is CD_OK. Returns whether it is. */
static bool succeeded_or(JNIEnv *env, cd_status status, const char *cause) {
    if (status == CD_OK) return true;
    if ((*env)->ExceptionCheck(env)) return false;
    jclass type = (*env)->FindClass(env, "clipdiet/kit/ClipdietException");
    jmethodID create = type ? (*env)->GetMethodID(env, type, "<init>", "(I[B)V") : NULL;
    jbyteArray message = create ? to_bytes(env, cause) : NULL;
    jobject error = message ? (*env)->NewObject(env, type, create, (jint)status, message) : NULL;
    if (error) (*env)->Throw(env, error);
    return false;
}

static bool succeeded(JNIEnv *env, cd_status status) {
    return succeeded_or(env, status, cd_error());
}

static void *allocate(JNIEnv *env, size_t count, size_t size) {
    void *memory = calloc(count + 1, size);
    succeeded_or(env, memory ? CD_OK : CD_MEMORY, cd_message(CD_MEMORY));
    return memory;
}

/* These two give memory from malloc, or NULL for a null array and after an exception. */
static char *to_text(JNIEnv *env, jbyteArray bytes) {
    if (!bytes || (*env)->ExceptionCheck(env)) return NULL;
    jsize size = (*env)->GetArrayLength(env, bytes);
    char *text = allocate(env, (size_t)size, 1);
    if (text) (*env)->GetByteArrayRegion(env, bytes, 0, size, (jbyte *)text);
    return text;
}

static int64_t *to_ids(JNIEnv *env, jlongArray array, size_t *count) {
    if (!array || (*env)->ExceptionCheck(env)) return NULL;
    jlong *ids = allocate(env, *count = (size_t)(*env)->GetArrayLength(env, array), sizeof *ids);
    if (ids) (*env)->GetLongArrayRegion(env, array, 0, (jsize)*count, ids);
    return (int64_t *)ids;
}

/* `shape` is the width, the height, the format and the stride. */
static bool to_picture(JNIEnv *env, jobject pixels, jintArray shape, cd_picture *picture) {
    jint fields[4];
    (*env)->GetIntArrayRegion(env, shape, 0, 4, fields);
    if ((*env)->ExceptionCheck(env)) return false;
    *picture = (cd_picture){(*env)->GetDirectBufferAddress(env, pixels), fields[0], fields[1],
                            (cd_pixel_format)fields[2], (size_t)fields[3]};
    bool fits = (jlong)cd_picture_bytes(*picture) <= (*env)->GetDirectBufferCapacity(env, pixels);
    return succeeded_or(env, fits ? CD_OK : CD_INVALID,
                        "the picture's buffer is too short for its width, height and stride");
}

/* `words` are the provider, its library and the device, each empty if absent, and then its options.
 * Each ends in a zero. The reason for any fallback goes into `fallback[0]`. */
NATIVE(jlong, openModel)(JNIEnv *env, jobject self, jbyteArray path, jboolean is_bundle,
                         jint threads, jbyteArray words, jobjectArray fallback) {
    (void)self;
    jsize size = (*env)->GetArrayLength(env, words);
    char *name = to_text(env, path), *text = to_text(env, words);
    const char *parts[MOST_WORDS + 1] = {0};
    size_t count = 0;
    for (char *at = text; text && at < text + size && count < MOST_WORDS;
         at += strlen(at) + 1, count++)
        parts[count] = *at || count > 2 ? at : NULL;
    cd_onnx_options options = {.threads = threads,
                               .provider = parts[0],
                               .provider_library = parts[1],
                               .compiled_for = parts[2],
                               .provider_options = parts + 3};
    cd_bundle *bundle = NULL;
    cd_classifier *classifier = NULL;
    if (text &&
        succeeded(env, is_bundle ? cd_bundle_open(name, cd_onnx(&options), &bundle)
                                 : cd_classifier_open(name, cd_onnx(&options), &classifier))) {
        jbyteArray reason = to_bytes(env, options.fallback);
        if (reason) (*env)->SetObjectArrayElement(env, fallback, 0, reason);
    }
    free(name);
    free(text);
    return is_bundle ? (intptr_t)bundle : (intptr_t)classifier;
}

NATIVE(jlong, openPhotos)(JNIEnv *env, jobject self, jlong bundle, jbyteArray path) {
    (void)self;
    cd_photos *photos = NULL;
    char *folder = to_text(env, path);
    if (folder) succeeded(env, cd_photos_open(HANDLE(bundle), folder, &photos));
    free(folder);
    return (intptr_t)photos;
}

NATIVE(void, close)(JNIEnv *env, jobject self, jlong bundle, jlong photos, jlong classifier) {
    (void)env, (void)self;
    cd_photos_close(HANDLE(photos));
    cd_bundle_close(HANDLE(bundle));
    cd_classifier_close(HANDLE(classifier));
}

NATIVE(void, check)(JNIEnv *env, jobject self, jlong bundle, jlong classifier) {
    (void)self;
    if (bundle && !succeeded(env, cd_bundle_check(HANDLE(bundle), NULL))) return;
    if (classifier) succeeded(env, cd_classifier_check(HANDLE(classifier)));
}

NATIVE(void, add)(JNIEnv *env, jobject self, jlong photos, jlong id, jobject pixels,
                  jintArray shape) {
    (void)self;
    cd_picture picture;
    if (to_picture(env, pixels, shape, &picture))
        succeeded(env, cd_photos_add(HANDLE(photos), id, picture));
}

NATIVE(void, remove)(JNIEnv *env, jobject self, jlong photos, jlongArray array) {
    (void)self;
    size_t count;
    int64_t *ids = to_ids(env, array, &count);
    if (ids) succeeded(env, cd_photos_remove(HANDLE(photos), ids, count));
    free(ids);
}

NATIVE(jlongArray, list)(JNIEnv *env, jobject self, jlong photos) {
    (void)self;
    int64_t *ids;
    size_t count;
    if (!succeeded(env, cd_photos_list(HANDLE(photos), &ids, &count))) return NULL;
    jlongArray array = (*env)->NewLongArray(env, (jsize)count);
    if (array) (*env)->SetLongArrayRegion(env, array, 0, (jsize)count, (const jlong *)ids);
    free(ids);
    return array;
}

NATIVE(void, compact)(JNIEnv *env, jobject self, jlong photos) {
    (void)self;
    succeeded(env, cd_photos_compact(HANDLE(photos)));
}

/* Returns the verdict as an int64, and then the cd_hit of each hit, in the CPU's byte order. */
NATIVE(jbyteArray, search)(JNIEnv *env, jobject self, jlong photos, jbyteArray words,
                           jobject pixels, jintArray shape, jlongArray ids, jint k) {
    (void)self;
    cd_query query = {0};
    if (pixels && !to_picture(env, pixels, shape, &query.picture)) return NULL;
    char *text = to_text(env, words);
    int64_t *allowed = to_ids(env, ids, &query.allowed_count);
    query.text = text, query.allowed = allowed;
    cd_hit *hits = allocate(env, k < 0 || k > CD_MOST_HITS ? 0 : (size_t)k, sizeof *hits);
    cd_found found;
    jbyteArray answer = NULL;
    if (!(*env)->ExceptionCheck(env) &&
        succeeded(env, cd_photos_search(HANDLE(photos), query, hits, (size_t)k, &found))) {
        int64_t verdict = found.verdict;
        jsize size = (jsize)(found.count * sizeof *hits);
        if ((answer = (*env)->NewByteArray(env, 8 + size))) {
            (*env)->SetByteArrayRegion(env, answer, 0, 8, (const jbyte *)&verdict);
            (*env)->SetByteArrayRegion(env, answer, 8, size, (const jbyte *)hits);
        }
    }
    free(text);
    free(allowed);
    free(hits);
    return answer;
}

/* Returns the label. `numbers` gets the score, the defect, the limit, the box and the tile. */
NATIVE(jbyteArray, classify)(JNIEnv *env, jobject self, jlong classifier, jobject pixels,
                             jintArray shape, jdoubleArray numbers) {
    (void)self;
    cd_picture frame;
    cd_verdict v;
    if (!to_picture(env, pixels, shape, &frame) ||
        !succeeded(env, cd_classify(HANDLE(classifier), frame, &v)))
        return NULL;
    jdouble all[] = {v.score,      v.defect,     cd_classifier_limit(HANDLE(classifier)),
                     v.box.x,      v.box.y,      v.box.width,
                     v.box.height, v.tile.x,     v.tile.y,
                     v.tile.width, v.tile.height};
    (*env)->SetDoubleArrayRegion(env, numbers, 0, sizeof all / sizeof *all, all);
    return (*env)->ExceptionCheck(env) ? NULL : to_bytes(env, v.label);
}
