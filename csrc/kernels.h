// The kernels' arguments. The module files check and fill them; each instruction set gives one table of entry points.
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
    const std::uint8_t* mask;                        // (batch, tokens), or null.
    Heads to_latents, to_tokens;
    float* log_sum;  // (batch, heads, latents): the log of each latent's softmax denominator.
};

struct BidirectionalGrads {
    Heads to_latents, to_tokens;                     // Given.
    Heads r_latents, v_latents, r_tokens, v_tokens;  // Written.
};

// Contiguous parameters, or their gradients. The norm and the second layer may each be null.
struct MlpWeights {
    float *gain, *shift;          // (in)
    float *first, *first_bias;    // (middle, in), (middle)
    float *second, *second_bias;  // (out, middle), (out)
};

// y = residual + second(gelu(first(norm(x)))), for each contiguous row of x.
struct FusedMlp {
    Index rows, in, middle, out;  // Without a second layer, out == middle.
    const float* x;
    MlpWeights weights;
    float eps;
};

// Queries (batch, count, dim) that walk down a table (batch, rows, 2 dim) of keys and values. Everything is contiguous.
struct Tree {
    Index batch, count, dim, heads, rows, branching, levels, axes;
    Index sizes[64], offsets[64];  // Each level's nodes and first row, from the leaves up.
    const float *queries, *table;
    float* out;
    // Each of the rest may be null.
    const std::uint8_t* valid;             // (batch, rows)
    const float *boxes, *points, *slopes;  // (batch, rows, 2 axes + 1), (batch, count, axes), (3, heads)
    const float* noise;                    // (batch, levels - 1, branching, count)
    Index* path;                           // (batch, levels - 1, count)
    float *scores, *log_sum;               // (batch, heads, levels, branching, count), (batch, heads, count)
};

// The projections before and after the descent, (dim, dim), and the second one's bias. All three may be null.
struct TreeProjections {
    const float *query, *out, *bias;
};

struct TreeGrads {
    Index batch, count, dim, heads, rows, slots;
    const float *queries, *table;
    const Index* visited;                   // (batch, slots, count): rows of the table.
    const float *weights, *d_out, *d_given;  // The first and the last are (batch, heads, slots, count).
    float *d_queries, *d_table, *d_scores;   // d_table starts as zeros, and d_scores is d_given with the values' part.
};

// Rows of contiguous floats that may lie apart, as one half of a projection's do. A row is a token of a sample.
struct Matrix {
    float* data = nullptr;
    Index stride = 0;

    float* row(Index index) const { return data + index * stride; }
};

constexpr Index SCAN_CHUNK = 32, SCAN_WIDTH = 32;  // The tokens and the channels of a tile.

// h = exp(step * rates) * h + step * keys * u, and y = queries . h, for each channel.
struct Scan {
    Index batch, length, channels, states;
    Matrix u, delta, keys, queries;
    const float* rates;  // (channels, states)
    bool softplus;       // Whether the step is scale * softplus(delta), or delta itself.
    float scale;
    // (batch, chunks, strips, states, SCAN_WIDTH): the state before each chunk. Forward may skip it.
    float* chunk_states;
};

// Each of `parts` jobs of a sample takes some of the channels, and has its own sum for the keys and the queries.
struct ScanGrads {
    Index parts;
    Matrix y;           // Given.
    const float* last;  // Given, or null: (batch, channels, states)
    Matrix u, delta;
    float *keys, *queries;  // (parts, batch, length, states)
    float *rates, *first;   // (batch, channels, states). The second may be null.
};

// silu(bias + the last `taps` tokens, weighted), for each channel.
struct CausalConv {
    Index batch, length, channels, taps;
    Matrix x;
    const float *weights, *bias;  // (taps, channels), (channels)
};

// (y / rms(y in its group of channels) + skip * u) * silu(z). The skip term may be absent.
struct GatedNorm {
    Index rows, channels, group;
    Matrix y, z, u;
    const float* skip;
    float eps;
};

struct GatedNormGrads {
    Index parts;
    Matrix out, y, z, u;  // The first is given.
    float* skip;          // (parts, channels)
};

// softmax(exp(-|cum_decay[t] - cum_decay[s]|) * q[t] . k[s] / sqrt(width)) . v.
// The queries are those of the last tokens.
struct Decayed {
    Index batch, heads, queries, keys, width;
    Heads q, k, v, out;      // float32, with contiguous rows.
    const float* cum_decay;  // (batch, heads, keys), or null for no decay.
    const Index* lengths;    // (batch): how many keys are real, or null.
    bool causal;
    float* log_sum;  // (batch, heads, queries), in base 2.
};

struct DecayedGrads {
    Heads out, q, k, v;  // The first is given.
    float* cum_decay;    // Starts as zeros.
};

enum class Precision { fp32, bf16, int16, int8 };
enum class Activation { gelu, gelu_tanh, quick_gelu };

constexpr Index GROUP = 384;  // The input channels of a packed layer that share a scale.

struct PackedLinear {
    Precision precision;
    bool fused;   // Whether the processor has one instruction for a dot product in this precision.
    bool paired;  // Whether Winograd's inner product is to be used where it can.
    Index in, out;
    float* data;  // As `pack` leaves it, for its own instruction set.
};

// scale * (weight . x + bias), with a weight of (out, in). The bias and the scale may be null.
struct Unpacked {
    const float *weight, *bias, *scale;
};

// second(activation(first(norm(x)))). The norm may be absent, and so may the second layer with the activation.
struct PackedMlp {
    const float *gain, *shift;
    float eps;
    PackedLinear first, second;
    Activation activation;
};

// Of the queries and the keys, which lie side by side from column `start`: y[c] = y[c] * cos[c] + y[c ^ 1] * sin[c].
struct Rotation {
    const float* table;  // (period, 2, width): the cosines and the signed sines, which repeat after so many rows.
    Index period, width, start;
};

// y = residual + mlp(x), on contiguous rows. The residual may be null, and all three may be the same.
//
// Frozen weights can pass a gradient. Forward then keeps the GELU's `slope`. Backward is a step from the gradient of y
// to that of x, whose `mlp` has the transposed weights, and that slope in place of its activation.
struct Step {
    const PackedMlp* mlp;
    const float *x, *residual;
    float *y, *slope = nullptr;  // The second is (rows, first.out).
    bool backward = false;
    const float* normed = nullptr;  // In backward, the input of any norm, whose eps is the `mlp`'s.
    Rotation rotation{};            // Of y, if it has a table.
};

// Steps that each row takes in order. One with no `mlp` is skipped.
struct Chain {
    Index rows;
    Step steps[2];
};

// softmax(q . k / sqrt(width)) . v, with both products in int16. The width is at most GROUP.
struct PackedAttention {
    bool fused, paired;
    Index batch, heads, queries, keys, width;
    Heads q, k, v, out;  // float32, with contiguous rows.
};

// y = x + conv(norm(gelu(conv(norm(x))))), with depthwise 3 × 3 convolutions. Both are (batch, rows, columns, dim).
struct Refine {
    Index batch, rows, columns, dim;
    const float *x, *weights;  // The second is (2, 12, dim): each norm's gain and shift, and then a bias and nine taps.
    float eps[2];
    float* y;
};

constexpr Index MOST_READ = 256;

// As `retrieve` in ops/kriging/reference.py.
struct Retrieval {
    Index nodes, axes, read, count, rounds;
    const float *centres, *radii;
    const Index *first_children, *spans, *top;
    const float* queries;
    const Index* leaves;  // This and the next may be null.
    const float* holes;
    Index* found;
};

// As its `solve`.
struct Kriging {
    Index count, scales, read, axes, unlike;
    const float *points, *nodes, *settings;
    float* solved;
};

struct KrigingGrads {
    const float* solved = nullptr;  // Null in the forward pass.
    float *points = nullptr, *nodes = nullptr, *settings = nullptr;
};

struct Kernels {
    const char* name;
    void (*bidirectional)(const Bidirectional&, int threads);
    void (*bidirectional_backward)(const Bidirectional&, const BidirectionalGrads&, int threads);
    void (*fused_mlp)(const FusedMlp&, const float* residual, float* y, int threads);
    void (*fused_mlp_backward)(const FusedMlp&, const float* dy, float* dx, const MlpWeights& grads, int threads);
    void (*tree)(const Tree&, const TreeProjections&, int threads);
    void (*tree_backward)(const TreeGrads&, int threads);
    void (*scan)(const Scan&, const float* first, Matrix y, float* last, int threads);
    void (*scan_backward)(const Scan&, const ScanGrads&, int threads);
    void (*causal_conv)(const CausalConv&, Matrix y, int threads);
    void (*causal_conv_backward)(const CausalConv&, Matrix dy, Matrix dx, float* sums, Index parts, int threads);
    void (*gated_norm)(const GatedNorm&, Matrix out, int threads);
    void (*gated_norm_backward)(const GatedNorm&, const GatedNormGrads&, int threads);
    void (*decayed)(const Decayed&, int threads);
    void (*decayed_backward)(const Decayed&, const DecayedGrads&, int threads);
    Index (*packed_size)(const PackedLinear&);
    void (*pack)(const PackedLinear&, const Unpacked&, int threads);
    void (*packed)(const Chain*, Index count, int threads);
    void (*packed_attention)(const PackedAttention&, int threads);
    void (*refine)(const Refine&, int threads);
    void (*retrieve)(const Retrieval&, int threads);
    void (*kriging)(const Kriging&, const KrigingGrads&, int threads);
};

namespace baseline { extern const Kernels table; }
namespace avx2 { extern const Kernels table; }
namespace avx512 { extern const Kernels table; }

#ifdef FOVEAL_ISA
namespace FOVEAL_ISA {
void bidirectional(const Bidirectional&, int threads);
void bidirectional_backward(const Bidirectional&, const BidirectionalGrads&, int threads);
void fused_mlp(const FusedMlp&, const float* residual, float* y, int threads);
void fused_mlp_backward(const FusedMlp&, const float* dy, float* dx, const MlpWeights& grads, int threads);
void tree(const Tree&, const TreeProjections&, int threads);
void tree_backward(const TreeGrads&, int threads);
void scan(const Scan&, const float* first, Matrix y, float* last, int threads);
void scan_backward(const Scan&, const ScanGrads&, int threads);
void causal_conv(const CausalConv&, Matrix y, int threads);
void causal_conv_backward(const CausalConv&, Matrix dy, Matrix dx, float* sums, Index parts, int threads);
void gated_norm(const GatedNorm&, Matrix out, int threads);
void gated_norm_backward(const GatedNorm&, const GatedNormGrads&, int threads);
void decayed(const Decayed&, int threads);
void decayed_backward(const Decayed&, const DecayedGrads&, int threads);
Index packed_size(const PackedLinear&);
void pack(const PackedLinear&, const Unpacked&, int threads);
void packed(const Chain*, Index count, int threads);
void packed_attention(const PackedAttention&, int threads);
void refine(const Refine&, int threads);
void retrieve(const Retrieval&, int threads);
void kriging(const Kriging&, const KrigingGrads&, int threads);
}  // namespace FOVEAL_ISA
#endif

}  // namespace foveal
