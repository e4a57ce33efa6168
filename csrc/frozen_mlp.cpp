// The fused MLP for frozen weights: LayerNorm without parameters, one or two linear layers with GELU, and a residual.
//
// The weights are packed once into narrow panels, and are the right factor of every matmul, so tokens stay in their
// rows. Backward is the same chain with the transposed weights, and with the GELU's saved derivative in its place.
#include "multiply.h"
#include "runtime.h"

namespace foveal::FOVEAL_ISA {
namespace {

// A job is a block of rows, which meets each panel of weights while that is in the first-level cache.
constexpr Index BLOCK = 144;
// Channels go by in slices of this many: a whole number of panels. A block is stored (slice, row, channel).
constexpr Index SLICE = 384;

struct Moments {
    Vec mean = {}, inverse = splat(1.f);

    Moments(const FrozenMlp& op, const float* row, Index width) {
        if (!op.norm) return;
        Vec variance{};
        for (Index c = 0; c < width; c += LANES) mean += load(row + c);
        mean = sum_lanes(mean) / float(width);
        for (Index c = 0; c < width; c += LANES) variance += (load(row + c) - mean) * (load(row + c) - mean);
        inverse = splat(1.f / __builtin_sqrtf(sum_lanes(variance)[0] / float(width) + op.eps));
    }

    FOVEAL_INLINE Vec standard(const float* from) const { return (load(from) - mean) * inverse; }
};

// Multiplies one slice of a block by the weights' rows from `k`, and their columns [from, from + columns).
void apply(const Packed& w, Index k, Index from, Index columns, Index count, const float* slice, Result to) {
    for (Index c = 0; c < columns; c += w.width, to.data += w.width)
        multiply(count, smaller(w.width, columns - c), smaller(SLICE, w.depth - k), {slice, SLICE, 1},
                 {w.data + (from + c) * w.depth + k * w.width, w.width}, to);
}

struct Chain {
    const FrozenMlp& op;
    Arena arena;
    const Index in = op.first.depth, middle = op.first.columns, out = op.second.data ? op.second.columns : middle;
    float *block = arena.take(divide_up(in, SLICE) * BLOCK * SLICE), *hidden = arena.take(BLOCK * SLICE);

    template <class Read>
    FOVEAL_INLINE void read_row(Index row, const Read& read) const {
        for (Index k = 0; k < in; k += SLICE) {
            float* to = block + k * BLOCK + row * SLICE - k;
            for (Index c = k, end = smaller(in, k + SLICE); c < end; c += LANES) store(to + c, read(c));
        }
    }

    // y = initial(row, channel) + second(between(first(block), row, channel)), a vector at a time.
    template <class Initial, class Between>
    FOVEAL_INLINE void run(Index count, float* y, const Initial& initial, const Between& between) const {
        const auto begin = [&](Index from, Index end) {
            for (Index r = 0; r < count; ++r)
                for (Index c = from; c < end; c += LANES) store(y + r * out + c, initial(r, c));
        };
        if (op.second.data) begin(0, out);
        for (Index from = 0; from < middle; from += SLICE) {
            const Index columns = smaller(SLICE, middle - from);
            if (!op.second.data) begin(from, from + columns);
            for (Index k = 0; k < in; k += SLICE)
                apply(op.first, k, from, columns, count, block + k * BLOCK,
                      op.second.data ? Result{hidden, SLICE, k > 0} : Result{y + from, out, true});
            if (!op.second.data) continue;
            for (Index r = 0; r < count; ++r) {
                float* h = hidden + r * SLICE;
                for (Index c = 0; c < columns; c += LANES) store(h + c, between(load(h + c), r, from + c));
            }
            apply(op.second, from, 0, out, count, hidden, {y, out, true});
        }
    }
};

// Calls work(chain, start, count) on blocks of equal height, as many for each thread.
template <class Work>
void each_block(const FrozenMlp& op, int threads, const Work& work) {
    const Index blocks = divide_up(divide_up(op.rows, BLOCK), threads) * threads;
    const Index height = divide_up(divide_up(op.rows, blocks), 6) * 6, each = room<Chain>(op);
    const Buffer memory(threads, each);
    parallel_for(divide_up(op.rows, height), threads, [&](Index job, int worker) {
        work(Chain{op, {memory[worker]}}, job * height, smaller(height, op.rows - job * height));
    });
}

// Turns the gradient of one standardised row into that of the row itself.
void through_norm(const FrozenMlp& op, const float* x, float* d, Index width) {
    const Moments moments(op, x, width);
    Vec mean{}, along{};
    for (Index c = 0; c < width; c += LANES) mean += load(d + c), along += load(d + c) * moments.standard(x + c);
    mean = sum_lanes(mean) / float(width), along = sum_lanes(along) / float(width);
    for (Index c = 0; c < width; c += LANES)
        store(d + c, (load(d + c) - mean - moments.standard(x + c) * along) * moments.inverse);
}

}  // namespace

void frozen_mlp(const FrozenMlp& op, const Biases& biases, const float* residual, float* y, int threads) {
    each_block(op, threads, [&](const Chain& chain, Index start, Index count) {
        const Index in = chain.in, middle = chain.middle, out = chain.out;
        for (Index r = 0; r < count; ++r) {
            const float* row = op.x + (start + r) * in;
            chain.read_row(r, [=, moments = Moments(op, row, in)](Index c) { return moments.standard(row + c); });
        }
        const float *inner = biases.first, *outer = op.second.data ? biases.second : inner;
        const float* added = residual ? residual + start * out : nullptr;
        const auto initial = [=](Index r, Index c) {
            return added ? load(outer + c) + load(added + r * out + c) : load(outer + c);
        };
        if (!op.slope)
            return chain.run(count, y + start * out, initial, [=](Vec h, Index, Index c) {
                return gelu(h + load(inner + c));
            });
        chain.run(count, y + start * out, initial, [=, slope = op.slope + start * middle](Vec h, Index r, Index c) {
            h += load(inner + c);
            store(slope + r * middle + c, gelu_slope(h));
            return gelu(h);
        });
    });
}

void frozen_mlp_backward(const FrozenMlp& op, const float* dy, float* dx, int threads) {
    each_block(op, threads, [&](const Chain& chain, Index start, Index count) {
        const Index middle = chain.middle, width = chain.out;
        for (Index r = 0; r < count; ++r)
            chain.read_row(r, [row = dy + (start + r) * chain.in](Index c) { return load(row + c); });
        chain.run(
            count, dx + start * width, [](Index, Index) { return Vec{}; },
            [=, slope = op.slope](Vec d, Index r, Index c) { return d * load(slope + (start + r) * middle + c); });
        for (Index r = start; op.norm && r < start + count; ++r)
            through_norm(op, op.x + r * width, dx + r * width, width);
    });
}

}  // namespace foveal::FOVEAL_ISA
