"""All that a run needs in order to go on, in one file, so that a kill can never leave its parts out of step."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal.errors import ModelError
from foveal.models.base import Model
from foveal.parallel import shards, world
from foveal.storage import files, folder


@dataclass
class Progress:
    step: int = 0
    done: float = 0.0  # From 0 to 1.
    seconds: float = 0.0  # Spent in the loop, over all sittings.
    waited: float = 0.0  # Of those, for the next batch.
    allowed: float | None = None  # Seconds that the loop and the final scoring may take, under a time budget.
    best_step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)  # A row for each validation.
    loss_sums: dict[str, float] = field(default_factory=dict)  # Since the last row or back-off.
    first_losses: list[float] = field(default_factory=list)  # Of each step, in a run that may back off.
    latest_losses: list[float] = field(default_factory=list)  # Those that are yet to be judged.
    back_offs: list[int] = field(default_factory=list)  # The steps after which the learning rate was lowered.
    lr_scale: float = 1.0  # What that leaves of it.

    @property
    def epochs(self) -> float:
        """At the last validation."""
        return self.history[-1]["epoch"] if self.history else 0.0

    def best_scores(self) -> dict[str, float]:
        """The kept model's validation scores; empty before the first."""
        row = next((row for row in self.history if row["step"] == self.best_step), {})
        return {name.removeprefix("val_"): value for name, value in row.items() if name.startswith("val_")}


@dataclass
class State:
    run: dict[str, Any]  # Settings and facts that the loop only carries along.
    progress: Progress = field(default_factory=Progress)
    weights: dict[str, Tensor] = field(default_factory=dict)
    best: dict[str, Tensor] = field(default_factory=dict)
    baseline: dict[str, Tensor] = field(default_factory=dict)
    moments: dict[str, Tensor] = field(default_factory=dict)  # The optimiser's tensors, as "parameter.name".
    random: dict[str, Tensor] = field(default_factory=dict)
    scalars: dict[str, Any] = field(default_factory=dict)  # The rest of the optimiser, and the loss scaler.

    def capture(self, model: Model, optimizer: torch.optim.Optimizer, scaler: Any, device: torch.device) -> None:
        saved = optimizer.state_dict()
        found = {f"{index}.{name}": value for index, own in saved["state"].items() for name, value in own.items()}
        entries = {key: found[key] for key in sorted(found)}  # The processes must gather them in one order.
        self.weights = model.own_state()
        self.moments = {key: shards.full_tensor(x).cpu() for key, x in entries.items() if isinstance(x, Tensor)}
        self.scalars = {
            "entries": {key: value for key, value in entries.items() if key not in self.moments},
            # Some optimisers count their steps in the group, as a number or as a tensor.
            "steps": [int(group["step"]) if "step" in group else None for group in saved["param_groups"]],
            "scaler": scaler.state_dict() if scaler else None,
        }
        self.random = {"cpu": torch.get_rng_state()}
        if device.type != "cpu":
            self.random[device.type] = torch.get_device_module(device).get_rng_state(device)

    def restore(self, optimizer: torch.optim.Optimizer, scaler: Any, device: torch.device) -> None:
        """All but the weights, which the model needs before it is sharded."""
        if not self.scalars:  # Saved before the loop began.
            return
        saved, parameters = optimizer.state_dict(), [p for group in optimizer.param_groups for p in group["params"]]
        for key, value in {**self.moments, **self.scalars["entries"]}.items():
            index, name = key.split(".", 1)
            saved["state"].setdefault(int(index), {})[name] = (
                shards.shard_like(value, parameters[int(index)]) if key in self.moments else value
            )
        for group, step in zip(saved["param_groups"], self.scalars["steps"], strict=True):
            if step is not None:
                group["step"] = step
        optimizer.load_state_dict(saved)
        if scaler and self.scalars["scaler"]:
            scaler.load_state_dict(self.scalars["scaler"])
        torch.set_rng_state(self.random["cpu"])
        if device.type != "cpu" and device.type in self.random:
            torch.get_device_module(device).set_rng_state(self.random[device.type], device)

    def write(self, path: Path) -> None:
        tensors = {f"{part}/{key}": value for part in _TENSORS for key, value in getattr(self, part).items()}
        rest: dict[str, Any] = {"run": self.run, "progress": asdict(self.progress), "scalars": self.scalars}
        rest["format_version"] = folder.FORMAT_VERSION
        # As a tensor, because safetensors limits the size of its header.
        tensors["json"] = torch.frombuffer(bytearray(json.dumps(rest).encode()), dtype=torch.uint8)
        files.write_tensors(path, tensors)

    @classmethod
    def read(cls, path: Path) -> "State":
        """Only the leader needs the file."""
        tensors: dict[str, Tensor] = {}
        world.current().on_main_process(lambda: tensors.update(_read_own(path)))
        tensors = world.current().broadcast(tensors)
        with files.reading(path):
            rest = json.loads(tensors.pop("json").numpy().tobytes())
            folder.require_known_format(path, rest["format_version"])
            if "masks" in rest["run"]:  # Version 0.1.0 kept a segmenter's fingerprint in two parts.
                rest["run"]["data"] = rest["run"].pop("masks")
            parts: dict[str, Any] = {part: {} for part in _TENSORS}
            for key, value in tensors.items():
                part, name = key.split("/", 1)
                parts[part][name] = value
            return cls(rest["run"], Progress(**rest["progress"]), scalars=rest["scalars"], **parts)


_TENSORS = ("weights", "best", "baseline", "moments", "random")


def snapshot(model: Model) -> dict[str, Tensor]:
    """Its weights as they now are, on the CPU."""
    return {key: value.to("cpu", copy=True) for key, value in model.own_state().items()}


def _read_own(path: Path) -> dict[str, Tensor]:
    if not files.read_stamp(path):
        raise ModelError(f"{path} was written by another program. Restore it, or train again with --overwrite.")
    return files.read_tensors(path)
