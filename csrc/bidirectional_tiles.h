// How bi-directional attention cuts up its work: what the forward and backward kernels share.
//
// A job is one head of one sample, over one span of its tokens. It walks the span in tiles of real tokens. A tile
// of scores is stored (token, latent) with the latents across the lanes, in units of log2.
#pragma once

#include "multiply.h"
#include "rows.h"
#include "runtime.h"

namespace foveal::FOVEAL_ISA {

constexpr Index TILE = 48;

struct Plan {
    const Bidirectional& op;
    const Index m = op.latents, d = op.width, mp = padded(m), dp = padded(d), pairs = op.batch * op.heads;
    const bool two_sided = op.v_latents.data;
    const float scale = 1.f / __builtin_sqrtf(float(d));
    Index spans = 1;

    // Tokens are split until each thread has several jobs, so that one sample still fills every core.
    Plan(const Bidirectional& op, int threads) : op(op) {
        if (threads > 1) spans = larger(1, smaller(divide_up(8 * threads, pairs), op.tokens / (4 * TILE)));
    }

    Index jobs() const { return pairs * spans; }
    Rows rows(const Heads& tensor, Index pair) const { return {tensor, pair / op.heads, pair % op.heads, d}; }

    // Reads one head's latents as (latent, channel), and as (channel, latent) too if there is a place for that.
    void read_latents(const Heads& tensor, Index pair, float* plain, float* transposed, float factor = 1.f) const {
        const Rows from = rows(tensor, pair);
        for (Index i = 0; i < m; ++i) from.read(i, plain + i * dp);
        if (!transposed) return;
        copy_transposed<true>(plain, dp, m, d, transposed, mp);
        if (factor != 1.f)
            for (Index i = 0; i < d * mp; ++i) transposed[i] *= factor;
    }

    // Turns one token's scores into exp2(score - their maximum), and returns 1 / the sum of those.
    // `floor` is 0 in the last vector's real lanes and hugely negative in its padding.
    FOVEAL_INLINE float soften(float* scores, Vec floor) const {
        store(scores + mp - LANES, load(scores + mp - LANES) + floor);
        Vec top = load(scores), sum{};
        for (Index i = LANES; i < mp; i += LANES) top = max(top, load(scores + i));
        top = max_lanes(top);
        for (Index i = 0; i < mp; i += LANES) {
            const Vec weight = exp2(load(scores + i) - top);
            store(scores + i, weight);
            sum += weight;
        }
        return 1.f / sum_lanes(sum)[0];
    }

    Vec last_vector(float real, float padding) const {
        Vec v;
        for (int i = 0; i < LANES; ++i) v[i] = mp - LANES + i < m ? real : padding;
        return v;
    }
};

// Walks a job's span. Padding is left out of the tiles, so whatever it holds is never read.
class Tiles {
public:
    Index count = 0, token[TILE];

    Tiles(const Plan& plan, Index job)
        : mask_(plan.op.mask ? plan.op.mask + job / plan.spans / plan.op.heads * plan.op.tokens : nullptr),
          next_(plan.op.tokens * (job % plan.spans) / plan.spans),
          end_(plan.op.tokens * (job % plan.spans + 1) / plan.spans), stride_(plan.dp) {}

    template <class Skip>
    bool advance(const Skip& on_padding) {
        for (count = 0; next_ < end_ && count < TILE; ++next_) {
            if (!mask_ || mask_[next_]) token[count++] = next_;
            else on_padding(next_);
        }
        return count > 0;
    }

    // This tile of `rows`, as a (token, channel) factor: where it lies, or else copied to `spare`.
    Left read(const Rows& rows, float* spare) const {
        if (in_place(rows)) return {rows.at(token[0]), rows.stride(), 1};
        for (Index t = 0; t < count; ++t) rows.read(token[t], spare + t * stride_);
        return {spare, stride_, 1};
    }

    // Writes weights (token, latent) times values (latent, channel) to this tile of `rows`, scaled token by token.
    void write(const Rows& rows, const Left& weights, const float* values, Index latents, const float* scale,
               float* spare, Wanted& wanted) const {
        const bool direct = in_place(rows);
        const Result to{direct ? rows.at(token[0]) : spare, direct ? rows.stride() : stride_, false, nullptr, scale};
        multiply(count, stride_, latents, weights, {values, stride_}, to, &wanted);
        for (Index t = 0; !direct && t < count; ++t) rows.write(token[t], spare + t * stride_);
    }

    void want_these(Wanted& wanted, const Rows& rows) const {
        rows.want(wanted, token[0], smaller(token[0] + TILE, next_));
    }

    void want_next(Wanted& wanted, const Rows& rows) const { rows.want(wanted, next_, smaller(next_ + TILE, end_)); }

private:
    bool in_place(const Rows& rows) const { return rows.in_place() && token[count - 1] - token[0] == count - 1; }

    const std::uint8_t* const mask_;
    Index next_;
    const Index end_, stride_;
};

// Runs work(plan, job, scratch, partial) for every job, then join(plan, pair, scratch, partials) for each head of
// each sample. `partials` holds that head's partial results in the order of its spans, `size` floats each.
template <class Scratch, class Work, class Join>
void run_jobs(const Plan& p, int threads, Index size, const Work& work, const Join& join) {
    const Index each = room<Scratch>(p);
    const bool whole = p.spans == 1;  // Then a job joins at once, and its partial result stays in cache.
    const Buffer memory(threads, each), partials(whole ? threads : p.jobs(), size);
    const auto scratch = [&](int worker) { return Scratch{p, {memory[worker]}}; };
    parallel_for(p.jobs(), threads, [&](Index job, int worker) {
        const Pieces own = partials.from(whole ? worker : job);
        work(p, job, scratch(worker), own[0]);
        if (whole) join(p, job, scratch(worker), own);
    });
    if (whole) return;
    parallel_for(p.pairs, threads, [&](Index pair, int worker) {
        join(p, pair, scratch(worker), partials.from(pair * p.spans));
    });
}

}  // namespace foveal::FOVEAL_ISA
