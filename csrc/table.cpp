// The entry points of one instruction set.
#include "kernels.h"

#define FOVEAL_QUOTE(name) #name
#define FOVEAL_NAME(name) FOVEAL_QUOTE(name)

namespace foveal::FOVEAL_ISA {

const Kernels table = {
    FOVEAL_NAME(FOVEAL_ISA), bidirectional, bidirectional_backward, fused_mlp, fused_mlp_backward,
    tree, tree_backward, scan, scan_backward, causal_conv, causal_conv_backward,
    gated_norm, gated_norm_backward, decayed, decayed_backward, packed_size, pack, packed, packed_attention, refine,
    retrieve, kriging,
};

}  // namespace foveal::FOVEAL_ISA
