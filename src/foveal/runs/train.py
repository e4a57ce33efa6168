"""From data to a trained model."""

import time
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from foveal.config import TrainConfig, from_dict
from foveal.data.items import NOUNS
from foveal.errors import ConfigError
from foveal.runs import folder, settings
from foveal.runs.classifying import train_classifier
from foveal.runs.console import Console
from foveal.runs.data import data_name
from foveal.runs.devices import choose_device, choose_precision
from foveal.runs.finding.train import train_detector
from foveal.runs.items.train import train_items
from foveal.runs.job import Job
from foveal.runs.matching.train import train_matcher
from foveal.runs.recognising import subject_of
from foveal.runs.run import Run, read_run
from foveal.runs.segmenting.train import train_segmenter
from foveal.runs.state import State
from foveal.runs.tables.train import train_regressor

_TRAINERS = {
    **dict.fromkeys(("clouds", "series", "text"), train_items),
    "classify": train_classifier,
    "segment": train_segmenter,
    "regress": train_regressor,
    "match": train_matcher,
    "detect": train_detector,
}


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
    started, console = time.monotonic(), Console(quiet)
    out = (
        Path("runs", data_name(data) if isinstance(data, str | PathLike) else "table")
        if out is None
        else Path(out).expanduser()
    )
    asked = settings.requested(config, options)
    if resume and overwrite:
        raise ConfigError("Give --resume or --overwrite, not both.")

    state = State.read(out / folder.RESUME) if resume and (out / folder.RESUME).exists() else None
    if resume and not state and (out / folder.SCORES).exists():
        settings.resumed(folder.read_config(out)["training"], asked, out)
        console.say(f"The run in {out} has already finished. To train it further, pass --init {out} and another --out.")
        return read_run(out)
    if not state and not overwrite:
        cure = "--resume to go on with it, or " if (out / folder.RESUME).exists() else ""
        folder.require_vacant(out, f"{cure}--overwrite to replace it")
        if resume:
            console.say(f"{out} holds nothing to resume, so this run starts from the beginning.")

    chosen = settings.resumed(state.run["settings"], asked, out) if state else from_dict(TrainConfig, asked)
    if chosen.init and not state and not (chosen.target or chosen.coords):
        asked = settings.with_columns_of(Path(chosen.init).expanduser(), asked)
        chosen = from_dict(TrainConfig, asked)
    subject = subject_of(data, chosen, asked)
    if subject in NOUNS:
        chosen = replace(chosen, input=replace(chosen.input, kind=subject))  # type: ignore[arg-type]
    device = choose_device(chosen.device)
    job = Job(data, out, asked, chosen, state, device, choose_precision(chosen.precision, device), console, started)
    # The caller's random numbers are left as they were.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(chosen.seed)
        return _TRAINERS[subject](job)
