/* Layers that act on each row alone, a block of rows at a time. A `base` is added, and may be NULL or the output. */
#include "network.h"

Sums new_sums(long threads, const Network *net) {
    return (Sums){zeroed(scratch(threads * net->dense_size), threads * net->dense_size), net->dense_size};
}

void add_up(long threads, Sums sums, float *gradient) {
    for (long thread = 0; thread < threads; thread++)
        for (long i = 0; i < sums.stride; i++) gradient[i] += sums.copies[thread * sums.stride + i];
    free(sums.copies);
}

static void apply(const Network *net, const Block *block, long rows, long inputs, const float *x, const float *base,
                  float *out, int has_bias, int relu) {
    const float *bias = net->weights + block->at;
    long n = block->outputs;
    MULTIPLY(rows, n, inputs, x, inputs, 1, bias + n, n, out, n, base, has_bias ? bias : NULL, .relu = relu,
             .rounds = block->rounds);
}

static void take_back(const Network *net, const Block *block, long rows, const float *d_out, const float *gate,
                      float *d_x) {
    long n = block->inputs, k = block->outputs;
    MULTIPLY(rows, n, k, d_out, k, 1, net->backwards + block->at, n, d_x, n, .gate = gate, .rounds = block->rounds);
}

static void add_gradient(const Block *block, long rows, long biased, long inputs, const float *x, const float *d_out,
                         Sums sums) {
    if (!block->trains) return;
    long n = block->outputs;
    float *bias = own(sums, block);
    MULTIPLY(inputs, n, rows, x, 1, inputs, d_out, n, bias + n, n, bias + n, .rounds = block->rounds);
    for (long j = 0; j < n; j += LANES) {
        vec even = AT(bias + j), odd = {0};
        for (long row = 0; row < biased; row += 2) even += AT(d_out + row * n + j);
        for (long row = 1; row < biased; row += 2) odd += AT(d_out + row * n + j);
        AT(bias + j) = even + odd;
    }
}

/* Only the first `biased` rows get the bias. `x` may have fewer `inputs` than the block. */
void dense(long threads, const Network *net, const Block *block, long rows, long biased, long inputs, const float *x,
           const float *base, float *out) {
    long each = rows_at_once(block);
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long at = 0; at < rows; at += each)
        for (long from = at, end = least(at + each, rows), to; from < end; from = to) {
            long place = from * block->outputs;
            to = from < biased ? least(biased, end) : end;
            apply(net, block, to - from, inputs, x + from * inputs, base ? base + place : NULL, out + place,
                  from < biased, 0);
        }
}

/* `d_x` may be NULL, and has all the block's inputs. */
void dense_back(long threads, const Network *net, const Block *block, long rows, long biased, long inputs,
                const float *x, const float *d_out, float *d_x, Sums sums) {
    long each = rows_at_once(block);
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long at = 0; at < rows; at += each) {
        long count = least(each, rows - at);
        const float *given = d_out + at * block->outputs;
        add_gradient(block, count, least(count, biased - at), inputs, x + at * inputs, given, sums);
        if (d_x) take_back(net, block, count, given, NULL, d_x + at * block->inputs);
    }
}

/* second(relu(first(x))). The hidden layer goes to `kept`, unless that is NULL. */
void feed_forward(long threads, const Network *net, const Block *first, const Block *second, long points,
                  const float *x, const float *base, float *kept, float *out) {
    long each = rows_at_once(first->rounds ? first : second);
#pragma omp parallel num_threads(threads)
    {
        float *passing = scratch(each * first->outputs);
#pragma omp for schedule(static) nowait
        for (long at = 0; at < points; at += each) {
            long rows = least(each, points - at), place = at * second->outputs;
            float *hidden = kept ? kept + at * first->outputs : passing;
            apply(net, first, rows, first->inputs, x + at * first->inputs, NULL, hidden, 1, 1);
            apply(net, second, rows, second->inputs, hidden, base ? base + place : NULL, out + place, 1, 0);
        }
        free(passing);
    }
}

/* `d_x` may be NULL. */
void feed_back(long threads, const Network *net, const Block *first, const Block *second, long points, const float *x,
               const float *hidden, const float *d_out, float *d_x, Sums sums) {
    long each = rows_at_once(first->rounds ? first : second);
#pragma omp parallel num_threads(threads)
    {
        float *d_hidden = scratch(each * first->outputs);
#pragma omp for schedule(static) nowait
        for (long at = 0; at < points; at += each) {
            long rows = least(each, points - at);
            const float *given = d_out + at * second->outputs, *block = hidden + at * first->outputs;
            take_back(net, second, rows, given, block, d_hidden);
            add_gradient(second, rows, rows, second->inputs, block, given, sums);
            add_gradient(first, rows, rows, first->inputs, x + at * first->inputs, d_hidden, sums);
            if (d_x) take_back(net, first, rows, d_hidden, NULL, d_x + at * first->inputs);
        }
        free(d_hidden);
    }
}
