"""The two costly steps of kriging on a tree. `reference` specifies them."""

from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from foveal.ops import native
from foveal.ops.backend import can_use_kernel
from foveal.ops.kriging import reference
from foveal.ops.kriging.reference import Geometry, Holes


def retrieve(tree: Geometry, queries: Float[Tensor, "m axes"], holes: Holes | None = None) -> Int[Tensor, "m read"]:
    """The nodes that each query reads, in any order, with 0 for none. Of equally near ones, either may be kept."""
    if not (can_use_kernel(tree.centres, torch.float32) and can_use_kernel(queries, torch.float32) and len(queries)):
        return reference.retrieve(tree, queries, holes)
    found = tree.top.new_empty(len(queries), len(tree.top))
    native.call("retrieve", [*tree[:5], *native.contiguous(queries, *(holes or (None, None))), found], tree.rounds)
    return found


def solve(points: Tensor, nodes: Tensor, settings: Tensor) -> Float[Tensor, "m k"]:
    if can_use_kernel(points, torch.float32) and len(points):
        return _Solve.apply(*native.contiguous(points, nodes, settings))
    return reference.solve(points, nodes, settings)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        native.call("kriging", [*inputs, solved := inputs[1].new_empty(inputs[1].shape[:2])])
        return solved

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        grads = tuple(map(torch.empty_like, inputs := ctx.saved_tensors))
        native.call("kriging_backward", [*inputs, grad.contiguous(), *grads])
        return grads
