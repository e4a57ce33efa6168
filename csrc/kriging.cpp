// Kriging: the nodes of a k-d tree that each query reads, and the solve for their weights.
//
// A system is too small to fill vectors, so each lane has a query of its own, and the solve reads like scalar code.
#include "runtime.h"
#include "simd.h"

namespace foveal::FOVEAL_ISA {
namespace {

// These and the next are those of ops/kriging/reference.py.
constexpr Index BRANCHING = 4, AT_ONCE = 8;
constexpr float OF_DISTANCE = 0.8f, OF_NEAREST = 0.7f, FAR = 1e15f;
constexpr float OWN_JITTER = 1e-4f, SHARED_JITTER = 1e-6f;
constexpr Index ROOM = MOST_READ + BRANCHING * AT_ONCE + LANES, QUERIES_A_JOB = 64;
enum { NOISE, SHARE, PRESENT, UNLIKENESS };

// How many keys come before each. Of equal ones, the earlier does.
void rank(float* keys, Index count, float* ranks) {
    fill(keys + count, padded(count) - count, 0.f);
    for (Index i = 0; i < count; i += LANES) {
        const Vec own = load(keys + i), places = lane_numbers() + float(i);
        Whole before{};
        for (Index j = 0; j < count; ++j) before -= (keys[j] < own) | ((keys[j] == own) & (float(j) < places));
        store(ranks + i, __builtin_convertvector(before, Vec));
    }
}

struct Frontier {
    const Retrieval& op;
    const float *query, *hole;
    const Index leaf;
    Index count = 0, nodes[ROOM];
    float distances[ROOM], radii[ROOM], keys[ROOM], ranks[ROOM];

    Frontier(const Retrieval& op, Index at)
        : op(op), query(op.queries + at * op.axes), hole(op.holes ? op.holes + at * (op.axes + 1) : nullptr),
          leaf(op.holes ? op.leaves[at] : -1) {}

    float from(const float* centre, Index node) const {
        float sum = 0;
        for (Index a = 0; a < op.axes; ++a) {
            const float apart = op.centres[node * op.axes + a] - query[a] - (centre ? centre[a] : 0.f);
            sum += apart * apart;
        }
        return __builtin_sqrtf(sum);
    }

    float depth(Index node) const { return hole[op.axes] - from(hole, node); }
    bool holds(Index node) const { return op.spans[2 * node] <= leaf && leaf < op.spans[2 * node + 1]; }

    void add(Index node) {
        const float distance = from(nullptr, node), radius = op.radii[node];
        if (distance > FAR / 2 || (hole && depth(node) >= radius)) return;
        nodes[count] = node, distances[count] = distance, radii[count++] = radius;
    }

    template <class Test>
    void keep(const Test& is_kept) {
        Index kept = 0;
        for (Index i = 0; i < count; ++i) {
            const bool stays = is_kept(i);
            nodes[kept] = nodes[i], distances[kept] = distances[i], radii[kept] = radii[i], kept += stays;
        }
        count = kept;
    }

    // Whether any node opened.
    bool refine() {
        float nearest = FAR;
        for (Index i = 0; i < count; ++i)
            nearest = distances[i] + radii[i] < nearest ? distances[i] + radii[i] : nearest;
        if (hole) {
            float sum = 0;
            for (Index a = 0; a < op.axes; ++a) sum += hole[a] * hole[a];
            const float rim = hole[op.axes] - __builtin_sqrtf(sum);
            nearest = rim > nearest ? rim : nearest;
        }
        Index needy = 0, opened = 0, firsts[AT_ONCE];
        each_vector(count, [&](Index i, Index n) {
            const Vec distance = load(distances + i, n);
            const Vec allowed = max(OF_DISTANCE * distance - OF_NEAREST * nearest, 0.1f * distance);
            store(keys + i, -load(radii + i, n) / max(splat(1e-9f), allowed));
        });
        for (Index i = 0; hole && i < count; ++i) keys[i] = holds(nodes[i]) ? -FAR : keys[i];
        for (Index i = 0; i < count; ++i) needy += keys[i] < -1;
        if (!needy) return false;
        if (needy > AT_ONCE) rank(keys, count, ranks);
        keep([&](Index i) {
            if (!(keys[i] < -1) || (needy > AT_ONCE && ranks[i] >= AT_ONCE) || opened == AT_ONCE) return true;
            firsts[opened++] = op.first_children[nodes[i]];
            return false;
        });
        for (Index i = 0; i < opened; ++i)
            if (firsts[i] > 0 && firsts[i] <= op.nodes - BRANCHING)
                for (Index c = 0; c < BRANCHING; ++c) add(firsts[i] + c);
        if (count <= op.read) return true;
        for (Index i = 0; i < count; ++i) keys[i] = distances[i] - radii[i] / 2;
        rank(keys, count, ranks);
        keep([&](Index i) { return ranks[i] < op.read; });
        count = smaller(count, op.read);  // NaNs all rank first.
        return true;
    }
};

// The natural logarithm of a normal number above 0. It is that of simd.h, with a signed exponent.
FOVEAL_INLINE Vec log_of_positive(Vec x) {
    const Whole exponent = (Whole)((Bits)x - 0x3f3504f3u) >> 23;
    const Vec m = (Vec)((Bits)x - ((Bits)exponent << 23)), z = (m - 1.f) / (m + 1.f), zz = z * z;
    const Vec series = (((zz * (2.f / 9) + 2.f / 7) * zz + 2.f / 5) * zz + 2.f / 3) * zz + 2.f;
    return __builtin_convertvector(exponent, Vec) * LN_2 + z * series + (x - x);  // NaN and infinity give NaN.
}

// The systems of one vector of queries. Its arrays have the layout of one query's, with a vector for each float.
struct Systems {
    const Kriging& op;
    Arena arena;
    const Index k = op.read, step = op.axes + 1, width = UNLIKENESS + op.unlike;
    const Index point_floats = op.scales * k * step, node_floats = k * width, scale_floats = 2 * op.scales;
    Vec *points = take(point_floats), *nodes = take(node_floats), *scales = take(scale_floats);
    Vec *d_points = take(point_floats), *d_nodes = take(node_floats), *d_scales = take(scale_floats);
    Vec *lower = take(k * (k + 1) / 2), *inverse = take(k), *row = take(k), *solved = take(k), *adjoint = take(k);
    Vec *origin = take(step), *d_origin = take(step);

    Vec* take(Index count) { return reinterpret_cast<Vec*>(arena.take(count * LANES)); }
    Vec* factor(Index i) const { return lower + i * (i + 1) / 2; }
    Vec present(Index i) const { return nodes[i * width + PRESENT]; }

    static void get(const float* from, Index floats, Index start, Index count, Vec* to) {
        copy_transposed<true>(from + start * floats, floats, count, floats, reinterpret_cast<float*>(to), LANES);
    }

    static void put(const Vec* from, Index floats, Index start, Index count, float* to) {
        copy_transposed<false>(reinterpret_cast<const float*>(from), LANES, floats, count, to + start * floats, floats);
    }

    // The variogram between nodes i and j, where j = -1 is the query. With BACKWARD, it passes on its gradient `d`.
    template <bool BACKWARD>
    FOVEAL_INLINE Vec between(Index i, Index j, Vec d = Vec{}) const {
        Vec sum{};
        for (Index s = 0; s < op.scales; ++s) {
            const Index own = (s * k + i) * step, other = (s * k + j) * step;
            const Vec *a = points + own, *b = j < 0 ? origin : points + other;
            Vec square = a[op.axes] + b[op.axes] + 1e-30f;
            for (Index c = 0; c < op.axes; ++c) square += (a[c] - b[c]) * (a[c] - b[c]);
            const Vec sill = scales[2 * s], smoothness = scales[2 * s + 1];
            const Vec logged = log_of_positive(square), share = sigmoid(logged * smoothness);
            sum += sill * share;
            if constexpr (BACKWARD) {
                const Vec inner = d * sill * share * (1.f - share), d_square = inner * smoothness / square;
                Vec *d_a = d_points + own, *d_b = j < 0 ? d_origin : d_points + other;
                d_scales[2 * s] += d * share, d_scales[2 * s + 1] += inner * logged;
                d_a[op.axes] += d_square, d_b[op.axes] += d_square;
                for (Index c = 0; c < op.axes; ++c) {
                    const Vec pull = 2.f * d_square * (a[c] - b[c]);
                    d_a[c] += pull, d_b[c] -= pull;
                }
            }
        }
        return sum;
    }

    void build_and_solve(Index start, Index count) {
        get(op.points, point_floats, start, count, points), get(op.nodes, node_floats, start, count, nodes);
        get(op.settings, scale_floats, start, count, scales);
        for (Index c = 0; c < step; ++c) origin[c] = d_origin[c] = Vec{};
        Vec largest{};
        for (Index i = 0; i < k; ++i) {
            const Vec* own = nodes + i * width;
            row[i] = between<false>(i, -1);
            for (Index j = 0; j <= i; ++j) {
                const Vec among = between<false>(i, j);
                Vec entry = row[i] + row[j] - among;
                for (Index e = UNLIKENESS; e < width; ++e) entry += own[e] * nodes[j * width + e];
                factor(i)[j] = entry *= present(i) * present(j);
                if (j < i) continue;
                factor(i)[i] += OWN_JITTER * entry + own[NOISE] + own[SHARE] * among + 1e-12f;
                largest = max(largest, entry);
            }
        }
        for (Index i = 0; i < k; ++i) {  // L D L', in place. `row` is that of L D.
            Vec *own = factor(i), diagonal = own[i] + SHARED_JITTER * largest;
            for (Index j = 0; j < i; ++j) {
                row[j] = own[j] - dot(row, factor(j), j), own[j] = row[j] * inverse[j];
                diagonal -= row[j] * own[j];
            }
            inverse[i] = 1.f / diagonal, solved[i] = present(i);
        }
        substitute(solved);
    }

    static FOVEAL_INLINE Vec dot(const Vec* a, const Vec* b, Index count) {
        Vec even{}, odd{};
        for (Index i = 0; i + 1 < count; i += 2) even += a[i] * b[i], odd += a[i + 1] * b[i + 1];
        return count % 2 ? even + odd + a[count - 1] * b[count - 1] : even + odd;
    }

    void substitute(Vec* x) const {
        for (Index i = 0; i < k; ++i) x[i] -= dot(x, factor(i), i);
        for (Index i = 0; i < k; ++i) x[i] *= inverse[i];
        for (Index i = k; i-- > 0;)
            for (Index j = 0; j < i; ++j) x[j] -= factor(i)[j] * x[i];
    }

    // The matrix's gradient is -adjoint solved'.
    void differentiate() {
        substitute(adjoint);
        for (Index i = 0; i < point_floats; ++i) d_points[i] = Vec{};
        for (Index i = 0; i < node_floats; ++i) d_nodes[i] = Vec{};
        for (Index i = 0; i < scale_floats; ++i) d_scales[i] = Vec{};
        for (Index i = 0; i < k; ++i) row[i] = Vec{};
        for (Index i = 0; i < k; ++i)
            for (Index j = 0; j <= i; ++j) {
                const Vec own = -adjoint[i] * solved[j];
                const Vec d = present(i) * present(j) * (j < i ? own - adjoint[j] * solved[i] : own * (1 + OWN_JITTER));
                const Vec among = between<true>(i, j, j < i ? -d : own * nodes[i * width + SHARE] - d);
                row[i] += d, row[j] += d;
                for (Index e = UNLIKENESS; e < width; ++e) {
                    d_nodes[i * width + e] += d * nodes[j * width + e];
                    d_nodes[j * width + e] += d * nodes[i * width + e];
                }
                if (j == i) d_nodes[i * width + NOISE] = own, d_nodes[i * width + SHARE] = own * among;
            }
        for (Index i = 0; i < k; ++i) between<true>(i, -1, row[i]);
    }
};

}  // namespace

void retrieve(const Retrieval& op, int threads) {
    parallel_for(divide_up(op.count, QUERIES_A_JOB), threads, [&](Index job, int) {
        for (Index at = job * QUERIES_A_JOB; at < smaller(op.count, (job + 1) * QUERIES_A_JOB); ++at) {
            Frontier own(op, at);
            for (Index i = 0; i < op.read; ++i) own.add(op.top[i]);
            for (Index round = 0; round < op.rounds && own.refine();) ++round;
            if (op.holes)
                own.keep([&](Index i) { return own.depth(own.nodes[i]) < -own.radii[i] && !own.holds(own.nodes[i]); });
            for (Index i = 0; i < op.read; ++i) op.found[at * op.read + i] = i < own.count ? own.nodes[i] : 0;
        }
    });
}

void kriging(const Kriging& op, const KrigingGrads& grads, int threads) {
    const Index jobs = divide_up(op.count, LANES);
    const Buffer scratch(threads = int(smaller(threads, jobs)), room<Systems>(op));
    parallel_for(jobs, threads, [&](Index job, int worker) {
        const Index start = job * LANES, count = smaller(LANES, op.count - start);
        Systems own{op, {scratch[worker]}};
        own.build_and_solve(start, count);
        if (!grads.solved) return own.put(own.solved, op.read, start, count, op.solved);
        own.get(grads.solved, op.read, start, count, own.adjoint);
        own.differentiate();
        own.put(own.d_points, own.point_floats, start, count, grads.points);
        own.put(own.d_nodes, own.node_floats, start, count, grads.nodes);
        own.put(own.d_scales, own.scale_floats, start, count, grads.settings);
    });
}

}  // namespace foveal::FOVEAL_ISA
