"""From data to a trained model."""

import time
import warnings
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from foveal.config import TrainConfig, from_dict, overlay, resolve
from foveal.config.resolve import resumed
from foveal.console import Console
from foveal.data import cache, seen
from foveal.data.io.encodings import Conventions, following
from foveal.data.job import TrainingJob
from foveal.data.missing import given_words
from foveal.devices import choose_precision
from foveal.engine import memory
from foveal.engine.fit import fit
from foveal.engine.processes import may_restart, own_device, processes
from foveal.engine.run import Run, on_main_process, read_run
from foveal.engine.state import State
from foveal.engine.trackers import check_trackers
from foveal.errors import ConfigError, ModelError
from foveal.models.precision import exact
from foveal.parallel.world import current
from foveal.registry import MODALITIES
from foveal.storage import exports, files, folder, provenance, publishing
from foveal.storage.hub import model_folder
from foveal.storage.lock import locked
from foveal.storage.record import read_record
from foveal.storage.restoring import SavedFolder
from foveal.tasks.choosing import run_name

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
    out = Path("runs", run_name(data)) if out is None else Path(out).expanduser()
    asked = resolve.requested(config, options)
    if resume and overwrite:
        raise ConfigError("Give --resume or --overwrite, not both. To go on with a stopped run, leave out --overwrite.")
    if overwrite and may_restart():
        raise ConfigError("With --max-restarts, --overwrite would wipe the run at each restart. Use --resume.")

    with processes():
        return _train(data, out, asked, started, quiet=quiet, resume=resume, overwrite=overwrite)


def _other_folds(data: Any, out: Path, asked: Any, quiet: bool, settings: Any, since: float) -> list[dict[str, Any]]:
    world, found, settings = current(), [], overlay(resolve.requested(None, dict(settings)), asked)
    for number in range(2, settings["folds"] + 1):
        Console(quiet or not world.is_main).say(f"Fold {number} of {settings['folds']}:")
        place = out / folder.FOLDS / str(number)
        goes_on = world.on_main_process(partial(_is_written_since, place, since))
        own = asked if goes_on else overlay(settings, {"input.fold": number})
        _train(data, place, own, time.monotonic(), quiet=quiet, resume=goes_on, overwrite=not goes_on)
        found.append(world.on_main_process(partial(files.read_json, place / folder.SCORES)))
    return found


def _is_written_since(run: Path, since: float) -> bool:
    written = (run / name for name in (folder.RESUME, folder.SCORES))
    return any(path.exists() and path.stat().st_mtime >= since for path in written)


def _train(
    data: Any, out: Path, asked: dict[str, Any], started: float, *, quiet: bool, resume: bool, overwrite: bool
) -> Run:
    world = current()
    with ExitStack() as stack, cache.opened(), memory.explained(_LESS_MEMORY):
        if not world.is_main:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
        console = Console(quiet or not world.is_main)
        stack.enter_context(memory.watched(lambda text: console.say(f"Warning: {text}"), _LESS_MEMORY))
        world.on_main_process(lambda: stack.enter_context(locked(out)))
        found = world.on_main_process(lambda: _inspect(out, asked, console, resume=resume, overwrite=overwrite))
        if found == "finished":
            return on_main_process(out, lambda: read_run(out))
        state = State.read(out / folder.RESUME) if found == "stopped" else None
        try:
            return _start(data, out, asked, state, console, started, stack)
        except Exception as error:
            if world.is_main and not state:
                publishing.withdraw(out)
            if isinstance(error, files.WriteError) and (out / folder.RESUME).exists():
                raise ModelError(f"{error} What was saved before is whole, and --resume goes on from it.") from error
            raise


def _inspect(out: Path, asked: dict[str, Any], console: Console, *, resume: bool, overwrite: bool) -> str:
    """Whether to take the run in `out` as stopped or finished, or to begin a new one."""
    publishing.recover(out)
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


def _runs_behind(init: SavedFolder | None) -> list[seen.Run]:
    with warnings.catch_warnings(action="ignore"):  # A missing record matters only to scores.
        return seen.bounded(seen.runs_of(read_record(init.path))) if init else []


def _start(
    data: Any, out: Path, asked: dict[str, Any], state: State | None, console: Console, started: float, stack: ExitStack
) -> Run:
    given = asked
    config = resolve.resumed(state.run["settings"], asked, out) if state else from_dict(TrainConfig, asked)
    init = SavedFolder(model_folder(config.init)) if config.init and not state else None
    if init and (inherited := MODALITIES[init.modality].inherited(init, config)):
        asked = inherited | asked
        config = from_dict(TrainConfig, asked)
    check_trackers(config.trackers or ())
    if isinstance(data, str | PathLike):
        provenance.disown(Path(data).expanduser())
    folds = partial(_other_folds, data, out, given, console.quiet)
    device, size = own_device(config.device), current().size
    precision = choose_precision(config.precision, device)
    job = TrainingJob(
        data,
        config,
        console,
        asked,
        resources=stack,
        device=device,
        hardware=f"{device if size == 1 else f'{size} processes on {device.type}'}, {precision}",
        init=init,
        resumed=state is not None,
        state=state.run if state else {},
        earlier=state.run.get("earlier", ()) if state else _runs_behind(init),
        legacy=state is not None and "version" not in state.run,
    )
    # The caller's random numbers are left as they were.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(config.seed)
        conventions = Conventions(config.encoding, missing=given_words(config.missing))
        with following(conventions), exact(config.precision == "fp32"):
            return fit(job, out, state, precision, started, folds)
