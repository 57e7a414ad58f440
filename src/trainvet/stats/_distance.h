/* The loops that compare two blocks of floats. Included once per instruction set, after _loops.h. */

#define DEFINE_WIDEN(dtype, T, VALUE)                                                            \
    TARGET static void NAME(widen_##dtype)(const void *block, int n, double *restrict wide) {    \
        const T *x = block;                                                                      \
        for (int i = 0; i < n; i++) wide[i] = VALUE(x[i]);                                       \
    }

DEFINE_WIDEN(f64, uint64_t, VALUE_f64)
DEFINE_WIDEN(f32, uint32_t, VALUE_f32)
DEFINE_WIDEN(bf16, uint16_t, VALUE_bf16)

TARGET static void NAME(widen_f16)(const void *block, int n, double *restrict wide) {
    const uint16_t *x = block;
    int i = 0;
#ifdef VECTOR_BITS
    for (; i + WIDTH <= n; i += WIDTH) *(VECTOR *)(wide + i) = WIDEN_f16(x + i, 0);
#endif
    for (; i < n; i++) wide[i] = (x[i] & 0x7C00) == 0x7C00 ? NAN : VALUE_f16(x[i]);
}

/* n is a multiple of PAIR_LANES. NaN or Inf anywhere leaves a sum that is not finite. */
TARGET static void NAME(add_distance)(Distance *total, const double *a, const double *b, int n) {
#ifdef VECTOR_BITS
    typedef VECTOR Lanes;
#else
    typedef double Lanes;
#endif
    enum { STEP = sizeof(Lanes) / sizeof(double) };
    Lanes zero = {0}, sums[4][2] = {{zero, zero}, {zero, zero}, {zero, zero}, {zero, zero}};
    for (int i = 0; i < n; i += 2 * STEP)
        for (int half = 0; half < 2; half++) {
            Lanes x = *(const Lanes *)(a + i + half * STEP), y = *(const Lanes *)(b + i + half * STEP);
            sums[0][half] += x * x;
            sums[1][half] += y * y;
            sums[2][half] += x * y;
            sums[3][half] += (x - y) * (x - y);
        }
    for (int which = 0; which < 4; which++) {
        double lanes[2 * STEP];
        memcpy(lanes, sums[which], sizeof lanes);
        for (int lane = 0; lane < 2 * STEP; lane++) total->sums[which] += lanes[lane];
    }
    /* Magnitudes order as their bits do, and an integer maximum vectorises. */
    int64_t largest = total->largest_gap;
    for (int i = 0; i < n; i++) {
        double gap = fabs(a[i] - b[i]);
        int64_t bits;
        memcpy(&bits, &gap, sizeof bits);
        largest = bits > largest ? bits : largest;
    }
    total->largest_gap = largest;
}

static const PairLoops NAME(pair_loops) = {
    {NAME(widen_f64), NAME(widen_f32), NAME(widen_f16), NAME(widen_bf16)}, NAME(add_distance)};

#undef VECTOR
#undef PAIRS
#undef WIDEN_f32
#undef WIDEN_f16
#undef WIDEN_bf16
#undef NAME
#undef TARGET
#undef VECTOR_BITS
