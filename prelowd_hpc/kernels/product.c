/* The product in float32, from operands that are read where they lie. */
#define ADD(sum, factor, term) sum += factor * term
#include "panels.h"

PANEL(widest_by_rows, 6, WIDEST, 1)
PANEL(widest_by_columns, 6, WIDEST, 0)
PANEL(two_by_rows, 8, WIDEST / 2, 1)
PANEL(two_by_columns, 8, WIDEST / 2, 0)
PANEL(one_by_rows, 8, 1, 1)
PANEL(one_by_columns, 8, 1, 0)

static _Thread_local long operations;

/* The floating-point operations of all products since the last call, for the benchmark. */
EXPORTED long operations_done(long threads) {
    long total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
    total += operations, operations = 0;
    return total;
}

void multiply(Product *p) {
    operations += 2 * p->m * p->n * p->k;
    int by_rows = p->a_column == 1;
    for (long step; p->n; p->n -= step) {
        if (p->rounds && p->n >= 32 && (step = multiply_rounded(p))) p->rounds = 0;
        else if (p->n >= (step = WIDEST * LANES)) (by_rows ? widest_by_rows : widest_by_columns)(p);
        else if (p->n >= (step /= 2)) (by_rows ? two_by_rows : two_by_columns)(p);
        else step = LANES, (by_rows ? one_by_rows : one_by_columns)(p);
        p->b += step, p->c += step;
        if (p->start) p->start += step;
        if (p->bias) p->bias += step;
        if (p->gate) p->gate += step;
    }
}

/* For checking a build against other libraries. */
EXPORTED void product(long threads, Product *p) { multiply(p); }

#ifndef __AVX512BF16__
long multiply_rounded(const Product *p) { return 0; }
#endif
