/* One finite-volume sweep, as numerics/finite_volume.py's sweep_in_torch takes it.
 *
 * It is compiled at run time, after FIELDS, WEIGHTS and the traced stages. A thread copies a tile of neighbouring lines
 * into its buffers, as [cells with ghosts][width], and takes it through all stages while it is in the cache.
 */

enum { GHOSTS = 2, LANES = 16 };
/* The first buffer of each quantity. Face j lies between the cells j and j + 1. */
enum { U = 0, LEFT = FIELDS, RIGHT = 2 * FIELDS, FLUX = 3 * FIELDS, NEW = 4 * FIELDS, TROUBLED = 5 * FIELDS,
       SPEEDS = TROUBLED + 1, BOUNDS = SPEEDS + 4, BUFFERS = BOUNDS + 4 };

typedef struct { real *buffers; long length, width; } Tile;
typedef struct { int first, count, cell; } Group; /* `count` buffers from `first`, each from that cell on */
typedef void Stage(long, real *const *, real *const *, const real *);

static inline real *at(Tile t, int buffer, long cell) { return t.buffers + buffer * t.length + cell * t.width; }

static inline void run(Stage *stage, Tile t, long cells, const real *parameters, Group out, const Group *in) {
    real *inputs[3 * FIELDS + 9], *outputs[2 * FIELDS + 4], **next = inputs;
    for (; in->count; in++)
        for (int k = 0; k < in->count; k++) *next++ = at(t, in->first + k, in->cell);
    for (int k = 0; k < out.count; k++) outputs[k] = at(t, out.first + k, out.cell);
    /* Whole vectors: the buffers have room, and nothing reads the surplus. */
    stage((cells * t.width + LANES - 1) / LANES * LANES, inputs, outputs, parameters);
}
#define RUN(stage, cells, first, count, cell, ...) \
    run(stage, t, cells, p, (Group){first, count, cell}, (Group[]){__VA_ARGS__, {0}})

/* The largest of some speeds, or infinity if one is NaN. */
static real largest(const real *values, long count) {
    real most = 0, total = 0;
#pragma omp simd reduction(max : most) reduction(+ : total)
    for (long i = 0; i < count; i++) most = values[i] > most ? values[i] : most, total += values[i];
    return total == total ? most : INFINITY;
}

static void step(Tile t, long n, const long *ghosts, const real *p) {
    RUN(reconstruct, n + 2, LEFT, 2 * FIELDS, 1, {U, FIELDS, 0}, {U, FIELDS, 1}, {U, FIELDS, 2}, {SPEEDS, 4, 1});
    RUN(riemann, n + 1, FLUX, FIELDS, 1, {RIGHT, FIELDS, 1}, {LEFT, FIELDS, 2}, {BOUNDS, 4, 1});
    real *flags = at(t, TROUBLED, GHOSTS);
    memset(flags, 0, n * t.width * sizeof(real));
    for (int known = 0, count;; known = count) {
        RUN(update, n, NEW, FIELDS + 1, 2, {U, FIELDS, 2}, {FLUX, FIELDS, 1}, {FLUX, FIELDS, 2}, {BOUNDS, 4, 1},
            {BOUNDS, 4, 2}, {TROUBLED, 1, 2});
        count = 0;
#pragma omp simd reduction(+ : count)
        for (long i = 0; i < n * t.width; i++) count += flags[i] > 0;
        if (count == known) return;
        memcpy(flags - t.width, flags + ghosts[1] * t.width, t.width * sizeof(real));
        memcpy(flags + n * t.width, flags + ghosts[2] * t.width, t.width * sizeof(real));
        RUN(fallback, n + 1, FLUX, FIELDS, 1, {U, FIELDS, 1}, {U, FIELDS, 2}, {FLUX, FIELDS, 1}, {BOUNDS, 4, 1},
            {TROUBLED, 1, 1}, {TROUBLED, 1, 2});
    }
}

/* Copies n rows of `used` values. */
static inline void copy(real *to, long to_stride, const real *from, long from_stride, long n, long used) {
    if (to_stride == 1 && from_stride == 1) memcpy(to, from, n * sizeof(real));
    else if (used == LANES)
        for (long j = 0; j < n; j++) memcpy(to + j * to_stride, from + j * from_stride, LANES * sizeof(real));
    else
        for (long j = 0; j < n; j++) memcpy(to + j * to_stride, from + j * from_stride, used * sizeof(real));
}

/* `state` and `result` are (batch, FIELDS, outer, n, inner), and the sweep is along n. Without a result it only
 * measures. `layout` has batch, outer, n, inner and the threads, and then Axis.ghosts and Axis.order. `fastest` starts
 * as zeros. Returns 1 if memory ran out. */
int sweep(const real *state, real *result, const long *layout, const real *weights, const real *signs,
          const real *values, const double *steps, double *fastest) {
    const long batch = layout[0], outer = layout[1], n = layout[2], inner = layout[3], *ghosts = layout + 5;
    const long *order = ghosts + 2 * GHOSTS, width = inner > 1 ? LANES : 1, across = (inner + width - 1) / width;
    /* An odd number of vectors, so that the buffers fall into different sets of the cache. */
    const long tiles = batch * outer * across, length = (((n + 2 * GHOSTS) * width / LANES + 2) | 1) * LANES;
    int failed = 0;
#pragma omp parallel num_threads(layout[4]) if (tiles > 1 && batch * outer * n * inner > 2048) reduction(| : failed)
    {
        FLUSH_SUBNORMALS;
        Tile t = {aligned_alloc(LANES * sizeof(real), BUFFERS * length * sizeof(real)), length, width};
        failed = !t.buffers;
        if (!failed && width == 1) memset(t.buffers, 0, BUFFERS * length * sizeof(real)); /* for the surplus */
#pragma omp for schedule(static)
        for (long tile = 0; tile < tiles; tile++) {
            if (failed) continue;
            const long sample = tile / across / outer, column = tile % across * width;
            const long used = inner - column < width ? inner - column : width, field_size = outer * n * inner;
            const long start = sample * FIELDS * field_size + tile / across % outer * n * inner + column;
            real p[WEIGHTS + 1];
            memcpy(p, weights + sample * WEIGHTS, WEIGHTS * sizeof(real));
            p[WEIGHTS] = steps[sample];
            for (int k = 0; k < FIELDS; k++) {
                real *line = at(t, U + k, GHOSTS);
                copy(line, width, state + start + order[k] * field_size, inner, n, used);
                for (long j = 0; j < n * (used < width); j++)
                    for (long i = used; i < width; i++) line[j * width + i] = line[j * width];
                for (int g = 0; g < 2 * GHOSTS; g++)
                    for (long i = 0, high = g >= GHOSTS; i < width; i++)
                        at(t, U + k, g + high * n)[i] = signs[k] * line[ghosts[g] * width + i] + values[high * FIELDS + k];
            }
            RUN(speeds, n + 2, SPEEDS, 4, 1, {U, FIELDS, 1});
            RUN(bounds, n + 1, BOUNDS, 4, 1, {U, FIELDS, 1}, {U, FIELDS, 2}, {SPEEDS, 4, 1}, {SPEEDS, 4, 2});
            const double most = largest(at(t, BOUNDS + 3, 1), (n + 1) * width);
            double known;
#pragma omp atomic read
            known = fastest[sample];
            if (most > known) {
#pragma omp critical
                if (most > fastest[sample]) {
#pragma omp atomic write
                    fastest[sample] = most;
                }
            }
            if (!result) continue;
            if (steps[sample]) step(t, n, ghosts, p);
            for (int k = 0; k < FIELDS; k++)
                copy(result + start + order[k] * field_size, inner, at(t, (steps[sample] ? NEW : U) + k, GHOSTS), width,
                     n, used);
        }
        free(t.buffers);
        KEEP_SUBNORMALS;
    }
    return failed;
}
