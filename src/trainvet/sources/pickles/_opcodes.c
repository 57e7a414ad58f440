/* The common opcodes of the pickle machine, as a faster twin of their actions in machine.py.
 *
 * `run` works on the machine's own state. It stops before any opcode that is rare, invalid or
 * cut off, and leaves that one to Python, so every error about a file has its home there.
 * It makes only plain values and the records in records.py, and allocates no memory of its own.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <string.h>

/* As in machine.py and number_runs.py. */
#define MAX_INLINE_BYTES 4096
#define BYTES_PER_VALUE 72
#define BYTES_PER_MEMO_SLOT 16
#define MIN_RUN 16
#define MAX_RANK 64
#define OPCODES_PER_RUN 5
#define RUN_BYTES_PER_OPCODE 64

#define MAX_RUN 2048
#define MAX_ITEMS 2560 /* on the stack, before they are handed back to Python */
#define MAX_MARKS 64
#define BORROWED_ITEMS 4 /* taken from Python's stack at the start */
#define SHAPES 256
#define MAX_SHARED_RANK 8

enum {
    MARK = '(', EMPTY_TUPLE = ')', BINFLOAT = 'G', SHORT_BINBYTES = 'C', BINBYTES = 'B',
    BININT = 'J', BININT1 = 'K', BININT2 = 'M', NONE = 'N', BINPERSID = 'Q', REDUCE = 'R',
    BINUNICODE = 'X', EMPTY_LIST = ']', APPEND = 'a', BUILD = 'b', APPENDS = 'e', BINGET = 'h',
    LONG_BINGET = 'j', BINPUT = 'q', LONG_BINPUT = 'r', SETITEM = 's', TUPLE = 't',
    SETITEMS = 'u', EMPTY_DICT = '}', NEWOBJ = 0x81, TUPLE1 = 0x85, TUPLE2 = 0x86, TUPLE3 = 0x87,
    NEWTRUE = 0x88, NEWFALSE = 0x89, LONG1 = 0x8a, SHORT_BINUNICODE = 0x8c, MEMOIZE = 0x94,
    FRAME = 0x95, BYTEARRAY8 = 0x96,
};
static const uint8_t OPCODES[] = {
    MARK, EMPTY_TUPLE, BINFLOAT, SHORT_BINBYTES, BINBYTES, BININT, BININT1, BININT2, NONE,
    BINPERSID, REDUCE, BINUNICODE, EMPTY_LIST, APPEND, BUILD, APPENDS, BINGET, LONG_BINGET, BINPUT,
    LONG_BINPUT, SETITEM, TUPLE, SETITEMS, EMPTY_DICT, NEWOBJ, TUPLE1, TUPLE2, TUPLE3, NEWTRUE,
    NEWFALSE, LONG1, SHORT_BINUNICODE, MEMOIZE, FRAME, BYTEARRAY8,
};
/* The bytes of a number, or of a string's length, that follow each opcode. */
static const uint8_t OPERAND_BYTES[256] = {
    [BININT1] = 1, [BININT2] = 2, [BININT] = 4, [BINFLOAT] = 8, [LONG1] = 1, [FRAME] = 8,
    [BINGET] = 1, [LONG_BINGET] = 4, [BINPUT] = 1, [LONG_BINPUT] = 4,
    [SHORT_BINBYTES] = 1, [BINBYTES] = 4, [SHORT_BINUNICODE] = 1, [BINUNICODE] = 4,
    [BYTEARRAY8] = 8,
};

typedef enum { FAILED = -1, LEFT_TO_PYTHON = 0, DONE = 1 } Outcome;

/* Records. Their slots are reached through the descriptors, which is faster than by name. */

static PyTypeObject *Array, *Call, *Dict, *Global, *NumberTuple, *Persistent;
static PyObject *call_function, *call_name, *call_args, *call_state, *call_node, *call_unset[3];
static PyObject *dict_items, *global_name, *tuple_values, *persistent_id, *no_name, *size_name;
static descrgetfunc get_descriptor;
static descrsetfunc set_descriptor;

static PyObject *get_slot(PyObject *record, PyObject *slot) {
    return get_descriptor(slot, record, NULL);
}

/* Return a record with one slot. Like `push`, it takes over `value`, which may be NULL. */
static PyObject *new_record(PyTypeObject *type, PyObject *slot, PyObject *value) {
    PyObject *record = value ? PyType_GenericAlloc(type, 0) : NULL;
    if (record && set_descriptor(slot, record, value) < 0) Py_CLEAR(record);
    Py_XDECREF(value);
    return record;
}

static PyObject *new_call(PyObject *function, PyObject *args) {
    int is_named = Py_IS_TYPE(function, Global);
    PyObject *name = is_named ? get_slot(function, global_name) : Py_NewRef(no_name);
    PyObject *call = new_record(Call, call_name, name);
    if (!call) return NULL;
    int failed = set_descriptor(call_function, call, function) ||
                 set_descriptor(call_args, call, args) ||
                 set_descriptor(call_state, call, Py_None) ||
                 set_descriptor(call_node, call, Py_Ellipsis);
    for (int i = 0; i < 3 && !failed; i++) failed = set_descriptor(call_unset[i], call, Py_None);
    if (failed) Py_CLEAR(call);
    return call;
}

/* Numbers. */

static uint32_t little_endian(const uint8_t *at, int size) {
    if (size == 1) return at[0];
    uint32_t low = at[0] | (uint32_t)at[1] << 8;
    return size == 2 ? low : low | (uint32_t)at[2] << 16 | (uint32_t)at[3] << 24;
}

static double float_at(const uint8_t *at) {
    uint64_t bits = 0;
    for (int i = 0; i < 8; i++) bits = bits << 8 | at[i];
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Some floats or integers in a row. A longer run is read in several parts. */
typedef struct {
    int count, of_floats;
    union {
        double floats[MAX_RUN];
        uint32_t integers[MAX_RUN];
    } values;
} Run;

/* Read the complete numbers from `at` on, and return where they end. */
static const uint8_t *read_numbers(Run *run, const uint8_t *at, const uint8_t *end, int of_floats) {
    int count = 0;
    uint32_t *integers = run->values.integers;
    for (; of_floats && count < MAX_RUN && end - at >= 9 && *at == BINFLOAT; at += 9)
        run->values.floats[count++] = float_at(at + 1);
    /* Branches and not the table: a predicted step need not wait for its opcode to be loaded. */
    while (!of_floats && count < MAX_RUN && end - at >= 2) {
        if (*at == BININT2 && end - at >= 3) integers[count++] = little_endian(at + 1, 2), at += 3;
        else if (*at == BININT1) integers[count++] = at[1], at += 2;
        else if (*at != BININT || end - at < 5) break;
        else integers[count++] = little_endian(at + 1, 4), at += 5;
    }
    run->count = count;
    run->of_floats = of_floats;
    return at;
}

static Py_ssize_t bytes_in(const Run *run) { return run->count * (run->of_floats ? 8 : 4); }

static PyObject *new_array(const Run *run) {
    return PyObject_CallFunction((PyObject *)Array, "Cy#", run->of_floats ? 'd' : 'i',
                                 (const char *)&run->values, bytes_in(run));
}

/* The machine. The top of its stack is here while `run` lasts, and the rest is in Python. */

typedef struct {
    const uint8_t *at, *end;
    PyObject *memo, *persistent_ids, *shapes;
    int is_memo_dense, has_bare_sizes;
    Py_ssize_t opcodes, nodes, held, packed;
    int size, floor, mark_count; /* `floor` is the number of items below the last mark */
    int marks[MAX_MARKS];
    PyObject *items[MAX_ITEMS];
} Machine;

static int has(const Machine *m, int count) { return m->size - m->floor >= count; }

static PyObject *peek(const Machine *m, int depth) { return m->items[m->size - 1 - depth]; }

static Outcome push(Machine *m, PyObject *value) {
    if (!value) return FAILED;
    m->items[m->size++] = value;
    return DONE;
}

static Outcome push_node(Machine *m, PyObject *value) {
    m->nodes++;
    return push(m, value);
}

static void drop(Machine *m, int count) {
    while (count--) Py_DECREF(m->items[--m->size]);
}

static void pop_mark(Machine *m) {
    m->mark_count--;
    m->floor = m->mark_count ? m->marks[m->mark_count - 1] : 0;
}

/* Move the top `count` items to the end of a list. */
static Outcome move_to(Machine *m, PyObject *list, int count) {
    for (int depth = count - 1; depth >= 0; depth--)
        if (PyList_Append(list, peek(m, depth)) < 0) return FAILED;
    drop(m, count);
    return DONE;
}

static Outcome mark(Machine *m) {
    Run run;
    const uint8_t *after = read_numbers(&run, m->at, m->end, m->at < m->end && *m->at == BINFLOAT);
    if (run.count < MIN_RUN) {
        if (m->mark_count == MAX_MARKS) return LEFT_TO_PYTHON;
        m->floor = m->marks[m->mark_count++] = m->size;
        return DONE;
    }
    if (after == m->end) return LEFT_TO_PYTHON;
    int is_batch = *after == APPENDS && has(m, 1) && PyList_CheckExact(peek(m, 0));
    if (!is_batch && !(*after == TUPLE && run.count > MAX_RANK)) return LEFT_TO_PYTHON;
    PyObject *values = new_array(&run);
    if (!values) return FAILED;
    m->opcodes += OPCODES_PER_RUN + (after - m->at) / RUN_BYTES_PER_OPCODE;
    m->packed += bytes_in(&run);
    m->held += BYTES_PER_VALUE;
    m->at = after + 1;
    if (!is_batch) return push_node(m, new_record(NumberTuple, tuple_values, values));
    push(m, values);
    return move_to(m, peek(m, 1), 1);
}

static int is_size_class(PyObject *record) {
    if (!Py_IS_TYPE(record, Global)) return 0;
    PyObject *name = get_slot(record, global_name);
    int is_size = name && PyUnicode_Check(name) && !PyUnicode_Compare(name, size_name);
    if (!name) PyErr_Clear();
    Py_XDECREF(name);
    return is_size;
}

/* Whether a tuple of the top `count` items is a tensor's size or stride, or a torch.Size's. */
static int is_shape(const Machine *m, int count) {
    if (count > MAX_SHARED_RANK || !has(m, count + 1)) return 0;
    for (int offset = count; offset <= count + 1 && has(m, offset + 2); offset++)
        if (PyLong_CheckExact(peek(m, offset)) && Py_IS_TYPE(peek(m, offset + 1), Persistent))
            return 1;
    return is_size_class(peek(m, count));
}

/* Return the place in `shapes` for a tuple of the top `count` items, or -1 if one is no int. */
static int shape_slot(const Machine *m, int count) {
    uint32_t hash = (uint32_t)count;
    for (int depth = 0; depth < count; depth++) {
        int overflow;
        if (!PyLong_CheckExact(peek(m, depth))) return -1;
        hash = (hash + (uint32_t)PyLong_AsLongAndOverflow(peek(m, depth), &overflow)) * 2654435761u;
        hash ^= hash >> 15;
    }
    return (int)(hash % SHAPES);
}

static int equals_top(const Machine *m, PyObject *known, int count) {
    if (!PyTuple_CheckExact(known) || PyTuple_Size(known) != count) return 0;
    for (int i = 0; i < count; i++)
        if (PyObject_RichCompareBool(PyTuple_GetItem(known, i), peek(m, count - 1 - i), Py_EQ) != 1)
            return 0;
    return 1;
}

/* Layers repeat their shapes, so equal ones are made once. That saves memory, and their checks.
 * A new shape evicts the one in its slot, so colliding numbers cost nothing. */
static Outcome make_tuple(Machine *m, int count) {
    if (!has(m, count)) return LEFT_TO_PYTHON;
    int slot = is_shape(m, count) ? shape_slot(m, count) : -1;
    if (slot >= 0 && equals_top(m, PyList_GetItem(m->shapes, slot), count)) {
        drop(m, count);
        return push_node(m, Py_NewRef(PyList_GetItem(m->shapes, slot)));
    }
    PyObject *tuple = PyTuple_New(count);
    if (!tuple) return FAILED;
    while (count--) PyTuple_SetItem(tuple, count, m->items[--m->size]);
    if (slot >= 0) PyList_SetItem(m->shapes, slot, Py_NewRef(tuple));
    return push_node(m, tuple);
}

/* Add the top `count` items to the list or the dict below them. */
static Outcome fill(Machine *m, int count, int is_dict) {
    PyObject *target = peek(m, count);
    if (!is_dict) return PyList_CheckExact(target) ? move_to(m, target, count) : LEFT_TO_PYTHON;
    if (!Py_IS_TYPE(target, Dict) || count % 2) return LEFT_TO_PYTHON;
    PyObject *items = get_slot(target, dict_items);
    Outcome outcome = items ? move_to(m, items, count) : FAILED;
    Py_XDECREF(items);
    return outcome;
}

static Outcome fill_since_mark(Machine *m, int is_dict) {
    if (!m->mark_count) return LEFT_TO_PYTHON;
    int below = m->mark_count > 1 ? m->marks[m->mark_count - 2] : 0;
    if (m->floor == below) return LEFT_TO_PYTHON;
    Outcome outcome = fill(m, m->size - m->floor, is_dict);
    if (outcome == DONE) pop_mark(m);
    return outcome;
}

static Outcome put(Machine *m, size_t index) {
    size_t size = (size_t)PyList_Size(m->memo);
    if (!has(m, 1) || !m->is_memo_dense || index != size) return LEFT_TO_PYTHON;
    m->held += BYTES_PER_MEMO_SLOT;
    return PyList_Append(m->memo, peek(m, 0)) < 0 ? FAILED : DONE;
}

static Outcome get(Machine *m, size_t index) {
    if (index >= (size_t)PyList_Size(m->memo)) return LEFT_TO_PYTHON;
    return push(m, Py_NewRef(PyList_GetItem(m->memo, (Py_ssize_t)index)));
}

static Outcome string(Machine *m, size_t size, int is_text) {
    if (size > MAX_INLINE_BYTES || size > (size_t)(m->end - m->at)) return LEFT_TO_PYTHON;
    const char *start = (const char *)m->at;
    PyObject *value = is_text ? PyUnicode_DecodeUTF8(start, (Py_ssize_t)size, "surrogatepass")
                              : PyBytes_FromStringAndSize(start, (Py_ssize_t)size);
    if (!value && PyErr_ExceptionMatches(PyExc_UnicodeError)) {
        PyErr_Clear();
        return LEFT_TO_PYTHON;
    }
    m->at += size;
    m->held += (Py_ssize_t)size + BYTES_PER_VALUE;
    return push(m, value);
}

static Outcome long_integer(Machine *m, int size) {
    if (size < 1 || size > 8 || size > m->end - m->at) return LEFT_TO_PYTHON;
    uint64_t bits = m->at[size - 1] & 0x80 ? UINT64_MAX : 0;
    for (int i = size - 1; i >= 0; i--) bits = bits << 8 | m->at[i];
    m->at += size;
    m->held += size + BYTES_PER_VALUE;
    return push(m, PyLong_FromLongLong((int64_t)bits));
}

static Outcome reduce(Machine *m) {
    if (!has(m, 2) || !PyTuple_CheckExact(peek(m, 0))) return LEFT_TO_PYTHON;
    PyObject *args = peek(m, 0);
    int is_bare = m->has_bare_sizes && PyTuple_Size(args) == 1 && is_size_class(peek(m, 1));
    PyObject *call = is_bare ? Py_NewRef(PyTuple_GetItem(args, 0)) : new_call(peek(m, 1), args);
    drop(m, 2);
    return push_node(m, call);
}

static Outcome build(Machine *m) {
    if (!has(m, 2) || !Py_IS_TYPE(peek(m, 1), Call)) return LEFT_TO_PYTHON;
    if (set_descriptor(call_state, peek(m, 1), peek(m, 0)) < 0) return FAILED;
    drop(m, 1);
    return DONE;
}

static Outcome persistent(Machine *m) {
    if (!has(m, 1)) return LEFT_TO_PYTHON;
    if (PyList_Append(m->persistent_ids, peek(m, 0)) < 0) return FAILED;
    return push_node(m, new_record(Persistent, persistent_id, m->items[--m->size]));
}

/* Run one opcode, which has room for one more item. If it is left to Python, nothing changed. */
static Outcome step(Machine *m, uint8_t opcode, const uint8_t *operand) {
    switch (opcode) {
    case FRAME: return DONE;
    case MARK: return mark(m);
    case NONE: return push(m, Py_NewRef(Py_None));
    case NEWTRUE: return push(m, Py_NewRef(Py_True));
    case NEWFALSE: return push(m, Py_NewRef(Py_False));
    case BININT1: return push(m, PyLong_FromLong(*operand));
    case BININT2: return push(m, PyLong_FromLong((long)little_endian(operand, 2)));
    case BININT: return push(m, PyLong_FromLong((int32_t)little_endian(operand, 4)));
    case LONG1: return long_integer(m, *operand);
    case BINFLOAT: return push(m, PyFloat_FromDouble(float_at(operand)));
    case SHORT_BINUNICODE: return string(m, *operand, 1);
    case BINUNICODE: return string(m, little_endian(operand, 4), 1);
    case SHORT_BINBYTES: return string(m, *operand, 0);
    case BINBYTES: return string(m, little_endian(operand, 4), 0);
    case BYTEARRAY8:
        if (little_endian(operand + 4, 4)) return LEFT_TO_PYTHON;
        return string(m, little_endian(operand, 4), 0);
    case EMPTY_TUPLE: return push(m, PyTuple_New(0));
    case TUPLE1: case TUPLE2: case TUPLE3: return make_tuple(m, opcode - TUPLE1 + 1);
    case TUPLE: {
        if (!m->mark_count) return LEFT_TO_PYTHON;
        int count = m->size - m->floor;
        pop_mark(m);
        return make_tuple(m, count);
    }
    case EMPTY_LIST: return push_node(m, PyList_New(0));
    case EMPTY_DICT: return push_node(m, new_record(Dict, dict_items, PyList_New(0)));
    case APPEND: return has(m, 2) ? fill(m, 1, 0) : LEFT_TO_PYTHON;
    case SETITEM: return has(m, 3) ? fill(m, 2, 1) : LEFT_TO_PYTHON;
    case APPENDS: return fill_since_mark(m, 0);
    case SETITEMS: return fill_since_mark(m, 1);
    case BINPUT: return put(m, *operand);
    case LONG_BINPUT: return put(m, little_endian(operand, 4));
    case MEMOIZE: return put(m, (size_t)PyList_Size(m->memo));
    case BINGET: return get(m, *operand);
    case LONG_BINGET: return get(m, little_endian(operand, 4));
    case REDUCE: case NEWOBJ: return reduce(m);
    case BUILD: return build(m);
    case BINPERSID: return persistent(m);
    default: return LEFT_TO_PYTHON;
    }
}

/* Move the items back to Python, which has a list for each mark. Return the last of the lists. */
static PyObject *hand_back(Machine *m, PyObject *stack, PyObject *marks) {
    Py_INCREF(stack);
    for (int item = 0, mark = 0; stack && (item < m->size || mark < m->mark_count);) {
        if (mark < m->mark_count && m->marks[mark] == item) {
            PyObject *next = PyList_Append(marks, stack) < 0 ? NULL : PyList_New(0);
            Py_DECREF(stack);
            stack = next;
            mark++;
        } else if (PyList_Append(stack, m->items[item++]) < 0) {
            Py_CLEAR(stack);
        }
    }
    return stack;
}

static PyObject *run(PyObject *module, PyObject *args) {
    Machine m;
    PyObject *window, *stack, *marks, *seen;
    Py_ssize_t start, stop;
    if (!PyArg_ParseTuple(args, "SnnO!O!O!pO!O!Yp", &window, &start, &stop, &PyList_Type, &stack,
                          &PyList_Type, &marks, &PyList_Type, &m.memo, &m.is_memo_dense,
                          &PyList_Type, &m.persistent_ids, &PyList_Type, &m.shapes, &seen,
                          &m.has_bare_sizes))
        return NULL;
    if (start < 0 || start > stop || stop > PyBytes_Size(window) ||
        PyList_Size(m.shapes) != SHAPES || PyByteArray_Size(seen) != 256)
        return PyErr_Format(PyExc_ValueError, "an argument has the wrong size");
    const uint8_t *data = (const uint8_t *)PyBytes_AsString(window);
    char *is_seen = PyByteArray_AsString(seen);
    m.at = data + start;
    m.end = data + PyBytes_Size(window);
    m.opcodes = m.nodes = m.held = m.packed = m.size = m.floor = m.mark_count = 0;

    Py_ssize_t depth = PyList_Size(stack), kept = Py_MAX(depth - BORROWED_ITEMS, 0);
    for (Py_ssize_t i = kept; i < depth; i++) push(&m, Py_NewRef(PyList_GetItem(stack, i)));
    Outcome outcome = PyList_SetSlice(stack, kept, depth, NULL) < 0 ? FAILED : DONE;
    while (outcome == DONE && m.at < data + stop && m.size < MAX_ITEMS) {
        const uint8_t *opcode = m.at;
        if (OPERAND_BYTES[*opcode] >= m.end - opcode) break;
        m.at += 1 + OPERAND_BYTES[*opcode];
        outcome = step(&m, *opcode, opcode + 1);
        if (outcome == DONE) m.opcodes++, is_seen[*opcode] = 1;
        else m.at = opcode;
    }
    stack = outcome == FAILED ? NULL : hand_back(&m, stack, marks);
    drop(&m, m.size);
    if (!stack) return NULL;
    return Py_BuildValue("Nnnnnn", stack, (Py_ssize_t)(m.at - data), m.opcodes, m.nodes, m.held,
                         m.packed);
}

static PyObject *read_run(PyObject *module, PyObject *args) {
    PyObject *window;
    Py_ssize_t start;
    int of_floats;
    if (!PyArg_ParseTuple(args, "Snp", &window, &start, &of_floats)) return NULL;
    if (start < 0 || start > PyBytes_Size(window))
        return PyErr_Format(PyExc_ValueError, "the start is outside the window");
    Run run;
    const uint8_t *data = (const uint8_t *)PyBytes_AsString(window);
    const uint8_t *after = read_numbers(&run, data + start, data + PyBytes_Size(window), of_floats);
    PyObject *values = new_array(&run);
    return values ? Py_BuildValue("Nn", values, (Py_ssize_t)(after - data)) : NULL;
}

/* Setting up. What is looked up here is kept for the life of the process. */

static PyObject *attribute(void *owner, const char *name) {
    return PyErr_Occurred() ? NULL : PyObject_GetAttrString(owner, name);
}

static int find_records(void) {
    PyObject *records = PyImport_ImportModule("trainvet.sources.pickles.records");
    Array = (PyTypeObject *)attribute(records, "array");
    Call = (PyTypeObject *)attribute(records, "Call");
    Dict = (PyTypeObject *)attribute(records, "Dict");
    Global = (PyTypeObject *)attribute(records, "Global");
    NumberTuple = (PyTypeObject *)attribute(records, "NumberTuple");
    Persistent = (PyTypeObject *)attribute(records, "Persistent");
    Py_XDECREF(records);
    call_function = attribute(Call, "function");
    call_name = attribute(Call, "name");
    call_args = attribute(Call, "args");
    call_state = attribute(Call, "state");
    call_unset[0] = attribute(Call, "keywords");
    call_unset[1] = attribute(Call, "appended");
    call_unset[2] = attribute(Call, "assigned");
    call_node = attribute(Call, "node");
    dict_items = attribute(Dict, "items");
    global_name = attribute(Global, "name");
    tuple_values = attribute(NumberTuple, "values");
    persistent_id = attribute(Persistent, "id");
    if (PyErr_Occurred()) return 0;
    get_descriptor = (descrgetfunc)PyType_GetSlot(&PyMemberDescr_Type, Py_tp_descr_get);
    set_descriptor = (descrsetfunc)PyType_GetSlot(&PyMemberDescr_Type, Py_tp_descr_set);
    return (no_name = PyUnicode_FromString("")) && (size_name = PyUnicode_FromString("torch.Size"));
}

static PyMethodDef functions[] = {
    {"run", run, METH_VARARGS, "Run the opcodes of a window, up to one that is left to Python."},
    {"read_run", read_run, METH_VARARGS, "As number_runs.read_run, but it may stop early."},
    {NULL, NULL, 0, NULL}};
static PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT, .m_name = "_opcodes", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__opcodes(void) {
    PyObject *module = find_records() ? PyModule_Create(&definition) : NULL;
    if (!module) return NULL;
    PyObject *opcodes = PyBytes_FromStringAndSize((const char *)OPCODES, sizeof OPCODES);
    if (PyModule_AddObjectRef(module, "OPCODES", opcodes) < 0 ||
        PyModule_AddIntMacro(module, SHAPES) < 0)
        Py_CLEAR(module);
    Py_XDECREF(opcodes);
    return module;
}
