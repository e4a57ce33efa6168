"""The fused MLP in plain PyTorch: LayerNorm, one or two linear layers, and a residual."""

import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor


def fused_mlp(
    x: Float[Tensor, "*rows d_in"],
    norm_weight: Float[Tensor, " d_in"] | None,
    norm_bias: Float[Tensor, " d_in"] | None,
    first: Float[Tensor, "middle d_in"],
    first_bias: Float[Tensor, " middle"],
    second: Float[Tensor, "d_out middle"] | None,
    second_bias: Float[Tensor, " d_out"] | None,
    residual: Float[Tensor, "*rows d_out"] | None,
    eps: float,
) -> Float[Tensor, "*rows d_out"]:
    """residual + second(gelu(first(norm(x)))). Only the first layer is required; the GELU goes with the second."""
    if norm_weight is not None:
        x = F.layer_norm(x, norm_weight.shape, norm_weight, norm_bias, eps)
    x = F.linear(x, first, first_bias)
    if second is not None:
        x = F.linear(F.gelu(x), second, second_bias)
    return x if residual is None else residual + x
