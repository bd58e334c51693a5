/* Python's way into the C library's search. Only kernel.py calls it. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "internal.h"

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
    const cd_kernel *fastest = cd_fastest_kernel();
    return fastest == &cd_portable ? Py_BuildValue("(s)", fastest->name)
                                   : Py_BuildValue("(ss)", fastest->name, cd_portable.name);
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
    own->plan =
        (cd_plan){.codebook = PyCapsule_GetPointer(book, "codebook"),
                  .parts = own->parts,
                  .part_count = count,
                  .kernel = strcmp(kernel, cd_portable.name) ? cd_fastest_kernel() : &cd_portable};
    if (!own->parts || !own->buffers) PyErr_NoMemory();
    for (size_t p = 0; p < count && !PyErr_Occurred(); p++)
        hold_part(own, PyList_GetItem(parts, p), &own->parts[p]);
    if (PyErr_Occurred()) Py_CLEAR(capsule);
    return capsule;
}

static PyObject *search(PyObject *self, PyObject *args) {
    PyObject *capsule;
    Py_buffer queries, scores, ids;
    Py_ssize_t k, shortlist, probes;
    int threads;
    if (!PyArg_ParseTuple(args, "Oy*nnniw*w*", &capsule, &queries, &k, &shortlist, &probes,
                          &threads, &scores, &ids))
        return NULL;
    holder *own = PyCapsule_GetPointer(capsule, "plan");
    cd_status status = CD_INVALID;
    if (own) {
        cd_plan settings = own->plan;
        settings.k = (size_t)k, settings.shortlist = (size_t)shortlist,
        settings.probes = (size_t)probes;
        size_t count = (size_t)queries.len / sizeof(float) / settings.codebook->dim;
        Py_BEGIN_ALLOW_THREADS status =
            cd_search(&settings, queries.buf, count, threads, scores.buf, ids.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&queries);
    PyBuffer_Release(&scores);
    PyBuffer_Release(&ids);
    return status ? raise_status(status) : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"kernels", kernels, METH_NOARGS,
     "The names of the kernels that this CPU runs, fastest first."},
    {"codebook", codebook, METH_VARARGS, "codebook(centroids, transforms)"},
    {"plan", plan, METH_VARARGS, "plan(codebook, parts, kernel)"},
    {"search", search, METH_VARARGS,
     "search(plan, queries, k, shortlist, probes, threads, scores, ids)"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
