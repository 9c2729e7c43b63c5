/* The passes of an FFNO whose stream is on the grid. `u` and `out` are (samples, *grid, channels).
 *
 * Samples go through all layers a `group` at a time, so that a small model stays in the cache. With `bands`, these are
 * layer 0's input in place of a convolution. The last layer has a share of the readout in place of its ff2.
 */
#include "network.h"

#define SKEW 80 /* floats between the planes of a spectrum, which would else compete for a few places in the cache */

typedef struct {
    long threads;
    const Network *net;
    long samples, points, width; /* of the group */
    float *spectrum, *mixed;
} Pass;

static Pass pass_of(long threads, const Network *net, long samples) {
    Pass p = {threads, net, samples, samples, net->blocks->outputs};
    for (long axis = 0; axis < net->dims; axis++) p.points *= net->axes[axis].points;
    return p;
}

static long plane_of(Pass p, long axis) { return p.points / p.net->axes[axis].points * p.width + SKEW; }

static long spectra_of(Pass p) {
    long floats = 0;
    for (long axis = 0; axis < p.net->dims; axis++) floats += planes_of(p.net, p.net->axes + axis) * plane_of(p, axis);
    return floats;
}

/* What a layer keeps for the backward pass: its hidden layer, and from a convolution the output and the spectra. */
static long kept_by(Pass p, long layer) {
    const Block *blocks = of_layer(p.net, layer);
    return p.points * blocks[FF1].outputs + (blocks[FOURIER].outputs ? p.points * p.width + spectra_of(p) : 0);
}

/* The floats that a group keeps: the stream as it ends, and then each layer's. */
EXPORTED long grid_room(long threads, const Network *net, long group) {
    Pass p = pass_of(threads, net, group);
    long floats = p.points * p.width;
    for (long layer = 0; layer < net->layers; layer++) floats += kept_by(p, layer);
    return floats;
}

/* The sum over the axes of transform, mixing and inverse. With `d_weights` it is the adjoint, and adds to `total`. */
static void convolve(Pass p, const Block *sets, const float *z, float *total, float *spectra, float *d_weights) {
    const Network *net = p.net;
    for (long a = 0, before = p.samples; a < net->dims; before *= net->axes[a++].points) {
        const Axis *axis = net->axes + a;
        const Block *set = sets + a % net->sets;
        long plane = plane_of(p, a), lines = p.points / axis->points, after = lines / before * p.width;
        float *spectrum = spectra && !d_weights && set->trains ? spectra : p.spectrum;
        analyse(p.threads, net, axis, plane, d_weights ? axis->synthesis : axis->analysis, before, after, z, spectrum);
        if (d_weights && set->trains)
            mix_gradient(p.threads, set, net->modes, lines, plane, spectra, spectrum, d_weights + set->at);
        const float *factors = (d_weights ? net->backwards : net->weights) + set->at;
        mix(p.threads, set, net->modes, lines, plane, spectrum, factors, NULL, p.mixed);
        synthesise(p.threads, net, axis, plane, d_weights ? axis->analysis : axis->synthesis, before, after, p.mixed,
                   a || d_weights ? total : NULL, total);
        if (spectra) spectra += planes_of(net, axis) * plane;
    }
}

static void copy_columns(long rows, long columns, const float *from, long from_row, float *to, long to_row) {
    for (long j = 0; j < columns; j++)
        for (long row = 0; row < rows; row++) to[row * to_row + j] = from[row * from_row + j];
}

/* `kept` has the room of every group, or is NULL. */
EXPORTED void grid_forward(long threads, const Network *net, long samples, long group, const float *u,
                           const float *bands, float *kept, float *out) {
    const Pass full = pass_of(threads, net, group);
    const Block *lift = net->blocks, *read = lift + 1;
    long stream = full.points * full.width, room = grid_room(threads, net, group), channels = net->channels;
    float *z = scratch(stream), *passing = scratch(stream), *y = scratch(full.points * lift->inputs);
    float *spectrum = scratch(spectra_of(full)), *mixed = scratch(spectra_of(full));
    if (kept) use_large_pages(kept, (samples + group - 1) / group * room);
    for (long first = 0; first < samples; first += group) {
        Pass p = pass_of(threads, net, least(group, samples - first));
        long at = first * (full.points / group);
        float *hidden = kept ? kept + first / group * room + stream : NULL, *state = kept ? hidden - stream : z;
        p.spectrum = spectrum, p.mixed = mixed;
        dense(threads, net, lift, p.points, p.points, channels, u + at * channels, NULL, state);
        for (long layer = 0; layer < net->layers; layer++) {
            const Block *blocks = of_layer(net, layer);
            float *x = kept ? hidden + p.points * blocks[FF1].outputs : passing;
            const float *input = blocks[FOURIER].outputs ? x : bands + at * blocks[FF1].inputs;
            if (input == x) convolve(p, blocks + FOURIER, state, x, kept ? x + p.points * p.width : NULL, NULL);
            if (blocks[FF2].outputs) {
                feed_forward(threads, net, blocks + FF1, blocks + FF2, p.points, input, state, hidden, state);
            } else {
                if (read->outputs) dense(threads, net, read, p.points, 0, p.width, state, NULL, y);
                feed_forward(threads, net, blocks + FF1, blocks + SHARE, p.points, input, read->outputs ? y : NULL,
                             hidden, y);
            }
            if (kept) hidden += kept_by(p, layer);
        }
        copy_columns(p.points, channels, y, lift->inputs, out + at * channels, channels);
    }
    free(z), free(passing), free(y), free(spectrum), free(mixed);
}

/* Adds to `d_weights`. `d_u` and `d_bands` may be NULL. */
EXPORTED void grid_backward(long threads, const Network *net, long samples, long group, const float *u,
                            const float *bands, float *kept, const float *d_out, float *d_u, float *d_bands,
                            float *d_weights) {
    const Pass full = pass_of(threads, net, group);
    const Block *lift = net->blocks, *read = lift + 1;
    long stream = full.points * full.width, room = grid_room(threads, net, group), channels = net->channels;
    float *d_z = scratch(stream), *d_x = scratch(stream), *d_y = scratch(full.points * lift->inputs);
    float *spectrum = scratch(spectra_of(full)), *mixed = scratch(spectra_of(full));
    Sums sums = new_sums(threads, net);
    for (long first = 0; first < samples; first += group) {
        Pass p = pass_of(threads, net, least(group, samples - first));
        long at = first * (full.points / group);
        float *state = kept + first / group * room, *hidden = state + stream;
        p.spectrum = spectrum, p.mixed = mixed;
        copy_columns(p.points, channels, d_out + at * channels, channels, zeroed(d_y, p.points * lift->inputs),
                     lift->inputs);
        if (read->outputs) dense_back(threads, net, read, p.points, 0, p.width, state, d_y, d_z, sums);
        else zeroed(d_z, stream);
        for (long layer = 0; layer < net->layers; layer++) hidden += kept_by(p, layer);
        for (long layer = net->layers - 1; layer >= 0; layer--) {
            const Block *blocks = of_layer(net, layer), *second = blocks + (blocks[FF2].outputs ? FF2 : SHARE);
            const float *given = blocks[FF2].outputs ? d_z : d_y;
            hidden -= kept_by(p, layer);
            if (blocks[FOURIER].outputs) {
                float *x = hidden + p.points * blocks[FF1].outputs;
                feed_back(threads, net, blocks + FF1, second, p.points, x, hidden, given, d_x, sums);
                convolve(p, blocks + FOURIER, d_x, d_z, x + p.points * p.width, d_weights);
            } else {
                long place = at * blocks[FF1].inputs;
                feed_back(threads, net, blocks + FF1, second, p.points, bands + place, hidden, given,
                          d_bands ? d_bands + place : NULL, sums);
            }
        }
        dense_back(threads, net, lift, p.points, p.points, channels, u + at * channels, d_z, d_u ? d_y : NULL, sums);
        if (d_u) copy_columns(p.points, channels, d_y, lift->inputs, d_u + at * channels, channels);
    }
    add_up(threads, sums, d_weights);
    free(d_z), free(d_x), free(d_y), free(spectrum), free(mixed);
}
