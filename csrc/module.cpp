// The Python module, and the arguments of the attention, MLP and tree kernels.
#include "arguments.h"
#include "processor.h"
#include "sources.h"  // CMake writes it.

namespace foveal {
namespace {

// Raise this, and INTERFACE in ops/binary.py, whenever a function or its arguments change.
constexpr int INTERFACE = 5;

Heads heads_of(const Tensor& tensor, const Bidirectional& op, Index rows, bool present = true) {
    return heads(tensor, {op.batch, op.heads, rows, op.width}, present);
}

// `t` starts with r_latents, v_latents, r_tokens, v_tokens, mask, to_latents, log_sum.
Bidirectional bidirectional_arguments(const Tensors& t) {
    Bidirectional op{};
    op.batch = size(t[0], 4, 0), op.heads = size(t[0], 4, 1), op.width = size(t[0], 4, 3);
    op.latents = size(t[0], 4, 2), op.tokens = size(t[2], 4, 2);
    op.r_latents = heads_of(t[0], op, op.latents);
    op.v_latents = heads_of(t[1], op, op.latents, t[1].has_value());
    op.r_tokens = heads_of(t[2], op, op.tokens);
    op.v_tokens = heads_of(t[3], op, op.tokens);
    op.mask = flags(t[4], {op.batch, op.tokens});
    op.to_latents = heads_of(t[5], op, op.latents);
    op.log_sum = dense(t[6], {op.batch, op.heads, op.latents});
    return op;
}

// Then to_tokens.
void bidirectional(const std::string& isa, Index threads, const Tensors& t) {
    check_tensors(t, "rrrrrwww");
    Bidirectional op = bidirectional_arguments(t);
    op.to_tokens = heads_of(t[7], op, op.tokens, op.v_latents.data);
    run(&Kernels::bidirectional, isa, threads, op);
}

// Then the gradients of both outputs and of the four inputs.
void bidirectional_backward(const std::string& isa, Index threads, const Tensors& t) {
    check_tensors(t, "rrrrrrrrrwwww");
    const Bidirectional op = bidirectional_arguments(t);
    const bool both = op.v_latents.data;
    const BidirectionalGrads grads{heads_of(t[7], op, op.latents), heads_of(t[8], op, op.tokens, both),
                                   heads_of(t[9], op, op.latents), heads_of(t[10], op, op.latents, both),
                                   heads_of(t[11], op, op.tokens), heads_of(t[12], op, op.tokens)};
    run(&Kernels::bidirectional_backward, isa, threads, op, grads);
}

MlpWeights mlp_weights(const Tensor* t, const FusedMlp& op, bool norm, bool second) {
    return {dense(t[0], {op.in}, norm),  dense(t[1], {op.in}, norm),
            dense(t[2], {op.middle, op.in}), dense(t[3], {op.middle}),
            dense(t[4], {op.out, op.middle}, second), dense(t[5], {op.out}, second)};
}

// `t` starts with x and the six parameters.
FusedMlp fused_mlp_arguments(const Tensors& t, float eps) {
    FusedMlp op{};
    op.rows = size(t[0], 2, 0), op.in = size(t[0], 2, 1), op.middle = size(t[3], 2, 0);
    op.out = t[5] ? size(t[5], 2, 0) : op.middle;
    op.x = dense(t[0], {op.rows, op.in});
    op.weights = mlp_weights(&t[1], op, t[1].has_value(), t[5].has_value());
    op.eps = eps;
    return op;
}

// Then the residual and y.
void fused_mlp(const std::string& isa, Index threads, const Tensors& t, float eps) {
    check_tensors(t, "rrrrrrrrw");
    const FusedMlp op = fused_mlp_arguments(t, eps);
    const float* residual = dense(t[7], {op.rows, op.out}, t[7].has_value());
    float* y = dense(t[8], {op.rows, op.out});
    run(&Kernels::fused_mlp, isa, threads, op, residual, y);
}

// Then the gradients of y, x and the six parameters.
void fused_mlp_backward(const std::string& isa, Index threads, const Tensors& t, float eps) {
    check_tensors(t, "rrrrrrrrwwwwwww");
    const FusedMlp op = fused_mlp_arguments(t, eps);
    const float* dy = dense(t[7], {op.rows, op.out});
    float* dx = dense(t[8], {op.rows, op.in});
    const MlpWeights grads = mlp_weights(&t[9], op, op.weights.gain, op.weights.second);
    run(&Kernels::fused_mlp_backward, isa, threads, op, dy, dx, grads);
}

// `t` starts with the queries, the table and its mask. The sizes may come from a file, so the table must fit them.
Tree tree_arguments(const Tensors& t, Index length, Index capacity, Index branching, Index heads) {
    Tree op{};
    op.batch = size(t[0], 3, 0), op.count = size(t[0], 3, 1), op.dim = size(t[0], 3, 2), op.rows = size(t[1], 3, 1);
    op.heads = heads, op.branching = branching;
    require(heads >= 1 && op.dim % heads == 0, "a number of heads that divides the width");
    require(branching >= 2 && branching <= op.rows && branching <= 1 << 24, "a branching factor from 2 to 2^24");
    require(length >= 1 && length <= capacity && capacity <= op.rows, "a length within the table's capacity");
    Index rows = 0;
    for (Index level = 0, more = true; more; ++level) {
        if (!level || op.sizes[level - 1] > branching) op.sizes[op.levels++] = length;
        op.offsets[level] = rows, more = capacity > branching;
        length = (length + branching - 1) / branching, capacity = (capacity + branching - 1) / branching;
        rows += capacity * branching;
    }
    op.queries = dense(t[0], {op.batch, op.count, op.dim});
    op.table = dense(t[1], {op.batch, rows, 2 * op.dim});
    op.valid = flags(t[2], {op.batch, rows});
    return op;
}

// Then the query projection, the output projection, its bias, and the result.
void tree_layer(const std::string& isa, Index threads, const Tensors& t, Index length, Index capacity,
                 Index branching, Index heads) {
    check_tensors(t, "rrrrrrw");
    Tree op = tree_arguments(t, length, capacity, branching, heads);
    const TreeProjections projections{dense(t[3], {op.dim, op.dim}), dense(t[4], {op.dim, op.dim}),
                                      dense(t[5], {op.dim})};
    op.out = dense(t[6], {op.batch, op.count, op.dim});
    run(&Kernels::tree, isa, threads, op, projections);
}

// Then the boxes, points, slopes, noise, path, result, scores and log_sum.
void tree(const std::string& isa, Index threads, const Tensors& t, Index length, Index capacity, Index branching,
          Index heads) {
    check_tensors(t, "rrrrrrrwwww");
    Tree op = tree_arguments(t, length, capacity, branching, heads);
    const bool placed = t[4].has_value();
    op.axes = placed ? size(t[4], 3, 2) : 0;
    op.boxes = dense(t[3], {op.batch, op.rows, 2 * op.axes + 1}, placed);
    op.points = dense(t[4], {op.batch, op.count, op.axes}, placed), op.slopes = dense(t[5], {3, heads}, placed);
    op.noise = dense(t[6], {op.batch, op.levels - 1, branching, op.count}, t[6].has_value());
    op.path = dense_integers(t[7], {op.batch, op.levels - 1, op.count}, op.levels > 1);
    op.out = dense(t[8], {op.batch, op.count, op.dim});
    op.scores = dense(t[9], {op.batch, heads, op.levels, branching, op.count});
    op.log_sum = dense(t[10], {op.batch, heads, op.count});
    run(&Kernels::tree, isa, threads, op, TreeProjections{});
}

// The tensors of TreeGrads, in its order.
void tree_backward(const std::string& isa, Index threads, const Tensors& t) {
    check_tensors(t, "rrrrrrwww");
    const Index batch = size(t[0], 3, 0), count = size(t[0], 3, 1), dim = size(t[0], 3, 2), rows = size(t[1], 3, 1);
    const Index heads = size(t[3], 5, 1), levels = size(t[3], 5, 2), branching = size(t[3], 5, 3);
    require(dim % heads == 0, "a number of heads that divides the width");
    const auto queries = [&](int i) { return dense(t[i], {batch, count, dim}); };
    const auto table = [&](int i) { return dense(t[i], {batch, rows, 2 * dim}); };
    const auto scores = [&](int i) { return dense(t[i], {batch, heads, levels, branching, count}); };
    const auto visited = indices(t[2], {batch, levels, branching, count}, 0, rows - 1, "nodes within the table");
    const TreeGrads op{batch, count, dim, heads, rows, levels * branching, queries(0), table(1), visited.data(),
                       scores(3), queries(4), scores(5), queries(6), table(7), scores(8)};
    run(&Kernels::tree_backward, isa, threads, op);
}

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Kernels* table : supported()) names.emplace_back(table->name);
    return names;
}

}  // namespace
}  // namespace foveal

NB_MODULE(_native, module) {
    module.attr("INTERFACE") = foveal::INTERFACE;
    module.attr("SOURCES") = FOVEAL_SOURCES;
    module.def("instruction_sets", foveal::instruction_sets);
    module.def("is_amd", [] { return foveal::this_processor().amd; });
    module.def("bidirectional", foveal::bidirectional);
    module.def("bidirectional_backward", foveal::bidirectional_backward);
    module.def("fused_mlp", foveal::fused_mlp);
    module.def("fused_mlp_backward", foveal::fused_mlp_backward);
    module.def("tree", foveal::tree);
    module.def("tree_layer", foveal::tree_layer);
    module.def("tree_backward", foveal::tree_backward);
    foveal::define_causal(module);
    foveal::define_kriging(module);
    foveal::define_packed(module);
}
