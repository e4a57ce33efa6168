// What follows the scan, or retention: a norm over groups of channels, a skip term and a gate, in one pass.
#include "runtime.h"
#include "simd.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr Index BLOCK = 32;  // Rows.

// One group of one row.
struct Group {
    const float *y, *z, *u, *skip;
    Vec inverse;

    FOVEAL_INLINE Group(const GatedNorm& op, Index row, Index start)
        : y(op.y.row(row) + start), z(op.z.row(row) + start), u(op.skip ? op.u.row(row) + start : nullptr),
          skip(op.skip ? op.skip + start : nullptr) {
        Vec squares{};
        each_vector(op.group, [&](Index c, Index count) { squares += load(y + c, count) * load(y + c, count); });
        inverse = splat(1.f / __builtin_sqrtf(sum_lanes(squares)[0] / float(op.group) + op.eps));
    }

    FOVEAL_INLINE Vec normed(Index c, Index count) const { return load(y + c, count) * inverse; }

    FOVEAL_INLINE Vec ungated(Index c, Index count) const {
        return skip ? normed(c, count) + load(skip + c, count) * load(u + c, count) : normed(c, count);
    }
};

}  // namespace

void gated_norm(const GatedNorm& op, Matrix result, int threads) {
    parallel_for(divide_up(op.rows, BLOCK), threads, [&](Index job, int) {
        for (Index row = job * BLOCK; row < smaller(op.rows, (job + 1) * BLOCK); ++row)
            for (Index start = 0; start < op.channels; start += op.group) {
                const Group group(op, row, start);
                float* out = result.row(row) + start;
                each_vector(op.group, [&](Index c, Index count) {
                    const Vec z = load(group.z + c, count);
                    store(out + c, group.ungated(c, count) * z * sigmoid(z), count);
                });
            }
    });
}

void gated_norm_backward(const GatedNorm& op, const GatedNormGrads& grads, int threads) {
    parallel_for(grads.parts, threads, [&](Index part, int) {
        fill(grads.skip + part * op.channels, op.channels, 0.f);
        for (Index row = part * op.rows / grads.parts; row < (part + 1) * op.rows / grads.parts; ++row)
            for (Index start = 0; start < op.channels; start += op.group) {
                const Group group(op, row, start);
                const float* given = grads.out.row(row) + start;
                float *dy = grads.y.row(row) + start, *dz = grads.z.row(row) + start;
                float *du = op.skip ? grads.u.row(row) + start : nullptr;
                float* d_skip = grads.skip + part * op.channels + start;
                Vec along{};
                each_vector(op.group, [&](Index c, Index count) {
                    const Vec z = load(group.z + c, count), gate = sigmoid(z), d_out = load(given + c, count);
                    const Vec d = d_out * z * gate;
                    store(dz + c, d_out * group.ungated(c, count) * silu_slope(z, gate), count);
                    store(dy + c, d, count);
                    along += d * group.normed(c, count);
                    if (!du) return;
                    store(du + c, d * load(group.skip + c, count), count);
                    store(d_skip + c, load(d_skip + c, count) + d * load(group.u + c, count), count);
                });
                along = sum_lanes(along) / float(op.group);
                each_vector(op.group, [&](Index c, Index count) {
                    store(dy + c, (load(dy + c, count) - group.normed(c, count) * along) * group.inverse, count);
                });
            }
    });
}

}  // namespace foveal::FOVEAL_ISA
