"""The one training loop."""

import json
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import Tensor

from foveal.console import Console, clock
from foveal.data.batches import RankBatches
from foveal.engine import backoff, baseline, trackers
from foveal.engine.optimizers import create_optimizer, learning_rate, own_rates
from foveal.engine.processes import launcher_asks
from foveal.engine.replicas import LARGE, Replica, ShardedReplica
from foveal.engine.state import State, snapshot
from foveal.engine.stopping import Stopped, stop_requests
from foveal.errors import ConfigError
from foveal.models.base import count_parameters
from foveal.parallel import rows, shards, world
from foveal.storage import files, folder
from foveal.tasks.base import Task
from foveal.types import Batch

_REPORT_SECONDS = 2.0
# accelerate's FSDP is plain DDP on a CPU, and its accumulation would scale the loss a second time.
_OURS_TO_DO = "ACCELERATE_USE_FSDP", "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"


def run_loop(task: Task, state: State, out: Path, precision: str) -> None:
    config, console, size, replica = task.config, task.job.console, world.current().size, Replica
    if task.job.resumed:
        console.say(f"Resuming {out} at {state.progress.done:.0%}.")
    large = launcher_asks("USE_FSDP") or count_parameters(task.model, trained=True) >= LARGE
    if size > 1 and (large if config.shard is None else config.shard):
        replica = ShardedReplica
        console.say(f"The trained matrices are sharded over {size} processes.")
    elif config.shard:
        console.say("Note: --shard needs several processes, from torchrun or accelerate launch.")
    if (at_once := -(-(config.batch_size or 1) // config.optim.accumulate)) < size:
        console.say(f"Note: {size} processes share {at_once} at a time, so some are idle. Raise --batch-size.")
    logs = config.trackers or (), out / folder.LOGS
    trackers.require_own_folder(*logs)
    with accelerator_for(task.job.device, precision, *logs) as accelerator, trackers.tracking(accelerator, config):
        Loop(task, state, out, replica, accelerator).run(console)


@contextmanager
def accelerator_for(device: torch.device, precision: str, trackers: Sequence[str], logs: Path) -> Iterator[Accelerator]:
    # accelerate keeps its precision in a process-wide singleton, and refuses a second run that differs.
    state = AcceleratorState._shared_state
    callers, hidden = dict(state), {name: os.environ.pop(name) for name in _OURS_TO_DO if name in os.environ}
    AcceleratorState._reset_state(reset_partial_state=not callers)
    try:
        options: Any = {"mixed_precision": "no" if precision == "fp32" else precision, "device_placement": False}
        yield Accelerator(cpu=device.type == "cpu", log_with=list(trackers) or None, project_dir=logs, **options)
    finally:
        AcceleratorState._reset_state(reset_partial_state=not callers)
        state.update(callers)
        os.environ.update(hidden)


class Loop:
    """Trains to the end of the schedule, from wherever `state` stands, and keeps the best weights in `out`.

    Validation follows every epoch, or as few epochs as have the task's `min_steps`. If the loss of a task that is
    `adapting` rises, the loop goes back to its best weights and lowers the learning rate.
    """

    def __init__(self, task: Task, state: State, out: Path, replica: type[Replica], accelerator: Accelerator) -> None:
        model, batches, config, device = task.model, task.batches, task.config, task.job.device
        self.task, self.batches, self.config, self.accelerator = task, batches, config, accelerator
        self.device, self.state, self.progress, self.out = device, state, state.progress, out
        self.closing_steps, self.backs_off = task.closing_steps(), task.adapting and config.adapt.back_off
        self.start_competes = task.adapting and config.adapt.fallback and config.init is not None
        self.period = -(-task.min_steps // batches.steps_per_epoch) * batches.steps_per_epoch
        self.world = world.current()
        self.micro_batches = rows.MicroBatches(self.world.rank, self.world.size, config.optim.accumulate)
        if isinstance(batches, RankBatches):
            batches.micro_batches = self.micro_batches
        model.load_own_state(state.weights)
        if self.backs_off and not state.best:
            state.best = snapshot(model)
        self.model, self.replica = model, replica(model, accelerator, device, self.world)
        if config.optim.compile:
            self.replica.compile(accumulates=config.optim.accumulate > 1)
        optimizer = create_optimizer(self.replica.learner, config.optim, own_rates(config))
        self.parts: tuple[Any, ...] = optimizer, accelerator.scaler, device
        torch.manual_seed(config.seed + 1)  # However many numbers building the model has drawn.
        state.restore(*self.parts)
        self.optimizer = accelerator.prepare_optimizer(optimizer)
        # They stay on the device, so that a step never waits for it.
        sums = self.progress.loss_sums.items()
        self.loss_sums = {name: torch.tensor(value * self.world.is_main, device=device) for name, value in sums}
        self.step_losses: list[Tensor] = []

    def run(self, console: Console) -> None:
        progress = self.progress
        if progress.history:  # The folder may be ahead of the saved state, if the last sitting was killed.
            self._publish(progress.best_scores())
            write_metrics(self.out, progress.history)
        self._save()

        saved, began = progress.seconds, time.monotonic() - progress.seconds
        stream = self.batches.starting_at(progress.step, self.batches.workers)
        with stop_requests() as requests, console.training() as show, closing(stream), self.replica.training():
            if self.start_competes and not progress.history:
                self._validate(0.0, console)
            while progress.done < 1:
                asked = time.monotonic()
                batch = next(stream)
                progress.waited += time.monotonic() - asked
                rate = self._step(batch)
                progress.step += 1
                # One clock and one request to stop, or the processes would take different branches.
                own = [time.monotonic() - began, requests[0] if requests else 0]
                progress.seconds, stop = self.world.all_max(torch.tensor(own, dtype=torch.float64)).tolist()
                progress.done = self._share_done()
                if self.backs_off and (progress.step % backoff.PERIOD == 0 or progress.done >= 1):
                    self._watch_loss(console)
                if progress.done >= 1 or progress.step % self.period == 0:
                    self._validate(rate, console)
                show(progress.done, self._status())
                if stop or progress.done >= 1 or progress.seconds - saved >= self.config.save_every:
                    self._save()
                    saved = float(self.world.all_max(torch.tensor(time.monotonic() - began, dtype=torch.float64)))
                if stop:
                    where = f"Stopped at {progress.done:.0%}, and saved in {self.out}."
                    raise Stopped(f"{where} Run the same command with --resume to go on.", int(stop))

    def _step(self, batch: Batch | list[Batch]) -> float:
        """A list is one batch, in pieces that are padded to different lengths."""
        settings, done, replica = self.config.optim, self.progress.done, self.replica
        assert self.config.lr is not None
        alone = self.config.epochs == self.batches.steps_per_epoch == 1  # It would stay at the foot of the warm-up.
        rate = self.config.lr if alone else learning_rate(done, self.config.lr, settings)
        rate *= self.progress.lr_scale
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["share"]
        replica.learner.set_progress(done)
        self.model.set_progress(done)
        pieces = [self._own_rows(piece) for piece in (batch if isinstance(batch, list) else [batch])]
        size = sum(count for count, _ in pieces)
        parts = [part for count, own in pieces for part in self._micro_batches(count, own)]
        total: Any = 0
        if settings.compile:
            torch.compiler.cudagraph_mark_step_begin()
        for hand, part in parts:
            held = rows.use_rank_rows(hand if self.world.size > 1 else None)
            with held, nullcontext() if hand is parts[-1][0] else replica.accumulating():
                terms = self.task.loss(replica.stepping, part, done)
                terms = {name: term * (hand.num_rows / size) for name, term in terms.items()}
                replica.backward(torch.stack(list(terms.values())).sum())
            for name, term in terms.items():
                self.loss_sums[name] = self.loss_sums.get(name, 0) + term.detach()
                total = total + term.detach()
        self.step_losses += [total] * self.backs_off
        replica.finish_gradients(settings.clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return rate

    def _own_rows(self, batch: Batch) -> tuple[int, Batch]:
        """How many rows the whole batch has, and this process's."""
        if isinstance(self.batches, RankBatches):
            return self.batches.batch_size, batch
        size = len(batch[0])
        return size, batch if self.world.size == 1 else type(batch)(*(x[self.micro_batches.rows(size)] for x in batch))

    def _micro_batches(self, size: int, own: Batch) -> list[tuple[rows.RankRows, Batch]]:
        hands = self.micro_batches.split(size)
        parts = zip(*(_sent(x, self.device).split([len(hand.rows) for hand in hands]) for x in own), strict=True)
        return [(hand, type(own)(*part)) for hand, part in zip(hands, parts, strict=True)]

    def _share_done(self) -> float:
        progress = self.progress
        if progress.allowed is None:
            return progress.step / ((self.config.epochs or 1) * self.batches.steps_per_epoch)
        scoring = self.closing_steps * progress.seconds / progress.step
        available = max(progress.allowed - scoring - _REPORT_SECONDS, 0.5 * progress.allowed)
        return min(1.0, max(progress.done, progress.seconds / available))

    def _watch_loss(self, console: Console) -> None:
        progress = self.progress
        self._gather_losses()
        latest = progress.latest_losses
        if backoff.has_exploded((progress.first_losses or latest)[0], latest[-backoff.PERIOD :]):
            self._back_off(backoff.EXPLODED, console)
        elif progress.done < 1 and len(latest) >= backoff.window(self.config.batch_size or 1):
            progress.first_losses, progress.latest_losses = progress.first_losses or latest, []
            if backoff.has_risen(progress.first_losses, latest):
                self._back_off(backoff.RISEN, console)

    def _gather_losses(self) -> None:
        if self.step_losses:
            self.progress.latest_losses += self.world.all_sum(torch.stack(self.step_losses)).tolist()
        self.step_losses = []

    def _back_off(self, factor: float, console: Console) -> None:
        progress = self.progress
        self.replica.load(self.state.best)
        self.optimizer.state.clear()
        self.loss_sums, self.step_losses, progress.latest_losses = {}, [], []
        progress.back_offs.append(progress.step)
        progress.lr_scale *= factor
        if len(progress.back_offs) == 1:
            console.say("The training loss rose, so the run goes back to its best weights, at a lower learning rate.")

    def _validate(self, rate: float, console: Console) -> None:
        progress, scores = self.progress, self._scores()
        if self.backs_off and self._not_finite(scores):
            self._back_off(backoff.EXPLODED, console)
            scores = self._scores()
        self._require_finite(scores)
        best = progress.best_scores()
        if not best or self.config.input.train_on_val or self.task.replaces(scores, best):
            progress.best_step, self.state.best = progress.step, snapshot(self.model)
            self._publish(scores)
        row = {"step": progress.step, "epoch": progress.step / self.batches.steps_per_epoch}
        row |= {"seconds": round(progress.seconds, 2), "lr": rate}
        steps = progress.step - max([0, *progress.back_offs, *(x["step"] for x in progress.history[-1:])])
        if losses := {name: total / steps for name, total in self._sums().items()}:
            row["train_loss"] = sum(losses.values())
            row |= {f"train_{name}": value for name, value in losses.items() if len(losses) > 1}
        self.loss_sums = {}
        progress.history.append(row | {f"val_{name}": value for name, value in scores.items()})
        write_metrics(self.out, progress.history)
        if self.world.is_main:
            trackers.log(self.accelerator, progress.history[-1])

    def _scores(self) -> dict[str, float]:
        """Empty for a model that has diverged, whose outputs some metrics could not take."""
        if self._not_finite():
            return {}
        with self.replica.scoring():
            scores = self.task.validate(self.model.eval())
        self.replica.stepping.train()
        return scores

    def _publish(self, scores: Mapping[str, float]) -> None:
        baseline.publish(self.out, self.state, self.task, scores)

    def _sums(self) -> dict[str, float]:
        return {name: float(self.world.all_sum(total)) for name, total in self.loss_sums.items()}

    def _not_finite(self, scores: Mapping[str, float] = {}) -> str | None:
        sums = [
            shards.full_tensor(parameter.detach().sum()) for parameter in self.replica.trained
        ]  # A NaN survives a sum.
        found = {"the loss": self._sums().values(), "a weight": [float(torch.stack(sums).sum())]}
        ranked = {"the validation score": self.task.rank(scores) if scores else ()}
        return next((what for what, values in (found | ranked).items() if not all(map(math.isfinite, values))), None)

    def _require_finite(self, scores: Mapping[str, float] = {}) -> None:
        """Called before anything is saved, so that a run which diverges leaves its last good files alone."""
        if what := self._not_finite(scores):
            kept = f" The best model so far is in {self.out}." if self.progress.history else ""
            raise ConfigError(
                f"Training diverged by step {self.progress.step}: {what} is not finite.{kept} "
                f"Train again with --overwrite and an --lr well below {self.config.lr:g}."
            )

    def _save(self) -> None:
        if not self.backs_off:  # Otherwise the best weights are there to go back to.
            self._require_finite()
        self.progress.loss_sums = self._sums()
        self._gather_losses()
        self.replica.catch_up()
        self.state.capture(self.model, *self.parts)
        self.state.write(self.out / folder.RESUME)

    def _status(self) -> str:
        progress = self.progress
        epoch = -(-progress.step // self.batches.steps_per_epoch)
        parts = [f"{clock(progress.seconds * (1 - progress.done) / max(progress.done, 1e-9))} left"]
        parts.append(f"epoch {epoch}" + (f"/{self.config.epochs}" if self.config.epochs else ""))
        if progress.history:
            latest = {name.removeprefix("val_"): value for name, value in progress.history[-1].items()}
            parts.append(f"validation {self.task.metric.name} {self.task.headline(latest)}")
        return ", ".join(parts)


def _sent(x: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the steps before it."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and x.is_cpu else x.to(device)


def write_metrics(out: Path, rows: Iterable[dict[str, float]]) -> None:
    """Whole each time, so that a kill or a full disk leaves no half line."""
    files.write_bytes(out / folder.METRICS, "".join(json.dumps(row) + "\n" for row in rows).encode())
