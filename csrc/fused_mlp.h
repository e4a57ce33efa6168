// LayerNorm, one or two linear layers with GELU between them, and a residual, on panels of tokens that stay in cache:
// what the forward and backward kernels share.
//
// A panel is stored (channel, token), with the tokens across the lanes. The weights are then the left factor of
// every matmul: they are read where they lie, so nothing is kept between calls, and any width works.
#pragma once

#include "multiply.h"
#include "runtime.h"

namespace foveal::FOVEAL_ISA::mlp {

constexpr Index PANEL = 64;
// From one channel of a panel to the next. Narrower vectors read a part of each row at a time, and with a power of
// two those parts would crowd into a quarter of the cache.
constexpr Index PITCH = LANES == 16 ? PANEL : PANEL + 16;
// The hidden layer goes by in slices of this many channels, so that a slice is still in cache when it is read.
constexpr Index SLICE = 96;

// A few tokens are split into narrower panels, to give each thread as many.
inline Index panel_width(const FusedMlp& op, int threads) {
    return padded(divide_up(op.rows, divide_up(op.rows, PANEL * threads) * threads));
}

// Whether there are more than `each` weights for each of a thread's tokens, and too many to stay in cache. The
// threads then split the hidden channels in place of the tokens, so that each weight is fetched once.
inline bool is_heavy(const FusedMlp& op, int threads, Index each) {
    const Index weights = op.middle * (op.in + (op.weights.second ? op.out : 0));
    return weights >= 1 << 16 && weights * threads >= each * op.rows;
}

// The panels then go by in groups that stay in cache while each slice of the weights meets them.
struct ByChannels {
    const Index panels, groups, most, parts;

    ByChannels(const FusedMlp& op, int threads)
        : panels(divide_up(op.rows, PANEL)), groups(divide_up(panels, larger(threads, (1 << 17) / PANEL / op.in))),
          most(divide_up(panels, groups)), parts(smaller(threads, divide_up(op.middle, SLICE / 2))) {}
};

// Adds the first `number` pieces up in the first of them.
inline void add_up(Pieces pieces, Index number, Index size) {
    for (Index i = 1; i < number; ++i) add_to(pieces[0], pieces[i], size);
}

// Brings some vectors of tokens to mean 0 and variance 1, in place, and writes them with the norm's weight and bias to
// `normed`, which may be the same place. `inverse` gets 1 / their standard deviations. With several vectors, one's
// additions need not wait for the last.
template <int VECTORS>
FOVEAL_INLINE void standardise(const FusedMlp& op, float* x, float* normed, float* inverse) {
    const Index in = op.in;
    const float *gain = op.weights.gain, *shift = op.weights.shift;
    Vec mean[VECTORS] = {}, variance[VECTORS] = {}, factor[VECTORS];
    const auto each = [=](const auto& visit) __attribute__((always_inline)) {
        for (Index c = 0; c < in; ++c) {
            FOVEAL_UNROLL
            for (int v = 0; v < VECTORS; ++v) visit(c, v, c * PITCH + v * LANES);
        }
    };
    each([&](Index, int v, Index at) { mean[v] += load(x + at); });
    for (Vec& sum : mean) sum /= float(in);
    each([&](Index, int v, Index at) { variance[v] += (load(x + at) - mean[v]) * (load(x + at) - mean[v]); });
    for (int v = 0; v < VECTORS; ++v) store(inverse + v * LANES, variance[v] / float(in) + op.eps);
    for (int i = 0; i < VECTORS * LANES; ++i) inverse[i] = 1.f / __builtin_sqrtf(inverse[i]);
    for (int v = 0; v < VECTORS; ++v) factor[v] = load(inverse + v * LANES);
    each([&](Index c, int v, Index at) {
        const Vec standard = (load(x + at) - mean[v]) * factor[v];
        store(x + at, standard), store(normed + at, standard * gain[c] + shift[c]);
    });
}

// Calls visit(channel, offset) for each vector of a panel.
template <class Visit>
FOVEAL_INLINE void each_vector(Index channels, Index count, const Visit& visit) {
    for (Index c = 0; c < channels; ++c) {
        if (count == PANEL) {
            FOVEAL_UNROLL
            for (Index t = 0; t < PANEL; t += LANES) visit(c, c * PITCH + t);
        } else {
            for (Index t = 0; t < count; t += LANES) visit(c, c * PITCH + t);
        }
    }
}

// Reads a panel into `standard`, and leaves the first layer's input in `normed`, which may be the same place.
inline void read_panel(const FusedMlp& op, Index start, Index count, float* standard, float* normed, float* inverse) {
    copy_transposed<true>(op.x + start * op.in, op.in, count, op.in, op.weights.gain ? standard : normed, PITCH);
    if (!op.weights.gain) return;
    Index t = 0;
    for (; t + 3 * LANES < count; t += 4 * LANES) standardise<4>(op, standard + t, normed + t, inverse + t);
    for (; t < count; t += LANES) standardise<1>(op, standard + t, normed + t, inverse + t);
}

// Channels [from, from + channels) of the first layer.
inline void first_layer(const FusedMlp& op, Index from, Index channels, Index count, const float* x, float* y,
                      Wanted* wanted) {
    const Left weights{op.weights.first + from * op.in, op.in, 1};
    multiply(channels, count, op.in, weights, {x, PITCH}, {y, PITCH, false, op.weights.first_bias + from}, wanted);
}

// Asks for the rows of a tensor that belong to the panel at `start`, if both exist.
inline void want(Wanted& wanted, const FusedMlp& op, const float* tensor, Index width, Index start) {
    if (tensor && start < op.rows) wanted.add(tensor + start * width, smaller(PANEL, op.rows - start) * width * 4);
}

}  // namespace foveal::FOVEAL_ISA::mlp
