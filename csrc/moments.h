#pragma once

#include "simd.h"

namespace foveal::FOVEAL_ISA {

// Of a row, for its LayerNorm.
struct Moments {
    Vec mean = {}, inverse = {};

    Moments() = default;

    Moments(const float* x, Index width, float eps) {
        Vec variance{};
        each_vector(width, [&](Index c, Index n) { mean += load(x + c, n); });
        mean = sum_lanes(mean) / float(width);
        each_vector(width, [&](Index c, Index n) {
            Vec apart = load(x + c, n) - mean;
            if (n < LANES) apart = lane_numbers() < float(n) ? apart : Vec{};
            variance += apart * apart;
        });
        inverse = splat(1.f / __builtin_sqrtf(sum_lanes(variance)[0] / float(width) + eps));
    }

    FOVEAL_INLINE Vec standard(const float* from, Index count) const { return (load(from, count) - mean) * inverse; }
};

}  // namespace foveal::FOVEAL_ISA
