#include "arguments.h"

#include <algorithm>
#include <array>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "processor.h"

namespace foveal {
namespace {

constexpr std::size_t MAX_TENSORS = 16, MAX_AXES = 5;
constexpr Index MAX_ELEMENTS = Index(1) << 40, MAX_PARTS = 1 << 20;
constexpr nb::dlpack::dtype BFLOAT16{std::uint8_t(nb::dlpack::dtype_code::Bfloat), 16, 1};

// The stride of an axis of length 1 may be anything.
Index stride(const nb::ndarray<>& tensor, std::size_t axis) {
    return tensor.shape(axis) == 1 ? 0 : tensor.stride(axis);
}

struct Span {
    std::uintptr_t start = 0, end = 0;
    bool gapless = false;
};

Span span_of(const nb::ndarray<>& tensor) {
    require(tensor.device_type() == nb::device::cpu::value, "tensors on the CPU");
    require(tensor.ndim() <= MAX_AXES, "tensors of the right rank");
    Index count = 1, last = 0;
    for (std::size_t axis = 0; axis < tensor.ndim(); ++axis) {
        const Index length = Index(tensor.shape(axis)), step = stride(tensor, axis);
        require(length > 0, "tensors that are not empty");
        require(step >= 0, "strides that are not negative");
        Index reach = 0;
        require(!__builtin_mul_overflow(count, length, &count) && count <= MAX_ELEMENTS &&
                    !__builtin_mul_overflow(length - 1, step, &reach) && reach < MAX_ELEMENTS - last,
                "tensors that span at most 2^40 elements");
        last += reach;
    }
    const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(tensor.data()), item = tensor.itemsize();
    require(start != 0, "tensors that have memory");
    require((start & (item - 1)) == 0, "tensors that are aligned to their elements");
    return {start, start + (last + 1) * item, last + 1 == count};
}

// Whether each axis steps over all those with a stride up to its own, so that no two elements share a place.
bool is_spread_out(const nb::ndarray<>& tensor) {
    for (std::size_t axis = 0; axis < tensor.ndim(); ++axis) {
        if (tensor.shape(axis) == 1) continue;
        Index inner = 0;
        for (std::size_t other = 0; other < tensor.ndim(); ++other)
            if (other != axis && stride(tensor, other) <= stride(tensor, axis))
                inner += Index(tensor.shape(other) - 1) * stride(tensor, other);
        if (stride(tensor, axis) <= inner) return false;
    }
    return true;
}

// glibc maps a large tensor afresh each time, and faulting its small pages in takes longer than most kernels.
void prefer_huge_pages([[maybe_unused]] const Span& span) {
#ifdef MADV_HUGEPAGE
    constexpr std::uintptr_t PAGE = 2 << 20, FRESH = 32 << 20;
    if (!span.gapless || span.end - span.start < FRESH) return;
    const std::uintptr_t first = (span.start + PAGE - 1) / PAGE * PAGE;
    madvise(reinterpret_cast<void*>(first), span.end / PAGE * PAGE - first, MADV_HUGEPAGE);
#endif
}

// Returns `present`.
bool check_shape(const Tensor& tensor, Shape shape, bool present) {
    require(tensor.has_value() == present, "optional tensors that come together");
    std::size_t axis = 0;
    for (Index length : shape) require(!present || size(tensor, shape.size(), axis++) == length, "shapes that agree");
    return present;
}

template <class T>
void* contiguous(const Tensor& tensor, Shape shape, bool present) {
    if (!check_shape(tensor, shape, present)) return nullptr;
    require(tensor->dtype() == nb::dtype<T>(), "float32 numbers, boolean masks and int64 indices");
    Index step = 1;
    for (std::size_t axis = shape.size(); axis-- > 0; step *= Index(tensor->shape(axis)))
        require(tensor->shape(axis) == 1 || tensor->stride(axis) == step, "contiguous tensors");
    return tensor->data();
}

}  // namespace

void check_tensors(const Tensors& tensors, std::string_view uses) {
    require(tensors.size() == uses.size(), "the right number of tensors");
    std::array<Span, MAX_TENSORS> spans;
    for (std::size_t i = 0; i < uses.size(); ++i)
        if (tensors[i]) spans.at(i) = span_of(*tensors[i]);
    for (std::size_t i = 0; i < uses.size(); ++i) {
        if (!tensors[i]) continue;
        prefer_huge_pages(spans[i]);
        if (uses[i] != 'w') continue;
        require(is_spread_out(*tensors[i]), "results whose elements each have a place of their own");
        for (std::size_t other = 0; other < uses.size(); ++other)
            require(other == i || spans[other].end <= spans[i].start || spans[i].end <= spans[other].start,
                    "results that overlap no other tensor");
    }
}

Index size(const Tensor& tensor, std::size_t rank, std::size_t axis) {
    require(tensor && tensor->ndim() == rank, "tensors of the right rank");
    return Index(tensor->shape(axis));
}

Index count_parts(const Tensor& tensor, std::size_t rank) {
    require(size(tensor, rank, 0) <= MAX_PARTS, "at most 2^20 partial sums");
    return size(tensor, rank, 0);
}

float* dense(const Tensor& tensor, Shape shape, bool present) {
    return static_cast<float*>(contiguous<float>(tensor, shape, present));
}

Index* dense_integers(const Tensor& tensor, Shape shape, bool present) {
    return static_cast<Index*>(contiguous<Index>(tensor, shape, present));
}

Matrix matrix(const Tensor& tensor, Index rows, Index width, bool present) {
    if (!check_shape(tensor, {rows, width}, present)) return {};
    require(tensor->dtype() == nb::dtype<float>(), "float32 numbers");
    require(width == 1 || tensor->stride(1) == 1, "contiguous rows");
    return {static_cast<float*>(tensor->data()), stride(*tensor, 0)};
}

Heads heads(const Tensor& tensor, Shape shape, bool present) {
    if (!check_shape(tensor, shape, present)) return {};
    const bool bfloat = tensor->dtype() == BFLOAT16;
    require(bfloat || tensor->dtype() == nb::dtype<float>(), "float32 or bfloat16 numbers");
    return {tensor->data(), bfloat, stride(*tensor, 0), stride(*tensor, 1), stride(*tensor, 2), stride(*tensor, 3)};
}

const std::uint8_t* flags(const Tensor& tensor, Shape shape) {
    return static_cast<const std::uint8_t*>(contiguous<bool>(tensor, shape, tensor.has_value()));
}

std::vector<Index> indices(const Tensor& tensor, Shape shape, Index least, Index most, const char* what) {
    const Index* given = dense_integers(tensor, shape);
    std::vector<Index> copy(given, given + tensor->size());
    require(std::all_of(copy.begin(), copy.end(), [=](Index i) { return least <= i && i <= most; }), what);
    return copy;
}

const std::vector<const Kernels*>& supported() {
    static const auto tables = [] {
        std::vector<const Kernels*> found;
#ifdef FOVEAL_X86
        if (this_processor().avx512) found.push_back(&avx512::table);
        if (this_processor().avx2) found.push_back(&avx2::table);
#endif
        found.push_back(&baseline::table);
        return found;
    }();
    return tables;
}

const Kernels& kernels(const std::string& isa) {
    for (const Kernels* table : supported())
        if (isa == table->name) return *table;
    throw std::invalid_argument("this processor does not support the instruction set " + isa);
}

}  // namespace foveal
