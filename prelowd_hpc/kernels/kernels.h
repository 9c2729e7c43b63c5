/* Vectors of LANES floats, and the one matrix product that all kernels are made of.
 *
 * Every width is a multiple of LANES. Each thread has a fixed share of the work, so equal threads give equal numbers.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* A script in front of the compiler can add flags that setup.py never sees. Without this build torch does the work. */
#if (LANES < 8 && defined(__SSE4_1__)) || (LANES < 16 && defined(__AVX512F__)) || \
    (!defined(__AVX512BF16__) && defined(__AVX512VL__)) || defined(__BMI2__)
#error "The compiler adds instructions of its own, which older nodes may lack. Set CC to a plain gcc or clang."
#endif

#ifdef _OPENMP
#include <omp.h>
#define THREAD omp_get_thread_num()
#else
#define THREAD 0
#endif

#define EXPORTED __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define AT(place) (*(vec *)(place))

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int bits __attribute__((vector_size(4 * LANES)));

/* c = a b + start + bias, of shape (m, n) from k terms. Each `_row` is a stride, and one of a's two
 * strides is 1. What is NULL is left out.
 */
typedef struct {
    long m, n, k;
    const float *a;
    long a_row, a_column;
    const float *b;
    long b_row;
    float *c;
    long c_row;
    const float *start; /* laid out like c */
    const float *bias;
    const float *gate; /* laid out like c, which becomes zero where this is not positive */
    long relu;
    long rounds; /* a and b may be rounded to bf16 */
} Product;

void multiply(Product *p); /* which it uses up */
long multiply_rounded(const Product *p); /* returns how many of the columns it has done */
#define MULTIPLY(...) multiply(&(Product){__VA_ARGS__})

INLINE long least(long a, long b) { return a < b ? a : b; }

/* Some rows, columns and terms. Later terms start from the sum of earlier ones, and the last ones finish it. */
INLINE Product part_of(const Product *p, long row, long m, long column, long n, long term, long k) {
    long at = row * p->c_row + column;
    int ends = term + k == p->k;
    return (Product){m, n, k, p->a + row * p->a_row + term * p->a_column, p->a_row, p->a_column,
                     p->b + term * p->b_row + column, p->b_row, p->c + at, p->c_row,
                     term ? p->c + at : p->start ? p->start + at : NULL, ends && p->bias ? p->bias + column : NULL,
                     ends && p->gate ? p->gate + at : NULL, ends && p->relu};
}

/* As in torch, a NaN passes. */
INLINE vec gated(vec x, vec gate) { return (vec)((bits)x & ~(gate <= 0)); }

INLINE float *scratch(long floats) {
    void *memory;
    if (posix_memalign(&memory, 64, floats * sizeof(float))) abort();
    return memory;
}

INLINE float *zeroed(float *values, long count) { return memset(values, 0, count * sizeof(float)); }

/* Memory that comes fresh from the system costs a fault for each page. */
INLINE void use_large_pages(float *values, long count) {
#ifdef MADV_HUGEPAGE
    const size_t page = 2 << 20, from = ((size_t)values + page - 1) & -page, to = (size_t)(values + count) & -page;
    if (to > from + 8 * page) madvise((void *)from, to - from, MADV_HUGEPAGE);
#endif
}
