/* The loops that compare two blocks. Included once per instruction set, after _loops.h. */

#ifndef PAIR_BLOCK
#include <float.h>

#define PAIR_BLOCK 1024
#define PAIR_LANES 16 /* a block is padded with zeros to a multiple of this */

typedef struct {
    double sums[4]; /* of a * a, b * b, a * b and (a - b) squared */
    double largest_gap;
} Distance;

typedef struct {
    void (*widen[KINDS])(const void *block, int n, double *wide);
    Distance (*distance)(const double *a, const double *b, int n);
    int (*exceeds)(const double *a, const double *b, int n, double rtol, double atol);
    int (*rounds_to)(const double *a, const double *b, int n, int mantissa_bits, int min_exponent);
} PairLoops;
#endif

#define DEFINE_WIDEN(dtype, T, VALUE)                                                            \
    TARGET static void NAME(widen_##dtype)(const void *block, int n, double *restrict wide) {    \
        const T *x = block;                                                                      \
        for (int i = 0; i < n; i++) wide[i] = VALUE(x[i]);                                       \
    }

DEFINE_WIDEN(f64, uint64_t, VALUE_f64)
DEFINE_WIDEN(f32, uint32_t, VALUE_f32)
DEFINE_WIDEN(bf16, uint16_t, VALUE_bf16)
DEFINE_WIDEN(i8, int8_t, VALUE_integer)
DEFINE_WIDEN(i16, int16_t, VALUE_integer)
DEFINE_WIDEN(i32, int32_t, VALUE_integer)
DEFINE_WIDEN(i64, int64_t, VALUE_integer)
DEFINE_WIDEN(u8, uint8_t, VALUE_integer)
DEFINE_WIDEN(u16, uint16_t, VALUE_integer)
DEFINE_WIDEN(u32, uint32_t, VALUE_integer)
DEFINE_WIDEN(u64, uint64_t, VALUE_integer)
DEFINE_WIDEN(truth, uint8_t, VALUE_truth)

TARGET static void NAME(widen_f16)(const void *block, int n, double *restrict wide) {
    const uint16_t *x = block;
    int i = 0;
#ifdef VECTOR_BITS
    for (; i + WIDTH <= n; i += WIDTH) *(VECTOR *)(wide + i) = WIDEN_f16(x + i, 0);
#endif
    for (; i < n; i++) {
        double infinity = x[i] & 0x8000 ? -INFINITY : INFINITY;
        wide[i] = (x[i] & 0x7C00) != 0x7C00 ? VALUE_f16(x[i]) : x[i] & 0x3FF ? NAN : infinity;
    }
}

#ifndef VECTOR_BITS
#define LARGER(x, y) (x > y ? x : y)
#elif VECTOR_BITS == 512
#define LARGER _mm512_max_pd
#else
#define LARGER _mm256_max_pd
#endif

/* NaN or Inf anywhere leaves a sum that is not finite. */
TARGET static Distance NAME(distance)(const double *a, const double *b, int n) {
#ifdef VECTOR_BITS
    typedef VECTOR Lanes;
#else
    typedef double Lanes;
#endif
    enum { STEP = sizeof(Lanes) / sizeof(double) };
    Lanes zero = {0}, sums[4][2] = {{zero, zero}, {zero, zero}, {zero, zero}, {zero, zero}};
    Lanes largest[2] = {zero, zero};
    for (int i = 0; i < n; i += 2 * STEP)
        for (int half = 0; half < 2; half++) {
            Lanes x = *(const Lanes *)(a + i + half * STEP), y = *(const Lanes *)(b + i + half * STEP);
            Lanes gap = x - y, size = LARGER(gap, -gap);
            sums[0][half] += x * x;
            sums[1][half] += y * y;
            sums[2][half] += x * y;
            sums[3][half] += gap * gap;
            largest[half] = LARGER(size, largest[half]);
        }
    Distance total = {{0}, 0};
    for (int which = 0; which < 5; which++) {
        Lanes both = LARGER(largest[0], largest[1]);
        if (which < 4) both = sums[which][0] + sums[which][1];
        double lanes[STEP];
        memcpy(lanes, &both, sizeof lanes);
        for (int lane = 0; lane < STEP; lane++)
            if (which < 4)
                total.sums[which] += lanes[lane];
            else if (lanes[lane] > total.largest_gap)
                total.largest_gap = lanes[lane];
    }
    return total;
}

TARGET static int NAME(exceeds)(const double *a, const double *b, int n, double rtol, double atol) {
    int64_t any = 0;
    for (int i = 0; i < n; i++) any |= fabs(a[i] - b[i]) > atol + rtol * fabs(b[i]) ? -1 : 0;
    return any != 0;
}

/* Adding a number whose last bit is worth the narrow dtype's last bit rounds as a cast does. */
TARGET static int NAME(rounds_to)(const double *a, const double *b, int n, int mantissa_bits,
                                  int min_exponent) {
    double factor = 1.5 * power_of_two(52 - mantissa_bits), smallest = power_of_two(min_exponent);
    int64_t misses = 0;
    for (int i = 0; i < n; i++) {
        uint64_t bits;
        memcpy(&bits, &a[i], sizeof bits);
        double power = double_from_bits(bits & 0x7FF0000000000000u);
        double shift = (power > smallest ? power : smallest) * factor;
        misses |= (a[i] + shift) - shift != b[i] ? -1 : 0;
    }
    return misses == 0;
}

static const PairLoops NAME(pair_loops) = {
    {NAME(widen_f64), NAME(widen_f32), NAME(widen_f16), NAME(widen_bf16), NAME(widen_i8),
     NAME(widen_i16), NAME(widen_i32), NAME(widen_i64), NAME(widen_u8), NAME(widen_u16),
     NAME(widen_u32), NAME(widen_u64), NAME(widen_truth)},
    NAME(distance), NAME(exceeds), NAME(rounds_to)};

#undef LARGER
#undef VECTOR
#undef PAIRS
#undef WIDEN_f32
#undef WIDEN_f16
#undef WIDEN_bf16
#undef NAME
#undef TARGET
#undef VECTOR_BITS
