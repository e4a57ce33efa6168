// Tensors arrive from Python by DLPack, and each is checked with these before a kernel touches its memory.
#pragma once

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

using Tensor = std::optional<nb::ndarray<nb::device::cpu>>;
using Tensors = std::vector<Tensor>;
using Shape = std::initializer_list<Index>;

constexpr nb::dlpack::dtype BFLOAT16{std::uint8_t(nb::dlpack::dtype_code::Bfloat), 16, 1};

inline void require(bool condition, const char* what) {
    if (!condition) throw std::invalid_argument(std::string("foveal's kernels need ") + what);
}

// Fastest first.
inline std::vector<const Kernels*> supported() {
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

inline const Kernels& kernels(const std::string& name, int threads) {
    static const auto tables = supported();
    require(threads >= 1, "at least one thread");
    for (const Kernels* table : tables)
        if (name == table->name) return *table;
    throw std::invalid_argument("this processor does not support the instruction set " + name);
}

inline Index size(const Tensor& tensor, std::size_t rank, std::size_t axis) {
    require(tensor && tensor->ndim() == rank && tensor->shape(axis) > 0, "tensors of the right rank, and not empty");
    return Index(tensor->shape(axis));
}

inline void check_shape(const Tensor& tensor, Shape shape) {
    std::size_t axis = 0;
    for (Index length : shape) require(size(tensor, shape.size(), axis++) == length, "shapes that agree");
}

template <class T = float>
T* dense(const Tensor& tensor, Shape shape, bool present = true) {
    require(tensor.has_value() == present, "optional tensors that come together");
    if (!present) return nullptr;
    check_shape(tensor, shape);
    require(tensor->dtype() == nb::dtype<T>(), "float32 numbers, boolean masks and int64 indices");
    Index stride = 1;
    for (std::size_t axis = shape.size(); axis-- > 0; stride *= Index(tensor->shape(axis)))
        require(tensor->shape(axis) == 1 || tensor->stride(axis) == stride, "contiguous tensors");
    return static_cast<T*>(tensor->data());
}

void define_causal(nb::module_& module);

}  // namespace foveal
