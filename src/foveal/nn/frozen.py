"""Runs frozen LayerNorm and Linear modules from weights that are folded, and cast or packed, only once."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.nn.fused import project
from foveal.nn.packing import current_packing
from foveal.nn.stock import stock_parameters
from foveal.nn.versions import version
from foveal.ops import native, packed
from foveal.ops.backend import autocast_dtype, can_use_kernel, is_transformed, needs_grad, reference_only, upcast
from foveal.ops.fused_mlp.reference import fused_mlp
from foveal.ops.packed.frozen import Frozen, frozen_mlp, pack_transposed
from foveal.ops.packed.reference import Precision, Weights
from foveal.ops.registration import is_plain

_precision: ContextVar[Precision] = ContextVar("precision", default="fp32")


@contextmanager
def frozen_products_in(precision: Precision) -> Iterator[None]:
    """On a CPU, forward and backward. What trains stays in float32."""
    token = _precision.set(precision)
    try:
        yield
    finally:
        _precision.reset(token)


@cache
def has_fast_bfloat16() -> bool:
    """Without such instructions a CPU emulates bfloat16, many times more slowly than it runs float32."""
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


class _Prepared:
    """The cached variants (cast, packed, transposed) of one set of weights."""

    def __init__(self, versions: list[Hashable]) -> None:
        self.versions = versions
        self._variants: dict[object, Any] = {}

    def variant(self, name: object, make: Callable[[], Any]) -> Any:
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
        if (packing := current_packing(x)) and (layer := packing.layer(first, norm=norm, second=second, scale=scale)):
            return packed.mlp(layer, x, residual)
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
        eps, dtype, precision = 0.0 if norm is None else norm.eps, autocast_dtype(x), _precision.get()
        if not _suits_kernel(x, dtype, given, residual):
            cast = prepared.variant(dtype, lambda: tuple(w if w is None else w.to(dtype) for w in _fold(*given)))
            x = x if norm is None else F.layer_norm(x, x.shape[-1:], eps=eps)
            return fused_mlp(x, None, None, cast[0], cast[1], cast[2], cast[3], residual, 0.0)

        layer = prepared.variant((precision, eps), lambda: packed.pack(given, precision, eps=eps))
        if not needs_grad([x, residual]):
            return packed.mlp(layer, x, residual)
        transposed = prepared.variant((precision, eps, "back"), lambda: pack_transposed(given, precision, eps))
        return frozen_mlp(Frozen(given, eps, layer, transposed), x, residual)


def _frozen_weights(norm: Any, first: nn.Module, second: Any, scale: Tensor | None) -> Weights | None:
    if torch.compiler.is_compiling() or reference_only() or is_transformed():
        return None
    a = stock_parameters(norm, nn.LayerNorm)
    b, c = stock_parameters(first, nn.Linear), stock_parameters(second, nn.Linear)
    if not (a and b and c) or any(w is not None and w.requires_grad for w in (*a, *b, *c, scale)):
        return None
    return Weights(*a, *b, *c, scale)  # type: ignore[arg-type]


def _fold(*given: Any) -> tuple[Any, ...]:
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


def _suits_kernel(x: Tensor, dtype: torch.dtype, given: Weights, residual: Tensor | None) -> bool:
    return (
        can_use_kernel(x, torch.float32)
        and native.MATCHES_BLAS
        and (dtype == torch.float32 or not has_fast_bfloat16())
        and x.numel() > 0
        and is_plain(x)
        and all(w is None or (w.dtype == torch.float32 and w.is_cpu) for w in given)
        and (residual is None or (is_plain(residual) and residual.dtype == torch.float32))
        and (
            residual is None
            or residual.shape == (*x.shape[:-1], len(given.first if given.second is None else given.second))
        )
    )
