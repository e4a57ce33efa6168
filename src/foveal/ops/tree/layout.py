"""Where each node of an implicit tree lies in one flat table. csrc/module.cpp does the same arithmetic."""

from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor


def level_sizes(length: int, branching: int) -> list[int]:
    """Nodes on each level, from the leaves up to the root's children. The root is never read."""
    sizes = [length]
    while sizes[-1] > branching > 1:
        sizes.append(-(-sizes[-1] // branching))
    return sizes


class Layout(NamedTuple):
    """Levels follow one another from the leaves up, each in whole groups of siblings, with room for `capacity` leaves.

    Node j has the children j·b to j·b + b - 1. Only the root and the nodes on the right edge can have fewer. It has no
    properties, since torch 2.9 cannot compile those of a named tuple.
    """

    length: int
    capacity: int
    branching: int

    @classmethod
    def fitting(cls, length: int, capacity: int, branching: int) -> "Layout":
        return cls(length, max(1, capacity), min(branching, max(2, capacity)))

    def sizes(self) -> list[int]:
        return level_sizes(self.length, self.branching)

    def offsets(self) -> list[int]:
        """The first row of each level, and then the number of rows."""
        offsets = [0]
        for size in level_sizes(self.capacity, self.branching):
            offsets.append(offsets[-1] + size + -size % self.branching)
        return offsets

    def most_read(self) -> int:
        """The most nodes that one query attends to."""
        sizes = self.sizes()
        return (self.branching - 1) * (len(sizes) - 1) + sizes[-1]

    def children(self, path: Int[Tensor, "b steps m"]) -> Int[Tensor, "b levels branching m"]:
        """The nodes that each query visits, from the top down, numbered within their levels."""
        parents = [path.new_zeros(path.shape[0], path.shape[2])]
        for choice in path.unbind(1):
            parents.append(parents[-1] * self.branching + choice)
        each = torch.arange(self.branching, device=path.device)[:, None]
        return torch.stack(parents, 1)[:, :, None] * self.branching + each

    def rows(self, path: Int[Tensor, "b steps m"]) -> Int[Tensor, "b levels branching m"]:
        """The same nodes as rows of the table."""
        visited = self.children(path).unbind(1)
        return torch.stack(
            [x + first for x, first in zip(visited, self.offsets()[: len(visited)][::-1], strict=True)], 1
        )
