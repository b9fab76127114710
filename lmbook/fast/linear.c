// The three products of a linear layer in bf16: x @ weight.T going forward, and going back d_out @ weight for the
// input's gradient and d_out.T @ x for the weight's.
//
// Each first copies the right-hand matrix into panels BLOCK columns wide, so that a tile reads memory in a straight
// line. Threads then share out blocks of the result, and no two ever add to the same number. All sizes are multiples
// of BLOCK.
#include "multiply.h"

enum {
    ROWS_PER_SUM = 1024, // `summed_products` gives one result for so many rows
    ROWS_PER_PASS = 128, // and takes so many at a time,
    PATCH = 256,         // for a square of the result with this side, so that all of it stays in the cache
};

// Whether our products, these in bf16 and that of large.c in fp32, are faster than PyTorch's library on this kind of
// processor. Intel's newest are left out: they have circuits for whole matrices, which only the library can use.
int beats_library(void) {
#if (defined __AVX512BF16__ && !defined __AMX_BF16__) || defined __znver2__ || defined __znver3__
    return 1;
#else
    return 0;
#endif
}

#if BF16
// Cut a matrix whose rows are the depth into panels.
//
//   from    (rows, columns)                            with rows `from_stride` apart
//   panels  (columns / BLOCK, rows / PER_WORD, BLOCK)  written
static void pack_panels(long rows, long columns, const real *from, long from_stride, word *panels) {
    for (long row = 0; row < rows; row += BLOCK) {
        for (long column = 0; column < columns; column += BLOCK) {
            word *to = panels + (column * rows + row * BLOCK) / PER_WORD;
            pack_rows(BLOCK, BLOCK, from + row * from_stride + column, from_stride, to, BLOCK);
        }
    }
}

// out = x @ weight, or x @ weight.T if `flipped`.
//
//   x       (rows, depth)
//   weight  (depth, columns), or (columns, depth) if `flipped`
//   panels  room for a copy of `weight`
//   out     (rows, columns)  written
void times(long rows, long depth, long columns, long flipped, const real *x, const real *weight, word *panels,
           real *out) {
#pragma omp parallel
    {
#pragma omp for
        for (long column = 0; column < columns; column += BLOCK) {
            word *panel = panels + column * depth / PER_WORD;
            if (flipped) {
                pack_columns(BLOCK, depth, weight + column * depth, panel, BLOCK);
            } else {
                pack_panels(depth, BLOCK, weight + column, columns, panel);
            }
        }
#pragma omp for schedule(guided)
        for (long row = 0; row < rows; row += BLOCK) {
            for (long column = 0; column < columns; column += BLOCK) {
                const word *panel = panels + column * depth / PER_WORD;
                multiply(BLOCK, BLOCK, depth, x + row * depth, depth / PER_WORD, 1, panel, BLOCK,
                         out + row * columns + column, columns, SET_REALS);
            }
        }
    }
}

// patch (height, width) = left.T @ right, from the panels of left (depth, height) and of right (depth, width).
INLINE void multiply_panels(long height, long width, long depth, const word *left, const word *right, float *patch,
                            long patch_stride, enum output output) {
    for (long row = 0; row < height; row += BLOCK) {
        for (long column = 0; column < width; column += BLOCK) {
            multiply(BLOCK, BLOCK, depth, left + row * depth / PER_WORD, 1, BLOCK, right + column * depth / PER_WORD,
                     BLOCK, patch + row * patch_stride + column, patch_stride, output);
        }
    }
}

// d_out.T @ x, in parts that the caller adds up. A weight has few patches, and the parts give every thread work
// without making the order of the additions depend on the threads.
//
//   d_out  (rows, outputs)
//   x      (rows, inputs)
//   parts  (rows / ROWS_PER_SUM rounded up, outputs, inputs)  written
void summed_products(long rows, long outputs, long inputs, const real *d_out, const real *x, float *parts) {
#pragma omp parallel for collapse(3) schedule(dynamic)
    for (long top = 0; top < outputs; top += PATCH) {
        for (long side = 0; side < inputs; side += PATCH) {
            for (long first = 0; first < rows; first += ROWS_PER_SUM) {
                _Alignas(64) word left[ROWS_PER_PASS * PATCH / PER_WORD];
                _Alignas(64) word right[ROWS_PER_PASS * PATCH / PER_WORD];
                long height = smaller(PATCH, outputs - top);
                long width = smaller(PATCH, inputs - side);
                float *patch = parts + (first / ROWS_PER_SUM * outputs + top) * inputs + side;
                for (long row = first; row < smaller(first + ROWS_PER_SUM, rows); row += ROWS_PER_PASS) {
                    long depth = smaller(ROWS_PER_PASS, rows - row);
                    enum output output = row > first ? ADD_TO_FLOATS : SET_FLOATS;
                    pack_panels(depth, height, d_out + row * outputs + top, outputs, left);
                    pack_panels(depth, width, x + row * inputs + side, inputs, right);
                    multiply_panels(height, width, depth, left, right, patch, inputs, output);
                }
            }
        }
    }
}
#endif
