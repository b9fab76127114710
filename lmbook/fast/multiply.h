// Matrix multiplication on one thread, for the linear layers and for attention.
//
// Every fast multiplication has the same heart. It keeps a tile of the result in the processor's registers, here a few
// rows of two vectors each, and sweeps along the shared dimension, the depth, adding products to it. Each number that
// is fetched is used several times, and nothing is written until the tile is done.
//
// With bf16, one instruction multiplies pairs of numbers and adds both products, so it does twice the work. To serve
// both precisions we count in 32-bit words, which hold one float, or two bf16s that are neighbours along the depth.
// `pack_rows` and `pack_columns` lay a matrix out that way.
#pragma once

#include "vectors.h"

// A function that is too long to merge into its callers, and that not every file has a use for.
#define OUT_OF_LINE static __attribute__((unused))

typedef float word;

enum {
    PER_WORD = sizeof(word) / sizeof(real),
    BLOCK = 32,                     // the sides of every product are multiples of this
    TILE_ROWS = LANES == 8 ? 6 : 8, // AVX2 has 16 registers, where AVX-512 and NEON have 32
};

// What to do with a product.
enum output {
    SET_FLOATS,
    ADD_TO_FLOATS,
    SET_REALS,
};

// The smaller of two sizes.
INLINE long smaller(long first, long second) {
    return first < second ? first : second;
}

// total + left * right, where each lane of `left` and of `right` is a word.
INLINE floats add_products(floats total, floats left, floats right) {
#if BF16 && defined __AVX512BF16__
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(left), "v"(right));
    return total;
#elif BF16
    total += (floats)((bits)left << 16) * (floats)((bits)right << 16);
    return total + (floats)((bits)left & 0xffff0000) * (floats)((bits)right & 0xffff0000);
#else
    return total + left * right;
#endif
}

// One tile (rows, 2 * LANES) of `multiply`, which starts `offset` numbers into `out`. `rows` must be a constant of at
// most TILE_ROWS: the loops over it are then unrolled, and the sums live in registers.
INLINE void multiply_tile(int rows, long depth, const word *left, long left_stride, long left_step, const word *right,
                          long right_stride, void *out, long offset, long out_stride, enum output output) {
    floats sums[TILE_ROWS][2];
    UNROLLED
    for (int row = 0; row < rows; row++) {
        sums[row][0] = all(0);
        sums[row][1] = all(0);
    }

#if LANES == 8 // so small a tile feels the loop's own counting
#pragma GCC unroll 4
#endif
    for (long done = 0; done < depth; done += PER_WORD) {
        UNROLLED
        for (int row = 0; row < rows; row++) {
            floats factor = all(left[row * left_stride]);
            sums[row][0] = add_products(sums[row][0], factor, load_floats(right));
            sums[row][1] = add_products(sums[row][1], factor, load_floats(right + LANES));
        }
        left += left_step;
        right += right_stride;
    }

    float *out_floats = (float *)out + offset;
    real *out_reals = (real *)out + offset;
    if (output == ADD_TO_FLOATS) {
        UNROLLED
        for (int row = 0; row < rows; row++) {
            sums[row][0] += load_floats(out_floats + row * out_stride);
            sums[row][1] += load_floats(out_floats + row * out_stride + LANES);
        }
    }
    if (output == SET_REALS) {
        UNROLLED
        for (int row = 0; row < rows; row++) {
            store(out_reals + row * out_stride, sums[row][0]);
            store(out_reals + row * out_stride + LANES, sums[row][1]);
        }
    } else {
        UNROLLED
        for (int row = 0; row < rows; row++) {
            store_floats(out_floats + row * out_stride, sums[row][0]);
            store_floats(out_floats + row * out_stride + LANES, sums[row][1]);
        }
    }
}

// AVX2's unrolled tiles are too much code to copy into every caller.
#if LANES == 8
#define INLINE_IF_SHORT OUT_OF_LINE
#else
#define INLINE_IF_SHORT INLINE
#endif

// out (rows, columns) = left (rows, depth) @ right (depth, columns). `rows` and `columns` are multiples of BLOCK.
//
//   left   words, with rows `left_stride` apart and steps along the depth `left_step` apart. A plain matrix of reals
//          has a step of 1. For the transpose of what `pack_rows` wrote, the stride is 1.
//   right  words from `pack_rows` or `pack_columns`, with steps along the depth `right_stride` apart
//   out    floats or reals, as `output` says, with rows `out_stride` apart
INLINE_IF_SHORT void multiply(long rows, long columns, long depth, const void *left, long left_stride, long left_step,
                              const word *right, long right_stride, void *out, long out_stride, enum output output) {
    // Six does not divide a block, so there tiles of six take 24 rows of every 32, and tiles of four take the rest.
    long rows_in_full_tiles = TILE_ROWS == 6 ? rows / BLOCK * 24 : rows;
    const word *words = left;
    for (long column = 0; column < columns; column += 2 * LANES) {
        long row = 0;
        for (; row < rows_in_full_tiles; row += TILE_ROWS) {
            multiply_tile(TILE_ROWS, depth, words + row * left_stride, left_stride, left_step, right + column,
                          right_stride, out, row * out_stride + column, out_stride, output);
        }
        for (; TILE_ROWS == 6 && row < rows; row += 4) {
            multiply_tile(4, depth, words + row * left_stride, left_stride, left_step, right + column, right_stride,
                          out, row * out_stride + column, out_stride, output);
        }
    }
}

// Lay out a matrix whose rows are the depth. In fp32 this is a copy; in bf16 it interleaves each two rows.
//
//   from  (rows, columns)             with rows `from_stride` apart
//   to    (rows / PER_WORD, columns)  written, with rows `to_stride` apart
INLINE void pack_rows(long rows, long columns, const real *from, long from_stride, word *to, long to_stride) {
    for (long row = 0; row < rows; row += PER_WORD) {
        for (long column = 0; column < columns; column += LANES) {
            bits words = (bits)load(from + row * from_stride + column);
            if (BF16) {
                words = (words >> 16) | (bits)load(from + (row + 1) * from_stride + column);
            }
            store_floats(to + row / PER_WORD * to_stride + column, (floats)words);
        }
    }
}

// Lay out a matrix whose columns are the depth, by transposing its words. It takes eight rows at a time, so that both
// the reading and the writing stay within a few cache lines.
//
//   from  (rows, columns)             `rows` is a multiple of 8
//   to    (columns / PER_WORD, rows)  written, with rows `to_stride` apart
OUT_OF_LINE void pack_columns(long rows, long columns, const real *from, word *to, long to_stride) {
    const word *words = (const word *)from;
    long words_per_row = columns / PER_WORD;
    for (long first = 0; first < rows; first += 8) {
        for (long column = 0; column < words_per_row; column++) {
#pragma GCC unroll 8
            for (long row = first; row < first + 8; row++) {
                to[column * to_stride + row] = words[row * words_per_row + column];
            }
        }
    }
}
