// Bi-directional attention, backward. Each tile of scores is computed again, from the saved log-sums.
//
// With P the softmax over tokens and Q the softmax over latents, the scores' gradient is
//     dS = P * (dP - sum over tokens of P * dP) + Q * (dQ - sum over latents of Q * dQ).
// The first sum is the dot product of a latent's update with its gradient, so it needs no pass over the tokens.
#include "bidirectional_tiles.h"

namespace foveal::FOVEAL_ISA {
namespace {

// Names that end in _t are stored (channel, latent).
struct Scratch {
    const Plan& p;
    Arena arena;
    float *r_latents = arena.take(p.m * p.dp), *r_latents_t = arena.take(p.d * p.mp);
    float *g_latents = arena.take(p.m * p.dp), *g_latents_t = arena.take(p.d * p.mp);
    float* v_latents_t = arena.take(p.d * p.mp);
    float *log_sum = arena.take(p.mp), *expected = arena.take(p.mp);
    float *r_tokens = arena.take(TILE * p.dp), *spare = arena.take(TILE * p.dp), *g_tokens = arena.take(TILE * p.dp);
    float *to_latents = arena.take(TILE * p.mp), *to_tokens = arena.take(TILE * p.mp);  // P, and S then Q.
    float *d_latents = arena.take(TILE * p.mp), *d_tokens = arena.take(TILE * p.mp);    // dP then dS, and dQ.
};

void read_latent_side(const Plan& p, const BidirectionalGrads& g, Index pair, const Scratch& s) {
    p.read_latents(g.to_latents, pair, s.g_latents, s.g_latents_t);
    p.read_latents(p.op.to_latents, pair, s.r_latents, s.r_latents_t);
    fill(s.expected, p.mp, 0.f);
    for (Index c = 0; c < p.d; ++c)
        for (Index i = 0; i < p.mp; ++i) s.expected[i] += s.g_latents_t[c * p.mp + i] * s.r_latents_t[c * p.mp + i];
    for (Index i = 0; i < p.mp; ++i) s.log_sum[i] = i < p.m ? p.op.log_sum[pair * p.m + i] * LOG2_E : HUGE_FLOAT;
    if (p.two_sided) p.read_latents(p.op.v_latents, pair, s.r_latents, s.v_latents_t);
    p.read_latents(p.op.r_latents, pair, s.r_latents, s.r_latents_t, p.scale * LOG2_E);
}

// Turns one token's row of S, dP and dQ into its row of P, Q and dS.
FOVEAL_INLINE void differentiate_softmaxes(const Plan& p, const Scratch& s, Index t, Vec floor) {
    const Index mp = p.mp;
    float *to_latents = s.to_latents + t * mp, *to_tokens = s.to_tokens + t * mp, *d_scores = s.d_latents + t * mp;
    const float *d_tokens = s.d_tokens + t * mp, *log_sum = s.log_sum, *expected = s.expected;
    for (Index i = 0; i < mp; i += LANES) {
        // A weight is at most 1. Rounding in a huge log-sum could say otherwise.
        const Vec weight = exp2(min(Vec{}, load(to_tokens + i) - load(log_sum + i)));
        store(to_latents + i, weight);
        store(d_scores + i, weight * (load(d_scores + i) - load(expected + i)));
    }
    if (!p.two_sided) return;
    const float inverse = p.soften(to_tokens, floor);
    Vec mean{};
    for (Index i = 0; i < mp; i += LANES) mean += load(to_tokens + i) * load(d_tokens + i);
    mean = sum_lanes(mean) * inverse;
    for (Index i = 0; i < mp; i += LANES) {
        const Vec weight = load(to_tokens + i) * inverse;
        store(to_tokens + i, weight);
        store(d_scores + i, load(d_scores + i) + weight * (load(d_tokens + i) - mean));
    }
}

// Writes the gradients of a span's tokens. Its part of the latents' two gradients goes to `partial`.
void differentiate(const Plan& p, const BidirectionalGrads& g, Index job, const Scratch& s, float* partial) {
    const Index pair = job / p.spans, d = p.d, mp = p.mp;
    const Rows r_tokens = p.rows(p.op.r_tokens, pair), v_tokens = p.rows(p.op.v_tokens, pair);
    const Rows g_tokens = p.rows(g.to_tokens, pair);
    const Rows dr_tokens = p.rows(g.r_tokens, pair), dv_tokens = p.rows(g.v_tokens, pair);
    read_latent_side(p, g, pair, s);
    fill(partial, 2 * d * mp, 0.f);

    const Vec floor = p.last_vector(0.f, -HUGE_FLOAT);
    float scale[TILE];
    fill(scale, TILE, p.scale);
    Tiles tiles(p, job);
    Wanted wanted;
    while (tiles.advance([&](Index n) { dr_tokens.clear(n), dv_tokens.clear(n); })) {
        const Index count = tiles.count;
        wanted.clear();
        tiles.want_these(wanted, dr_tokens);
        tiles.want_these(wanted, dv_tokens);
        tiles.want_next(wanted, r_tokens);
        tiles.want_next(wanted, v_tokens);
        tiles.want_next(wanted, g_tokens);
        const Left r = tiles.read(r_tokens, s.r_tokens);
        const Left given = p.two_sided ? tiles.read(g_tokens, s.g_tokens) : Left{};
        multiply(count, mp, d, r, {s.r_latents_t, mp}, {s.to_tokens, mp}, &wanted);
        multiply(count, mp, d, tiles.read(v_tokens, s.spare), {s.g_latents_t, mp}, {s.d_latents, mp}, &wanted);
        if (p.two_sided) multiply(count, mp, d, given, {s.v_latents_t, mp}, {s.d_tokens, mp}, &wanted);
        for (Index t = 0; t < count; ++t) differentiate_softmaxes(p, s, t, floor);
        multiply(d, mp, count, r.transposed(), {s.d_latents, mp}, {partial, mp, true}, &wanted);
        if (p.two_sided) multiply(d, mp, count, given.transposed(), {s.to_tokens, mp}, {partial + d * mp, mp, true});
        tiles.write(dr_tokens, {s.d_latents, mp, 1}, s.r_latents, p.m, scale, s.spare, wanted);
        tiles.write(dv_tokens, {s.to_latents, mp, 1}, s.g_latents, p.m, nullptr, s.spare, wanted);
    }
}

void finish(const Plan& p, const BidirectionalGrads& g, Index pair, const Scratch& s, Pieces partials) {
    const Index half = p.d * p.mp;
    for (Index span = 1; span < p.spans; ++span) add_to(partials[0], partials[span], 2 * half);
    const auto write = [&](const Heads& tensor, const float* sum, float scale) {
        copy_transposed<true>(sum, p.mp, p.d, p.m, s.r_latents, p.dp);
        const Rows to = p.rows(tensor, pair);
        for (Index i = 0; i < p.m; ++i) to.write(i, s.r_latents + i * p.dp, scale);
    };
    write(g.r_latents, partials[0], p.scale);
    if (p.two_sided) write(g.v_latents, partials[0] + half, 1.f);
}

}  // namespace

void bidirectional_backward(const Bidirectional& op, const BidirectionalGrads& g, int threads) {
    const Plan plan(op, threads);
    run_jobs<Scratch>(
        plan, threads, 2 * plan.d * plan.mp,
        [&](const Plan& p, Index job, const Scratch& s, float* partial) { differentiate(p, g, job, s, partial); },
        [&](const Plan& p, Index pair, const Scratch& s, Pieces partials) { finish(p, g, pair, s, partials); });
}

}  // namespace foveal::FOVEAL_ISA
