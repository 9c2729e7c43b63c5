/* From float32 to pairs of bf16. */
#include <immintrin.h>

INLINE __mmask16 first(long count) { return count >= 16 ? 0xffff : count > 0 ? (1 << count) - 1 : 0; }

INLINE __m512i rounded(__m512 low, __m512 high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }

/* 32 terms, as far as there are any `left`. */
INLINE __m512i of_a_row(const float *row, long left) {
    if (left >= 32) return rounded(_mm512_loadu_ps(row), _mm512_loadu_ps(row + 16));
    return rounded(_mm512_maskz_loadu_ps(first(left), row), _mm512_maskz_loadu_ps(first(left - 16), row + 16));
}

/* Of two rows that lie `step` apart, as far as there are any `left`. */
INLINE __m512i paired(const float *row, long step, long left, __mmask16 mask) {
    const __m512i order = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                                           21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    return _mm512_permutexvar_epi16(order, rounded(_mm512_maskz_loadu_ps(left > 0 ? mask : 0, row),
                                                   _mm512_maskz_loadu_ps(left > 1 ? mask : 0, row + step)));
}
