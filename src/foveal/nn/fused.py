"""Runs unmodified ("stock") LayerNorm and Linear modules through the fused MLP kernel, where results stay the same."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as hooks

from foveal.ops import native
from foveal.ops.backend import autocast_dtype, can_use_kernel
from foveal.ops.fused_mlp import cpu

# The kernel keeps a panel of tokens in cache and runs them across the lanes. Outside these sizes BLAS is faster.
_MAX_WIDTH, _MIN_ROWS = 1024, 16
# In training BLAS is also faster from this many weights, in total and per token. Backward then loses more by
# recomputing the hidden layer than it gains by keeping it in cache.
_LARGE_WEIGHTS, _WEIGHTS_PER_TOKEN = 2**16, 250
_PLAIN = nn.Parameter, Tensor
_TORCH_FORWARDS = {kind: kind.forward for kind in (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Conv1d, nn.Dropout)}


def is_hooked(module: nn.Module) -> bool:
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    patched = "forward" in module.__dict__  # As accelerate's offloading does.
    forward = hooks._global_forward_hooks or hooks._global_forward_pre_hooks
    return bool(own or patched or forward or hooks._global_backward_hooks or hooks._global_backward_pre_hooks)


def is_stock(module: nn.Module | None, kind: Any) -> bool:
    """Whether calling `module` would run `kind`'s own forward and nothing else. Only then may a fast path skip it."""
    if type(module) is not kind or module is None or is_hooked(module):
        return False
    return kind not in _TORCH_FORWARDS or kind.forward is _TORCH_FORWARDS[kind]


def is_all_stock(module: nn.Module) -> bool:
    """`is_stock` for every submodule, each of which must be foveal's or a basic torch layer.

    Only then may a fast path split the batch.
    """
    return all(
        (type(part) in _TORCH_FORWARDS or type(part).__module__.startswith("foveal.")) and is_stock(part, type(part))
        for part in module.modules()
    )


def stock_parameters(
    module: nn.Module | None, kind: type[nn.Module], *, zero_bias: bool = False
) -> tuple[Tensor | None, Tensor | None] | None:
    """The weight and bias of an untouched stock module. Hooks, adapters and quantised layers must be called."""
    if module is None:
        return None, None
    if not is_stock(module, kind):
        return None
    own: dict[str, Any] = module._parameters  # Attribute access on a module is slow.
    weight, bias = own.get("weight"), own.get("bias")
    if type(weight) not in _PLAIN:
        return None
    if bias is None and zero_bias and "bias" in own:
        bias = weight.new_zeros(weight.shape[0])  # type: ignore[union-attr]
    return (weight, bias) if type(bias) in _PLAIN else None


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
