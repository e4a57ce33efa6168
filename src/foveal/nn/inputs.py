"""Checks of the tensors that layers and models are given. None syncs with a GPU or breaks a compiled graph."""

from typing import Any

import torch
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.stock import is_hooked
from foveal.ops.backend import autocast_dtype, is_transformed


def require_tensor(name: str, x: Any, device: torch.device | None = None) -> None:
    if not isinstance(x, Tensor):
        advice = "Use torch.as_tensor." if isinstance(x, list) or hasattr(x, "__array__") else "Check the arguments."
        raise ConfigError(f"{name} must be a tensor; got {type(x).__name__}. {advice}")
    if device is not None and x.device != device:
        raise ConfigError(f"{name} is on {x.device}, but the other inputs are on {device}. Move it with .to(...).")


def check_sequence(name: str, x: Tensor, width: int, layer: Any = None, mask: Tensor | None = None) -> None:
    """Check that `x` is a batch of tokens that suits `layer`, the first layer to read it."""
    require_tensor(name, x)
    if x.ndim != 3 or x.shape[2] != width:
        raise ConfigError(f"{name} must have shape (batch, tokens, {width}); got {tuple(x.shape)}.")
    check_type(name, x, layer)
    check_padding(x, mask)


def check_padding(x: Tensor, mask: Tensor | None, name: str = "mask") -> None:
    if mask is not None:
        require_tensor(name, mask, x.device)
        if mask.dtype != torch.bool or mask.shape != x.shape[:2]:
            raise ConfigError(
                f"{name} must be boolean, true for a real token, with shape {tuple(x.shape[:2])}; got {mask.dtype} "
                f"with shape {tuple(mask.shape)}."
            )


def check_type(name: str, x: Tensor, layer: nn.Module | None) -> None:
    """Check that `x` is floating-point, with the dtype and the device of `layer`'s weight."""
    if not x.is_floating_point():
        raise ConfigError(f"{name} must be floating-point; got {x.dtype}. Convert it, and scale it as in training.")
    weight = None if layer is None else layer._parameters.get("weight")
    if layer is None or weight is None or (weight.dtype == x.dtype and weight.device == x.device):
        return
    if is_hooked(layer) or not type(layer).__module__.startswith("torch.nn."):  # It may cast or move by itself.
        return
    if weight.device != x.device or autocast_dtype(weight) != autocast_dtype(x):
        raise ConfigError(
            f"{name} is {x.dtype} on {x.device}, but the weights are {weight.dtype} on {weight.device}. Convert one "
            "to match the other with .to(...)."
        )


def is_readable(x: Tensor) -> bool:
    """Whether a check may look at the values, which then costs next to nothing."""
    return not torch.compiler.is_compiling() and x.is_cpu and type(x) is Tensor and not is_transformed()
