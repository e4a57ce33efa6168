"""Random calls of every CPU kernel, each beside the reference that it must agree with."""

import math
import random
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from foveal.models.kriging import tree as kriging_trees
from foveal.nn.heads import join_heads, split_heads
from foveal.ops import kriging, packed
from foveal.ops.bidirectional import attention, bidirectional_attention
from foveal.ops.causal_conv import causal_conv
from foveal.ops.decayed import decayed_attention
from foveal.ops.fused_mlp import cpu as map_cpu
from foveal.ops.fused_mlp.reference import fused_mlp
from foveal.ops.gated_norm import gated_norm
from foveal.ops.packed import reference as packed_reference
from foveal.ops.packed.frozen import Frozen, frozen_mlp, pack_transposed
from foveal.ops.packed.reference import Weights
from foveal.ops.scan import scan
from foveal.ops.tree import cpu as tree_cpu
from foveal.ops.tree import tree_attention
from foveal.ops.tree.layout import Layout
from foveal.ops.tree.reference import QueryGeometry, Tree

EDGES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 49, 63, 64, 65, 95, 96, 97, 143, 144, 145, 385]


class Case(NamedTuple):
    """The first input and the first result have an axis of samples, which must not affect one another."""

    op: object
    inputs: list
    reference: object = None  # By default `op`, under the reference backend.
    constant: tuple = ()  # The inputs that get no gradient.
    takes_empty: bool = True  # If not, its layer keeps empty inputs from it.


class Draw(random.Random):
    def __init__(self, seed, *, empty=False):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.empty = empty

    def size(self, most):
        """Often one to either side of a vector or a tile."""
        return self.choice([x for x in EDGES if x <= most]) if self.flip(0.6) else self.randint(1, most)

    def count(self, most):
        """A size that may be 0."""
        return 0 if self.empty and self.flip() else self.size(most)

    def flip(self, chance=0.5):
        return self.random() < chance

    def maybe(self, x):
        return x if self.flip() else None

    def mask(self, *shape):
        return self.maybe(torch.rand(shape) < self.choice([0.0, 0.05, 0.5, 0.95, 1.0]))


def relaid(x, draw):
    """Another layout, which ends where its memory ends. What lies in its gaps is NaN or true."""
    how = draw.choice(["dense", "dense", "permuted", "spaced", "strided", "shifted", "misaligned", "broadcast"])
    if x is None or not x.numel() or how == "dense":
        return x
    if how == "broadcast":
        return x.narrow(draw.randrange(x.ndim), 0, 1).clone().expand(x.shape)
    if how == "misaligned":
        # torch cannot make such a view, but it reads one from a buffer.
        raw = torch.empty(1 + x.nbytes, dtype=torch.uint8).numpy()
        return torch.frombuffer(raw, dtype=x.dtype, offset=1).view(x.shape).copy_(x)
    axes = draw.sample(range(x.ndim), x.ndim) if how == "permuted" else range(x.ndim)
    strides, step = [0] * x.ndim, 1 + (how == "strided")
    for axis in reversed(axes):
        strides[axis], step = step, step * x.shape[axis] + (how == "spaced") * draw.randint(0, 5)
    start = draw.randint(1, 7) if how == "shifted" else 0
    end = start + 1 + sum((size - 1) * stride for size, stride in zip(x.shape, strides, strict=True))
    memory = torch.full((end,), math.nan if x.is_floating_point() else 1, dtype=x.dtype)
    return memory.as_strided(x.shape, strides, start).copy_(x)


def _attention(both, draw):
    batch, heads, width, tokens = draw.count(3), draw.size(3), draw.size(70), draw.count(draw.choice([70, 900]))
    dtype, latents = draw.choice([torch.float32, torch.float32, torch.bfloat16]), draw.count(70)
    inputs = [torch.randn(batch, heads, rows, width).to(dtype) for rows in (latents, latents, tokens, tokens)]
    if draw.choice([False, False, True]) and dtype == torch.float32:
        inputs[0] *= 16  # Such scores take the kernel's other path. In bfloat16 their gradients are mostly rounding.
    mask = draw.mask(batch, tokens)
    return Case(bidirectional_attention, [*inputs, mask]) if both else Case(attention, [inputs[0], *inputs[2:], mask])


def _linear(rows, columns):
    return [torch.randn(rows, columns) / columns**0.5, torch.randn(rows)]


def _fused_mlp(draw):
    heavy = draw.flip(0.3)  # Then the threads share out the channels.
    width, middle = (draw.randint(230, 1100), draw.randint(290, 330)) if heavy else (draw.size(70), draw.size(200))
    rows, out = (draw.count(3), draw.count(70)), draw.size(70)
    norm = list(torch.randn(2, width)) if width > 3 and draw.flip() else [None] * 2
    second = draw.maybe(_linear(out, middle)) or [None] * 2
    residual = draw.maybe(torch.randn(*rows, middle if second[0] is None else out))
    inputs = [torch.randn(*rows, width), *norm, *_linear(middle, width), *second, residual]
    return Case(lambda *x: map_cpu.forward(*x, 0.01), inputs, lambda *x: fused_mlp(*x, 0.01), takes_empty=False)


def packed_weights(draw, *widths):
    norm = list(torch.randn(2, widths[0])) if widths[0] > 3 and draw.flip() else [None] * 2
    second = _linear(widths[2], widths[1]) if len(widths) > 2 else [None] * 2
    return Weights(*norm, *_linear(widths[1], widths[0]), *second, draw.maybe(torch.randn(widths[-1])))


def _frozen_mlp(draw):
    widths = [draw.size(draw.choice([70, 800])) for _ in range(draw.choice([2, 3]))]
    rows, precision = (draw.count(3), draw.count(110)), draw.choice(["fp32", "int16"])

    def kernel(x, residual, *given):
        weights = Weights(*given)
        layers = packed.pack(weights, precision, eps=0.01), pack_transposed(weights, precision, 0.01)
        return frozen_mlp(Frozen(weights, 0.01, *layers), x, residual)

    def plain(x, residual, *given):
        return packed_reference.mlp(x, Weights(*given), "fp32", eps=0.01) + (0 if residual is None else residual)

    inputs = [torch.randn(*rows, widths[0]), draw.maybe(torch.randn(*rows, widths[-1])), *packed_weights(draw, *widths)]
    return Case(kernel, inputs, plain, constant=range(2, 9), takes_empty=False)


def _rotated(draw):
    pairs, start, batch, length = draw.size(24), draw.size(9) - 1, draw.count(3), draw.count(70)
    weights = packed_weights(draw, width := draw.size(40), start + 4 * pairs + draw.size(9) - 1)

    def kernel(x, table):
        return packed.rotated(packed.pack(weights, "fp32", eps=0.01), x, table.contiguous(), start)

    def plain(x, table):
        y = packed_reference.mlp(x, Weights(*(w if w is None else w.to(x) for w in weights)), "fp32", eps=0.01)
        both = y[..., start : start + 4 * pairs].unflatten(2, (2, pairs, 2))
        cos, sin = table.unflatten(3, (pairs, 2)).split(1, 2)
        both.copy_(both * cos + both.flip(4) * sin)
        return y

    inputs = [torch.randn(batch, length, width), torch.randn(batch, length, 2, 2 * pairs)]
    return Case(kernel, inputs, plain, constant=(0, 1), takes_empty=False)


def _retrieve(draw):
    coords, count = 10 * torch.randn(draw.size(900), draw.size(3)), draw.count(20)
    tree = kriging_trees.build(coords, coords[:, 0], coords[:, :0], kriging_trees.leaf_order(coords), draw.size(70))
    holes = draw.maybe([torch.randint(len(coords), (count,)), 3 * torch.randn(count, coords.shape[1] + 1)])

    def read(queries, *holes):
        return tree.contents[kriging.retrieve(tree.geometry, queries, kriging.Holes(*holes) if holes else None)].sum(1)

    return Case(read, [10 * torch.randn(count, coords.shape[1]), *(holes or ())], constant=(0, 2))


def _kriging(draw):
    count, scales, read = draw.count(35), draw.size(3), draw.size(50)
    shapes = (scales, read, 1 + draw.size(4)), (read, 2 + draw.size(4)), (scales, 2)
    return Case(kriging.solve, [0.2 + 0.8 * torch.rand(count, *shape) for shape in shapes])


def _refine(draw):
    shape = draw.count(3), draw.size(40), draw.size(9), 3 + draw.size(40)

    def plain(x, weights):
        y = x
        for stage, (gain, shift, bias, *taps) in enumerate(weights.chunk(2)):
            y = F.layer_norm(F.gelu(y) if stage else y, shape[3:], gain, shift, (0.01, 0.1)[stage]).permute(0, 3, 1, 2)
            y = F.conv2d(y, torch.stack(taps, 1).view(-1, 1, 3, 3), bias, padding=1, groups=shape[3]).permute(
                0, 2, 3, 1
            )
        return x + y

    def kernel(x, weights):
        return packed.refine(x, weights.contiguous().view(2, 12, -1), (0.01, 0.1))

    return Case(kernel, [torch.randn(shape), torch.randn(24, shape[3]) / 2], plain, constant=(0, 1), takes_empty=False)


def _block(draw):
    batch, heads, both, lengths = draw.count(3), draw.size(3), draw.flip(), (draw.size(150), draw.size(1200))
    width, dims = heads * draw.size(20), (draw.size(40), draw.size(40))
    sizes = [(dims[0], (1 + both) * width), (width, dims[0]), (dims[0], draw.size(50), dims[0]), (dims[1], 2 * width)]
    sizes += [(width, dims[1]), (dims[1], draw.size(50), dims[1])] * both
    layers = [packed_weights(draw, *own) for own in sizes]

    def kernel(latents, tokens, mask):
        found = packed.block([packed.pack(x, "fp32", eps=0.01) for x in layers], heads, latents, tokens, mask)
        return found[: 1 + both]

    def plain(latents, tokens, mask):
        def run(index, x):
            weights = Weights(*(w if w is None else w.to(x) for w in layers[index]))
            return packed_reference.mlp(x, weights, "fp32", eps=0.01)

        parts = *split_heads(run(0, latents), 1 + both, heads), *split_heads(run(3, tokens), 2, heads)
        updates = bidirectional_attention(*parts, mask) if both else [attention(*parts, mask)]
        sides = [x + run(i, join_heads(y)) for i, x, y in zip((1, 4), (latents, tokens), updates, strict=False)]
        return [x + run(i, x) for i, x in zip((2, 5), sides, strict=False)]

    inputs = [torch.randn(batch, *own) for own in zip(lengths, dims, strict=True)]
    return Case(kernel, [*inputs, draw.mask(batch, lengths[1])], plain, constant=(0, 1), takes_empty=False)


def _tree_inputs(draw):
    batch, count, heads, length = draw.count(2), draw.count(70), draw.size(5), draw.count(draw.choice([20, 700]))
    width = draw.choice([draw.size(20), 4, 8, 16, 32, 64, 128 // heads])
    layout = Layout.fitting(length, length + draw.choice([0, 1, 50]), draw.choice([2, 2, 3, 5, 8, 17]))
    rows, dim = layout.offsets()[-1], heads * width
    return layout, heads, [torch.randn(batch, count, dim), torch.randn(batch, rows, 2 * dim), draw.mask(batch, rows)]


def _tree(draw):
    layout, heads, inputs = _tree_inputs(draw)
    (batch, count, _), axes, steps = inputs[0].shape, draw.size(3), len(layout.sizes()) - 1
    near = [
        torch.randn(batch, layout.offsets()[-1], 2 * axes + 1),
        torch.randn(batch, count, axes),
        torch.randn(3, heads),
    ]
    noise = draw.maybe(0.1 + torch.rand(batch, steps, layout.branching, count))
    taken = []

    def walk(queries, table, valid, boxes, points, slopes, noise):
        if taken:  # Rounding decides a near tie, so the reference is all but made to go the kernel's way.
            nudge = 1 + 1e-3 * torch.nn.functional.one_hot(taken[0], layout.branching).mT
            noise = nudge if noise is None else noise * nudge
        near = None if points is None else QueryGeometry(points.contiguous(), slopes.contiguous())
        reading = tree_attention(queries, Tree(layout, table, valid, boxes), heads, near, noise)
        taken.append(reading.path)
        return reading.out, reading.scores.clamp(min=-50), reading.log_sum

    return Case(walk, [*inputs, *(draw.maybe(near) or [None] * 3), noise], constant=(6,))


def _tree_layer(draw):
    layout, heads, inputs = _tree_inputs(draw)
    dim = inputs[0].shape[2]

    def kernel(queries, table, valid, *maps):
        return tree_cpu.fused_layer(queries, Tree(layout, table, valid), heads, *maps)

    def plain(queries, table, valid, first, last, bias):
        return tree_attention(queries @ first.T, Tree(layout, table, valid), heads).out @ last.T + bias

    maps = _linear(dim, dim)[0], *_linear(dim, dim)
    return Case(kernel, [*inputs, *maps], plain, constant=tuple(range(6)), takes_empty=False)


def _scan(draw):
    batch, length, channels, states = draw.count(3), draw.count(70), draw.count(100), draw.count(20)
    u, B, C = (torch.randn(batch, length, width) for width in (channels, states, states))
    scale, state = draw.maybe(0.5), draw.maybe(torch.randn(batch, channels, states))
    delta = torch.rand_like(u) if scale is None else 3 * torch.randn_like(u)
    A = -torch.rand(channels, states) * draw.choice([0.01, 0.3, 5, 200])  # One for each form of the exponential.
    return Case(partial(scan, scale=scale), [u, delta, A, B, C, state])


def _causal_conv(draw):
    x = 3 * torch.randn(draw.count(4), draw.count(70), draw.count(70))
    return Case(causal_conv, [x, torch.randn(x.shape[2], draw.size(9)), torch.randn(x.shape[2])])


def _gated_norm(draw):
    group = 1 + draw.size(48)
    shape = draw.count(3), draw.count(70), group * draw.size(4)
    skipped = draw.maybe([torch.randn(shape), torch.randn(shape[2])]) or [None] * 2
    inputs = [torch.randn(shape) + 3, 3 * torch.randn(shape), *skipped]
    return Case(lambda y, z, u, skip: gated_norm(y, z, u=u, skip=skip, group=group), inputs)


def _decayed(draw):
    batch, heads, queries, width = draw.count(2), draw.size(3), draw.count(150), draw.size(40)
    keys, causal = max(1, queries + draw.choice([0, 0, 1, 70])), draw.flip()
    inputs = [torch.randn(batch, heads, rows, width) for rows in (queries, keys, keys)]
    clock = draw.maybe((0.01 + 0.1 * torch.rand(batch, heads, keys)).cumsum(2))
    lengths = draw.maybe(torch.randint(1, keys + 1, (batch,)))
    return Case(lambda *x: decayed_attention(*x[:4], lengths=x[4], causal=causal), [*inputs, clock, lengths])


CASES = {
    "bidirectional": partial(_attention, True),
    "one-sided": partial(_attention, False),
    "fused_mlp": _fused_mlp,
    "frozen_mlp": _frozen_mlp,
    "block": _block,
    "rotated": _rotated,
    "refine": _refine,
    "retrieve": _retrieve,
    "kriging": _kriging,
    "tree": _tree,
    "tree_layer": _tree_layer,
    "scan": _scan,
    "causal_conv": _causal_conv,
    "gated_norm": _gated_norm,
    "decayed": _decayed,
}


def results(op, inputs, constant, seed, *, lay_out=False):
    """The outputs, and then the gradients. With `lay_out`, the cotangents are in any layout but a broadcast one."""
    inputs = [x if x is None else x.detach() for x in inputs]
    wanted = [x.requires_grad_() for i, x in enumerate(inputs) if is_real(x) and i not in constant]
    outputs = op(*inputs)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    generator, draw, cotangents = torch.Generator().manual_seed(seed), random.Random(seed), []
    for y in outputs:
        exact = (torch.randint(-32, 33, y.shape, generator=generator) / 16).to(y.dtype)
        other = relaid(exact, draw) if lay_out else exact
        cotangents.append(other if torch.equal(other, exact) else exact)
    pairs = [(y, g) for y, g in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if pairs:
        ys, gs = zip(*pairs, strict=True)
        outputs += torch.autograd.grad(ys, wanted, gs, allow_unused=True, materialize_grads=True)
    return [x.detach() for x in outputs]


def is_real(x):
    return x is not None and x.is_floating_point()
