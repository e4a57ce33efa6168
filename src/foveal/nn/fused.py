"""Runs stock LayerNorm and Linear modules through the fused per-token kernel, when nobody could tell."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from foveal.ops import native
from foveal.ops.backend import autocast_dtype, kernel_fits
from foveal.ops.token_map import cpu

# The kernel keeps a panel of tokens in cache and runs them across the lanes. Outside these sizes BLAS is faster.
_WIDEST, _FEWEST_ROWS = 1024, 16


def is_hooked(module: nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    patched = "forward" in module.__dict__  # As accelerate's offloading does.
    return bool(own or patched or hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def stock_parameters(module: nn.Module | None, kind: type[nn.Module]) -> tuple[Tensor | None, Tensor | None] | None:
    """The weight and bias of an untouched stock module. Hooks, adapters and quantised layers must be called."""
    if module is None:
        return None, None
    if type(module) is not kind or is_hooked(module):
        return None
    weight, bias = module.weight, module.bias
    stock = type(weight) in (nn.Parameter, Tensor) and isinstance(weight, Tensor) and isinstance(bias, Tensor)
    return (weight, bias) if stock else None  # type: ignore[return-value]


def _linear_parameters(layer: nn.Module) -> tuple[Tensor | None, Tensor | None] | None:
    """The kernel always adds a bias."""
    if type(layer) is nn.Linear and layer.bias is None and type(layer.weight) in (nn.Parameter, Tensor):
        return None if is_hooked(layer) else (layer.weight, layer.weight.new_zeros(layer.out_features))
    return stock_parameters(layer, nn.Linear)


def project(
    x: Tensor,
    first: nn.Module,
    *,
    norm: nn.Module | None = None,
    second: nn.Module | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + second(gelu(first(norm(x)))), leaving out what is not given."""
    if _suits_kernel(x):
        a = stock_parameters(norm, nn.LayerNorm)
        b, c = _linear_parameters(first), stock_parameters(second, nn.Linear)
        if a and b and c and first.in_features == x.shape[-1]:
            eps = 0.0 if norm is None else norm.eps
            if residual is None or (residual.dtype, residual.shape[:-1]) == (x.dtype, x.shape[:-1]):
                return cpu.forward(x, *a, *b, *c, residual, eps)
            return residual + cpu.forward(x, *a, *b, *c, None, eps)
    x = first(x if norm is None else norm(x))
    if second is not None:
        x = second(F.gelu(x))
    return x if residual is None else residual + x


def _suits_kernel(x: Tensor) -> bool:
    return (
        kernel_fits(x, torch.float32)
        and native.RIVALS_BLAS
        and autocast_dtype(x) == torch.float32
        and x.shape[-1] <= _WIDEST
        and x.numel() >= _FEWEST_ROWS * x.shape[-1]
    )
