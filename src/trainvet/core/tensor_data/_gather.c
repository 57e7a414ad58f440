/* Moving strided data: many short reads of a file, and copying from one order of axes to another.
 * gather.py does the same in Python and NumPy.
 *
 * Both take their axes as (length, stride in the source, stride in the target), in bytes and
 * outermost first, and check that every access lies inside its buffer.
 */
#include <Python.h>
#include <stdint.h>
#include <string.h>
#ifndef _WIN32
#include <unistd.h>
#endif
#if defined(__SSE2__) || defined(_M_X64)
#define HAS_SSE2
#include <emmintrin.h>
#endif

#define MAX_AXES 64
#define STRIP 128 /* source rows that are transposed together; their cache lines stay in L1 */

typedef struct {
    int64_t length, from, to;
} Axis;

typedef struct {
    int count;
    Axis axes[MAX_AXES];
    int64_t index[MAX_AXES];
    int64_t from, to; /* of the current index */
} Walk;

/* Returns 0 after the last index. */
static inline int advance(Walk *walk) {
    for (int n = walk->count - 1; n >= 0; n--) {
        const Axis *axis = &walk->axes[n];
        if (++walk->index[n] < axis->length) {
            walk->from += axis->from, walk->to += axis->to;
            return 1;
        }
        walk->index[n] = 0;
        walk->from -= (axis->length - 1) * axis->from, walk->to -= (axis->length - 1) * axis->to;
    }
    return 0;
}

static int takes(int64_t *room, int64_t steps, int64_t stride) {
    if (stride < 0 || (stride && steps > *room / stride)) return 0;
    *room -= steps * stride;
    return 1;
}

/* The rooms are the largest offsets at which an item may start. */
static int start_walk(Walk *walk, PyObject *axes, int64_t from_room, int64_t to_room) {
    Py_ssize_t count = PyList_Size(axes);
    int fits = count <= MAX_AXES && from_room >= 0 && to_room >= 0;
    memset(walk, 0, sizeof *walk);
    for (; fits && walk->count < count; walk->count++) {
        long long length, from, to;
        PyObject *axis = PyList_GetItem(axes, walk->count);
        if (!axis || !PyArg_ParseTuple(axis, "LLL", &length, &from, &to)) return 0;
        fits = length > 0 && takes(&from_room, length - 1, from) && takes(&to_room, length - 1, to);
        walk->axes[walk->count] = (Axis){length, length > 1 ? from : 0, length > 1 ? to : 0};
    }
    if (!fits) PyErr_SetString(PyExc_ValueError, "the axes do not fit the buffers");
    return fits;
}

/* Each plane has two axes: `row` is the target's innermost, and `column` the source's. */
#define DEFINE_PLANE(SIZE)                                                                       \
    static void plane_##SIZE(char *to, const char *from, Axis row, Axis column) {                \
        if (row.length < column.length && row.length < 16) { /* the longer loop goes inside */   \
            Axis shorter = row;                                                                  \
            row = column, column = shorter;                                                      \
        }                                                                                        \
        for (int64_t start = 0; start < row.length; start += STRIP) {                            \
            int64_t n = row.length - start < STRIP ? row.length - start : STRIP;                 \
            for (int64_t j = 0; j < column.length; j++) {                                        \
                char *out = to + start * row.to + j * column.to;                                 \
                const char *in = from + start * row.from + j * column.from;                      \
                int64_t i = 0;                                                                   \
                for (; i + 4 <= n; i += 4)                                                       \
                    for (int k = 0; k < 4; k++)                                                  \
                        memcpy(out + (i + k) * row.to, in + (i + k) * row.from, SIZE);           \
                for (; i < n; i++) memcpy(out + i * row.to, in + i * row.from, SIZE);            \
            }                                                                                    \
        }                                                                                        \
    }

DEFINE_PLANE(1)
DEFINE_PLANE(2)
DEFINE_PLANE(4)
DEFINE_PLANE(8)

#ifdef HAS_SSE2
/* A square of K by K items is transposed by interleaving its two halves log2(K) times. */
#define DEFINE_TRANSPOSE(SIZE, BITS, ROUNDS)                                                     \
    static void transpose_##SIZE(char *to, const char *from, Axis row, Axis column) {            \
        enum { K = 16 / SIZE };                                                                  \
        int64_t rows = row.length / K * K, columns = column.length / K * K;                      \
        if (row.to != SIZE || column.from != SIZE || !rows || !columns) rows = columns = 0;      \
        for (int64_t start = 0; start < rows; start += STRIP)                                    \
            for (int64_t j = 0; j < columns; j += K)                                             \
                for (int64_t i = start; i < rows && i < start + STRIP; i += K) {                 \
                    __m128i x[K], y[K];                                                          \
                    for (int k = 0; k < K; k++)                                                  \
                        x[k] = _mm_loadu_si128((const void *)(from + (i + k) * row.from + j * SIZE)); \
                    for (int round = 0; round < ROUNDS; round++) {                               \
                        for (int k = 0; k < K / 2; k++) {                                        \
                            y[2 * k] = _mm_unpacklo_epi##BITS(x[k], x[k + K / 2]);               \
                            y[2 * k + 1] = _mm_unpackhi_epi##BITS(x[k], x[k + K / 2]);           \
                        }                                                                        \
                        for (int k = 0; k < K; k++) x[k] = y[k];                                 \
                    }                                                                            \
                    for (int k = 0; k < K; k++)                                                  \
                        _mm_storeu_si128((void *)(to + (j + k) * column.to + i * SIZE), x[k]);   \
                }                                                                                \
        if (columns && columns < column.length)                                                  \
            plane_##SIZE(to + columns * column.to, from + columns * column.from,                 \
                         (Axis){rows, row.from, row.to},                                         \
                         (Axis){column.length - columns, column.from, column.to});               \
        if (rows < row.length)                                                                   \
            plane_##SIZE(to + rows * row.to, from + rows * row.from,                             \
                         (Axis){row.length - rows, row.from, row.to}, column);                   \
    }

DEFINE_TRANSPOSE(1, 8, 4)
DEFINE_TRANSPOSE(2, 16, 3)
DEFINE_TRANSPOSE(4, 32, 2)
DEFINE_TRANSPOSE(8, 64, 1)
#define PLANE(SIZE) transpose_##SIZE
#else
#define PLANE(SIZE) plane_##SIZE
#endif

static void copy_items(char *to, const char *from, Walk *walk, Py_ssize_t size) {
    void (*plane)(char *, const char *, Axis, Axis) =
        size == 1 ? PLANE(1) : size == 2 ? PLANE(2) : size == 4 ? PLANE(4) : size == 8 ? PLANE(8) : NULL;
    Axis row = {1, 0, 0}, column = row;
    if (plane && walk->count) row = walk->axes[--walk->count];
    if (plane && walk->count) column = walk->axes[--walk->count];
    do {
        if (plane)
            plane(to + walk->to, from + walk->from, row, column);
        else
            memcpy(to + walk->to, from + walk->from, (size_t)size);
    } while (advance(walk));
}

static PyObject *copy(PyObject *module, PyObject *args) {
    Py_buffer to, from;
    Py_ssize_t size;
    PyObject *axes;
    Walk walk;
    (void)module;
    if (!PyArg_ParseTuple(args, "w*y*nO!", &to, &from, &size, &PyList_Type, &axes)) return NULL;
    int fits = start_walk(&walk, axes, size > 0 ? from.len - size : -1, size > 0 ? to.len - size : -1);
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        copy_items(to.buf, from.buf, &walk, size);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyObject *read_runs(PyObject *module, PyObject *args) {
    Py_buffer to;
    int descriptor, is_read = 0;
    long long start;
    Py_ssize_t size;
    PyObject *axes;
    Walk walk;
    (void)module;
    if (!PyArg_ParseTuple(args, "w*iLnO!", &to, &descriptor, &start, &size, &PyList_Type, &axes))
        return NULL;
    int fits = start_walk(&walk, axes, start < 0 ? -1 : INT64_MAX - start, size > 0 ? to.len - size : -1);
#ifndef _WIN32
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        do is_read = pread(descriptor, (char *)to.buf + walk.to, (size_t)size, start + walk.from) == size;
        while (is_read && advance(&walk));
        Py_END_ALLOW_THREADS
    }
#endif
    PyBuffer_Release(&to);
    return fits ? PyBool_FromLong(is_read) : NULL;
}

static PyMethodDef functions[] = {
    {"copy", copy, METH_VARARGS, "copy(target, source, item_size, axes)"},
    {"read_runs", read_runs, METH_VARARGS,
     "read_runs(target, descriptor, start, run_size, axes) returns whether all were read in full."},
    {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_gather", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__gather(void) { return PyModule_Create(&definition); }
