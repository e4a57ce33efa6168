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
#include <string_view>
#include <vector>

#include "runtime.h"

namespace nb = nanobind;

namespace foveal {

using Tensor = std::optional<nb::ndarray<>>;
using Tensors = std::vector<Tensor>;
using Shape = std::initializer_list<Index>;

inline void require(bool condition, const char* what) {
    if (!condition) throw std::invalid_argument(std::string("foveal's kernels need ") + what);
}

// Every entry point starts with this. `uses` has a letter for each tensor: r if it is only read, w if it is written.
// Afterwards no tensor has over 2^40 elements, so that a size times a tile or a number of jobs cannot overflow.
void check_tensors(const Tensors& tensors, std::string_view uses);

Index size(const Tensor& tensor, std::size_t rank, std::size_t axis);

// The first axis of a tensor that has a partial sum for each job.
Index count_parts(const Tensor& tensor, std::size_t rank);

// Each of these checks a tensor's shape, type and strides. It must be absent unless `present`.
float* dense(const Tensor& tensor, Shape shape, bool present = true);
Index* dense_integers(const Tensor& tensor, Shape shape, bool present = true);
Matrix matrix(const Tensor& tensor, Index rows, Index width, bool present = true);
Heads heads(const Tensor& tensor, Shape shape, bool present = true);

// An optional boolean tensor, as bytes: one that was cast or read from a file may hold more than 0 and 1.
const std::uint8_t* flags(const Tensor& tensor, Shape shape);

// A checked copy, which no other thread can change while the kernel runs.
std::vector<Index> indices(const Tensor& tensor, Shape shape, Index least, Index most, const char* what);

// Fastest first.
const std::vector<const Kernels*>& supported();
const Kernels& kernels(const std::string& isa);

template <class Entry, class... Arguments>
void run(Entry Kernels::* entry, const std::string& isa, Index threads, const Arguments&... arguments) {
    require(threads >= 1, "at least one thread");
    const Kernels& table = kernels(isa);
    const nb::gil_scoped_release release;
    (table.*entry)(arguments..., usable_threads(threads));
}

void define_causal(nb::module_& module);
void define_kriging(nb::module_& module);
void define_packed(nb::module_& module);

}  // namespace foveal
