// Linear layers and MLPs with frozen weights, which are packed once in float32, bfloat16, int16 or int8.
//
// A job takes a block of rows through a whole chain of layers, so that they stay in its core's cache. A layer's input
// goes by in groups of channels, each with a scale for every row. Norms, activations and sums are float32 throughout.
// A row's result depends on that row alone: not on the batch, nor on the number of threads.
#include <initializer_list>

#include "moments.h"
#include "packed_product.h"
#include "runtime.h"

namespace foveal::FOVEAL_ISA {
namespace {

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

// Into every group, through the norm if there is one. A few rows at a time, which stay in the first cache.
void read_rows(const PackedMlp& mlp, const float* x, Index count, Inputs* groups) {
    const Index width = mlp.first.in;
    for (Index start = 0; start < count; start += FEW) {
        const Index rows = smaller(FEW, count - start);
        Moments moments[FEW];
        for (Index r = 0; mlp.gain && r < rows; ++r) moments[r] = {x + (start + r) * width, width, mlp.eps};
        for (Index from = 0; from < width; from += GROUP) {
            Inputs& group = groups[from / GROUP];
            const Index channels = smaller(GROUP, width - from);
            for (Index r = 0; r < rows; ++r) {
                float* to = group.row(start + r);
                const float *own = x + (start + r) * width + from, *gain = mlp.gain, *shift = mlp.shift;
                if (!gain) each_vector(channels, [=](Index c, Index n) { store(to + c, load(own + c, n)); });
                else
                    each_vector(channels, [=, row = moments[r]](Index c, Index n) {
                        store(to + c, row.standard(own + c, n) * load(gain + from + c, n) + load(shift + from + c, n));
                    });
            }
            group.convert(mlp.first, start, rows, channels);
        }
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

void rotate(const Rotation& rotation, Index index, float* row) {
    using Pairs = std::uint64_t __attribute__((vector_size(sizeof(Vec))));
    const Index width = rotation.width;
    const float* table = rotation.table + index % rotation.period * 2 * width;
    each_vector(width, [=, first = row + rotation.start](Index c, Index n) {
        const Vec cos = load(table + c, n), sin = load(table + width + c, n);
        for (float* own : {first + c, first + width + c}) {
            const Vec x = load(own, n);
            store(own, x * cos + (Vec)((Pairs)x << 32 | (Pairs)x >> 32) * sin, n);
        }
    });
}

// `scratch` has the hidden layer's group, and then the input's.
void run_step(const Step& step, Index start, Index count, Inputs* scratch) {
    const PackedMlp& mlp = *step.mlp;
    const PackedLinear &first = mlp.first, &second = mlp.second;
    const Index width = second.data ? second.out : first.out, groups = divide_up(first.in, GROUP);
    const Matrix y{step.y + start * width, width};
    const Matrix residual{step.residual ? const_cast<float*>(step.residual) + start * width : nullptr, width};
    Inputs &hidden = *scratch, *inputs = scratch + 1;
    read_rows(mlp, step.x + start * first.in, count, inputs);
    for (Index g = 0; !second.data && g < groups; ++g) apply(first, g, 0, width, count, inputs[g], g ? y : residual, y);
    for (Index from = 0; second.data && from < first.out; from += GROUP) {
        const Index channels = smaller(GROUP, first.out - from);
        const Matrix own{hidden.words, GROUP};
        for (Index g = 0; g < groups; ++g) apply(first, g, from, channels, count, inputs[g], g ? own : Matrix{}, own);
        for (Index few = 0; few < count; few += FEW) {
            const Index rows = smaller(FEW, count - few);
            for (Index r = few; r < few + rows; ++r)
                activate(step, own.row(r), channels, (start + r) * first.out + from);
            hidden.convert(second, few, rows, channels);
        }
        apply(second, from / GROUP, 0, width, count, hidden, from ? y : residual, y);
    }
    for (Index r = 0; step.normed && r < count; ++r)
        through_norm(step.normed + (start + r) * width, y.row(r), width, mlp.eps);
    for (Index r = 0; step.rotation.table && r < count; ++r) rotate(step.rotation, start + r, y.row(r));
}

// Blocks of about equal height, as many for each thread.
Index height_of(const Chain& chain, int threads) {
    const Index blocks = divide_up(divide_up(chain.rows, BLOCK), threads) * threads;
    return larger(12, divide_up(chain.rows, 2 * blocks) * 2);
}

}  // namespace

void pack(const PackedLinear& layer, const Unpacked& given, int threads) {
    const Index panels = divide_up(layer.out, WIDTH);
    parallel_for(divide_up(layer.in, GROUP) * panels, threads, [&](Index job, int) {
        const Index group = job / panels, column = job % panels * WIDTH, channels = channels_of(layer, group);
        const Index count = smaller(WIDTH, layer.out - column);
        alignas(64) float rows[WIDTH * GROUP];
        for (Index c = 0; c < count; ++c)
            std::memcpy(rows + c * GROUP, given.weight + (column + c) * layer.in + group * GROUP, 4 * channels);
        float* trailer = pack_panel(layer, group, column, rows);
        for (Index c = 0; c < count; ++c) {
            const float scale = given.scale ? given.scale[column + c] : 1.f;
            trailer[SCALES * WIDTH + c] *= scale;
            if (given.bias && !group) trailer[BIASES * WIDTH + c] = given.bias[column + c] * scale;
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
