/* Between torch's weights and the blocks of network.h, which start as zeros. */
#include "network.h"

/* `weight` is (outputs, inputs), and `bias` may be NULL. */
EXPORTED void pack_dense(long threads, const Block *block, long outputs, long inputs, const float *weight,
                         const float *bias, float *packed, float *backwards) {
    packed += block->at, backwards += block->at;
    if (bias) memcpy(packed, bias, 4 * outputs);
    for (long o = 0; o < outputs; o++) memcpy(backwards + o * block->inputs, weight + o * inputs, 4 * inputs);
    for (long i = 0; i < inputs; i++)
        for (long o = 0; o < outputs; o++) packed[(1 + i) * block->outputs + o] = weight[o * inputs + i];
}

EXPORTED void unpack_dense(long threads, const Block *block, long outputs, long inputs, float *weight, float *bias,
                           const float *packed) {
    packed += block->at;
    if (bias) memcpy(bias, packed, 4 * outputs);
    for (long o = 0; o < outputs; o++)
        for (long i = 0; i < inputs; i++) weight[o * inputs + i] = packed[(1 + i) * block->outputs + o];
}

/* `weight` is (width, width, modes, 2). To take a gradient `back`, the factors are those of its adjoint. */
EXPORTED void pack_fourier(long threads, const Block *block, long width, long modes, const float *weight,
                           float *packed, long back) {
    long size = block->inputs * block->outputs, each = 2 * modes;
#pragma omp parallel num_threads(threads)
    {
        float *line = scratch(width * each), sign = back ? -1 : 1;
#pragma omp for schedule(static) nowait
        for (long row = 0; row < width; row++) {
            for (long j = 0; j < width; j++)
                memcpy(line + j * each, weight + (back ? j * width + row : row * width + j) * each, 4 * each);
            for (long mode = 0; mode < modes; mode++) {
                float *restrict to = packed + block->at + 3 * mode * size + row * block->outputs;
                for (long j = 0; j < width; j++) {
                    float real = line[j * each + 2 * mode], imaginary = sign * line[j * each + 2 * mode + 1];
                    to[j] = real, to[size + j] = -real - imaginary, to[2 * size + j] = imaginary - real;
                }
            }
        }
        free(line);
    }
}

/* Of a gradient. */
EXPORTED void unpack_fourier(long threads, const Block *block, long width, long modes, float *weight,
                             const float *packed) {
    long size = block->inputs * block->outputs;
#pragma omp parallel for num_threads(threads) schedule(static)
    for (long row = 0; row < width; row++)
        for (long mode = 0; mode < modes; mode++) {
            const float *from = packed + block->at + 3 * mode * size + row * block->outputs;
            float *restrict to = weight + 2 * (row * width * modes + mode);
            for (long j = 0; j < width; j++, to += 2 * modes)
                to[0] = from[j] - from[size + j] - from[2 * size + j], to[1] = from[2 * size + j] - from[size + j];
        }
}
