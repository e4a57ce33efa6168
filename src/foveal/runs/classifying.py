"""Training an image classifier."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace

from foveal.config import TrainConfig
from foveal.data.batches import TrainingBatches, window_size
from foveal.data.image_set import ImageSet
from foveal.data.preprocess import Preprocessing
from foveal.data.text import counted, some
from foveal.models.base import Model
from foveal.models.pretrained.adapted import AdaptedViT
from foveal.runs import adapting, plan, start
from foveal.runs.console import Console
from foveal.runs.costs import count_parameters
from foveal.runs.data import RunData, read_run_data
from foveal.runs.facts import origin, schedule
from foveal.runs.job import Job
from foveal.runs.results import conclude
from foveal.runs.run import Run
from foveal.tasks.classify import Classification


def train_classifier(job: Job, read: Callable[[], RunData] | None = None) -> Run:
    chosen, state, out, device, console = job.config, job.state, job.out, job.device, job.console
    init = None if state else start.read_init(chosen)
    found = read() if read else read_run_data(job.data, chosen, console)
    first = start.resume(job, found) if state else start.begin(job.asked, found.for_the_plan(), init, device, console)
    chosen, model, preprocessing = first.config, first.model.to(device), first.preprocessing
    if chosen.optim.checkpointing:
        model.set_grad_checkpointing()

    facts = {"Data": found.describe(), "Classes": some(found.classes, 12)}
    facts |= run_facts(chosen, model, model.stride, preprocessing, job.hardware)
    job.announce(facts, found.images.notes)
    sets = image_sets(found, preprocessing, chosen, console)
    task = Classification(chosen.optim, sets["val"], found.classes + found.untrained, auxiliary=model.has_auxiliary)

    if not state:
        run = {"model": model.describe(), "preprocessing": asdict(preprocessing)}
        if isinstance(model, AdaptedViT):
            run["probe"] = adapting.prepare(model, sets, task, chosen, console, new_head=first.new_head)
        state = job.begin({**run, "data": found.fingerprint("train", "val")}, model, chosen)
    described = {"preprocessing": asdict(preprocessing), "classes": found.classes}
    job.describe("classify", model, chosen, described, splits=found.record())

    batches, refitted = found.batches(sets["train"], chosen, model.stride, state.run), False
    if chosen.model == "linear":
        adapting.keep_probe(state, out)
    else:
        refit = isinstance(model, AdaptedViT) and chosen.adapt.refit
        closing = (2 + refit) * len(sets["val"]) + len(sets.get("test", ())) + refit * len(sets["train"])
        workers = plan.workers_for(chosen, sets["train"].cache is not None and not found.streamed, device)
        looped = replace(chosen, input=replace(chosen.input, workers=workers))
        task = adapting.task_for(model, task, sets["train"])
        job.loop(model, task, batches, looped, state, closing_steps=scoring_steps(closing, batches, chosen))
        if refit and isinstance(model, AdaptedViT):
            refitted = adapting.refit(model, sets, task, chosen, console, state=state, out=out)
    found = found.after(state.run, console)
    return job.conclude(conclude, out, model, found, sets, batches, chosen, state=state, refitted=refitted, facts=facts)


def scoring_steps(samples: int, batches: TrainingBatches, config: TrainConfig) -> float:
    """Scoring an image takes about a third as long as training on it, or half where no weight needs a gradient."""
    steps = samples / batches.batch_size / (2 if config.backbone and config.model != "finetune" else 3)
    return steps * math.prod(batches.images.shape[2:]) / math.prod(batches.window) if batches.window else steps


def image_sets(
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


def run_facts(config: TrainConfig, model: Model, stride: int, p: Preprocessing, hardware: str) -> dict[str, str]:
    """What was chosen for a run on images, in words for the terminal and the report."""
    frame = {"pad": "whole frame, padded if need be", "stretch": "whole frame, stretched", "crop": "centre crop"}[p.fit]
    total, trained = count_parameters(model), count_parameters(model, trained=True)
    size = f"{total:,} parameters" if trained == total else f"{trained:,} of {total:,} parameters trained"
    sides = window_size(p, config.augment.window, stride)
    steps = schedule(config, hardware, *([f"random windows of {sides[0]} × {sides[1]}"] if sides else []))
    probe = (config.model, config.task) == ("linear", "classify")
    return {
        "Input": f"{p.height} high × {p.width} wide, {'grey' if p.channels == 1 else 'colour'}, {frame}",
        "Model": f"{origin(config)}, {size}, "
        f"{counted(-(-p.height // stride) * -(-p.width // stride), 'token')} at stride {stride}",
        "Training": "logistic regression on cached features" if probe else steps,
    }
