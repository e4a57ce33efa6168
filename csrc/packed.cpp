// Linear layers and MLPs with frozen weights, which are packed once in float32, bfloat16, int16 or int8.
//
// A job takes a block of rows through a whole chain of layers, so that they stay in its core's cache. A layer's input
// goes by in groups of channels, each with a scale for every row. Norms, activations and sums are float32 throughout.
// A row's result depends on that row alone: not on the batch, nor on the number of threads.
#include "packed_rows.h"
#include "runtime.h"

namespace foveal::FOVEAL_ISA {
namespace {

constexpr int VECTORS = REGISTERS / 8;  // Six rows of this many, with the operands, fill the registers.
constexpr Index WIDTH = VECTORS * LANES, BLOCK = 108;
constexpr Index FETCHES = divide_up(WIDTH, 16);  // Cache lines of the next panel, for four words of this one.

// A group's weights for WIDTH columns: (words, WIDTH), and then a row of each of these.
enum Trailer { SCALES, BIASES, OFFSETS, TRAILER };

Index channels_of(const PackedLinear& layer, Index group) { return smaller(GROUP, layer.in - group * GROUP); }

float* panel_of(const PackedLinear& layer, Index group, Index column) {
    const auto size = [&](Index channels) { return words_for(channels, layer.precision) + TRAILER; };
    return layer.data + group * size(GROUP) * divide_up(layer.out, WIDTH) * WIDTH +
           column * size(channels_of(layer, group));
}

// One group of a block's rows.
struct Inputs {
    float words[BLOCK * GROUP], scales[BLOCK];
};

// out = addend + bias + inputs . panel. Meanwhile the next panel is fetched, `step` bytes at a time.
struct Product {
    const Inputs& inputs;
    const float* panel;
    Index words;
    Matrix addend, out;
    std::uintptr_t ahead, step;
};

template <Precision PRECISION, bool FUSED, int ROWS>
FOVEAL_INLINE void tile(Product& p, Index row) {
    constexpr bool INTEGERS = PRECISION == Precision::int16 || PRECISION == Precision::int8;
    const float *left = p.inputs.words + row * GROUP, *right = p.panel, *trailer = right + p.words * WIDTH;
    Vec sum[ROWS][VECTORS];
    FOVEAL_UNROLL
    for (int r = 0; r < ROWS; ++r) {
        FOVEAL_UNROLL
        for (int v = 0; v < VECTORS; ++v) {
            sum[r][v] = PRECISION == Precision::int8 ? load(trailer + OFFSETS * WIDTH + v * LANES) : Vec{};
            if (v * LANES % 16) continue;
            __builtin_prefetch(p.out.row(row + r) + v * LANES, 1);
            __builtin_prefetch(p.addend.row(row + r) + v * LANES);
        }
    }
    std::uintptr_t ahead = p.ahead;
    for (const std::uintptr_t step = p.step; right < trailer; left += 4, right += 4 * WIDTH) {
        FOVEAL_UNROLL
        for (int k = 0; k < 4; ++k) {
            if (k < FETCHES) __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2), ahead += step;
            Vec weights[VECTORS];
            FOVEAL_UNROLL
            for (int v = 0; v < VECTORS; ++v) weights[v] = load(right + k * WIDTH + v * LANES);
            FOVEAL_UNROLL
            for (int r = 0; r < ROWS; ++r) {
                std::uint32_t word;
                std::memcpy(&word, left + r * GROUP + k, sizeof word);
                FOVEAL_UNROLL
                for (int v = 0; v < VECTORS; ++v)
                    add_dot<PRECISION, FUSED>(sum[r][v], (Vec)(Bits{} + word), weights[v]);
            }
        }
    }
    p.ahead = ahead;
    const Matrix addend = p.addend, out = p.out;
    FOVEAL_UNROLL
    for (int r = 0; r < ROWS; ++r) {
        FOVEAL_UNROLL
        for (int v = 0; v < VECTORS; ++v) {
            const float* own = trailer + v * LANES;
            const Vec dot =
                INTEGERS ? __builtin_convertvector((Whole)sum[r][v], Vec) * p.inputs.scales[row + r] : sum[r][v];
            const Vec linear = dot * load(own + SCALES * WIDTH) + load(own + BIASES * WIDTH);
            store(out.row(row + r) + v * LANES, load(addend.row(row + r) + v * LANES) + linear);
        }
    }
}

template <Precision PRECISION, bool FUSED = false>
void tiles(Product& p, Index count) {
    Index row = 0;
    // Eight rows left over go as two tiles of four: a tile of two cannot keep the multipliers busy.
    for (; row + 6 <= count && count - row != 8; row += 6) tile<PRECISION, FUSED, 6>(p, row);
    for (; row + 4 <= count; row += 4) tile<PRECISION, FUSED, 4>(p, row);
    for (; row < count; ++row) tile<PRECISION, FUSED, 1>(p, row);
}

auto tiles_for(const PackedLinear& layer) {
    constexpr bool MAY_FUSE = LANES == 16;
    switch (layer.precision) {
        case Precision::bf16: return layer.fused ? tiles<Precision::bf16, MAY_FUSE> : tiles<Precision::bf16>;
        case Precision::int16: return layer.fused ? tiles<Precision::int16, MAY_FUSE> : tiles<Precision::int16>;
        case Precision::int8: return layer.fused ? tiles<Precision::int8, MAY_FUSE> : tiles<Precision::int8>;
        default: return tiles<Precision::fp32>;
    }
}

// Of one group, for the columns from `from`, which is where `addend` and `out` begin. `addend` may be absent.
void apply(const PackedLinear& layer, Index group, Index from, Index columns, Index count, const Inputs& inputs,
           Matrix addend, Matrix out) {
    alignas(64) float zeros[WIDTH] = {}, edge[BLOCK * WIDTH];
    const Index words = words_for(channels_of(layer, group), layer.precision), size = (words + TRAILER) * WIDTH;
    const Index fetches = divide_up(count, 6) * words / 4 * FETCHES;
    const std::uintptr_t step = smaller(64, divide_up(4 * size, fetches));
    const auto run = tiles_for(layer);
    const float* panel = panel_of(layer, group, from);
    for (Index c = 0; c < columns; c += WIDTH, panel += size) {
        Product p{inputs, panel, words, addend.data ? Matrix{addend.data + c, addend.stride} : Matrix{zeros, 0},
                  {out.data + c, out.stride}, reinterpret_cast<std::uintptr_t>(panel + size), step};
        if (c + WIDTH <= columns) {
            run(p, count);
            continue;
        }
        const Matrix own{edge, WIDTH};
        fill(edge, count * WIDTH, 0.f);
        for (Index r = 0; r < count; ++r) std::memcpy(own.row(r), p.addend.row(r), (columns - c) * sizeof(float));
        p.addend = p.out = own;
        run(p, count);
        for (Index r = 0; r < count; ++r) std::memcpy(out.row(r) + c, own.row(r), (columns - c) * sizeof(float));
    }
}

// Of a row, for its LayerNorm.
struct Moments {
    Vec mean = {}, inverse = {};

    Moments() = default;

    Moments(const float* x, Index width, float eps) {
        Vec variance{};
        each_vector(width, [&](Index c, Index n) { mean += load(x + c, n); });
        mean = sum_lanes(mean) / float(width);
        each_vector(width, [&](Index c, Index n) {
            Vec apart = load(x + c, n) - mean;
            if (n < LANES) apart = lane_numbers() < float(n) ? apart : Vec{};
            variance += apart * apart;
        });
        inverse = splat(1.f / __builtin_sqrtf(sum_lanes(variance)[0] / float(width) + eps));
    }

    FOVEAL_INLINE Vec standard(const float* from, Index count) const { return (load(from, count) - mean) * inverse; }
};

// Turns the gradient of one standardised row into that of the row itself.
void through_norm(const float* x, float* d, Index width, float eps) {
    const Moments moments(x, width, eps);
    Vec mean{}, along{};
    each_vector(width, [&](Index c, Index n) {
        mean += load(d + c, n), along += load(d + c, n) * moments.standard(x + c, n);
    });
    mean = sum_lanes(mean) / float(width), along = sum_lanes(along) / float(width);
    each_vector(width, [=](Index c, Index n) {
        store(d + c, (load(d + c, n) - mean - moments.standard(x + c, n) * along) * moments.inverse, n);
    });
}

// Into every group, through the norm if there is one.
void read_row(const PackedMlp& mlp, const float* x, Index row, Inputs* groups) {
    const Index width = mlp.first.in;
    const Moments moments = mlp.gain ? Moments(x, width, mlp.eps) : Moments();
    for (Index from = 0; from < width; from += GROUP, ++groups) {
        float* to = groups->words + row * GROUP;
        const Index channels = smaller(GROUP, width - from);
        const float* own = x + from;
        if (!mlp.gain) std::memcpy(to, own, channels * sizeof(float));
        else
            each_vector(channels, [=, gain = mlp.gain + from, shift = mlp.shift + from](Index c, Index n) {
                store(to + c, moments.standard(own + c, n) * load(gain + c, n) + load(shift + c, n));
            });
        groups->scales[row] = to_words<false>(to, channels, mlp.first.precision);
    }
}

// `at` is the place of these channels in any slope.
void activate(const Step& step, float* row, Index channels, Index at) {
    const auto each = [=](auto function) __attribute__((always_inline)) {
        each_vector(channels, [=](Index c, Index n) { store(row + c, function(load(row + c, n))); });
    };
    const Activation activation = step.mlp->activation;
    float* slope = step.slope ? step.slope + at : nullptr;
    if (step.backward)
        each_vector(channels, [=](Index c, Index n) { store(row + c, load(row + c, n) * load(slope + c, n)); });
    else if (slope)
        each_vector(channels, [=](Index c, Index n) {
            const Vec x = load(row + c, n);
            store(slope + c, gelu_slope(x), n), store(row + c, gelu(x));
        });
    else if (activation == Activation::gelu) each([](Vec x) { return gelu(x); });
    else if (activation == Activation::quick_gelu) each([](Vec x) { return x * sigmoid(x * 1.702f); });
    else each([](Vec x) { return x * sigmoid(x * (x * x * 0.0713548163f + 1.5957691216f)); });
}

// `scratch` has the hidden layer's group, and then the input's.
void run_step(const Step& step, Index start, Index count, Inputs* scratch) {
    const PackedMlp& mlp = *step.mlp;
    const PackedLinear &first = mlp.first, &second = mlp.second;
    const Index width = second.data ? second.out : first.out, groups = divide_up(first.in, GROUP);
    const Matrix y{step.y + start * width, width};
    const Matrix residual{step.residual ? const_cast<float*>(step.residual) + start * width : nullptr, width};
    Inputs &hidden = *scratch, *inputs = scratch + 1;
    for (Index r = 0; r < count; ++r) read_row(mlp, step.x + (start + r) * first.in, r, inputs);
    for (Index g = 0; !second.data && g < groups; ++g) apply(first, g, 0, width, count, inputs[g], g ? y : residual, y);
    for (Index from = 0; second.data && from < first.out; from += GROUP) {
        const Index channels = smaller(GROUP, first.out - from);
        const Matrix own{hidden.words, GROUP};
        for (Index g = 0; g < groups; ++g) apply(first, g, from, channels, count, inputs[g], g ? own : Matrix{}, own);
        for (Index r = 0; r < count; ++r) {
            activate(step, own.row(r), channels, (start + r) * first.out + from);
            hidden.scales[r] = to_words<false>(own.row(r), channels, second.precision);
        }
        apply(second, from / GROUP, 0, width, count, hidden, from ? y : residual, y);
    }
    for (Index r = 0; step.normed && r < count; ++r)
        through_norm(step.normed + (start + r) * width, y.row(r), width, mlp.eps);
}

// Blocks of about equal height, as many for each thread.
Index height_of(const Chain& chain, int threads) {
    const Index blocks = divide_up(divide_up(chain.rows, BLOCK), threads) * threads;
    return larger(12, divide_up(chain.rows, 2 * blocks) * 2);
}

}  // namespace

Index packed_size(const PackedLinear& layer) {
    const Index whole = layer.in / GROUP, rest = layer.in % GROUP;
    const Index words = whole * (words_for(GROUP, layer.precision) + TRAILER);
    return (words + (rest ? words_for(rest, layer.precision) + TRAILER : 0)) * divide_up(layer.out, WIDTH) * WIDTH;
}

void pack(const PackedLinear& layer, const Unpacked& given, int threads) {
    const Index panels = divide_up(layer.out, WIDTH);
    parallel_for(divide_up(layer.in, GROUP) * panels, threads, [&](Index job, int) {
        const Index group = job / panels, column = job % panels * WIDTH, channels = channels_of(layer, group);
        const Index words = words_for(channels, layer.precision), count = smaller(WIDTH, layer.out - column);
        float *panel = panel_of(layer, group, column), *trailer = panel + words * WIDTH;
        fill(count < WIDTH ? panel : trailer, ((count < WIDTH) * words + TRAILER) * WIDTH, 0.f);
        for (Index first = 0; first < count; first += LANES) {
            alignas(64) float rows[LANES][GROUP];
            for (Index c = first; c < smaller(count, first + LANES); ++c) {
                float* row = rows[c - first];
                std::memcpy(row, given.weight + (column + c) * layer.in + group * GROUP, channels * sizeof(float));
                const float scale = given.scale ? given.scale[column + c] : 1.f;
                trailer[SCALES * WIDTH + c] = to_words<true>(row, channels, layer.precision) * scale;
                if (given.bias && !group) trailer[BIASES * WIDTH + c] = given.bias[column + c] * scale;
                std::int32_t offset = 0;  // It takes away the 128 that the inputs are given.
                for (Index i = 0; layer.precision == Precision::int8 && i < 4 * words; ++i)
                    offset -= 128 * reinterpret_cast<const signed char*>(row)[i];
                std::memcpy(trailer + OFFSETS * WIDTH + c, &offset, sizeof offset);
            }
            copy_transposed<true>(rows[0], GROUP, smaller(LANES, count - first), words, panel + first, WIDTH);
        }
    });
}

void packed(const Chain* chains, Index count, int threads) {
    Index jobs = 0, widest = 0;
    for (const Chain* chain = chains; chain < chains + count; ++chain) {
        jobs += divide_up(chain->rows, height_of(*chain, threads));
        for (const Step& step : chain->steps) widest = larger(widest, step.mlp ? step.mlp->first.in : 0);
    }
    const Index each = 1 + divide_up(widest, GROUP);
    const Reused memory(Reused::ROWS, threads * each * Index(sizeof(Inputs) / sizeof(float)));
    parallel_for(jobs, threads, [&](Index job, int worker) {
        for (const Chain* chain = chains;; ++chain) {
            const Index height = height_of(*chain, threads), start = job * height;
            job -= divide_up(chain->rows, height);
            if (job >= 0) continue;
            Inputs* scratch = reinterpret_cast<Inputs*>(memory.data) + worker * each;
            for (const Step& step : chain->steps)
                if (step.mlp) run_step(step, start, smaller(height, chain->rows - start), scratch);
            return;
        }
    });
}

}  // namespace foveal::FOVEAL_ISA
