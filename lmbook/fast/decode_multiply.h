// A few tokens times a matrix of weights, which may be floats, bf16 or bytes.
//
// With one token, the time goes on fetching the weights, so both kinds of tile read them in a straight line and ask for
// them early. With many, a tile uses each weight for several tokens. A token's sums are added in the same order however
// many others there are, so its result does not depend on its company, to the last bit.
#pragma once

#include "vectors.h"

#if defined __aarch64__
#include <arm_neon.h>
#define FLOAT_TOKENS 4 // the most tokens in a tile of floats: what the registers hold, or keeps the multipliers busy
#else
#define FLOAT_TOKENS (LANES == 16 ? 6 : 3)
#endif

enum kind {
    FLOAT32,
    BFLOAT16,
    INT8,
};

enum {
    PANEL = 32,                        // the rows of a matrix of bytes that lie together
    BYTE_TOKENS = LANES == 16 ? 8 : 6, // the most tokens in a tile of bytes
    FLOAT_ROWS = 4,                    // the rows of weights in a tile of floats
};

// Floats and bf16 lie row by row. Bytes lie as (rows / PANEL, depth / 2, PANEL, 2), filled up with zeros, and each row
// has a scale. Each column may also have a spread and a mean: a weight is then byte * scale * spread + mean.
typedef struct {
    long kind, rows, depth;
    const void *numbers;
    const float *scales, *spreads, *means;
} Matrix;

// The vectors of some tokens, `stride` apart, which is even. For a matrix of bytes they are also given as 16-bit whole
// numbers, with a scale for each token, and an offset that is added to each of its products.
typedef struct {
    long tokens, stride;
    float *values;
    int16_t *wholes;
    float *scales, *offsets;
} Input;

// Where a product goes: out = factor * product + bias, plus what was there if `adds`. `bias` may be null.
typedef struct {
    float *values;
    long stride;
    const float *bias;
    float factor;
    int adds;
} Output;

typedef int16_t shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef uint16_t halves_of_floats __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int16_t short_pairs __attribute__((vector_size(4 * LANES)));
typedef int8_t byte_pairs __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef int32_t one_pair __attribute__((aligned(2), may_alias));

// The smaller of two sizes.
INLINE long least(long first, long second) {
    return first < second ? first : second;
}

// Up to LANES floats, of which only `count` exist. The other lanes are zero.
INLINE floats load_some(const float *from, long count) {
    if (__builtin_expect(count >= LANES, 1)) {
        return load_floats(from);
    }
    float some[LANES] = {0};
    __builtin_memcpy(some, from, count * sizeof(float));
    return load_floats(some);
}

// Write up to LANES floats, where there is room for only `count`.
INLINE void store_some(float *to, floats values, long count) {
    if (__builtin_expect(count >= LANES, 1)) {
        store_floats(to, values);
    } else {
        float some[LANES];
        store_floats(some, values);
        __builtin_memcpy(to, some, count * sizeof(float));
    }
}

// One number of a matrix.
static float weight_at(const Matrix *matrix, long row, long column) {
    if (matrix->kind == INT8) {
        long pair = (row / PANEL * ((matrix->depth + 1) / 2) + column / 2) * PANEL + row % PANEL;
        float value = ((const int8_t *)matrix->numbers)[2 * pair + column % 2] * matrix->scales[row];
        return matrix->spreads ? value * matrix->spreads[column] + matrix->means[column] : value;
    }
    if (matrix->kind == FLOAT32) {
        return ((const float *)matrix->numbers)[row * matrix->depth + column];
    }
    uint32_t word = (uint32_t)((const uint16_t *)matrix->numbers)[row * matrix->depth + column] << 16;
    float value;
    __builtin_memcpy(&value, &word, sizeof value);
    return value;
}

// Up to LANES values from place `at`, times the spreads of the matrix that they will meet, if it has any.
INLINE floats load_spread(const Matrix *matrix, const float *values, long at) {
    floats some = load_some(values + at, matrix->depth - at);
    if (matrix->spreads) {
        some *= load_some(matrix->spreads + at, matrix->depth - at);
    }
    return some;
}

#if defined __ARM_FEATURE_DOTPROD
#define LARGEST_WHOLE (127 * 256 + 127)

// Write the lower halves of the lanes. This processor multiplies bytes by bytes, so each is split into 256 * high +
// low, and the four low bytes go before the four high ones.
INLINE void store_wholes(int16_t *to, integers wholes) {
    int16x4_t four = vmovn_s32((int32x4_t)wholes);
    vst1_s8((int8_t *)to, vmovn_s16(vcombine_s16(four, vrshr_n_s16(four, 8))));
}
#else
#define LARGEST_WHOLE 32767

// Write the lower halves of the lanes.
INLINE void store_wholes(int16_t *to, integers wholes) {
    *(shorts *)to = __builtin_convertvector(wholes, shorts);
}
#endif

// Round one token's values to 16 bits, for `matrix` or for any of its depth if it has no spreads. Eight would be
// quicker on some processors, but a token has a few huge values, and the others would lose too much. The scale is also
// large enough that no sum of products with bytes can pass 2^31, and it is not a number if any value is not.
static void round_token(const Input *input, long token, const Matrix *matrix) {
    const float *values = input->values + token * input->stride;
    long depth = matrix->depth;
    floats largest = all(0), total = all(0), offset = all(0);
    for (long at = 0; at < depth; at += LANES) {
        floats size = (floats)((bits)load_spread(matrix, values, at) & 0x7fffffff);
        largest = larger(size, largest);
        total += size;
        if (matrix->means) {
            offset += load_some(values + at, depth - at) * load_some(matrix->means + at, depth - at);
        }
    }
    input->offsets[token] = sum_of_lanes(offset);
    float to_fit = largest_lane(largest) / LARGEST_WHOLE, to_sum = sum_of_lanes(total) / 16e6f + 1e-30f;
    float scale = input->scales[token] = to_fit > to_sum ? to_fit : to_sum;
    for (long at = 0; at < depth; at += LANES) { // the stride leaves room for whole vectors
        floats shifted = load_spread(matrix, values, at) * (1 / scale) + 12582912.f; // as in `exponential`
        store_wholes(input->wholes + token * input->stride + at, (integers)shifted);
    }
}

#if defined __ARM_FEATURE_DOTPROD
// The `byte_tile` that is described further down, for Arm's sdot, which adds four products of bytes to each lane. So it
// takes two pairs at a time, and keeps the sums for the low and the high bytes of `x` apart until the end.
INLINE void byte_tile(int tokens, long pairs, const int8_t *panel, const int16_t *x, long stride, int32_t *sums,
                      const int8_t **ahead, long pace) {
    const int vectors = tokens <= 2 ? 8 / tokens : 2;
    const int8_t *wanted = *ahead;
    for (int first = 0; first < PANEL; first += vectors * LANES) {
        int32x4_t lows[BYTE_TOKENS * 2], highs[BYTE_TOKENS * 2];
        UNROLLED
        for (int each = 0; each < tokens * vectors; each++) {
            lows[each] = highs[each] = vdupq_n_s32(0);
        }
        for (long pair = 0; pair < pairs; pair += 2, wanted += 2 * pace) {
            __builtin_prefetch(wanted);
            __builtin_prefetch(wanted + pace);
            const int8_t *one = panel + 2 * (pair * PANEL + first);
            const int8_t *next = pair + 1 < pairs ? one + 2 * PANEL : one; // past the end, `x` is zero
            int8x16_t weights[8];
            UNROLLED
            for (int vector = 0; vector < vectors; vector += 2) {
                int16x8_t early = (int16x8_t)vld1q_s8(one + 8 * vector), late = (int16x8_t)vld1q_s8(next + 8 * vector);
                weights[vector] = (int8x16_t)vzip1q_s16(early, late);
                weights[vector + 1] = (int8x16_t)vzip2q_s16(early, late);
            }
            UNROLLED
            for (int token = 0; token < tokens; token++) {
                int8x8_t four = vld1_s8((const int8_t *)(x + token * stride + 2 * pair));
                UNROLLED
                for (int vector = 0; vector < vectors; vector++) {
                    int each = token * vectors + vector;
                    lows[each] = vdotq_lane_s32(lows[each], weights[vector], four, 0);
                    highs[each] = vdotq_lane_s32(highs[each], weights[vector], four, 1);
                }
            }
        }
        UNROLLED
        for (int each = 0; each < tokens * vectors; each++) {
            bits totals = ((bits)highs[each] << 8) + (bits)lows[each];
            *(integers *)(sums + each / vectors * PANEL + first + each % vectors * LANES) = (integers)totals;
        }
    }
    *ahead = wanted;
}

#else
// 2 * LANES bytes, widened to 16 bits. Each lane holds two neighbours of one row.
INLINE integers load_pairs(const int8_t *from) {
#if defined __AVX512BW__ || (defined __AVX2__ && LANES == 8)
    integers pairs;
    __asm__("vpmovsxbw %1, %0" : "=v"(pairs) : "m"(*(const byte_pairs *)from));
    return pairs;
#elif defined __aarch64__ // where gcc would widen them one by one
    return (integers)vmovl_s8(vld1_s8(from));
#else
    return (integers) __builtin_convertvector(*(const byte_pairs *)from, short_pairs);
#endif
}

// total + both products of the pairs in each lane. Most processors have an instruction for this, which does twice the
// work of one for floats. Where it can also add, that pays only if there are `many` sums to keep busy.
INLINE integers add_pair_products(integers total, integers left, integers right, int many __attribute__((unused))) {
#if defined __AVX512VNNI__
    if (many) {
        __asm__("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(left), "v"(right));
        return total;
    }
#endif
#if defined __AVX512BW__ || (defined __AVX2__ && LANES == 8)
    integers products; // both in one statement, or the compiler would gather products until it ran out of registers
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(total), "=&v"(products) : "v"(left), "v"(right));
    return total;
#elif defined __SSE2__ && LANES == 4
    return total + (integers)__builtin_ia32_pmaddwd128((short_pairs)left, (short_pairs)right);
#elif defined __aarch64__
    int16x8_t one = (int16x8_t)left, other = (int16x8_t)right;
    return total + (integers)vpaddq_s32(vmull_s16(vget_low_s16(one), vget_low_s16(other)), vmull_high_s16(one, other));
#else
    return total + ((integers)((bits)left << 16) >> 16) * ((integers)((bits)right << 16) >> 16) +
           (left >> 16) * (right >> 16);
#endif
}

// sums (tokens, PANEL) = x (tokens, 2 * pairs) @ panel.T. `tokens` must be a constant, so that the sums live in
// registers. Each pair asks for the memory at `ahead`, which moves on by `pace` bytes.
INLINE void byte_tile(int tokens, long pairs, const int8_t *panel, const int16_t *x, long stride, int32_t *sums,
                      const int8_t **ahead, long pace) {
    const int vectors = tokens <= 2 && LANES < 16 ? 4 : 2;
    const int8_t *wanted = *ahead;
    for (int first = 0; first < PANEL; first += vectors * LANES) {
        integers totals[BYTE_TOKENS * 2];
        UNROLLED
        for (int each = 0; each < tokens * vectors; each++) {
            totals[each] = (integers){0};
        }
        for (long pair = 0; pair < pairs; pair++, wanted += pace) {
            __builtin_prefetch(wanted);
            integers weights[4];
            UNROLLED
            for (int vector = 0; vector < vectors; vector++) {
                weights[vector] = load_pairs(panel + 2 * (pair * PANEL + first + vector * LANES));
            }
            UNROLLED
            for (int token = 0; token < tokens; token++) {
                integers both = *(const one_pair *)(x + token * stride + 2 * pair) + (integers){0};
                UNROLLED
                for (int vector = 0; vector < vectors; vector++) {
                    int each = token * vectors + vector;
                    totals[each] = add_pair_products(totals[each], both, weights[vector], tokens > 2);
                }
            }
        }
        UNROLLED
        for (int each = 0; each < tokens * vectors; each++) {
            *(integers *)(sums + each / vectors * PANEL + first + each % vectors * LANES) = totals[each];
        }
    }
    *ahead = wanted;
}
#endif

// The outputs from `row` to `row + PANEL`, for every token. Many tokens take several passes over the panel, and fetch
// the next one meanwhile.
static void byte_panel(const Matrix *matrix, long row, const Input *input, const Output *output) {
    long pairs = (matrix->depth + 1) / 2, stride = input->stride, rows = least(PANEL, matrix->rows - row);
    long passes = input->tokens <= 2 ? 1 : (input->tokens + BYTE_TOKENS - 1) / BYTE_TOKENS * PANEL / (2 * LANES);
    long pace = (2 * PANEL + passes - 1) / passes;
    const int8_t *panel = (const int8_t *)matrix->numbers + 2 * row * pairs;
    const int8_t *ahead = panel + (passes == 1 ? 2048 : 2 * PANEL * pairs);
    for (long first = 0, tokens; first < input->tokens; first += tokens) {
        int32_t sums[BYTE_TOKENS * PANEL];
        const int16_t *x = input->wholes + first * stride;
        long left = input->tokens - first;
        if (left >= BYTE_TOKENS) {
            byte_tile(tokens = BYTE_TOKENS, pairs, panel, x, stride, sums, &ahead, pace);
        } else if (left >= 4) {
            byte_tile(tokens = 4, pairs, panel, x, stride, sums, &ahead, pace);
        } else if (left >= 2) {
            byte_tile(tokens = 2, pairs, panel, x, stride, sums, &ahead, pace);
        } else {
            byte_tile(tokens = 1, pairs, panel, x, stride, sums, &ahead, pace);
        }
        for (long token = 0; token < tokens; token++) {
            float *out = output->values + (first + token) * output->stride + row;
            for (long at = 0; at < rows; at += LANES) {
                floats product = __builtin_convertvector(*(integers *)(sums + token * PANEL + at), floats);
                product *= load_floats(matrix->scales + row + at) * input->scales[first + token];
                product = (product + input->offsets[first + token]) * output->factor;
                if (output->bias) {
                    product += load_some(output->bias + row + at, rows - at);
                }
                if (output->adds) {
                    product += load_some(out + at, rows - at);
                }
                store_some(out + at, product, rows - at);
            }
        }
    }
}

// total + left * right. A tile fills every register of AVX2, and gcc manages that only if told which one to add to.
INLINE floats add_product(floats total, floats left, floats right) {
#if defined __FMA__
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(left), "v"(right));
    return total;
#else
    return total + left * right;
#endif
}

// LANES weights of a row, as floats.
INLINE floats load_weights(enum kind kind, const char *row, long at) {
    if (kind == FLOAT32) {
        return load_floats((const float *)row + at);
    }
    const halves_of_floats *from = (const halves_of_floats *)((const uint16_t *)row + at);
#if defined __AVX2__
    bits widened;
    __asm__("vpmovzxwd %1, %0" : "=v"(widened) : "m"(*from));
    return (floats)(widened << 16);
#elif defined __aarch64__
    return (floats)vshll_n_u16((uint16x4_t)*from, 16);
#else
    return (floats)(__builtin_convertvector(*from, bits) << 16);
#endif
}

// sums (tokens, FLOAT_ROWS) = x (tokens, depth) @ rows.T, where `depth` is a multiple of LANES. `tokens` and `kind`
// must be constants. It asks for memory as `byte_tile` does, once for each 16 weights.
INLINE void float_tile(int tokens, enum kind kind, long depth, const char *const *rows, const float *x, long stride,
                       float *sums, const char **ahead, long pace) {
    floats totals[FLOAT_TOKENS * FLOAT_ROWS], values[FLOAT_TOKENS];
    const char *wanted = *ahead;
    UNROLLED
    for (int each = 0; each < tokens * FLOAT_ROWS; each++) {
        totals[each] = all(0);
    }
    for (long at = 0; at < depth; at += LANES) {
        UNROLLED
        for (int line = 0; line < FLOAT_ROWS * LANES / 16; line++, wanted += pace) {
            __builtin_prefetch(wanted);
        }
        UNROLLED
        for (int token = 0; token < tokens; token++) {
            values[token] = load_floats(x + token * stride + at);
        }
        UNROLLED
        for (int row = 0; row < FLOAT_ROWS; row++) {
            floats weights = load_weights(kind, rows[row], at);
            UNROLLED
            for (int token = 0; token < tokens; token++) {
                int each = token * FLOAT_ROWS + row;
                totals[each] = add_product(totals[each], weights, values[token]);
            }
        }
    }
    *ahead = wanted;
    UNROLLED
    for (int each = 0; each < tokens * FLOAT_ROWS; each++) {
        sums[each] = sum_of_lanes(totals[each]);
    }
}

// The outputs from `row` to `row + FLOAT_ROWS`, for every token. Past the matrix's end, a tile repeats its last row.
static void float_rows(const Matrix *matrix, long row, const Input *input, const Output *output) {
    long row_bytes = matrix->depth * (matrix->kind == FLOAT32 ? 4 : 2), count = least(FLOAT_ROWS, matrix->rows - row);
    long depth = matrix->depth / LANES * LANES, stride = input->stride;
    long passes = (input->tokens + FLOAT_TOKENS - 1) / FLOAT_TOKENS;
    long pace = ((matrix->kind == FLOAT32 ? 64 : 32) + passes - 1) / passes;
    const char *rows[FLOAT_ROWS], *ahead = (const char *)matrix->numbers + (row + FLOAT_ROWS) * row_bytes;
    for (long each = 0; each < FLOAT_ROWS; each++) {
        rows[each] = (const char *)matrix->numbers + (row + least(each, count - 1)) * row_bytes;
    }
    for (long first = 0, tokens; first < input->tokens; first += tokens) {
        float sums[FLOAT_TOKENS * FLOAT_ROWS];
        const float *x = input->values + first * stride;
        tokens = input->tokens - first >= FLOAT_TOKENS ? FLOAT_TOKENS : 1;
        if (matrix->kind == FLOAT32 && tokens > 1) {
            float_tile(FLOAT_TOKENS, FLOAT32, depth, rows, x, stride, sums, &ahead, pace);
        } else if (matrix->kind == FLOAT32) {
            float_tile(1, FLOAT32, depth, rows, x, stride, sums, &ahead, pace);
        } else if (tokens > 1) {
            float_tile(FLOAT_TOKENS, BFLOAT16, depth, rows, x, stride, sums, &ahead, pace);
        } else {
            float_tile(1, BFLOAT16, depth, rows, x, stride, sums, &ahead, pace);
        }
        for (long token = 0; token < tokens; token++) {
            float *out = output->values + (first + token) * output->stride + row;
            for (long each = 0; each < count; each++) {
                float sum = sums[token * FLOAT_ROWS + each];
                for (long at = depth; at < matrix->depth; at++) {
                    sum += weight_at(matrix, row + each, at) * x[token * stride + at];
                }
                sum = sum * output->factor + (output->bias ? output->bias[row + each] : 0);
                out[each] = output->adds ? out[each] + sum : sum;
            }
        }
    }
}

// output (tokens, rows) from input (tokens, depth) @ matrix.T. Every thread must call it, and none waits for the
// others.
static void multiply_shared(const Matrix *matrix, const Input *input, Output output) {
    long step = matrix->kind == INT8 ? PANEL : FLOAT_ROWS;
#pragma omp for schedule(static) nowait
    for (long row = 0; row < matrix->rows; row += step) {
        (matrix->kind == INT8 ? byte_panel : float_rows)(matrix, row, input, &output);
    }
}
