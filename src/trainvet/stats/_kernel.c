/* One-pass statistics over a buffer of numbers. numpy_kernel.py does the same in NumPy.
 *
 * The buffer is taken in blocks that fit the first-level cache. A block's smallest and largest
 * bit patterns show whether it holds NaN or Inf; only then are its finite values copied out.
 * Sums are taken in float64 around the block's minimum, so cancellation is bounded by the
 * block's length whatever the data. Blocks are merged as in summary.py, which has the formulas.
 *
 * Build without -ffast-math. Sums are kept in explicit lanes, so that the compiler may
 * vectorise them without reordering anything.
 *
 * Use no '#' in a format: built with the headers of Python 3.13 or later, it fails on 3.11.
 */
#include <Python.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define BLOCK 8192  /* elements; below 2^16, so that 16-bit counters cannot wrap */
#define LANES 32
#define GROUP 128   /* elements tested together for NaN and Inf */
#define SAMPLE 2048 /* as SAMPLE_SIZE in summary.py */
#define MAX_BINS 256

#if defined(__GNUC__) && !defined(__clang__) /* Clang unrolls without being asked */
#define UNROLLED _Pragma("GCC unroll 4")
#else
#define UNROLLED
#endif

typedef struct {
    int64_t count;
    double min, max;
    double origin;     /* one of the values */
    double offset, m2; /* mean - origin, and squared deviations, in units of 2^exponent_of() */
} Moments;

typedef struct {
    Moments finite;
    int64_t nan, inf, negative_inf, zeros;
    int64_t first_nan, first_inf; /* positions among all the values */
    int64_t level; /* the sample keeps one in 2^level finite values */
    int64_t sampled;
    double sample[SAMPLE];
} State;

static inline float float_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline double double_from_bits(uint64_t bits) {
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* frexp and ldexp by hand: calling them took a tenth of each block's time. */
static inline int exponent_of(double min, double max) {
    double largest = -min > max ? -min : max;
    uint64_t bits;
    memcpy(&bits, &largest, sizeof bits);
    int exponent = (int)(bits >> 52 & 0x7FF) - 1022;
    return exponent < -1000 ? -1000 : exponent;
}

static inline double power_of_two(int exponent) {
    return exponent < -1022 ? ldexp(1, exponent) : double_from_bits((uint64_t)(exponent + 1023) << 52);
}

static void merge(Moments *a, const Moments *b) {
    if (a->count == 0) {
        *a = *b;
        return;
    }
    double min = a->min < b->min ? a->min : b->min, max = a->max > b->max ? a->max : b->max;
    int exponent = exponent_of(min, max);
    double unit = power_of_two(-exponent);
    double from_a = power_of_two(exponent_of(a->min, a->max) - exponent);
    double from_b = power_of_two(exponent_of(b->min, b->max) - exponent);
    double delta = (b->origin * unit - a->origin * unit) + (b->offset * from_b - a->offset * from_a);
    double share = (double)b->count / (double)(a->count + b->count);
    a->m2 = a->m2 * from_a * from_a + b->m2 * from_b * from_b + delta * delta * a->count * share;
    a->offset = a->offset * from_a + delta * share;
    a->count += b->count;
    a->min = min;
    a->max = max;
}

/* `sum` and `squares` are of (x - origin), already in the block's units. */
static void add_block(State *state, int n, double min, double max, double origin, double sum,
                      double squares) {
    double m2 = (squares * n - sum * sum) / n;
    Moments block = {n, min, max, origin, sum / n, m2 > 0 ? m2 : 0};
    merge(&state->finite, &block);
}

/* Each slot of 2^level values gives one, at a scrambled offset: a fixed offset would see only
 * one channel of an interleaved image. */
static inline int64_t sampled_position(int64_t slot, int64_t level) {
    uint64_t scrambled = (uint64_t)slot * 0x9E3779B97F4A7C15u;
    return (slot << level) + (int64_t)(scrambled >> 1 >> (63 - level));
}

/* For finite values. Goes through an integer rather than a subnormal float, which a process
 * that flushes subnormals would read as zero. */
static inline float half_from_bits(uint16_t bits) {
    uint32_t exponent = bits >> 10 & 31, normal = exponent != 0;
    uint32_t scale = (uint32_t)(bits & 0x8000) << 16 | (exponent - normal + 103) << 23;
    return (float)(int32_t)((bits & 1023) | normal << 10) * float_from_bits(scale);
}

typedef void (*Scan)(State *state, const void *block, int n);
typedef void (*CountBins)(const char *values, int64_t n, double min, double max, int bins,
                          uint32_t *counts);
enum { F64, F32, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, TRUTH, KINDS };
static const char *const KIND_NAMES[KINDS] = {
    "float64", "float32", "float16", "bfloat16", "int8",   "int16", "int32",
    "int64",   "uint8",   "uint16",  "uint32",   "uint64", "bool"};
static const int KIND_SIZES[KINDS] = {8, 4, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8, 1};

#define NAME(name) name##_baseline
#define TARGET
#include "_loops.h"
#include "_distance.h"

#if defined(__x86_64__) && defined(__GNUC__)
#define HAS_X86_LOOPS
#include <immintrin.h>

#define NAME(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define VECTOR_BITS 256
#include "_loops.h"
#include "_distance.h"

#define NAME(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma,f16c")))
#define VECTOR_BITS 512
#include "_loops.h"
#include "_distance.h"
#endif

static struct {
    const char *name;
    const Scan *scans;
    CountBins count_bins;
    const PairLoops *pairs;
} instruction_sets[] = {
    {"baseline", scans_baseline, count_bins_baseline, &pair_loops_baseline},
#ifdef HAS_X86_LOOPS
    {"avx2", scans_avx2, count_bins_avx2, &pair_loops_avx2},
    {"avx512", scans_avx512, count_bins_avx512, &pair_loops_avx512},
#endif
};
static int instruction_set_count = 1;

static void find_instruction_sets(void) {
#ifdef HAS_X86_LOOPS
    __builtin_cpu_init();
    /* Every processor with AVX2 and FMA has F16C, which older compilers cannot ask about. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
    instruction_set_count = 2;
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl"))
        return;
    instruction_set_count = 3;
#endif
}

typedef struct {
    int kind, has_table;
    uint32_t table[256]; /* the bits of the float32 that each byte stands for */
} Dtype;

static void scan_buffer(State *state, const char *data, Py_ssize_t count, int kind,
                        const Scan *scans) {
    uint64_t aligned[BLOCK];
    int size = KIND_SIZES[kind];
    for (Py_ssize_t done = 0; done < count; done += BLOCK) {
        int n = count - done < BLOCK ? (int)(count - done) : BLOCK;
        const void *block = data + done * size;
        if ((uintptr_t)block % size) block = memcpy(aligned, block, (size_t)n * size);
        scans[kind](state, block, n);
    }
}

static void scan_coded_bytes(State *state, const uint8_t *data, Py_ssize_t count,
                             const uint32_t *table, const Scan *scans) {
    uint32_t decoded[BLOCK];
    for (Py_ssize_t done = 0; done < count; done += BLOCK) {
        int n = count - done < BLOCK ? (int)(count - done) : BLOCK;
        for (int i = 0; i < n; i++) decoded[i] = table[data[done + i]];
        scans[F32](state, decoded, n);
    }
}

static void scan_values(State *state, const char *data, Py_ssize_t count, const Dtype *dtype,
                        const Scan *scans) {
    if (dtype->has_table)
        scan_coded_bytes(state, (const uint8_t *)data, count, dtype->table, scans);
    else
        scan_buffer(state, data, count, dtype->kind, scans);
}

/* ---- Python interface ---- */

/* Returns KINDS if no kind has that name. */
static int kind_named(const char *name) {
    int kind = 0;
    while (kind < KINDS && strcmp(name, KIND_NAMES[kind])) kind++;
    return kind;
}

/* Returns the best set for NULL, and -1 if this processor has no set of that name. */
static int instruction_set_named(const char *name) {
    int set = instruction_set_count - 1;
    while (name && set >= 0 && strcmp(name, instruction_sets[set].name)) set--;
    return set;
}

/* Returns 0, with an error set, if there is no loop for it. */
static int set_dtype(Dtype *dtype, const char *name, PyObject *table) {
    Py_ssize_t table_size = PyBytes_Size(table);
    dtype->has_table = table_size == sizeof dtype->table;
    dtype->kind = dtype->has_table ? U8 : kind_named(name);
    if (dtype->has_table) memcpy(dtype->table, PyBytes_AsString(table), sizeof dtype->table);
    if (dtype->has_table || (dtype->kind < KINDS && !table_size)) return 1;
    PyErr_Format(PyExc_ValueError, "no loop for %s with this table", name);
    return 0;
}

#include "_crc.h"
#include "_rows.h"

typedef struct {
    PyObject_HEAD
    const Scan *scans;
    int busy;
    Dtype dtype;
    State state;
} Accumulator;

static int accumulator_init(PyObject *object, PyObject *args, PyObject *keywords) {
    Accumulator *self = (Accumulator *)object;
    const char *name, *wanted = NULL;
    PyObject *table;
    (void)keywords;
    if (!PyArg_ParseTuple(args, "sS|z", &name, &table, &wanted)) return -1;
    int set = instruction_set_named(wanted);
    if (self->scans || set < 0) {
        PyErr_SetString(PyExc_ValueError, "it is set up already, or has no loop for this set");
        return -1;
    }
    if (!set_dtype(&self->dtype, name, table)) return -1;
    self->scans = instruction_sets[set].scans;
    return 0;
}

static int is_ready(const Accumulator *self) {
    if (self->scans && !self->busy) return 1;
    PyErr_SetString(PyExc_RuntimeError, "the accumulator is not set up, or another thread has it");
    return 0;
}

static PyObject *accumulator_update(PyObject *object, PyObject *buffer) {
    Accumulator *self = (Accumulator *)object;
    Py_buffer view;
    if (!is_ready(self) || PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE) < 0) return NULL;
    if (view.len % KIND_SIZES[self->dtype.kind]) {
        PyBuffer_Release(&view);
        PyErr_SetString(PyExc_ValueError, "the buffer does not hold a whole number of elements");
        return NULL;
    }
    self->busy = 1;
    Py_BEGIN_ALLOW_THREADS
    scan_values(&self->state, view.buf, view.len / KIND_SIZES[self->dtype.kind], &self->dtype,
                self->scans);
    Py_END_ALLOW_THREADS
    self->busy = 0;
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
}

static PyObject *accumulator_result(PyObject *object, PyObject *unused) {
    Accumulator *self = (Accumulator *)object;
    const State *s = &self->state;
    const Moments *m = &s->finite;
    (void)unused;
    if (!is_ready(self)) return NULL;
    PyObject *sample =
        PyBytes_FromStringAndSize((const char *)s->sample, s->sampled * sizeof(double));
    return Py_BuildValue("LLLLLdddddNL", (long long)m->count, (long long)s->nan, (long long)s->inf,
                         (long long)s->negative_inf, (long long)s->zeros, m->min, m->max, m->origin,
                         m->offset, m->m2, sample, (long long)s->level);
}

static PyObject *accumulator_firsts(PyObject *object, PyObject *unused) {
    const State *s = &((Accumulator *)object)->state;
    (void)unused;
    if (!is_ready((Accumulator *)object)) return NULL;
    return Py_BuildValue("LL", (long long)s->first_nan, (long long)s->first_inf);
}

static PyObject *histogram(PyObject *module, PyObject *args) {
    PyObject *sample_bytes;
    double min, max;
    int bins;
    uint32_t counts[MAX_BINS] = {0};
    (void)module;
    if (!PyArg_ParseTuple(args, "Sddi", &sample_bytes, &min, &max, &bins)) return NULL;
    const char *sample = PyBytes_AsString(sample_bytes);
    Py_ssize_t size = PyBytes_Size(sample_bytes);
    if (bins < 1 || bins > MAX_BINS || !(min < max)) {
        PyErr_SetString(PyExc_ValueError, "a histogram needs 1 to 256 bins and min < max");
        return NULL;
    }
    instruction_sets[instruction_set_count - 1].count_bins(sample, size / 8, min, max, bins, counts);
    PyObject *result = PyTuple_New(bins);
    for (int i = 0; result && i < bins; i++) {
        PyObject *count = PyLong_FromUnsignedLong(counts[i]);
        if (!count || PyTuple_SetItem(result, i, count) < 0) Py_CLEAR(result);
    }
    return result;
}

#include "_pairs.h"

static PyObject *supported(PyObject *module, PyObject *unused) {
    PyObject *names = PyTuple_New(instruction_set_count);
    (void)module, (void)unused;
    for (int i = 0; names && i < instruction_set_count; i++) {
        PyObject *name = PyUnicode_FromString(instruction_sets[i].name);
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef accumulator_methods[] = {
    {"update", accumulator_update, METH_O, "Add the numbers in a contiguous buffer."},
    {"result", accumulator_result, METH_NOARGS, "The fields of a Summary."},
    {"firsts", accumulator_firsts, METH_NOARGS, "Where the first NaN and Inf are, or 0."},
    {NULL, NULL, 0, NULL}};
static PyType_Slot accumulator_slots[] = {
    {Py_tp_init, accumulator_init}, {Py_tp_methods, accumulator_methods}, {0, NULL}};
static PyType_Spec accumulator_spec = {"trainvet.stats._kernel.Accumulator", sizeof(Accumulator), 0,
                                       Py_TPFLAGS_DEFAULT, accumulator_slots};

static PyMethodDef functions[] = {
    {"distances", distances, METH_VARARGS, "How far apart each pair of ranges in two buffers is."},
    {"histogram", histogram, METH_VARARGS, "Count packed float64 values into equal bins."},
    {"instruction_sets", supported, METH_NOARGS, "The sets that this CPU supports, best last."},
    {"merge_rows", merge_rows, METH_VARARGS, "The fields of a Summary of some rows."},
    {"spread_rows", spread_rows, METH_VARARGS, "The histograms of some rows, in common bins."},
    {"summarize_spans", summarize_spans, METH_VARARGS, "A row for each span of a block."},
    {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__kernel(void) {
    find_instruction_sets();
    PyObject *module = PyModule_Create(&definition);
    PyObject *type = module ? PyType_FromSpec(&accumulator_spec) : NULL;
    if (!type || PyModule_AddObjectRef(module, "Accumulator", type) < 0 || add_fold_crc(module) < 0)
        Py_CLEAR(module);
    Py_XDECREF(type);
    return module;
}
