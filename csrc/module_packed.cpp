// Packed layers, and whole attention blocks that run from them in one call.
#include <algorithm>

#include "arguments.h"
#include "processor.h"

namespace foveal {
namespace {

constexpr Index ROWS_A_THREAD = 1024;  // A block takes so many rows at once, in whole samples, to stay in the cache.
constexpr Index MANY_QUERIES = 96;     // From here on, the kernels that tile the queries too are the faster.
constexpr Index PAIRED_WIDTH = 96;     // Narrower inputs gain little, and may be raw values of very unequal sizes.

template <class Enum>
Enum named(const std::string& name, std::initializer_list<const char*> names, const char* what) {
    const auto found = std::find(names.begin(), names.end(), name);
    require(found != names.end(), what);
    return Enum(found - names.begin());
}

// It owns its copy of the weights, and never changes, so any threads may run it.
class Layer {
public:
    const Kernels& table;
    PackedMlp mlp{};

    // The norm's gain and shift, each linear layer's weight and bias, and a scale for the result.
    Layer(const std::string& isa, Index threads, const Tensors& t, const std::string& precision,
          const std::string& activation, float eps)
        : table(kernels(isa)) {
        check_tensors(t, "rrrrrrr");
        const Index in = size(t[2], 2, 1), middle = size(t[2], 2, 0), out = t[4] ? size(t[4], 2, 0) : middle;
        const auto kind = named<Precision>(precision, {"fp32", "bf16", "int16", "int8"}, "a known precision");
        const bool fused = kind == Precision::bf16 ? this_processor().bf16 : this_processor().vnni;
        mlp.activation = named<Activation>(activation, {"gelu", "gelu_tanh", "quick_gelu"}, "a known activation");
        const float *gain = dense(t[0], {in}, t[0].has_value()), *shift = dense(t[1], {in}, gain);
        if (gain) {
            norm_.assign(gain, gain + in), norm_.insert(norm_.end(), shift, shift + in);
            mlp.gain = norm_.data(), mlp.shift = norm_.data() + in;
        }
        mlp.eps = eps;
        const float* scale = dense(t[6], {out}, t[6].has_value());
        const auto pack = [&](int index, Index from, Index to, bool last) {
            const Tensor &weight = t[2 + 2 * index], &bias = t[3 + 2 * index];
            const Unpacked given{dense(weight, {to, from}), dense(bias, {to}, bias.has_value()),
                                 last ? scale : nullptr};
            PackedLinear layer{kind, fused, this_processor().spare_adders && from >= PAIRED_WIDTH, from, to, nullptr};
            layer.data = weights_[index].emplace(1, table.packed_size(layer)).data;
            run(&Kernels::pack, isa, threads, layer, given);
            return layer;
        };
        mlp.first = pack(0, in, middle, !t[4]);
        if (t[4]) mlp.second = pack(1, middle, out, true);
        else dense(t[5], {}, false);
    }

    Index in() const { return mlp.first.in; }
    Index out() const { return mlp.second.data ? mlp.second.out : mlp.first.out; }

private:
    std::vector<float> norm_;
    std::optional<Buffer> weights_[2];
};

// Python holds a layer in a capsule. A class could be registered only once in a process.
constexpr const char* CAPSULE = "foveal.Layer";

nb::capsule pack(const std::string& isa, Index threads, const Tensors& t, const std::string& precision,
                 const std::string& activation, float eps) {
    const auto destroy = [](void* layer) noexcept { delete static_cast<Layer*>(layer); };
    return nb::capsule(new Layer(isa, threads, t, precision, activation, eps), CAPSULE, destroy);
}

const Layer& layer_in(const nb::capsule& capsule) {
    require(PyCapsule_IsValid(capsule.ptr(), CAPSULE), "layers that `pack` made");
    return *static_cast<const Layer*>(capsule.data());
}

// A layer runs on the instruction set that it was packed for.
void run_step(const Layer& layer, Index threads, Index rows, const Step& step) {
    const Chain chain{rows, {step}};
    run(&Kernels::packed, layer.table.name, threads, &chain, Index(1));
}

// x, the residual, the slope and y.
void packed_mlp(const std::string&, Index threads, const Tensors& t, const nb::capsule& capsule) {
    check_tensors(t, "rrww");
    const Layer& layer = layer_in(capsule);
    require(!t[2] || (layer.mlp.second.data && layer.mlp.activation == Activation::gelu), "a GELU for a slope");
    const Index rows = size(t[0], 2, 0);
    run_step(layer, threads, rows,
             {&layer.mlp, dense(t[0], {rows, layer.in()}), dense(t[1], {rows, layer.out()}, t[1].has_value()),
              dense(t[3], {rows, layer.out()}), dense(t[2], {rows, layer.mlp.first.out}, t[2].has_value())});
}

// x, the table of a rotation, and y.
void packed_rotated(const std::string&, Index threads, const Tensors& t, const nb::capsule& capsule, Index start) {
    check_tensors(t, "rrw");
    const Layer& layer = layer_in(capsule);
    const Index rows = size(t[0], 2, 0), period = size(t[1], 3, 0), width = size(t[1], 3, 2);
    require(period >= 1 && width % 2 == 0 && start >= 0 && start <= layer.out() - 2 * width, "pairs within the result");
    Step step{&layer.mlp, dense(t[0], {rows, layer.in()}), nullptr, dense(t[2], {rows, layer.out()})};
    step.rotation = {dense(t[1], {period, 2, width}), period, width, start};
    run_step(layer, threads, rows, step);
}

// The gradient of y, x if it met a norm, the slope, and the gradient of x.
void packed_mlp_backward(const std::string&, Index threads, const Tensors& t, const nb::capsule& capsule) {
    check_tensors(t, "rrrw");
    const Layer& transposed = layer_in(capsule);
    const Index rows = size(t[0], 2, 0), width = transposed.out();
    run_step(transposed, threads, rows,
             {&transposed.mlp, dense(t[0], {rows, transposed.in()}), nullptr, dense(t[3], {rows, width}),
              dense(t[2], {rows, transposed.mlp.first.out}, transposed.mlp.second.data), true,
              dense(t[1], {rows, width}, t[1].has_value())});
}

// The latents or the tokens of a block, and the layers that lead to the attention and from it.
struct Side {
    Index length, dim;
    const float* x;
    float* y;  // Null if this side is only read.
    const Layer *project, *output, *mlp;
    float *projected = nullptr, *attended = nullptr;

    void check(const Kernels& table, Index projections, Index width) const {
        const auto fits = [&](const Layer* layer, Index in, Index out) {
            return &layer->table == &table && layer->in() == in && layer->out() == out;
        };
        require(fits(project, dim, projections * width) && (!y || (fits(output, width, dim) && fits(mlp, dim, dim))),
                "layers whose widths agree, packed for one instruction set");
    }

    Chain before(Index sample, Index count) const {
        return {count * length, {{&project->mlp, x + sample * length * dim, nullptr, projected}}};
    }

    Chain after(Index sample, Index count) const {
        float* own = y + sample * length * dim;
        return {count * length, {{&output->mlp, attended, x + sample * length * dim, own}, {&mlp->mlp, own, own, own}}};
    }
};

// The latents, the tokens, their mask, and the new latents and tokens. Without the last, the tokens are only read.
// The layers are the latents' three, and then the tokens'.
void packed_block(const std::string&, Index wanted, const Tensors& t, const std::vector<nb::capsule>& capsules,
                  Index heads) {
    check_tensors(t, "rrrww");
    const bool both = t[4].has_value();
    std::vector<const Layer*> layers;
    for (const nb::capsule& capsule : capsules) layers.push_back(&layer_in(capsule));
    require(layers.size() == (both ? 6 : 4), "three layers for each side that is updated");
    const Index batch = size(t[0], 3, 0), width = layers[1]->in();
    require(wanted >= 1, "at least one thread");
    require(heads >= 1 && width % heads == 0, "a number of heads that divides the width");
    const auto side = [&](int index, bool updated) {
        const Index length = size(t[index], 3, 1), dim = size(t[index], 3, 2);
        const Layer* const* own = &layers[3 * index];
        return Side{length, dim, dense(t[index], {batch, length, dim}),
                    dense(t[3 + index], {batch, length, dim}, updated), own[0], updated ? own[1] : nullptr,
                    updated ? own[2] : nullptr};
    };
    Side latents = side(0, true), tokens = side(1, both);
    const Kernels& table = layers[0]->table;
    latents.check(table, 1 + both, width), tokens.check(table, 2, width);
    const std::uint8_t* mask = flags(t[2], {batch, tokens.length});

    const nb::gil_scoped_release release;
    const int threads = usable_threads(wanted);
    const Index m = latents.length, n = tokens.length, d = width / heads;
    const Index most = std::clamp<Index>(ROWS_A_THREAD * threads / std::max(m, n), 1, batch);
    const Index group = (batch + (batch + most - 1) / most - 1) / ((batch + most - 1) / most);
    const auto lay_out = [&](Arena arena) {
        latents.projected = arena.take(group * m * latents.project->out());
        tokens.projected = arena.take(group * n * 2 * width);
        latents.attended = arena.take(group * m * width), tokens.attended = arena.take(both * group * n * width);
        float* log_sum = arena.take(group * heads * m);
        return std::pair(log_sum, arena.used);
    };
    const Reused memory(Reused::BLOCK, lay_out({}).second);
    float* log_sum = lay_out({memory.data}).first;
    const auto split = [&](float* data, Index rows, Index row) { return Heads{data, false, rows * row, d, row, 1}; };
    const Heads queries = split(latents.projected, m, latents.project->out());
    const Heads keys = split(tokens.projected, n, 2 * width), values = split(tokens.projected + width, n, 2 * width);
    const Heads offered = both ? split(latents.projected + width, m, 2 * width) : Heads{};
    const Heads to_latents = split(latents.attended, m, width);
    const Heads to_tokens = both ? split(tokens.attended, n, width) : Heads{};
    const bool is_rounded = layers[0]->mlp.first.precision != Precision::fp32;

    for (Index sample = 0; sample < batch; sample += group) {
        const Index count = std::min(group, batch - sample);
        const Chain before[] = {tokens.before(sample, count), latents.before(sample, count)};
        table.packed(before, 2, threads);
        if (both || mask || m < MANY_QUERIES)
            table.bidirectional({count, heads, m, n, d, queries, offered, keys, values,
                                 mask ? mask + sample * n : nullptr, to_latents, to_tokens, log_sum}, threads);
        else if (is_rounded && d <= GROUP)
            table.packed_attention({this_processor().vnni, this_processor().spare_adders, count, heads, m, n, d,
                                    queries, keys, values, to_latents}, threads);
        else
            table.decayed({count, heads, m, n, d, queries, keys, values, to_latents, nullptr, nullptr, false, log_sum},
                          threads);
        const Chain after[] = {both ? tokens.after(sample, count) : Chain{}, latents.after(sample, count)};
        table.packed(after + !both, 1 + both, threads);
    }
}

// x, the weights and y.
void refine(const std::string& isa, Index threads, const Tensors& t, float first_eps, float second_eps) {
    check_tensors(t, "rrw");
    const Index batch = size(t[0], 4, 0), rows = size(t[0], 4, 1), columns = size(t[0], 4, 2), dim = size(t[0], 4, 3);
    const Shape shape = {batch, rows, columns, dim};
    run(&Kernels::refine, isa, threads,
        Refine{batch, rows, columns, dim, dense(t[0], shape), dense(t[1], {2, 12, dim}), {first_eps, second_eps},
               dense(t[2], shape)});
}

}  // namespace

void define_packed(nb::module_& module) {
    module.def("pack", pack);
    module.def("packed_mlp", packed_mlp);
    module.def("packed_rotated", packed_rotated);
    module.def("packed_mlp_backward", packed_mlp_backward);
    module.def("packed_block", packed_block);
    module.def("refine", refine);
}

}  // namespace foveal
