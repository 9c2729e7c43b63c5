/* out = weights times products of affine functions of x. `x` is (samples, inputs, points), `out` (samples, outputs,
 * points) and `affine` (variables, 1 + inputs). `terms` is (count, degree) places among the variables, filled up with
 * -1. Each sample's `weights` are (outputs, count), and lie `stride` apart.
 */
#include "kernels.h"

#define BLOCK 256

EXPORTED void polynomial(long threads, long samples, long points, long inputs, long variables, long count, long degree,
                         long outputs, long stride, const float *x, const float *affine, const long *terms,
                         const float *weights, float *out) {
#pragma omp parallel num_threads(threads)
    {
        float *values = scratch((variables + 1) * BLOCK), *restrict term = values + variables * BLOCK;
#pragma omp for schedule(static) collapse(2)
        for (long sample = 0; sample < samples; sample++)
            for (long at = 0; at < points; at += BLOCK) {
                long size = least(BLOCK, points - at);
#define POINTS for (long p = 0; p < size; p++)
                for (long v = 0; v < variables; v++) {
                    const float *row = affine + v * (1 + inputs), *given = x + sample * inputs * points + at;
                    float *restrict value = values + v * BLOCK;
                    POINTS value[p] = row[0];
                    for (long i = 0; i < inputs; i++, given += points)
                        if (row[1 + i] != 0) POINTS value[p] += row[1 + i] * given[p];
                }
                float *first = out + sample * outputs * points + at;
                for (long o = 0; o < outputs; o++) POINTS first[o * points + p] = 0;
                for (long t = 0; t < count; t++) {
                    POINTS term[p] = 1;
                    for (const long *v = terms + t * degree; v < terms + (t + 1) * degree && *v >= 0; v++)
                        POINTS term[p] *= values[*v * BLOCK + p];
                    for (long o = 0; o < outputs; o++) {
                        float weight = weights[sample * stride + o * count + t], *restrict sum = first + o * points;
                        if (weight != 0) POINTS sum[p] += weight * term[p];
                    }
                }
            }
        free(values);
    }
}
