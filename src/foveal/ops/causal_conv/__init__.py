"""Mamba's short convolution: precision and the choice of backend."""

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.ops.backend import can_use_kernel, upcast
from foveal.ops.causal_conv import cpu, reference


def causal_conv(x: Float[Tensor, "b l e"], weight: Float[Tensor, "e k"], bias: Tensor) -> Float[Tensor, "b l e"]:
    """Depthwise causal convolution and SiLU. The result is at least float32, as the scan needs."""
    x, weight, bias = upcast(x), upcast(weight), upcast(bias)
    return (cpu.forward if can_use_kernel(x, torch.float32) and x.numel() else reference.causal_conv)(x, weight, bias)
