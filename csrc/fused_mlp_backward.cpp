// The fused MLP, backward. The hidden layer is computed again, a slice of its channels at a time.
//
// The threads split the tokens, and each sums its own gradients. Where the weights are heavy and the tokens few,
// clearing and joining those sums would cost more than the matmuls, so there they split the channels. Either way
// the parts are fixed and are added in a fixed order, which makes the gradients repeatable.
#include "fused_mlp.h"

namespace foveal::FOVEAL_ISA {
namespace {

using namespace mlp;

FOVEAL_INLINE void add(float* to, Vec v) { store(to, load(to) + v); }

void add_channels(float* sums, const float* panel, Index channels, Index count) {
    each_vector(channels, count, [=](Index c, Index at) { add(sums + c * LANES, load(panel + at)); });
}

void write_vector(const float* lanes, Index size, float* to, bool adding = false) {
    for (Index c = 0; to && c < size; ++c) to[c] = sum_lanes(load(lanes + c * LANES))[0] + (adding ? to[c] : 0.f);
}

// Sums of the gradients of the parameters outside the hidden layer. Vectors are kept a lane apart until the end.
struct OuterSums {
    const FusedMlp& op;
    Arena arena;
    float *gain = arena.take(op.in * LANES), *shift = arena.take(op.in * LANES), *bias = arena.take(op.out * LANES);

    void clear() const {
        fill(gain, op.in * LANES, 0.f), fill(shift, op.in * LANES, 0.f), fill(bias, op.out * LANES, 0.f);
    }

    void include(const OuterSums& other) const {
        add_to(gain, other.gain, op.in * LANES), add_to(shift, other.shift, op.in * LANES);
        add_to(bias, other.bias, op.out * LANES);
    }

    void write(const MlpWeights& grads) const {
        write_vector(gain, op.in, grads.gain);
        write_vector(shift, op.in, grads.shift);
        write_vector(bias, op.out, grads.second_bias);
    }
};

// The same for some channels of the hidden layer.
struct InnerSums {
    const FusedMlp& op;
    const Index channels;
    Arena arena;
    const Index in_row = padded(op.in), out_row = padded(op.out);
    const Index second_size = op.weights.second ? channels * out_row : 0;
    float *first = arena.take(channels * in_row), *bias = arena.take(channels * LANES);
    float* second_t = arena.take(second_size);

    void clear() const {
        fill(first, channels * in_row, 0.f), fill(bias, channels * LANES, 0.f), fill(second_t, second_size, 0.f);
    }

    void include(const InnerSums& other) const {
        add_to(first, other.first, channels * in_row), add_to(bias, other.bias, channels * LANES);
        add_to(second_t, other.second_t, second_size);
    }

    // The first `count`, which are the channels from `from`.
    void write(const MlpWeights& grads, Index from, Index count, bool adding) const {
        write_vector(bias, count, grads.first_bias + from, adding);
        for (Index c = 0; c < count; ++c) {
            float* to = grads.first + (from + c) * op.in;
            for (Index i = 0; i < op.in; ++i) to[i] = first[c * in_row + i] + (adding ? to[i] : 0.f);
        }
        if (!grads.second) return;
        float* to = grads.second + from;
        copy_transposed<false>(second_t, out_row, count, op.out, to, op.middle, adding ? to : nullptr);
    }
};

// A panel of tokens and of their results' gradients, both ways round. Lanes past the last token hold a zero
// gradient, so they add nothing to the sums.
struct Panel {
    const FusedMlp& op;
    Arena arena;
    const Index start = 0, count = 0, in_row = padded(op.in), out_row = padded(op.out);
    float *standard = arena.take(op.weights.gain ? op.in * PITCH : 0), *inverse = arena.take(PANEL);
    float *normed = arena.take(op.in * PITCH), *normed_rows = arena.take(PANEL * in_row);
    float *dy = arena.take(op.out * PITCH), *dy_rows = arena.take(op.weights.second ? PANEL * out_row : 0);

    void read(const float* grad_y, const OuterSums& sums) const {
        read_panel(op, start, count, standard, normed, inverse);
        copy_transposed<true>(normed, PITCH, op.in, count, normed_rows, in_row);
        copy_transposed<true>(grad_y + start * op.out, op.out, count, op.out, dy, PITCH);
        if (!op.weights.second) return;
        copy_transposed<true>(dy, PITCH, op.out, count, dy_rows, out_row);
        add_channels(sums.bias, dy, op.out, count);
    }

    // `d` is the gradient after the norm.
    void write(float* d, float* grad_x, const OuterSums& sums) const {
        if (op.weights.gain) through_norm(d, sums);
        copy_transposed<false>(d, PITCH, op.in, count, grad_x + start * op.in, op.in);
    }

    void through_norm(float* d, const OuterSums& sums) const {
        const Index in = op.in;
        const float *gain = op.weights.gain, *x = standard;
        float *d_gain = sums.gain, *d_shift = sums.shift;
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

// The channels from `from`, whose sums begin at row `at`. `second` is their part of the second layer, transposed.
struct Slice {
    Index from, channels, at;
    Left second;
};

struct Hidden {
    const FusedMlp& op;
    Arena arena;
    float *values = arena.take(SLICE * PITCH), *grads = arena.take(SLICE * PITCH);

    // Adds a slice's part to the weights' gradients and to `dx`, which the first slice sets.
    void run(const Panel& p, const Slice& s, const InnerSums& sums, float* dx, bool first, Wanted* wanted) const {
        const float* d = op.weights.second ? through_second(p, s, sums) : p.dy + s.from * PITCH;
        add_channels(sums.bias + s.at * LANES, d, s.channels, p.count);
        multiply(s.channels, op.in, p.count, {d, PITCH, 1}, {p.normed_rows, p.in_row},
                 {sums.first + s.at * p.in_row, p.in_row, true}, wanted);
        const Left weights{op.weights.first + s.from * op.in, 1, op.in};
        multiply(op.in, p.count, s.channels, weights, {d, PITCH}, {dx, PITCH, !first}, wanted);
    }

    // Returns the gradient before the GELU.
    const float* through_second(const Panel& p, const Slice& s, const InnerSums& sums) const {
        first_layer(op, s.from, s.channels, p.count, p.normed, values, nullptr);
        multiply(s.channels, p.count, op.out, s.second, {p.dy, PITCH}, {grads, PITCH});
        each_vector(s.channels, p.count, [h = values, d = grads](Index, Index at) {
            const Vec x = load(h + at);
            store(h + at, gelu(x));
            store(d + at, load(d + at) * gelu_slope(x));
        });
        multiply(s.channels, op.out, p.count, {values, PITCH, 1}, {p.dy_rows, p.out_row},
                 {sums.second_t + s.at * p.out_row, p.out_row, true});
        return grads;
    }
};

// The scratch of one part of the tokens.
struct TokenPart {
    const FusedMlp& op;
    Arena arena;
    const OuterSums outer{op, {arena.take(room<OuterSums>(op))}};
    const InnerSums inner{op, op.middle, {arena.take(room<InnerSums>(op, op.middle))}};
    float* panel = arena.take(room<Panel>(op));
    const Hidden hidden{op, {arena.take(room<Hidden>(op))}};
    float* d = arena.take(op.in * PITCH);
};

void split_tokens(const FusedMlp& op, const float* dy, float* dx, const MlpWeights& grads, int threads) {
    const Index width = panel_width(op, threads), panels = divide_up(op.rows, width), parts = smaller(threads, panels);
    const Buffer memory(parts, room<TokenPart>(op));
    parallel_for(parts, threads, [&](Index part, int) {
        const TokenPart own{op, {memory[part]}};
        own.outer.clear(), own.inner.clear();
        for (Index index = panels * part / parts; index < panels * (part + 1) / parts; ++index) {
            const Panel p{op, {own.panel}, index * width, smaller(width, op.rows - index * width)};
            p.read(dy, own.outer);
            Wanted wanted;
            want(wanted, op, dx, op.in, p.start);
            want(wanted, op, op.x, op.in, p.start + p.count);
            want(wanted, op, dy, op.out, p.start + p.count);
            for (Index from = 0; from < op.middle; from += SLICE) {
                const Left second{op.weights.second ? op.weights.second + from : nullptr, 1, op.middle};
                const Slice slice{from, smaller(SLICE, op.middle - from), from, second};
                Wanted* soon = from + 2 * SLICE < op.middle ? nullptr : &wanted;
                own.hidden.run(p, slice, own.inner, own.d, from == 0, soon);
            }
            p.write(own.d, dx, own.outer);
        }
    });
    const TokenPart all{op, {memory[0]}};
    for (Index part = 1; part < parts; ++part) {
        const TokenPart other{op, {memory[part]}};
        all.outer.include(other.outer), all.inner.include(other.inner);
    }
    all.outer.write(grads), all.inner.write(grads, 0, op.middle, false);
}

// Each thread's outer sums, a group's panels, each part's contribution to each one's gradient, and each part's scratch.
struct ChannelParts {
    const FusedMlp& op;
    const ByChannels& plan;
    const int threads;
    Arena arena;
    Pieces outer = arena.take(threads, room<OuterSums>(op)), panels = arena.take(plan.most, room<Panel>(op));
    Pieces d = arena.take(plan.most * plan.parts, op.in * PITCH);
    Pieces inner = arena.take(plan.parts, room<InnerSums>(op, SLICE));
    Pieces hidden = arena.take(plan.parts, room<Hidden>(op));
    Pieces second_t = arena.take(plan.parts, SLICE * padded(op.out));
};

void split_channels(const FusedMlp& op, const float* dy, float* dx, const MlpWeights& grads, int threads) {
    const ByChannels plan(op, threads);
    const Index panels = plan.panels, groups = plan.groups, parts = plan.parts;
    const Buffer memory(1, room<ChannelParts>(op, plan, threads));
    const ChannelParts s{op, plan, threads, {memory.data}};
    const auto outer = [&](Index part) { return OuterSums{op, {s.outer[part]}}; };
    for (Index part = 0; part < threads; ++part) outer(part).clear();

    for (Index group = 0; group < groups; ++group) {
        const Index first = panels * group / groups, count = panels * (group + 1) / groups - first;
        const auto panel_at = [&](Index i) {
            const Index start = (first + i) * PANEL;
            return Panel{op, {s.panels[i]}, start, smaller(PANEL, op.rows - start)};
        };
        const auto each_panel = [&](const auto& work) {
            parallel_for(smaller(threads, count), threads, [&](Index part, int) {
                for (Index i = part; i < count; i += threads) work(i, outer(part));
            });
        };
        each_panel([&](Index i, const OuterSums& sums) { panel_at(i).read(dy, sums); });
        parallel_for(parts, threads, [&](Index part, int) {
            float* second_t = s.second_t[part];
            const InnerSums sums{op, SLICE, {s.inner[part]}};
            const Hidden hidden{op, {s.hidden[part]}};
            const Index begin = op.middle * part / parts, end = op.middle * (part + 1) / parts;
            for (Index from = begin; from < end; from += SLICE) {
                const Slice slice{from, smaller(SLICE, end - from), 0, {second_t, sums.out_row, 1}};
                if (const float* second = op.weights.second)
                    copy_transposed<true>(second + from, op.middle, op.out, slice.channels, second_t, sums.out_row);
                sums.clear();
                for (Index i = 0; i < count; ++i)
                    hidden.run(panel_at(i), slice, sums, s.d[i * parts + part], from == begin, nullptr);
                sums.write(grads, from, slice.channels, group > 0);
            }
        });
        each_panel([&](Index i, const OuterSums& sums) {
            add_up(s.d.from(i * parts), parts, op.in * PITCH);
            panel_at(i).write(s.d[i * parts], dx, sums);
        });
    }
    for (Index part = 1; part < threads; ++part) outer(0).include(outer(part));
    outer(0).write(grads);
}

}  // namespace

void fused_mlp_backward(const FusedMlp& op, const float* dy, float* dx, const MlpWeights& grads, int threads) {
    (is_heavy(op, threads, 600) ? split_channels : split_tokens)(op, dy, dx, grads, threads);
}

}  // namespace foveal::FOVEAL_ISA
