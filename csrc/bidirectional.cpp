// Bi-directional attention, forward: both softmaxes from one tile of scores.
#include "bidirectional_tiles.h"

namespace foveal::FOVEAL_ISA {
namespace {

// While every score is within this many powers of two of zero, exp2 needs no shift, and so one exponential serves
// both softmaxes. Past it, each softmax takes its own maximum: a shared one would underflow.
constexpr float SAFE_SCORE = 60.f;

struct Scratch {
    const Plan& p;
    Arena arena;
    float* r_latents = arena.take(p.d * p.mp);
    float* v_latents = arena.take(p.m * p.dp);
    float* spare = arena.take(TILE * p.dp);
    float* totals = arena.take(p.mp);
    float* scores = arena.take(TILE * p.mp);
    float* weights = arena.take(TILE * p.mp);
};

// A job's part of the latents' softmax: values = sum of exp2(score - shift) * v, and total = sum of the weights.
struct Partial {
    float *shift, *total, *values;

    Partial(const Plan& p, float* memory) : shift(memory), total(shift + p.mp), values(total + p.mp) {}
    static Index size(const Plan& p) { return (p.d + 2) * p.mp; }

    // Raises the shift of one vector of latents to at least `top`.
    void raise(const Plan& p, Index i, Vec top) const {
        top = max(load(shift + i), top);
        const Vec factor = exp2(load(shift + i) - top);
        store(shift + i, top);
        // The total lies just before the values, as one more row.
        for (Index c = 0; c <= p.d; ++c) store(total + c * p.mp + i, load(total + c * p.mp + i) * factor);
    }
};

// Weighs a tile for both softmaxes at once, into `weights`. `inverse` gets 1 / each token's sum. If a score is not
// safe this returns false, and `part` is as it was.
bool weigh_shared(const Plan& p, const Scratch& s, const Partial& part, Index count, Vec real, float* inverse) {
    const Index mp = p.mp;
    Vec sums[TILE], top[2] = {};
    for (Index t = 0; t < TILE; ++t) sums[t] = splat(t < count ? 0.f : 1.f);
    for (Index i = 0; i < mp; i += LANES) {
        const Vec counted = i + LANES < mp ? splat(1.f) : real;
        const float* scores = s.scores + i;
        float* weights = s.weights + i;
        Vec total[2] = {};
        const auto weigh = [&](Index t, int chain) __attribute__((always_inline)) {
            const Vec score = load(scores + t * mp), weight = exp2_bounded(score);
            store(weights + t * mp, weight);
            top[chain] = max(top[chain], abs(score));
            total[chain] += weight;
            sums[t] += weight * counted;
        };
        for (Index t = 0; t + 1 < count; t += 2) weigh(t, 0), weigh(t + 1, 1);
        if (count % 2) weigh(count - 1, 0);
        store(s.totals + i, total[0] + total[1]);
    }
    if (max_lanes(max(top[0], top[1]))[0] > SAFE_SCORE) return false;
    for (Index i = 0; i < mp; i += LANES) {
        store(part.shift + i, Vec{});
        store(part.total + i, load(part.total + i) + load(s.totals + i));
    }
    for (Index t = 0; p.two_sided && t < TILE; t += LANES) store(inverse + t, 1.f / sum_each(sums + t));
    return true;
}

// The latents' weights for one tile, under a running maximum.
void weigh_shifted(const Plan& p, const Scratch& s, const Partial& part, Index count) {
    const Index mp = p.mp;
    for (Index i = 0; i < mp; i += LANES) {
        Vec top = load(s.scores + i), total{};
        for (Index t = 1; t < count; ++t) top = max(top, load(s.scores + t * mp + i));
        part.raise(p, i, top);
        top = load(part.shift + i);
        for (Index t = 0; t < count; ++t) {
            const Vec weight = exp2(load(s.scores + t * mp + i) - top);
            store(s.weights + t * mp + i, weight);
            total += weight;
        }
        store(part.total + i, load(part.total + i) + total);
    }
}

void attend(const Plan& p, Index job, const Scratch& s, float* partial) {
    const Partial part(p, partial);
    const Index pair = job / p.spans, mp = p.mp;
    const Rows r_tokens = p.rows(p.op.r_tokens, pair), v_tokens = p.rows(p.op.v_tokens, pair);
    const Rows to_tokens = p.rows(p.op.to_tokens, pair);
    p.read_latents(p.op.r_latents, pair, s.v_latents, s.r_latents, p.scale * LOG2_E);
    if (p.two_sided) p.read_latents(p.op.v_latents, pair, s.v_latents, nullptr);
    fill(part.shift, mp, -HUGE_FLOAT);
    fill(part.total, (p.d + 1) * mp, 0.f);

    const Vec real = p.last_vector(1.f, 0.f), floor = p.last_vector(0.f, -HUGE_FLOAT);
    bool shifted = false;
    Tiles tiles(p, job);
    Wanted wanted;
    while (tiles.advance([&](Index n) { if (p.two_sided) to_tokens.clear(n); })) {
        const Index count = tiles.count;
        wanted.clear();
        if (p.two_sided) tiles.want_these(wanted, to_tokens);
        tiles.want_next(wanted, r_tokens);
        tiles.want_next(wanted, v_tokens);
        multiply(count, mp, p.d, tiles.read(r_tokens, s.spare), {s.r_latents, mp}, {s.scores, mp}, &wanted);

        float inverse[TILE];
        shifted = shifted || !weigh_shared(p, s, part, count, real, inverse);
        if (shifted) weigh_shifted(p, s, part, count);
        const Left values = tiles.read(v_tokens, s.spare).transposed();
        multiply(p.d, mp, count, values, {s.weights, mp}, {part.values, mp, true}, &wanted);
        if (!p.two_sided) continue;

        for (Index t = 0; shifted && t < count; ++t) inverse[t] = p.soften(s.scores + t * mp, floor);
        tiles.write(to_tokens, {shifted ? s.scores : s.weights, mp, 1}, s.v_latents, p.m, inverse, s.spare, wanted);
    }
}

// Joins the spans of one head, in a fixed order, and writes its latents.
void finish(const Plan& p, Index pair, const Scratch& s, Pieces partials) {
    const Partial all(p, partials[0]);
    for (Index span = 1; span < p.spans; ++span) {
        const Partial part(p, partials[span]);
        for (Index i = 0; i < p.mp; i += LANES) {
            all.raise(p, i, load(part.shift + i));
            part.raise(p, i, load(all.shift + i));
        }
        add_to(all.total, part.total, (p.d + 1) * p.mp);
    }
    copy_transposed<true>(all.values, p.mp, p.d, p.m, s.v_latents, p.dp);
    const Rows to_latents = p.rows(p.op.to_latents, pair);
    for (Index i = 0; i < p.m; ++i) {
        const bool no_tokens = all.total[i] == 0.f;
        to_latents.write(i, s.v_latents + i * p.dp, no_tokens ? 0.f : 1.f / all.total[i]);
        p.op.log_sum[pair * p.m + i] = no_tokens ? -HUGE_FLOAT : all.shift[i] * LN_2 + __builtin_logf(all.total[i]);
    }
}

}  // namespace

void bidirectional(const Bidirectional& op, int threads) {
    const Plan p(op, threads);
    run_jobs<Scratch>(p, threads, Partial::size(p), attend, finish);
}

}  // namespace foveal::FOVEAL_ISA
