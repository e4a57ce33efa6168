// Rows of a strided float32 or bfloat16 tensor, copied to and from contiguous floats.
#pragma once

#include "multiply.h"

namespace foveal::FOVEAL_ISA {

FOVEAL_INLINE Vec from_bfloat(HalfBits half) { return (Vec)(__builtin_convertvector(half, Bits) << 16); }

FOVEAL_INLINE HalfBits to_bfloat(Vec x) {
    const Bits bits = (Bits)x, nearest_even = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
    return __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0u, HalfBits);
}

// One head of one sample.
class Rows {
public:
    Rows(const Heads& tensor, Index sample, Index head, Index width)
        : size_(tensor.bfloat ? 2 : 4), row_(tensor.row * size_), column_(tensor.column * size_), width_(width),
          whole_(tensor.column == 1 ? width / LANES * LANES : 0),
          data_(static_cast<char*>(tensor.data) + (sample * tensor.batch + head * tensor.head) * size_) {}

    // Fills `to` up to a whole vector, with zeros past the row's end.
    FOVEAL_INLINE void read(Index row, float* to) const {
        const char* from = data_ + row * row_;
        if (size_ == 4) {
            for (Index c = 0; c < whole_; c += LANES) store(to + c, load(reinterpret_cast<const float*>(from) + c));
        } else {
            for (Index c = 0; c < whole_; c += LANES) {
                HalfBits half;
                std::memcpy(&half, from + c * 2, sizeof half);
                store(to + c, from_bfloat(half));
            }
        }
        if (whole_ < width_) read_rest(from, to);
    }

    // `from` is padded to a whole vector.
    FOVEAL_INLINE void write(Index row, const float* from, float scale = 1.f) const {
        char* to = data_ + row * row_;
        if (size_ == 4) {
            for (Index c = 0; c < whole_; c += LANES) store(reinterpret_cast<float*>(to) + c, load(from + c) * scale);
        } else {
            for (Index c = 0; c < whole_; c += LANES) {
                const HalfBits half = to_bfloat(load(from + c) * scale);
                std::memcpy(to + c * 2, &half, sizeof half);
            }
        }
        if (whole_ < width_) write_rest(to, from, scale);
    }

    // Whether a matmul can use the rows where they lie, and if so, where that is.
    bool in_place() const { return size_ == 4 && whole_ == width_; }
    float* at(Index row) const { return reinterpret_cast<float*>(data_ + row * row_); }
    Index stride() const { return row_ / size_; }

    void clear(Index row) const {
        for (Index c = 0; c < width_; ++c) std::memset(data_ + row * row_ + c * column_, 0, size_);
    }

    // A head's rows lie too far apart for the processor to prefetch.
    void want(Wanted& wanted, Index from, Index to) const {
        const Index bytes = whole_ * size_;
        if (row_ == bytes) wanted.add(data_ + from * row_, (to - from) * bytes);
        else for (Index at = 0; at < bytes; at += 64) wanted.add(data_ + from * row_ + at, to - from, row_);
    }

private:
    void read_rest(const char* from, float* to) const {
        for (Index c = whole_; c < width_; ++c) {
            const char* at = from + c * column_;
            if (size_ == 4) to[c] = *reinterpret_cast<const float*>(at);
            else to[c] = from_bfloat(HalfBits{*reinterpret_cast<const std::uint16_t*>(at)})[0];
        }
        fill(to + width_, padded(width_) - width_, 0.f);
    }

    void write_rest(char* to, const float* from, float scale) const {
        for (Index c = whole_; c < width_; ++c) {
            char* at = to + c * column_;
            if (size_ == 4) *reinterpret_cast<float*>(at) = from[c] * scale;
            else *reinterpret_cast<std::uint16_t*>(at) = to_bfloat(splat(from[c] * scale))[0];
        }
    }

    const Index size_, row_, column_, width_, whole_;  // The first three in bytes.
    char* const data_;
};

}  // namespace foveal::FOVEAL_ISA
