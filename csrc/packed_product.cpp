#include "packed_product.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr Index FETCHES = divide_up(WIDTH, 16);  // Cache lines of the next panel, for each step of three or four words.

float* panel_of(const PackedLinear& layer, Index group, Index column) {
    const auto size = [&](Index channels) { return words_for(channels, layer.precision) + TRAILER; };
    return layer.data + group * size(GROUP) * divide_up(layer.out, WIDTH) * WIDTH +
           column * size(channels_of(layer, group));
}

// Of one panel. Meanwhile the next is fetched, `step` bytes at a time.
struct Product {
    const Inputs& inputs;
    const float* panel;
    Index words, pairs;
    Matrix addend, out;
    std::uintptr_t ahead, step;
};

FOVEAL_INLINE Vec broadcast(const void* from) {
    std::uint32_t word;
    std::memcpy(&word, from, sizeof word);
    return (Vec)(Bits{} + word);
}

template <Precision PRECISION, bool FUSED, bool PAIRED, int ROWS>
FOVEAL_INLINE void tile(Product& p, Index row) {
    constexpr bool INTEGERS = PRECISION == Precision::int16 || PRECISION == Precision::int8;
    const float *left = p.inputs.words + row * GROUP, *right = p.panel, *trailer = right + p.words * WIDTH;
    Vec sum[ROWS][VECTORS];
    const auto each_sum = [&](auto work) __attribute__((always_inline)) {
        FOVEAL_UNROLL
        for (int r = 0; r < ROWS; ++r) {
            FOVEAL_UNROLL
            for (int v = 0; v < VECTORS; ++v) work(r, v * LANES, sum[r][v]);
        }
    };
    each_sum([&](int r, int c, Vec& own) __attribute__((always_inline)) {
        own = PAIRED || PRECISION == Precision::int8 ? load(trailer + OFFSETS * WIDTH + c) : Vec{};
        if constexpr (PAIRED) own = plus<PRECISION>(own, broadcast(p.inputs.offsets + row + r));
        if (c % 16 == 0) __builtin_prefetch(p.out.row(row + r) + c, 1), __builtin_prefetch(p.addend.row(row + r) + c);
    });
    std::uintptr_t ahead = p.ahead;
    const auto fetch = [&, step = p.step]() __attribute__((always_inline)) {
        FOVEAL_UNROLL
        for (int i = 0; i < FETCHES; ++i) __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2), ahead += step;
    };
    const auto add_word = [&](Index k) __attribute__((always_inline)) {
        each_sum([&](int r, int c, Vec& own) __attribute__((always_inline)) {
            add_dot<PRECISION, FUSED>(own, broadcast(left + r * GROUP + k), load(right + k * WIDTH + c));
        });
    };
    if constexpr (PAIRED) {
        const Index pairs = p.pairs;
        for (const float* end = left + pairs; left < end; ++left, right += WIDTH) {
            fetch();
            each_sum([&](int r, int c, Vec& own) __attribute__((always_inline)) {
                const float *a = left + r * GROUP, *b = right + c;
                if constexpr (REGISTERS == 32)
                    add_dot<PRECISION, FUSED>(own, broadcast(a + 2 * pairs), load(b + 2 * pairs * WIDTH));
                add_pair<PRECISION>(own, {broadcast(a), broadcast(a + pairs), load(b), load(b + pairs * WIDTH)});
            });
            if constexpr (REGISTERS < 32) add_word(2 * pairs);
        }
        left += 2 * pairs, right += 2 * pairs * WIDTH;
    }
    for (; right < trailer; left += 4, right += 4 * WIDTH) fetch(), add_word(0), add_word(1), add_word(2), add_word(3);
    p.ahead = ahead;
    const Matrix addend = p.addend, out = p.out;
    const float* scales = p.inputs.scales + row;
    Vec column_scales[VECTORS], biases[VECTORS];
    FOVEAL_UNROLL
    for (int v = 0; v < VECTORS; ++v) {
        column_scales[v] = load(trailer + SCALES * WIDTH + v * LANES);
        biases[v] = load(trailer + BIASES * WIDTH + v * LANES);
    }
    each_sum([&](int r, int c, Vec& own) __attribute__((always_inline)) {
        if constexpr (INTEGERS) own = __builtin_convertvector((Whole)own, Vec);
        if constexpr (INTEGERS || PAIRED) own *= scales[r];
        const Vec linear = own * column_scales[c / LANES] + biases[c / LANES];
        store(out.row(row + r) + c, load(addend.row(row + r) + c) + linear);
    });
}

template <Precision PRECISION, bool FUSED = false, bool PAIRED = false>
void tiles(Product& p, Index count) {
    // With the operands, the sums of so many rows fill the registers.
    constexpr int TALL = PAIRED ? (REGISTERS == 32 ? 10 : 4) : REGISTERS * 3 / 4 / VECTORS, SHORT = TALL > 8 ? 8 : 4;
    // A tile of one or two rows cannot keep the multipliers busy, so a few short tiles make up the number.
    Index shorts = 0, row = 0;
    while (TALL > SHORT && (count - shorts * SHORT) % TALL > 1 && (shorts + 1) * SHORT <= count) ++shorts;
    for (; row + TALL + shorts * SHORT <= count; row += TALL) tile<PRECISION, FUSED, PAIRED, TALL>(p, row);
    for (; TALL > SHORT && row + SHORT <= count; row += SHORT) tile<PRECISION, FUSED, PAIRED, SHORT>(p, row);
    for (; row + SHORT / 2 <= count; row += SHORT / 2) tile<PRECISION, FUSED, PAIRED, SHORT / 2>(p, row);
    for (; row < count; ++row) tile<PRECISION, FUSED, PAIRED, 1>(p, row);
}

auto tiles_for(const PackedLinear& layer, bool paired) {
    using P = Precision;
    constexpr bool FUSES = LANES == 16;
    switch (layer.precision) {
        case P::bf16: return layer.fused ? tiles<P::bf16, FUSES> : tiles<P::bf16>;
        case P::int8: return layer.fused ? tiles<P::int8, FUSES> : tiles<P::int8>;
        case P::int16:
            if (paired) return tiles<P::int16, FUSES, may_pair(P::int16, true)>;
            return layer.fused ? tiles<P::int16, FUSES> : tiles<P::int16>;
        default: return paired ? tiles<P::fp32, false, may_pair(P::fp32, false)> : tiles<P::fp32>;
    }
}

}  // namespace

Index packed_size(const PackedLinear& layer) {
    const Index whole = layer.in / GROUP, rest = layer.in % GROUP;
    const Index words = whole * (words_for(GROUP, layer.precision) + TRAILER);
    return (words + (rest ? words_for(rest, layer.precision) + TRAILER : 0)) * divide_up(layer.out, WIDTH) * WIDTH;
}

float* pack_panel(const PackedLinear& layer, Index group, Index column, float* rows) {
    const Index channels = channels_of(layer, group), words = words_for(channels, layer.precision);
    const Index count = smaller(WIDTH, layer.out - column);
    float *panel = panel_of(layer, group, column), *trailer = panel + words * WIDTH;
    fill(count < WIDTH ? panel : trailer, ((count < WIDTH) * words + TRAILER) * WIDTH, 0.f);
    std::uint32_t offsets[WIDTH];
    to_words<true>(layer, rows, count, channels, trailer + SCALES * WIDTH, offsets);
    std::memcpy(trailer + OFFSETS * WIDTH, offsets, count * sizeof(float));
    copy_transposed<true>(rows, GROUP, count, words, panel, WIDTH);
    return trailer;
}

void apply(const PackedLinear& layer, Index group, Index from, Index columns, Index count, const Inputs& inputs,
           Matrix addend, Matrix out) {
    alignas(64) float zeros[WIDTH] = {}, edge[BLOCK * WIDTH];
    const Index words = words_for(channels_of(layer, group), layer.precision), size = (words + TRAILER) * WIDTH;
    const Index pairs = pairs_in(layer, words);
    const Index fetches = divide_up(count, 12) * (pairs + (words - 3 * pairs) / 4) * FETCHES;
    const std::uintptr_t step = smaller(64, divide_up(4 * size, fetches));
    const auto run = tiles_for(layer, pairs);
    const float* panel = panel_of(layer, group, from);
    for (Index c = 0; c < columns; c += WIDTH, panel += size) {
        Product p{inputs, panel, words, pairs, addend.data ? Matrix{addend.data + c, addend.stride} : Matrix{zeros, 0},
                  {out.data + c, out.stride}, reinterpret_cast<std::uintptr_t>(panel + size), step};
        if (c + WIDTH <= columns) {
            run(p, count);
            continue;
        }
        const Matrix own{edge, WIDTH};
        fill(edge, count * WIDTH, 0.f);
        for (Index r = 0; r < count; ++r) std::memcpy(own.row(r), p.addend.row(r), (columns - c) * sizeof(float));
        p.addend = p.out = own;
        run(p, count);
        for (Index r = 0; r < count; ++r) std::memcpy(out.row(r) + c, own.row(r), (columns - c) * sizeof(float));
    }
}

}  // namespace foveal::FOVEAL_ISA
