// Arithmetic on several numbers at a time, which every kernel is written in.
//
// A processor can add or multiply a whole vector of numbers in one instruction: 16 floats with AVX-512, 8 with AVX2,
// and 4 with SSE2 or Arm's NEON. gcc and clang let us declare such a type and use + and * on it, and pick the
// instructions themselves. So one source serves every processor.
//
// Everything is compiled once for each precision, with -DBF16=0 or -DBF16=1. A `real` is a number as it lies in
// memory: a 32-bit float, or a 16-bit bf16, which is the upper half of one. `load` and `store` convert, so the
// arithmetic is always in 32 bits.
//
// In all these files, arrays are contiguous unless a stride is given, and a name that begins with d_ is the gradient
// of the loss with respect to what follows.
#pragma once

#include <stdint.h>

#ifndef _OPENMP // then every loop runs on one thread
#pragma GCC diagnostic ignored "-Wunknown-pragmas"
#endif

#if defined __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif

// Vectors stay in registers only if the functions that pass them around are merged into their callers.
#define INLINE static inline __attribute__((always_inline))

// So must a loop over an array of vectors be written out in full. Given a count, clang would unroll it before it knew
// the loop's length, and leave the array in memory.
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 32")
#endif

// These may be read from any address in an array, whatever type the array was declared with.
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));

// A score that gets no share of a softmax. It is finite, because infinity minus infinity is not a number.
static const float IMPOSSIBLE = -1e30f;

// The LANES floats that start at `from`.
INLINE floats load_floats(const float *from) {
    return *(const floats *)from;
}

// Write LANES floats.
INLINE void store_floats(float *to, floats values) {
    *(floats *)to = values;
}

// Add to LANES floats in memory, and return what they have become.
INLINE floats add_to_floats(float *to, floats values) {
    floats sums = load_floats(to) + values;
    store_floats(to, sums);
    return sums;
}

#if BF16
// The bf16 instructions are written in assembly, since <immintrin.h> takes longer to compile than the kernels do. On a
// processor without them the same is spelt out, which is slow, and serves only to test these kernels there.
typedef uint16_t real;
typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

// LANES reals, widened to floats by putting 16 zero bits behind each.
INLINE floats load(const real *from) {
    bits widened;
#ifdef __AVX512BF16__
    __asm__("vpmovzxwd %1, %0" : "=v"(widened) : "m"(*(const halves *)from));
#else
    widened = __builtin_convertvector(*(const halves *)from, bits);
#endif
    return (floats)(widened << 16);
}

// Write LANES reals, each the nearest to its float.
INLINE void store(real *to, floats values) {
    halves rounded;
#ifdef __AVX512BF16__
    __asm__("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(values));
#else
    bits nudge = (0x7fff + (((bits)values >> 16) & 1)) & (bits)(values == values); // a NaN must stay one
    rounded = __builtin_convertvector(((bits)values + nudge) >> 16, halves);
#endif
    *(halves *)to = rounded;
}

#else
typedef float real;

// LANES reals, which are floats already.
INLINE floats load(const real *from) {
    return load_floats(from);
}

// Write LANES reals.
INLINE void store(real *to, floats values) {
    store_floats(to, values);
}
#endif

// `value` in every lane. Subtracting zero changes no float, not even -0, so the compiler leaves the subtraction out.
INLINE floats all(float value) {
    return value - (floats){0};
}

// first, first + 1, first + 2 ...: the places in its row of a vector that was loaded from place `first`.
INLINE integers counting_from(long first) {
    static const int32_t lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const integers *)lanes + (int32_t)first;
}

// In each lane, `condition ? yes : no`. Comparing vectors gives all ones for true and all zeros for false.
INLINE floats pick(integers condition, floats yes, floats no) {
    return (floats)((condition & (integers)yes) | (~condition & (integers)no));
}

// The larger of the two in each lane.
INLINE floats larger(floats first, floats second) {
    return pick(first > second, first, second);
}

// Every lane changes places with the one `gap` away, where `gap` is a power of two.
INLINE floats swap_lanes(floats values, int gap) {
#ifdef __clang__ // which has no __builtin_shuffle, but makes one instruction of this loop
    floats swapped = values;
#pragma unroll
    for (int lane = 0; lane < LANES; lane++) {
        swapped[lane] = values[lane ^ gap];
    }
    return swapped;
#else
    return __builtin_shuffle(values, counting_from(0) ^ gap);
#endif
}

// The sum of the lanes. Folding the vector in half again and again takes 4 additions for 16 lanes, not 15.
INLINE float sum_of_lanes(floats values) {
#pragma GCC unroll 4
    for (int gap = LANES / 2; gap > 0; gap /= 2) {
        values += swap_lanes(values, gap);
    }
    return values[0];
}

// The largest of the lanes, by the same folding.
INLINE float largest_lane(floats values) {
#pragma GCC unroll 4
    for (int gap = LANES / 2; gap > 0; gap /= 2) {
        values = larger(values, swap_lanes(values, gap));
    }
    return values[0];
}

// What RMSNorm multiplies a row of `width` numbers by, given their squares summed lane by lane.
INLINE float norm_scale(floats squares, long width, float epsilon) {
    return 1 / __builtin_sqrtf(sum_of_lanes(squares) / width + epsilon);
}

// e^x in each lane, for x up to 88. Below -60 it is zero, which keeps out the tiny floats that processors are slow at.
//
// e^x is 2^whole * e^rest, with `rest` small. A float's exponent field gives the first, and a short series the second.
INLINE floats exponential(floats x) {
    const float log2_of_e = 1.44269504f;
    const float log_of_2 = 0.69314718f;
    const float rounder = 12582912.f; // 1.5 * 2^23: adding it leaves the nearest whole number in the lowest bits

    floats shifted = x * log2_of_e + rounder;
    floats whole = shifted - rounder;
    floats rest = x - whole * log_of_2;
    floats tail = all(1 / 6.f);
    if (!BF16) { // bf16 would not notice these terms
        tail += rest * (1 / 24.f + rest * (1 / 120.f + rest * (1 / 720.f)));
    }
    floats power_of_2 = (floats)(((bits)shifted + 127) << 23);
    floats series = 1 + rest * (1 + rest * (0.5f + rest * tail));
    return pick(x < -60, all(0), power_of_2 * series);
}

// 1 / (1 + e^-x) in each lane. The exponent is capped at 60, where the result is as good as zero, lest it overflow.
INLINE floats sigmoid(floats x) {
    return 1 / (1 + exponential(pick(x < -60, all(60), -x)));
}
