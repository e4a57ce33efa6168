"""Runs stock LayerNorm and Linear modules through the fused MLP kernel, where results stay the same."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.nn.packing import current_packing
from foveal.nn.stock import stock_parameters
from foveal.ops import native, packed
from foveal.ops.backend import autocast_dtype, can_use_kernel
from foveal.ops.fused_mlp import cpu

# The kernel keeps a panel of tokens in cache and runs them across the lanes. Outside these sizes BLAS is faster.
_MAX_WIDTH, _MIN_ROWS = 1024, 16
# In training BLAS is also faster from this many weights, in total and per token. Backward then loses more by
# recomputing the hidden layer than it gains by keeping it in cache.
_LARGE_WEIGHTS, _WEIGHTS_PER_TOKEN = 2**16, 250


def project(
    x: Tensor,
    first: nn.Module,
    *,
    norm: nn.Module | None = None,
    second: nn.Module | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + second(gelu(first(norm(x)))), leaving out what is not given."""
    if (packing := current_packing(x)) and (layer := packing.layer(first, norm=norm, second=second)):
        return packed.mlp(layer, x, residual)
    if _suits_kernel(x):
        a = stock_parameters(norm, nn.LayerNorm)
        b, c = stock_parameters(first, nn.Linear, zero_bias=True), stock_parameters(second, nn.Linear)
        if a and b and c and first.in_features == x.shape[-1] and not _trains_faster_in_torch(x, b[0], c[0]):
            eps = 0.0 if norm is None else norm.eps
            if residual is None or (residual.dtype, residual.shape[:-1]) == (x.dtype, x.shape[:-1]):
                return cpu.forward(x, *a, *b, *c, residual, eps)
            return residual + cpu.forward(x, *a, *b, *c, None, eps)
    x = first(x if norm is None else norm(x))
    if second is not None:
        x = second(F.gelu(x))
    return x if residual is None else residual + x


def _trains_faster_in_torch(x: Tensor, first: Any, second: Any) -> bool:
    if native.BEATS_BLAS or not (torch.is_grad_enabled() and (x.requires_grad or first.requires_grad)):
        return False
    weights = first.numel() + (0 if second is None else second.numel())
    return weights >= _LARGE_WEIGHTS and weights * x.shape[-1] >= _WEIGHTS_PER_TOKEN * x.numel()


def _suits_kernel(x: Tensor) -> bool:
    return (
        can_use_kernel(x, torch.float32)
        and native.MATCHES_BLAS
        and autocast_dtype(x) == torch.float32
        and x.shape[-1] <= _MAX_WIDTH
        and x.numel() >= _MIN_ROWS * x.shape[-1]
    )
