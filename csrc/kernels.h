// The kernels' arguments. module.cpp checks and fills them; each instruction set gives one table of entry points.
#pragma once

#include <cstdint>

namespace foveal {

using Index = std::int64_t;

// A strided (batch, heads, rows, width) tensor of float32 or bfloat16. Strides count elements.
struct Heads {
    void* data = nullptr;
    bool bfloat = false;
    Index batch = 0, head = 0, row = 0, column = 0;
};

struct Bidirectional {
    Index batch, heads, latents, tokens, width;
    Heads r_latents, v_latents, r_tokens, v_tokens;  // Without v_latents, only the latents are updated.
    const bool* mask;                                // (batch, tokens), or null.
    Heads to_latents, to_tokens;
    float* log_sum;  // (batch, heads, latents): the log of each latent's softmax denominator.
};

struct BidirectionalGrads {
    Heads to_latents, to_tokens;                     // Given.
    Heads r_latents, v_latents, r_tokens, v_tokens;  // Written.
};

// Contiguous parameters, or their gradients. The norm and the second map may each be null.
struct MapWeights {
    float *gain, *shift;          // (in)
    float *first, *first_bias;    // (middle, in), (middle)
    float *second, *second_bias;  // (out, middle), (out)
};

// y = residual + second(gelu(first(norm(x)))), for each contiguous row of x.
struct TokenMap {
    Index rows, in, middle, out;  // Without a second map, out == middle.
    const float* x;
    MapWeights weights;
    float eps;
};

// A (depth, columns) matrix, stored (panel, depth, width). The last panel is padded.
struct Packed {
    const float* data = nullptr;
    Index depth = 0, columns = 0, width = 0;
};

// y = residual + second(gelu(first(standardise(x)))), with weights that get no gradient. Every width is a multiple of
// 16. For backward, `first` and `second` are the transposed maps, in the order that the gradient meets them.
struct FrozenMap {
    Index rows;
    const float* x;
    Packed first, second;  // The second may be absent.
    bool norm;
    float eps;
    float* slope;  // (rows, first.columns): the GELU's derivative, which forward writes if this is not null.
};

struct Biases {
    const float *first, *second;
};

struct Kernels {
    const char* name;
    void (*bidirectional)(const Bidirectional&, int threads);
    void (*bidirectional_backward)(const Bidirectional&, const BidirectionalGrads&, int threads);
    void (*token_map)(const TokenMap&, const float* residual, float* y, int threads);
    void (*token_map_backward)(const TokenMap&, const float* dy, float* dx, const MapWeights& grads, int threads);
    void (*frozen_map)(const FrozenMap&, const Biases&, const float* residual, float* y, int threads);
    void (*frozen_map_backward)(const FrozenMap&, const float* dy, float* dx, int threads);
};

namespace baseline { extern const Kernels table; }
namespace avx2 { extern const Kernels table; }
namespace avx512 { extern const Kernels table; }

#ifdef FOVEAL_ISA
namespace FOVEAL_ISA {
void bidirectional(const Bidirectional&, int threads);
void bidirectional_backward(const Bidirectional&, const BidirectionalGrads&, int threads);
void token_map(const TokenMap&, const float* residual, float* y, int threads);
void token_map_backward(const TokenMap&, const float* dy, float* dx, const MapWeights& grads, int threads);
void frozen_map(const FrozenMap&, const Biases&, const float* residual, float* y, int threads);
void frozen_map_backward(const FrozenMap&, const float* dy, float* dx, int threads);
}  // namespace FOVEAL_ISA
#endif

}  // namespace foveal
