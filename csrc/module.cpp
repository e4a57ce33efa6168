// The Python module. Tensors arrive by DLPack, and each is checked here before a kernel touches its memory.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "runtime.h"

namespace nb = nanobind;

namespace foveal {
namespace {

using Tensor = std::optional<nb::ndarray<nb::device::cpu>>;
using Tensors = std::vector<Tensor>;
using Shape = std::initializer_list<Index>;

constexpr nb::dlpack::dtype BFLOAT16{std::uint8_t(nb::dlpack::dtype_code::Bfloat), 16, 1};

void require(bool condition, const char* what) {
    if (!condition) throw std::invalid_argument(std::string("foveal's kernels need ") + what);
}

// Fastest first.
std::vector<const Kernels*> supported() {
    std::vector<const Kernels*> tables;
#ifdef FOVEAL_X86
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        tables.push_back(&avx512::table);
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) tables.push_back(&avx2::table);
#endif
    tables.push_back(&baseline::table);
    return tables;
}

const Kernels& kernels(const std::string& name, int threads) {
    static const auto tables = supported();
    require(threads >= 1, "at least one thread");
    for (const Kernels* table : tables)
        if (name == table->name) return *table;
    throw std::invalid_argument("this processor does not support the instruction set " + name);
}

Index size(const Tensor& tensor, std::size_t rank, std::size_t axis) {
    require(tensor && tensor->ndim() == rank && tensor->shape(axis) > 0, "tensors of the right rank, and not empty");
    return Index(tensor->shape(axis));
}

void check_shape(const Tensor& tensor, Shape shape) {
    std::size_t axis = 0;
    for (Index length : shape) require(size(tensor, shape.size(), axis++) == length, "shapes that agree");
}

template <class T = float>
T* dense(const Tensor& tensor, Shape shape, bool present = true) {
    require(tensor.has_value() == present, "optional tensors that come together");
    if (!present) return nullptr;
    check_shape(tensor, shape);
    require(tensor->dtype() == nb::dtype<T>(), "float32 numbers and boolean masks");
    Index stride = 1;
    for (std::size_t axis = shape.size(); axis-- > 0; stride *= Index(tensor->shape(axis)))
        require(tensor->shape(axis) == 1 || tensor->stride(axis) == stride, "contiguous tensors");
    return static_cast<T*>(tensor->data());
}

Heads heads(const Tensor& tensor, const Bidirectional& op, Index rows, bool present = true) {
    require(tensor.has_value() == present, "optional tensors that come together");
    if (!present) return {};
    check_shape(tensor, {op.batch, op.heads, rows, op.width});
    const bool bfloat = tensor->dtype() == BFLOAT16;
    require(bfloat || tensor->dtype() == nb::dtype<float>(), "float32 or bfloat16 numbers");
    return {tensor->data(), bfloat, tensor->stride(0), tensor->stride(1), tensor->stride(2), tensor->stride(3)};
}

// `t` starts with r_latents, v_latents, r_tokens, v_tokens, mask, to_latents, log_sum.
Bidirectional bidirectional_arguments(const Tensors& t) {
    Bidirectional op{};
    op.batch = size(t[0], 4, 0), op.heads = size(t[0], 4, 1), op.width = size(t[0], 4, 3);
    op.latents = size(t[0], 4, 2), op.tokens = size(t[2], 4, 2);
    op.r_latents = heads(t[0], op, op.latents);
    op.v_latents = heads(t[1], op, op.latents, t[1].has_value());
    op.r_tokens = heads(t[2], op, op.tokens);
    op.v_tokens = heads(t[3], op, op.tokens);
    op.mask = dense<bool>(t[4], {op.batch, op.tokens}, t[4].has_value());
    op.to_latents = heads(t[5], op, op.latents);
    op.log_sum = dense(t[6], {op.batch, op.heads, op.latents});
    return op;
}

// Then to_tokens.
void bidirectional(const std::string& isa, int threads, const Tensors& t) {
    require(t.size() == 8, "8 tensors");
    Bidirectional op = bidirectional_arguments(t);
    op.to_tokens = heads(t[7], op, op.tokens, op.v_latents.data);
    const nb::gil_scoped_release release;
    kernels(isa, threads).bidirectional(op, threads);
}

// Then the gradients of both outputs and of the four inputs.
void bidirectional_backward(const std::string& isa, int threads, const Tensors& t) {
    require(t.size() == 13, "13 tensors");
    const Bidirectional op = bidirectional_arguments(t);
    const bool both = op.v_latents.data;
    const BidirectionalGrads grads{heads(t[7], op, op.latents), heads(t[8], op, op.tokens, both),
                                   heads(t[9], op, op.latents), heads(t[10], op, op.latents, both),
                                   heads(t[11], op, op.tokens), heads(t[12], op, op.tokens)};
    const nb::gil_scoped_release release;
    kernels(isa, threads).bidirectional_backward(op, grads, threads);
}

MapWeights map_weights(const Tensor* t, const TokenMap& op, bool norm, bool second) {
    return {dense(t[0], {op.in}, norm),  dense(t[1], {op.in}, norm),
            dense(t[2], {op.middle, op.in}), dense(t[3], {op.middle}),
            dense(t[4], {op.out, op.middle}, second), dense(t[5], {op.out}, second)};
}

// `t` starts with x and the six parameters.
TokenMap token_map_arguments(const Tensors& t, float eps) {
    TokenMap op{};
    op.rows = size(t[0], 2, 0), op.in = size(t[0], 2, 1), op.middle = size(t[3], 2, 0);
    op.out = t[5] ? size(t[5], 2, 0) : op.middle;
    op.x = dense(t[0], {op.rows, op.in});
    op.weights = map_weights(&t[1], op, t[1].has_value(), t[5].has_value());
    op.eps = eps;
    return op;
}

// Then the residual and y.
void token_map(const std::string& isa, int threads, const Tensors& t, float eps) {
    require(t.size() == 9, "9 tensors");
    const TokenMap op = token_map_arguments(t, eps);
    const float* residual = dense(t[7], {op.rows, op.out}, t[7].has_value());
    float* y = dense(t[8], {op.rows, op.out});
    const nb::gil_scoped_release release;
    kernels(isa, threads).token_map(op, residual, y, threads);
}

// Then the gradients of y, x and the six parameters.
void token_map_backward(const std::string& isa, int threads, const Tensors& t, float eps) {
    require(t.size() == 15, "15 tensors");
    const TokenMap op = token_map_arguments(t, eps);
    const float* dy = dense(t[7], {op.rows, op.out});
    float* dx = dense(t[8], {op.rows, op.in});
    const MapWeights grads = map_weights(&t[9], op, op.weights.gain, op.weights.second);
    const nb::gil_scoped_release release;
    kernels(isa, threads).token_map_backward(op, dy, dx, grads, threads);
}

Packed packed(const Tensor& tensor, Index depth, Index columns) {
    const Index width = size(tensor, 3, 2);
    require(width == 16 || width == 64, "panels of 16 or 64 columns");
    require(depth % 16 == 0 && columns % 16 == 0, "widths that are multiples of 16");
    return {dense(tensor, {(columns + width - 1) / width, depth, width}), depth, columns, width};
}

// `t` starts with x, the two packed maps, and the slope. The maps lead from `in` channels to `out`.
FrozenMap frozen_map_arguments(const Tensors& t, Index in, Index out, std::optional<float> eps) {
    const Index rows = size(t[0], 2, 0), middle = t[2] ? size(t[2], 3, 1) : out;
    require(t[2] || !t[3], "a second map for a slope");
    return {rows, dense(t[0], {rows, size(t[0], 2, 1)}), packed(t[1], in, middle),
            t[2] ? packed(t[2], middle, out) : Packed{}, eps.has_value(), eps.value_or(0.f),
            dense(t[3], {rows, middle}, t[3].has_value())};
}

// Then the two biases, the residual and y.
void frozen_map(const std::string& isa, int threads, const Tensors& t, std::optional<float> eps) {
    require(t.size() == 8, "8 tensors");
    const Index out = size(t[7], 2, 1);
    const FrozenMap op = frozen_map_arguments(t, size(t[0], 2, 1), out, eps);
    const Biases biases{dense(t[4], {op.first.columns}), dense(t[5], {out}, t[2].has_value())};
    const float* residual = dense(t[6], {op.rows, out}, t[6].has_value());
    float* y = dense(t[7], {op.rows, out});
    const nb::gil_scoped_release release;
    kernels(isa, threads).frozen_map(op, biases, residual, y, threads);
}

// Then the gradients of y and of x.
void frozen_map_backward(const std::string& isa, int threads, const Tensors& t, std::optional<float> eps) {
    require(t.size() == 6, "6 tensors");
    require(t[2].has_value() == t[3].has_value(), "the slope for a second map");
    const Index in = size(t[0], 2, 1), out = size(t[4], 2, 1);
    const FrozenMap op = frozen_map_arguments(t, out, in, eps);
    const float* dy = dense(t[4], {op.rows, out});
    float* dx = dense(t[5], {op.rows, in});
    const nb::gil_scoped_release release;
    kernels(isa, threads).frozen_map_backward(op, dy, dx, threads);
}

std::vector<std::string> instruction_sets() {
    std::vector<std::string> names;
    for (const Kernels* table : supported()) names.emplace_back(table->name);
    return names;
}

}  // namespace
}  // namespace foveal

NB_MODULE(_native, module) {
    module.def("instruction_sets", foveal::instruction_sets);
    module.def("has_threads", foveal::has_threads);
    module.def("bidirectional", foveal::bidirectional);
    module.def("bidirectional_backward", foveal::bidirectional_backward);
    module.def("token_map", foveal::token_map);
    module.def("token_map_backward", foveal::token_map_backward);
    const auto isa = nb::arg("isa"), threads = nb::arg("threads"), tensors = nb::arg("tensors");
    module.def("frozen_map", foveal::frozen_map, isa, threads, tensors, nb::arg("eps").none());
    module.def("frozen_map_backward", foveal::frozen_map_backward, isa, threads, tensors, nb::arg("eps").none());
}
