/* The method of lines for a traced stencil, with the Runge-Kutta pair 4(3) whose last stage is the next one's first.
 *
 * It is compiled at run time for one grid, after the loops `rate` and `truncation` and the constants that stencil.py
 * defines. A state is (batch, CHANNELS, *padded grid), with ghost cells around NX x NY x NZ points. A 2D grid has NY = 1.
 * A thread takes a plane of constant x through the stencil and the stage's arithmetic row by row, and fills its ghosts.
 */
enum { BEGIN, CHECK, FIRST, SECOND, THIRD, FOURTH, LAST, SUMS = 3 };
typedef struct { real *u, *slope, *next, *next_slope, *spare; } Arrays;

static inline long mirrored(int axis, long n, long ghost) {
    return PERIODIC[axis] ? (ghost + n) % n : ghost < 0 ? -1 - ghost : 2 * n - 1 - ghost;
}

static inline void scaled(real *restrict to, const real *restrict from, real sign) {
#pragma omp simd
    for (long i = 0; i < ROW; i++) to[i] = sign * from[i];
}

/* Fills all ghost cells that copy the plane x of one sample. */
static void fill_ghosts(real *sample, long x) {
    for (int c = 0; c < CHANNELS; c++) {
        real *origin = sample + c * SIZE + ORIGIN, *plane = origin + x * PLANE;
        for (real *row = plane; row < plane + NY * ROW; row += ROW)
#pragma GCC unroll 16
            for (long g = 0; g < GHOSTS; g++) {
                row[-1 - g] = SIGNS[2][c] * row[mirrored(2, NZ, -1 - g)];
                row[NZ + g] = SIGNS[2][c] * row[mirrored(2, NZ, NZ + g)];
            }
        for (long g = 0; g < 2 * GHOSTS * (NY > 1); g++) {
            const long y = g < GHOSTS ? -1 - g : NY + g - GHOSTS;
            scaled(plane + y * ROW - GHOSTS, plane + mirrored(1, NY, y) * ROW - GHOSTS, SIGNS[1][c]);
        }
        for (long g = 0; g < 2 * GHOSTS * (x < GHOSTS || x >= NX - GHOSTS); g++) {
            const long to = g < GHOSTS ? -1 - g : NX + g - GHOSTS, rows = GHOSTS * (NY > 1);
            for (long y = -rows; mirrored(0, NX, to) == x && y < NY + rows; y++)
                scaled(origin + to * PLANE + y * ROW - GHOSTS, plane + y * ROW - GHOSTS, SIGNS[0][c]);
        }
    }
}

typedef real Rows[CHANNELS][ROW];
#define ON_ROW(loop)                                                                       \
    static __attribute__((noinline)) void loop##_of(real *at, Rows k, const real *weights) { \
        loop(NZ, (real *[]){NEIGHBOURS(at)}, (real *[]){EACH_CHANNEL(k)}, weights);        \
    }
ON_ROW(rate)
ON_ROW(truncation)

#define EACH_POINT _Pragma("omp simd") for (long i = 0; i < NZ; i++)
#define SUMMED _Pragma("omp simd reduction(+ : error, change, size)") for (long i = 0; i < NZ; i++)

/* One stage on one plane. `sums` gains the squares of the error, the change and the state, for each channel. */
static void on_plane(int stage, Arrays a, long sample, long x, real h, const real *weights, double *sums) {
    real *const reads[] = {a.u, a.u, 0, a.spare, a.next, a.spare, a.next};
    real *const writes[] = {0, 0, a.spare, a.next, a.spare, a.next, 0};
    _Alignas(64) Rows rates;
    for (long y = 0; y < NY; y++) {
        const long first = sample * CHANNELS * SIZE + ORIGIN + x * PLANE + y * ROW;
        if (stage == CHECK) truncation_of(a.u + first, rates, weights);
        else if (stage != FIRST) rate_of(reads[stage] + first, rates, weights);
        for (long c = 0, at = first; c < CHANNELS; c++, at += SIZE) {
            const real *k = rates[c], *u = a.u + at;
            real *slope = a.slope + at, *next = a.next + at, *total = a.next_slope + at, *spare = a.spare + at;
            real error = 0, change = 0, size = 0;
            switch (stage) {
            case BEGIN: EACH_POINT slope[i] = k[i]; continue;
            case FIRST: EACH_POINT spare[i] = u[i] + h / 2 * slope[i]; continue;
            case SECOND: EACH_POINT total[i] = slope[i] + 2 * k[i], next[i] = u[i] + h / 2 * k[i]; continue;
            case THIRD: EACH_POINT total[i] += 2 * k[i], spare[i] = u[i] + h * k[i]; continue;
            case FOURTH: EACH_POINT next[i] = u[i] + h / 6 * (total[i] + k[i]), total[i] = k[i]; continue;
            case CHECK:
                SUMMED error += k[i] * k[i], change += slope[i] * slope[i], size += u[i] * u[i];
                error *= h * h, change *= h * h;
                break;
            case LAST:
                SUMMED {
                    const real wrong = h / 6 * (k[i] - total[i]), moved = next[i] - u[i];
                    error += wrong * wrong, change += moved * moved, size += u[i] * u[i], total[i] = k[i];
                }
            }
            sums[c] += error, sums[CHANNELS + c] += change, sums[2 * CHANNELS + c] += size;
        }
    }
    if (writes[stage]) fill_ghosts(writes[stage] + sample * CHANNELS * SIZE, x);
}

/* Runs the stages from `first` to `last`. BEGIN fills the ghosts of u and computes its slope. CHECK measures the
 * truncation error at u, and FIRST to LAST take a step of length h to `next`. `sums` is (batch, NX, SUMS, CHANNELS), so
 * that no sum depends on the number of threads. */
void stages(long threads, long batch, long first, long last, double h, const real *weights, double *sums, real *u,
            real *slope, real *next, real *next_slope, real *spare) {
    const Arrays a = {u, slope, next, next_slope, spare};
#pragma omp parallel num_threads(threads) if (batch * NX * NY * NZ > 8192)
    {
        FLUSH_SUBNORMALS;
        if (first == BEGIN) {
#pragma omp for schedule(static)
            for (long plane = 0; plane < batch * NX; plane++) fill_ghosts(u + plane / NX * CHANNELS * SIZE, plane % NX);
        }
        for (int stage = first; stage <= last; stage++) {
#pragma omp for schedule(static)
            for (long plane = 0; plane < batch * NX; plane++)
                on_plane(stage, a, plane / NX, plane % NX, h, weights, sums + plane * SUMS * CHANNELS);
        }
        KEEP_SUBNORMALS;
    }
}
