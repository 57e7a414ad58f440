/* Many small tensors in one call, each summarised into a row. rows.py describes the row, and
 * numpy_kernel.py has the same functions. _kernel.c includes this file.
 */

#define ROW_BINS 8    /* as BINS in rows.py */
#define MAX_DTYPES 32 /* in one call */

typedef struct {
    uint32_t finite, nan, inf, negative_inf, zeros, level, first_nan, first_inf;
    double min, max, origin, offset, m2;
    uint16_t histogram[ROW_BINS];
} Row;

static Row row_of(const Dtype *dtype, const char *data, Py_ssize_t size, int set, State *state) {
    uint32_t bins[ROW_BINS] = {0};
    memset(state, 0, offsetof(State, sample));
    scan_values(state, data, size / KIND_SIZES[dtype->kind], dtype, instruction_sets[set].scans);
    const Moments *m = &state->finite;
    Row row = {(uint32_t)m->count, (uint32_t)state->nan, (uint32_t)state->inf,
               (uint32_t)state->negative_inf, (uint32_t)state->zeros, (uint32_t)state->level,
               (uint32_t)state->first_nan, (uint32_t)state->first_inf,
               m->min, m->max, m->origin, m->offset, m->m2, {0}};
    if (m->min < m->max)
        instruction_sets[set].count_bins((const char *)state->sample, state->sampled, m->min,
                                         m->max, ROW_BINS, bins);
    for (int bin = 0; bin < ROW_BINS; bin++) row.histogram[bin] = (uint16_t)bins[bin];
    return row;
}

typedef struct {
    Py_ssize_t offset, size, dtype;
} Span;

/* Returns 0, with an error set, unless each span holds whole elements inside the block. */
static int parse_spans(Span *spans, PyObject *const lists[3], Py_ssize_t count, Py_ssize_t room,
                       const Dtype *dtypes, Py_ssize_t dtype_count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        Py_ssize_t fields[3];
        for (int field = 0; field < 3; field++) {
            PyObject *number = PyList_GetItem(lists[field], i);
            fields[field] = number ? PyLong_AsSsize_t(number) : -1;
            if (fields[field] == -1 && PyErr_Occurred()) return 0;
        }
        Span span = spans[i] = (Span){fields[0], fields[1], fields[2]};
        if (span.offset < 0 || span.size < 0 || span.size > INT32_MAX ||
            span.offset > room - span.size || span.dtype < 0 || span.dtype >= dtype_count ||
            span.size % KIND_SIZES[dtypes[span.dtype].kind]) {
            PyErr_SetString(PyExc_ValueError, "a span must hold whole elements inside the block");
            return 0;
        }
    }
    return 1;
}

static int parse_dtypes(Dtype *dtypes, PyObject *list) {
    if (PyList_Size(list) > MAX_DTYPES) {
        PyErr_SetString(PyExc_ValueError, "too many dtypes");
        return 0;
    }
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        const char *name;
        PyObject *table;
        if (!PyArg_ParseTuple(PyList_GetItem(list, i), "sS", &name, &table)) return 0;
        if (!set_dtype(&dtypes[i], name, table)) return 0;
    }
    return 1;
}

/* Writes a row for each span, and appends its sample to `samples` unless that is None. */
static int fill_rows(char *rows, PyObject *samples, const char *block, const Span *spans,
                     Py_ssize_t count, const Dtype *dtypes, int set) {
    State state;
    Py_ssize_t step = samples == Py_None ? count : 1; /* appending needs the interpreter lock */
    for (Py_ssize_t start = 0; start < count; start += step) {
        Py_BEGIN_ALLOW_THREADS
        for (Py_ssize_t i = start; i < start + step; i++) {
            Span span = spans[i];
            Row row = row_of(&dtypes[span.dtype], block + span.offset, span.size, set, &state);
            memcpy(rows + i * sizeof row, &row, sizeof row);
        }
        Py_END_ALLOW_THREADS
        if (samples == Py_None) continue;
        PyObject *sample = PyBytes_FromStringAndSize((char *)state.sample, 8 * state.sampled);
        int failed = !sample || PyList_Append(samples, sample) < 0;
        Py_XDECREF(sample);
        if (failed) return 0;
    }
    return 1;
}

static PyObject *summarize_spans(PyObject *module, PyObject *args) {
    Py_buffer block;
    PyObject *lists[3], *dtype_list, *samples, *rows = NULL;
    const char *wanted = NULL;
    Dtype dtypes[MAX_DTYPES];
    (void)module;
    if (!PyArg_ParseTuple(args, "y*O!O!O!O!O|z", &block, &PyList_Type, &lists[0], &PyList_Type,
                          &lists[1], &PyList_Type, &lists[2], &PyList_Type, &dtype_list, &samples,
                          &wanted))
        return NULL;
    Py_ssize_t count = PyList_Size(lists[2]);
    int set = instruction_set_named(wanted);
    Span *spans = PyMem_Calloc((size_t)count + 1, sizeof(Span));
    if (!spans)
        PyErr_NoMemory();
    else if (set < 0)
        PyErr_SetString(PyExc_ValueError, "no loop for this instruction set");
    else if (parse_dtypes(dtypes, dtype_list) &&
             parse_spans(spans, lists, count, block.len, dtypes, PyList_Size(dtype_list)))
        rows = PyBytes_FromStringAndSize(NULL, count * (Py_ssize_t)sizeof(Row));
    if (rows && !fill_rows(PyBytes_AsString(rows), samples, block.buf, spans, count, dtypes, set))
        Py_CLEAR(rows);
    PyMem_Free(spans);
    PyBuffer_Release(&block);
    return rows;
}

/* Copies out the row that item `i` of the list names. Returns 0, with an error set, if none. */
static int take_row(Row *row, const Py_buffer *rows, PyObject *numbers, Py_ssize_t i) {
    Py_ssize_t number = PyLong_AsSsize_t(PyList_GetItem(numbers, i));
    if (number < 0 || number >= rows->len / (Py_ssize_t)sizeof(Row)) {
        if (!PyErr_Occurred()) PyErr_SetString(PyExc_IndexError, "there is no such row");
        return 0;
    }
    memcpy(row, (const char *)rows->buf + number * sizeof(Row), sizeof(Row));
    return 1;
}

static PyObject *merge_rows(PyObject *module, PyObject *args) {
    Py_buffer rows;
    PyObject *numbers;
    Moments m = {0};
    long long nan = 0, inf = 0, negative_inf = 0, zeros = 0;
    Row row;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*O!", &rows, &PyList_Type, &numbers)) return NULL;
    for (Py_ssize_t i = 0; i < PyList_Size(numbers) && take_row(&row, &rows, numbers, i); i++) {
        Moments part = {row.finite, row.min, row.max, row.origin, row.offset, row.m2};
        if (row.finite) merge(&m, &part);
        nan += row.nan, inf += row.inf, negative_inf += row.negative_inf, zeros += row.zeros;
    }
    PyBuffer_Release(&rows);
    if (PyErr_Occurred()) return NULL;
    return Py_BuildValue("LLLLLddddd", (long long)m.count, nan, inf, negative_inf, zeros, m.min,
                         m.max, m.origin, m.offset, m.m2);
}

/* As `spread_bins` in rows.py. */
static void spread_row(double *heights, const Row *row, double min, double width) {
    int parts = row->min < row->max ? ROW_BINS : 1;
    double low = (row->min / 2 - min / 2) / width, high = (row->max / 2 - min / 2) / width;
    double step = (high - low) / parts, sampled = parts == 1;
    for (int bin = 0; parts > 1 && bin < parts; bin++) sampled += row->histogram[bin];
    double weight = row->finite / (sampled ? sampled : 1);
    for (int bin = 0; bin < parts; bin++) {
        double start = low + bin * step, amount = (parts == 1 ? 1 : row->histogram[bin]) * weight;
        int index = start >= ROW_BINS ? ROW_BINS - 1 : start > 0 ? (int)start : 0;
        double inside = step ? fmin((index + 1 - start) / step, 1) : 1;
        heights[index] += amount * inside;
        heights[index + (index < ROW_BINS - 1)] += amount * (1 - inside);
    }
}

static PyObject *spread_rows(PyObject *module, PyObject *args) {
    Py_buffer rows;
    PyObject *numbers;
    double min, width, h[ROW_BINS] = {0};
    Row row;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*O!dd", &rows, &PyList_Type, &numbers, &min, &width)) return NULL;
    for (Py_ssize_t i = 0; i < PyList_Size(numbers) && take_row(&row, &rows, numbers, i); i++)
        if (row.finite) spread_row(h, &row, min, width);
    PyBuffer_Release(&rows);
    if (PyErr_Occurred()) return NULL;
    return Py_BuildValue("[dddddddd]", h[0], h[1], h[2], h[3], h[4], h[5], h[6], h[7]);
}
