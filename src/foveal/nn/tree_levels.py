"""The nodes of a tree, from its leaves up: the summaries, those that new tokens change, and their table."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.nn.fused import project
from foveal.nn.padding import zero_padding
from foveal.nn.sublayers import FeedForward, SelfAttention, Sizes
from foveal.nn.tree_memory import Nodes, blank_tree
from foveal.ops.backend import autocast_dtype
from foveal.ops.tree.geometry import in_groups
from foveal.ops.tree.layout import Layout
from foveal.ops.tree.reference import Tree

Aggregation = Literal["learned", "mean"]

_CHUNK = 4096  # Nodes at a time, so that intermediate results stay in cache however long the context is.
_INIT_SCALE = 0.1


class Aggregator(nn.Module):
    """A parent is the mean of its valid children, after one Transformer layer over them alone if it is learned.

    That layer starts close to the identity. A node's score then starts as the mean of its leaves' scores, so the
    policy has something to go by from the first step.
    """

    def __init__(self, dim: int, num_heads: int, branching: int, kind: Aggregation, *, detach: bool) -> None:
        super().__init__()
        self.branching, self.learned, self.detach = branching, kind == "learned", detach
        if self.learned:
            sizes = Sizes(dim, num_heads, mlp_ratio=2.0)
            self.attn, self.ffn = SelfAttention(sizes), FeedForward(sizes)
            with torch.no_grad():
                self.attn.proj.weight.mul_(_INIT_SCALE)
                self.ffn.fc2.weight.mul_(_INIT_SCALE)

    def forward(self, children: Nodes) -> Nodes:
        vectors, valid = children
        (batch, count, dim), size = vectors.shape, self.branching
        if valid is None and count % size:
            valid = vectors.new_ones(batch, count, dtype=torch.bool)
        groups = in_groups(vectors.detach() if self.detach else vectors, size).flatten(0, 1)
        real = None if valid is None else in_groups(valid, size).flatten(0, 1)
        if groups.device.type == "cpu" and not torch.compiler.is_compiling():
            parts = groups.split(max(1, _CHUNK // size))
            masks = [None] * len(parts) if real is None else real.split([len(part) for part in parts])
            parents = torch.cat([self._parents(*pair) for pair in zip(parts, masks, strict=True)])
        else:
            parents = self._parents(groups, real)
        shape = batch, -(-count // size)
        return Nodes(parents.view(*shape, dim), None if children.valid is None else real.any(1).view(shape))  # type: ignore[union-attr]

    def _parents(self, x: Float[Tensor, "g size dim"], real: Bool[Tensor, "g size"] | None) -> Float[Tensor, "g dim"]:
        x = self.ffn(self.attn(x, real)).to(x.dtype) if self.learned else x
        return x.mean(1) if real is None else (x * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1)


class Level(NamedTuple):
    start: int  # The first node that is given, which is the first of its siblings.
    nodes: Nodes


def _cut(nodes: Nodes, start: int, end: int) -> Nodes:
    """A copy, so that a few nodes do not keep a whole level alive."""
    return Nodes(*(None if x is None else x[:, start:end].detach().clone() for x in nodes))  # type: ignore[arg-type]


def _joined(old: Nodes, new: Nodes) -> Nodes:
    vectors = torch.cat([old.vectors, new.vectors], 1)
    if new.valid is None:
        return Nodes(vectors, None)
    known = new.valid.new_ones(old.vectors.shape[:2]) if old.valid is None else old.valid
    return Nodes(vectors, torch.cat([known, new.valid], 1))


def grow(
    aggregate: Aggregator, tokens: Nodes, before: int = 0, waiting: Sequence[Nodes] = ()
) -> tuple[list[Level], list[Nodes]]:
    """The nodes that change when `tokens` follow `before` others, and the nodes that then wait for siblings.

    As in a counter of base b, the nodes that wait on each level are as many as a digit of the length.
    """
    size, after = aggregate.branching, before + tokens.vectors.shape[1]
    levels: list[Level] = []
    nodes, now_waiting = tokens, []
    while True:
        span = size ** len(levels)
        start, finished = before // span // size * size, after // span
        if len(levels) < len(waiting):
            nodes = _joined(waiting[len(levels)], nodes)
        levels.append(Level(start, nodes))
        if finished:
            now_waiting.append(_cut(nodes, finished // size * size - start, finished - start))
        if after < span * size:
            # A root is read by no one, but a finished one waits to become a child.
            return levels[:-1] if after == span > 1 else levels, now_waiting
        nodes = aggregate(nodes)


def keys_values(nodes: Nodes, kv: nn.Module) -> Float[Tensor, "b n two_dims"]:
    return zero_padding(project(nodes.vectors, kv), nodes.valid)


def filled_table(layout: Layout, levels: Sequence[Level], kv: nn.Module) -> Tree:
    """Written in place, a chunk at a time, so it passes no gradient."""
    leaves, mask = levels[0].nodes
    like = leaves.new_empty(0, dtype=autocast_dtype(leaves))
    tree = blank_tree(layout, len(leaves), 2 * leaves.shape[2], like, masked=mask is not None)
    for offset, (_, (vectors, valid)) in zip(layout.offsets(), levels, strict=False):
        for start in range(0, vectors.shape[1], _CHUNK):
            part = slice(start, min(start + _CHUNK, vectors.shape[1]))
            nodes = Nodes(vectors[:, part], None if valid is None else valid[:, part])
            tree.table[:, offset + start : offset + part.stop] = keys_values(nodes, kv)
        if tree.valid is not None and valid is not None:
            tree.valid[:, offset : offset + valid.shape[1]] = valid
    return tree


def joined_table(layout: Layout, levels: Sequence[Level], kv: nn.Module) -> Tree:
    """`filled_table` without in-place writes, for gradients and for tracing."""
    offsets, vectors, valid = layout.offsets(), [], []
    for level, (_, nodes) in enumerate(levels):
        start, end = offsets[level], offsets[level + 1]
        missing = end - start - nodes.vectors.shape[1]
        vectors.append(F.pad(nodes.vectors, (0, 0, 0, missing)) if missing else nodes.vectors)
        valid += [] if nodes.valid is None else [F.pad(nodes.valid, (0, missing))]
    return Tree(layout, project(torch.cat(vectors, 1), kv), torch.cat(valid, 1) if valid else None)
