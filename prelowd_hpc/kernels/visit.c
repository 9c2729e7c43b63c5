/* A 1D hidden layer that never leaves the cache: hidden = relu(synthesis inner), spectrum = analysis hidden, and
 * read += hidden share^T. Spectra are (rows, samples, width), `share` is (outputs, width) and `read` (samples, points,
 * outputs). Without a spectrum to make, or to take a gradient from, it is NULL.
 */
#include "waves.h"

typedef struct {
    Line line;
    long width, outputs;
    const float *synthesis, *analysis, *share;
} Layer;

INLINE float across(vec v) {
    typedef float four __attribute__((vector_size(16)));
    union { vec all; four parts[LANES / 4]; } lanes = {v};
    UNROLLED for (int i = 1; i < LANES / 4; i++) lanes.parts[0] += lanes.parts[i];
    return (lanes.parts[0][0] + lanes.parts[0][2]) + (lanes.parts[0][1] + lanes.parts[0][3]);
}

/* `dots` is (outputs, SPAN) vectors. */
INLINE void visit_one(Layer w, const int fold, const float *inner, vec *dots, float *spectrum, float *read) {
    float block[SPAN * COLUMNS] __attribute__((aligned(64)));
    Line line = w.line;
    EACH_BLOCK {
        memset(dots, 0, w.outputs * SPAN * sizeof(vec));
        for (long column = 0; column < w.width; column += COLUMNS) {
            long columns = least(COLUMNS, w.width - column);
            from_spectrum(line, w.synthesis, first, count, columns, inner + column, block);
            for (long q = 0; q < count; q++)
                for (long j = 0; j < columns; j += LANES) {
                    vec v[4];
                    FOLDS v[i] = AT(in_block(block, fold, q, i) + j);
                    butterfly(v, fold);
                    FOLDS v[i] = gated(v[i], v[i]);
                    for (long c = 0; c < w.outputs; c++) {
                        vec weight = AT(w.share + c * w.width + column + j);
                        FOLDS dots[c * SPAN + q * fold + i] += v[i] * weight;
                    }
                    butterfly(v, fold);
                    FOLDS AT(in_block(block, fold, q, i) + j) = v[i];
                }
            if (spectrum) to_spectrum(line, w.analysis, first, count, columns, block, spectrum + column);
        }
        for (long c = 0; c < w.outputs; c++)
            for (long q = 0; q < count; q++)
                FOLDS read[point(line, first + q, i) * w.outputs + c] += across(dots[c * SPAN + q * fold + i]);
    }
}

/* A sample's rows lie so far apart that they would evict each other from the cache. */
static void copy_rows(Layer w, const float *from, long from_row, float *to, long to_row) {
    for (long row = 0; row < w.line.rows; row++) memcpy(to + row * to_row, from + row * from_row, 4 * w.width);
}

static Layer layer_of(const Network *net, const Block *share, long width) {
    const Axis *axis = net->axes;
    Line line = {axis->points, 2 * net->modes, axis->fold, width + 16};
    long outputs = share->outputs ? net->channels : 0;
    return (Layer){line, width, outputs, axis->synthesis, axis->analysis, net->weights + share->at + width};
}

void visit(long threads, const Network *net, const Block *share, long samples, long width, const float *inner,
           float *spectrum, float *read) {
    Layer w = layer_of(net, share, width);
    long points = w.line.points, rows = w.line.rows, fold = w.line.fold, outputs = w.outputs;
    long near = w.line.plane, far = samples * width;
#pragma omp parallel num_threads(threads)
    {
        float *given = scratch(2 * rows * near + outputs * SPAN * LANES), *made = spectrum ? given + rows * near : NULL;
        vec *dots = (vec *)(given + 2 * rows * near);
#pragma omp for schedule(static)
        for (long sample = 0; sample < samples; sample++) {
            copy_rows(w, inner + sample * width, far, given, near);
            if (fold == 4) visit_one(w, 4, given, dots, made, read + sample * points * outputs);
            else visit_one(w, 1, given, dots, made, read + sample * points * outputs);
            if (made) copy_rows(w, made, near, spectrum + sample * width, far);
        }
        free(given);
    }
}

/* The hidden layer is made again, which is faster than fetching it. */
INLINE void revisit_one(Layer w, const int fold, const float *inner, const float *d_spectrum, const float *d_read,
                        float *d_inner, float *d_share) {
    float block[SPAN * COLUMNS] __attribute__((aligned(64))), back[SPAN * COLUMNS] __attribute__((aligned(64)));
    Line line = w.line;
    for (long column = 0; column < w.width; column += COLUMNS) {
        long columns = least(COLUMNS, w.width - column);
        EACH_BLOCK {
            from_spectrum(line, w.synthesis, first, count, columns, inner + column, block);
            if (d_spectrum) from_spectrum(line, w.analysis, first, count, columns, d_spectrum + column, back);
            for (long q = 0; q < count; q++) {
                const float *given[4];
                FOLDS given[i] = d_read + point(line, first + q, i) * w.outputs;
                for (long j = 0; j < columns; j += LANES) {
                    vec v[4], d[4] = {0};
                    FOLDS v[i] = AT(in_block(block, fold, q, i) + j);
                    if (d_spectrum) FOLDS d[i] = AT(in_block(back, fold, q, i) + j);
                    butterfly(v, fold), butterfly(d, fold);
                    FOLDS v[i] = gated(v[i], v[i]);
                    for (long c = 0, at = column + j; c < w.outputs; c++, at += w.width) {
                        vec weight = AT(w.share + at), total = AT(d_share + at);
                        FOLDS d[i] += given[i][c] * weight, total += given[i][c] * v[i];
                        AT(d_share + at) = total;
                    }
                    FOLDS d[i] = gated(d[i], v[i]);
                    butterfly(d, fold);
                    FOLDS AT(in_block(block, fold, q, i) + j) = d[i];
                }
            }
            to_spectrum(line, w.synthesis, first, count, columns, block, d_inner + column);
        }
    }
}

/* `d_inner` may be `d_spectrum`. */
void revisit(long threads, const Network *net, const Block *share, long samples, long width, const float *inner,
             const float *d_spectrum, const float *d_read, float *d_inner, Sums sums) {
    Layer w = layer_of(net, share, width);
    long points = w.line.points, rows = w.line.rows, fold = w.line.fold, outputs = w.outputs;
    long near = w.line.plane, far = samples * width;
#pragma omp parallel num_threads(threads)
    {
        float *given = scratch(3 * rows * near), *made = given + rows * near;
        float *back = d_spectrum ? made + rows * near : NULL;
#pragma omp for schedule(static)
        for (long sample = 0; sample < samples; sample++) {
            const float *of_read = d_read + sample * points * outputs;
            copy_rows(w, inner + sample * width, far, given, near);
            if (back) copy_rows(w, d_spectrum + sample * width, far, back, near);
            if (fold == 4) revisit_one(w, 4, given, back, of_read, made, own(sums, share) + width);
            else revisit_one(w, 1, given, back, of_read, made, own(sums, share) + width);
            copy_rows(w, made, near, d_inner + sample * width, far);
        }
        free(given);
    }
}
