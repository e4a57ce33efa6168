"""Inference from weights that are packed once. Layers look for the packing that their thread runs under."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from foveal.nn.stock import is_hooked, stock_parameters
from foveal.nn.versions import version
from foveal.ops import native, packed
from foveal.ops.backend import can_use_kernel
from foveal.ops.packed.reference import Activation, Precision, Weights
from foveal.ops.registration import is_plain

Kept = TypeVar("Kept")

_NARROWEST = 64  # A layer with fewer inputs or outputs stays in float32: rounding them would cost more than it saves.


class _Running(threading.local):
    def __init__(self) -> None:
        self.packing: Packing | None = None


_running = _Running()


class Packing:
    """One model's packed layers, each made when it first runs. Any threads may share it."""

    def __init__(self, model: nn.Module, precision: Precision = "fp32") -> None:
        self.model, self.precision = model, precision
        self._structure: list[Any] = []
        self._kept: dict[Hashable, Any] = {}
        self._versions: dict[Tensor, Hashable] = {}  # Of the weights that those were made from.
        self._parameters: set[int] = set()

    def __reduce__(self) -> tuple[type, tuple[nn.Module, Precision]]:
        return Packing, (self.model, self.precision)

    def refresh(self) -> None:
        """Forget everything if the model has changed. That takes about a millisecond to tell, so callers say when."""
        modules = list(self.model.modules())
        structure = [
            (x, x.training, is_hooked(x), vars(x).get("eps"), *map(id, (x._parameters | x._buffers).values()))
            for x in modules
        ]
        if structure != self._structure or any(version(x) != known for x, known in list(self._versions.items())):
            self._structure, self._kept, self._versions = structure, {}, {}
            self._parameters = {id(x) for module in modules for x in module._parameters.values()}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Calls that need no gradient run from the packed weights. The model must not change meanwhile."""
        if not self._structure:
            self.refresh()
        # Without AVX2, the platform's BLAS is much faster in float32.
        previous, _running.packing = _running.packing, self if native.MATCHES_BLAS or self.precision != "fp32" else None
        try:
            yield
        finally:
            _running.packing = previous

    def kept(self, key: Hashable, make: Callable[[], Kept], *sources: Tensor | nn.Module | None) -> Kept:
        """What `make` gave for `key`, for as long as the model's structure and these weights stay the same."""
        kept = self._kept
        if key not in kept:
            with torch.inference_mode(False), torch.no_grad():
                kept[key] = make()
            for source in sources:
                for tensor in (*source.parameters(), *source.buffers()) if isinstance(source, nn.Module) else [source]:
                    if tensor is not None and tensor not in self._versions:
                        self._versions[tensor] = version(tensor)
        return kept[key]

    def layer(
        self,
        first: nn.Module,
        *,
        norm: nn.Module | None = None,
        second: nn.Module | None = None,
        scale: Tensor | None = None,
        activation: Activation = "gelu",
        outputs: range | None = None,
    ) -> packed.Layer | None:
        """scale * second(activation(first(norm(x)))), or some `outputs` of one layer. None unless they are stock."""

        def make() -> packed.Layer | None:
            a = stock_parameters(norm, nn.LayerNorm)
            b, c = (stock_parameters(x, nn.Linear, zero_bias=True) for x in (first, second))
            if not (a and b and c and b[0] is not None):
                return None
            weights = Weights(*a, b[0], b[1], *c, scale)
            return self._packed(weights, activation, 0.0 if norm is None else norm.eps, outputs)  # type: ignore[arg-type]

        return self.kept((first, norm, second, id(scale), activation, outputs), make, scale, first, norm, second)

    def linear(self, weight: Tensor, bias: Tensor | None) -> packed.Layer | None:
        """None unless these are the model's own parameters, as opposed to something computed from them."""
        if not all(x is None or id(x) in self._parameters for x in (weight, bias)):
            return None
        weights = Weights(None, None, weight, bias, None, None, None)
        return self.kept((id(weight), id(bias)), lambda: self._packed(weights), weight, bias)

    def embedding(self, layer: nn.Module) -> packed.Layer | None:
        """For pixels, whose detail would drown in their mean in fewer than 16 bits."""

        def make() -> packed.Layer | None:
            weight, bias = stock_parameters(layer, nn.Linear, zero_bias=True) or (None, None)
            return None if weight is None else self._packed(Weights(None, None, weight, bias, *[None] * 3), fine=True)

        return self.kept(layer, make, layer)

    def _packed(
        self,
        weights: Weights,
        activation: Activation = "gelu",
        eps: float = 0.0,
        outputs: range | None = None,
        fine: bool = False,
    ) -> packed.Layer | None:
        given = [x for x in weights if x is not None]
        if not all(x.dtype == torch.float32 and x.is_cpu and x.numel() and x.layout == torch.strided for x in given):
            return None
        if weights.first.ndim != 2 or (weights.gain is not None and weights.gain.ndim != 1):
            return None
        if outputs and weights.first_bias is not None:
            rows = slice(outputs.start, outputs.stop)
            weights = weights._replace(first=weights.first[rows], first_bias=weights.first_bias[rows])
        is_wide = all(min(x.shape) >= _NARROWEST for x in given if x.ndim == 2)
        precision = "fp32" if not is_wide or self.precision == "fp32" else "int16" if fine else self.precision
        return packed.pack(weights, precision, activation, eps)


def running_packing() -> Packing | None:
    return _running.packing


def current_packing(x: Tensor) -> Packing | None:
    """If this thread runs under one, and `x` suits its kernels."""
    if torch.compiler.is_compiling() or (packing := _running.packing) is None or torch.is_grad_enabled():
        return None
    suits = is_plain(x) and x.numel() and can_use_kernel(x, torch.float32) and not torch.is_autocast_enabled("cpu")
    return packing if suits else None


def complete(*layers: Any) -> list[packed.Layer] | None:
    """All of them, or None if one could not be packed."""
    return None if None in layers else list(layers)


class _PackedLinears(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and (packing := current_packing(args[0])):
            x, weight, bias = args
            if x.shape[-1:] == weight.shape[1:] and (layer := packing.linear(weight, bias)):
                return packed.mlp(layer, x)
        return func(*args, **(kwargs or {}))


def packed_linears() -> AbstractContextManager:
    """For code that knows nothing of packing, such as a library's model. In float32 its BLAS is about as fast."""
    if torch.compiler.is_compiling() or (packing := _running.packing) is None:
        return nullcontext()
    return _PackedLinears() if packing.precision != "fp32" or native.BEATS_BLAS else nullcontext()
