// Tree attention. A block of queries walks down together, a level at a time, with the queries across the lanes: while
// one vector of them is scored, the next nodes of the others are on their way from memory.
#include "multiply.h"
#include "runtime.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr int BLOCK = 32;
constexpr float ABSENT = -HUGE_FLOAT;
constexpr Index CACHED_BYTES = 256 << 10;  // A level up to this size is not worth prefetching.

struct Scratch {
    // A flag, which comes first, and the projections transposed: (dim, padded(dim)).
    float *has_weights, *query_weight, *out_weight;
    float *queries, *attended, *result;  // (BLOCK, padded(dim)), around the projections.
    float* scores;                       // (BLOCK / LANES, levels, branching, heads) vectors.
    float *policy, *terms;               // (branching) vectors.
    float* choices;                      // (levels, BLOCK), as whole numbers.
    Index* slots;                        // For each node that a query reads: where its value and its weights are.

    Scratch(Arena& arena, const Tree& op, const TreeProjections& projections) {
        const Index matrix = projections.query ? op.dim * padded(op.dim) : 0;
        has_weights = arena.take(1), query_weight = arena.take(matrix), out_weight = arena.take(matrix);
        queries = arena.take(BLOCK * padded(op.dim)), attended = arena.take(BLOCK * padded(op.dim));
        result = arena.take(BLOCK * padded(op.dim));
        scores = arena.take(BLOCK * op.levels * op.branching * op.heads);
        policy = arena.take(op.branching * LANES), terms = arena.take(op.branching * LANES);
        choices = arena.take(op.levels * BLOCK);
        slots = reinterpret_cast<Index*>(arena.take(4 * op.levels * op.branching));
    }
};

FOVEAL_INLINE void prefetch(const float* from, Index count) {
    for (Index i = 0; i < count; i += 16) __builtin_prefetch(from + i);
}

FOVEAL_INLINE Vec weight_of(Vec score, Vec top) { return score == ABSENT ? Vec{} : exp2((score - top) * LOG2_E); }

// One block of one sample. A head has VECTORS whole vectors, or with 0 any width.
template <int VECTORS>
class Walk {
public:
    Walk(const Tree& op, const Scratch& scratch, Index sample, Index first)
        : op_(op), s_(scratch), sample_(sample), first_(first), count_(smaller(BLOCK, op.count - first)),
          width_(VECTORS ? VECTORS * LANES : op.dim / op.heads), row_(2 * op.dim), b_(op.branching), heads_(op.heads),
          table_(op.table + sample * op.rows * row_) {}

    void run(const float* queries, Index query_stride, float* out, Index out_stride) {
        // Lanes past the last query repeat it.
        for (Index i = 0; i < BLOCK; ++i) query_[i] = queries + smaller(i, count_ - 1) * query_stride, node_[i] = 0;
        for (Index step = 0; step < op_.levels; ++step)
            for (Index at = 0; at < count_; at += LANES) {
                score(step, at);
                if (step + 1 < op_.levels) choose(step, at);
            }
        for (Index at = 0; at < count_; at += LANES) normalise(at);
        for (Index i = 0; i < count_; ++i) attend(i, out + i * out_stride);
    }

private:
    float* scores(Index step, Index at) const { return s_.scores + (at * op_.levels + step * LANES) * b_ * heads_; }
    Index level(Index step) const { return op_.levels - 1 - step; }
    Index first_child(Index step, Index node) const { return op_.offsets[level(step)] + node * b_; }
    Index lanes(Index at) const { return smaller(LANES, count_ - at); }

    FOVEAL_INLINE Vec products(const float* query, const float* key) const {
        Vec sum{};
        if constexpr (VECTORS) {
            sum = load(query) * load(key);
            FOVEAL_UNROLL
            for (int v = 1; v < VECTORS; ++v) sum += load(query + v * LANES) * load(key + v * LANES);
        } else {
            for (Index c = 0; c < width_; c += LANES) sum += load(query + c, width_ - c) * load(key + c, width_ - c);
        }
        return sum;
    }

    void score(Index step, Index at) {
        const float *keys[LANES], *query[LANES];
        Index rows[LANES];
        float present[LANES];
        for (int i = 0; i < LANES; ++i) {
            rows[i] = first_child(step, node_[at + i]), keys[i] = table_ + rows[i] * row_, query[i] = query_[at + i];
            present[i] = float(smaller(b_, op_.sizes[level(step)] - node_[at + i] * b_));
        }
        const float scale = 1.f / __builtin_sqrtf(float(width_));
        float* to = scores(step, at);
        for (Index c = 0; c < b_; ++c) {
            auto real = load(present) > float(c);
            if (op_.valid)
                for (int i = 0; i < LANES; ++i) real[i] &= -int(op_.valid[sample_ * op_.rows + rows[i] + c] != 0);
            Vec logs[3];
            if (op_.boxes) distances(rows, c, at, logs);
            for (Index h = 0; h < heads_; ++h, to += LANES) {
                Vec each[LANES];
                FOVEAL_UNROLL
                for (int i = 0; i < LANES; ++i)
                    each[i] = products(query[i] + h * width_, keys[i] + c * row_ + h * width_);
                Vec value = sum_each(each) * scale;
                if (op_.boxes)
                    for (int k = 0; k < 3; ++k) value += logs[k] * op_.slopes[k * heads_ + h];
                value = real ? value : splat(ABSENT);
                store(to, value);
                if (op_.scores) {
                    const Index line = ((sample_ * heads_ + h) * op_.levels + step) * b_ + c;
                    store(op_.scores + line * op_.count + first_ + at, value, lanes(at));
                }
            }
        }
    }

    void distances(const Index* rows, Index child, Index at, Vec* logs) const {
        const Index axes = op_.axes, size = 2 * axes + 1;
        float least[LANES], greatest[LANES], count[LANES];
        for (int i = 0; i < LANES; ++i) {
            const float* box = op_.boxes + (sample_ * op_.rows + rows[i] + child) * size;
            const float* point = op_.points + (sample_ * op_.count + first_ + smaller(at + i, count_ - 1)) * axes;
            least[i] = greatest[i] = 1.f, count[i] = box[2 * axes];
            for (Index a = 0; a < axes; ++a) {
                const float below = box[a] - point[a], above = point[a] - box[axes + a];
                const float outside = below > above ? below : above, across = below > above ? above : below;
                const float gap = 0.5f * (outside + __builtin_fabsf(outside));
                least[i] += gap * gap, greatest[i] += across * across;
            }
        }
        logs[0] = log(load(least)), logs[1] = log(load(greatest)), logs[2] = load(count);
    }

    // The policy is the mean of the heads' softmaxes. Only a child with some weight can win, and so only a real one.
    void choose(Index step, Index at) {
        float* visited = scores(step, at);
        const Index stride = heads_ * LANES;
        for (Index c = 0; c < b_; ++c) store(s_.policy + c * LANES, Vec{});
        for (Index h = 0; h < heads_; ++h) {
            Vec top = splat(ABSENT), total{};
            for (Index c = 0; c < b_; ++c) top = max(top, load(visited + c * stride + h * LANES));
            for (Index c = 0; c < b_; ++c) {
                const Vec term = weight_of(load(visited + c * stride + h * LANES), top);
                store(s_.terms + c * LANES, term), total += term;
            }
            const Vec inverse = 1.f / total;
            for (Index c = 0; c < b_; ++c)
                store(s_.policy + c * LANES, load(s_.policy + c * LANES) + load(s_.terms + c * LANES) * inverse);
        }
        Vec best{}, choice{};
        const Index line = sample_ * (op_.levels - 1) + step;
        for (Index c = 0; c < b_; ++c) {
            Vec weight = load(s_.policy + c * LANES);
            if (op_.noise) weight *= load(op_.noise + (line * b_ + c) * op_.count + first_ + at, lanes(at));
            choice = weight > best ? splat(float(c)) : choice, best = weight > best ? weight : best;
        }
        for (Index c = 0; c < b_; ++c)
            for (float* p = visited + c * stride; p < visited + (c + 1) * stride; p += LANES)
                store(p, choice == float(c) ? splat(ABSENT) : load(p));
        store(s_.choices + step * BLOCK + at, choice);

        const Whole chosen = __builtin_convertvector(choice, Whole);
        const bool far = op_.sizes[level(step + 1)] * row_ * 4 > CACHED_BYTES && b_ <= 8;
        for (int i = 0; i < LANES; ++i) {
            Index& node = node_[at + i];
            if (far) {
                const float* values = table_ + first_child(step, node) * row_ + op_.dim;
                for (Index j = 0; j + 1 < b_; ++j) prefetch(values + (j + (j >= chosen[i])) * row_, op_.dim);
            }
            node = node * b_ + chosen[i];
            if (far) {
                const float* next = table_ + first_child(step + 1, node) * row_;
                for (Index c = 0; c < b_; ++c) prefetch(next + c * row_, level(step + 1) ? op_.dim : row_);
            }
        }
        if (op_.path)
            for (Index i = 0; i < lanes(at); ++i) op_.path[line * op_.count + first_ + at + i] = chosen[i];
    }

    // Turns the scores into the final weights.
    void normalise(Index at) {
        const Index stride = heads_ * LANES;
        for (Index h = 0; h < heads_; ++h) {
            float *const begin = scores(0, at) + h * LANES, *const end = begin + op_.levels * b_ * stride;
            Vec top = splat(ABSENT), total{};
            for (float* p = begin; p < end; p += stride) top = max(top, load(p));
            for (float* p = begin; p < end; p += stride) store(p, weight_of(load(p), top)), total += load(p);
            const Vec inverse = total == 0.f ? Vec{} : 1.f / total;
            for (float* p = begin; p < end; p += stride) store(p, load(p) * inverse);
            if (op_.log_sum)
                store(op_.log_sum + (sample_ * heads_ + h) * op_.count + first_ + at,
                      total == 0.f ? Vec{} : log(total) + top, lanes(at));
        }
    }

    void attend(Index i, float* out) {
        Index* end = s_.slots;
        for (Index step = 0, node = 0; step < op_.levels; ++step) {
            const bool last = step + 1 == op_.levels;
            const Index choice = last ? b_ : Index(s_.choices[step * BLOCK + i]), row = first_child(step, node);
            for (Index j = 0; j < b_ - !last; ++j) {
                const Index c = j + (j >= choice);
                *end++ = (row + c) * row_, *end++ = (step * b_ + c) * heads_ * LANES;
            }
            node = node * b_ + choice;
        }
        const float *weights = scores(0, i / LANES * LANES) + i % LANES, *values = table_ + op_.dim;
        Index h = 0;
        if constexpr (VECTORS) {
            constexpr int TOGETHER = VECTORS <= 2 ? 4 : 8 / VECTORS;
            for (; h + TOGETHER <= heads_; h += TOGETHER) sum_values<TOGETHER>(end, weights, values, h, out);
            for (; h < heads_; ++h) sum_values<1>(end, weights, values, h, out);
        }
        for (; h < heads_; ++h)
            for (Index c = 0; c < width_; c += LANES) {
                Vec sum{};
                for (const Index* slot = s_.slots; slot < end; slot += 2)
                    sum += weights[slot[1] + h * LANES] * load(values + slot[0] + h * width_ + c, width_ - c);
                store(out + h * width_ + c, sum, width_ - c);
            }
    }

    template <int HEADS>
    FOVEAL_INLINE void sum_values(const Index* end, const float* weights, const float* values, Index head, float* out) {
        Vec sum[HEADS * VECTORS] = {};
        weights += head * LANES, values += head * width_;
        for (const Index* slot = s_.slots; slot < end; slot += 2) {
            FOVEAL_UNROLL
            for (int v = 0; v < HEADS * VECTORS; ++v)
                sum[v] += weights[slot[1] + v / VECTORS * LANES] * load(values + slot[0] + v * LANES);
        }
        FOVEAL_UNROLL
        for (int v = 0; v < HEADS * VECTORS; ++v) store(out + head * width_ + v * LANES, sum[v]);
    }

    const Tree& op_;
    const Scratch& s_;
    const Index sample_, first_, count_, width_, row_, b_, heads_;
    const float* const table_;
    const float* query_[BLOCK];
    Index node_[BLOCK];
};

template <int VECTORS = 8, class... Arguments>
void walk(const Tree& op, const Scratch& scratch, Index sample, Index first, Arguments... arguments) {
    if constexpr (VECTORS)
        if (op.dim != op.heads * VECTORS * LANES) return walk<VECTORS / 2>(op, scratch, sample, first, arguments...);
    Walk<VECTORS>(op, scratch, sample, first).run(arguments...);
}

}  // namespace

void tree(const Tree& op, const TreeProjections& projections, int threads) {
    const Index blocks = divide_up(op.count, BLOCK), dim = op.dim, wide = padded(dim);
    Arena counting;
    Scratch{counting, op, projections};
    const Reused memory(Reused::ROWS, threads * counting.used);
    const Pieces buffer{memory.data, counting.used};
    for (int worker = 0; worker < threads; ++worker) *buffer[worker] = 0.f;

    parallel_for(op.batch * blocks, threads, [&](Index item, int worker) {
        Arena arena{buffer[worker]};
        const Scratch s(arena, op, projections);
        const Index sample = item / blocks, first = item % blocks * BLOCK, count = smaller(BLOCK, op.count - first);
        const float* queries = op.queries + (sample * op.count + first) * dim;
        float* out = op.out + (sample * op.count + first) * dim;
        if (!projections.query) return walk(op, s, sample, first, queries, dim, out, dim);

        if (*s.has_weights == 0.f) {  // Each worker makes its own copy, which is quicker than reading another core's.
            copy_transposed<true>(projections.query, dim, dim, dim, s.query_weight, wide);
            copy_transposed<true>(projections.out, dim, dim, dim, s.out_weight, wide);
            *s.has_weights = 1.f;
        }
        multiply(count, dim, dim, {queries, dim, 1}, {s.query_weight, wide}, {s.queries, wide});
        walk(op, s, sample, first, s.queries, wide, s.attended, wide);
        multiply(count, dim, dim, {s.attended, wide, 1}, {s.out_weight, wide}, {s.result, wide});
        for (Index i = 0; i < count; ++i)
            for (Index c = 0; c < dim; c += LANES)
                store(out + i * dim + c, load(s.result + i * wide + c) + load(projections.bias + c, dim - c), dim - c);
    });
}

// Queries share nodes, so each job takes one head of one sample, and no two write to the same place.
void tree_backward(const TreeGrads& op, int threads) {
    const Index width = op.dim / op.heads, row = 2 * op.dim;
    const float scale = 1.f / __builtin_sqrtf(float(width));
    const auto add = [width](float* to, float factor, const float* from) {
        for (Index c = 0; c < width; c += LANES)
            store(to + c, load(to + c, width - c) + factor * load(from + c, width - c), width - c);
    };
    parallel_for(op.batch * op.heads, threads, [&](Index item, int) {
        const Index sample = item / op.heads, column = item % op.heads * width;
        for (Index m = 0; m < op.count; ++m) {
            const Index own = (sample * op.count + m) * op.dim + column;
            fill(op.d_queries + own, width, 0.f);
            for (Index slot = 0; slot < op.slots; ++slot) {
                const Index node = op.visited[(sample * op.slots + slot) * op.count + m];
                const Index key = (sample * op.rows + node) * row + column, value = key + op.dim;
                const Index at = (item * op.slots + slot) * op.count + m;
                Vec agreement{};
                for (Index c = 0; c < width; c += LANES)
                    agreement += load(op.d_out + own + c, width - c) * load(op.table + value + c, width - c);
                const float d_score = op.d_scores[at] = op.d_given[at] + op.weights[at] * sum_lanes(agreement)[0];
                add(op.d_table + value, op.weights[at], op.d_out + own);
                add(op.d_table + key, d_score * scale, op.queries + own);
                add(op.d_queries + own, d_score * scale, op.table + key);
            }
        }
    });
}

}  // namespace foveal::FOVEAL_ISA
