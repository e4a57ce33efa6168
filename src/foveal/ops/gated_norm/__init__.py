"""The norm and gate that follow a scan or retention: precision and the choice of backend."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.ops.backend import can_use_kernel
from foveal.ops.gated_norm import cpu, reference


def gated_norm(
    y: Float[Tensor, "b l e"],
    z: Float[Tensor, "b l e"],
    *,
    group: int,
    u: Float[Tensor, "b l e"] | None = None,
    skip: Tensor | None = None,
) -> Float[Tensor, "b l e"]:
    """Computed in the type of `y`, which is at least float32. The result has the type of `z`."""
    others = (x if x is None or x.dtype == y.dtype else x.to(y.dtype) for x in (z, u, skip))
    run: Any = cpu.forward if can_use_kernel(y, torch.float32) and y.numel() else reference.gated_norm
    return run(y, *others, group).to(z.dtype)
