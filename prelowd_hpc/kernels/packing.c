/* Between torch's weights and the blocks of network.h, which start as zeros. */
#include "network.h"

/* `weight` is (outputs, inputs), and `bias` may be NULL. */
static void pack_dense(const Block *block, long outputs, long inputs, const float *weight, const float *bias,
                       float *packed, float *backwards) {
    packed += block->at, backwards += block->at;
    if (bias) memcpy(packed, bias, 4 * outputs);
    for (long o = 0; o < outputs; o++) memcpy(backwards + o * block->inputs, weight + o * inputs, 4 * inputs);
    for (long i = 0; i < inputs; i++)
        for (long o = 0; o < outputs; o++) packed[(1 + i) * block->outputs + o] = weight[o * inputs + i];
}

static void unpack_dense(const Block *block, long outputs, long inputs, float *weight, float *bias,
                         const float *packed) {
    packed += block->at;
    if (bias) memcpy(bias, packed, 4 * outputs);
    for (long o = 0; o < outputs; o++)
        for (long i = 0; i < inputs; i++) weight[o * inputs + i] = packed[(1 + i) * block->outputs + o];
}

/* Between walls, channels of one parity are coupled by the real part, and the others by the imaginary part with this
 * sign. `kept` is (axes, padded width), and each row is as in an Axis. */
INLINE float sign_between(const Block *block, const float *kept, long input, long output) {
    kept += (block->walls - 1) * block->inputs;
    return kept[input] - kept[output];
}

/* `weight` is (width, width, modes, 2). To take a gradient `back`, the factors are those of its adjoint. */
static void pack_fourier(long threads, const Block *block, long width, long modes, const float *weight,
                         const float *kept, float *packed, long back) {
    long size = block->inputs * block->outputs, each = 2 * modes;
#pragma omp parallel num_threads(threads)
    {
        float *line = scratch(width * each), sign = back ? -1 : 1;
#pragma omp for schedule(static) nowait
        for (long row = 0; row < width; row++) {
            for (long j = 0; j < width; j++)
                memcpy(line + j * each, weight + (back ? j * width + row : row * width + j) * each, 4 * each);
            for (long mode = 0; mode < modes; mode++) {
                float *restrict to = packed + block->at + (block->walls ? 1 : 3) * mode * size + row * block->outputs;
                for (long j = 0; j < width; j++) {
                    float real = line[j * each + 2 * mode], imaginary = sign * line[j * each + 2 * mode + 1];
                    float across = block->walls ? sign_between(block, kept, row, j) : 0;
                    if (block->walls) to[j] = (1 - across * across) * real + across * imaginary;
                    else to[j] = real, to[size + j] = -real - imaginary, to[2 * size + j] = imaginary - real;
                }
            }
        }
        free(line);
    }
}

/* Of a gradient. */
static void unpack_fourier(long threads, const Block *block, long width, long modes, float *weight,
                           const float *kept, const float *packed) {
    long size = block->inputs * block->outputs;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long row = 0; row < width; row++)
        for (long mode = 0; mode < modes; mode++) {
            const float *from = packed + block->at + (block->walls ? 1 : 3) * mode * size + row * block->outputs;
            float *restrict to = weight + 2 * (row * width * modes + mode);
            for (long j = 0; j < width; j++, to += 2 * modes)
                if (block->walls) {
                    float across = sign_between(block, kept, row, j);
                    to[0] = (1 - across * across) * from[j], to[1] = across * from[j];
                } else {
                    to[0] = from[j] - from[size + j] - from[2 * size + j], to[1] = from[2 * size + j] - from[size + j];
                }
        }
}

/* Of a weight in torch. A dense one has no modes. */
typedef struct {
    long outputs, inputs, modes;
} Shape;

/* `tensors` has a weight and a bias for each block, or NULL. Without `back`, no Fourier weights go to `backwards`. */
EXPORTED void pack(long threads, long count, const Block *blocks, const Shape *shapes, float *const *tensors,
                   const float *kept, float *packed, float *backwards, long back) {
    for (; count--; blocks++, shapes++, tensors += 2) {
        if (!tensors[0]) continue;
        if (!shapes->modes)
            pack_dense(blocks, shapes->outputs, shapes->inputs, tensors[0], tensors[1], packed, backwards);
        for (long way = 0; shapes->modes && way <= back; way++)
            pack_fourier(threads, blocks, shapes->inputs, shapes->modes, tensors[0], kept,
                         way ? backwards : packed, way);
    }
}

EXPORTED void unpack(long threads, long count, const Block *blocks, const Shape *shapes, float *const *tensors,
                     const float *kept, const float *packed) {
    for (; count--; blocks++, shapes++, tensors += 2) {
        if (!tensors[0]) continue;
        if (shapes->modes) unpack_fourier(threads, blocks, shapes->inputs, shapes->modes, tensors[0], kept, packed);
        else unpack_dense(blocks, shapes->outputs, shapes->inputs, tensors[0], tensors[1], packed);
    }
}
