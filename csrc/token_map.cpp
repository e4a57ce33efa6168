// LayerNorm, one or two linear maps with GELU between them, and a residual, on panels of tokens that stay in cache.
//
// A panel is stored (channel, token), with the tokens across the lanes. The weights are then the left factor of
// every product: they are read where they lie, so nothing is packed or cached, and any width works.
#include "multiply.h"
#include "runtime.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr Index PANEL = 64;
// From one channel of a panel to the next. Narrower vectors read a part of each row at a time, and with a power of
// two those parts would crowd into a quarter of the cache.
constexpr Index PITCH = LANES == 16 ? PANEL : PANEL + 16;
// The hidden layer goes by in slices of this many channels, so that a slice is still in cache when it is read.
constexpr Index SLICE = 96;

// A few tokens are shared out in narrower panels, to give each thread as many.
Index panel_width(const TokenMap& op, int threads) {
    return padded(divide_up(op.rows, divide_up(op.rows, PANEL * threads) * threads));
}

// Brings each token to mean 0 and variance 1, in place. `inverse` gets 1 / its standard deviation.
void standardise(const TokenMap& op, float* x, Index count, float* inverse) {
    const Index in = op.in;
    for (Index t = 0; t < count; t += LANES) {
        Vec mean{}, variance{}, factor;
        for (Index c = 0; c < in; ++c) mean += load(x + c * PITCH + t);
        mean /= float(in);
        for (Index c = 0; c < in; ++c) {
            const Vec centred = load(x + c * PITCH + t) - mean;
            variance += centred * centred;
        }
        for (int i = 0; i < LANES; ++i) factor[i] = 1.f / __builtin_sqrtf(variance[i] / float(in) + op.eps);
        for (Index c = 0; c < in; ++c) store(x + c * PITCH + t, (load(x + c * PITCH + t) - mean) * factor);
        store(inverse + t, factor);
    }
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

// Reads a panel into `standard`, and leaves the first map's input in `normed`, which may be the same place.
void read_panel(const TokenMap& op, Index start, Index count, float* standard, float* normed, float* inverse) {
    const float *gain = op.weights.gain, *shift = op.weights.shift;
    copy_transposed<true>(op.x + start * op.in, op.in, count, op.in, gain ? standard : normed, PITCH);
    if (!gain) return;
    standardise(op, standard, count, inverse);
    each_vector(op.in, count, [=](Index c, Index at) { store(normed + at, load(standard + at) * gain[c] + shift[c]); });
}

// Channels [from, from + channels) of the first map.
void map_first(const TokenMap& op, Index from, Index channels, Index count, const float* x, float* y, Wanted* wanted) {
    const Left weights{op.weights.first + from * op.in, op.in, 1};
    multiply(channels, count, op.in, weights, {x, PITCH}, {y, PITCH, false, op.weights.first_bias + from}, wanted);
}

// Asks for the rows of a tensor that belong to the panel at `start`, if both exist.
void want(Wanted& wanted, const TokenMap& op, const float* tensor, Index width, Index start) {
    if (tensor && start < op.rows) wanted.add(tensor + start * width, smaller(PANEL, op.rows - start) * width * 4);
}

struct Forward {
    const TokenMap& op;
    Arena arena;
    float *x = arena.take(op.in * PITCH), *hidden = arena.take(SLICE * PITCH), *y = arena.take(op.out * PITCH);
    float* inverse = arena.take(PANEL);

    void run(Index start, Index count, Index next, const float* residual, float* out) const {
        const MapWeights& w = op.weights;
        Wanted wanted;
        want(wanted, op, out, op.out, start);
        want(wanted, op, residual, op.out, start);
        want(wanted, op, op.x, op.in, next);
        read_panel(op, start, count, x, x, inverse);
        if (!w.second) map_first(op, 0, op.middle, count, x, y, &wanted);
        for (Index from = 0; w.second && from < op.middle; from += SLICE) {
            const Index channels = smaller(SLICE, op.middle - from);
            Wanted* soon = from + SLICE < op.middle ? nullptr : &wanted;  // Any sooner, the weights would evict them.
            map_first(op, from, channels, count, x, hidden, soon);
            each_vector(channels, count, [h = hidden](Index, Index at) { store(h + at, gelu(load(h + at))); });
            multiply(op.out, count, channels, {w.second + from, op.middle, 1}, {hidden, PITCH},
                     {y, PITCH, from > 0, from > 0 ? nullptr : w.second_bias}, soon);
        }
        const Index at = start * op.out;
        copy_transposed<false>(y, PITCH, op.out, count, out + at, op.out, residual ? residual + at : nullptr);
    }
};

// One thread's sums of the parameters' gradients. Vectors are kept a lane apart until the end.
struct Sums {
    const TokenMap& op;
    Arena arena;
    float *gain = arena.take(op.in * LANES), *shift = arena.take(op.in * LANES);
    float *first = arena.take(op.middle * padded(op.in)), *first_bias = arena.take(op.middle * LANES);
    float* second_t = arena.take(op.weights.second ? op.middle * padded(op.out) : 0);
    float* second_bias = arena.take(op.out * LANES);
};

FOVEAL_INLINE void add(float* to, Vec v) { store(to, load(to) + v); }

// Lanes past the last token hold a zero gradient, so they add nothing to the sums.
struct Backward {
    const TokenMap& op;
    Arena arena;
    const Index in_row = padded(op.in), out_row = padded(op.out);
    float *standard = arena.take(op.in * PITCH), *normed = arena.take(op.in * PITCH), *inverse = arena.take(PANEL);
    float *hidden = arena.take(SLICE * PITCH), *d_hidden = arena.take(SLICE * PITCH);
    float *dy = arena.take(op.out * PITCH), *dx = arena.take(op.in * PITCH);
    float *normed_rows = arena.take(PANEL * in_row), *dy_rows = arena.take(PANEL * out_row);

    void run(Index start, Index count, const float* grad_y, float* grad_x, const Sums& sums) const {
        read_panel(op, start, count, standard, normed, inverse);
        copy_transposed<true>(normed, PITCH, op.in, count, normed_rows, in_row);
        copy_transposed<true>(grad_y + start * op.out, op.out, count, op.out, dy, PITCH);
        if (op.weights.second) {
            copy_transposed<true>(dy, PITCH, op.out, count, dy_rows, out_row);
            add_channels(sums.second_bias, dy, op.out, count);
        }
        Wanted wanted;
        want(wanted, op, grad_x, op.in, start);
        want(wanted, op, op.x, op.in, start + count);
        want(wanted, op, grad_y, op.out, start + count);
        for (Index from = 0; from < op.middle; from += SLICE) {
            Wanted* soon = from + 2 * SLICE < op.middle ? nullptr : &wanted;
            const Index channels = smaller(SLICE, op.middle - from);
            const float* d = op.weights.second ? through_second(from, channels, count, sums) : dy + from * PITCH;
            add_channels(sums.first_bias + from * LANES, d, channels, count);
            multiply(channels, op.in, count, {d, PITCH, 1}, {normed_rows, in_row},
                     {sums.first + from * in_row, in_row, true}, soon);
            multiply(op.in, count, channels, {op.weights.first + from * op.in, 1, op.in}, {d, PITCH},
                     {dx, PITCH, from > 0}, soon);
        }
        if (op.weights.gain) through_norm(count, sums);
        copy_transposed<false>(dx, PITCH, op.in, count, grad_x + start * op.in, op.in);
    }

    static void add_channels(float* sums, const float* panel, Index channels, Index count) {
        each_vector(channels, count, [=](Index c, Index at) { add(sums + c * LANES, load(panel + at)); });
    }

    // Computes a slice of the hidden layer again, and returns the gradient before its GELU.
    const float* through_second(Index from, Index channels, Index count, const Sums& sums) const {
        map_first(op, from, channels, count, normed, hidden, nullptr);
        multiply(channels, count, op.out, {op.weights.second + from, 1, op.middle}, {dy, PITCH}, {d_hidden, PITCH});
        each_vector(channels, count, [h = hidden, d = d_hidden](Index, Index at) {
            const Vec x = load(h + at);
            store(h + at, gelu(x));
            store(d + at, load(d + at) * gelu_slope(x));
        });
        multiply(channels, op.out, count, {hidden, PITCH, 1}, {dy_rows, out_row},
                 {sums.second_t + from * out_row, out_row, true});
        return d_hidden;
    }

    void through_norm(Index count, const Sums& sums) const {
        const Index in = op.in;
        const float *gain = op.weights.gain, *x = standard;
        float *d = dx, *d_gain = sums.gain, *d_shift = sums.shift;
        for (Index t = 0; t < count; t += LANES) {
            Vec mean{}, along{};
            for (Index c = 0, at = t; c < in; ++c, at += PITCH) {
                const Vec g = load(d + at), gx = g * load(x + at);
                add(d_shift + c * LANES, g);
                add(d_gain + c * LANES, gx);
                mean += g * gain[c];
                along += gx * gain[c];
            }
            mean /= float(in);
            along /= float(in);
            const Vec factor = load(inverse + t);
            for (Index c = 0, at = t; c < in; ++c, at += PITCH)
                store(d + at, (load(d + at) * gain[c] - mean - load(x + at) * along) * factor);
        }
    }
};

void write_gradients(const TokenMap& op, const Sums& sums, const MapWeights& grads) {
    const auto write_vector = [](const float* from, Index size, float* to) {
        for (Index c = 0; to && c < size; ++c) to[c] = sum_lanes(load(from + c * LANES))[0];
    };
    write_vector(sums.gain, op.in, grads.gain);
    write_vector(sums.shift, op.in, grads.shift);
    write_vector(sums.first_bias, op.middle, grads.first_bias);
    write_vector(sums.second_bias, op.out, grads.second_bias);
    for (Index c = 0; c < op.middle; ++c)
        std::memcpy(grads.first + c * op.in, sums.first + c * padded(op.in), op.in * sizeof(float));
    if (grads.second) copy_transposed<false>(sums.second_t, padded(op.out), op.middle, op.out, grads.second, op.middle);
}

}  // namespace

void token_map(const TokenMap& op, const float* residual, float* y, int threads) {
    const Index width = panel_width(op, threads), workers = smaller(threads, divide_up(op.rows, width));
    const Index each = Forward{op, {}}.arena.used;
    const Buffer memory(workers * each);
    Index unclaimed = workers * width;
    parallel_for(workers, threads, [&](Index worker, int) {
        const Forward forward{op, {memory.data + worker * each}};
        // A worker claims its next panel before it starts on this one, to fetch it meanwhile.
        for (Index start = worker * width, next; start < op.rows; start = next) {
            next = __atomic_fetch_add(&unclaimed, width, __ATOMIC_RELAXED);
            forward.run(start, smaller(width, op.rows - start), next, residual, y);
        }
    });
}

void token_map_backward(const TokenMap& op, const float* dy, float* dx, const MapWeights& grads, int threads) {
    const Index width = panel_width(op, threads), panels = divide_up(op.rows, width), shares = smaller(threads, panels);
    const Index each = Backward{op, {}}.arena.used, size = Sums{op, {}}.arena.used;
    const Buffer memory(shares * each), totals(shares * size);
    // Fixed shares of the panels, added in a fixed order, make the gradients repeatable.
    parallel_for(shares, threads, [&](Index share, int) {
        const Backward backward{op, {memory.data + share * each}};
        const Sums sums{op, {totals.data + share * size}};
        fill(sums.arena.base, size, 0.f);
        for (Index panel = panels * share / shares; panel < panels * (share + 1) / shares; ++panel)
            backward.run(panel * width, smaller(width, op.rows - panel * width), dy, dx, sums);
    });
    parallel_for(shares, threads, [&](Index part, int) {
        float* const total = totals.data;
        const Index begin = size * part / shares, end = size * (part + 1) / shares;
        for (Index share = 1; share < shares; ++share)
            for (Index i = begin; i < end; ++i) total[i] += total[share * size + i];
    });
    write_gradients(op, Sums{op, {totals.data}}, grads);
}

}  // namespace foveal::FOVEAL_ISA
