"""The fused MLP with a LayerNorm that has no parameters: they are folded into the first linear layer."""

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from foveal.ops.fused_mlp.reference import fused_mlp


def frozen_mlp(
    x: Float[Tensor, "*rows d_in"],
    first: Float[Tensor, "middle d_in"],
    first_bias: Float[Tensor, " middle"],
    second: Float[Tensor, "d_out middle"] | None,
    second_bias: Float[Tensor, " d_out"] | None,
    residual: Float[Tensor, "*rows d_out"] | None,
    eps: float | None,
) -> Float[Tensor, "*rows d_out"]:
    """residual + second(gelu(first(layer_norm(x)))). With no `eps`, there is no norm."""
    x = x if eps is None else F.layer_norm(x, x.shape[-1:], eps=eps)
    return fused_mlp(x, None, None, first, first_bias, second, second_bias, residual, 0.0)
