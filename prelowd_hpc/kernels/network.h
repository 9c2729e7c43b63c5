/* An FFNO as architectures/ffno/native.py describes it, and the steps that its passes are made of. */
#include "kernels.h"

/* Weights within the packed ones. A dense block is a row of biases and then (inputs, outputs); among the `backwards`
 * weights it is (outputs, inputs). Fourier weights are as in mixing.c. A block that a layer lacks has no outputs.
 */
typedef struct {
    long at, inputs, outputs, trains, rounds;
    long walls; /* for the Fourier weights of an axis with walls, one more than that axis */
} Block;

/* Between walls a channel has either cosines or sines, so a spectrum has one plane for each mode in place of two. */
typedef struct {
    long points, fold, rows;
    const float *analysis, *synthesis; /* as in waves.h */
    const long *row_of;                /* with walls, (modes, 2): a cosine's row and a sine's, or `rows` if unused */
    const float *kept;                 /* with walls, (width): 1 for a channel of cosines, and 0 for one of sines */
} Axis;

typedef struct {
    long channels, modes, layers, sets, dims, dense_size;
    const Block *blocks; /* lift, read, and for each layer ff1, ff2, share and its sets of Fourier weights */
    const Axis *axes;
    const float *weights, *backwards;
} Network;

/* Rounded products copy their operands first, which pays over more rows. */
INLINE long rows_at_once(const Block *block) { return block->rounds ? 256 : 96; }

enum { FF1, FF2, SHARE, FOURIER };

INLINE const Block *of_layer(const Network *net, long layer) { return net->blocks + 2 + layer * (FOURIER + net->sets); }

INLINE long planes_of(const Network *net, const Axis *axis) { return axis->kept ? net->modes : 2 * net->modes; }

/* Each thread adds to its own copy of the dense blocks' gradients, and the copies lie `stride` apart. */
typedef struct {
    float *copies;
    long stride;
} Sums;

INLINE float *own(Sums sums, const Block *block) { return sums.copies + THREAD * sums.stride + block->at; }

/* Their files say what they do. */
Sums new_sums(long threads, const Network *net);
void add_up(long threads, Sums sums, float *gradient);
void dense(long threads, const Network *net, const Block *block, long rows, long biased, long inputs, const float *x,
           const float *base, float *out);
void dense_back(long threads, const Network *net, const Block *block, long rows, long biased, long inputs,
                const float *x, const float *d_out, float *d_x, Sums sums);
void feed_forward(long threads, const Network *net, const Block *first, const Block *second, long points,
                  const float *x, const float *base, float *kept, float *out);
void feed_back(long threads, const Network *net, const Block *first, const Block *second, long points, const float *x,
               const float *hidden, const float *d_out, float *d_x, Sums sums);
void mix(long threads, const Block *set, long modes, long lines, long plane, const float *spectrum,
         const float *factors, const float *base, float *mixed);
void mix_gradient(long threads, const Block *set, long modes, long lines, long plane, const float *spectrum,
                  const float *d_mixed, float *d_factors);
void analyse(long threads, const Network *net, const Axis *axis, long plane, const float *waves, long before,
             long after, const float *values, float *spectrum);
void synthesise(long threads, const Network *net, const Axis *axis, long plane, const float *waves, long before,
                long after, const float *spectrum, const float *base, float *values);
void visit(long threads, const Network *net, const Block *share, long samples, long width, const float *inner,
           float *spectrum, float *read);
void revisit(long threads, const Network *net, const Block *share, long samples, long width, const float *inner,
             const float *d_spectrum, const float *d_read, float *d_inner, Sums sums);
