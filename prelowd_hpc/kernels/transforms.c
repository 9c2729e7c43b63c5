/* Between values, (before, points, after), and their spectrum, (planes, before, after).
 *
 * Between walls the rows of cosines and of sines stay in the cache, and each channel of a plane is from one of them.
 */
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
                FOLDS AT(in_block(block, fold, q, i) + j) = v[i];
            }
        to_spectrum(line, waves, first, count, columns, block, spectrum);
    }
}

#define EACH_VECTOR_BETWEEN_WALLS(statement)                                                                     \
    for (long j = 0, width = net->blocks->outputs; j < columns; j += LANES) {                                    \
        const vec is_even = AT(axis->kept + (column + j) % width), is_odd = 1 - is_even;                         \
        for (long mode = 0; mode < net->modes; mode++) {                                                         \
            float *cosine = rows + axis->row_of[2 * mode] * COLUMNS + j;                                         \
            float *sine = rows + axis->row_of[2 * mode + 1] * COLUMNS + j;                                       \
            statement;                                                                                           \
        }                                                                                                        \
    }
#define BY_FOLD(function, ...)                             \
    (line.fold == 4   ? function(line, 4, __VA_ARGS__)     \
     : line.fold == 2 ? function(line, 2, __VA_ARGS__)     \
                      : function(line, 1, __VA_ARGS__))

void analyse(long threads, const Network *net, const Axis *axis, long plane, const float *waves, long before,
             long after, const float *values, float *spectrum) {
    const Line line = {axis->points, axis->rows, axis->fold, axis->kept ? COLUMNS : plane};
#pragma omp parallel num_threads(threads)
    {
        float *rows = axis->kept ? zeroed(scratch((line.rows + 1) * COLUMNS), (line.rows + 1) * COLUMNS) : NULL;
#pragma omp for schedule(static) collapse(2) nowait
        for (long slice = 0; slice < before; slice++)
            for (long column = 0; column < after; column += COLUMNS) {
                long columns = least(COLUMNS, after - column), ahead = ahead_of(line, after, column);
                const float *from = values + slice * line.points * after + column;
                float *to = spectrum + slice * after + column;
                for (long row = 0; row < planes_of(net, axis); row++)
                    for (long j = 0; j < columns; j += 16) __builtin_prefetch(to + row * plane + columns + j, 1, 2);
                BY_FOLD(analyse_columns, waves, after, columns, ahead, from, rows ? rows : to);
                if (rows)
                    EACH_VECTOR_BETWEEN_WALLS(AT(to + mode * plane + j) = is_even * AT(cosine) + is_odd * AT(sine))
            }
        free(rows);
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
                FOLDS v[i] = AT(in_block(block, fold, q, i) + j);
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
void synthesise(long threads, const Network *net, const Axis *axis, long plane, const float *waves, long before,
                long after, const float *spectrum, const float *base, float *values) {
    const Line line = {axis->points, axis->rows, axis->fold, axis->kept ? COLUMNS : plane};
#pragma omp parallel num_threads(threads)
    {
        float *rows = axis->kept ? scratch((line.rows + 1) * COLUMNS) : NULL;
#pragma omp for schedule(static) collapse(2) nowait
        for (long slice = 0; slice < before; slice++)
            for (long column = 0; column < after; column += COLUMNS) {
                long columns = least(COLUMNS, after - column), ahead = ahead_of(line, after, column);
                long corner = slice * line.points * after + column;
                const float *from = spectrum + slice * after + column, *start = base ? base + corner : NULL;
                for (long row = 0; row < planes_of(net, axis); row++)
                    for (long j = 0; j < columns; j += 16) __builtin_prefetch(from + row * plane + columns + j, 0, 2);
                if (rows)
                    EACH_VECTOR_BETWEEN_WALLS(vec v = AT(from + mode * plane + j); AT(cosine) = is_even * v;
                                              AT(sine) = is_odd * v)
                BY_FOLD(synthesise_columns, waves, after, columns, ahead, rows ? rows : from, start, values + corner);
            }
        free(rows);
    }
}
