/* How far apart pairs of tensors are. pairs/numpy_difference.py does the same in NumPy, and
 * pairs/difference.py says what a row holds. The inner loops are in _distance.h.
 */

enum { SUM_AA, SUM_BB, SUM_AB, SUM_GAP, MAX_ABS, FINITE, NON_FINITE, FLAGS, EXPONENT, COLUMNS };
enum { DIFFERS = 1, A_IS_NO_CAST = 2, B_IS_NO_CAST = 4, NEEDS_NUMPY = 8 };

typedef struct {
    Dtype dtype;
    int mantissa_bits, min_exponent; /* no bits: it is not tested for being the other's cast */
} Format;

static void widen_block(const Dtype *dtype, const char *data, int n, double *wide,
                        const PairLoops *loops) {
    uint64_t aligned[PAIR_BLOCK];
    int size = KIND_SIZES[dtype->kind];
    if (dtype->has_table)
        for (int i = 0; i < n; i++) wide[i] = VALUE_f32(dtype->table[(uint8_t)data[i]]);
    else if ((uintptr_t)data % size)
        loops->widen[dtype->kind](memcpy(aligned, data, (size_t)n * size), n, wide);
    else
        loops->widen[dtype->kind](data, n, wide);
}

/* Sets the places where either is NaN or Inf to zero, and counts them. */
static void drop_non_finite(double *row, double *a, double *b, int n) {
    int dropped = 0, unequal = 0;
    for (int i = 0; i < n; i++) {
        if (isfinite(a[i]) && isfinite(b[i])) continue;
        dropped++;
        unequal += !(a[i] == b[i] || (isnan(a[i]) && isnan(b[i])));
        a[i] = b[i] = 0;
    }
    row[FINITE] -= dropped;
    row[NON_FINITE] += unequal;
}

static int is_cast(const double *from, int from_kind, const double *to, const Format *format, int n,
                   const PairLoops *loops) {
    double narrow[PAIR_BLOCK];
    if (loops->rounds_to(from, to, n, format->mantissa_bits, format->min_exponent)) return 1;
    if (from_kind != F64) return 0;
    /* torch rounds float64 to float32 first, and NumPy does not. */
    for (int i = 0; i < n; i++) narrow[i] = fabs(from[i]) <= FLT_MAX ? (float)from[i] : from[i];
    return loops->rounds_to(narrow, to, n, format->mantissa_bits, format->min_exponent);
}

static int is_all_zero(const char *data, int64_t size) {
    return size == 0 || (data[0] == 0 && !memcmp(data, data + 1, (size_t)size - 1));
}

/* Whether float64 may have lost the squares of float64, or the last digits of integers. */
static int is_inexact(const double *row, const char *data[2], const Format formats[2], int64_t count) {
    double largest = row[SUM_AA] > row[SUM_BB] ? row[SUM_AA] : row[SUM_BB];
    for (int side = 0; side < 2; side++) {
        int kind = formats[side].dtype.kind;
        if ((kind == I64 || kind == U64) && row[SUM_AA + side] >= 8e31) return 1; /* nearly 2^106 */
        if (kind == F64 && largest <= 1e-200 && !is_all_zero(data[side], 8 * count)) return 1;
    }
    return !(largest < 1e200);
}

static void scan_pair(double *row, const char *data[2], const Format formats[2], int64_t count,
                      double rtol, double atol, const PairLoops *loops) {
    double room[2 * PAIR_BLOCK + 8];
    double *a = room + (64 - (uintptr_t)room % 64) / sizeof(double) % 8, *b = a + PAIR_BLOCK;
    int flags = (formats[0].mantissa_bits ? 0 : A_IS_NO_CAST) | (formats[1].mantissa_bits ? 0 : B_IS_NO_CAST);
    row[FINITE] = (double)count;
    for (int64_t done = 0; done < count; done += PAIR_BLOCK) {
        int n = count - done < PAIR_BLOCK ? (int)(count - done) : PAIR_BLOCK;
        widen_block(&formats[0].dtype, data[0] + done * KIND_SIZES[formats[0].dtype.kind], n, a, loops);
        widen_block(&formats[1].dtype, data[1] + done * KIND_SIZES[formats[1].dtype.kind], n, b, loops);
        for (; n % PAIR_LANES; n++) a[n] = b[n] = 0;
        Distance block = loops->distance(a, b, n);
        if (!isfinite(block.sums[0] + block.sums[1])) {
            drop_non_finite(row, a, b, n);
            block = loops->distance(a, b, n);
        }
        for (int which = 0; which < 4; which++) row[SUM_AA + which] += block.sums[which];
        if (block.largest_gap == 0) continue;
        if (block.largest_gap > row[MAX_ABS]) row[MAX_ABS] = block.largest_gap;
        if (!(flags & DIFFERS) && block.largest_gap > atol && loops->exceeds(a, b, n, rtol, atol))
            flags |= DIFFERS;
        if (!(flags & A_IS_NO_CAST) && !is_cast(b, formats[1].dtype.kind, a, &formats[0], n, loops))
            flags |= A_IS_NO_CAST;
        if (!(flags & B_IS_NO_CAST) && !is_cast(a, formats[0].dtype.kind, b, &formats[1], n, loops))
            flags |= B_IS_NO_CAST;
    }
    if (row[NON_FINITE]) flags |= DIFFERS | A_IS_NO_CAST | B_IS_NO_CAST;
    row[FLAGS] = is_inexact(row, data, formats, count) ? NEEDS_NUMPY : flags;
}

/* From (name, table, mantissa bits, the smallest exponent of a normal number). */
static int parse_format(PyObject *tuple, Format *format) {
    const char *name;
    PyObject *table;
    if (!PyArg_ParseTuple(tuple, "sSii", &name, &table, &format->mantissa_bits, &format->min_exponent))
        return 0;
    if (!set_dtype(&format->dtype, name, table)) return 0;
    if (format->mantissa_bits >= 0 && format->mantissa_bits < 52 && format->min_exponent <= 0 &&
        format->min_exponent >= -1022)
        return 1;
    PyErr_Format(PyExc_ValueError, "no loop compares %s in this format", name);
    return 0;
}

/* Each pair is three int64: its two offsets in bytes, and its number of elements. Returns 0 if
 * one lies outside its buffer. */
static int scan_pairs(char *rows, const Py_buffer *pairs, const Py_buffer sides[2],
                      const Format formats[2], double rtol, double atol, const PairLoops *loops) {
    int64_t pair[3];
    for (size_t at = 0; at + sizeof pair <= (size_t)pairs->len; at += sizeof pair) {
        const char *data[2];
        double row[COLUMNS] = {0};
        memcpy(pair, (const char *)pairs->buf + at, sizeof pair);
        for (int side = 0; side < 2; side++) {
            if (pair[side] < 0 || pair[side] > sides[side].len || pair[2] < 0 ||
                pair[2] > (sides[side].len - pair[side]) / KIND_SIZES[formats[side].dtype.kind])
                return 0;
            data[side] = (const char *)sides[side].buf + pair[side];
        }
        scan_pair(row, data, formats, pair[2], rtol, atol, loops);
        memcpy(rows + at / sizeof pair * sizeof row, row, sizeof row);
    }
    return 1;
}

static PyObject *distances(PyObject *module, PyObject *args) {
    Py_buffer sides[2], pairs;
    Format formats[2];
    PyObject *described[2], *rows = NULL;
    const char *wanted = NULL;
    double rtol, atol;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*y*y*O!O!dd|z", &sides[0], &sides[1], &pairs, &PyTuple_Type,
                          &described[0], &PyTuple_Type, &described[1], &rtol, &atol, &wanted))
        return NULL;
    if (parse_format(described[0], &formats[0]) && parse_format(described[1], &formats[1]))
        rows = PyBytes_FromStringAndSize(NULL, pairs.len / 24 * COLUMNS * (Py_ssize_t)sizeof(double));
    if (rows) {
        char *into = PyBytes_AsString(rows);
        int set = instruction_set_named(wanted), fits;
        Py_BEGIN_ALLOW_THREADS
        fits = set >= 0 && scan_pairs(into, &pairs, sides, formats, rtol, atol, instruction_sets[set].pairs);
        Py_END_ALLOW_THREADS
        if (!fits) {
            Py_CLEAR(rows);
            PyErr_SetString(PyExc_ValueError, "a pair is outside its buffers, or the instruction set is unknown");
        }
    }
    PyBuffer_Release(&sides[0]);
    PyBuffer_Release(&sides[1]);
    PyBuffer_Release(&pairs);
    return rows;
}
