"""The gated group norm in plain PyTorch: the specification of its kernel."""

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

EPS = 1e-6


def gated_norm(
    y: Float[Tensor, "b l e"], z: Float[Tensor, "b l e"], u: Tensor | None, skip: Tensor | None, group: int
) -> Float[Tensor, "b l e"]:
    """(y over its root mean square in each run of `group` channels, plus skip * u) times silu(z)."""
    groups = y.unflatten(-1, (y.shape[-1] // group, group))
    normed = (groups * (groups.square().mean(-1, keepdim=True) + EPS).rsqrt()).flatten(-2)
    return (normed if u is None or skip is None else normed.addcmul(u, skip)) * F.silu(z)
