// Mamba's short depthwise convolution and its SiLU, on tokens as they lie. Backward computes the sum again.
#include "runtime.h"
#include "simd.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr Index BLOCK = 32;  // Rows.

// The first tap of a row that lies within its sample.
Index first_tap(const CausalConv& op, Index row) { return larger(0, op.taps - 1 - row % op.length); }

// `oldest` is the row that tap `first` reads.
FOVEAL_INLINE Vec convolve(const CausalConv& op, const float* oldest, Index first, Index c, Index count) {
    Vec sum = load(op.bias + c, count);
    for (Index k = first; k < op.taps; ++k, oldest += op.x.stride)
        sum += load(op.weights + k * op.channels + c, count) * load(oldest + c, count);
    return sum;
}

}  // namespace

void causal_conv(const CausalConv& given, Matrix y, int threads) {
    const Index rows = given.batch * given.length;
    parallel_for(divide_up(rows, BLOCK), threads, [&](Index job, int) {
        const CausalConv op = given;  // A copy, which the stores cannot alias.
        for (Index row = job * BLOCK; row < smaller(rows, (job + 1) * BLOCK); ++row) {
            const Index first = first_tap(op, row);
            const float* oldest = op.x.row(row - (op.taps - 1 - first));
            float* out = y.row(row);
            each_vector(op.channels, [&](Index c, Index count) {
                const Vec sum = convolve(op, oldest, first, c, count);
                store(out + c, sum * sigmoid(sum), count);
            });
        }
    });
}

// A part is a run of rows. It goes backward through them, with the sum's gradient of the last few in a ring.
void causal_conv_backward(const CausalConv& given, Matrix dy, Matrix dx, float* all_sums, Index parts, int threads) {
    const Index rows = given.batch * given.length, width = padded(given.channels), taps = given.taps;
    const Buffer memory(threads, taps * width);
    parallel_for(parts, threads, [&](Index part, int worker) {
        const CausalConv op = given;
        const Index from = part * rows / parts, to = (part + 1) * rows / parts, channels = op.channels;
        float *ring = memory[worker], *sums = all_sums + part * (taps + 1) * channels;
        fill(sums, (taps + 1) * channels, 0.f);
        for (Index row = smaller(rows, to + taps - 1) - 1; row >= from; --row) {
            const Index first = first_tap(op, row), later = smaller(taps, op.length - row % op.length);
            const Index slot = row % taps;
            const float *oldest = op.x.row(row - (taps - 1 - first)), *given_row = dy.row(row);
            float *own = ring + slot * width, *out = dx.row(row);
            each_vector(channels, [&](Index c, Index count) {
                const Vec sum = convolve(op, oldest, first, c, count);
                store(own + c, load(given_row + c, count) * silu_slope(sum, sigmoid(sum)));
            });
            if (row >= to) continue;
            each_vector(channels, [&](Index c, Index count) {
                const Vec d = load(own + c);
                Vec back{};
                for (Index ahead = 0, at = slot; ahead < later; ++ahead, at = at + 1 == taps ? 0 : at + 1)
                    back += load(op.weights + (taps - 1 - ahead) * channels + c, count) * load(ring + at * width + c);
                store(out + c, back, count);
                float* sum = sums + first * channels + c;
                for (Index k = 0; k < taps - first; ++k, sum += channels)
                    store(sum, load(sum, count) + d * load(oldest + k * op.x.stride + c, count), count);
                store(sum, load(sum, count) + d, count);
            });
        }
    });
}

}  // namespace foveal::FOVEAL_ISA
