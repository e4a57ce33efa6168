"""A run in words, for the terminal and the report."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from foveal.config import TrainConfig
from foveal.console import clock
from foveal.engine.state import Progress
from foveal.text import counted

_UNBOUNDED = "regress", "complete", "detect"  # Their losses may start near zero, so a ratio means nothing.


def origin(config: TrainConfig) -> str:
    """The model, and what it starts from."""
    start = f"from {config.init}" if config.init else f"on {config.backbone}" if config.backbone else "from scratch"
    return f"{config.model} {start}"


def schedule(config: TrainConfig, hardware: str, *details: str, batches: str | None = None) -> str:
    length = f"{config.minutes:g} min in all" if config.minutes else counted(config.epochs or 0, "epoch")
    balance = ["classes drawn equally often"] * bool(config.input.balance)
    rate = f"{config.optim.name} at {config.lr:g}"
    return ", ".join([length, f"batches of {batches or config.batch_size}", *balance, *details, rate, hardware])


def page_facts(
    config: TrainConfig, name: str, progress: Progress, facts: Mapping[str, str], notes: Sequence[str]
) -> dict[str, Any]:
    """What all reports have in common. Warns of a run that went badly."""
    epochs, warned = progress.epochs, []
    passes = f"{round(epochs, 1):,.10g} epoch{'s' * (epochs != 1)}"
    length = f"{passes}, {counted(progress.step, 'step')}, in {clock(progress.seconds)}"
    losses = [row["train_loss"] for row in progress.history if "train_loss" in row]
    if losses and not progress.back_offs and losses[-1] > 2 * losses[0] > 0 and config.task not in _UNBOUNDED:
        warned.append(
            f"The training loss rose from {losses[0]:.2f} to {losses[-1]:.2f}. Train again with a lower --lr."
        )
    if steps := progress.back_offs:
        warned.append(
            f"The training loss rose {counted(len(steps), 'time')}, last by step {steps[-1]:,} of {progress.step:,}. "
            f"Each time the run went back to its best weights, and in all the learning rate fell from {config.lr:g} to "
            f"{(config.lr or 0) * progress.lr_scale:.2g}. A run that starts with that --lr may do better."
        )
    if epochs and progress.best_step == 0:
        warned.append(f"No epoch validated better than the model that this run started with, from {config.init}.")
    if 0 < epochs < 1:
        warned.append(f"The time ran out after {epochs:.0%} of one pass over the data. Give more --minutes.")
    for warning in warned:
        warnings.warn(warning, stacklevel=4)
    return {
        "title": f"{config.model} on {name}",
        "facts": {**facts, **({"Trained for": length} if epochs else {}), "Seed": str(config.seed)},
        "notes": [*notes, *warned],
        "history": progress.history,
        "best_step": progress.best_step,
        "trained_on_val": config.input.train_on_val,
    }
