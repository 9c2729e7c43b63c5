/* The pseudo-spectral method with an embedded ETDRK pair, from one snapshot to the next.
 *
 * It is compiled at run time for one equation and one periodic grid of NX x NY x NZ points, after the FFTs, the loops
 * and the constants that spectral.py defines. A 2D grid has NY = 1. The real transform is the one along x.
 *
 * All work is on vectors of LANES lines, and an evaluation of N passes through memory twice, or four times in 3D:
 *   a block is LANES lines along z. They are transformed, take a stage's arithmetic, and are transformed back;
 *   a column is LANES lines along x. They are transformed back, multiplied pointwise, and transformed.
 * In between, a field lies in `work` as (kx, y, vectors along z, real and imaginary part, LANES).
 */
#include <float.h>
#include <omp.h>

#define PAIR (2 * LANES)
#define Z_VECTORS ((NZ + LANES - 1) / LANES) /* the last may overlap the one before */
#define COLUMNS (NY * Z_VECTORS)
#define ROW (Z_VECTORS * PAIR)
#define MODES (BLOCKS * NZ * LANES)
#define WORK (BLOCKS * LANES * ROW + LANES) /* of a field. Rows that fill the last block stay zero */
#define POINTS (NX * NY * NZ)
#define EPSILON (sizeof(real) == 4 ? FLT_EPSILON : DBL_EPSILON)
#define AT(place) (*(vec *)(place))
#define UNROLLED _Pragma("GCC unroll 16")
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (indices){__VA_ARGS__})
#endif

typedef real vec __attribute__((vector_size(LANES * sizeof(real)), aligned(sizeof(real)), may_alias));
typedef __typeof__(_Generic((real)0, float: 0, double: 0L)) indices __attribute__((vector_size(sizeof(vec))));
enum { LOAD, STORE, BEGIN, RESUME, STAGE };
enum { OLD, NEW, RATE };

typedef struct {
    long substeps;
    double tolerance, noise, share_of_noise;
    real *const *tables, *const *weights; /* the latter for each level of halving, as far as they are made */
    real *coefficients, *fixed;
} Problem;

/* A thread's view of one sample. */
typedef struct {
    const Problem *problem;
    real *work, *slots[SLOTS], *weights;
    double *sums; /* (BLOCKS, 2, CHANNELS), so that no sum depends on the number of threads */
    real *lines;  /* its own: (FIELDS + 1, 2, PART), of which the last is spare */
} Sample;

#define RE(field) (s->lines + 2 * (field) * PART)
#define IM(field) (RE(field) + PART)
#define FORWARD(fft, from, to) fft(RE(from), IM(from), RE(to), IM(to))
#define BACKWARD(fft, from, to) fft(IM(from), RE(from), IM(to), RE(to))

static inline long z_of(long vector) { return vector * LANES < NZ - LANES ? vector * LANES : NZ - LANES; }

static inline __attribute__((always_inline)) void transpose(const real *from, long from_row, real *to, long to_row) {
    vec v[LANES], zipped[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) v[i] = AT(from + i * from_row);
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        UNROLLED for (int i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = SHUFFLE(v[i], v[i + LANES / 2], LOW_HALVES);
            zipped[2 * i + 1] = SHUFFLE(v[i], v[i + LANES / 2], HIGH_HALVES);
        }
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = zipped[i];
    }
    UNROLLED for (int i = 0; i < LANES; i++) AT(to + i * to_row) = v[i];
}

static void on_blocks(const Sample *s, int stage) {
#pragma omp for schedule(static)
    for (long block = 0; block < BLOCKS; block++) {
        real *rows = s->work + block * LANES * ROW, *spare = RE(FIELDS);
        _Alignas(64) real sums[2 * CHANNELS * LANES] = {0};
        for (long field = 0; field < TAKES[stage]; field++) {
            for (long i = 0; i < 2 * Z_VECTORS; i++)
                transpose(rows + field * WORK + i * LANES, ROW, spare + i % 2 * PART + z_of(i / 2) * LANES, LANES);
            FORWARD(FFT_Z, FIELDS, field);
        }
        ARITHMETIC[stage](block, s->lines, s->slots, s->weights, s->problem->tables, sums);
        for (long field = 0; field < GIVES[stage]; field++) {
            BACKWARD(FFT_Z, field, FIELDS);
            for (long i = 0; i < 2 * Z_VECTORS; i++)
                transpose(spare + i % 2 * PART + z_of(i / 2) * LANES, LANES, rows + field * WORK + i * LANES, ROW);
        }
        for (long k = 0; k < 2 * CHANNELS * (stage == LOAD || stage == STAGE + STAGES - 1); k++) {
            double total = 0;
            for (long i = 0; i < LANES; i++) total += sums[k * LANES + i];
            s->sums[block * 2 * CHANNELS + k] = total;
        }
    }
}

static void along_y(const Sample *s, long fields, int is_forward) {
    if (NY == 1 || !fields) return;
#pragma omp for schedule(static) collapse(2)
    for (long kx = 0; kx <= NX / 2; kx++)
        for (long field = 0; field < fields; field++)
            for (long vector = 0; vector < Z_VECTORS; vector++) {
                real *line = s->work + field * WORK + kx * NY * ROW + vector * PAIR;
                real *re = RE(0), *im = IM(0), *new_re = RE(1), *new_im = IM(1);
                for (long y = 0; y < NY; y++)
                    AT(re + y * LANES) = AT(line + y * ROW), AT(im + y * LANES) = AT(line + y * ROW + LANES);
                if (is_forward) FORWARD(FFT_Y, 0, 1);
                else BACKWARD(FFT_Y, 0, 1);
                for (long y = 0; y < NY; y++)
                    AT(line + y * ROW) = AT(new_re + y * LANES), AT(line + y * ROW + LANES) = AT(new_im + y * LANES);
            }
}

/* Two real columns a and b are transformed as the one complex column a + i b. */
static void join(const real *a, const real *b, real *re, real *im) {
    for (long k = 0; k <= NX / 2; k++, a += NY * ROW, b += NY * ROW) {
        const vec a_re = AT(a), a_im = AT(a + LANES), b_re = AT(b), b_im = AT(b + LANES);
        if (k == 0 || 2 * k == NX) {
            AT(re + k * LANES) = a_re, AT(im + k * LANES) = b_re;
        } else {
            AT(re + k * LANES) = a_re - b_im, AT(im + k * LANES) = b_re + a_im;
            AT(re + (NX - k) * LANES) = a_re + b_im, AT(im + (NX - k) * LANES) = b_re - a_im;
        }
    }
}

/* It also normalises the whole transform. */
static void separate(const real *re, const real *im, real *a, real *b) {
    const real scale = 0.5 / POINTS;
    for (long k = 0; k <= NX / 2; k++, a += NY * ROW, b += NY * ROW) {
        const long up = k * LANES, down = (k ? NX - k : 0) * LANES;
        const vec up_re = AT(re + up), up_im = AT(im + up), down_re = AT(re + down), down_im = AT(im + down);
        AT(a) = scale * (up_re + down_re), AT(a + LANES) = scale * (up_im - down_im);
        AT(b) = scale * (up_im + down_im), AT(b + LANES) = scale * (down_re - up_re);
    }
}

/* From `takes` fields in `work` to `gives` others. With no field on one side, `u` stands there in place of products. */
static void on_columns(const Sample *s, long takes, long gives, real *u) {
    along_y(s, takes, 0);
#pragma omp for schedule(static)
    for (long first = 0; first < COLUMNS; first += 2) {
        const long columns[] = {first, first + (first + 1 < COLUMNS)};
        real *a = s->work + columns[0] * PAIR, *b = s->work + columns[1] * PAIR;
        for (long field = 0; field < takes; field++) {
            join(a + field * WORK, b + field * WORK, RE(FIELDS), IM(FIELDS));
            BACKWARD(FFT_X, FIELDS, field);
        }
        for (long part = 0; part < 2; part++) {
            const long at = columns[part] / Z_VECTORS * NZ + z_of(columns[part] % Z_VECTORS);
            if (!u) products(s->lines + part * PART, s->problem->fixed + at, s->problem->coefficients);
            for (long field = 0; u && field < CHANNELS; field++) {
                real *line = RE(field) + part * PART, *values = u + field * POINTS + at;
                for (long x = 0; x < NX && gives; x++) AT(line + x * LANES) = AT(values + x * NY * NZ);
                /* Overlapping vectors differ by rounding, so each point is written by one alone. */
                const long skipped = columns[part] % Z_VECTORS * LANES - z_of(columns[part] % Z_VECTORS);
                for (long x = 0; x < NX && takes; x++)
                    if (!skipped) AT(values + x * NY * NZ) = AT(line + x * LANES);
                    else memcpy(values + x * NY * NZ + skipped, line + x * LANES + skipped, NZ % LANES * sizeof(real));
            }
        }
        for (long field = 0; field < gives; field++) {
            FORWARD(FFT_X, field, FIELDS);
            separate(RE(FIELDS), IM(FIELDS), a + field * WORK, b + field * WORK);
        }
    }
    along_y(s, gives, 1);
}

static void norms(const Sample *s, double *totals) {
    for (long k = 0; k < 2 * CHANNELS; k++) {
        double total = 0;
        for (long block = 0; block < BLOCKS; block++) total += s->sums[block * 2 * CHANNELS + k];
        totals[k] = sqrt(total);
    }
#pragma omp barrier
}

static inline void swap(real **a, real **b) {
    real *first = *a;
    *a = *b, *b = first;
}

/* Steps are chosen as in numerics/step_control.py. All threads of a team come to the same decisions. */
static long advance_one(Sample *s, real *u, real *out) {
    const Problem *p = s->problem;
    double start[2 * CHANNELS], step[2 * CHANNELS], rounding = 0; /* sizes and short waves; errors and changes */
    on_columns(s, 0, CHANNELS, u);
    on_blocks(s, LOAD);
    norms(s, start);
    for (long c = 0; c < CHANNELS; c++) rounding = fmax(rounding, EPSILON * start[c]);
    for (long now = 0, level = 0, knows_rate = 0, end = p->substeps << MOST_HALVINGS; now < end;) {
        if (!(s->weights = p->weights[level])) return level;
        if (now || knows_rate) on_blocks(s, knows_rate ? RESUME : BEGIN); /* LOAD has begun the first step */
        for (int stage = knows_rate; stage < STAGES; stage++) {
            on_columns(s, GIVES[BEGIN], TAKES[STAGE], 0);
            on_blocks(s, STAGE + stage);
        }
        norms(s, step);
        double ratio = 0;
        for (long c = 0; c < CHANNELS; c++) {
            const double forgiven = p->share_of_noise * fmin(start[CHANNELS + c], p->noise * start[c]);
            const double own = step[c] / (p->tolerance * step[CHANNELS + c] + forgiven + rounding + 1e-300);
            ratio = isnan(own) ? INFINITY : fmax(ratio, own);
        }
        const long length = 1L << (MOST_HALVINGS - level);
        if (ratio <= 1 || level == MOST_HALVINGS) {
            swap(s->slots + OLD, s->slots + NEW);
            if ((knows_rate = ENDS_WITH_RATE)) swap(s->slots + RATE, s->slots + SLOTS - 1);
            now = ratio < INFINITY ? now + length : end;
            level -= level > 0 && ratio < 1. / 16 && now % (2 * length) == 0;
        } else {
            level += ratio < 8 || level + 1 == MOST_HALVINGS ? 1 : 2, knows_rate = 1;
        }
    }
    on_blocks(s, STORE);
    on_columns(s, CHANNELS, 0, out);
    return 0;
}

/* The reals that a team of threads needs, which start as zeros. */
long room_size(void) { return FIELDS * WORK + SLOTS * 2 * CHANNELS * MODES + BLOCKS * 2 * CHANNELS * 16; }

static long in_a_team(const Problem *problem, long members, real *room, real *u, real *out) {
    long lacking = 0;
#pragma omp parallel num_threads(members) reduction(max : lacking)
    {
        FLUSH_SUBNORMALS;
        real *slots = room + FIELDS * WORK;
        Sample s = {problem, room, .sums = (double *)(slots + SLOTS * 2 * CHANNELS * MODES)};
        for (long slot = 0; slot < SLOTS; slot++) s.slots[slot] = slots + slot * 2 * CHANNELS * MODES;
        if (posix_memalign((void **)&s.lines, 64, 2 * (FIELDS + 1) * PART * sizeof(real))) abort();
        lacking = advance_one(&s, u, out);
        free(s.lines);
        KEEP_SUBNORMALS;
    }
    return lacking;
}

/* `u` and `out` are (batch, CHANNELS, NX, NY, NZ). Returns a level of halving whose weights are lacking, or else 0.
 * Either `teams` or `members` is 1: a team within another parallel region would start new threads at every call. */
long advance(const Problem *problem, long teams, long members, long batch, real *room, real *u, real *out) {
    const long size = CHANNELS * POINTS;
    long lacking = 0;
    if (teams == 1) {
        for (long at = 0; at < batch * size && !lacking; at += size)
            lacking = in_a_team(problem, members, room, u + at, out + at);
        return lacking;
    }
#pragma omp parallel for num_threads(teams) schedule(dynamic) reduction(max : lacking)
    for (long at = 0; at < batch * size; at += size)
        if (lacking < 1) lacking = in_a_team(problem, 1, room + omp_get_thread_num() * room_size(), u + at, out + at);
    return lacking;
}
