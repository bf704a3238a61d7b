/* Causal attention with grouped keys and values, on [seq, batch, heads, dim] tensors.
 *
 * A task is one key head of one sequence. It takes its queries BLOCK at a time and keeps them in the lanes, so
 * scores are [keys, BLOCK] and the softmax needs no sums across lanes. The backward pass recomputes the softmax. */
#include "elements.h"
#include "functions.h"

enum { BLOCK = 2 * LANES, SUMS = 8 };

typedef struct {
    int64_t seq, batch, head;
} Strides;

/* Python passes these as an array, in this order. The output and all gradients are contiguous. */
typedef struct {
    int64_t seq, batch, heads, kv_heads, dim, element_size;
    Strides q, k, v;
} Shape;

typedef struct {
    Shape shape;
    Elements q, k, v, out, dq, dk, dv; /* out holds its gradient in the backward pass */
    float *scratch;
} Job;

/* One thread's FP32 copies, padded with zeros to whole blocks of whole vectors. */
typedef struct {
    int64_t dim;
    float *k, *v, *dk, *dv;       /* [seq, dim] */
    float *q, *d_out, *rows;      /* [BLOCK, dim] */
    float *columns;               /* [dim, BLOCK] */
    float *weights, *d_weights;   /* [seq, BLOCK] */
} Scratch;

static Scratch lay_out(const Shape *shape, Arena *arena) {
    int64_t dim = round_up(shape->dim, LANES), seq = round_up(shape->seq, BLOCK);
    Scratch s = {dim};
    s.k = take(arena, seq * dim), s.v = take(arena, seq * dim);
    s.dk = take(arena, seq * dim), s.dv = take(arena, seq * dim);
    s.q = take(arena, BLOCK * dim), s.d_out = take(arena, BLOCK * dim), s.rows = take(arena, BLOCK * dim);
    s.columns = take(arena, dim * BLOCK);
    s.weights = take(arena, seq * BLOCK), s.d_weights = take(arena, seq * BLOCK);
    return s;
}

/* Floats of scratch memory for each thread. */
EXPORT int64_t scratch_size(const void *shape) {
    Arena arena = {0};
    lay_out(shape, &arena);
    return arena.used;
}

/* c[i, :] = sum over k of a[i * a_row + k * a_step] * b[k, :], or += with `add`. A row of b and of c is `across`
 * vectors, one or two, and the two share a stride. */
INLINE void multiply(float *c, const float *a, const float *b, int64_t rows, int64_t depth, int64_t a_row,
                     int64_t a_step, int64_t stride, int add, const int across) {
    const int down = SUMS / across;
    for (int64_t i = 0; i < rows; i += down, a += down * a_row, c += down * stride) {
        vfloat sums[SUMS];
        UNROLL for (int n = 0; n < SUMS; n++) sums[n] = add ? load(c + n / across * stride + n % across * LANES) : splat(0);
        for (int64_t k = 0; k < depth; k++)
            UNROLL for (int n = 0; n < SUMS; n++)
                sums[n] = vfma(splat(a[n / across * a_row + k * a_step]), load(b + k * stride + n % across * LANES), sums[n]);
        UNROLL for (int n = 0; n < SUMS; n++) store(c + n / across * stride + n % across * LANES, sums[n]);
    }
}

/* The same for rows of `dim` values. */
INLINE void multiply_heads(float *c, const float *a, const float *b, int64_t rows, int64_t depth, int64_t a_row,
                           int64_t a_step, int64_t dim, int add) {
    int64_t d = 0;
    for (; d + BLOCK <= dim; d += BLOCK) multiply(c + d, a, b + d, rows, depth, a_row, a_step, dim, add, 2);
    if (d < dim) multiply(c + d, a, b + d, rows, depth, a_row, a_step, dim, add, 1);
}

/* out[keys, BLOCK] = table[keys, dim] times the transpose of rows[BLOCK, dim]. */
static void score(const Scratch *s, float *out, const float *table, const float *rows, int64_t keys) {
    const int64_t dim = s->dim;
    float *columns = s->columns;
    for (int64_t d = 0; d < dim; d += LANES)
        for (int top = 0; top < BLOCK; top += LANES) {
            vuint square[LANES];
            UNROLL for (int i = 0; i < LANES; i++) square[i] = (vuint)load(rows + (top + i) * dim + d);
            transpose(square);
            UNROLL for (int i = 0; i < LANES; i++) store(columns + (d + i) * BLOCK + top, (vfloat)square[i]);
        }
    multiply(out, table, columns, keys, dim, dim, 1, BLOCK, 0, 2);
}

/* s->rows[BLOCK, dim] = the transpose of weights[keys, BLOCK] times table[keys, dim]. */
static void mix(const Scratch *s, const float *weights, const float *table, int64_t keys) {
    multiply_heads(s->rows, weights, table, BLOCK, keys, 1, BLOCK, s->dim, 0);
}

/* table[keys, dim] += weights[keys, BLOCK] times rows[BLOCK, dim]. */
static void spread(const Scratch *s, float *table, const float *weights, const float *rows, int64_t keys) {
    multiply_heads(table, weights, rows, keys, BLOCK, BLOCK, 1, s->dim, 1);
}

/* Copies `count` rows of a head, times `scale`, and pads them to whole blocks. */
static void read_rows(const Shape *shape, float *to, Elements from, int64_t stride, int64_t count, float scale) {
    const int64_t dim = shape->dim, padded = round_up(dim, LANES);
    for (int64_t i = 0; i < round_up(count, BLOCK); i++) {
        for (int64_t d = 0; d < padded; d += LANES)
            store(to + i * padded + d, i < count && d < dim ? get(skip(from, i * stride), d, dim) * scale : splat(0));
        ask_for(from, (i + BLOCK) * stride), ask_for(from, i * stride + 4 * dim); /* the next block, and a later head */
    }
}

static void write_rows(const Shape *shape, Elements to, int64_t stride, const float *from, int64_t count, float scale) {
    const int64_t dim = shape->dim, padded = round_up(dim, LANES);
    for (int64_t i = 0; i < count; i++)
        for (int64_t d = 0; d < dim; d += LANES) put(skip(to, i * stride), d, dim, load(from + i * padded + d) * scale);
}

/* Turns the scores of queries [first, first + BLOCK) into weights, in place. A key has two vectors of them. */
static void softmax(vfloat *scores, int64_t first) {
    const int64_t count = 2 * (first + BLOCK);
    for (int i = 0; i < 2 * BLOCK; i++) {
        vfloat *row = scores + 2 * first + i;
        *row = choose(LANE_INDEX + i % 2 * LANES < i / 2, splat(-__builtin_inff()), *row);
    }
    vfloat peaks[2] = {scores[0], scores[1]}, totals[2] = {0};
#define EACH_VECTOR(statement) \
    for (vfloat *x = scores; x < scores + count; x += 2) UNROLL for (int i = 0; i < 2; i++) statement
    EACH_VECTOR(peaks[i] = vmax(peaks[i], x[i]));
    EACH_VECTOR(x[i] -= peaks[i]);
    exps(scores, scores, count);
    EACH_VECTOR(totals[i] += x[i]);
    const vfloat scales[2] = {1.0f / totals[0], 1.0f / totals[1]};
    EACH_VECTOR(x[i] *= scales[i]);
}

/* Turns the weights' gradients into the scores', in place. */
static void softmax_backward(const float *weights, float *gradients, int64_t keys) {
    for (int lane = 0; lane < BLOCK; lane += LANES) {
        vfloat mean = {0};
        for (int64_t i = lane; i < keys * BLOCK; i += BLOCK) mean += load(weights + i) * load(gradients + i);
        for (int64_t i = lane; i < keys * BLOCK; i += BLOCK)
            store(gradients + i, load(weights + i) * (load(gradients + i) - mean));
    }
}

static void attend_block(const Job *job, const Scratch *s, int64_t b, int64_t head, int64_t first) {
    const Shape *shape = &job->shape;
    const int64_t count = least(BLOCK, shape->seq - first), keys = first + BLOCK;
    const int64_t stride = shape->batch * shape->heads * shape->dim;
    const int64_t at = first * stride + (b * shape->heads + head) * shape->dim;
    const float scale = 1 / __builtin_sqrtf(shape->dim);
    Elements q = skip(job->q, first * shape->q.seq + b * shape->q.batch + head * shape->q.head);
    read_rows(shape, s->q, q, shape->q.seq, count, scale);
    score(s, s->weights, s->k, s->q, keys);
    softmax((vfloat *)s->weights, first);
    if (!job->dq.data) {
        mix(s, s->weights, s->v, keys);
        write_rows(shape, skip(job->out, at), stride, s->rows, count, 1);
        return;
    }
    read_rows(shape, s->d_out, skip(job->out, at), stride, count, 1);
    spread(s, s->dv, s->weights, s->d_out, keys);
    score(s, s->d_weights, s->v, s->d_out, keys);
    softmax_backward(s->weights, s->d_weights, keys);
    spread(s, s->dk, s->d_weights, s->q, keys);
    mix(s, s->d_weights, s->k, keys);
    write_rows(shape, skip(job->dq, at), stride, s->rows, count, scale);
}

static void run_tasks(void *data, int64_t begin, int64_t end, int part) {
    const Job *job = data;
    const Shape *shape = &job->shape;
    const Scratch s = lay_out(shape, &(Arena){job->scratch + part * scratch_size(shape)});
    const int64_t shared = shape->heads / shape->kv_heads, stride = shape->batch * shape->kv_heads * shape->dim;
    for (int64_t task = begin; task < end; task++) {
        int64_t b = task / shape->kv_heads, kv = task % shape->kv_heads;
        read_rows(shape, s.k, skip(job->k, b * shape->k.batch + kv * shape->k.head), shape->k.seq, shape->seq, 1);
        read_rows(shape, s.v, skip(job->v, b * shape->v.batch + kv * shape->v.head), shape->v.seq, shape->seq, 1);
        if (job->dq.data) {
            __builtin_memset(s.dk, 0, round_up(shape->seq, BLOCK) * s.dim * sizeof(float));
            __builtin_memset(s.dv, 0, round_up(shape->seq, BLOCK) * s.dim * sizeof(float));
        }
        for (int64_t head = kv * shared; head < (kv + 1) * shared; head++)
            for (int64_t first = 0; first < shape->seq; first += BLOCK) attend_block(job, &s, b, head, first);
        if (job->dq.data) {
            write_rows(shape, skip(job->dk, task * shape->dim), stride, s.dk, shape->seq, 1);
            write_rows(shape, skip(job->dv, task * shape->dim), stride, s.dv, shape->seq, 1);
        }
    }
}

/* Writes `out`; or, given dq, dk and dv, reads the output's gradient from `out` and writes those three. */
EXPORT void attend(const void *sizes, const void *q, const void *k, const void *v, void *out, void *dq, void *dk,
                   void *dv, float *scratch, int threads) {
    const Shape *shape = sizes;
    int size = shape->element_size;
    Job job = {*shape, elements(q, size), elements(k, size), elements(v, size), elements(out, size),
               elements(dq, size), elements(dk, size), elements(dv, size), scratch};
    parallel_for(run_tasks, &job, shape->batch * shape->kv_heads, threads);
}
