/* A panel of a product: a few vectors of columns, made in tiles that stay in registers.
 *
 * The including file defines ADD(sum, factor, term), which adds the product of a float and a vector.
 */
#include "kernels.h"

#if LANES == 16 || defined(__aarch64__) /* 32 registers */
#define WIDEST 4
#else
#define WIDEST 2
#endif

/* Without it the compiler works out addresses in advance, and runs out of registers. */
#define OPAQUE(value) __asm__ volatile("" : "+r"(value))

#define ROWS UNROLLED for (int i = 0; i < rows; i++)
#define VECTORS UNROLLED for (int j = 0; j < vectors; j++)
#define OVER(matrix, statement)                      \
    {                                                \
        long step = p->c_row;                        \
        float *line = (float *)matrix + row * step;  \
        ROWS {                                       \
            VECTORS {                                \
                vec *place = &AT(line + j * LANES);  \
                statement;                           \
            }                                        \
            line += step;                            \
            OPAQUE(line);                            \
        }                                            \
    }
#define TERM(factor)                                            \
    {                                                           \
        vec terms[4];                                           \
        VECTORS terms[j] = AT(b + j * LANES);                   \
        ROWS VECTORS ADD(sums[i][j], factor, terms[j]);         \
        b += b_row;                                             \
        OPAQUE(b);                                              \
    }

/* Either the rows of a are contiguous, or its columns. */
INLINE void tile(const Product *p, long row, const int rows, const int vectors, const int by_rows) {
    const float *a[8] = {p->a + row * p->a_row}, *b = p->b;
    long b_row = p->b_row, left = p->k;
    vec sums[8][4];
    if (left >= 64) { /* long enough to hide a fetch from memory */
        OVER(p->c, __builtin_prefetch(place, 1, 2))
        if (p->gate) OVER(p->gate, __builtin_prefetch(place, 0, 2))
    }
    if (p->start) OVER(p->start, sums[i][j] = *place)
    else ROWS VECTORS sums[i][j] = (vec){0};
    if (by_rows) {
        ROWS if (i) a[i] = a[i - 1] + p->a_row;
        for (; left >= 4; left -= 4) {
            ROWS OPAQUE(a[i]);
            UNROLLED for (int k = 0; k < 4; k++) TERM(a[i][k])
            ROWS a[i] += 4;
        }
        for (; left; left--) {
            ROWS OPAQUE(a[i]);
            TERM(*a[i])
            ROWS a[i]++;
        }
    } else {
        for (long step = p->a_column; left; left--, a[0] += step) TERM(a[0][i])
    }
    if (p->bias) ROWS VECTORS sums[i][j] += AT(p->bias + j * LANES);
    if (p->relu) ROWS VECTORS sums[i][j] = gated(sums[i][j], sums[i][j]);
    if (p->gate) OVER(p->gate, sums[i][j] = gated(sums[i][j], *place))
    OVER(p->c, *place = sums[i][j])
}

#define TILE(name, ...) \
    static __attribute__((noinline)) void name(const Product *p, long row) { tile(p, row, __VA_ARGS__); }
#define PANEL(name, most, ...)                                                                    \
    TILE(name##_most, most, __VA_ARGS__) TILE(name##_4, 4, __VA_ARGS__) TILE(name##_1, 1, __VA_ARGS__) \
    static void name(const Product *p) {                                                          \
        long row = 0;                                                                             \
        for (; p->m - row >= most && p->m - row != most + 2; row += most) name##_most(p, row);    \
        for (; p->m - row >= 4; row += 4) name##_4(p, row);                                       \
        for (; row < p->m; row++) name##_1(p, row);                                               \
    }
