"""A call of `train`, checked, as each task's training gets it."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from foveal.bench.costs import count_parameters
from foveal.config import TrainConfig
from foveal.console import Console
from foveal.engine import trackers
from foveal.engine.baseline import Baseline
from foveal.engine.evaluation import read_record
from foveal.engine.loop import Batches, Loop, accelerator_for
from foveal.engine.processes import launcher_asks
from foveal.engine.replicas import LARGE, Replica, ShardedReplica
from foveal.engine.run import Run
from foveal.engine.state import Progress, State
from foveal.errors import DatasetError
from foveal.models.base import Model
from foveal.parallel import world
from foveal.storage import folder, publishing
from foveal.storage.hub import model_folder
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
        size = world.current().size
        return f"{self.device if size == 1 else f'{size} processes on {self.device.type}'}, {self.precision}"

    def announce(self, facts: Mapping[str, str], notes: Sequence[str]) -> None:
        for line in [f"{name}: {text}." for name, text in facts.items()] + [f"Note: {note}" for note in notes]:
            self.console.say(line)

    def require_same(self, what: str, source: object, fingerprint: object, key: str = "data") -> None:
        """A run goes on only with the data that it began on."""
        if self.state and self.state.run[key] != fingerprint:
            raise DatasetError(
                f"The {what} in {source} are not those that {self.out} was started on. Restore them, "
                f"or start a new run from its model with --init {self.out} and another --out."
            )

    def begin(self, run: dict[str, Any], model: Model, config: TrainConfig, baseline: Baseline | None = None) -> State:
        """Start a new run. `run` is what resuming it will need besides the settings; "data" is the fingerprint.

        An earlier model in the folder stays there until this run has one of its own.
        """
        found = world.current().all_gather([run["data"], time.monotonic() - self.started])
        if any(data != found[0][0] for data, _ in found):
            raise DatasetError(f"The processes find different data in {self.data}. Give every machine the same files.")
        progress, spent = Progress(), max(seconds for _, seconds in found)
        if config.minutes is not None and (config.model, config.task) != ("linear", "classify"):
            budget = config.minutes * 60
            if spent > budget / 2:
                self.console.say(
                    f"Note: Getting ready took {spent:.0f} s. Training still gets half of the time budget."
                )
            progress.allowed = max(budget - spent, budget / 2)
        state = State({"settings": asdict(config), **run}, progress, weights=model.own_state())
        if baseline and config.adapt.fallback:
            baseline.enter(state)
        world.current().on_main_process(lambda: publishing.make_way(self.out))
        state.write(self.out / folder.RESUME)
        world.current().on_main_process(lambda: trackers.remove_events(self.out / folder.LOGS))
        return state

    def describe(self, task: str, model: Model, config: TrainConfig, facts: Mapping[str, Any], **beside: Any) -> None:
        """`facts` go into config.json. `beside` is `splits` or `context`, as in `publishing.stage`."""
        if config.init and not self.state and "splits" in beside:
            self._note_overlap(config.init, beside["splits"].get("val", ()))
        described = {**facts, "training": asdict(config)}
        publishing.stage(self.out, task, model, described, outdated=publishing.OF_A_RUN, **beside)

    def _note_overlap(self, init: str, validation: Sequence[str]) -> None:
        with warnings.catch_warnings(action="ignore"):
            known = set(validation).intersection(read_record(model_folder(init))["train"])
        if known:
            self.console.say(
                f"Note: {init} was trained on {len(known):,} of these {len(validation):,} validation inputs, which "
                "flatters their scores. Use its --seed, or give a val split of your own."
            )

    def loop(
        self, model: Model, task: Task, batches: Batches, config: TrainConfig, state: State, **pacing: Any
    ) -> None:
        """`pacing` is `closing_steps`, and perhaps `fewest_steps` and `adapting`, as in `Loop`."""
        if self.state:
            self.console.say(f"Resuming {self.out} at {state.progress.done:.0%}.")
        size, replica = world.current().size, Replica
        large = launcher_asks("USE_FSDP") or count_parameters(model, trained=True) >= LARGE
        if size > 1 and (large if config.shard is None else config.shard):
            replica = ShardedReplica
            self.console.say(f"The trained matrices are sharded over {size} processes.")
        elif config.shard:
            self.console.say("Note: --shard needs several processes, from torchrun or accelerate launch.")
        if (rows := -(-(config.batch_size or 1) // config.optim.accumulate)) < size:
            self.console.say(f"Note: {size} processes share {rows} at a time, so some are idle. Raise --batch-size.")
        logs = config.trackers or (), self.out / folder.LOGS
        trackers.require_own_folder(*logs)
        with accelerator_for(self.device, self.precision, *logs) as accelerator, trackers.tracking(accelerator, config):
            where: Any = {"accelerator": accelerator, "device": self.device, "state": state, "out": self.out}
            Loop(model, task, batches, config, replica=replica, **pacing, **where).run(self.console)

    def conclude(self, finish: Callable[..., Run], *arguments: Any, **options: Any) -> Run:
        """The leader alone scores the saved model and writes the report. Every process gets the result."""
        if world.current().size == 1:
            return finish(*arguments, **options)
        return run_on_main_process(self.out, lambda: finish(*arguments, **options))


def run_on_main_process(out: Path, work: Callable[[], Run]) -> Run:
    return Run(**world.current().on_main_process(lambda: asdict(work()) | {"folder": None}) | {"folder": out})
