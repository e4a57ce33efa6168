"""From a folder of data to a trained model."""

import time
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from foveal.config import TrainConfig, from_dict
from foveal.data.batches import TrainingBatches, window_size
from foveal.data.image_set import ImageSet
from foveal.data.preprocess import Preprocessing
from foveal.data.text import counted, some
from foveal.errors import ConfigError
from foveal.models.classifier import Classifier
from foveal.models.pretrained.adapted import AdaptedViT
from foveal.runs import adapting, files, folder, plan, settings, start
from foveal.runs.console import Console
from foveal.runs.costs import count_parameters
from foveal.runs.data import RunData, data_name, read_run_data
from foveal.runs.devices import choose_device, choose_precision
from foveal.runs.loop import Loop, accelerator_for
from foveal.runs.results import Run, conclude, read_run
from foveal.runs.state import Progress, State
from foveal.tasks.classify import Classification


def train(
    data: str | PathLike[str],
    *,
    out: str | PathLike[str] | None = None,
    config: str | PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Run:
    """Train an image classifier, and write its model folder and report.

    Args:
        data: A folder of labelled images, or a list of paths and labels.
        out: The model folder. Default: runs/ and the data's name.
        config: A YAML file of settings, or the name of a recipe. `options` override it.
        resume: Go on with the run in `out`, with its own settings.
        overwrite: Replace the run in `out`.
        quiet: Print nothing.
        options: Any setting of `foveal train`: `model="bixt"`, `minutes=5`, `optim={"weight_decay": 0.1}` ...
    """
    started, console = time.monotonic(), Console(quiet)
    out = Path("runs", data_name(data)) if out is None else Path(out).expanduser()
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
    device = choose_device(chosen.device)
    precision = choose_precision(chosen.precision, device)
    init = None if state else start.read_init(chosen)
    found = read_run_data(data, chosen, console)

    # The caller's random numbers are left as they were.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(chosen.seed)
        first = start.resume(chosen, state, found, out) if state else start.begin(asked, found, init, device, console)
        chosen, model, preprocessing = first.config, first.model.to(device), first.preprocessing
        if chosen.optim.checkpointing:
            model.set_grad_checkpointing()

        facts = _facts(found, model, preprocessing, chosen, f"{device}, {precision}")
        for line in [f"{name}: {text}." for name, text in facts.items()] + [f"Note: {n}" for n in found.images.notes]:
            console.say(line)
        sets = _image_sets(found, preprocessing, chosen, console)
        task = Classification(chosen.optim, sets["val"], found.classes + found.untrained)
        assert chosen.batch_size is not None
        batches = TrainingBatches(
            sets["train"],
            chosen.augment,
            batch_size=chosen.batch_size,
            balance=bool(chosen.input.balance),
            seed=chosen.seed,
            stride=model.stride,
        )

        if state:
            console.say(f"Resuming {out} at {state.progress.done:.0%}.")
        else:
            run = {"settings": asdict(chosen), "model": model.describe(), "preprocessing": asdict(preprocessing)}
            if isinstance(model, AdaptedViT):
                run["probe"] = adapting.prepare(model, sets, task, chosen, console, new_head=first.new_head)
            state = State({**run, "data": found.fingerprint("train", "val")}, _new_progress(chosen, started, console))
            state.weights = model.own_state()
            folder.clear(out)
            state.write(out / folder.RESUME)  # First, so that whatever a kill leaves in the folder can be resumed.
        folder.write_config(out, model, preprocessing, found.classes, training=asdict(chosen))
        splits = {"train": found.digests("train"), "val": found.digests("val"), "untrained": found.untrained}
        files.write_json(out / folder.SPLITS, splits)

        refitted = False
        if chosen.model == "linear":
            adapting.keep_probe(state, out)
        else:
            refit = isinstance(model, AdaptedViT) and chosen.adapt.refit
            closing = (2 + refit) * len(sets["val"]) + len(sets.get("test", ())) + refit * len(sets["train"])
            workers = plan.workers_for(chosen, sets["train"].cache is not None, device)
            with accelerator_for(device, precision) as accelerator:
                Loop(
                    model,
                    task,
                    batches,
                    replace(chosen, input=replace(chosen.input, workers=workers)),
                    accelerator=accelerator,
                    device=device,
                    state=state,
                    out=out,
                    closing_samples=closing,
                ).run(console)
            if refit and isinstance(model, AdaptedViT):
                refitted = adapting.refit(model, sets, task, chosen, console, state=state, out=out)
        return conclude(out, model, found, sets, batches, chosen, state=state, refitted=refitted, facts=facts)


def _new_progress(config: TrainConfig, started: float, console: Console) -> Progress:
    if config.minutes is None or config.model == "linear":
        return Progress()
    budget, spent = config.minutes * 60, time.monotonic() - started
    if spent > budget / 2:
        console.say(f"Note: Getting ready took {spent:.0f} s. Training still gets half of the time budget.")
    return Progress(allowed=max(budget - spent, budget / 2))


def _image_sets(
    data: RunData, preprocessing: Preprocessing, config: TrainConfig, console: Console
) -> dict[str, ImageSet]:
    labels = data.classes + data.untrained
    sets = {split: ImageSet(samples, labels, preprocessing) for split, samples in data.images.splits.items()}
    room, whole = config.input.cache_gb * 1e9, config.augment.crop or config.augment.offset_crop
    # A random crop needs the original. With a backbone the test images are read twice, since the probe has a score too.
    for split, wanted in (("val", True), ("train", not whole), ("test", config.backbone and not whole)):
        if wanted and split in sets and (room := room - sets[split].shape.numel()) >= 0:
            with console.counting(f"Loading {split} images", len(sets[split])) as advance:
                sets[split].keep_in_memory(advance)
    if config.augment.offset_crop:
        with console.counting("Loading train images", len(sets["train"])) as advance:
            sets["train"].keep_uncropped(room, advance)
    return sets


def _facts(
    data: RunData, model: Classifier, preprocessing: Preprocessing, config: TrainConfig, hardware: str
) -> dict[str, str]:
    """What was found and chosen, in words for the terminal and the report."""
    p, stride = preprocessing, model.stride
    frame = {"pad": "whole frame, padded if need be", "stretch": "whole frame, stretched", "crop": "centre crop"}[p.fit]
    origin = f"from {config.init}" if config.init else f"on {config.backbone}" if config.backbone else "from scratch"
    total, trained = count_parameters(model), count_parameters(model, trained=True)
    size = f"{total:,} parameters" if trained == total else f"{trained:,} of {total:,} parameters trained"
    length = f"{config.minutes:g} min in all" if config.minutes else counted(config.epochs or 0, "epoch")
    balance = ", classes drawn equally often" if config.input.balance else ""
    sides = window_size(p, config.augment.window, stride)
    window = f", random windows of {sides[0]} × {sides[1]}" if sides else ""
    steps = (
        f"{length}, batches of {config.batch_size}{balance}{window}, {config.optim.name} at {config.lr:g}, {hardware}"
    )
    return {
        "Data": data.describe(),
        "Classes": some(data.classes, 12),
        "Input": f"{p.height} high × {p.width} wide, {'grey' if p.channels == 1 else 'colour'}, {frame}",
        "Model": f"{config.model} {origin}, {size}, "
        f"{counted(-(-p.height // stride) * -(-p.width // stride), 'token')} at stride {stride}",
        "Training": "logistic regression on cached features" if config.model == "linear" else steps,
    }
