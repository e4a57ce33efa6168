"""A k-d tree of measurements, from which a query reads near rows singly and far regions as summaries."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from foveal.ops.kriging.reference import BRANCHING, FAR, Geometry
from foveal.ops.tree.geometry import in_groups, kd_order

COUNT, SIZE, VARIANCE, VALUE, FEATURES = range(5)  # The columns of `contents`. A size is a mean squared radius.


class Tree(NamedTuple):
    """The empty nodes come first, then the leaves, then each level above them."""

    geometry: Geometry
    contents: Float[Tensor, "nodes columns"]
    leaves: Int[Tensor, " rows"]  # Each row's place among the leaves.
    radius: float  # Of all rows, around the origin; but at least a few gaps.

    def leaf(self, rows: Tensor) -> tuple[Float[Tensor, "m axes"], Float[Tensor, "m columns"]]:
        """The places and the contents of these rows."""
        nodes = BRANCHING + self.leaves[rows]
        return self.geometry.centres[nodes], self.contents[nodes]


def leaf_order(coords: Float[Tensor, "n axes"]) -> Int[Tensor, " n"]:
    return kd_order(coords[None], None, BRANCHING)[0]


def _siblings(x: Tensor, count: int = BRANCHING) -> Tensor:
    return in_groups(x[None], count)[0]


@torch.no_grad()
def build(coords: Float[Tensor, "n axes"], values: Tensor, features: Tensor, order: Tensor, most_read: int) -> Tree:
    coords, contents = coords[order], F.pad(torch.cat([values[:, None], features], 1)[order], (VALUE, 0))
    contents[:, COUNT], numbers = 1, torch.arange(len(order), device=order.device)
    level = coords, torch.zeros_like(values), 0 * numbers, torch.stack([numbers, numbers + 1], 1), contents
    levels, first = [[x.new_zeros(BRANCHING, *x.shape[1:]) for x in level]], BRANCHING
    while True:
        centres, _, _, spans, contents = grouped = list(map(_siblings, level))
        levels.append([x.flatten(0, 1) for x in grouped])
        if len(level[0]) <= most_read:
            break
        counts = contents[..., COUNT].sum(1, keepdim=True)
        shares = (contents[..., COUNT] / counts)[..., None]
        centre, summary = (centres * shares).sum(1), (contents * shares).sum(1)
        apart = (centres - centre[:, None]).to(values), (contents - summary[:, None])[..., VALUE, None]
        summary[:, COUNT] = counts[:, 0]
        summary[:, SIZE:VALUE] += torch.stack([(x.square() * shares).sum((1, 2)) for x in apart], 1)
        span = BRANCHING ** (len(levels) - 1)
        radii = (coords - centre.repeat_interleave(span, 0)[: len(coords)]).to(values).norm(dim=1)
        spans, children = torch.stack([spans[:, 0, 0], spans[..., 1].amax(1)], 1), numbers[: len(centre)] * BRANCHING
        level = centre, _siblings(radii, span).amax(1), first + children, spans, summary
        first += BRANCHING * len(centre)
    centres, radii, children, spans, contents = (torch.cat(parts) for parts in zip(*levels, strict=True))
    top = F.pad(first + numbers[: len(level[0])], (0, min(most_read, len(order)) - len(level[0])))
    centres, rounds = centres.masked_fill_(contents[:, COUNT, None] == 0, FAR), (len(levels) + 2) * (len(levels) > 2)
    radius = max(8.0, float(coords.norm(dim=1).max()))
    return Tree(Geometry(centres, radii, children, spans, top, rounds), contents, order.argsort(), radius)
