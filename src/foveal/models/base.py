"""The interface that training and saving need from every model."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from foveal.errors import ConfigError

_lock = threading.Lock()
# For each module: how many callers need it in eval mode, and its submodules' previous modes.
_evaluated: dict[nn.Module, tuple[int, dict[nn.Module, bool]]] = {}


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Temporarily switch to eval mode. Each submodule gets its mode back once the last thread is done."""
    with _lock:
        users, modes = _evaluated.get(module) or (0, {part: part.training for part in module.modules()})
        if any(modes.values()):
            module.eval()
        _evaluated[module] = users + 1, modes
    try:
        yield
    finally:
        with _lock:
            if (users := _evaluated.pop(module)[0] - 1) > 0:
                _evaluated[module] = users, modes
            elif any(modes.values()):
                for part, mode in modes.items():
                    part.training = mode


def set_checkpointing(trunk: Any, enable: bool) -> None:
    if not hasattr(trunk, "grad_checkpointing"):
        raise ConfigError(f"The trunk {type(trunk).__name__} has no grad_checkpointing attribute to set.")
    trunk.grad_checkpointing = enable


class Model(nn.Module):
    task: str | None = None  # The name of the task that can save and export it.

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__()
        self._spec = spec

    def own_state(self) -> dict[str, Tensor]:
        """What is saved: the `state_dict`, less any frozen backbone."""
        return self.state_dict()

    def load_own_state(self, weights: Mapping[str, Tensor]) -> None:
        # The frozen weights are not touched, so their packed copies stay valid.
        assert self.own_state().keys() <= weights.keys()
        unexpected = self.load_state_dict(weights, strict=False).unexpected_keys
        assert not unexpected

    def no_weight_decay(self) -> set[str]:
        """Names of multi-dimensional parameters that get no weight decay. The papers do decay latents and prompts."""
        return set()

    def set_progress(self, share: float) -> None:
        """Set the fraction of training that is done, from 0 to 1, for any schedule that the model has."""

    def merge(self) -> None:
        """For inference: fold any adapter into the weights that run. The model can still be trained and saved."""

    def describe(self) -> dict[str, Any]:
        """All that is needed to build this model again, as JSON data."""
        return self._spec


def count_parameters(model: nn.Module, *, trained: bool = False) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad or not trained)
