#include "multiply.h"

namespace foveal::FOVEAL_ISA {
namespace {

// Six rows of this many vectors, with the operands, fill the registers.
constexpr int WIDEST = REGISTERS / 8;

template <int ROWS, int VECTORS>
FOVEAL_INLINE void tile(Index row, Index column, Index depth, const Left& a, const Right& b, const Result& c) {
    Vec sum[ROWS][VECTORS];
    FOVEAL_UNROLL
    for (int r = 0; r < ROWS; ++r) {
        FOVEAL_UNROLL
        for (int v = 0; v < VECTORS; ++v) sum[r][v] = c.bias ? splat(c.bias[row + r]) : Vec{};
    }

    const Index a_row = a.row, a_column = a.column, b_row = b.row;
    const float* left = a.data + row * a_row;
    const float* right = b.data + column;
    // Weights come from far caches. When their rows are contiguous, this fetches the next tile's as we go.
    auto ahead = reinterpret_cast<std::uintptr_t>(left) + ROWS * a_row * sizeof(float);
    _Pragma("GCC unroll 2")
    for (Index k = 0; k < depth; ++k, left += a_column, right += b_row, ahead += ROWS * sizeof(float)) {
        if constexpr (VECTORS == WIDEST) __builtin_prefetch(reinterpret_cast<const void*>(ahead));
        Vec operand[VECTORS];
        FOVEAL_UNROLL
        for (int v = 0; v < VECTORS; ++v) operand[v] = load(right + v * LANES);
        FOVEAL_UNROLL
        for (int r = 0; r < ROWS; ++r) {
            const Vec factor = splat(left[r * a_row]);
            FOVEAL_UNROLL
            for (int v = 0; v < VECTORS; ++v) sum[r][v] += factor * operand[v];
        }
    }

    float* out = c.data + row * c.row + column;
    const Index c_row = c.row;
    const bool accumulate = c.accumulate;
    FOVEAL_UNROLL
    for (int r = 0; r < ROWS; ++r) {
        FOVEAL_UNROLL
        for (int v = 0; v < VECTORS; ++v) {
            float* to = out + r * c_row + v * LANES;
            store(to, accumulate ? load(to) + sum[r][v] : sum[r][v]);
        }
    }
}

template <int VECTORS>
void strip(Index rows, Index column, Index depth, const Left& a, const Right& b, const Result& c) {
    constexpr int TALLEST = VECTORS == WIDEST ? 6 : 8;
    Index row = 0;
    // Eight rows left over go as two tiles of four: a tile of two cannot keep the multipliers busy.
    for (; row + TALLEST <= rows && rows - row != TALLEST + 2; row += TALLEST)
        tile<TALLEST, VECTORS>(row, column, depth, a, b, c);
    for (; row + 4 <= rows; row += 4) tile<4, VECTORS>(row, column, depth, a, b, c);
    for (; row < rows; ++row) tile<1, VECTORS>(row, column, depth, a, b, c);
}

template <int VECTORS>
void strips(Index rows, Index column, Index columns, Index depth, const Left& a, const Right& b, const Result& c) {
    for (; column + VECTORS * LANES <= columns; column += VECTORS * LANES) strip<VECTORS>(rows, column, depth, a, b, c);
    if constexpr (VECTORS > 1) strips<VECTORS - 1>(rows, column, columns, depth, a, b, c);
}

}  // namespace

void multiply(Index rows, Index columns, Index depth, const Left& a, const Right& b, const Result& c) {
    strips<WIDEST>(rows, 0, padded(columns), depth, a, b, c);
}

}  // namespace foveal::FOVEAL_ISA
