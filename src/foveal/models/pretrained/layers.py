"""For adapters that change a backbone's linear layers. The backbone itself is never written to, as others share it."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.models.pretrained.sources import shared_hooks
from foveal.nn.stock import is_hooked, is_stock
from foveal.nn.versions import version
from foveal.ops.backend import is_transformed

Module = TypeVar("Module", bound=nn.Module)


class AdaptedLinear(nn.Module):
    """Takes the place of the frozen layer `base`. A subclass adds parameters, and defines `adapted_weight`.

    After `merge`, a plain layer with that weight runs whenever no gradient is needed. It is a cache that follows
    every change to the parameters, and no part of the state, so the model can still be trained and saved.
    """

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.in_features, self.out_features = base, base.in_features, base.out_features
        self._merged: tuple[list[Hashable], nn.Module] | None = None  # The parameters' versions, and the plain layer.

    def adapted_weight(self) -> Float[Tensor, "d_out d_in"]:
        raise NotImplementedError

    def unmerged(self, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
        """As in training. A subclass may have a quicker way."""
        return F.linear(x, self.adapted_weight(), self.bias)

    def forward(self, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
        return self.unmerged(x) if (layer := self.current()) is self else layer(x)

    @property
    def weight(self) -> Any:
        """Some blocks, such as timm's EVA and BEiT, read a layer's weight and never call it."""
        return self.adapted_weight() if (layer := self.current()) is self else layer.weight

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias

    def merge(self) -> None:
        layer = self.plain()
        self._merged = self._versions(), layer  # Afterwards, since reading a weight may change its version.

    def current(self) -> nn.Module:
        """The merged layer if it may run now, and otherwise this one. A compiled graph could not notice changes."""
        if self._merged is None or self.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return self
        if is_transformed() or not self.can_merge():
            return self
        if self._merged[0] != self._versions():
            self.merge()
        return self._merged[1]

    def can_merge(self) -> bool:
        """Hooks, pruning and a subclass's own `forward` would be lost."""
        return is_stock(self.base, nn.Linear) and not is_hooked(self)

    def plain(self) -> nn.Linear:
        layer = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        # A tensor made in inference mode could never be used outside it.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.base.weight.device.type, enabled=False):
            for name, value in (("weight", self.adapted_weight()), ("bias", self.bias)):
                setattr(layer, name, None if value is None else nn.Parameter(value.clone(), requires_grad=False))
        return layer

    def _versions(self) -> list[Hashable]:
        return [version(weight) for weight in self.parameters()]


def current(layer: nn.Module) -> nn.Module:
    """The layer that would run, so that a fast path can fuse it with its neighbours."""
    return layer.current() if isinstance(layer, AdaptedLinear) else layer


def adapted_layers(model: nn.Module) -> dict[str, AdaptedLinear]:
    return {name: part for name, part in model.named_modules() if isinstance(part, AdaptedLinear)}


def unadapted(model: Module) -> Module:
    return with_layers(model, {layer: layer.base for layer in adapted_layers(model).values()})


def merged(model: Module) -> Module:
    """With plain layers only, as for export. It no longer follows the adapter's parameters."""
    return with_layers(model, {layer: layer.plain() for layer in adapted_layers(model).values() if layer.can_merge()})


def with_layers(model: Module, replacements: Mapping[Any, nn.Module]) -> Module:
    """A model with these layers in place of those. Only the modules above them are copied, and no tensor is."""
    shared: dict[int, Any] = shared_hooks(model) if replacements else {}
    for part in model.modules():
        if part in replacements or not any(inner in replacements for inner in part.modules()):
            shared[id(part)] = replacements.get(part, part)
        else:  # The dictionaries themselves, since `to` puts new tensors into them.
            tensors = (x for x in vars(part).values() if isinstance(x, Tensor))
            shared |= {id(x): x for x in (part._parameters, part._buffers, *tensors)}
    return copy.deepcopy(model, shared)
