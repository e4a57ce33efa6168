"""What reading any kind of model folder shares. A checksum may have been deleted, so nothing in it is trusted."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal.config import checked
from foveal.errors import ConfigError, ModelError
from foveal.models.base import Model
from foveal.models.weights import load_weights
from foveal.registry import TASKS
from foveal.storage import bundles, files, folder
from foveal.storage.allocation import AllocationLimit

_SECTION = dict[str, Any]
# The entries of a model's description, and of a backbone's. The builders check the options themselves.
_ENTRIES: dict[str, Any] = {
    **dict.fromkeys(("trunk", "kind", "task", "global_pool"), str),
    **dict.fromkeys(("num_classes", "in_chans", "axes", "features", "trees"), int),
    **dict.fromkeys(("options", "architecture", "pretrained_cfg", "backbone", "model", "second"), _SECTION),
    "image_size": int | tuple[int, int],
    "tuned": bool,
}


class SavedFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.config = path, folder.read_config(path)
        bundles.locate(self.config, path)

    @property
    def task(self) -> str:
        return str(self.config["task"])

    @property
    def modality(self) -> str:
        """A folder names it only if its task is not on images, or on the one modality that it takes."""
        return str(self.config.get("kind") or TASKS[self.task].modalities[0])

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        folder.require_weights(self.path)
        return files.read_tensors(self.path / folder.WEIGHTS)

    def reading(self) -> AbstractContextManager[None]:
        """Name config.json if what is taken from it does not serve."""
        return files.reading(self.path / folder.CONFIG)

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Likewise, around the making of a model or its backbone. The random state is left as it was."""
        with self.reading(), torch.random.fork_rng(devices=[]):
            try:
                yield
            except (ConfigError, ModelError) as error:
                raise ModelError(f"Cannot build the model in {self.path / folder.CONFIG}. {error}") from error

    @contextmanager
    def building(self) -> Iterator[None]:
        """Around the making of a model that the weights are to fit. Any backbone must be open already."""
        limit = AllocationLimit(self.weights.values())
        with self.opening(), limit:
            yield

    def spec(self) -> dict[str, Any]:
        """The model's description, with each entry of its proper type."""
        with self.reading():
            return _described(self.config["model"], "model")

    def names(self, key: str) -> list[str]:
        with self.reading():
            names = checked(self.config[key], tuple[str, ...], key)
            if len(set(names)) < len(names):
                raise ValueError(f"its {key} are not all different")
            return list(names)

    def fill(self, model: Model, prefix: str = "") -> None:
        """Give the model the weights under `prefix`, and put it in evaluation mode."""
        weights, path = folder.under(prefix, self.weights), self.path / folder.WEIGHTS
        with files.reading(path):
            for key, own in model.own_state().items():
                if key in weights and weights[key].shape == own.shape:
                    _check_numbers(prefix + key, weights[key], own)
        load_weights(model, weights, path)
        model.eval()


def require_local(name: str | None, flag: str) -> None:
    """Merely looking for a Windows share sends the user's credentials to its host, so a folder may not choose one."""
    if name and name.replace("\\", "/").startswith("//"):
        raise ModelError(f"It names the network path {name}. If you trust that, give it as {flag}.")
    if name and "\0" in name:
        raise ValueError(f"{name!r} is no name of a model or a folder")


def _described(spec: Any, where: str) -> dict[str, Any]:
    entries = {**_ENTRIES, "name": str | None if where.endswith("backbone") else str}
    spec = checked(spec, _SECTION, where)
    found = {key: checked(value, entries.get(key, Any), f"{where}.{key}") for key, value in spec.items()}
    return found | {
        key: _described(found[key], f"{where}.{key}") for key in found.keys() & {"backbone", "model", "second"}
    }


def _check_numbers(key: str, saved: Tensor, own: Tensor) -> None:
    """Another precision will do. So will an infinity that a new model has too, as in a mask."""
    if saved.is_complex() or saved.is_floating_point() != own.is_floating_point():
        raise ValueError(f"{key} holds {saved.dtype}, not {own.dtype}")
    saved = saved.to(own.dtype)
    if not saved.sum().isfinite() and not (saved.isfinite() | (saved == own.cpu()) & own.isinf().cpu()).all():
        raise ValueError(f"{key} holds numbers that are not finite")
