"""Tree attention: the choice of backend."""

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.ops.backend import kernel_chosen
from foveal.ops.tree import cpu, reference
from foveal.ops.tree.reference import Nearness, Reading, Tree


def runs_on_kernel(queries: Tensor, tree: Tree) -> bool:
    odd_one = queries if tree.table.dtype == torch.float32 else tree.table  # They are on one device.
    if tree.boxes is not None and tree.boxes.dtype != torch.float32:
        odd_one = tree.boxes
    return kernel_chosen(odd_one, torch.float32) and queries.numel() > 0 and tree.layout.length > 0


def tree_attention(
    queries: Float[Tensor, "b m dim"],
    tree: Tree,
    num_heads: int,
    near: Nearness | None = None,
    noise: Tensor | None = None,
) -> Reading:
    """Walk down the tree with each projected query, and attend to the nodes beside its path."""
    if not runs_on_kernel(queries, tree):
        return reference.tree_attention(queries, tree, num_heads, near, noise)
    geometry = (None, None, None) if near is None else (tree.boxes, *near)
    return Reading(*cpu.forward(queries, tree.table, tree.valid, *geometry, noise, (*tree.layout, num_heads)))
