// BiXT's local refinement, for inference. A job is a band of one sample's rows, and computes its own margins.
#include "moments.h"
#include "runtime.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr Index BAND = 16;

// Each of the two stages has these rows of weights.
enum Part { GAIN, SHIFT, BIAS, TAPS, STAGE = TAPS + 9 };

// Rows of the grid from `first` on, with zeros around them.
struct Band {
    const Refine& op;
    float* data;
    Index first;

    static Index size(const Refine& op) { return (BAND + 4) * (op.columns + 2) * padded(op.dim); }

    float* at(Index row, Index column) const {
        return data + ((row - first) * (op.columns + 2) + column + 1) * padded(op.dim);
    }

    // Writes the norms of `token(row, column)` for the rows up to `end`.
    template <class Token>
    void normalise(Index end, int stage, const Token& token) const {
        const float *gain = op.weights + (stage * STAGE + GAIN) * op.dim, *shift = gain + op.dim;
        fill(data, (end - first) * (op.columns + 2) * padded(op.dim), 0.f);
        for (Index row = larger(first, 0); row < smaller(end, op.rows); ++row)
            for (Index column = 0; column < op.columns; ++column) {
                const float* x = token(row, column);
                const Moments moments(x, op.dim, op.eps[stage]);
                each_vector(op.dim, [=, to = at(row, column)](Index c, Index n) {
                    store(to + c, moments.standard(x + c, n) * load(gain + c, n) + load(shift + c, n));
                });
            }
    }

    FOVEAL_INLINE Vec convolved(Index row, Index column, int stage, Index c, Index n) const {
        const float* own = op.weights + stage * STAGE * op.dim + c;
        Vec sums[3] = {load(own + BIAS * op.dim, n)};
        FOVEAL_UNROLL
        for (int tap = 0; tap < 9; ++tap) {
            const float* near = at(row + tap / 3 - 1, column + tap % 3 - 1);
            sums[tap % 3] += load(near + c) * load(own + (TAPS + tap) * op.dim, n);
        }
        return sums[0] + sums[1] + sums[2];
    }
};

}  // namespace

void refine(const Refine& op, int threads) {
    const Index bands = divide_up(op.rows, BAND);
    const Buffer memory(2 * threads, Band::size(op));
    parallel_for(op.batch * bands, threads, [&](Index job, int worker) {
        const Index start = job % bands * op.rows / bands, end = (job % bands + 1) * op.rows / bands;
        const auto place = [&](Index row, Index column) {
            return ((job / bands * op.rows + row) * op.columns + column) * op.dim;
        };
        const Band normed{op, memory[2 * worker], start - 2}, hidden{op, memory[2 * worker + 1], start - 1};
        normed.normalise(end + 2, 0, [&](Index row, Index column) { return op.x + place(row, column); });
        hidden.normalise(end + 1, 1, [&](Index row, Index column) {
            float* to = hidden.at(row, column);
            each_vector(op.dim, [&](Index c, Index n) { store(to + c, gelu(normed.convolved(row, column, 0, c, n))); });
            return to;
        });
        for (Index row = start; row < end; ++row)
            for (Index column = 0; column < op.columns; ++column)
                each_vector(op.dim, [&, at = place(row, column)](Index c, Index n) {
                    store(op.y + at + c, load(op.x + at + c, n) + hidden.convolved(row, column, 1, c, n), n);
                });
    });
}

}  // namespace foveal::FOVEAL_ISA
