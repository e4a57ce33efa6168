// The arguments of the kernels that the De-focus layers use.
#include "arguments.h"

namespace foveal {
namespace {

Index length_of(const Tensor& tokens, Index batch) {
    const Index rows = size(tokens, 2, 0);
    require(batch >= 1 && rows % batch == 0, "samples of one length");
    return rows / batch;
}

// `t` starts with u, delta, A, B, C and the chunk states.
Scan scan_arguments(const Tensors& t, Index batch, std::optional<float> scale) {
    const Index length = length_of(t[0], batch), rows = batch * length;
    const Index channels = size(t[2], 2, 0), states = size(t[2], 2, 1);
    const Index chunks = (length + SCAN_CHUNK - 1) / SCAN_CHUNK, strips = (channels + SCAN_WIDTH - 1) / SCAN_WIDTH;
    return {batch, length, channels, states,
            matrix(t[0], rows, channels), matrix(t[1], rows, channels),
            matrix(t[3], rows, states), matrix(t[4], rows, states),
            dense(t[2], {channels, states}), scale.has_value(), scale.value_or(1.f),
            dense(t[5], {batch, chunks, strips, states, SCAN_WIDTH}, t[5].has_value())};
}

// Then the first state, y and the last state.
void scan(const std::string& isa, Index threads, const Tensors& t, Index batch, std::optional<float> scale) {
    check_tensors(t, "rrrrrwrww");
    const Scan op = scan_arguments(t, batch, scale);
    const float* first = dense(t[6], {batch, op.channels, op.states}, t[6].has_value());
    const Matrix y = matrix(t[7], batch * op.length, op.channels);
    float* last = dense(t[8], {batch, op.channels, op.states});
    run(&Kernels::scan, isa, threads, op, first, y, last);
}

// Then the tensors of ScanGrads, in its order.
void scan_backward(const std::string& isa, Index threads, const Tensors& t, Index batch, std::optional<float> scale) {
    check_tensors(t, "rrrrrrrrwwwwww");
    require(t[5].has_value(), "the states that forward kept");
    const Scan op = scan_arguments(t, batch, scale);
    const Index parts = count_parts(t[10], 4);
    const auto tokens = [&](int i) { return matrix(t[i], batch * op.length, op.channels); };
    const auto sums = [&](int i) { return dense(t[i], {parts, batch, op.length, op.states}); };
    const auto state = [&](int i, bool present) { return dense(t[i], {batch, op.channels, op.states}, present); };
    const ScanGrads grads{parts,    tokens(6), state(7, t[7].has_value()), tokens(8), tokens(9), sums(10),
                          sums(11), state(12, true), state(13, t[13].has_value())};
    run(&Kernels::scan_backward, isa, threads, op, grads);
}

// `t` starts with x, the weights and the bias.
CausalConv conv_arguments(const Tensors& t, Index batch) {
    const Index length = length_of(t[0], batch), taps = size(t[1], 2, 0), channels = size(t[1], 2, 1);
    return {batch, length, channels, taps, matrix(t[0], batch * length, channels),
            dense(t[1], {taps, channels}), dense(t[2], {channels})};
}

// Then y.
void causal_conv(const std::string& isa, Index threads, const Tensors& t, Index batch) {
    check_tensors(t, "rrrw");
    const CausalConv op = conv_arguments(t, batch);
    const Matrix y = matrix(t[3], batch * op.length, op.channels);
    run(&Kernels::causal_conv, isa, threads, op, y);
}

// Then the gradients of y and of x, and each job's sums for the taps and, after them, the bias.
void causal_conv_backward(const std::string& isa, Index threads, const Tensors& t, Index batch) {
    check_tensors(t, "rrrrww");
    const CausalConv op = conv_arguments(t, batch);
    const Index rows = batch * op.length, parts = count_parts(t[5], 3);
    const Matrix dy = matrix(t[3], rows, op.channels), dx = matrix(t[4], rows, op.channels);
    float* sums = dense(t[5], {parts, op.taps + 1, op.channels});
    run(&Kernels::causal_conv_backward, isa, threads, op, dy, dx, sums, parts);
}

// `t` starts with y, z, u and the skip.
GatedNorm norm_arguments(const Tensors& t, Index group, float eps) {
    const Index rows = size(t[0], 2, 0), channels = size(t[0], 2, 1);
    require(group >= 1 && channels % group == 0, "a group size that divides the width");
    return {rows, channels, group, matrix(t[0], rows, channels), matrix(t[1], rows, channels),
            matrix(t[2], rows, channels, t[3].has_value()), dense(t[3], {channels}, t[3].has_value()), eps};
}

// Then the result.
void gated_norm(const std::string& isa, Index threads, const Tensors& t, Index group, float eps) {
    check_tensors(t, "rrrrw");
    const GatedNorm op = norm_arguments(t, group, eps);
    const Matrix out = matrix(t[4], op.rows, op.channels);
    run(&Kernels::gated_norm, isa, threads, op, out);
}

// Then the tensors of GatedNormGrads, in its order.
void gated_norm_backward(const std::string& isa, Index threads, const Tensors& t, Index group, float eps) {
    check_tensors(t, "rrrrrwwww");
    const GatedNorm op = norm_arguments(t, group, eps);
    const Index parts = count_parts(t[8], 2);
    const auto tokens = [&](int i, bool present = true) { return matrix(t[i], op.rows, op.channels, present); };
    const GatedNormGrads grads{parts, tokens(4), tokens(5), tokens(6), tokens(7, op.skip),
                               dense(t[8], {parts, op.channels})};
    run(&Kernels::gated_norm_backward, isa, threads, op, grads);
}

Heads heads_of(const Tensor& tensor, const Decayed& op, Index rows) {
    const Heads found = heads(tensor, {op.batch, op.heads, rows, op.width});
    require(!found.bfloat, "float32 numbers");
    require(op.width == 1 || found.column == 1, "contiguous rows");
    return found;
}

// `t` starts with q, k, v, cum_decay, the lengths, the result and log_sum. The op points into `lengths`.
Decayed decayed_arguments(const Tensors& t, bool causal, std::vector<Index>& lengths) {
    Decayed op{};
    op.batch = size(t[0], 4, 0), op.heads = size(t[0], 4, 1), op.width = size(t[0], 4, 3);
    op.queries = size(t[0], 4, 2), op.keys = size(t[1], 4, 2), op.causal = causal;
    require(op.queries <= op.keys, "a key for every query");
    op.q = heads_of(t[0], op, op.queries), op.k = heads_of(t[1], op, op.keys), op.v = heads_of(t[2], op, op.keys);
    op.cum_decay = dense(t[3], {op.batch, op.heads, op.keys}, t[3].has_value());
    if (t[4]) lengths = indices(t[4], {op.batch}, 1, op.keys, "lengths from 1 to the number of keys");
    op.lengths = t[4] ? lengths.data() : nullptr;
    op.out = heads_of(t[5], op, op.queries);
    op.log_sum = dense(t[6], {op.batch, op.heads, op.queries});
    return op;
}

void decayed(const std::string& isa, Index threads, const Tensors& t, bool causal) {
    check_tensors(t, "rrrrrww");
    std::vector<Index> lengths;
    run(&Kernels::decayed, isa, threads, decayed_arguments(t, causal, lengths));
}

// Then the tensors of DecayedGrads, in its order.
void decayed_backward(const std::string& isa, Index threads, const Tensors& t, bool causal) {
    check_tensors(t, "rrrrrrrrwwww");
    std::vector<Index> lengths;
    const Decayed op = decayed_arguments(t, causal, lengths);
    const DecayedGrads grads{heads_of(t[7], op, op.queries), heads_of(t[8], op, op.queries),
                             heads_of(t[9], op, op.keys), heads_of(t[10], op, op.keys),
                             dense(t[11], {op.batch, op.heads, op.keys}, op.cum_decay)};
    run(&Kernels::decayed_backward, isa, threads, op, grads);
}

}  // namespace

void define_causal(nb::module_& module) {
    const auto isa = nb::arg("isa"), threads = nb::arg("threads"), tensors = nb::arg("tensors");
    module.def("scan", scan, isa, threads, tensors, nb::arg("batch"), nb::arg("scale").none());
    module.def("scan_backward", scan_backward, isa, threads, tensors, nb::arg("batch"), nb::arg("scale").none());
    module.def("causal_conv", causal_conv);
    module.def("causal_conv_backward", causal_conv_backward);
    module.def("gated_norm", gated_norm);
    module.def("gated_norm_backward", gated_norm_backward);
    module.def("decayed", decayed);
    module.def("decayed_backward", decayed_backward);
}

}  // namespace foveal
