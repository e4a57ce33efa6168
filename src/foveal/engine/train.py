"""From data to a trained model."""

import time
import warnings
from contextlib import ExitStack
from dataclasses import asdict, replace
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch

from foveal.config import TrainConfig, checked, from_dict
from foveal.config.resolve import requested, resumed
from foveal.console import Console
from foveal.data.items import NOUNS
from foveal.data.layouts.shards import is_shards
from foveal.devices import choose_precision
from foveal.engine import memory
from foveal.engine.job import Job, run_on_main_process
from foveal.engine.processes import may_restart, own_device, processes
from foveal.engine.run import Run, read_run
from foveal.engine.state import State
from foveal.engine.trackers import check_trackers
from foveal.errors import ConfigError, ModelError
from foveal.runs.choosing.recognising import subject_of
from foveal.runs.images.data import data_name
from foveal.storage import exports, files, folder, provenance, publishing
from foveal.storage.hub import model_folder
from foveal.storage.lock import locked

_TRAINERS = {
    **dict.fromkeys(("clouds", "series", "text"), "items.train.train_items"),
    "classify": "classifying.train.train_classifier",
    "segment": "segmenting.train.train_segmenter",
    "regress": "tables.train.train_regressor",
    "match": "matching.train.train_matcher",
    "detect": "finding.train.train_detector",
    "complete": "completing.train.train_completer",
    "shards": "streaming.train.train_on_shards",
}
_LESS_MEMORY = (
    "Train with a smaller --batch-size, --image-size or --input.cache-gb. A run that has saved can --resume with "
    "--optim.checkpointing, or a higher --optim.accumulate."
)


def train(
    data: Any,
    *,
    out: str | PathLike[str] | None = None,
    config: str | PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Train a model, and write its model folder and report.

    Args:
        data: Images with labels, masks, captions or boxes; point clouds, series or texts; or with `coords`, a table.
        out: The model folder. Default: runs/ and the data's name.
        config: A YAML file of settings, or the name of a recipe. `options` override it.
        resume: Go on with the run in `out`, with its own settings.
        overwrite: Replace the run in `out`.
        quiet: Print nothing.
        options: Any setting of `foveal train`: `model="bixt"`, `minutes=5`, `optim={"weight_decay": 0.1}` ...
    """
    started = time.monotonic()
    out = (
        Path("runs", data_name(data) if isinstance(data, str | PathLike) else "table")
        if out is None
        else Path(out).expanduser()
    )
    asked = requested(config, options)
    if resume and overwrite:
        raise ConfigError("Give --resume or --overwrite, not both. To go on with a stopped run, leave out --overwrite.")
    if overwrite and may_restart():
        raise ConfigError("With --max-restarts, --overwrite would wipe the run at each restart. Use --resume.")

    with processes() as world, ExitStack() as stack, memory.explained(_LESS_MEMORY):
        if not world.is_main:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        console = Console(quiet or not world.is_main)
        stack.enter_context(memory.watched(lambda text: console.say(f"Warning: {text}"), _LESS_MEMORY))
        world.on_main_process(lambda: stack.enter_context(locked(out)))
        found = world.on_main_process(lambda: _look_at(out, asked, console, resume=resume, overwrite=overwrite))
        if found == "finished":
            return run_on_main_process(out, lambda: read_run(out))
        state = State.read(out / folder.RESUME) if found == "stopped" else None
        try:
            return _start(data, out, asked, state, console, started)
        except Exception as error:
            if world.is_main and not state:
                publishing.withdraw(out)
            if isinstance(error, files.WriteError) and (out / folder.RESUME).exists():
                raise ModelError(f"{error} What was saved before is whole, and --resume goes on from it.") from error
            raise


def _look_at(out: Path, asked: dict[str, Any], console: Console, *, resume: bool, overwrite: bool) -> str:
    """Whether to take the run in `out` as stopped or finished, or to begin a new one."""
    publishing.tidy(out)
    if resume and (out / folder.RESUME).exists():
        return "stopped"
    if resume and (out / folder.SCORES).exists():
        with files.reading(out / folder.CONFIG):
            saved = asdict(from_dict(TrainConfig, folder.read_config(out)["training"]))
        resumed(saved, asked, out)
        files.read_tensors(out / folder.WEIGHTS)  # Success must mean that there is a model.
        with files.reading(out / folder.SCORES):
            name = files.read_json(out / folder.SCORES)["data"]["name"]
        console.say(
            f"The run in {out} has already finished, so no data is read, and its scores are those on {name}. "
            f"To train it further, pass --init {out} and another --out."
        )
        return "finished"
    publishing.require_room(out, overwrite=overwrite, resumable=True)
    if resume:
        console.say(f"{out} holds nothing to resume, so this run starts from the beginning.")
    if left := exports.undescribed(out):
        console.say(f"Note: {', '.join(left)} in {out} is not known as an export, so it stays beside the new model.")
    return "new"


def _start(data: Any, out: Path, asked: dict[str, Any], state: State | None, console: Console, started: float) -> Run:
    chosen = resumed(state.run["settings"], asked, out) if state else from_dict(TrainConfig, asked)
    if chosen.init and not state and not (chosen.target or chosen.coords):
        asked = with_columns_of(model_folder(chosen.init), asked)
        chosen = from_dict(TrainConfig, asked)
    checked(chosen.task, Literal["classify", "segment", "regress", "match", "detect", "complete"] | None, "task")
    checked(chosen.input.kind, Literal["images", "clouds", "series", "text"] | None, "input.kind")
    check_trackers(chosen.trackers or ())
    subject = "shards" if is_shards(data) else subject_of(data, chosen, asked)
    if subject in NOUNS:
        chosen = replace(chosen, input=replace(chosen.input, kind=subject))
    if isinstance(data, str | PathLike):
        provenance.disown(Path(data).expanduser())
    device = own_device(chosen.device)
    job = Job(data, out, asked, chosen, state, device, choose_precision(chosen.precision, device), console, started)
    module, _, name = _TRAINERS[subject].rpartition(".")
    trainer = getattr(import_module(f"foveal.runs.{module}"), name)
    # The caller's random numbers are left as they were.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(chosen.seed)
        return trainer(job)


def with_columns_of(init: Path, asked: dict[str, Any]) -> dict[str, Any]:
    """A run that starts from a table's model reads the same columns."""
    config = folder.read_config(init)
    saved = config.get("training") or {}
    if "kind" in config:
        return dict(asked)
    return {**{key: saved[key] for key in ("target", "coords", "features") if saved.get(key)}, **asked}
