"""A classifier's last linear layer: finding it, reading what goes into it, and changing what comes out."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


def last_layer(model: nn.Module, num_classes: int) -> tuple[str, Any] | None:
    """With its name. None unless it has a bias, and an output for each class."""
    layers = [x for x in model.named_modules() if isinstance(x[1], nn.Linear | nn.Conv2d)]
    name, layer = ([x for x in layers if x[0].partition(".")[0] == "head"] or layers or [("", None)])[-1]
    return None if layer is None or layer.bias is None or len(layer.bias) != num_classes else (name, layer)


@torch.no_grad()
def rescale(layer: Any, scale: float, offsets: Tensor) -> None:
    layer.weight.mul_(scale)
    layer.bias.mul_(scale).add_(offsets.to(layer.bias))


class WithFeatures(nn.Module):
    """Gives the model's logits, followed by the features that its layer `name` read, averaged over any positions.

    It runs a shallow copy, since a hook would also fire for any other thread that uses the model.
    """

    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.recorder = _Recorder(model.get_submodule(name))
        self.model = _replaced(model, name.split("."), self.recorder)

    def forward(self, *inputs: Any) -> Tensor:
        logits, found = self.model(*inputs), self.recorder.found
        if found is None or len(found) != len(logits):
            return logits
        found = found.movedim(1, -1) if isinstance(self.recorder.layer, nn.Conv2d) else found
        return torch.cat([logits, found.reshape(len(found), -1, found.shape[-1]).mean(1).to(logits)], 1)


class _Recorder(nn.Module):
    found: Tensor | None = None

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        self.found = x
        return self.layer(x)


def _replaced(module: Any, path: list[str], layer: nn.Module) -> nn.Module:
    if path in ([], [""]):
        return layer
    twin = copy.copy(module)
    twin._modules = module._modules | {path[0]: _replaced(module._modules[path[0]], path[1:], layer)}
    return twin
