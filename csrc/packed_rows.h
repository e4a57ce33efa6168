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

inline float to_bf16(float* row, Index words) {
    const auto nearest = [](Vec x) {
        return x == x ? (Bits)x + 0x7fffu + (((Bits)x >> 16) & 1u) : Bits{} + 0x7fc00000u;
    };
    for (Index w = 0; w < words; w += LANES) {
        const float* from = row + w + (w & ~15);
        store(row + w, (Vec)(nearest(load(from)) >> 16 | (nearest(load(from + 16)) & 0xffff0000u)));
    }
    return 1.f;
}

// Every row gets the same length, so by Cauchy and Schwarz no dot product overflows, whatever its outliers.
inline float to_int16(float* row, Index words) {
    constexpr float LENGTH = 32700.f;
    Vec even{}, odd{};
    for (const float* at = row; at < row + 2 * words; at += 2 * LANES)
        even += load(at) * load(at), odd += load(at + LANES) * load(at + LANES);
    const float scale = __builtin_sqrtf(sum_lanes(even + odd)[0]) / LENGTH, inverse = scale > 0.f ? 1.f / scale : 0.f;
    for (Index w = 0; w < words; w += LANES) {
        const float* from = row + w + (w & ~15);
        store(row + w, (Vec)((rounded(load(from) * inverse) & 0xffffu) | rounded(load(from + 16) * inverse) << 16));
    }
    return scale;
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

// In place. `row` has room for GROUP floats. Returns what an integer's unit stands for.
template <bool WEIGHTS>
FOVEAL_INLINE float to_words(float* row, Index channels, Precision precision) {
    const Index words = words_for(channels, precision);
    fill(row + channels, words * channels_in_word(precision) - channels, 0.f);
    switch (precision) {
        case Precision::bf16: return to_bf16(row, words);
        case Precision::int16: return to_int16(row, words);
        case Precision::int8: return to_int8<WEIGHTS>(row, words);
        default: return 1.f;
    }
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

}  // namespace foveal::FOVEAL_ISA
