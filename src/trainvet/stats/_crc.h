/* The bulk of a CRC-32, for processors that multiply 256 bits without carries and have no AVX-512.
 * zlib-ng uses 128 bits on those, and then takes longer than all the statistics. ISA-L is no faster,
 * and libdeflate's Python package holds the interpreter lock.
 *
 * Each 128 bytes are multiplied by a power of x and added to the next 128, which leaves the
 * remainder of the division unchanged. zlib-ng takes what is left. _kernel.c includes this file.
 */

#define FOLD 128 /* bytes */

#ifdef HAS_X86_LOOPS
#include <cpuid.h>

static int folding_is_faster(void) {
    unsigned a, b, c, d;
    /* Older compilers cannot ask about VPCLMULQDQ by name. */
    return instruction_set_count == 2 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && c >> 10 & 1;
}

__attribute__((target("avx2,pclmul,vpclmulqdq"))) static void
fold_all(char *rest, const char *data, Py_ssize_t size, uint32_t crc) {
    /* x^(1024 + 32) and x^(1024 - 32) modulo the polynomial, reflected. */
    const __m256i powers = _mm256_set_epi64x(0x14A7FE880, 0x1E88EF372, 0x14A7FE880, 0x1E88EF372);
    __m256i parts[4];
    for (int i = 0; i < 4; i++) parts[i] = _mm256_loadu_si256((const __m256i *)data + i);
    parts[0] ^= _mm256_set_epi64x(0, 0, 0, (uint32_t)~crc);
    for (Py_ssize_t done = FOLD; done + FOLD <= size; done += FOLD)
        for (int i = 0; i < 4; i++)
            parts[i] = _mm256_clmulepi64_epi128(parts[i], powers, 0x00) ^
                       _mm256_clmulepi64_epi128(parts[i], powers, 0x11) ^
                       _mm256_loadu_si256((const __m256i *)(data + done) + i);
    for (int i = 0; i < 4; i++) _mm256_storeu_si256((__m256i *)rest + i, parts[i]);
    memcpy(rest + FOLD, data + size - size % FOLD, (size_t)(size % FOLD));
}

/* Returns a few bytes whose CRC-32, continued from 0xFFFFFFFF, is that of `data` from `crc`. */
static PyObject *fold_crc(PyObject *module, PyObject *args) {
    Py_buffer data;
    unsigned int crc;
    char rest[2 * FOLD];
    PyObject *result = NULL;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*I", &data, &crc)) return NULL;
    if (data.len < FOLD) {
        PyErr_SetString(PyExc_ValueError, "it is too short to be folded");
    } else {
        Py_BEGIN_ALLOW_THREADS
        fold_all(rest, data.buf, data.len, crc);
        Py_END_ALLOW_THREADS
        result = PyBytes_FromStringAndSize(rest, FOLD + data.len % FOLD);
    }
    PyBuffer_Release(&data);
    return result;
}
#endif

/* Gives the module `fold_crc` where it helps. Returns -1, with an error set, if that fails. */
static int add_fold_crc(PyObject *module) {
#ifdef HAS_X86_LOOPS
    static PyMethodDef function[] = {
        {"fold_crc", fold_crc, METH_VARARGS, "Shorten data without changing its CRC-32."},
        {NULL, NULL, 0, NULL}};
    if (folding_is_faster()) return PyModule_AddFunctions(module, function);
#endif
    (void)module;
    return 0;
}
