/* Each mode times its complex matrix, with three real products.
 *
 * (a + ib)(C + iD) has the real part k - b (C + D) and the imaginary part k + a (D - C), where k = (a + b) C.
 * A spectrum is (modes, 2, lines, width), and its planes lie `plane` apart. `factors` is (modes, 3, width, width):
 * what multiplies a + b, b and a. Between walls a mode has one plane and one real matrix, and there is no `base`.
 */
#include "network.h"

static const float *sum(long count, const float *a, const float *b, float *total) {
    for (long i = 0; i < count; i += LANES) AT(total + i) = AT(a + i) + AT(b + i);
    return total;
}

/* `base` is added, and may be NULL or `mixed`. */
void mix(long threads, const Block *set, long modes, long lines, long plane, const float *spectrum,
         const float *factors, const float *base, float *mixed) {
    long width = set->outputs, each = rows_at_once(set);
#pragma omp parallel num_threads(threads)
    {
        float *both = scratch(2 * each * width), *common = both + each * width;
#pragma omp for schedule(static) collapse(2) nowait
        for (long mode = 0; mode < modes; mode++)
            for (long at = 0; at < lines; at += each) {
                long rows = least(each, lines - at), size = width * width, place = mode * plane + at * width;
                if (set->walls) {
                    MULTIPLY(rows, width, width, spectrum + place, width, 1, factors + mode * size, width,
                             mixed + place, width, .rounds = set->rounds);
                    continue;
                }
                place += mode * plane;
                const float *a = spectrum + place, *by = factors + 3 * mode * size;
                MULTIPLY(rows, width, width, sum(rows * width, a, a + plane, both), width, 1, by, width, common, width,
                         .rounds = set->rounds);
                for (long part = 0; part < 2; part++, place += plane)
                    MULTIPLY(rows, width, width, part ? a : a + plane, width, 1, by + (1 + part) * size, width,
                             mixed + place, width, base ? sum(rows * width, base + place, common, both) : common,
                             .rounds = set->rounds);
            }
        free(both);
    }
}

/* Adds to `d_factors`. */
void mix_gradient(long threads, const Block *set, long modes, long lines, long plane, const float *spectrum,
                  const float *d_mixed, float *d_factors) {
    long width = set->outputs, each = rows_at_once(set), factors = set->walls ? 1 : 3;
#pragma omp parallel num_threads(threads)
    {
        float *both = scratch(2 * each * width);
#pragma omp for schedule(static) collapse(2) nowait
        for (long mode = 0; mode < modes; mode++)
            for (long factor = 0; factor < factors; factor++)
                for (long at = 0; at < lines; at += each) {
                    long rows = least(each, lines - at), count = rows * width;
                    long place = (set->walls ? 1 : 2) * mode * plane + at * width;
                    const float *left = spectrum + place + plane * (factor == 1);
                    const float *right = d_mixed + place + plane * (factor == 2);
                    if (!factor && !set->walls) {
                        left = sum(count, left, left + plane, both);
                        right = sum(count, right, right + plane, both + count);
                    }
                    float *total = d_factors + (factors * mode + factor) * width * width;
                    MULTIPLY(width, width, rows, left, 1, width, right, width, total, width, total,
                             .rounds = set->rounds);
                }
        free(both);
    }
}
