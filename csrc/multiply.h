// The small matrix multiplication that every kernel is built on.
#pragma once

#include "simd.h"

namespace foveal::FOVEAL_ISA {

// The left factor is read one number at a time, so it may have any strides and is never packed.
struct Left {
    const float* data;
    Index row, column;

    Left transposed() const { return {data, column, row}; }
};

// The right factor and the result are read a vector at a time: their rows are padded to whole vectors.
struct Right {
    const float* data;
    Index row;
};

struct Result {
    float* data;
    Index row;
    bool accumulate = false;
    const float* bias = nullptr;   // One number per row, added to the result.
    const float* scale = nullptr;  // One number per row, which then multiplies it.
};

// Cache lines that will be needed soon. A matmul asks for one at each step of its inner loop, so that waiting for
// memory overlaps with arithmetic. Asking for many at once would stall on the first few.
struct Wanted {
    static constexpr Index CAPACITY = 4096;
    Index next = 0, count = 0;
    const char* lines[CAPACITY + 1];  // The one after the last is asked for again and again, harmlessly.

    Wanted() { clear(); }

    void clear() { next = count = 0, lines[0] = reinterpret_cast<const char*>(this); }

    FOVEAL_INLINE void add(const void* start, Index number, Index stride) {
        const char** to = lines + count;
        number = smaller(number, CAPACITY - count);
        const char* line = static_cast<const char*>(start);
        for (Index i = 0; i < number; ++i, line += stride) to[i] = line;
        to[number] = reinterpret_cast<const char*>(this);
        count += number;
    }

    FOVEAL_INLINE void add(const void* start, Index bytes) { add(start, divide_up(bytes, 64), 64); }
};

// c (rows, columns) = or += a (rows, depth) times b (depth, columns).
void multiply(Index rows, Index columns, Index depth, const Left& a, const Right& b, const Result& c,
              Wanted* wanted = nullptr);

}  // namespace foveal::FOVEAL_ISA
