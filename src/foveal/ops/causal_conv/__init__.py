"""Mamba's short convolution: precision and the choice of backend."""

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.ops.backend import kernel_fits, widened
from foveal.ops.causal_conv import cpu, reference


def causal_conv(x: Float[Tensor, "b l e"], weight: Float[Tensor, "e k"], bias: Tensor) -> Float[Tensor, "b l e"]:
    """The result is at least float32, as the scan takes it."""
    x, weight, bias = widened(x), widened(weight), widened(bias)
    return (cpu.forward if kernel_fits(x, torch.float32) and x.numel() else reference.causal_conv)(x, weight, bias)
