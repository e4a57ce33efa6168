// Rows of float32 as the 32-bit words that packed layers multiply, in each precision. Weights and inputs share this.
//
// A word holds 1, 2 or 4 channels, which lie 16 apart in the row. So no lanes are shuffled, and the integers are the
// same for every width of vector. `ops/packed/reference.py` is the specification.
#pragma once

#include "simd.h"

namespace foveal::FOVEAL_ISA {

constexpr Index channels_in_word(Precision precision) {
    return precision == Precision::fp32 ? 1 : precision == Precision::int8 ? 4 : 2;
}

constexpr Index words_for(Index channels, Precision precision) {
    return divide_up(channels, 16 * channels_in_word(precision)) * 16;
}

// The nearest integer, in the low bits. Unlike a conversion, this is defined for NaN.
FOVEAL_INLINE Bits rounded(Vec x) { return (Bits)(x + ROUNDER); }

template <int STEP = 1>
FOVEAL_INLINE Vec hadamard_across_lanes(Vec v) {
    if constexpr (STEP == LANES) return v;
    else {
        const Vec sign = (__builtin_convertvector(lane_numbers(), Whole) & STEP) == 0 ? splat(1.f) : splat(-1.f);
        return hadamard_across_lanes<2 * STEP>(v * sign + swap_blocks<STEP>(v, EachLane{}));
    }
}

// Spreads an outlier over 64 channels: fixed signs, so that a mean is spread too, and then a Walsh-Hadamard transform.
// Weights get the same, which multiplies every dot product by 64.
FOVEAL_INLINE void rotate(const float* from, Vec (&v)[64 / LANES]) {
    static constexpr float SIGNS[] = {
        -1,  1, -1,  1, -1, -1,  1, -1,  1,  1,  1,  1, -1, -1,  1,  1,
        -1,  1, -1, -1, -1,  1,  1,  1,  1, -1, -1, -1, -1, -1, -1,  1,
         1, -1,  1, -1, -1,  1,  1, -1, -1, -1,  1, -1, -1, -1,  1, -1,
         1,  1, -1, -1,  1, -1,  1, -1,  1,  1, -1,  1,  1,  1, -1, -1};
    FOVEAL_UNROLL
    for (int i = 0; i < 64 / LANES; ++i) v[i] = hadamard_across_lanes(load(from + i * LANES) * load(SIGNS + i * LANES));
    FOVEAL_UNROLL
    for (int step = 1; step < 64 / LANES; step *= 2) {
        FOVEAL_UNROLL
        for (int i = 0; i < 64 / LANES; ++i)
            if (!(i & step)) {
                const Vec a = v[i], b = v[i + step];
                v[i] = a + b, v[i + step] = a - b;
            }
    }
}

inline void to_bf16(float* row, Index words) {
    const auto nearest = [](Vec x) {
        return x == x ? (Bits)x + 0x7fffu + (((Bits)x >> 16) & 1u) : Bits{} + 0x7fc00000u;
    };
    for (Index w = 0; w < words; w += LANES) {
        const float* from = row + w + (w & ~15);
        store(row + w, (Vec)(nearest(load(from)) >> 16 | (nearest(load(from + 16)) & 0xffff0000u)));
    }
}

struct Extent {
    float length, top;  // Euclidean, and the largest magnitude.
};

FOVEAL_INLINE Extent extent_of(const float* row, Index count) {
    Vec squares[2] = {}, top[2] = {};
    const auto add = [&](int chain, Vec x) { squares[chain] += x * x, top[chain] = max(top[chain], abs(x)); };
    Index c = 0;
    for (; c + LANES < count; c += 2 * LANES) add(0, load(row + c)), add(1, load(row + c + LANES));
    if (c < count) add(0, load(row + c));
    return {__builtin_sqrtf(sum_lanes(squares[0] + squares[1])[0]), max_lanes(max(top[0], top[1]))[0]};
}

// No row is longer than 32,700, so by Cauchy and Schwarz no dot product overflows, whatever its outliers. And no
// number is over 16,383, so that two can be added.
FOVEAL_INLINE float int16_unit(Extent row) {
    const float by_length = row.length * (1.f / 32700), by_top = row.top * (1.f / 16383);
    return by_top > by_length ? by_top : by_length;
}

FOVEAL_INLINE void to_int16(float* row, Index words, float inverse) {
    for (Index w = 0; w < words; w += LANES) {
        const float* from = row + w + (w & ~15);
        store(row + w, (Vec)((rounded(load(from) * inverse) & 0xffffu) | rounded(load(from + 16) * inverse) << 16));
    }
}

// A power of two near the row's length, so that dividing by it rounds nothing. Squares may leave float32's range.
FOVEAL_INLINE float fp32_unit(Extent row) {
    if (row.top == 0.f) return row.length;
    const float size = row.top > 1e-15f && row.top < 1e15f ? row.length : row.top;
    return min(splat(0x1p126f), (Vec)((Bits)splat(size) & 0x7f800000u))[0];
}

// Inputs are unsigned, around 128. AVX2 adds two products in 16 bits, so two weights together stay within 128 too.
template <bool WEIGHTS>
float to_int8(float* row, Index words) {
    constexpr int EACH = 16 / LANES;
    Vec top{}, invalid{};
    for (float* at = row; at < row + 4 * words; at += 64) {
        Vec v[4 * EACH];
        rotate(at, v);
        FOVEAL_UNROLL
        for (int i = 0; i < 4 * EACH; ++i) {
            store(at + i * LANES, v[i]), top = max(top, abs(v[i]));
            if (WEIGHTS && !(i & EACH)) top = max(top, abs(v[i] + v[i | EACH]));
        }
        invalid += v[0] * 0.f;  // Every channel of the 64 has a part in each.
    }
    const float scale = max_lanes(top)[0] / 127.f + sum_lanes(invalid)[0], inverse = scale > 0.f ? 1.f / scale : 0.f;
    for (Index w = 0; w < words; w += LANES) {
        const auto byte = [from = row + w + 3 * (w & ~15), inverse](int index) {
            return (rounded(load(from + 16 * index) * inverse) & 0xffu) << 8 * index;
        };
        store(row + w, (Vec)((byte(0) | byte(1) | byte(2) | byte(3)) ^ (WEIGHTS ? 0u : 0x80808080u)));
    }
    return WEIGHTS ? scale / 64.f : scale;
}

#ifdef __AVX2__
constexpr Bits ONES = Bits{} + 0x10001u;  // In 16 bits each. No register is left for them.
#endif

// sum += the dot product of each lane's words. With FUSED it is one instruction of VNNI or AVX-512 BF16, which are
// written in assembly so that they need no build of their own. On AVX2, assembly keeps the sums in their registers.
template <Precision PRECISION, bool FUSED>
FOVEAL_INLINE void add_dot(Vec& sum, Vec inputs, Vec weights) {
    if constexpr (PRECISION == Precision::fp32) {
        sum += inputs * weights;
#ifdef __AVX512F__
    } else if constexpr (FUSED && PRECISION == Precision::bf16) {
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
    } else if constexpr (FUSED && PRECISION == Precision::int16) {
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
    } else if constexpr (FUSED) {
        __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
#endif
    } else if constexpr (PRECISION == Precision::bf16) {
        sum += (Vec)((Bits)inputs & 0xffff0000u) * (Vec)((Bits)weights & 0xffff0000u);
        sum += (Vec)((Bits)inputs << 16) * (Vec)((Bits)weights << 16);
#ifdef __AVX2__
    } else if constexpr (PRECISION == Precision::int16) {
        Vec pairs;
        __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(inputs), "v"(weights));
    } else {
        Vec pairs;
        __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
                : "+v"(sum), "=&v"(pairs)
                : "v"(inputs), "v"(weights), "m"(ONES));
#else
    } else {
        constexpr int BITS = 32 / channels_in_word(PRECISION);
        for (int shift = 0; shift < 32; shift += BITS) {
            const Bits a = (Bits)inputs << shift, b = (Bits)((Whole)((Bits)weights << shift) >> (32 - BITS));
            sum = (Vec)((Bits)sum + (BITS == 8 ? a >> 24 : (Bits)((Whole)a >> 16)) * b);
        }
#endif
    }
}

// Winograd's inner product (1968): a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. The last two terms belong to one
// row or one column, so two additions stand in for a multiplication. AMD's cores have two adders beside their two
// multipliers, and keep all four busy if two thirds of the words go in such pairs: the first third with the second.
// In integers that is exact. In float32 it needs operands of one size, so rows and weights are scaled.
constexpr bool may_pair(Precision precision, bool fused) {
    return precision == Precision::fp32 ? LANES >= 8 : precision == Precision::int16 && fused && LANES == 16;
}

constexpr Index pairs_in(const PackedLinear& layer, Index words) {
    return layer.paired && may_pair(layer.precision, layer.fused) ? words / 12 * 4 : 0;
}

// sum += (a0 + b1) . (a1 + b0)
template <Precision PRECISION>
FOVEAL_INLINE void add_pair([[maybe_unused]] Vec& sum, [[maybe_unused]] const Vec (&operands)[4]) {
#ifdef __AVX2__
    const auto& [a0, a1, b0, b1] = operands;
    Vec first, second;
    if constexpr (PRECISION == Precision::fp32)
        __asm__("vaddps %3, %6, %1; vaddps %4, %5, %2; vfmadd231ps %1, %2, %0"
                : "+v"(sum), "=&v"(first), "=&v"(second)
                : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
    else
        __asm__("vpaddw %3, %6, %1; vpaddw %4, %5, %2; vpdpwssd %1, %2, %0"
                : "+v"(sum), "=&v"(first), "=&v"(second)
                : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
#endif
}

// Sums are float32, or integers that may wrap around on the way.
template <Precision PRECISION>
FOVEAL_INLINE Vec plus(Vec a, Vec b) {
    return PRECISION == Precision::fp32 ? a + b : (Vec)((Bits)a + (Bits)b);
}

template <Precision PRECISION, int STEP = LANES / 2>
FOVEAL_INLINE Vec total(Vec v) {
    if constexpr (STEP == 0) return v;
    else return total<PRECISION, STEP / 2>(plus<PRECISION>(v, swap_blocks<STEP>(v, EachLane{})));
}

// -a0 a1, over all the pairs of a row.
template <Precision PRECISION>
FOVEAL_INLINE std::uint32_t paired_offset(const float* row, Index pairs) {
    Vec sum{};
    for (Index w = 0; w < pairs; w += LANES) {
        const Bits real = (Bits)(lane_numbers() < float(pairs - w));
        add_dot<PRECISION, true>(sum, (Vec)((Bits)load(row + w) & real), (Vec)((Bits)load(row + pairs + w) & real));
    }
    sum = total<PRECISION>(sum);
    return (PRECISION == Precision::fp32 ? (Bits)-sum : -(Bits)sum)[0];
}

// Converts rows in place. They lie GROUP apart. Each gets what its unit stands for, and what its sums start from.
// A stage goes through all the rows before the next, so that their long waits for sums, roots and quotients overlap.
template <bool WEIGHTS>
void to_words(const PackedLinear& layer, float* rows, Index count, Index channels, float* scales,
              std::uint32_t* offsets) {
    const Index words = words_for(channels, layer.precision), pairs = pairs_in(layer, words);
    const Index room = words * channels_in_word(layer.precision);
    const auto each = [=](auto stage) __attribute__((always_inline)) {
        for (Index r = 0; r < count; ++r) stage(r, rows + r * GROUP);
    };
    const auto inverse = [=](Index r) { return scales[r] > 0.f ? 1.f / scales[r] : 0.f; };
    each([=](Index r, float* row) { scales[r] = 1.f, offsets[r] = 0, fill(row + channels, room - channels, 0.f); });
    if (layer.precision == Precision::bf16) {
        each([=](Index, float* row) { to_bf16(row, words); });
    } else if (layer.precision == Precision::int8) {
        each([=](Index r, float* row) { scales[r] = to_int8<WEIGHTS>(row, words); });
        for (Index r = 0; WEIGHTS && r < count; ++r)  // These take away the 128 that the inputs are given.
            for (Index i = 0; i < 4 * words; ++i)
                offsets[r] -= 128 * reinterpret_cast<const signed char*>(rows + r * GROUP)[i];
    } else if (layer.precision == Precision::int16) {
        each([=](Index r, float* row) { scales[r] = int16_unit(extent_of(row, room)); });
        each([=](Index r, float* row) { to_int16(row, words, inverse(r)); });
        if (pairs) each([=](Index r, float* row) { offsets[r] = paired_offset<Precision::int16>(row, pairs); });
    } else if (pairs) {
        each([=](Index r, float* row) { scales[r] = fp32_unit(extent_of(row, room)); });
        each([=](Index r, float* row) {
            const float by = inverse(r);
            for (Index w = 0; w < words; w += LANES) store(row + w, load(row + w) * by);
            offsets[r] = paired_offset<Precision::fp32>(row, pairs);
        });
    }
}

}  // namespace foveal::FOVEAL_ISA
