/* Between values, (before, points, after), and their spectrum, (rows, before, after). */
#include "waves.h"

/* The hardware does not foresee rows that lie far apart. `ahead` is the way to the same place in a later block. */
INLINE long ahead_of(Line line, long after, long column) {
    return column + COLUMNS < after ? COLUMNS : line.points * after - column;
}

INLINE void analyse_columns(Line line, const int fold, const float *waves, long after, long columns, long ahead,
                            const float *values, float *spectrum) {
    float block[SPAN * COLUMNS] __attribute__((aligned(64)));
    EACH_BLOCK {
        for (long q = 0; q < count; q++)
            for (long j = 0; j < columns; j += LANES) {
                vec v[4];
                FOLDS {
                    const float *place = values + point(line, first + q, i) * after + j;
                    __builtin_prefetch(place + ahead, 0, 2);
                    v[i] = AT(place);
                }
                butterfly(v, fold);
                FOLDS AT(in_block(block, q, i) + j) = v[i];
            }
        to_spectrum(line, waves, first, count, columns, block, spectrum);
    }
}

void analyse(long threads, const Axis *axis, long rows, long plane, const float *waves, long before, long after,
             const float *values, float *spectrum) {
    long points = axis->points, fold = axis->fold;
    Line line = {points, rows, fold, plane};
#pragma omp parallel for num_threads(threads) schedule(static) collapse(2)
    for (long slice = 0; slice < before; slice++)
        for (long column = 0; column < after; column += COLUMNS) {
            long columns = least(COLUMNS, after - column), ahead = ahead_of(line, after, column);
            const float *from = values + slice * points * after + column;
            float *to = spectrum + slice * after + column;
            for (long row = 0; row < rows; row++)
                for (long j = 0; j < columns; j += 16) __builtin_prefetch(to + row * plane + columns + j, 1, 2);
            if (fold == 4) analyse_columns(line, 4, waves, after, columns, ahead, from, to);
            else analyse_columns(line, 1, waves, after, columns, ahead, from, to);
        }
}

INLINE void synthesise_columns(Line line, const int fold, const float *waves, long after, long columns, long ahead,
                               const float *spectrum, const float *base, float *values) {
    float block[SPAN * COLUMNS] __attribute__((aligned(64)));
    EACH_BLOCK {
        from_spectrum(line, waves, first, count, columns, spectrum, block);
        for (long q = 0; q < count; q++)
            for (long j = 0; j < columns; j += LANES) {
                vec v[4];
                FOLDS v[i] = AT(in_block(block, q, i) + j);
                butterfly(v, fold);
                FOLDS {
                    long place = point(line, first + q, i) * after + j;
                    __builtin_prefetch(values + place + ahead, 1, 2);
                    if (base) __builtin_prefetch(base + place + ahead, 0, 2);
                    if (base) v[i] += AT(base + place);
                    AT(values + place) = v[i];
                }
            }
    }
}

/* `base`, which is added, may be NULL or `values`. */
void synthesise(long threads, const Axis *axis, long rows, long plane, const float *waves, long before, long after,
                const float *spectrum, const float *base, float *values) {
    long points = axis->points, fold = axis->fold;
    Line line = {points, rows, fold, plane};
#pragma omp parallel for num_threads(threads) schedule(static) collapse(2)
    for (long slice = 0; slice < before; slice++)
        for (long column = 0; column < after; column += COLUMNS) {
            long columns = least(COLUMNS, after - column), ahead = ahead_of(line, after, column);
            long corner = slice * points * after + column;
            const float *from = spectrum + slice * after + column, *start = base ? base + corner : NULL;
            for (long row = 0; row < rows; row++)
                for (long j = 0; j < columns; j += 16) __builtin_prefetch(from + row * plane + columns + j, 0, 2);
            if (fold == 4) synthesise_columns(line, 4, waves, after, columns, ahead, from, start, values + corner);
            else synthesise_columns(line, 1, waves, after, columns, ahead, from, start, values + corner);
        }
}
