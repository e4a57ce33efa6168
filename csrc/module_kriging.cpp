// The arguments of the kriging kernels.
#include "arguments.h"

namespace foveal {
namespace {

// The tree's centres, radii, first children, spans and top; the queries; their leaves and holes, or not; the result.
void retrieve(const std::string& isa, Index threads, const Tensors& t, Index rounds) {
    check_tensors(t, "rrrrrrrrw");
    const Index nodes = size(t[0], 2, 0), axes = size(t[0], 2, 1), read = size(t[4], 1, 0), count = size(t[5], 2, 0);
    require(read <= MOST_READ && rounds <= 64, "at most 256 nodes for a query, and 64 rounds");
    const auto top = indices(t[4], {read}, 0, nodes - 1, "nodes within the tree");
    const bool holed = t[6].has_value();
    // The kernel checks each first child as it reads it, since a tree has far more than a call will touch.
    const Retrieval op{nodes, axes, read, count, rounds, dense(t[0], {nodes, axes}), dense(t[1], {nodes}),
                       dense_integers(t[2], {nodes}), dense_integers(t[3], {nodes, 2}), top.data(),
                       dense(t[5], {count, axes}), dense_integers(t[6], {count}, holed),
                       dense(t[7], {count, axes + 1}, holed), dense_integers(t[8], {count, read})};
    run(&Kernels::retrieve, isa, threads, op);
}

// `t` starts with the points, the nodes and the settings.
Kriging kriging_arguments(const Tensors& t) {
    const Index count = size(t[0], 4, 0), scales = size(t[0], 4, 1), read = size(t[0], 4, 2);
    const Index axes = size(t[0], 4, 3) - 1, unlike = size(t[1], 3, 2) - 3;
    require(read <= MOST_READ && unlike >= 0, "at most 256 nodes for a query, with three columns or more");
    return {count, scales, read, axes, unlike, dense(t[0], {count, scales, read, axes + 1}),
            dense(t[1], {count, read, unlike + 3}), dense(t[2], {count, scales, 2}), nullptr};
}

// Then the solution.
void kriging(const std::string& isa, Index threads, const Tensors& t) {
    check_tensors(t, "rrrw");
    Kriging op = kriging_arguments(t);
    op.solved = dense(t[3], {op.count, op.read});
    run(&Kernels::kriging, isa, threads, op, KrigingGrads{});
}

// Then the gradients of the solution and of the three inputs.
void kriging_backward(const std::string& isa, Index threads, const Tensors& t) {
    check_tensors(t, "rrrrwww");
    const Kriging op = kriging_arguments(t);
    const KrigingGrads grads{dense(t[3], {op.count, op.read}), dense(t[4], {op.count, op.scales, op.read, op.axes + 1}),
                             dense(t[5], {op.count, op.read, op.unlike + 3}), dense(t[6], {op.count, op.scales, 2})};
    run(&Kernels::kriging, isa, threads, op, grads);
}

}  // namespace

void define_kriging(nb::module_& module) {
    module.def("retrieve", retrieve);
    module.def("kriging", kriging);
    module.def("kriging_backward", kriging_backward);
}

}  // namespace foveal
