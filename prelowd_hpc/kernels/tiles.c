/* Products on Intel's matrix units. The operands are rounded to bf16 as they are copied, and all else stays float32. */
#include "kernels.h"

#ifdef __AMX_BF16__
#include <sys/syscall.h>
#include <unistd.h>

#include "rounding.h"

#define DEEPEST 256 /* terms, and columns, that are copied at once */
#define WIDEST 256

/* A tile of a has 32 terms of each of 16 rows. One of b has 16 pairs of terms, and in each pair 16 columns. */
typedef struct {
    __m512i rows[16];
} Tile;

/* Linux hands the units out on request. */
EXPORTED long can_run(long threads) { return !syscall(SYS_arch_prctl, 0x1023, 18); }

/* Four perfect shuffles transpose 16 by 16. */
INLINE void transpose(__m512i *v) {
    const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    UNROLLED for (int round = 0; round < 4; round++) {
        __m512i next[16];
        UNROLLED for (int i = 0; i < 8; i++) {
            next[2 * i] = _mm512_permutex2var_epi32(v[i], low, v[i + 8]);
            next[2 * i + 1] = _mm512_permutex2var_epi32(v[i], high, v[i + 8]);
        }
        _Pragma("GCC unroll 16") for (int i = 0; i < 16; i++) v[i] = next[i];
    }
}

/* 16 rows, into every other tile. */
static void copy_a(const Product *p, long row, Tile *to) {
    const long m = p->m - row, terms = p->k, a_row = p->a_row, a_column = p->a_column;
    const float *a = p->a + row * a_row;
    for (long i = 0; a_column == 1 && i < 16; i++, a += a_row)
        for (long k = 0, left = i < m ? terms : 0; k < terms; k += 32, left -= 32)
            to[k / 16].rows[i] = of_a_row(a + k, left);
    for (long k = 0; a_column != 1 && k < terms; k += 32) {
        __m512i v[16];
        _Pragma("GCC unroll 16") for (int i = 0; i < 16; i++)
            v[i] = paired(a + (k + 2 * i) * a_column, a_column, terms - k - 2 * i, first(m));
        transpose(v);
        _Pragma("GCC unroll 16") for (int i = 0; i < 16; i++) to[k / 16].rows[i] = v[i];
    }
}

/* Each 32 columns get `tiles` tiles, two for each 32 terms. */
static void copy_b(const Product *p, long tiles, Tile *to) {
    const long n = p->n, terms = p->k, step = p->b_row;
    for (long k = 0; k < 16 * tiles; k += 2) {
        const float *b = p->b + k * step;
        Tile *place = to + k / 32 * 2;
        for (long j = 0, i = k % 32 / 2; j < n; j += 32, place += tiles)
            UNROLLED for (int half = 0; half < 2; half++) {
                const float *from = b + j + 16 * half;
                __builtin_prefetch(from + 8 * step, 0, 2), __builtin_prefetch(from + 9 * step, 0, 2);
                place[half].rows[i] = terms - k > 1 ? paired(from, step, 2, -1) : paired(from, step, terms - k, -1);
            }
    }
}

INLINE void finish(const Product p, long row, long column, float sums[32][32]) {
    vec bias[2] = {0};
    if (p.bias) bias[0] = AT(p.bias + column), bias[1] = AT(p.bias + column + 16);
    for (long i = 0, rows = least(32, p.m - row), at = row * p.c_row + column; i < rows; i++, at += p.c_row)
        UNROLLED for (int j = 0; j < 2; j++) {
            vec v = AT(sums[i] + 16 * j) + bias[j];
            if (p.start) v += AT(p.start + at + 16 * j);
            if (p.relu) v = gated(v, v);
            if (p.gate) v = gated(v, AT(p.gate + at + 16 * j));
            AT(p.c + at + 16 * j) = v;
        }
}

/* A few rows of what `finish` will touch, and of the a that comes next. */
INLINE void foresee(const Product p, long row, long column, long from, long to) {
    for (long i = row + from; i < least(row + to, p.m); i++)
        UNROLLED for (long j = 0, at = i * p.c_row + column; j < 32; j += 16) {
            __builtin_prefetch(p.c + at + j, 1, 2);
            if (p.start && p.start != p.c) __builtin_prefetch(p.start + at + j, 0, 2);
            if (p.gate) __builtin_prefetch(p.gate + at + j, 0, 2);
            if (p.a_column == 1 && column < p.k) __builtin_prefetch(p.a + (i + 32) * p.a_row + column + j, 0, 2);
        }
}

/* The units work on 32 by 32 sums while the vector units finish those before. */
static void in_one_go(const Product *p) {
    Tile a[DEEPEST / 16], b[DEEPEST / 16 * WIDEST / 32];
    float sums[32][32] __attribute__((aligned(64)));
    long tiles = (p->k + 31) / 32 * 2, share = (31 + tiles) / tiles, last_row = -1, last_column = 0;
    copy_b(p, tiles, b);
    for (long row = 0; row < p->m; row += 32) {
        copy_a(p, row, a), copy_a(p, row + 16, a + 1);
        __asm__ volatile("" : : "r"(a), "r"(b) : "memory"); /* the compiler does not know that tiles read memory */
        for (long column = 0; column < p->n; column += 32) {
            const Tile *right = b + column / 32 * tiles;
            _tile_zero(0);
            _tile_zero(1);
            _tile_zero(2);
            _tile_zero(3);
            for (long t = 0; t < tiles; t += 2) {
                _tile_loadd(4, a + t, 64);
                _tile_stream_loadd(6, right + t, 64);
                _tile_dpbf16ps(0, 4, 6);
                _tile_stream_loadd(7, right + t + 1, 64);
                _tile_dpbf16ps(1, 4, 7);
                _tile_loadd(5, a + t + 1, 64);
                _tile_dpbf16ps(2, 5, 6);
                _tile_dpbf16ps(3, 5, 7);
                foresee(*p, row, column, t * share, least((t + 2) * share, 32));
            }
            if (last_row >= 0) finish(*p, last_row, last_column, sums);
            __asm__ volatile("" ::: "memory");
            _tile_stored(0, sums[0], 128);
            _tile_stored(1, sums[0] + 16, 128);
            _tile_stored(2, sums[16], 128);
            _tile_stored(3, sums[16] + 16, 128);
            last_row = row, last_column = column;
        }
    }
    finish(*p, last_row, last_column, sums);
}

long multiply_rounded(const Product *p) {
    static const struct {
        char palette, unused[15];
        short bytes[16];
        char rows[16];
    } shapes = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    long n = p->m && p->k ? p->n / 32 * 32 : 0;
    _tile_loadconfig(&shapes);
    for (long j = 0; j < n; j += WIDEST)
        for (long k = 0; k < p->k; k += DEEPEST) {
            Product part = part_of(p, 0, p->m, j, least(WIDEST, n - j), k, least(DEEPEST, p->k - k));
            in_one_go(&part);
        }
    return n;
}
#endif
