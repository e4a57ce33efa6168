"""A call of `train`, checked, as each task's training gets it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from foveal.config import TrainConfig
from foveal.models.base import Model
from foveal.runs import folder
from foveal.runs.console import Console
from foveal.runs.loop import Batches, Loop, accelerator_for
from foveal.runs.state import Progress, State
from foveal.tasks.task import Task


@dataclass(frozen=True)
class Job:
    data: Any
    out: Path
    asked: Mapping[str, Any]  # The user's own settings.
    config: TrainConfig  # Those over the defaults, or the saved ones of a run that resumes.
    state: State | None  # Of a run that resumes.
    device: torch.device
    precision: str
    console: Console
    started: float

    @property
    def hardware(self) -> str:
        return f"{self.device}, {self.precision}"

    def begin(self, run: dict[str, Any], model: Model, config: TrainConfig) -> State:
        """Take the folder over. The state goes in first, so that whatever a kill leaves there can be resumed."""
        progress, spent = Progress(), time.monotonic() - self.started
        if config.minutes is not None and (config.model, config.task) != ("linear", "classify"):
            budget = config.minutes * 60
            if spent > budget / 2:
                self.console.say(
                    f"Note: Getting ready took {spent:.0f} s. Training still gets half of the time budget."
                )
            progress.allowed = max(budget - spent, budget / 2)
        state = State(run, progress, weights=model.own_state())
        folder.clear(self.out)
        state.write(self.out / folder.RESUME)
        return state

    def loop(
        self, model: Model, task: Task, batches: Batches, config: TrainConfig, state: State, **pacing: Any
    ) -> None:
        """`pacing` is `closing_steps`, and perhaps `fewest_steps`, as in `Loop`."""
        if self.state:
            self.console.say(f"Resuming {self.out} at {state.progress.done:.0%}.")
        with accelerator_for(self.device, self.precision) as accelerator:
            where: Any = {"accelerator": accelerator, "device": self.device, "state": state, "out": self.out}
            Loop(model, task, batches, config, **pacing, **where).run(self.console)
