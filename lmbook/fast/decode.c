// One whole step of writing: from the newest tokens of some rows to their next logits, through every layer.
//
// A step for one token is a few hundred small operations, and asking PyTorch for each would take longer than doing
// them. Here the threads start once, share out each stage, and wait for each other between stages. The structures are
// filled in by `infer/native`, which has the same ones.
#include <stdlib.h>

#include "decode_multiply.h"

enum {
    PAGE = 32, // tokens in one page of the cache
    WIDEST_HEAD = 256,
    MOST_LOOKS = 24, // that one thread takes at once
};

enum activation {
    SWIGLU,
    TANH_GELU,
    EXACT_GELU,
};

// x @ weight.T + bias + strength * x @ lora_a.T @ lora_b.T. Whatever is absent has no rows, or is null.
typedef struct {
    Matrix weight;
    const float *bias;
    Matrix lora_a, lora_b;
    double strength;
} Linear;

// LayerNorm if it has a bias, RMSNorm if it has only a gain, and otherwise nothing.
typedef struct {
    const float *gain, *bias;
    double epsilon;
} Norm;

// The outputs of `qkv`, and those of `up`, lie side by side, so one matrix may do the work of several. A token sees the
// last `window` tokens, or all if that is 0.
typedef struct {
    Norm attention_norm, q_norm, k_norm, mlp_norm;
    Linear qkv[3], out, up[2], down;
    long window;
} Layer;

// Without `positions`, each pair of a head's numbers turns at its own speed. `rank` is the largest of any adapter, and
// `rounds` says whether any matrix is of bytes.
typedef struct {
    long depth, width, heads, kv_heads, head_width, mlp_width, activation, rank, rounds;
    Matrix embedding, positions;
    const float *speeds;
    double turn_gain;
    const Layer *layers;
    Norm norm;
    Linear head;
} Model;

// A token to read. `pages` are its row's, each (depth, kv_heads, 2, PAGE * head_width rounded up to 16): the keys with
// one token in each column, so that a vector holds several tokens, and then the values with one in each row. `slot` is
// its row of the logits, or -1 if nobody wants them.
typedef struct {
    int64_t id, position;
    float *const *pages;
    int64_t slot;
} Token;

// The working memory of a step, with a row for each token.
typedef struct {
    const Model *model;
    const Token *tokens;
    long count;
    float *stream, *wide, *turns; // the residual stream; what `qkv` or `up` gives; cosines and then sines
    long wide_stride;
    Input input, low; // what the next matrix multiplies, and what is between an adapter's two
} Work;

// `size`, rounded up to whole vectors on any processor.
INLINE long padded(long size) {
    return (size + 15) / 16 * 16;
}

// to (width) = from, normalised. They may be the same.
static void normalise(const Norm *norm, long width, const float *from, float *to) {
    floats sums = all(0), squares = all(0);
    for (long at = 0; norm->bias && at < width; at += LANES) {
        sums += load_some(from + at, width - at);
    }
    float mean = sum_of_lanes(sums) / width;
    for (long at = 0; at < width; at += LANES) {
        floats centred = pick(counting_from(at) < (int32_t)width, load_some(from + at, width - at) - mean, all(0));
        squares += centred * centred;
    }
    float scale = 1 / __builtin_sqrtf(sum_of_lanes(squares) / width + (float)norm->epsilon);
    for (long at = 0; at < width; at += LANES) {
        floats result = (load_some(from + at, width - at) - mean) * scale * load_some(norm->gain + at, width - at);
        if (norm->bias) {
            result += load_some(norm->bias + at, width - at);
        }
        store_some(to + at, result, width - at);
    }
}

// Make the normalised stream the input of `next`. With `wanted`, only the tokens that have a slot, each in its slot.
static void take_stream(const Work *work, const Norm *norm, const Linear *next, int wanted) {
    long width = work->model->width;
#pragma omp for schedule(static)
    for (long token = 0; token < work->count; token++) {
        long place = wanted ? work->tokens[token].slot : token;
        if (place >= 0) {
            normalise(norm, width, work->stream + token * width, work->input.values + place * work->input.stride);
            if (work->model->rounds) {
                round_token(&work->input, place, &next->weight);
            }
        }
    }
}

// Multiply the first `tokens` of the input by `count` layers, and lay the results side by side in `out`.
static void project(const Work *work, long tokens, const Linear *linears, int count, float *out, long stride,
                    int adds) {
    Input input = work->input, low = work->low;
    input.tokens = low.tokens = tokens;
    for (const Linear *linear = linears; linear < linears + count; out += linear++->weight.rows) {
        multiply_shared(&linear->weight, &input, (Output){out, stride, linear->bias, 1, adds});
        if (linear->lora_a.rows) {
            multiply_shared(&linear->lora_a, &input, (Output){low.values, low.stride, 0, 1, 0});
#pragma omp barrier
            multiply_shared(&linear->lora_b, &low, (Output){out, stride, 0, (float)linear->strength, 1});
#pragma omp barrier
        }
    }
#pragma omp barrier
}

// Where a page keeps the keys of one head of one layer. Its values follow them.
INLINE float *keys_in(const Model *model, float *page, long layer, long kv_head) {
    return page + (layer * model->kv_heads + kv_head) * 2 * PAGE * padded(model->head_width);
}

// Normalise and turn one token's queries and keys where they lie, and put its keys and values in the cache.
static void remember(const Work *work, long layer, long token) {
    const Model *model = work->model;
    const Token *own = work->tokens + token;
    long size = model->head_width, half = size / 2, place = own->position % PAGE;
    const float *turns = work->turns + token * size;
    for (long head = 0; head < model->heads + model->kv_heads; head++) {
        float *x = work->wide + token * work->wide_stride + head * size;
        const Norm *norm = head < model->heads ? &model->layers[layer].q_norm : &model->layers[layer].k_norm;
        if (norm->gain) {
            normalise(norm, size, x, x);
        }
        for (long at = 0; model->speeds && at < half; at += LANES) {
            floats across = load_some(x + at, half - at), up = load_some(x + half + at, half - at);
            floats cosine = load_some(turns + at, half - at), sine = load_some(turns + half + at, half - at);
            store_some(x + at, across * cosine - up * sine, half - at);
            store_some(x + half + at, up * cosine + across * sine, half - at);
        }
        if (head >= model->heads) {
            float *keys = keys_in(model, own->pages[own->position / PAGE], layer, head - model->heads);
            for (long at = 0; at < size; at++) {
                keys[at * PAGE + place] = x[at];
            }
            __builtin_memcpy(keys + (PAGE + place) * padded(size), x + model->kv_heads * size, size * sizeof(float));
        }
    }
}

// blend = fade * blend + shares @ values, for `vectors` of its vectors (a constant) and the tokens `first` to `last`.
INLINE void blend_values(int vectors, float *blend, float fade, const float *shares, const float *values, long stride,
                         long first, long last) {
    floats sums[8];
    UNROLLED
    for (int vector = 0; vector < vectors; vector++) {
        sums[vector] = load_floats(blend + vector * LANES) * fade;
    }
    for (long token = first; token <= last; token++) {
        UNROLLED
        for (int vector = 0; vector < vectors; vector++) {
            sums[vector] += shares[token] * load_floats(values + token * stride + vector * LANES);
        }
    }
    UNROLLED
    for (int vector = 0; vector < vectors; vector++) {
        store_floats(blend + vector * LANES, sums[vector]);
    }
}

// One head's attention for one token, part of the way through its pages. It sees the positions `start` to `end`.
typedef struct {
    _Alignas(64) float query[WIDEST_HEAD], blend[WIDEST_HEAD], total[16];
    float highest, *out;
    float *const *pages;
    long kv_head, start, end;
} Look;

// Add one page to a look. On meeting a higher score it fades what it has so far, so the softmax needs no second pass.
static void look_at_page(const Model *model, long layer, long page, Look *look) {
    enum {
        VECTORS = PAGE / LANES,
        SPLIT = 8 / VECTORS, // eight sums at once keep the multipliers busy
    };
    long stride = padded(model->head_width);
    long first = look->start > page * PAGE ? look->start - page * PAGE : 0;
    long last = least(PAGE - 1, look->end - page * PAGE);
    const float *keys = keys_in(model, look->pages[page], layer, look->kv_head), *values = keys + PAGE * stride;
    floats sums[8], best = all(look->highest);
    UNROLLED
    for (int each = 0; each < 8; each++) {
        sums[each] = all(0);
    }
    for (long at = 0; at < stride; at += SPLIT) {
        UNROLLED
        for (int each = 0; each < 8; each++) {
            sums[each] += look->query[at + each / VECTORS] * load_floats(keys + at * PAGE + each * LANES);
        }
    }
    UNROLLED
    for (int each = VECTORS; each < 8; each++) {
        sums[each % VECTORS] += sums[each];
    }
    UNROLLED
    for (int each = 0; each < VECTORS; each++) {
        integers places = counting_from(each * LANES);
        sums[each] = pick((places >= (int32_t)first) & (places <= (int32_t)last), sums[each], all(IMPOSSIBLE));
        best = larger(sums[each], best);
    }
    float shares[PAGE], highest = largest_lane(best), fade = exponential(all(look->highest - highest))[0];
    floats total = load_floats(look->total) * fade;
    UNROLLED
    for (int each = 0; each < VECTORS; each++) {
        floats share = exponential(sums[each] - highest);
        store_floats(shares + each * LANES, share);
        total += share;
    }
    store_floats(look->total, total);
    look->highest = highest;
    long at = 0;
    for (; at + 64 <= stride && LANES >= 8; at += 64) {
        blend_values(LANES >= 8 ? 64 / LANES : 1, look->blend + at, fade, shares, values + at, stride, first, last);
    }
    for (; at < stride; at += 16) {
        blend_values(16 / LANES, look->blend + at, fade, shares, values + at, stride, first, last);
    }
}

// Attention for `count` looks, from number `first` on, written to the input. Looks are numbered so that neighbours use
// the same keys and values, and they go through the pages together, so that each page is fetched once for all of them.
static void attend_looks(const Work *work, long layer, long first, long count) {
    const Model *model = work->model;
    long size = model->head_width, group = model->heads / model->kv_heads, window = model->layers[layer].window,
         end = 0;
    Look looks[MOST_LOOKS];
    for (long each = 0; each < count; each++) {
        Look *look = looks + each;
        look->kv_head = (first + each) / group / work->count;
        long token = (first + each) / group % work->count, head = look->kv_head * group + (first + each) % group;
        look->pages = work->tokens[token].pages;
        look->end = work->tokens[token].position;
        look->start = window && look->end >= window ? look->end - window + 1 : 0;
        look->out = work->input.values + token * work->input.stride + head * size;
        look->highest = IMPOSSIBLE;
        store_floats(look->total, all(0));
        for (long at = 0; at < padded(size); at += LANES) {
            floats some = load_floats(work->wide + token * work->wide_stride + head * size + at); // the keys follow
            some *= 1 / __builtin_sqrtf(size);
            store_floats(look->query + at, pick(counting_from(at) < (int32_t)size, some, all(0)));
            store_floats(look->blend + at, all(0));
        }
        end = look->end > end ? look->end : end;
    }
    for (long page = 0; page <= end / PAGE; page++) {
        for (Look *look = looks; look < looks + count; look++) {
            if (look->start / PAGE <= page && page <= look->end / PAGE) {
                look_at_page(model, layer, page, look);
            }
        }
    }
    for (Look *look = looks; look < looks + count; look++) {
        float scale = 1 / sum_of_lanes(load_floats(look->total));
        for (long at = 0; at < size; at += LANES) {
            store_some(look->out + at, load_floats(look->blend + at) * scale, size - at);
        }
    }
}

// The middle of the MLP for one token, from `wide` to the input of `down`.
static void activate(const Work *work, long token, const Linear *down) {
    long width = work->model->mlp_width, activation = work->model->activation;
    const float *from = work->wide + token * work->wide_stride;
    float *to = work->input.values + token * work->input.stride;
    for (long at = 0; activation != EXACT_GELU && at < width; at += LANES) {
        floats x = load_some(from + at, width - at);
        if (activation == SWIGLU) {
            store_floats(to + at, x * sigmoid(x) * load_some(from + width + at, width - at));
        } else { // with the tanh written as a sigmoid
            store_floats(to + at, x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)));
        }
    }
    for (long at = 0; activation == EXACT_GELU && at < width; at++) {
        to[at] = 0.5f * from[at] * (1 + __builtin_erff(from[at] * 0.70710678f));
    }
    if (work->model->rounds) {
        round_token(&work->input, token, &down->weight);
    }
}

// Start one token's stream, and work out its turns.
static void embed(const Work *work, long token) {
    const Model *model = work->model;
    const Token *own = work->tokens + token;
    for (long at = 0; at < model->width; at++) {
        float place = model->positions.rows ? weight_at(&model->positions, own->position, at) : 0;
        work->stream[token * model->width + at] = weight_at(&model->embedding, own->id, at) + place;
    }
    float *turns = work->turns + token * model->head_width;
    for (long at = 0, half = model->head_width / 2; model->speeds && at < half; at++) {
        turns[at] = __builtin_cosf(own->position * model->speeds[at]) * (float)model->turn_gain;
        turns[half + at] = __builtin_sinf(own->position * model->speeds[at]) * (float)model->turn_gain;
    }
}

// One layer, for all tokens. Every thread calls it.
static void run_layer(const Work *work, long index, long threads) {
    const Model *model = work->model;
    const Layer *layer = model->layers + index;
    long count = work->count, heads = model->heads;
    long looks = count * heads, together = least(MOST_LOOKS, (looks + threads - 1) / threads);

    take_stream(work, &layer->attention_norm, layer->qkv, 0);
    project(work, count, layer->qkv, 3, work->wide, work->wide_stride, 0);
#pragma omp for schedule(static)
    for (long token = 0; token < count; token++) {
        remember(work, index, token);
    }
#pragma omp for schedule(static, 1)
    for (long first = 0; first < looks; first += together) {
        attend_looks(work, index, first, least(together, looks - first));
    }
    if (model->rounds) {
#pragma omp for schedule(static)
        for (long token = 0; token < count; token++) {
            round_token(&work->input, token, &layer->out.weight);
        }
    }
    project(work, count, &layer->out, 1, work->stream, model->width, 1);

    take_stream(work, &layer->mlp_norm, layer->up, 0);
    project(work, count, layer->up, 2, work->wide, work->wide_stride, 0);
#pragma omp for schedule(static)
    for (long token = 0; token < count; token++) {
        activate(work, token, &layer->down);
    }
    project(work, count, &layer->down, 1, work->stream, model->width, 1);
}

// Read `count` tokens, of any rows but each row's in order, and write the logits (slots, head's rows) of those that
// have a slot. Slots count from 0. Returns 0 if there is no memory to work in.
int decode(const Model *model, long threads, long count, const Token *tokens, float *logits) {
    long attention = (model->heads + 2 * model->kv_heads) * model->head_width, slots = 0;
    long wide = padded(attention > 2 * model->mlp_width ? attention : 2 * model->mlp_width) + 16;
    long stride = model->heads * model->head_width, rank = padded(model->rank);
    stride = stride > model->width ? stride : model->width;
    stride = padded(stride > model->mlp_width ? stride : model->mlp_width) | 16; // no power of two: caches hate those
    long each = 2 * stride + wide + rank + padded(model->width + model->head_width + 2);
    float *memory = aligned_alloc(64, count * each * sizeof(float));
    if (!memory) {
        return 0;
    }
    Work work = {.model = model, .tokens = tokens, .count = count, .wide_stride = wide};
    float *scales = memory + count * (each - 2);
    work.input = (Input){count, stride, memory, (int16_t *)(memory + count * stride), scales, scales + count};
    work.wide = memory + 2 * count * stride;
    work.low = (Input){count, rank, work.wide + count * wide, 0, 0, 0};
    work.stream = work.low.values + count * rank;
    work.turns = work.stream + count * model->width;
    for (long token = 0; token < count; token++) {
        slots += tokens[token].slot >= 0;
    }
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (long token = 0; token < count; token++) {
            embed(&work, token);
        }
        for (long layer = 0; layer < model->depth; layer++) {
            run_layer(&work, layer, threads);
        }
        if (slots) {
            take_stream(&work, &model->norm, &model->head, 1);
            project(&work, slots, &model->head, 1, logits, model->head.weight.rows, 0);
        }
    }
    free(memory);
    return 1;
}

// out (count, rows) = x (count, depth) @ matrix.T, for a matrix of bytes in a model that PyTorch runs. It takes a
// cacheful of tokens at a time. Returns 0 if there is no memory to work in.
int times_bytes(const Matrix *matrix, long threads __attribute__((unused)), long count, const float *x, float *out) {
    enum {
        MOST = 96
    };
    long stride = padded(matrix->depth) | 16;
    float scales[MOST], offsets[MOST], *memory = aligned_alloc(64, 2 * least(count, MOST) * stride * sizeof(float));
    if (!memory) {
        return 0;
    }
#pragma omp parallel num_threads(threads)
    for (long first = 0; first < count; first += MOST) {
        long tokens = least(MOST, count - first);
        Input input = {tokens, stride, memory, (int16_t *)(memory + tokens * stride), scales, offsets};
#pragma omp for schedule(static)
        for (long token = 0; token < tokens; token++) {
            __builtin_memcpy(memory + token * stride, x + (first + token) * matrix->depth,
                             matrix->depth * sizeof(float));
            round_token(&input, token, matrix);
        }
        multiply_shared(matrix, &input, (Output){out + first * matrix->rows, matrix->rows, 0, 1, 0});
#pragma omp barrier
    }
    free(memory);
    return 1;
}

// The weights of the logits from `first` up to `end`, summed lane by lane.
INLINE floats weigh(const float *logits, long first, long end, float highest, float temperature) {
    floats total = all(0);
    for (long at = first; at < end; at += LANES) {
        floats weights = exponential((load_some(logits + at, end - at) - highest) * (1 / temperature));
        total += pick(counting_from(at) < (int32_t)end, weights, all(0));
    }
    return total;
}

// The token that lies at `point`, from 0 to 1, when the softmax of `logits` (count) is laid along a line. It finds the
// stretch of tokens first, and then the token. Returns -1 if the weights are not numbers.
long draw(const float *logits, long count, double temperature, double point) {
    enum {
        STRETCHES = 256
    };
    floats best = all(logits[0]);
    for (long at = 0; at < count; at += LANES) {
        best = larger(pick(counting_from(at) < (int32_t)count, load_some(logits + at, count - at), best), best);
    }
    long length = padded((count + STRETCHES - 1) / STRETCHES), stretches = 0, chosen = -1;
    float highest = largest_lane(best), sums[STRETCHES];
    double total = 0;
    for (long at = 0; at < count; at += length) {
        total += sums[stretches++] = sum_of_lanes(weigh(logits, at, least(at + length, count), highest, temperature));
    }
    if (!(total >= 1)) {
        return -1;
    }
    long stretch = 0;
    for (point *= total; stretch < stretches - 1 && point >= sums[stretch]; stretch++) {
        point -= sums[stretch];
    }
    for (long at = stretch * length; at < least((stretch + 1) * length, count) && point >= 0; at++) {
        float weight = exponential(all((logits[at] - highest) * (1 / (float)temperature)))[0];
        chosen = weight > 0 ? at : chosen;
        point -= weight;
    }
    return chosen;
}
