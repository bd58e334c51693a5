/* Python's way into the C library's search and encoder. kernel.py loads it. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "internal.h"

#ifdef __linux__
#include <sys/stat.h>
#include <time.h>
#endif

#define ARRAYS 7 /* of a part: the fields of Segment in order, then the dead rows */

typedef struct {
    PyObject *codebook;
    cd_plan plan;
    cd_part *parts;
    Py_buffer *buffers;
    size_t held;
} holder;

static PyObject *raise_status(cd_status status) {
    PyErr_SetString(status == CD_MEMORY ? PyExc_MemoryError : PyExc_ValueError, cd_message(status));
    return NULL;
}

static PyObject *kernels(PyObject *self, PyObject *unused) {
    size_t count = 0;
    while (cd_kernel_at(count)) count++;
    PyObject *names = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(cd_kernel_at(i)->name);
        if (!name || PyTuple_SetItem(names, (Py_ssize_t)i, name)) Py_CLEAR(names);
    }
    return names;
}

static const cd_kernel *kernel_called(const char *name) {
    for (size_t i = 0; cd_kernel_at(i); i++)
        if (!strcmp(cd_kernel_at(i)->name, name)) return cd_kernel_at(i);
    return &cd_portable;
}

static PyObject *checksum(PyObject *self, PyObject *content) {
    Py_buffer view;
    if (PyObject_GetBuffer(content, &view, PyBUF_SIMPLE)) return NULL;
    PyThreadState *state = PyEval_SaveThread();
    uint32_t crc = cd_crc32(0, view.buf, (size_t)view.len);
    PyEval_RestoreThread(state);
    PyBuffer_Release(&view);
    return PyLong_FromUnsignedLong(crc);
}

static void free_codebook(PyObject *capsule) {
    cd_codebook_close(PyCapsule_GetPointer(capsule, "codebook"));
}

static PyObject *codebook(PyObject *self, PyObject *args) {
    PyObject *files[2];
    cd_bytes copies[2];
    cd_codebook *book;
    if (!PyArg_ParseTuple(args, "SS", &files[0], &files[1])) return NULL;
    for (int i = 0; i < 2; i++) {
        size_t size = (size_t)PyBytes_Size(files[i]);
        copies[i] = (cd_bytes){cd_allocate_aligned(size), size};
        if (copies[i].data) memcpy(copies[i].data, PyBytes_AsString(files[i]), size);
        else copies[i].size = 0;
    }
    cd_status status = cd_codebook_parse(copies[0], copies[1], &book);
    return status ? raise_status(status) : PyCapsule_New(book, "codebook", free_codebook);
}

static PyObject *quantize(PyObject *self, PyObject *args) {
    PyObject *capsule;
    Py_buffer coordinates, codes;
    const char *name;
    if (!PyArg_ParseTuple(args, "Ow*w*s", &capsule, &coordinates, &codes, &name)) return NULL;
    const cd_codebook *book = PyCapsule_GetPointer(capsule, "codebook");
    size_t bytes = book ? cd_code_bytes(book) : 1, count = (size_t)codes.len / bytes;
    if (book && (size_t)coordinates.len != count * book->axes * sizeof(float))
        raise_status(CD_INVALID);
    else if (book) {
        const cd_kernel *kernel = kernel_called(name);
        PyThreadState *state = PyEval_SaveThread();
        for (size_t i = 0; i < count; i++)
            kernel->quantize(book, (float *)coordinates.buf + i * book->axes,
                             (uint8_t *)codes.buf + i * bytes);
        PyEval_RestoreThread(state);
    }
    PyBuffer_Release(&coordinates);
    PyBuffer_Release(&codes);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static void free_plan(PyObject *capsule) {
    holder *own = PyCapsule_GetPointer(capsule, "plan");
    while (own->held) PyBuffer_Release(&own->buffers[--own->held]);
    Py_XDECREF(own->codebook);
    free(own->buffers);
    free(own->parts);
    free(own);
}

static bool hold_part(holder *own, PyObject *arrays, cd_part *part) {
    Py_buffer *b = own->buffers + own->held;
    for (int i = 0; i < ARRAYS; i++, own->held++) {
        PyObject *array = PyTuple_GetItem(arrays, i);
        if (!array || (array != Py_None && PyObject_GetBuffer(array, &b[i], PyBUF_SIMPLE)))
            return false;
    }
    *part = (cd_part){.count = (uint32_t)(b[0].len / 8),
                      .partitions = (uint32_t)(b[3].len / 4 - 1),
                      .ids = b[0].buf,
                      .fine = b[1].buf,
                      .blocks = b[2].buf,
                      .starts = b[3].buf,
                      .centroids = b[4].buf,
                      .rows = b[5].buf,
                      .dead = b[6].buf};
    return true;
}

static PyObject *plan(PyObject *self, PyObject *args) {
    PyObject *book, *parts;
    const char *kernel;
    if (!PyArg_ParseTuple(args, "OO!s", &book, &PyList_Type, &parts, &kernel)) return NULL;
    size_t count = (size_t)PyList_Size(parts);
    holder *own = calloc(1, sizeof *own);
    PyObject *capsule = own ? PyCapsule_New(own, "plan", free_plan) : PyErr_NoMemory();
    if (!capsule) return NULL;
    own->codebook = Py_NewRef(book);
    own->parts = calloc(count + 1, sizeof *own->parts);
    own->buffers = calloc(ARRAYS * count + 1, sizeof *own->buffers);
    own->plan = (cd_plan){.codebook = PyCapsule_GetPointer(book, "codebook"),
                          .parts = own->parts,
                          .part_count = count,
                          .kernel = kernel_called(kernel)};
    if (!own->parts || !own->buffers) PyErr_NoMemory();
    for (size_t p = 0; p < count && !PyErr_Occurred(); p++)
        hold_part(own, PyList_GetItem(parts, p), &own->parts[p]);
    if (PyErr_Occurred()) Py_CLEAR(capsule);
    return capsule;
}

/* `empty((rows, columns), type)`, and its memory. */
static PyObject *new_array(PyObject *empty, size_t rows, size_t columns, const char *type,
                           void **data) {
    Py_buffer view;
    PyObject *array =
        PyObject_CallFunction(empty, "(nn)s", (Py_ssize_t)rows, (Py_ssize_t)columns, type);
    if (array && PyObject_GetBuffer(array, &view, PyBUF_WRITABLE)) Py_CLEAR(array);
    if (array) *data = view.buf, PyBuffer_Release(&view);
    return array;
}

static bool are_queries(const Py_buffer *view, size_t dim) {
    return view->ndim >= 1 && view->ndim <= 2 && !strcmp(view->format, "f") &&
           (size_t)view->shape[view->ndim - 1] == dim &&
           cd_finite(view->buf, (size_t)view->len / 4);
}

static PyObject *search(PyObject *self, PyObject *args) {
    PyObject *capsule, *given, *empty, *scores = NULL, *ids = NULL, *result = NULL;
    Py_ssize_t k, shortlist, probes;
    int threads;
    if (!PyArg_ParseTuple(args, "OOnnniO", &capsule, &given, &k, &shortlist, &probes, &threads,
                          &empty))
        return NULL;
    holder *own = PyCapsule_GetPointer(capsule, "plan");
    if (!own) return NULL;
    Py_buffer queries;
    if (PyObject_GetBuffer(given, &queries, PyBUF_ND | PyBUF_FORMAT)) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    cd_plan settings = own->plan;
    settings.k = (size_t)k, settings.shortlist = (size_t)shortlist,
    settings.probes = (size_t)probes;
    size_t dim = settings.codebook->dim, count = (size_t)queries.len / sizeof(float) / dim;
    void *best, *found;
    if (!are_queries(&queries, dim)) result = Py_NewRef(Py_None);
    else if ((scores = new_array(empty, count, settings.k, "f", &best)) &&
             (ids = new_array(empty, count, settings.k, "i8", &found))) {
        PyThreadState *state = PyEval_SaveThread();
        cd_status status = cd_search(&settings, queries.buf, count, threads, best, found);
        PyEval_RestoreThread(state);
        result = status ? raise_status(status) : PyTuple_Pack(2, scores, ids);
    }
    Py_XDECREF(scores);
    Py_XDECREF(ids);
    PyBuffer_Release(&queries);
    return result;
}

#ifdef __linux__
/* A file's times are coarse, to two seconds on some file systems. A change that follows another at
 * once may leave them as they were, so a fresh file has no stamp. */
static PyObject *stamp(PyObject *self, PyObject *path) {
    struct stat facts;
    struct timespec now;
    const char *name = PyBytes_AsString(path);
    if (!name) return NULL;
    if (clock_gettime(CLOCK_REALTIME, &now) || stat(name, &facts)) Py_RETURN_NONE;
    struct timespec changed = facts.st_ctim, modified = facts.st_mtim;
    double age = (double)(now.tv_sec - changed.tv_sec) + 1e-9 * (now.tv_nsec - changed.tv_nsec);
    if (age < (changed.tv_nsec % 10000000 ? 0.1 : 3)) Py_RETURN_NONE;
    int64_t fields[] = {(int64_t)facts.st_ino, facts.st_size,   changed.tv_sec,
                        changed.tv_nsec,       modified.tv_sec, modified.tv_nsec};
    return PyBytes_FromStringAndSize((const char *)fields, sizeof fields);
}
#endif

static PyMethodDef methods[] = {
    {"kernels", kernels, METH_NOARGS,
     "The names of the kernels that this CPU runs, fastest first."},
    {"codebook", codebook, METH_VARARGS, "codebook(centroids, transforms)"},
    {"quantize", quantize, METH_VARARGS,
     "quantize(codebook, coordinates, codes, kernel): fills the codes, and uses up the float32."},
    {"plan", plan, METH_VARARGS, "plan(codebook, parts, kernel)"},
    {"search", search, METH_VARARGS,
     "search(plan, queries, k, shortlist, probes, threads, numpy.empty): scores and ids, or None "
     "unless the queries are finite, contiguous float32 of the right width."},
#ifdef __linux__
    {"stamp", stamp, METH_O, "stamp(path): bytes that change whenever the file does, or None."},
#endif
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

/* Offered only where it beats zlib's. */
static PyMethodDef fast_checksum[] = {
    {"crc32", checksum, METH_O, "crc32(buffer): as zlib's."},
    {NULL, NULL, 0, NULL},
};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *created = PyModule_Create(&module);
    if (created && cd_crc32_is_fast() && PyModule_AddFunctions(created, fast_checksum))
        Py_CLEAR(created);
    return created;
}
