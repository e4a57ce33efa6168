#include "multiply.h"

namespace foveal::FOVEAL_ISA {
namespace {

// Six rows of this many vectors, with the operands, fill the registers.
constexpr int WIDEST = REGISTERS / 8;

struct Product {
    Index rows, columns, depth;
    Left a;
    Right b;
    Result c;
    Wanted* wanted;
};

template <int ROWS, int VECTORS, bool FETCH>
FOVEAL_INLINE void tile(const Product& p, Index row, Index column) {
    const auto& [rows, columns, depth, a, b, c, wanted] = p;
    Vec sum[ROWS][VECTORS];
    FOVEAL_UNROLL
    for (int r = 0; r < ROWS; ++r) {
        FOVEAL_UNROLL
        for (int v = 0; v < VECTORS; ++v) sum[r][v] = c.bias ? splat(c.bias[row + r]) : Vec{};
    }

    const Index a_row = a.row, a_column = a.column, b_row = b.row;
    const float* left = a.data + row * a_row;
    const float* right = b.data + column;
    float* out = c.data + row * c.row + column;
    const Index c_row = c.row;
    const bool accumulate = c.accumulate;
    if (accumulate) {
        FOVEAL_UNROLL
        for (int r = 0; r < ROWS; ++r) {
            FOVEAL_UNROLL
            for (int v = 0; v < VECTORS * LANES; v += 16) __builtin_prefetch(out + r * c_row + v, 1);
        }
    }
    // Weights come from far caches. Each step fetches from one of the next tile's rows, in turn.
    const Index first_ahead = a_row == 1 ? 16 : ROWS, row_bytes = a_row * sizeof(float);
    const char* const* line = FETCH ? wanted->lines + wanted->next : nullptr;
    const char* const* const last = FETCH ? wanted->lines + wanted->count : nullptr;
    for (Index k = depth; k > 0; --k, left += a_column, right += b_row) {
        const auto ahead = reinterpret_cast<std::uintptr_t>(left) + (first_ahead + (k & 7)) * row_bytes;
        if constexpr (FETCH) __builtin_prefetch(*line, 1, 2), line += line < last;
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

    if constexpr (FETCH) wanted->next = line - wanted->lines;

    if (c.scale) {
        FOVEAL_UNROLL
        for (int r = 0; r < ROWS; ++r) {
            FOVEAL_UNROLL
            for (int v = 0; v < VECTORS; ++v) sum[r][v] *= c.scale[row + r];
        }
    }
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
void strip(const Product& p, Index column) {
    constexpr int TALLEST = VECTORS == WIDEST ? 6 : 8;
    Index row = 0;
    // Eight rows left over go as two tiles of four: a tile of two cannot keep the multipliers busy.
    for (; row + TALLEST <= p.rows && p.rows - row != TALLEST + 2; row += TALLEST) {
        if (p.wanted && p.wanted->next < p.wanted->count) tile<TALLEST, VECTORS, true>(p, row, column);
        else tile<TALLEST, VECTORS, false>(p, row, column);
    }
    for (; row + 4 <= p.rows; row += 4) tile<4, VECTORS, false>(p, row, column);
    for (; row < p.rows; ++row) tile<1, VECTORS, false>(p, row, column);
}

template <int VECTORS>
void strips(const Product& p, Index column) {
    for (; column + VECTORS * LANES <= p.columns; column += VECTORS * LANES) strip<VECTORS>(p, column);
    if constexpr (VECTORS > 1) strips<VECTORS - 1>(p, column);
}

}  // namespace

void multiply(Index rows, Index columns, Index depth, const Left& a, const Right& b, const Result& c, Wanted* wanted) {
    strips<WIDEST>({rows, padded(columns), depth, a, b, c, wanted}, 0);
}

}  // namespace foveal::FOVEAL_ISA
