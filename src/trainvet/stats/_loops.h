/* The loops over one block, for every dtype. _kernel.c includes this file once per instruction
 * set, with NAME() and TARGET defined, and VECTOR_BITS on x86-64.
 */

/* Sums of TERM(x) and of its square over a block, into sums[0] and sums[1]. */
#define DEFINE_SUMS(dtype, T, TERM)                                                              \
    TARGET static void NAME(sums_##dtype)(const T *x, int n, double origin, double unit,         \
                                          double *sums) {                                        \
        double sum[LANES] = {0}, squares[LANES] = {0};                                           \
        int i = 0;                                                                               \
        (void)origin, (void)unit;                                                                \
        for (; i + LANES <= n; i += LANES)                                                       \
            for (int lane = 0; lane < LANES; lane++) {                                           \
                double term = TERM(x[i + lane]);                                                 \
                sum[lane] += term;                                                               \
                squares[lane] += term * term;                                                    \
            }                                                                                    \
        for (; i < n; i++) {                                                                     \
            double term = TERM(x[i]);                                                            \
            sums[0] += term;                                                                     \
            sums[1] += term * term;                                                              \
        }                                                                                        \
        for (int lane = 0; lane < LANES; lane++) {                                               \
            sums[0] += sum[lane];                                                                \
            sums[1] += squares[lane];                                                            \
        }                                                                                        \
    }

#define VALUE_f64(x) double_from_bits(x)
#define VALUE_f32(x) (double)float_from_bits(x)
#define VALUE_f16(x) (double)half_from_bits(x)
#define VALUE_bf16(x) (double)float_from_bits((uint32_t)(x) << 16)
#define VALUE_integer(x) (double)(x)
#define VALUE_truth(x) (double)((x) != 0)

/* Only float64 can overflow or underflow when squared, so only it is scaled term by term.
 * 16-bit floats need no origin: where their sums could cancel, float64 holds them exactly. */
#define TERM_f64(x) (VALUE_f64(x) * unit - origin * unit)
#define TERM_f32(x) (VALUE_f32(x) - origin)
#define TERM_integer(x) (VALUE_integer(x) - origin)

DEFINE_SUMS(f64, uint64_t, TERM_f64)

#ifndef VECTOR_BITS
DEFINE_SUMS(f32, uint32_t, TERM_f32)
DEFINE_SUMS(f16, uint16_t, VALUE_f16)
DEFINE_SUMS(bf16, uint16_t, VALUE_bf16)
#else
/* Compilers widen these three with needless shuffles, and do not use F16C on their own. */

/* WIDEN gives vector number `part` of the four that start at p. The order of terms is free, so
 * bfloat16 takes odd and even elements apart, which needs no shuffle. */
#if VECTOR_BITS == 512
#define VECTOR __m512d
#define WIDEN_f32(p, part) _mm512_cvtps_pd(_mm256_loadu_ps((const float *)(p) + 8 * part)) - origin
#define WIDEN_f16(p, part)                                                                       \
    _mm512_cvtps_pd(_mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p) + part)))
#define PAIRS(p, part) ((__v8su)_mm256_loadu_si256((const __m256i *)(p) + part / 2))
#define WIDEN_bf16(p, part)                                                                      \
    _mm512_cvtps_pd((__m256)(part % 2 ? PAIRS(p, part) << 16 : PAIRS(p, part) & 0xFFFF0000u))
#else
#define VECTOR __m256d
#define WIDEN_f32(p, part) _mm256_cvtps_pd(_mm_loadu_ps((const float *)(p) + 4 * part)) - origin
#define WIDEN_f16(p, part)                                                                       \
    _mm256_cvtps_pd(_mm_cvtph_ps(_mm_loadl_epi64((const __m128i *)((p) + 4 * part))))
#define PAIRS(p, part) ((__v4su)_mm_loadu_si128((const __m128i *)(p) + part / 2))
#define WIDEN_bf16(p, part)                                                                      \
    _mm256_cvtps_pd((__m128)(part % 2 ? PAIRS(p, part) << 16 : PAIRS(p, part) & 0xFFFF0000u))
#endif
#define WIDTH (VECTOR_BITS / 64)

/* With float32, AMD's adders are busy widening and subtracting. So the sum is left to the
 * multipliers, through a factor of one that the compiler cannot see. Meanwhile the next block is
 * fetched, since its first pass would only wait for memory. */
#define DEFINE_VECTOR_SUMS(dtype, T, TERM)                                                       \
    DEFINE_SUMS(dtype##_tail, T, TERM)                                                           \
    TARGET static void NAME(sums_##dtype)(const T *x, int n, double origin, double unit,         \
                                          double *sums) {                                        \
        VECTOR sum[4] = {{0}}, squares[4] = {{0}};                                               \
        double one = 1;                                                                          \
        if (sizeof(T) == 4) __asm__("" : "+x"(one));                                             \
        int i = 0;                                                                               \
        for (; i + 4 * WIDTH <= n; i += 4 * WIDTH) {                                             \
            __builtin_prefetch((const void *)((uintptr_t)(x + i) + BLOCK * sizeof(T)), 0, 2);    \
            for (int part = 0; part < 4; part++) {                                               \
                VECTOR term = WIDEN_##dtype(x + i, part);                                        \
                sum[part] += term * one;                                                         \
                squares[part] += term * term;                                                    \
            }                                                                                    \
        }                                                                                        \
        VECTOR all = sum[0] + sum[1] + sum[2] + sum[3];                                          \
        VECTOR all_squares = squares[0] + squares[1] + squares[2] + squares[3];                  \
        for (int lane = 0; lane < WIDTH; lane++) {                                               \
            sums[0] += all[lane];                                                                \
            sums[1] += all_squares[lane];                                                        \
        }                                                                                        \
        if (i < n) NAME(sums_##dtype##_tail)(x + i, n - i, origin, unit, sums);                  \
    }

DEFINE_VECTOR_SUMS(f32, uint32_t, TERM_f32)
DEFINE_VECTOR_SUMS(f16, uint16_t, VALUE_f16)
DEFINE_VECTOR_SUMS(bf16, uint16_t, VALUE_bf16)
#endif

TARGET static void NAME(halve_sample)(State *state) {
    double half[SAMPLE / 2];
    for (int i = 0; i < SAMPLE / 2; i++) {
        double first = state->sample[2 * i], second = state->sample[2 * i + 1];
        half[i] = (uint32_t)i * 2654435761u >> 31 ? second : first;
    }
    memcpy(state->sample, half, sizeof half);
    state->sampled = SAMPLE / 2;
    state->level++;
}

/* Takes from a block of finite values those that belong in the sample. */
#define DEFINE_SAMPLE(dtype, T, VALUE)                                                           \
    TARGET static void NAME(sample_##dtype)(State *state, const T *x, int n) {                   \
        int64_t before = state->finite.count, end = before + n;                                  \
        while (sampled_position(state->sampled, state->level) < end) {                           \
            int64_t level = state->level, first = state->sampled, stop = end >> level;           \
            stop += sampled_position(stop, level) < end;                                         \
            stop = stop < SAMPLE ? stop : SAMPLE;                                                \
            double *restrict sample = state->sample;                                             \
            if (level == 0)                                                                      \
                for (int64_t i = first; i < stop; i++) sample[i] = VALUE(x[i - before]);         \
            else                                                                                 \
                for (int64_t i = first; i < stop; i++)                                           \
                    sample[i] = VALUE(x[sampled_position(i, level) - before]);                   \
            state->sampled = stop;                                                               \
            if (stop == SAMPLE) NAME(halve_sample)(state);                                       \
        }                                                                                        \
    }

/* Adds to `counts` the packed float64 values in each of the equal bins from min to max. */
TARGET static void NAME(count_bins)(const char *values, int64_t n, double min, double max, int bins,
                                    uint32_t *counts) {
    double unit = power_of_two(-exponent_of(min, max)), width = max * unit - min * unit;
    for (int64_t done = 0; done < n; done += SAMPLE) {
        int32_t places[SAMPLE];
        int size = n - done < SAMPLE ? (int)(n - done) : SAMPLE;
        for (int i = 0; i < size; i++) {
            double value;
            memcpy(&value, values + (done + i) * sizeof value, sizeof value);
            double place = (value * unit - min * unit) / width * bins;
            place = place > 0 ? place : 0;
            places[i] = (int32_t)(place < bins - 1 ? place : bins - 1);
        }
        for (int bin = 0; bin < bins; bin++) {
            uint32_t count = 0;
            for (int i = 0; i < size; i++) count += places[i] == bin;
            counts[bin] += count;
        }
    }
}

/* Adds a block of n > 0 finite values, whose range is known. */
#define DEFINE_ADD(dtype, T, VALUE, HAS_ORIGIN, IS_SCALED)                                       \
    DEFINE_SAMPLE(dtype, T, VALUE)                                                               \
    TARGET static void NAME(add_##dtype)(State *state, const T *x, int n, double min,            \
                                         double max) {                                           \
        double sums[2] = {0, 0}, origin = HAS_ORIGIN || min == max ? min : 0;                    \
        double unit = power_of_two(-exponent_of(min, max)), rest = IS_SCALED ? 1 : unit;         \
        if (min < max) NAME(sums_##dtype)(x, n, origin, unit, sums);                             \
        NAME(sample_##dtype)(state, x, n);                                                       \
        add_block(state, n, min, max, origin, sums[0] * rest, sums[1] * rest * rest);            \
    }

/* Read as unsigned, the greatest pattern is the most negative value, if there is one; read as
 * signed, the greatest is the most positive. The least unsigned one is the other end of a block
 * that has only one sign. NaN and Inf have the greatest magnitudes of all, and the two zeros are
 * the least patterns. Counting 64-bit zeros is as fast as looking for them. */
#define DEFINE_FLOAT(dtype, U, S, INF, HAS_ORIGIN, IS_SCALED)                                    \
    DEFINE_ADD(dtype, U, VALUE_##dtype, HAS_ORIGIN, IS_SCALED)                                   \
    TARGET static int NAME(add_if_finite_##dtype)(State *state, const U *x, int n) {             \
        const U magnitude = (U)-1 >> 1;                                                          \
        U least = (U)-1, greatest = 0, zeros = 0;                                                \
        S least_signed = (S)x[0], greatest_signed = (S)x[0];                                     \
        if ((x[0] & magnitude) >= INF) return 0;                                                 \
        UNROLLED for (int i = 0; i < n; i++) {                                                   \
            U bits = x[i];                                                                       \
            least = bits < least ? bits : least;                                                 \
            greatest = bits > greatest ? bits : greatest;                                        \
            least_signed = sizeof(U) < 8 && (S)bits < least_signed ? (S)bits : least_signed;     \
            greatest_signed = (S)bits > greatest_signed ? (S)bits : greatest_signed;             \
        }                                                                                        \
        U min = greatest > magnitude ? greatest : least;                                         \
        U max = greatest_signed >= 0 ? (U)greatest_signed : least;                               \
        if ((min & magnitude) >= INF || (max & magnitude) >= INF) return 0;                      \
        if (sizeof(U) == 8 || least == 0 || (U)least_signed == (U)~magnitude)                    \
            UNROLLED for (int i = 0; i < n; i++) zeros += (U)(x[i] & magnitude) == 0;            \
        state->zeros += (int64_t)zeros;                                                          \
        NAME(add_##dtype)(state, x, n, VALUE_##dtype(min), VALUE_##dtype(max));                  \
        return 1;                                                                                \
    }                                                                                            \
    /* Counts NaN and Inf, copies the rest to `finite`, and returns how many those are. */       \
    TARGET static inline int NAME(sift_##dtype)(State *state, const U *x, int n, U *finite,      \
                                                int64_t position) {                              \
        const U magnitude = (U)-1 >> 1;                                                          \
        U nan = 0, good = 0, negative_inf = 0;                                                   \
        for (int i = 0; i < n; i++) nan += (S)(x[i] & magnitude) > (S)INF;                       \
        if (nan && !state->nan) {                                                                \
            state->first_nan = position;                                                         \
            for (int i = 0; i < n && (U)(x[i] & magnitude) <= INF; i++) state->first_nan++;      \
        }                                                                                        \
        state->nan += (int64_t)nan;                                                              \
        if ((int)nan == n) return 0;                                                             \
        for (int i = 0; i < n; i++) good += (S)(x[i] & magnitude) < (S)INF;                      \
        if ((int)(nan + good) < n) {                                                             \
            for (int i = 0; i < n; i++) negative_inf += x[i] == (U)(INF | ~magnitude);           \
            if (!state->inf) {                                                                   \
                state->first_inf = position;                                                     \
                for (int i = 0; i < n && (U)(x[i] & magnitude) != INF; i++) state->first_inf++;  \
            }                                                                                    \
            state->negative_inf += (int64_t)negative_inf;                                        \
            state->inf += n - (int)(nan + good);                                                 \
        }                                                                                        \
        if ((int)good == n)                                                                      \
            memcpy(finite, x, n * sizeof(U));                                                    \
        else                                                                                     \
            for (int i = 0, kept = 0; good && i < n; i++) {                                      \
                finite[kept] = x[i];                                                             \
                kept += (U)(x[i] & magnitude) < INF;                                             \
            }                                                                                    \
        return (int)good;                                                                        \
    }                                                                                            \
    TARGET static void NAME(scan_##dtype)(State *state, const void *block, int n) {              \
        const U *x = block;                                                                      \
        if (NAME(add_if_finite_##dtype)(state, x, n)) return;                                    \
        U finite[BLOCK];                                                                         \
        int kept = 0, start = 0;                                                                 \
        int64_t before = state->finite.count + state->nan + state->inf;                          \
        for (; start + GROUP <= n; start += GROUP)                                               \
            kept += NAME(sift_##dtype)(state, x + start, GROUP, finite + kept, before + start);  \
        kept += NAME(sift_##dtype)(state, x + start, n - start, finite + kept, before + start);  \
        if (kept) NAME(add_if_finite_##dtype)(state, finite, kept);                              \
    }

/* Narrow integers sum exactly, and several times faster, as integers. */
#define DEFINE_EXACT_SUMS(dtype, T, DISTANCE, SUM, READ)                                         \
    TARGET static void NAME(sums_##dtype)(const T *x, int n, double origin, double unit,         \
                                          double *sums) {                                        \
        SUM sum = 0, squares = 0;                                                                \
        (void)unit;                                                                              \
        for (int i = 0; i < n; i++) {                                                            \
            DISTANCE term = (DISTANCE)(READ(x[i]) - (T)origin);                                  \
            sum += term;                                                                         \
            squares += (uint32_t)term * term;                                                    \
        }                                                                                        \
        sums[0] = (double)sum;                                                                   \
        sums[1] = (double)squares;                                                               \
    }

DEFINE_EXACT_SUMS(i8, int8_t, uint8_t, uint32_t, +)
DEFINE_EXACT_SUMS(u8, uint8_t, uint8_t, uint32_t, +)
DEFINE_EXACT_SUMS(truth, uint8_t, uint8_t, uint32_t, !!)
DEFINE_EXACT_SUMS(i16, int16_t, uint16_t, uint64_t, +)
DEFINE_EXACT_SUMS(u16, uint16_t, uint16_t, uint64_t, +)
DEFINE_SUMS(i32, int32_t, TERM_integer)
DEFINE_SUMS(u32, uint32_t, TERM_integer)
DEFINE_SUMS(i64, int64_t, TERM_integer)
DEFINE_SUMS(u64, uint64_t, TERM_integer)

#define DEFINE_INTEGER(dtype, T, COUNTER, family)                                                \
    DEFINE_ADD(dtype, T, VALUE_##family, 1, 0)                                                   \
    TARGET static void NAME(scan_##dtype)(State *state, const void *block, int n) {              \
        const T *x = block;                                                                      \
        T min = x[0], max = x[0];                                                                \
        COUNTER zeros = 0;                                                                       \
        for (int i = 0; i < n; i++) {                                                            \
            min = x[i] < min ? x[i] : min;                                                       \
            max = x[i] > max ? x[i] : max;                                                       \
            zeros += x[i] == 0;                                                                  \
        }                                                                                        \
        state->zeros += (int64_t)zeros;                                                          \
        NAME(add_##dtype)(state, x, n, VALUE_##family(min), VALUE_##family(max));                \
    }

DEFINE_FLOAT(f64, uint64_t, int64_t, 0x7FF0000000000000u, 1, 1)
DEFINE_FLOAT(f32, uint32_t, int32_t, 0x7F800000u, 1, 0)
DEFINE_FLOAT(f16, uint16_t, int16_t, 0x7C00u, 0, 0)
DEFINE_FLOAT(bf16, uint16_t, int16_t, 0x7F80u, 0, 0)
DEFINE_INTEGER(i8, int8_t, uint16_t, integer)
DEFINE_INTEGER(i16, int16_t, uint16_t, integer)
DEFINE_INTEGER(i32, int32_t, uint32_t, integer)
DEFINE_INTEGER(i64, int64_t, uint64_t, integer)
DEFINE_INTEGER(u8, uint8_t, uint16_t, integer)
DEFINE_INTEGER(u16, uint16_t, uint16_t, integer)
DEFINE_INTEGER(u32, uint32_t, uint32_t, integer)
DEFINE_INTEGER(u64, uint64_t, uint64_t, integer)
DEFINE_INTEGER(truth, uint8_t, uint16_t, truth)

static const Scan NAME(scans)[KINDS] = {
    NAME(scan_f64), NAME(scan_f32), NAME(scan_f16), NAME(scan_bf16), NAME(scan_i8),
    NAME(scan_i16), NAME(scan_i32), NAME(scan_i64), NAME(scan_u8),   NAME(scan_u16),
    NAME(scan_u32), NAME(scan_u64), NAME(scan_truth)};
