"""What a layout, a modality and a task are told about the call that they serve."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.config import TrainConfig
from foveal.console import Console
from foveal.errors import ConfigError

if TYPE_CHECKING:
    import torch

    from foveal.storage.restoring import SavedFolder


@dataclass(frozen=True)
class Job:
    source: Any  # The data: a path, a pattern or address of shards, or a table in memory.
    config: TrainConfig
    console: Console
    asked: Mapping[str, Any] = field(default_factory=dict)  # The settings that the user gave.
    labelled: bool = True  # False for inputs to predict on.
    resources: ExitStack = field(default_factory=ExitStack)  # Closed when the call ends.
    earlier: Sequence[Mapping[str, Any]] = ()  # The runs behind --init, as `foveal.data.seen` describes them.
    legacy: bool = False  # Whether the run or the model keeps to the first rules for digests and splits.

    @property
    def path(self) -> Path:
        if not isinstance(self.source, str | PathLike):
            raise ConfigError(f"data must be the path of a folder or a file, not a {type(self.source).__name__}.")
        return Path(self.source).expanduser()


@dataclass(frozen=True, kw_only=True)
class TrainingJob(Job):
    device: torch.device
    hardware: str  # In words.
    init: SavedFolder | None  # The model that a new run starts from.
    resumed: bool
    state: dict[str, Any]  # JSON data that is saved with the run: the model's description, and what a task adds.
