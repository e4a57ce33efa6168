"""Runs frozen LayerNorm and Linear modules from weights that are folded, and cast or packed, only once."""

from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from foveal.nn.fused import project, stock_parameters
from foveal.nn.versions import version
from foveal.ops import native
from foveal.ops.backend import autocast_dtype, can_use_kernel, is_transformed, reference_only, upcast
from foveal.ops.frozen_mlp import cpu, reference

Weights = tuple[Any, ...]  # The first layer's weight and bias, then the second's, or two Nones.


@cache
def has_fast_bfloat16() -> bool:
    """Without such instructions a CPU emulates bfloat16, many times more slowly than it runs float32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


class _Prepared:
    """The cached variants (cast, packed, transposed) of one set of weights."""

    def __init__(self, versions: list[Hashable]) -> None:
        self.versions = versions
        self._variants: dict[object, Weights] = {}

    def variant(self, name: object, make: Callable[[], Weights]) -> Weights:
        if name not in self._variants:
            # A tensor made in inference mode could never serve a later backward pass.
            with torch.inference_mode(False), torch.no_grad():
                self._variants[name] = make()
        return self._variants[name]


class FrozenMLP:
    """residual + scale * second(gelu(first(norm(x)))), for one place in a model.

    It notices every change to the weights. Modules that train or have hooks are just called.
    """

    def __init__(self) -> None:
        self._prepared = _Prepared([])

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FrozenMLP, ()  # A copy of the model starts with nothing prepared.

    def __call__(
        self,
        x: Tensor,
        first: nn.Module,
        *,
        norm: nn.LayerNorm | None = None,
        second: nn.Module | None = None,
        scale: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        given = _frozen_weights(norm, first, second, scale)
        if given is None:
            if scale is None:
                return project(x, first, norm=norm, second=second, residual=residual)
            y = project(x, first, norm=norm, second=second) * scale
            return y if residual is None else residual + y

        prepared = self._prepared  # Read once: DataParallel's replicas share this object between threads.
        versions = [None if w is None else version(w) for w in given]
        if prepared.versions != versions:
            prepared = self._prepared = _Prepared(versions)
        eps, dtype = None if norm is None else norm.eps, autocast_dtype(x)
        if not _suits_kernel(x, dtype, given, residual):
            cast = prepared.variant(dtype, lambda: tuple(w if w is None else w.to(dtype) for w in _fold(*given)))
            return reference.frozen_mlp(x, cast[0], cast[1], cast[2], cast[3], residual, eps)

        packed = prepared.variant("packed", lambda: tuple(_packed(w) for w in _fold(*given)))
        back: Weights = None, None
        if x.requires_grad and torch.is_grad_enabled():
            back = prepared.variant(
                "back", lambda: tuple(None if w is None else cpu.pack(w.T) for w in _fold(*given)[::2])
            )
        return cpu.forward(x, *packed, residual, eps, *back)[0]


def _frozen_weights(norm: Any, first: nn.Module, second: Any, scale: Tensor | None) -> Weights | None:
    if torch.compiler.is_compiling() or reference_only() or is_transformed():
        return None
    a = stock_parameters(norm, nn.LayerNorm)
    b, c = stock_parameters(first, nn.Linear), stock_parameters(second, nn.Linear)
    if not (a and b and c) or any(w is not None and w.requires_grad for w in (*a, *b, *c, scale)):
        return None
    return *a, *b, *c, scale


def _fold(*given: Any) -> Weights:
    """Fold the norm's weight and bias into the first linear layer, and the scale into the last."""
    # Copies, since `version` has to hash a weight whose memory anything else holds.
    copies: list[Any] = [w if w is None else upcast(w.detach()).clone() for w in given]
    norm_weight, norm_bias, *linears, scale = copies
    if norm_weight is not None:
        linears[:2] = (
            linears[0] * norm_weight,
            linears[1] + (linears[0] * norm_bias).sum(1),
        )  # No matmul, which autocast would round.
    if scale is not None:
        last = 0 if linears[2] is None else 2
        linears[last : last + 2] = linears[last] * scale[:, None], linears[last + 1] * scale
    return tuple(linears)


def _packed(weight: Tensor | None) -> Tensor | None:
    return None if weight is None else cpu.pack(weight) if weight.ndim == 2 else weight.contiguous()


def _suits_kernel(x: Tensor, dtype: torch.dtype, given: Weights, residual: Tensor | None) -> bool:
    return (
        can_use_kernel(x, torch.float32)
        and native.MATCHES_BLAS
        and (dtype == torch.float32 or not has_fast_bfloat16())
        and x.numel() > 0
        and (residual is None or (residual.dtype, residual.shape[:-1]) == (torch.float32, x.shape[:-1]))
        and all(w is None or w.shape[-1] % cpu.MULTIPLE == 0 for w in given)
    )
