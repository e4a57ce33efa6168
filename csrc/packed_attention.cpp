// Attention as two packed layers: a head's keys are the weights of the first, and its values those of the second.
//
// The softmax between them is float32, under a running maximum over the groups of keys.
#include "packed_product.h"
#include "runtime.h"

namespace foveal::FOVEAL_ISA {
namespace {

struct Scratch {
    const PackedAttention& op;
    Arena arena;
    Inputs* queries = reinterpret_cast<Inputs*>(arena.take(sizeof(Inputs) / sizeof(float)));
    Inputs* weights = reinterpret_cast<Inputs*>(arena.take(sizeof(Inputs) / sizeof(float)));
    PackedLinear keys = layer(op.width, op.keys), values = layer(op.keys, op.width);

    PackedLinear layer(Index in, Index out) {
        PackedLinear made{Precision::int16, op.fused, op.paired, in, out, nullptr};
        made.data = arena.take(packed_size(made));
        return made;
    }
};

Matrix head_of(const Heads& x, const PackedAttention& op, Index pair) {
    return {static_cast<float*>(x.data) + pair / op.heads * x.batch + pair % op.heads * x.head, x.row};
}

void copy_rows(Matrix from, Index start, Index count, Index width, float factor, float* to) {
    for (Index r = 0; r < count; ++r, to += GROUP)
        each_vector(width, [=](Index c, Index n) { store(to + c, load(from.row(start + r) + c, n) * factor); });
}

void pack_head(const Scratch& s, Index pair) {
    const PackedAttention& op = s.op;
    const Matrix k = head_of(op.k, op, pair), v = head_of(op.v, op, pair);
    float* rows = s.weights->words;
    for (Index key = 0; key < op.keys; key += WIDTH) {
        copy_rows(k, key, smaller(WIDTH, op.keys - key), op.width, 1.f, rows);
        pack_panel(s.keys, 0, key, rows);
    }
    for (Index key = 0; key < op.keys; key += GROUP)
        for (Index c = 0; c < op.width; c += WIDTH) {
            const Index keys = smaller(GROUP, op.keys - key), columns = smaller(WIDTH, op.width - c);
            copy_transposed<true>(v.row(key) + c, v.stride, keys, columns, rows, GROUP);
            pack_panel(s.values, key / GROUP, c, rows);
        }
}

void attend(const Scratch& s, Index pair, Index start, Index count) {
    const PackedAttention& op = s.op;
    const Matrix whole = head_of(op.out, op, pair), out{whole.row(start), whole.stride};
    const auto rescale = [&](Index r, Vec by) {
        each_vector(op.width, [=](Index c, Index n) { store(out.row(r) + c, load(out.row(r) + c, n) * by, n); });
    };
    copy_rows(head_of(op.q, op, pair), start, count, op.width, LOG2_E / __builtin_sqrtf(op.width), s.queries->words);
    s.queries->convert(s.keys, 0, count, op.width);
    Vec top[BLOCK], total[BLOCK];
    for (Index r = 0; r < count; ++r) top[r] = splat(-HUGE_FLOAT), total[r] = Vec{};

    for (Index key = 0; key < op.keys; key += GROUP) {
        const Index keys = smaller(GROUP, op.keys - key), last = padded(keys) - LANES;
        const auto real = lane_numbers() < float(keys - last);
        apply(s.keys, 0, key, divide_up(keys, WIDTH) * WIDTH, count, *s.queries, {}, {s.weights->words, GROUP});
        for (Index few = 0; few < count; few += FEW) {
            const Index end = smaller(few + FEW, count);
            for (Index r = few; r < end; ++r) {
                float* row = s.weights->row(r);
                store(row + last, real ? load(row + last) : splat(-HUGE_FLOAT));
                Vec highest = top[r];
                for (Index c = 0; c <= last; c += LANES) highest = max(highest, load(row + c));
                highest = max_lanes(highest);
                if (key) {
                    const Vec shrink = exp2(top[r] - highest);
                    rescale(r, shrink), total[r] *= shrink;
                }
                top[r] = highest;
            }
            for (Index r = few; r < end; ++r) {
                float* row = s.weights->row(r);
                Vec sum = total[r];
                for (Index c = 0; c <= last; c += LANES) {
                    const Vec weight = exp2(load(row + c) - top[r]);
                    store(row + c, weight), sum += weight;
                }
                total[r] = sum;
            }
            s.weights->convert(s.values, few, end - few, keys);
        }
        apply(s.values, key / GROUP, 0, op.width, count, *s.weights, key ? out : Matrix{}, out);
    }
    for (Index r = 0; r < count; ++r) rescale(r, 1.f / sum_lanes(total[r]));
}

}  // namespace

void packed_attention(const PackedAttention& op, int threads) {
    // Each span of a head's queries packs the head again, so there are no more than the threads need.
    const Index pairs = op.batch * op.heads, blocks = divide_up(op.queries, BLOCK);
    const Index spans = smaller(blocks, divide_up(3 * (threads - 1) + 1, pairs)), each = room<Scratch>(op);
    const Reused memory(Reused::ROWS, threads * each);
    parallel_for(pairs * spans, threads, [&](Index job, int worker) {
        const Scratch scratch{op, {memory.data + worker * each}};
        const Index pair = job / spans, span = job % spans;
        pack_head(scratch, pair);
        for (Index block = span * blocks / spans; block < (span + 1) * blocks / spans; ++block) {
            const Index start = block * op.queries / blocks;
            attend(scratch, pair, start, (block + 1) * op.queries / blocks - start);
        }
    });
}

}  // namespace foveal::FOVEAL_ISA
