"""A model for inference alone, as fast as this machine can run it."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from foveal.errors import ConfigError
from foveal.models.base import Model
from foveal.models.precision import Asked, Outputs, agreeing_precisions, agrees, checked_precision, packing_for
from foveal.nn.packing import Packing, packed_linears


def optimize(model: nn.Module, precision: Asked = "auto", example: Any = None) -> "Optimized":
    """A copy of a model that takes the same arguments and gives the same results, faster and without gradients.

    Args:
        model: One of foveal's, or any other module, of which the linear layers are packed. It is left as it was.
        precision: Of the linear layers' products: "fp32", "bf16", or on a CPU "int16" or "int8". "auto" is the fastest
            that agrees with float32 on `example`, and float32 without one.
        example: Real inputs, the more the better: a batch, a tuple of arguments, or a dict of keyword arguments.
    """
    asked, model = checked_precision(precision), getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if not isinstance(model, nn.Module):
        cure = " Give foveal.load the precision, or optimize its .model." * hasattr(model, "predict")
        raise ConfigError(f"optimize takes a torch module, not a {type(model).__name__}.{cure}")
    own = model._packing.model if isinstance(model, Optimized) else copy.deepcopy(model).eval().requires_grad_(False)
    for part in own.modules():
        if isinstance(part, Model):
            part.merge()
    is_cuda, is_asked = any(x.is_cuda for x in own.parameters()), asked != "auto" or example is None
    sample = partial(_outputs, own, example, getattr(own, "task", None) == "classify" and bool(own.num_classes))
    if is_cuda and asked in ("auto", "fp32", "bf16"):
        halved = asked == "bf16" if is_asked else agrees(sample, torch.autocast("cuda", torch.bfloat16)(sample))
        return Optimized(Packing(own, "bf16" if halved else "fp32"))
    return Optimized(packing_for(own, asked, () if is_asked else agreeing_precisions(own, sample)))


@torch.no_grad()
def _outputs(model: nn.Module, example: Any, are_logits: bool, count: int) -> Outputs | None:
    """The first of the model's results. Only a single tensor is surely a batch, of which a part can be taken."""
    with _foreign_linears(model):
        if isinstance(example, Mapping):
            result = model(**example)
        else:
            result = model(*example) if type(example) in (tuple, list) else model(_first(example, count))
    found = [x for x in tree_leaves(result) if isinstance(x, Tensor) and x.is_floating_point() and x.numel()]
    if not found:
        return None
    values = torch.atleast_2d(found[0])
    return Outputs(values.flatten(1), are_logits and values.ndim == 2 and values.shape[1] > 1)


def _first(batch: Any, count: int) -> Any:
    return batch[:count] if isinstance(batch, Tensor) and batch.ndim > 1 else batch


def _foreign_linears(model: nn.Module) -> Any:
    return nullcontext() if type(model).__module__.startswith("foveal.") else packed_linears()


class Optimized(nn.Module):
    """What `foveal.optimize` returns. It has the model's methods and plain attributes, and keeps its weights private.

    On a CPU it runs from packed weights. On CUDA, calls go through `torch.compile` and CUDA graphs.
    """

    def __init__(self, packing: Packing) -> None:
        super().__init__()
        self._packing = packing
        self._compiled: dict[str, Callable[..., Any]] = {}
        self._is_cuda = any(x.is_cuda for x in packing.model.parameters())
        self.eval()

    @property
    def precision(self) -> str:
        return self._packing.precision

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self._run("__call__", *arguments, **options)

    def _run(self, method: str, /, *arguments: Any, **options: Any) -> Any:
        model = self._packing.model
        with torch.no_grad():
            if not self._is_cuda:
                with self._packing.running(), _foreign_linears(model):
                    return getattr(model, method)(*arguments, **options)
            if method not in self._compiled:
                self._compiled[method] = torch.compile(getattr(model, method), mode="reduce-overhead")
            with torch.autocast("cuda", torch.bfloat16, enabled=self.precision == "bf16"):
                result = self._compiled[method](*arguments, **options)
            return tree_map_only(Tensor, Tensor.clone, result)  # The graph's next run overwrites its own.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattr__(name)
        found = getattr(self._packing.model, name)
        if isinstance(found, nn.Module | Tensor) or name.startswith(("set_", "reset_", "load_")):
            raise AttributeError(f"An optimized model keeps {name} to itself. Use the original, and optimize it again.")
        return wraps(found)(partial(self._run, name)) if callable(found) else found

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_compiled": {}}

    def train(self, mode: bool = True) -> "Optimized":
        if mode:
            raise ConfigError("An optimized model cannot train. Train the original, and optimize it again.")
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Optimized":
        like = next(self._packing.model.parameters(), torch.empty(0))
        if (moved := fn(like.new_empty(0))).device != like.device or moved.dtype != like.dtype:
            raise ConfigError(
                "An optimized model keeps its device and type. Change the original's, and optimize again."
            )
        return self

    def extra_repr(self) -> str:
        return f"{type(self._packing.model).__name__}, {self.precision}"
