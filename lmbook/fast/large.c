// Products in fp32: any sizes, either matrix transposed, and weights that may be bf16.
//
// Few matrices fit in a core's cache, so they are taken a slab at a time. A slab of the right-hand matrix is
// copied into panels, which is when bf16 is widened, and then stays in the cache while every row on the left passes it.
// Threads share out the result, and each number is summed in the same order however many of them there are.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "multiply.h"

#if !BF16
#ifdef _OPENMP
int omp_get_max_threads(void);
#else
#define omp_get_max_threads() 1
#endif

enum {
    PANEL = 2 * LANES,          // columns in a tile
    SLAB_DEPTH = 160,           // a slab is at most this deep
    SLAB_WIDTH = 288,           // and this wide, to fit a core's second cache
    STRIP_ROWS = 8 * TILE_ROWS, // rows of the left-hand matrix that are copied at once, if it is transposed
};

// A matrix with a step of 1 along its rows or along its columns.
struct matrix {
    const void *numbers;
    long row_step;
    long column_step;
    long is_bf16;
};

// One number of it, given its `offset`. `is_bf16` must be a constant, so that the test leaves the callers' loops.
INLINE float number_at(const void *numbers, long offset, int is_bf16) {
    union {
        uint32_t bits;
        float number;
    } wide = {is_bf16 ? (uint32_t)((const uint16_t *)numbers)[offset] << 16 : ((const uint32_t *)numbers)[offset]};
    return wide.number;
}

// Copy (depth, count) numbers into panels (count / side rounded up, depth, side), filling the last out with zeros. They
// start at `first`, with `along` between steps of the depth and `across` between neighbours. One of those two is 1.
INLINE void pack(const void *restrict from, int is_bf16, long first, long along, long across, long depth, long count,
                 int side, float *restrict panels) {
    long whole = count / side * side;
    for (long step = 0; across == 1 && step < depth; step++) {
        for (long place = 0; place < whole; place += side) {
            for (int lane = 0; lane < side; lane++) {
                panels[place * depth + step * side + lane] =
                    number_at(from, first + step * along + place + lane, is_bf16);
            }
        }
    }
    for (long place = 0; across != 1 && place < whole; place += side) {
        for (long step = 0; step < depth; step++) {
#pragma GCC unroll 32
            for (int lane = 0; lane < side; lane++) {
                panels[place * depth + step * side + lane] =
                    number_at(from, first + step + (place + lane) * across, is_bf16);
            }
        }
    }
    for (long step = 0; whole < count && step < depth; step++) {
        for (int lane = 0; lane < side; lane++) {
            long offset = first + step * along + (whole + lane) * across;
            panels[whole * depth + step * side + lane] = whole + lane < count ? number_at(from, offset, is_bf16) : 0;
        }
    }
}

// One tile's rows of the result, across a whole slab. Only the first `rows` and `columns` of it exist.
static void sweep(long rows, long columns, long depth, const float *left, long left_stride, long left_step,
                  const float *slab, float *out, long out_stride, int add) {
    for (long column = 0; column < columns; column += PANEL) {
        float edge[TILE_ROWS * PANEL];
        int is_whole = rows >= TILE_ROWS && column + PANEL <= columns;
        for (int row = 0; is_whole && row < TILE_ROWS; row++) {
            __builtin_prefetch(out + row * out_stride + column, 1);
            __builtin_prefetch(out + row * out_stride + column + PANEL - 1, 1);
        }
        multiply_tile(TILE_ROWS, depth, left, left_stride, left_step, slab + column * depth, PANEL,
                      is_whole ? out + column : edge, 0, is_whole ? out_stride : PANEL,
                      is_whole && add ? ADD_TO_FLOATS : SET_FLOATS);
        for (long row = 0; !is_whole && row < smaller(rows, TILE_ROWS); row++) {
            for (long lane = 0; lane < smaller(PANEL, columns - column); lane++) {
                float *place = out + row * out_stride + column + lane;
                *place = edge[row * PANEL + lane] + (add ? *place : 0);
            }
        }
    }
}

// Write or add `rows` rows of the result, from the numbers of `left` that start at `first` and a `slab`.
static void pass_slab(long rows, long columns, long depth, struct matrix left, long first, const float *slab,
                      float *strip, float *out, long out_stride, int add) {
    long row = 0;
    for (; left.column_step == 1 && row + TILE_ROWS <= rows; row += TILE_ROWS) { // these need no copy
        const float *numbers = (const float *)left.numbers + first + row * left.row_step;
        sweep(TILE_ROWS, columns, depth, numbers, left.row_step, 1, slab, out + row * out_stride, out_stride, add);
    }
    for (; row < rows; row += STRIP_ROWS) {
        long count = smaller(STRIP_ROWS, rows - row);
        pack(left.numbers, 0, first + row * left.row_step, left.column_step, left.row_step, depth, count, TILE_ROWS,
             strip);
        for (long tile = 0; tile < count; tile += TILE_ROWS) {
            sweep(count - tile, columns, depth, strip + tile * depth, 1, TILE_ROWS, slab,
                  out + (row + tile) * out_stride, out_stride, add);
        }
    }
}

// How large each of `parts` of `total` is, in whole `unit`s.
INLINE long share_of(long total, long parts, long unit) {
    return ((total + parts - 1) / parts + unit - 1) / unit * unit;
}

// out (rows, columns) = left (rows, depth) @ right (depth, columns), or += if `add`. No size is 0. Each matrix comes
// with its steps from row to row and from column to column.
void large_product(long rows, long depth, long columns, long add, const float *left_numbers, long left_row_step,
                   long left_column_step, const void *right, long right_row_step, long right_column_step,
                   long right_is_bf16, float *out, long out_stride) {
    struct matrix left = {left_numbers, left_row_step, left_column_step, 0};
    long threads = omp_get_max_threads();
    long across = (columns + SLAB_WIDTH - 1) / SLAB_WIDTH;
    // With many tokens and a small weight, each thread keeps to the rows that it had in the last kernel, and that are
    // still in its cache. Otherwise threads share out the columns if they can, so that no slab is copied twice.
    int by_rows = rows >= 256 * threads && depth * columns <= 1 << 19 && left_column_step == 1;
    if (!by_rows && columns >= 96 * threads) {
        across = share_of(across, 1, threads);
    }
    long down = by_rows || across % threads ? threads : 1;
    long width = share_of(columns, across, PANEL);
    long height = share_of(rows, down, TILE_ROWS);
    long thickness = share_of(depth, (depth + SLAB_DEPTH - 1) / SLAB_DEPTH, 1);
#pragma omp parallel
    {
        float *slab = aligned_alloc(64, SLAB_DEPTH * (SLAB_WIDTH + STRIP_ROWS) * sizeof(float));
        if (slab == NULL) {
            perror("lmbook's multiplication kernel");
            abort();
        }
#pragma omp for collapse(2) schedule(static)
        for (long row = 0; row < rows; row += height) {
            for (long column = 0; column < columns; column += width) {
                for (long done = 0; done < depth; done += thickness) {
                    long deep = smaller(thickness, depth - done);
                    long wide = smaller(width, columns - column);
                    long first = done * right_row_step + column * right_column_step;
                    if (right_is_bf16) {
                        pack(right, 1, first, right_row_step, right_column_step, deep, wide, PANEL, slab);
                    } else {
                        pack(right, 0, first, right_row_step, right_column_step, deep, wide, PANEL, slab);
                    }
                    pass_slab(smaller(height, rows - row), wide, deep, left,
                              row * left.row_step + done * left.column_step, slab, slab + SLAB_DEPTH * SLAB_WIDTH,
                              out + row * out_stride + column, out_stride, add || done);
                }
            }
        }
        free(slab);
    }
}
#endif
