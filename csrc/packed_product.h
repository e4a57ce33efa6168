// The product of a block of rows with packed weights. Layers and attention are both made of it.
//
// The input channels go by in groups, and the weights in panels: a group's words for WIDTH columns.
#pragma once

#include "packed_rows.h"

namespace foveal::FOVEAL_ISA {

constexpr int VECTORS = LANES == 4 && REGISTERS == 32 ? 4 : 2;
constexpr Index WIDTH = VECTORS * LANES, BLOCK = 120, FEW = 12;

// A panel is (words, WIDTH), and then a row of each of these.
enum Trailer { SCALES, BIASES, OFFSETS, TRAILER };

inline Index channels_of(const PackedLinear& layer, Index group) { return smaller(GROUP, layer.in - group * GROUP); }

// One group of a block's rows.
struct alignas(64) Inputs {
    float words[BLOCK * GROUP], scales[BLOCK];
    std::uint32_t offsets[BLOCK];

    float* row(Index index) { return words + index * GROUP; }

    void convert(const PackedLinear& layer, Index start, Index count, Index channels) {
        to_words<false>(layer, row(start), count, channels, scales + start, offsets + start);
    }
};

// From a row of GROUP floats for each of its columns, which are overwritten. Returns the trailer, with no biases.
float* pack_panel(const PackedLinear& layer, Index group, Index column, float* rows);

// out = addend + inputs . weights + biases, of one group. `addend` may be absent. It and `out` begin at column `from`.
void apply(const PackedLinear& layer, Index group, Index from, Index columns, Index count, const Inputs& inputs,
           Matrix addend, Matrix out);

}  // namespace foveal::FOVEAL_ISA
