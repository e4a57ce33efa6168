// The widest float vector of the instruction set being compiled, and arithmetic on it.
#pragma once

#include <cstring>
#include <utility>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "kernels.h"

#define FOVEAL_INLINE inline __attribute__((always_inline))
#ifdef FOVEAL_SANITIZE  // Every copy of a loop would get checks of its own, which take minutes to compile.
#define FOVEAL_UNROLL
#else
#define FOVEAL_UNROLL _Pragma("GCC unroll 16")
#endif

namespace foveal::FOVEAL_ISA {

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

typedef float Vec __attribute__((vector_size(LANES * 4)));
typedef std::uint32_t Bits __attribute__((vector_size(LANES * 4)));
typedef std::int32_t Whole __attribute__((vector_size(LANES * 4)));
typedef std::uint16_t HalfBits __attribute__((vector_size(LANES * 2)));

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f, HUGE_FLOAT = 1e38f;

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index padded(Index count) { return divide_up(count, LANES) * LANES; }

FOVEAL_INLINE Vec splat(float x) { return x - Vec{}; }

FOVEAL_INLINE Vec load(const float* from) {
    Vec v;
    std::memcpy(&v, from, sizeof v);
    return v;
}

FOVEAL_INLINE void store(float* to, Vec v) { std::memcpy(to, &v, sizeof v); }

// These two touch only the first `count` floats, when that is less than a vector.
FOVEAL_INLINE Vec load(const float* from, Index count) {
    if (count >= LANES) return load(from);
    float lanes[LANES] = {};
    std::memcpy(lanes, from, count * sizeof(float));
    return load(lanes);
}

FOVEAL_INLINE void store(float* to, Vec v, Index count) {
    if (count >= LANES) return store(to, v);
    float lanes[LANES];
    store(lanes, v);
    std::memcpy(to, lanes, count * sizeof(float));
}

// Calls work(start, count) along a row. For whole vectors `count` is a constant, so their loop has no branches.
template <class Work>
__attribute__((flatten)) FOVEAL_INLINE void each_vector(Index width, const Work& work) {
    Index c = 0;
    for (; c + LANES <= width; c += LANES) work(c, LANES);
    if (c < width) work(c, width - c);
}

FOVEAL_INLINE Vec lane_numbers() {
    static constexpr float NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(NUMBERS);
}

inline void fill(float* to, Index count, float value) {
    for (Index i = 0; i < count; ++i) to[i] = value;
}

inline void add_to(float* to, const float* from, Index count) {
    for (Index i = 0; i < count; ++i) to[i] += from[i];
}

// Both return b when either is NaN, so put the data second to let NaN through.
#if defined(__AVX512F__)  // GCC would spend a comparison and a blend on each.
FOVEAL_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
FOVEAL_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(__AVX2__)
FOVEAL_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
FOVEAL_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
FOVEAL_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
FOVEAL_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif
FOVEAL_INLINE Vec abs(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

#ifdef __clang__
#define FOVEAL_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FOVEAL_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, Bits{__VA_ARGS__})
#endif

using EachLane = std::make_integer_sequence<int, LANES>;

template <int STEP, int... I>
FOVEAL_INLINE Vec swap_blocks(Vec v, std::integer_sequence<int, I...>) {
    return FOVEAL_SHUFFLE(v, v, (I ^ STEP)...);
}

// Every lane of the result holds the sum, or the maximum, of all lanes.
template <int STEP = LANES / 2>
FOVEAL_INLINE Vec sum_lanes(Vec v) {
    if constexpr (STEP == 0) return v;
    else return sum_lanes<STEP / 2>(v + swap_blocks<STEP>(v, EachLane{}));
}

template <int STEP = LANES / 2>
FOVEAL_INLINE Vec max_lanes(Vec v) {
    if constexpr (STEP == 0) return v;
    else return max_lanes<STEP / 2>(max(v, swap_blocks<STEP>(v, EachLane{})));
}

template <int STEP, int... I>
FOVEAL_INLINE void exchange_blocks(Vec& a, Vec& b, std::integer_sequence<int, I...>) {
    const Vec low = FOVEAL_SHUFFLE(a, b, (I & STEP ? LANES + I - STEP : I)...);
    b = FOVEAL_SHUFFLE(a, b, (I & STEP ? LANES + I : I + STEP)...);
    a = low;
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <int STEP = 1>
FOVEAL_INLINE Vec sum_each(const Vec* vectors) {
    if constexpr (STEP == LANES) {
        return vectors[0];
    } else {
        Vec a = sum_each<2 * STEP>(vectors), b = sum_each<2 * STEP>(vectors + STEP);
        exchange_blocks<STEP>(a, b, EachLane{});
        return a + b;
    }
}

template <int STEP = LANES / 2>
FOVEAL_INLINE void transpose(Vec (&square)[LANES]) {
    FOVEAL_UNROLL
    for (int i = 0; i < LANES; ++i)
        if (!(i & STEP)) exchange_blocks<STEP>(square[i], square[i + STEP], EachLane{});
    if constexpr (STEP > 1) transpose<STEP / 2>(square);
}

// Inlined, its 48 addresses would each become a variable of the loops around it.
__attribute__((noinline)) inline void copy_square(const float* from, Index from_stride, float* to, Index to_stride,
                                                  const float* addend) {
    Vec square[LANES];
    FOVEAL_UNROLL
    for (int i = 0; i < LANES; ++i, from += from_stride) square[i] = load(from);
    transpose(square);
    if (addend) {
        FOVEAL_UNROLL
        for (int i = 0; i < LANES; ++i) square[i] += load(addend + i * to_stride);
    }
    FOVEAL_UNROLL
    for (int i = 0; i < LANES; ++i, to += to_stride) store(to, square[i]);
}

// to[c][r] = from[r][c] (+ addend[c][r]). With PAD, each row of `to` is filled with zeros up to a whole vector.
template <bool PAD>
void copy_transposed(const float* from, Index from_stride, Index rows, Index columns, float* to, Index to_stride,
                     const float* addend = nullptr) {
    for (Index c = 0; c < columns; c += LANES)
        for (Index r = 0; r < rows; r += LANES) {
            const float* in = from + r * from_stride + c;
            const Index out = c * to_stride + r, height = rows - r, width = columns - c;
            if (height >= LANES && width >= LANES) {
                copy_square(in, from_stride, to + out, to_stride, addend ? addend + out : nullptr);
                continue;
            }
            Vec square[LANES];
            for (int i = 0; i < LANES; ++i) square[i] = i < height ? load(in + i * from_stride, width) : Vec{};
            transpose(square);
            for (Index i = 0; i < smaller(LANES, width); ++i) {
                if (addend) square[i] += load(addend + out + i * to_stride, height);
                store(to + out + i * to_stride, square[i], PAD ? LANES : height);
            }
        }
}

constexpr float ROUNDER = 12582912.f;  // Adding 1.5 * 2^23 leaves a number, rounded, in the low bits.
// A minimax fit of 2^f on [-0.5, 0.5]: the coefficients after the leading 1.
constexpr float EXP2[] = {6.931469776e-1f, 2.402224200e-1f, 5.550733757e-2f, 9.671517975e-3f, 1.326474226e-3f};

// 2^x for x in [-127, 127], to 2e-7 of its value. The ends of that range round to 0 and stay finite.
FOVEAL_INLINE Vec exp2_bounded(Vec x) {
    const Vec biased = x + (ROUNDER + 127.f), f = x - (biased - (ROUNDER + 127.f));
    const Vec p = (((f * EXP2[4] + EXP2[3]) * f + EXP2[2]) * f + EXP2[1]) * f + EXP2[0];
    return (p * f + 1.f) * (Vec)((Bits)biased << 23);
}

// 2^x for any x up to 127.
FOVEAL_INLINE Vec exp2(Vec x) { return exp2_bounded(max(splat(-127.f), x)); }

// The natural logarithm of x >= 1, to 2e-7: the exponent, and the series of artanh for a mantissa near 1.
FOVEAL_INLINE Vec log(Vec x) {
    const Bits exponent = ((Bits)x - 0x3f3504f3u) >> 23;  // Those are the bits of the root of 1/2.
    const Vec m = (Vec)((Bits)x - (exponent << 23)), z = (m - 1.f) / (m + 1.f), zz = z * z;
    const Vec series = (((zz * (2.f / 9) + 2.f / 7) * zz + 2.f / 5) * zz + 2.f / 3) * zz + 2.f;
    const Vec whole = (Vec)(exponent | 0x4b000000u) - 8388608.f;
    return x <= HUGE_FLOAT ? whole * LN_2 + z * series : x;
}

// 2^x for any x, held below infinity.
FOVEAL_INLINE Vec exp2_clamped(Vec x) { return exp2(min(splat(127.f), x)); }

FOVEAL_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp2_clamped(x * -LOG2_E)); }

// The derivative of x * sigmoid(x), given that sigmoid.
FOVEAL_INLINE Vec silu_slope(Vec x, Vec gate) { return gate + x * gate * (1.f - gate); }

// log(1 + e^x). The series of artanh keeps the digits of a small result, which 1 + e^x would round away.
FOVEAL_INLINE Vec softplus(Vec x) {
    const Vec e = exp2(abs(x) * -LOG2_E), z = e / (2.f + e), zz = z * z;
    const Vec high = ((zz * (2.f / 13) + 2.f / 11) * zz + 2.f / 9) * zz + 2.f / 7;
    return max(Vec{}, x) + z * (((high * zz + 2.f / 5) * zz + 2.f / 3) * zz + 2.f);
}

// The normal distribution's mass beyond a, for a in [0, 6], to 2e-7: a minimax fit of its logarithm.
FOVEAL_INLINE Vec normal_tail(Vec a) {
    Vec p = a * 2.386294714e-5f - 6.893497264e-4f;
    p = p * a + 7.823522121e-3f;
    p = p * a - 5.302768078e-2f;
    p = p * a - 4.590415120e-1f;
    p = p * a - 1.151121846f;
    return exp2_bounded(p * a - 1.f);
}

// The erf form of GELU, x * Phi(x), and its derivative.
FOVEAL_INLINE Vec gelu(Vec x) {
    const Vec a = min(splat(6.f), abs(x));
    return max(Vec{}, x) - a * normal_tail(a);
}

FOVEAL_INLINE Vec gelu_slope(Vec x) {
    const Vec a = min(splat(6.f), abs(x));
    const Vec at_negative = normal_tail(a) - a * 0.3989422804f * exp2_bounded(a * a * (-0.5f * LOG2_E));
    return x < 0.f ? at_negative : 1.f - at_negative;
}

}  // namespace foveal::FOVEAL_ISA
