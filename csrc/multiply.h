// The small matrix product that every kernel is built on.
#pragma once

#include "simd.h"

namespace foveal::FOVEAL_ISA {

// The left factor is read one number at a time, so it may have any strides and is never packed.
struct Left {
    const float* data;
    Index row, column;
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
    const float* bias = nullptr;  // One number per row.
};

// c (rows, columns) = or += a (rows, depth) times b (depth, columns).
void multiply(Index rows, Index columns, Index depth, const Left& a, const Right& b, const Result& c);

}  // namespace foveal::FOVEAL_ISA
