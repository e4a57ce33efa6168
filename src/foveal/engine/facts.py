"""A finished run in words, for its report."""

import warnings
from collections.abc import Mapping
from typing import Any

from foveal.console import clock
from foveal.engine.state import Progress
from foveal.tasks.base import Task
from foveal.text import counted


def page_facts(task: Task, progress: Progress, facts: Mapping[str, str]) -> dict[str, Any]:
    """What all reports have in common. Warns of a run that went badly."""
    config, epochs, warned = task.config, progress.epochs, []
    passes = f"{round(epochs, 1):,.10g} epoch{'s' * (epochs != 1)}"
    length = f"{passes}, {counted(progress.step, 'step')}, in {clock(progress.seconds)}"
    losses = [row["train_loss"] for row in progress.history if "train_loss" in row]
    if losses and not progress.back_offs and losses[-1] > 2 * losses[0] > 0 and task.loss_starts_high:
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
        "title": f"{config.model} on {task.data.name}",
        "facts": {**facts, **({"Trained for": length} if epochs else {}), "Seed": str(config.seed)},
        "notes": [*task.data.notes, *warned],
        "history": progress.history,
        "best_step": progress.best_step,
        "trained_on_val": config.input.train_on_val,
    }
