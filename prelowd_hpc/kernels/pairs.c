/* Products with the vector instruction that takes two terms of bf16 at once.
 *
 * The operands are rounded as they are copied. A pair of terms takes the place of a float, in the usual panels.
 */
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define ADD(sum, factor, term) sum = _mm512_dpbf16_ps(sum, (__m512bh)term, (__m512bh)_mm512_set1_ps(factor))
#include <immintrin.h>

#include "panels.h"
#include "rounding.h"

#define DEEPEST 256 /* terms, and rows of a, that are copied at once */
#define TALLEST 256
#define APART (DEEPEST / 2 + LANES) /* rows of the copy, which would else compete for a few places in the cache */

PANEL(four_by_rows, 6, 4, 1)
PANEL(four_by_columns, 6, 4, 0)
PANEL(two_by_rows, 8, 2, 1)
PANEL(two_by_columns, 8, 2, 0)

EXPORTED long can_run(long threads) { return __builtin_cpu_supports("avx512bf16"); }

/* (terms, columns) becomes (pairs, columns). */
INLINE void pair_rows(long terms, long columns, const float *from, long from_row, float *to, long to_row) {
    for (long k = 0; k < terms; k += 2, from += 2 * from_row, to += to_row)
        for (long j = 0; j < columns; j += LANES)
            AT(to + j) = (vec)(terms - k > 1 && columns - j >= LANES
                                   ? paired(from + j, from_row, 2, -1)
                                   : paired(from + j, from_row, terms - k, first(columns - j)));
}

/* (rows, terms) becomes (rows, pairs). */
INLINE void pair_columns(long rows, long terms, const float *from, long from_row, float *to) {
    for (long i = 0; i < rows; i++, from += from_row, to += APART)
        for (long k = 0; k < terms; k += 32) AT(to + k / 2) = (vec)of_a_row(from + k, terms - k);
}

static void in_one_go(const Product *p) {
    float a[TALLEST * APART] __attribute__((aligned(64))), b[DEEPEST / 2 * 4 * LANES] __attribute__((aligned(64)));
    int by_rows = p->a_column == 1;
    if (by_rows) pair_columns(p->m, p->k, p->a, p->a_row, a);
    else pair_rows(p->k, p->m, p->a, p->a_column, a, TALLEST + LANES);
    for (long j = 0, n; j < p->n; j += n) {
        Product panel = part_of(p, 0, p->m, j, n = least(4 * LANES, p->n - j), 0, p->k);
        pair_rows(p->k, n, panel.b, p->b_row, b, n);
        panel.k = (p->k + 1) / 2, panel.a = a, panel.b = b, panel.b_row = n;
        panel.a_row = by_rows ? APART : 1, panel.a_column = by_rows ? 1 : TALLEST + LANES;
        if (n == 4 * LANES) (by_rows ? four_by_rows : four_by_columns)(&panel);
        else (by_rows ? two_by_rows : two_by_columns)(&panel);
    }
}

long multiply_rounded(const Product *p) {
    long n = p->k ? p->n / 32 * 32 : 0;
    for (long i = 0; i < p->m; i += TALLEST)
        for (long k = 0; k < p->k; k += DEEPEST) {
            Product part = part_of(p, i, least(TALLEST, p->m - i), 0, n, k, least(DEEPEST, p->k - k));
            in_one_go(&part);
        }
    return n;
}
#endif
