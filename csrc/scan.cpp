// The selective scan, with channels across the lanes.
//
// A tile of tokens and channels is packed into the first-level cache, and each state then runs through its tokens in
// registers. Forward keeps the state before each tile. Backward runs a tile forward again from there, one state at a
// time, so nothing of size length x channels x states ever exists.
#include "runtime.h"
#include "simd.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr Index CHUNK = SCAN_CHUNK, WIDTH = SCAN_WIDTH;
constexpr int VECTORS = WIDTH / LANES;

#define EACH_VECTOR FOVEAL_UNROLL for (int v = 0; v < VECTORS; ++v)

// For the last strip, and kept out of the loops of the others.
__attribute__((noinline)) Vec load_or_zero(const float* from, Index count) {
    return count > 0 ? load(from, count) : Vec{};
}

__attribute__((noinline)) void store_any(float* to, Vec value, Index count) {
    if (count > 0) store(to, value, count);
}

// From (channels, states) to one strip's (states, WIDTH), with zeros past the last channel or for no source.
void read_strip(const Scan& op, const float* from, Index strip, float* to) {
    const Index width = smaller(WIDTH, op.channels - strip * WIDTH);
    if (!from || width < WIDTH) fill(to, op.states * WIDTH, 0.f);
    if (from) copy_transposed<false>(from + strip * WIDTH * op.states, op.states, width, op.states, to, WIDTH);
}

void write_strip(const Scan& op, const float* from, Index strip, float* to) {
    const Index width = smaller(WIDTH, op.channels - strip * WIDTH);
    copy_transposed<false>(from, WIDTH, op.states, width, to + strip * WIDTH * op.states, op.states);
}

// A in base 2, strip by strip.
struct Rates {
    const Index each, strips;
    const Buffer memory{strips, each};

    explicit Rates(const Scan& op) : each(op.states * WIDTH), strips(divide_up(op.channels, WIDTH)) {
        for (Index strip = 0; strip < strips; ++strip) {
            float* rates = of(strip);
            read_strip(op, op.rates, strip, rates);
            for (Index i = 0; i < each; i += LANES) store(rates + i, load(rates + i) * LOG2_E);
        }
    }

    float* of(Index strip) const { return memory[strip]; }
};

struct Place {
    Index row, count, channel, width;

    Place(const Scan& op, Index sample, Index chunk, Index strip)
        : row(sample * op.length + chunk * CHUNK), count(smaller(CHUNK, op.length - chunk * CHUNK)),
          channel(strip * WIDTH), width(smaller(WIDTH, op.channels - channel)) {}

    FOVEAL_INLINE Vec read(const Matrix& x, Index t, int v) const {
        const float* from = x.row(row + t) + channel + v * LANES;
        return __builtin_expect(width == WIDTH, true) ? load(from) : load_or_zero(from, width - v * LANES);
    }

    FOVEAL_INLINE void write(const Matrix& x, Index t, int v, Vec value) const {
        float* to = x.row(row + t) + channel + v * LANES;
        if (__builtin_expect(width == WIDTH, true)) store(to, value);
        else store_any(to, value, width - v * LANES);
    }

    // The rows of a tile lie too far apart for the processor to prefetch. Each state's turn asks for a few.
    template <class... Matrices>
    FOVEAL_INLINE void prefetch(Index n, Index states, const Matrices&... x) const {
        for (Index t = n; t < count; t += states)
            for (Index c = 0; c < width; c += 16) (__builtin_prefetch(x.row(row + t) + channel + c, 0, 2), ...);
    }
};

// How large the exponents of one state are in a tile. The smaller, the less work gives the same accuracy.
enum Reach { TINY, SMALL, FINITE, ANY };

template <Reach R>
struct Within {
    static constexpr Reach REACH = R;
};

struct Tile {
    Vec step[CHUNK][VECTORS], input[CHUNK][VECTORS];  // The second is step * u.
    Vec longest[VECTORS] = {};

    Tile(const Scan op, const Place at) {
        for (Index t = 0; t < at.count; ++t) EACH_VECTOR {
            const Vec delta = at.read(op.delta, t, v), size = op.softplus ? softplus(delta) * op.scale : delta;
            step[t][v] = size, input[t][v] = size * at.read(op.u, t, v);
            longest[v] = max(abs(size), longest[v]);
        }
    }

    template <class Work>
    FOVEAL_INLINE void by_reach(const float* rates, const Work& work) const {
        Vec largest{};
        EACH_VECTOR largest = max(longest[v] * abs(load(rates + v * LANES)), largest);
        const float reach = max_lanes(largest)[0];
        if (reach <= 0.0625f) work(Within<TINY>{});
        else if (reach <= 0.5f) work(Within<SMALL>{});
        else if (reach < 125.f) work(Within<FINITE>{});
        else work(Within<ANY>{});
    }
};

// Makes the compiler finish a stage for every vector before the next. It would otherwise emit one long chain after
// another, which a processor with a short queue cannot overlap.
#if defined(__AVX2__)
#define STAGE(x, value) EACH_VECTOR { x[v] = value; asm volatile("" : "+v"(x[v])); }
#else
#define STAGE(x, value) EACH_VECTOR x[v] = value
#endif

// 2^(step * rate), to 2e-7 of its value.
template <Reach REACH>
FOVEAL_INLINE void decays(const Vec (&step)[VECTORS], const float* rates, Vec (&p)[VECTORS]) {
    Vec whole[VECTORS], f[VECTORS];
    if constexpr (REACH == ANY) {
        EACH_VECTOR p[v] = exp2_clamped(step[v] * load(rates + v * LANES));
        return;
    } else if constexpr (REACH == FINITE) {
        STAGE(whole, step[v] * load(rates + v * LANES) + ROUNDER);
        STAGE(f, step[v] * load(rates + v * LANES) - (whole[v] - ROUNDER));
    } else {
        STAGE(f, step[v] * load(rates + v * LANES));
    }
    if constexpr (REACH == TINY) {  // Taylor's series.
        STAGE(p, f[v] * (LN_2 * LN_2 * LN_2 / 6) + LN_2 * LN_2 / 2);
        STAGE(p, p[v] * f[v] + LN_2);
    } else {
        STAGE(p, f[v] * EXP2[4] + EXP2[3]);
        STAGE(p, p[v] * f[v] + EXP2[2]);
        STAGE(p, p[v] * f[v] + EXP2[1]);
        STAGE(p, p[v] * f[v] + EXP2[0]);
    }
    STAGE(p, p[v] * f[v] + 1.f);
    if constexpr (REACH == FINITE) EACH_VECTOR p[v] = (Vec)((Bits)p[v] + ((Bits)whole[v] << 23));
}

void run_forward(const Scan op, const Place at, const Place next, const float* rates, float* state, const Matrix out) {
    const Tile tile(op, at);
    Vec y[CHUNK][VECTORS] = {};
    const Index count = at.count, key_stride = op.keys.stride, query_stride = op.queries.stride;
    for (Index n = 0; n < op.states; ++n, rates += WIDTH, state += WIDTH) {
        next.prefetch(n, op.states, op.u, op.delta, out);
        tile.by_reach(rates, [&](auto within) __attribute__((always_inline)) {
            const float *key = op.keys.row(at.row) + n, *query = op.queries.row(at.row) + n;
            Vec h[VECTORS], factor[VECTORS];
            EACH_VECTOR h[v] = load(state + v * LANES);
            for (Index t = 0; t < count; ++t, key += key_stride, query += query_stride) {
                decays<decltype(within)::REACH>(tile.step[t], rates, factor);
                EACH_VECTOR h[v] = factor[v] * h[v] + *key * tile.input[t][v];
                EACH_VECTOR y[t][v] += *query * h[v];
            }
            EACH_VECTOR store(state + v * LANES, h[v]);
        });
    }
    for (Index t = 0; t < count; ++t) EACH_VECTOR at.write(out, t, v, y[t][v]);
}

// Adds the sum of each token's lanes to a row of CHUNK floats.
FOVEAL_INLINE void add_sums(const Vec* products, Index count, float* to) {
    for (Index t = 0; t < count; t += LANES) store(to + t, load(to + t) + sum_each(products + t));
}

// What backward carries for one strip, each (states, WIDTH), and for one chunk, each (states, CHUNK).
struct Sums {
    float *state, *rates, *keys, *queries;
};

void run_backward(const Scan op, const ScanGrads grads, const Place at, const Place next, const float* rates,
                  const float* chunk_state, Sums sums) {
    const Tile tile(op, at);
    Vec dy[CHUNK][VECTORS], d_step[CHUNK][VECTORS] = {}, d_input[CHUNK][VECTORS] = {};
    Vec factor[CHUNK][VECTORS], kept[CHUNK][VECTORS], products[CHUNK] = {};  // kept = factor * the state before.
    const Index count = at.count, key_stride = op.keys.stride, query_stride = op.queries.stride;
    for (Index t = 0; t < count; ++t) EACH_VECTOR dy[t][v] = at.read(grads.y, t, v);

    for (Index n = 0; n < op.states;
         ++n, rates += WIDTH, chunk_state += WIDTH, sums.state += WIDTH, sums.rates += WIDTH) {
        next.prefetch(n, op.states, op.u, op.delta, grads.y, grads.u, grads.delta);
        const float *key = op.keys.row(at.row) + n, *query = op.queries.row(at.row) + n;
        tile.by_reach(rates, [&](auto within) __attribute__((always_inline)) {
            Vec h[VECTORS], own[VECTORS];
            EACH_VECTOR h[v] = load(chunk_state + v * LANES);
            for (Index t = 0; t < count; ++t) {
                decays<decltype(within)::REACH>(tile.step[t], rates, own);
                const Vec b = splat(key[t * key_stride]);
                Vec product{};
                EACH_VECTOR {
                    factor[t][v] = own[v], kept[t][v] = own[v] * h[v];
                    h[v] = kept[t][v] + b * tile.input[t][v];
                    product += dy[t][v] * h[v];
                }
                products[t] = product;
            }
        });
        add_sums(products, count, sums.queries + n * CHUNK);

        Vec d_h[VECTORS], d_rate[VECTORS] = {};
        EACH_VECTOR d_h[v] = load(sums.state + v * LANES);
        for (Index t = count - 1; t >= 0; --t) {
            const Vec b = splat(key[t * key_stride]), c = splat(query[t * query_stride]);
            Vec product{};
            EACH_VECTOR {
                const Vec whole = d_h[v] + c * dy[t][v], d_exponent = whole * kept[t][v];
                d_h[v] = whole * factor[t][v];
                d_rate[v] += d_exponent * tile.step[t][v];
                d_step[t][v] += d_exponent * load(rates + v * LANES);
                d_input[t][v] += whole * b;
                product += whole * tile.input[t][v];
            }
            products[t] = product;
        }
        add_sums(products, count, sums.keys + n * CHUNK);
        EACH_VECTOR {
            store(sums.state + v * LANES, d_h[v]);
            store(sums.rates + v * LANES, load(sums.rates + v * LANES) + d_rate[v]);
        }
    }

    for (Index t = 0; t < count; ++t) EACH_VECTOR {
        const Vec d = d_step[t][v] * LN_2 + d_input[t][v] * at.read(op.u, t, v);
        at.write(grads.delta, t, v, op.softplus ? d * op.scale * sigmoid(at.read(op.delta, t, v)) : d);
        at.write(grads.u, t, v, d_input[t][v] * tile.step[t][v]);
    }
}

}  // namespace

void scan(const Scan& op, const float* first, Matrix y, float* last, int threads) {
    const Rates rates(op);
    const Index strips = rates.strips, chunks = divide_up(op.length, CHUNK), each = op.states * WIDTH;
    const Index parts = smaller(strips, divide_up(4 * threads, op.batch)), most = divide_up(strips, parts);
    const Buffer memory(threads * most, each);
    parallel_for(op.batch * parts, threads, [&](Index job, int worker) {
        const Index sample = job / parts, from = job % parts * strips / parts, to = (job % parts + 1) * strips / parts;
        const Index offset = sample * op.channels * op.states;
        const auto state = [&](Index strip) { return memory[worker * most + strip - from]; };
        for (Index s = from; s < to; ++s) read_strip(op, first ? first + offset : nullptr, s, state(s));
        for (Index chunk = 0; chunk < chunks; ++chunk)
            for (Index s = from; s < to; ++s) {
                if (op.chunk_states)
                    std::memcpy(op.chunk_states + ((sample * chunks + chunk) * strips + s) * each, state(s), each * 4);
                const Place next(op, sample, chunk + (s + 1 == to), s + 1 < to ? s + 1 : from);
                run_forward(op, {op, sample, chunk, s}, next, rates.of(s), state(s), y);
            }
        for (Index s = from; s < to; ++s) write_strip(op, state(s), s, last + offset);
    });
}

void scan_backward(const Scan& op, const ScanGrads& grads, int threads) {
    const Rates rates(op);
    const Index strips = rates.strips, chunks = divide_up(op.length, CHUNK), each = op.states * WIDTH;
    const Index parts = grads.parts, most = divide_up(strips, parts), own = 2 + 2 * most;
    static_assert(CHUNK == WIDTH, "A chunk's sums and a strip's are pieces of one size.");
    const Buffer memory(threads * own, each);
    parallel_for(op.batch * parts, threads, [&](Index job, int worker) {
        const Index sample = job / parts, part = job % parts, offset = sample * op.channels * op.states;
        const Index from = part * strips / parts, to = (part + 1) * strips / parts;
        float *keys = memory[worker * own], *queries = memory[worker * own + 1];
        const auto sums = [&](Index strip) {
            const Pieces carried = memory.from(worker * own + 2 + 2 * (strip - from));
            return Sums{carried[0], carried[1], keys, queries};
        };
        for (Index s = from; s < to; ++s) {
            read_strip(op, grads.last ? grads.last + offset : nullptr, s, sums(s).state);
            fill(sums(s).rates, each, 0.f);
        }
        for (Index chunk = chunks - 1; chunk >= 0; --chunk) {
            fill(keys, each, 0.f), fill(queries, each, 0.f);
            for (Index s = from; s < to; ++s) {
                const Place next(op, sample, larger(0, chunk - (s + 1 == to)), s + 1 < to ? s + 1 : from);
                const float* chunk_state = op.chunk_states + ((sample * chunks + chunk) * strips + s) * each;
                run_backward(op, grads, {op, sample, chunk, s}, next, rates.of(s), chunk_state, sums(s));
            }
            const Place at(op, sample, chunk, 0);
            const Index start = (part * op.batch * op.length + at.row) * op.states;
            copy_transposed<false>(keys, CHUNK, op.states, at.count, grads.keys + start, op.states);
            copy_transposed<false>(queries, CHUNK, op.states, at.count, grads.queries + start, op.states);
        }
        for (Index s = from; s < to; ++s) {
            write_strip(op, sums(s).rates, s, grads.rates + offset);
            if (grads.first) write_strip(op, sums(s).state, s, grads.first + offset);
        }
    });
}

}  // namespace foveal::FOVEAL_ISA
