// The fused MLP, forward.
#include "fused_mlp.h"

namespace foveal::FOVEAL_ISA {
namespace {

using namespace mlp;

// Adds to `y` what the hidden channels from `from` give, or sets it if these are the `first`.
void mlp_slice(const FusedMlp& op, Index from, Index channels, Index count, const float* x, float* hidden, float* y,
               bool first, Wanted* wanted) {
    first_layer(op, from, channels, count, x, hidden, wanted);
    each_vector(channels, count, [=](Index, Index at) { store(hidden + at, gelu(load(hidden + at))); });
    multiply(op.out, count, channels, {op.weights.second + from, op.middle, 1}, {hidden, PITCH},
             {y, PITCH, !first, from > 0 ? nullptr : op.weights.second_bias}, wanted);
}

// The channels from `from` of the tokens from `start`.
struct Output {
    const FusedMlp& op;
    const float* residual;
    float* data;

    void write(const float* y, Index from, Index channels, Index start, Index count) const {
        const Index at = start * op.out + from;
        copy_transposed<false>(y, PITCH, channels, count, data + at, op.out, residual ? residual + at : nullptr);
    }
};

struct Forward {
    const FusedMlp& op;
    Arena arena;
    float *x = arena.take(op.in * PITCH), *hidden = arena.take(SLICE * PITCH), *y = arena.take(op.out * PITCH);
    float* inverse = arena.take(PANEL);

    void run(Index start, Index count, Index next, const Output& out) const {
        Wanted wanted;
        want(wanted, op, out.data, op.out, start);
        want(wanted, op, out.residual, op.out, start);
        want(wanted, op, op.x, op.in, next);
        read_panel(op, start, count, x, x, inverse);
        if (!op.weights.second) first_layer(op, 0, op.middle, count, x, y, &wanted);
        for (Index from = 0; op.weights.second && from < op.middle; from += SLICE) {
            Wanted* soon = from + SLICE < op.middle ? nullptr : &wanted;  // Any sooner, the weights would evict them.
            mlp_slice(op, from, smaller(SLICE, op.middle - from), count, x, hidden, y, from == 0, soon);
        }
        out.write(y, 0, op.out, start, count);
    }
};

void split_tokens(const FusedMlp& op, const Output& out, int threads) {
    const Index width = panel_width(op, threads), workers = smaller(threads, divide_up(op.rows, width));
    const Index each = room<Forward>(op);
    const Buffer memory(workers, each);
    Index unclaimed = workers * width;
    parallel_for(workers, threads, [&](Index worker, int) {
        const Forward forward{op, {memory[worker]}};
        // A worker claims its next panel before it starts on this one, to fetch it meanwhile.
        for (Index start = worker * width, next; start < op.rows; start = next) {
            next = __atomic_fetch_add(&unclaimed, width, __ATOMIC_RELAXED);
            forward.run(start, smaller(width, op.rows - start), next, out);
        }
    });
}

// A group's panels, each part's contribution to each one's result, and each part's slice of the hidden layer.
struct Shared {
    const FusedMlp& op;
    const ByChannels& plan;
    Arena arena;
    const Index y_size = op.weights.second ? op.out * PITCH : 0;
    Pieces x = arena.take(plan.most, op.in * PITCH), y = arena.take(plan.most * plan.parts, y_size);
    Pieces hidden = arena.take(plan.parts, SLICE * PITCH);
};

void split_channels(const FusedMlp& op, const Output& out, int threads) {
    const ByChannels plan(op, threads);
    const Buffer memory(1, room<Shared>(op, plan));
    const Shared s{op, plan, {memory.data}};
    for (Index group = 0; group < plan.groups; ++group) {
        const Index first = plan.panels * group / plan.groups, count = plan.panels * (group + 1) / plan.groups - first;
        const auto start = [&](Index i) { return (first + i) * PANEL; };
        const auto width = [&](Index i) { return smaller(PANEL, op.rows - start(i)); };
        parallel_for(count, threads, [&](Index i, int) {
            float inverse[PANEL];
            read_panel(op, start(i), width(i), s.x[i], s.x[i], inverse);
        });
        parallel_for(plan.parts, threads, [&](Index part, int) {
            float* hidden = s.hidden[part];
            const Index begin = op.middle * part / plan.parts, end = op.middle * (part + 1) / plan.parts;
            for (Index from = begin; from < end; from += SLICE)
                for (Index i = 0, channels = smaller(SLICE, end - from); i < count; ++i) {
                    if (s.y_size) {
                        float* y = s.y[i * plan.parts + part];
                        mlp_slice(op, from, channels, width(i), s.x[i], hidden, y, from == begin, nullptr);
                    } else {
                        first_layer(op, from, channels, width(i), s.x[i], hidden, nullptr);
                        out.write(hidden, from, channels, start(i), width(i));
                    }
                }
        });
        parallel_for(s.y_size ? count : 0, threads, [&](Index i, int) {
            add_up(s.y.from(i * plan.parts), plan.parts, s.y_size);
            out.write(s.y[i * plan.parts], 0, op.out, start(i), width(i));
        });
    }
}

}  // namespace

void fused_mlp(const FusedMlp& op, const float* residual, float* y, int threads) {
    (is_heavy(op, threads, 2000) ? split_channels : split_tokens)(op, {op, residual, y}, threads);
}

}  // namespace foveal::FOVEAL_ISA
