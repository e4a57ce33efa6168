"""Tree attention: the choice of backend."""

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.ops.backend import should_use_kernel
from foveal.ops.tree import cpu, reference
from foveal.ops.tree.reference import QueryGeometry, Tree, TreeOutput


def runs_on_kernel(queries: Tensor, tree: Tree) -> bool:
    to_check = queries if tree.table.dtype == torch.float32 else tree.table  # They are on one device.
    if tree.boxes is not None and tree.boxes.dtype != torch.float32:
        to_check = tree.boxes
    return should_use_kernel(to_check, torch.float32) and queries.numel() > 0 and tree.layout.length > 0


def tree_attention(
    queries: Float[Tensor, "b m dim"],
    tree: Tree,
    num_heads: int,
    geometry: QueryGeometry | None = None,
    noise: Tensor | None = None,
) -> TreeOutput:
    """Walk down the tree with each projected query, and attend to the nodes beside its path."""
    if not runs_on_kernel(queries, tree):
        return reference.tree_attention(queries, tree, num_heads, geometry, noise)
    bias_inputs = (None, None, None) if geometry is None else (tree.boxes, *geometry)
    return TreeOutput(*cpu.forward(queries, tree.table, tree.valid, *bias_inputs, noise, (*tree.layout, num_heads)))
