"""Training on images with masks."""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import torch

from foveal.config import TrainConfig, overlay
from foveal.console import Console
from foveal.data.modalities.images.masks import MaskBatches, MaskSet, is_still
from foveal.engine import baseline
from foveal.engine.job import Job
from foveal.engine.run import Run
from foveal.errors import ConfigError
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.models.registry import dense_options
from foveal.models.segmenter import Segmenter, build_segmenter, made_dense
from foveal.runs.images import adapting, plan, start
from foveal.runs.images.preparing import run_facts
from foveal.runs.images.saved import Saved
from foveal.runs.segmenting import probe
from foveal.runs.segmenting.data import MaskData, read_mask_data
from foveal.runs.segmenting.results import conclude
from foveal.storage import files, folder
from foveal.storage.provenance import adopted
from foveal.tasks.pixels import Segmentation
from foveal.text import counted, format_names

_FEWEST_STEPS = 20  # Between validations.


def train_segmenter(job: Job) -> Run:
    state, out, console = job.state, job.out, job.console
    if job.config.segment.head == "tree" or job.config.input.fit == "crop":
        raise ConfigError(
            "Images take --segment.head linear or fpn, and --input.fit pad or stretch. Choose among those."
        )
    init = None if state else start.read_init(job.config)
    if job.config.model:
        dense_options(job.config.model)
    data = read_mask_data(job.data, job.config, console)
    first, model = _resumed(job, data) if state else _begun(job, data, init)
    config, frame, tower = first.config, first.preprocessing, model.to(job.device).tower
    if config.optim.checkpointing:
        tower.set_grad_checkpointing()

    sizes = ", ".join(f"{len(samples):,} {split}" for split, samples in data.run.images.splits.items())
    facts = {"Data": f"{counted(model.num_classes, 'class')} of pixels in {data.run.images.layout}; images: {sizes}"}
    facts |= {
        "Classes": format_names(data.legend.classes, 12),
        **run_facts(config, model, model.stride, frame, job.hardware),
    }
    facts["Model"] += f", {config.segment.head} head"
    job.announce(facts, data.run.images.notes)
    sets = {split: MaskSet(data.pairs(split), data.legend, frame) for split in data.run.images.splits}
    encoding = _fill_caches(model, sets, config, console)
    batches = MaskBatches(sets["train"], config, model.stride)
    task, adapted = Segmentation(config.segment.overlap, sets["val"]), isinstance(tower, AdaptedModel)

    if not state:
        rival = _baseline(first, model, task, sets["train"], console) if adapted else None
        if isinstance(tower, AdaptedModel) and config.adapt.calibrate and first.new_prompts:
            adapting.calibrate(tower, sets["train"])
        run = {
            "model": tower.describe(),
            "segmenter": model.describe(),
            "preprocessing": asdict(frame),
        }
        state = job.begin(
            {**run, "data": data.run.fingerprint("train", "val"), "masks": data.fingerprint("train", "val")},
            model,
            config,
            rival,
        )
        if allowed := state.progress.allowed:  # The test images have yet to pass through the backbone.
            state.progress.allowed = max(allowed / 2, allowed - encoding * len(sets.get("test", ())))
    described = {"preprocessing": asdict(frame), "classes": data.legend.classes}
    described |= {"segmenter": model.describe(), "legend": asdict(data.legend)}
    splits = {"train": data.run.digests("train"), "val": data.run.digests("val"), "untrained": []}
    job.describe("segment", tower, config, described, splits=splits | adopted(data.masks.values()))

    scored = (2 * len(sets["val"]) + len(sets.get("test", ()))) * frame.height * frame.width
    closing = scored / 2 / (batches.batch_size * math.prod(batches.size))
    workers = plan.workers_for(config, sets["train"].cache is not None, job.device)
    looped = replace(config, input=replace(config.input, workers=workers))
    job.loop(model, task, batches, looped, state, closing_steps=closing, fewest_steps=_FEWEST_STEPS, adapting=adapted)
    beaten = baseline.wins(state, task, config, state.progress.best_scores())
    saved, told = probe.linear_segmenter(model) if beaten else model, {"facts": facts, "console": console}
    return job.conclude(conclude, out, saved, data, sets, batches, config, state=state, beaten=beaten, **told)


def _baseline(
    first: start.Start, model: Segmenter, task: Segmentation, train: MaskSet, console: Console
) -> baseline.Baseline | None:
    """The linear probe, which a new head also starts from."""
    starts = first.new_head and first.config.adapt.start_from_probe
    if not (starts or first.config.adapt.fallback):
        return None
    fitted = probe.fit_probe(model, train, console)
    if starts:
        probe.start_as(fitted, model)
    scores = task.validate(fitted)
    console.say(f"Linear probe: {task.status(scores)}.")
    return baseline.Baseline(fitted, scores, {"model": fitted.tower.describe(), "segmenter": fitted.describe()})


def _begun(job: Job, data: MaskData, init: Saved | None) -> tuple[start.Start, Segmenter]:
    asked = overlay(job.asked, {"task": "segment"})
    first = start.begin(asked, data.run, init, job.device, job.console)
    settings = first.config.segment
    before = init.config.get("segmenter") if init and baseline.REPLACES not in init.config else None
    spec: dict[str, Any] = {"head": "fpn", "detail": True} | (before or {}) | {"num_classes": len(data.legend.classes)}
    chosen = {"head": settings.head, "head_width": settings.width, "detail": settings.detail}
    spec |= {key: value for key, value in chosen.items() if value is not None}
    if isinstance(first.model, AdaptedModel) and first.config.adapt.start_from_probe and not before:
        spec["residual"] = spec["head"] == "fpn"
    model, new_head = build_segmenter(made_dense(first.model), spec), True
    if init and before and {**before, "num_classes": model.num_classes} == model.describe():
        weights = folder.under("head.", files.read_tensors(start.init_folder(first.config) / folder.WEIGHTS))
        same = tuple(init.config["classes"]) == data.legend.classes
        kept = {key: x for key, x in weights.items() if same or not key.startswith(("fc.", "linear.fc."))}
        model.head.load_state_dict(kept, strict=False)
        new_head = not same
    config = replace(first.config, segment=replace(settings, head=spec["head"]))
    return first._replace(config=config, new_head=new_head), model


def _resumed(job: Job, data: MaskData) -> tuple[start.Start, Segmenter]:
    assert job.state
    first = start.resume(job, data.run, prefix="tower.")
    job.require_same("masks", data.run.images.source, data.fingerprint("train", "val"), key="masks")
    model = build_segmenter(first.model, job.state.run["segmenter"])
    model.load_own_state(job.state.weights)
    return first, model


def _fill_caches(model: Segmenter, sets: Mapping[str, MaskSet], config: TrainConfig, console: Console) -> float:
    """As far as there is room. Returns the seconds that an image's features took, if those are kept."""
    room, train, val = config.input.cache_gb * 1e9, sets["train"], sets["val"]
    for split, images in (("train", train), ("val", val)):
        if (room := room - images.shape.numel() * (1 + (2 / images.shape[1]) * (images is train))) >= 0:
            with console.counting(f"Loading {split} images", len(images) * (1 + (images is train))) as advance:
                images.keep_in_memory(advance)
                if images is train:
                    images.keep_masks(advance)
    tokens = math.prod(-(-side // model.stride) for side in train.shape[2:])
    shape, began = (model.head.taps, tokens, model.tower.num_features), time.monotonic()
    frozen = isinstance(model.tower, AdaptedModel) and model.tower.adapter.frozen
    if not frozen or not is_still(config) or math.prod(shape) * (2 * len(train) + 4 * len(val)) > room:
        return 0.0
    like = next(model.eval().parameters())
    with console.counting("Features of the images", len(train) + len(val)) as advance, torch.no_grad():
        # Those of validation are kept in full, so that its scores are those that `eval` gives.
        for images, dtype in ((train, torch.bfloat16), (val, torch.float32)):
            images.layers = torch.empty(len(images), *shape, dtype=dtype)
            for indices in torch.arange(len(images)).split(max(1, 2048 // tokens)):
                inputs = images.preprocessing.normalise(images.pixels(indices)).to(like)
                images.layers[indices] = torch.stack(model.encode(inputs), 1).to("cpu", dtype)
                advance(len(indices))
    return (time.monotonic() - began) / (len(train) + len(val))
