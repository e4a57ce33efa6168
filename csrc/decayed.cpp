// Attention whose logits are multiplied by a decay, in tiles, with a running maximum.
//
// Scores are stored (key, query) with the queries across the lanes, so the softmax needs no sums over lanes. The decay
// comes from the difference of two cumulative decays, never from their separate exponentials, which would overflow.
// Forward splits it at a point between the keys and the queries, where both factors are at most 1.
#include "multiply.h"
#include "runtime.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr Index QUERIES = 4 * LANES, KEYS = 64;

Matrix head_of(const Heads& x, const Decayed& op, Index head) {
    return {static_cast<float*>(x.data) + head / op.heads * x.batch + head % op.heads * x.head, x.row};
}

// A tile of queries of one head, counted over all samples.
struct Queries {
    const Decayed& op;
    const Index head, start, count = smaller(QUERIES, op.queries - start);
    const Index token = op.keys - op.queries + start, real = op.lengths ? op.lengths[head / op.heads] : op.keys;
    const Index seen = op.causal ? smaller(real, token + count) : real;  // Keys that any of them may read.
    const Matrix q = head_of(op.q, op, head), k = head_of(op.k, op, head), v = head_of(op.v, op, head);
    const float* const cum_decay = op.cum_decay ? op.cum_decay + head * op.keys : nullptr;
    const float scale = 1.f / __builtin_sqrtf(float(op.width));

    void transpose(const Matrix& from, float* to) const {
        copy_transposed<true>(from.row(start), from.stride, count, op.width, to, QUERIES);
    }

    // to (keys, queries) = some rows of `x`, times a transposed tile.
    void scores(const Matrix& x, Index key, Index keys, const float* transposed, float* to) const {
        multiply(keys, count, op.width, {x.row(key), x.stride, 1}, {transposed, QUERIES}, {to, QUERIES});
    }

    // to (width, queries) += those rows transposed, times weights (keys, queries).
    void gather(const Matrix& x, Index key, Index keys, const float* weights, float* to) const {
        multiply(op.width, count, keys, {x.row(key), 1, x.stride}, {weights, QUERIES}, {to, QUERIES, true});
    }

    Vec cum_decays(Index c) const { return cum_decay ? load(cum_decay + token + c, count - c) : Vec{}; }

    // What multiplies the dot product of a query and a key.
    FOVEAL_INLINE Vec factor(Vec own, Index key) const {
        return cum_decay ? exp2(abs(own - cum_decay[key]) * -LOG2_E) * scale : splat(scale);
    }

    // `hidden` in the lanes of the queries from `c` that come before the key.
    FOVEAL_INLINE Vec masked(Vec x, float hidden, Index c, Index key) const {
        const Index before = key - token - c;
        return !op.causal || before <= 0 ? x : lane_numbers() < float(before) ? splat(hidden) : x;
    }
};

struct Gradients {
    const Decayed& op;
    Arena arena;
    const Index width = padded(op.width), tile = QUERIES * width;
    float *q = arena.take(tile), *d_out = arena.take(tile);
    float *q_t = arena.take(tile), *d_out_t = arena.take(tile), *dq_t = arena.take(tile);
    float *weights = arena.take(KEYS * QUERIES), *d_scores = arena.take(KEYS * QUERIES);
    float *dk = arena.take(op.keys * width), *dv = arena.take(op.keys * width);

    void add(const Queries& at, const DecayedGrads& grads) const {
        const Matrix out = head_of(op.out, op, at.head), given = head_of(grads.out, op, at.head);
        float along[QUERIES] = {}, d_own[QUERIES] = {};
        float* d_cum_decay = at.cum_decay ? grads.cum_decay + at.head * op.keys : nullptr;
        for (Index t = 0; t < at.count; ++t) {
            Vec sum{};
            each_vector(op.width, [&](Index c, Index count) {
                const Vec d = load(given.row(at.start + t) + c, count);
                store(d_out + t * width + c, d), store(q + t * width + c, load(at.q.row(at.start + t) + c, count));
                sum += d * load(out.row(at.start + t) + c, count);
            });
            along[t] = sum_lanes(sum)[0];
        }
        at.transpose(at.q, q_t), at.transpose(given, d_out_t);
        fill(dq_t, tile, 0.f);

        for (Index key = 0; key < at.seen; key += KEYS) {
            const Index keys = smaller(KEYS, at.seen - key);
            at.scores(at.k, key, keys, q_t, weights), at.scores(at.v, key, keys, d_out_t, d_scores);
            Vec d_keys[KEYS] = {};
            for (Index c = 0; c < at.count; c += LANES) {
                const Vec own = at.cum_decays(c), mean = load(along + c);
                const Vec log_sum = load(op.log_sum + at.head * op.queries + at.start + c, at.count - c);
                Vec d_query{};
                for (Index s = 0; s < keys; ++s) {
                    float *weight = weights + s * QUERIES + c, *d_score = d_scores + s * QUERIES + c;
                    const Vec factor = at.factor(own, key + s), logit = load(weight) * factor;
                    const Vec p = at.masked(exp2_clamped(logit * LOG2_E - log_sum), 0.f, c, key + s);
                    const Vec d_logit = p * (load(d_score) - mean);
                    store(weight, p), store(d_score, d_logit * factor);
                    if (!d_cum_decay) continue;
                    const Vec gap = own - at.cum_decay[key + s], d = d_logit * logit;
                    const Vec d_gap = gap < 0.f ? d : gap > 0.f ? -d : Vec{};
                    d_query += d_gap, d_keys[s] += d_gap;
                }
                store(d_own + c, load(d_own + c) + d_query);
            }
            for (Index s = 0; d_cum_decay && s < keys; s += LANES)
                store(d_cum_decay + key + s, load(d_cum_decay + key + s, keys - s) - sum_each(d_keys + s), keys - s);
            multiply(keys, width, at.count, {weights, QUERIES, 1}, {d_out, width}, {dv + key * width, width, true});
            multiply(keys, width, at.count, {d_scores, QUERIES, 1}, {q, width}, {dk + key * width, width, true});
            at.gather(at.k, key, keys, d_scores, dq_t);
        }
        for (Index t = 0; d_cum_decay && t < at.count; ++t) d_cum_decay[at.token + t] += d_own[t];
        const Matrix dq = head_of(grads.q, op, at.head);
        copy_transposed<false>(dq_t, QUERIES, op.width, at.count, dq.row(at.start), dq.stride);
    }
};

struct Scratch {
    const Decayed& op;
    Arena arena;
    float *q_t = arena.take(op.width * QUERIES), *out_t = arena.take(op.width * QUERIES);
    float* scores = arena.take(KEYS * QUERIES);
};

void attend(const Queries& at, const Scratch& scratch) {
    const Decayed& op = at.op;
    float *q_t = scratch.q_t, *out_t = scratch.out_t, *scores = scratch.scores;
    Vec top[QUERIES / LANES], total[QUERIES / LANES] = {};
    for (Vec& each : top) each = splat(-HUGE_FLOAT);
    const auto rescale = [&](Index c, Vec by) {
        for (Index i = 0; i < op.width; ++i) store(out_t + i * QUERIES + c, load(out_t + i * QUERIES + c) * by);
    };
    at.transpose(at.q, q_t);
    fill(out_t, op.width * QUERIES, 0.f);

    for (Index key = 0; key < at.seen; key += KEYS) {
        const Index keys = smaller(KEYS, at.seen - key);
        at.scores(at.k, key, keys, q_t, scores);
        for (Index c = 0; c < at.count; c += LANES) {
            const Vec own = at.cum_decays(c), before = top[c / LANES];
            Vec highest = before, sum{};
            float* score = scores + c;
            Index s = 0;
            if (at.cum_decay) {
                const Vec real = lane_numbers() < float(at.count - c) ? own : splat(own[0]), least = -max_lanes(-real);
                const Vec after = exp2((least - real) * LOG2_E) * (at.scale * LOG2_E);
                for (const Index end = smaller(keys, at.token + c + 1 - key); s + LANES <= end;) {
                    const Vec gaps = load(at.cum_decay + key + s) - least;
                    if (!(max_lanes(gaps)[0] <= 0.f)) break;
                    alignas(64) float earlier[LANES];
                    store(earlier, exp2(gaps * LOG2_E));
                    for (int i = 0; i < LANES; ++i, ++s, score += QUERIES) {
                        const Vec logit = load(score) * after * earlier[i];
                        store(score, logit), highest = max(logit, highest);
                    }
                }
            }
            for (; s < keys; ++s, score += QUERIES) {
                const Vec logit = at.masked(load(score) * at.factor(own, key + s) * LOG2_E, -HUGE_FLOAT, c, key + s);
                store(score, logit), highest = max(logit, highest);
            }
            for (score = scores + c; score < scores + keys * QUERIES; score += QUERIES) {
                const Vec weight = exp2(load(score) - highest);
                store(score, weight), sum += weight;
            }
            const Vec shrink = exp2(before - highest);
            top[c / LANES] = highest, total[c / LANES] = total[c / LANES] * shrink + sum;
            if (key) rescale(c, shrink);
        }
        at.gather(at.v, key, keys, scores, out_t);
    }

    for (Index c = 0; c < at.count; c += LANES) {
        rescale(c, 1.f / total[c / LANES]);
        const Vec log_sum = top[c / LANES] + log(total[c / LANES]) * LOG2_E;
        store(op.log_sum + at.head * op.queries + at.start + c, log_sum, at.count - c);
    }
    const Matrix out = head_of(op.out, op, at.head);
    copy_transposed<false>(out_t, QUERIES, op.width, at.count, out.row(at.start), out.stride);
}

}  // namespace

void decayed(const Decayed& op, int threads) {
    const Index tiles = divide_up(op.queries, QUERIES), each = room<Scratch>(op);
    const Buffer memory(threads, each);
    parallel_for(op.batch * op.heads * tiles, threads, [&](Index job, int worker) {
        attend({op, job / tiles, (tiles - 1 - job % tiles) * QUERIES}, {op, {memory[worker]}});  // Longest first.
    });
}

void decayed_backward(const Decayed& op, const DecayedGrads& grads, int threads) {
    const Index each = room<Gradients>(op);
    const Buffer memory(threads, each);
    parallel_for(op.batch * op.heads, threads, [&](Index head, int worker) {
        const Gradients sums{op, {memory[worker]}};
        fill(sums.dk, op.keys * sums.width, 0.f), fill(sums.dv, op.keys * sums.width, 0.f);
        for (Index start = 0; start < op.queries; start += QUERIES) sums.add({op, head, start}, grads);
        const Matrix dk = head_of(grads.k, op, head), dv = head_of(grads.v, op, head);
        for (Index s = 0; s < op.keys; ++s) {
            std::memcpy(dk.row(s), sums.dk + s * sums.width, op.width * sizeof(float));
            std::memcpy(dv.row(s), sums.dv + s * sums.width, op.width * sizeof(float));
        }
    });
}

}  // namespace foveal::FOVEAL_ISA
