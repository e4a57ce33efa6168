"""The one training loop."""

import json
import math
import os
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import Tensor

from foveal.config import TrainConfig
from foveal.errors import ConfigError
from foveal.models.base import Model
from foveal.runs import files, folder
from foveal.runs.console import Console, clock
from foveal.runs.optimizers import create_optimizer, learning_rate, own_rates
from foveal.runs.state import State
from foveal.runs.stopping import Stopped, stop_requests
from foveal.tasks.task import Task
from foveal.types import Batch

_REPORT_SECONDS = 2.0


class Batches(Protocol):
    steps_per_epoch: int

    def starting_at(self, step: int, workers: int) -> Generator[Batch, None, None]:
        """Batches without end, each of which depends on its step alone."""


@contextmanager
def accelerator_for(device: torch.device, precision: str) -> Iterator[Accelerator]:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ConfigError("foveal trains in one process. Start it without torchrun or accelerate launch.")
    # accelerate keeps its precision in a process-wide singleton, and refuses a second run that differs.
    state = AcceleratorState._shared_state
    callers = dict(state)
    AcceleratorState._reset_state(reset_partial_state=not callers)
    try:
        mixed = "no" if precision == "fp32" else precision
        yield Accelerator(cpu=device.type == "cpu", mixed_precision=mixed, device_placement=False)
    finally:
        AcceleratorState._reset_state(reset_partial_state=not callers)
        state.update(callers)


class Loop:
    """Trains to the end of the schedule, from wherever `state` stands, and keeps the best weights in `out`.

    The scoring afterwards takes as long as `closing_steps` steps, for which a time budget leaves room. Validation
    follows every epoch, or as few epochs as have `fewest_steps` steps.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        batches: Batches,
        config: TrainConfig,
        *,
        accelerator: Accelerator,
        device: torch.device,
        state: State,
        out: Path,
        closing_steps: float,
        fewest_steps: int = 1,
    ) -> None:
        self.task, self.batches, self.config, self.accelerator = task, batches, config, accelerator
        self.device, self.state, self.progress, self.out = device, state, state.progress, out
        self.closing_steps = closing_steps
        self.period = -(-fewest_steps // batches.steps_per_epoch) * batches.steps_per_epoch
        self.bare = model.to(device)
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = create_optimizer(model, config.optim, own_rates(config))
        self.parts: tuple[Any, ...] = model, optimizer, accelerator.scaler, device
        torch.manual_seed(config.seed + 1)  # However many numbers building the model has drawn.
        state.restore(*self.parts)
        self.model, self.optimizer = accelerator.prepare(model, optimizer)
        # They stay on the device, so that a step never waits for it.
        self.loss_sums = {name: torch.tensor(value, device=device) for name, value in self.progress.loss_sums.items()}

    def run(self, console: Console) -> None:
        progress = self.progress
        # The folder may be ahead of the saved state, if the last sitting was killed.
        files.write_bytes(self.out / folder.METRICS, "".join(map(metrics_line, progress.history)).encode())
        if self.state.best:
            folder.write_weights(self.out, self.state.best)
        self._save()

        saved = time.monotonic()
        began = saved - progress.seconds
        stream = self.batches.starting_at(progress.step, self.config.input.workers or 0)
        self.model.train()
        with stop_requests() as requests, console.training() as show, closing(stream), self._unwrapping():
            while progress.done < 1:
                rate = self._step(next(stream))
                progress.step += 1
                progress.seconds = time.monotonic() - began
                progress.done = self._share_done()
                if progress.done >= 1 or progress.step % self.period == 0:
                    self._validate(rate)
                show(progress.done, self._status())
                if requests or progress.done >= 1 or time.monotonic() - saved >= self.config.save_every:
                    self._save()
                    saved = time.monotonic()
                if requests:
                    where = f"Stopped at {progress.done:.0%}, and saved in {self.out}."
                    raise Stopped(f"{where} Run the same command with --resume to go on.", requests[0])

    @contextmanager
    def _unwrapping(self) -> Iterator[None]:
        """accelerate patches autocast into the model itself. What follows training must see it as it will be loaded."""
        try:
            yield
        finally:
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)

    def _step(self, batch: Batch) -> float:
        settings, done = self.config.optim, self.progress.done
        assert self.config.lr is not None
        alone = self.config.epochs == self.batches.steps_per_epoch == 1  # It would stay at the foot of the warm-up.
        rate = self.config.lr if alone else learning_rate(done, self.config.lr, settings)
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["share"]
        self.bare.set_progress(done)
        size = len(batch[0])
        for part in zip(*(x.to(self.device).tensor_split(min(size, settings.accumulate)) for x in batch), strict=True):
            share = len(part[0]) / size
            terms = {name: term * share for name, term in self.task.loss(self.model, type(batch)(*part), done).items()}
            self.accelerator.backward(sum(terms.values()))
            for name, term in terms.items():
                self.loss_sums[name] = self.loss_sums.get(name, 0) + term.detach()
        if settings.clip_norm:
            self.accelerator.clip_grad_norm_(self.trained, settings.clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return rate

    def _share_done(self) -> float:
        progress = self.progress
        if progress.allowed is None:
            return progress.step / ((self.config.epochs or 1) * self.batches.steps_per_epoch)
        scoring = self.closing_steps * progress.seconds / progress.step
        available = max(progress.allowed - scoring - _REPORT_SECONDS, 0.5 * progress.allowed)
        return min(1.0, max(progress.done, progress.seconds / available))

    def _validate(self, rate: float) -> None:
        progress = self.progress
        steps = progress.step - (progress.history[-1]["step"] if progress.history else 0)
        losses = {name: total / steps for name, total in self._checked_losses().items()}
        self.loss_sums = {}
        scores = self.task.validate(self.model.eval())
        self.model.train()
        best = progress.best_scores()
        if not best or self.config.input.train_on_val or self.task.rank(scores) > self.task.rank(best):
            progress.best_step = progress.step
            self.state.best = {key: value.to("cpu", copy=True) for key, value in self.bare.own_state().items()}
            folder.write_weights(self.out, self.state.best)
        row = {"step": progress.step, "epoch": progress.step / self.batches.steps_per_epoch}
        row |= {"seconds": round(progress.seconds, 2), "lr": rate, "train_loss": sum(losses.values())}
        row |= {f"train_{name}": value for name, value in losses.items() if len(losses) > 1}
        progress.history.append(row | {f"val_{name}": value for name, value in scores.items()})
        with files.writing(self.out / folder.METRICS), open(self.out / folder.METRICS, "a") as file:
            file.write(metrics_line(progress.history[-1]))

    def _checked_losses(self) -> dict[str, float]:
        """Called before anything is saved, so that a run which diverges leaves its last good files alone."""
        losses = {name: float(total) for name, total in self.loss_sums.items()}
        largest: list[Tensor] = [parameter.detach().abs().max() for parameter in self.trained if parameter.numel()]
        if not all(map(math.isfinite, [*losses.values(), float(torch.stack(largest).max())])):
            kept = f" The best model so far is in {self.out}." if self.state.best else ""
            raise ConfigError(
                f"Training diverged by step {self.progress.step}: the loss is not finite.{kept} "
                f"Train again with --overwrite and an --lr well below {self.config.lr:g}."
            )
        return losses

    def _save(self) -> None:
        self.progress.loss_sums = self._checked_losses()
        self.state.capture(*self.parts)
        self.state.write(self.out / folder.RESUME)

    def _status(self) -> str:
        progress = self.progress
        epoch = -(-progress.step // self.batches.steps_per_epoch)
        parts = [f"{clock(progress.seconds * (1 - progress.done) / max(progress.done, 1e-9))} left"]
        parts.append(f"epoch {epoch}" + (f"/{self.config.epochs}" if self.config.epochs else ""))
        if progress.history:
            parts.append(self.task.status({k.removeprefix("val_"): v for k, v in progress.history[-1].items()}))
        return ", ".join(parts)


def metrics_line(row: dict[str, float]) -> str:
    return json.dumps(row) + "\n"
