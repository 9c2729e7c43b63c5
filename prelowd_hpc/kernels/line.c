/* The passes of an FFNO on a periodic line, whose stream stays a spectrum: (2 modes, samples, width).
 *
 * `given` is the input's spectrum, and `out` (samples, points, channels) gets the layers' shares of the readout. A bias
 * at every point is one on the mean, which is the first plane.
 */
#include "network.h"

typedef struct {
    float *z, *mixed, *inner, *hidden;
} Kept;

static long room_of_layer(const Network *net, long samples) {
    return 4 * net->modes * samples * (net->blocks->outputs + of_layer(net, 0)[FF1].outputs);
}

static Kept kept_by(const Network *net, long samples, float *room, long layer) {
    long size = room_of_layer(net, samples), stream = 2 * net->modes * samples * net->blocks->outputs;
    room += layer * size;
    return (Kept){room, room + stream, room + 2 * stream, room + stream + size / 2};
}

EXPORTED long line_room(long threads, const Network *net, long samples) {
    return net->layers * room_of_layer(net, samples);
}

/* `out` starts at zero. */
EXPORTED void line_forward(long threads, const Network *net, long samples, const float *given, float *room,
                           float *out) {
    long rows = 2 * net->modes * samples, width = net->blocks->outputs;
    dense(threads, net, net->blocks, rows, samples, net->channels, given, NULL, room);
    for (long layer = 0; layer < net->layers; layer++) {
        const Block *blocks = of_layer(net, layer), *set = blocks + FOURIER;
        long wide = blocks[FF1].outputs, goes_on = blocks[FF2].outputs;
        Kept k = kept_by(net, samples, room, layer);
        mix(threads, set, net->modes, samples, samples * width, k.z, net->weights + set->at, NULL, k.mixed);
        dense(threads, net, blocks + FF1, rows, samples, width, k.mixed, NULL, k.inner);
        visit(threads, net, blocks + SHARE, samples, wide, k.inner, goes_on ? k.hidden : NULL, out);
        if (goes_on)
            dense(threads, net, blocks + FF2, rows, samples, wide, k.hidden, k.z, k.z + room_of_layer(net, samples));
    }
}

/* Adds to `d_weights`. `d_given` may be NULL, and has all the inputs of the lift's block. */
EXPORTED void line_backward(long threads, const Network *net, long samples, const float *given, float *room,
                            const float *d_out, float *d_given, float *d_weights) {
    long rows = 2 * net->modes * samples, width = net->blocks->outputs, wide = of_layer(net, 0)[FF1].outputs;
    float *d_z = zeroed(scratch(rows * width), rows * width), *d_mixed = scratch(rows * width);
    float *d_inner = scratch(rows * wide);
    Sums sums = new_sums(threads, net);
    for (long layer = net->layers - 1; layer >= 0; layer--) {
        const Block *blocks = of_layer(net, layer), *set = blocks + FOURIER;
        Kept k = kept_by(net, samples, room, layer);
        float *d_hidden = blocks[FF2].outputs ? d_inner : NULL;
        if (d_hidden) dense_back(threads, net, blocks + FF2, rows, samples, wide, k.hidden, d_z, d_hidden, sums);
        revisit(threads, net, blocks + SHARE, samples, wide, k.inner, d_hidden, d_out, d_inner, sums);
        dense_back(threads, net, blocks + FF1, rows, samples, width, k.mixed, d_inner, d_mixed, sums);
        if (set->trains)
            mix_gradient(threads, set, net->modes, samples, samples * width, k.z, d_mixed, d_weights + set->at);
        mix(threads, set, net->modes, samples, samples * width, d_mixed, net->backwards + set->at, d_z, d_z);
    }
    dense_back(threads, net, net->blocks, rows, samples, net->channels, given, d_z, d_given, sums);
    add_up(threads, sums, d_weights);
    free(d_z), free(d_mixed), free(d_inner);
}
