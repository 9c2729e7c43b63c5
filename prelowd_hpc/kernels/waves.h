/* The truncated Fourier transform of a line, at a quarter of the cost of its matrix.
 *
 * With the points at the cells' centres, the points q, N - 1 - q, N/2 + q and N/2 - 1 - q differ for every wave in
 * sign alone, and the signs repeat every four rows: cosine and sine of an even mode, then of an odd one. So each
 * class of rows needs the first quarter of the points, after sums and differences of the four. `fold` is 4 where that
 * holds. Between walls only q and N - 1 - q pair up, the rows are even and odd by turns, and `fold` is 2. Else it is 1.
 * `waves` is (fold, rows of a class, points / fold), and a spectrum's rows lie `plane` apart.
 */
#include "network.h"

#define SPAN 64    /* points of a block */
#define COLUMNS 64 /* and its most columns. A block is (fold, SPAN / fold, COLUMNS) */

typedef struct {
    long points, rows, fold, plane;
} Line;

INLINE long point(Line line, long q, int which) {
    return which == 0 ? q : which == 1 ? line.points - 1 - q : line.points / 2 + (which == 2 ? q : -1 - q);
}

INLINE float *in_block(float *block, long fold, long q, int which) {
    return block + (which * (SPAN / fold) + q) * COLUMNS;
}

/* From the points to their classes, and back. */
INLINE void butterfly(vec *v, const int fold) {
    if (fold == 1) return;
    vec a = v[0] + v[1], b = v[0] - v[1];
    if (fold == 2) {
        v[0] = a, v[1] = b;
    } else {
        vec c = v[2] + v[3], d = v[2] - v[3];
        v[0] = a + c, v[1] = b + d, v[2] = a - c, v[3] = b - d;
    }
}

INLINE const float *of_class(Line line, const float *waves, long which) {
    return waves + which * ((line.rows + line.fold - 1) / line.fold) * (line.points / line.fold);
}

#define FOLDS UNROLLED for (int i = 0; i < fold; i++)

/* The block of `count` points from `first` on, by class. */
INLINE void from_spectrum(Line line, const float *waves, long first, long count, long columns, const float *spectrum,
                          float *block) {
    for (long i = 0, fold = line.fold; i < fold; i++)
        MULTIPLY(count, columns, (line.rows - i + fold - 1) / fold, of_class(line, waves, i) + first, 1,
                 line.points / fold, spectrum + i * line.plane, fold * line.plane, in_block(block, fold, 0, i),
                 COLUMNS);
}

/* The first block sets the spectrum, and the others add to it. */
INLINE void to_spectrum(Line line, const float *waves, long first, long count, long columns, float *block,
                        float *spectrum) {
    for (long i = 0, fold = line.fold; i < fold; i++, spectrum += line.plane)
        MULTIPLY((line.rows - i + fold - 1) / fold, columns, count, of_class(line, waves, i) + first,
                 line.points / fold, 1, in_block(block, fold, 0, i), COLUMNS, spectrum, fold * line.plane,
                 first ? spectrum : NULL);
}

#define EACH_BLOCK                                                                                  \
    for (long first = 0, count; count = least(SPAN / fold, line.points / fold - first), count > 0; \
         first += SPAN / fold)
