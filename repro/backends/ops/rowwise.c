/* RMSNorm, squared ReLU, RoPE and cross-entropy on dense rows, forward and backward.
 *
 * No sum here or in the other kernels depends on how work is dealt to threads, so neither does any result. */
#include "elements.h"
#include "functions.h"

typedef struct {
    Elements x, y, dy, dx;
    const float *weight;
    float *scales, *d_weight;
    int64_t rows, width, group, block;
    float eps;
} Norm;

/* Rows go RUN at a time through each stage, so that their sums and roots do not wait for each other. */
enum { RUN = 8 };

INLINE int is_usual(const Norm *job) { return job->x.size == 2 && job->group % LANES == 0; }

INLINE void normalise(const int usual, const Norm job, int64_t first, int64_t last) {
    const int64_t groups = job.width / job.group, n = job.group, end = row_end(usual, n);
    for (int64_t index = first * groups; index < last * groups; index++) {
        Elements x = skip(typed(usual, job.x), index * n);
        vfloat squares = {0};
        for (int64_t i = 0; i < n; i += LANES) {
            vfloat value = get(x, i, end);
            squares = vfma(value, value, squares);
        }
        job.scales[index] = vsum(squares);
    }
    for (int64_t index = first * groups; index < last * groups; index++)
        job.scales[index] = 1 / __builtin_sqrtf(job.scales[index] / n + job.eps);
    for (int64_t row = first; row < last; row++)
        for (int64_t g = 0, index = row * groups; g < groups; g++, index++) {
            Elements x = skip(typed(usual, job.x), index * n), y = skip(typed(usual, job.y), index * n);
            Elements weight = floats(job.weight + g * n);
            float scale = job.scales[index];
            for (int64_t i = 0; i < n; i += LANES) {
                put(y, i, end, get(x, i, end) * scale * get(weight, i, end));
                ask_for(x, i + RUN * job.width);
            }
        }
}

static void norm_rows(void *data, int64_t begin, int64_t end, int part) {
    const Norm job = *(Norm *)data;
    for (int64_t row = begin; row < end; row += RUN) EITHER_WAY(is_usual(&job), normalise, job, row, least(row + RUN, end));
}

/* `scales` receives 1 / rms of each group of each row. */
EXPORT void norm_forward(const void *x, const float *weight, void *y, float *scales, int size,
                         int64_t rows, int64_t width, int64_t group, float eps, int threads) {
    Norm job = {.x = elements(x, size), .y = elements(y, size), .weight = weight, .scales = scales,
                .width = width, .group = group, .eps = eps};
    parallel_for(norm_rows, &job, rows, threads);
}

INLINE void normalise_backward(const int usual, const Norm job, int64_t block, int64_t g, int64_t first, int64_t last) {
    const int64_t groups = job.width / job.group, n = job.group, end = row_end(usual, n);
    const Elements weight = floats(job.weight + g * n), d_weight = floats(job.d_weight + block * job.width + g * n);
    float along_x[RUN];
    for (int64_t row = first, index = row * groups + g; row < last; row++, index += groups) {
        Elements x = skip(typed(usual, job.x), index * n), dy = skip(typed(usual, job.dy), index * n);
        float scale = job.scales[index];
        vfloat dot = {0};
        for (int64_t i = 0; i < n; i += LANES) {
            vfloat product = get(dy, i, end) * (get(x, i, end) * scale);
            put(d_weight, i, end, get(d_weight, i, end) + product);
            dot = vfma(product, get(weight, i, end), dot);
        }
        along_x[row - first] = vsum(dot) / n * scale;
    }
    for (int64_t row = first, index = row * groups + g; row < last; row++, index += groups) {
        Elements x = skip(typed(usual, job.x), index * n), dy = skip(typed(usual, job.dy), index * n);
        Elements dx = skip(typed(usual, job.dx), index * n);
        float scale = job.scales[index], against = -along_x[row - first];
        for (int64_t i = 0; i < n; i += LANES) {
            put(dx, i, end, vfma(get(dy, i, end), get(weight, i, end), get(x, i, end) * against) * scale);
            ask_for(x, i + RUN * job.width), ask_for(dy, i + RUN * job.width);
        }
    }
}

static void norm_backward_blocks(void *data, int64_t begin, int64_t end, int part) {
    const Norm job = *(Norm *)data;
    const int64_t groups = job.width / job.group;
    for (int64_t block = begin; block < end; block++)
        for (int64_t row = block * job.block, last = least(row + job.block, job.rows); row < last; row += RUN)
            for (int64_t g = 0; g < groups; g++)
                EITHER_WAY(is_usual(&job), normalise_backward, job, block, g, row, least(row + RUN, last));
}

/* `d_weight` starts at zero and has one row for each `block` rows of x. The caller adds those up. */
EXPORT void norm_backward(const void *x, const float *weight, float *scales, const void *dy, void *dx,
                          float *d_weight, int size, int64_t rows, int64_t width, int64_t group, int64_t block,
                          int threads) {
    Norm job = {.x = elements(x, size), .dy = elements(dy, size), .dx = elements(dx, size), .weight = weight,
                .scales = scales, .d_weight = d_weight, .rows = rows, .width = width, .group = group, .block = block};
    parallel_for(norm_backward_blocks, &job, blocks_of(rows, block), threads);
}

typedef struct {
    Elements x, dy, out;
    int64_t count;
} Relu;

INLINE vfloat relu(vfloat x) { return vmax(splat(0), x); }

static void relu_vectors(void *data, int64_t begin, int64_t end, int part) {
    const Relu job = *(Relu *)data;
    int64_t i = begin * LANES;
    for (; job.x.size == 2 && i + 2 * LANES <= least(end * LANES, job.count); i += 2 * LANES) {
        vuint x = load_pairs((bf16 *)job.x.data + i), dy = job.dy.data ? load_pairs((bf16 *)job.dy.data + i) : x;
        vfloat even = relu(evens(x)), odd = relu(odds(x));
        if (job.dy.data)
            store_pairs((bf16 *)job.out.data + i, even * (2.0f * evens(dy)), odd * (2.0f * odds(dy)));
        else
            store_pairs((bf16 *)job.out.data + i, even * even, odd * odd);
    }
    for (; i < end * LANES; i += LANES) {
        vfloat positive = relu(get(job.x, i, job.count));
        put(job.out, i, job.count, positive * (job.dy.data ? 2.0f * get(job.dy, i, job.count) : positive));
    }
}

/* Writes relu(x)^2 to `out`, or, given `dy`, the gradient of x. */
EXPORT void squared_relu(const void *x, const void *dy, void *out, int size, int64_t count, int threads) {
    Relu job = {elements(x, size), elements(dy, size), elements(out, size), count};
    parallel_for(relu_vectors, &job, blocks_of(count, LANES), threads);
}

typedef struct {
    Elements x, out;
    const float *cosines, *sines;
    int64_t batch, heads, dim, seq_stride, batch_stride, head_stride;
} Rope;

INLINE vfloat rounded_like(Elements like, vfloat x) { return like.size == 2 ? odds((vuint)nudge_to_bf16(x)) : x; }

/* Items are positions. A head's first half turns with its second. */
static void turn_heads(void *data, int64_t begin, int64_t end, int part) {
    const Rope job = *(Rope *)data;
    const int64_t half = job.dim / 2;
    for (int64_t t = begin; t < end; t++)
        for (int64_t i = 0; i < half; i += LANES) {
            const vfloat cosine = get(floats(job.cosines + t * half), i, half);
            const vfloat sine = get(floats(job.sines + t * half), i, half);
            Elements out = skip(job.out, t * job.batch * job.heads * job.dim);
            for (int64_t b = 0; b < job.batch; b++)
                for (int64_t head = 0; head < job.heads; head++, out = skip(out, job.dim)) {
                    Elements x = skip(job.x, t * job.seq_stride + b * job.batch_stride + head * job.head_stride);
                    vfloat first = get(x, i, half), second = get(skip(x, half), i, half);
                    put(out, i, half, rounded_like(x, first * cosine) - rounded_like(x, second * sine));
                    put(skip(out, half), i, half, rounded_like(x, second * cosine) + rounded_like(x, first * sine));
                }
        }
}

/* x is [seq, batch, heads, dim], and `out` is contiguous. The two tables are [seq, dim / 2]. */
EXPORT void rope(const void *x, const float *cosines, const float *sines, void *out, int size, int64_t seq,
                 int64_t batch, int64_t heads, int64_t dim, int64_t seq_stride, int64_t batch_stride,
                 int64_t head_stride, int threads) {
    Rope job = {elements(x, size), elements(out, size), cosines, sines, batch, heads, dim,
                seq_stride, batch_stride, head_stride};
    parallel_for(turn_heads, &job, seq, threads);
}

/* softmax(x) = exp(x - peak) / total. One log-sum-exp in their place would lose digits when logits are large. */
typedef struct {
    float peak, total;
} Softmax;

typedef struct {
    Elements logits, d_logits;
    const int64_t *labels;
    float *losses; /* or their gradients */
    Softmax *softmax;
    int64_t width;
} Loss;

/* Vectors that are summed in FP32. Runs are short, so that the small terms of a large vocabulary are not lost. */
enum { TERMS = 64 };

INLINE vfloat get_logits(Elements row, int64_t at, int64_t end) {
    vfloat x = get(row, at, end);
    return is_tail(at, end) ? choose(LANE_INDEX < (int)(end - at), x, splat(-__builtin_inff())) : x;
}

/* exp(logit - peak) of a run that begins at `start`. Returns how many vectors that is. */
INLINE int run_of_exps(const int usual, vfloat terms[TERMS], Elements logits, int64_t start, int64_t n, float peak) {
    const int count = least(TERMS, blocks_of(n - start, LANES));
    for (int i = 0; i < count; i++) {
        terms[i] = get_logits(logits, start + i * LANES, row_end(usual, n)) - peak;
        ask_for(logits, n + start + i * LANES);
    }
    exps(terms, terms, count);
    return count;
}

INLINE void loss_of_row(const int usual, const Loss job, int64_t row) {
    const int64_t n = job.width, end = row_end(usual, n);
    Elements logits = skip(typed(usual, job.logits), row * n);
    vfloat peaks = get_logits(logits, 0, end), others = peaks, terms[TERMS];
    for (int64_t i = LANES; i < n; i += LANES) {
        vfloat larger = vmax(others, get_logits(logits, i, end));
        others = peaks, peaks = larger; /* two chains */
    }
    peaks = vmax(peaks, others);
    float peak = peaks[0];
    for (int lane = 1; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    double total = 0;
    for (int64_t start = 0; start < n; start += TERMS * LANES) {
        vfloat run = {0};
        for (int i = 0, count = run_of_exps(usual, terms, logits, start, n, peak); i < count; i++) run += terms[i];
        total += vsum(run);
    }
    job.softmax[row] = (Softmax){peak, total};
    job.losses[row] = __builtin_logf(total) + (peak - get_one(logits, job.labels[row]));
}

static void loss_rows(void *data, int64_t begin, int64_t end, int part) {
    const Loss job = *(Loss *)data;
    for (int64_t row = begin; row < end; row++)
        EITHER_WAY(job.logits.size == 2 && job.width % LANES == 0, loss_of_row, job, row);
}

EXPORT void loss_forward(const void *logits, const int64_t *labels, float *losses, void *softmax, int size,
                         int64_t rows, int64_t width, int threads) {
    Loss job = {elements(logits, size), {0}, labels, losses, softmax, width};
    parallel_for(loss_rows, &job, rows, threads);
}

INLINE void loss_backward_row(const int usual, const Loss job, int64_t row) {
    const int64_t n = job.width;
    Elements logits = skip(typed(usual, job.logits), row * n), d_logits = skip(typed(usual, job.d_logits), row * n);
    Softmax softmax = job.softmax[row];
    float d_loss = job.losses[row], scale = d_loss / softmax.total;
    vfloat terms[TERMS];
    for (int64_t start = 0; start < n; start += TERMS * LANES)
        for (int i = 0, count = run_of_exps(usual, terms, logits, start, n, softmax.peak); i < count; i++) {
            put(d_logits, start + i * LANES, row_end(usual, n), terms[i] * scale);
            ask_for(d_logits, n + start + i * LANES);
        }
    int64_t label = job.labels[row];
    float chance = vexp(splat(get_one(logits, label) - softmax.peak))[0] / softmax.total;
    put_one(d_logits, label, (chance - 1) * d_loss);
}

static void loss_backward_rows(void *data, int64_t begin, int64_t end, int part) {
    const Loss job = *(Loss *)data;
    for (int64_t row = begin; row < end; row++)
        EITHER_WAY(job.logits.size == 2 && job.width % LANES == 0, loss_backward_row, job, row);
}

EXPORT void loss_backward(const void *logits, const int64_t *labels, void *softmax, float *d_losses,
                          void *d_logits, int size, int64_t rows, int64_t width, int threads) {
    Loss job = {elements(logits, size), elements(d_logits, size), labels, d_losses, softmax, width};
    parallel_for(loss_backward_rows, &job, rows, threads);
}
