"""Sending each row of metrics.jsonl to TensorBoard and the other trackers that accelerate knows."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from foveal.config import TrainConfig, unknown_name
from foveal.config.resolve import flatten
from foveal.errors import ConfigError
from foveal.storage import files

PROJECT = "foveal"


def check_trackers(names: Sequence[str]) -> None:
    """accelerate would leave out one that is not installed, and say nothing."""
    from accelerate import tracking

    for name in names:
        if name not in tracking.LOGGER_TYPE_TO_CLASS:
            raise ConfigError(unknown_name("tracker", name, tracking.LOGGER_TYPE_TO_CLASS))
        if name not in map(str, tracking.get_available_trackers()):
            raise ConfigError(f"The tracker {name} is not installed. Run `pip install {name}`, or leave it out.")


@contextmanager
def tracking(accelerator: Accelerator, config: TrainConfig) -> Iterator[None]:
    """Only the leader's trackers do anything."""
    if config.trackers:
        given = {key: x for key, x in flatten(asdict(config)) if x is not None}
        accelerator.init_trackers(PROJECT, {k: x if isinstance(x, int | float) else str(x) for k, x in given.items()})
    try:
        yield
    finally:
        for tracker in accelerator.trackers:  # Its own end_training would also close the process group.
            tracker.finish()


def log(accelerator: Accelerator, row: Mapping[str, Any]) -> None:
    """train_loss becomes train/loss, so that the trackers group their plots."""
    named = {key.replace("_", "/", key.startswith(("train_", "val_"))): x for key, x in row.items() if key != "step"}
    accelerator.log(named, step=row["step"])


def require_own_folder(names: Sequence[str], logs: Path) -> None:
    if names and _leads_away(logs):
        raise ConfigError(f"{logs} is a link or holds one, and a run writes only in its own folder. Remove the link.")


def remove_events(logs: Path) -> None:
    """TensorBoard would draw them into the curves of a run that replaces theirs."""
    for path in () if _leads_away(logs) else (logs / PROJECT).glob("events.out.tfevents.*"):
        with files.writing(path):
            path.unlink()


def _leads_away(logs: Path) -> bool:
    return logs.is_symlink() or (logs / PROJECT).is_symlink()
