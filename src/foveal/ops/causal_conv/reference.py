"""Mamba's convolution in plain PyTorch: the specification of its kernel."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor


def causal_conv(x: Float[Tensor, "b l e"], weight: Float[Tensor, "e k"], bias: Tensor) -> Float[Tensor, "b l e"]:
    """SiLU of each channel's weighted sum over its last k tokens, with zeros before the start."""
    padded, length = torch.cat([x.new_zeros(x.shape[0], weight.shape[1] - 1, x.shape[2]), x], 1), x.shape[1]
    for tap, weights in enumerate(weight.unbind(1)):
        bias = bias.addcmul(padded[:, tap : tap + length], weights)
    return F.silu(bias)
