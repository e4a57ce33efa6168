"""Training a model that matches images and texts."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from foveal.config import TrainConfig, overlay
from foveal.console import Console
from foveal.data.batches import TrainingBatches
from foveal.data.labelled import LabelledImages, Sample
from foveal.data.layouts.captions.read import read_captions, split_captions
from foveal.data.modalities.images.streamed import StreamedBatches
from foveal.engine.job import Job
from foveal.engine.run import Run
from foveal.errors import ConfigError
from foveal.models.matcher import Matcher
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.models.pretrained.text import DEFAULT_TEXT_ENCODER, TextEncoder
from foveal.runs.images import adapting, heads, plan, start
from foveal.runs.images.data import RunData, check_images, require_no_shard_settings
from foveal.runs.images.preparing import image_sets, run_facts, scoring_steps
from foveal.runs.matching.results import conclude
from foveal.storage import files, folder
from foveal.storage.restoring import require_local
from foveal.tasks.match import Captions, Matching
from foveal.tasks.match_stream import StreamedMatching
from foveal.text import counted
from foveal.types import Batch


def train_matcher(job: Job, read: Callable[[], RunData] | None = None) -> Run:
    """`read` gives other data than that of a caption file, with a sample for each caption."""
    state, out, device, console = job.state, job.out, job.device, job.console
    init = None if state else start.read_init(job.config)
    paired = read() if read else _read_pairs(job)
    pairs, data = paired.images, replace(paired, images=images_of(paired.images))

    saved = state.run["text_encoder"] if state else init.config.get("text_encoder") if init else None
    name = job.config.text_encoder or (saved["name"] if saved else DEFAULT_TEXT_ENCODER)
    if init and not job.config.text_encoder:
        with files.reading(start.init_folder(job.config) / folder.CONFIG):
            require_local(name, "--text-encoder")
    console.say(f"Loading the text encoder {name}.")
    encoder = TextEncoder(name, device, saved)
    if state:
        first = start.resume(job, data, prefix="tower.")
    else:
        kept = {"match": {"dim": init.config["matcher"]["dim"]}} if init and saved else {}
        first = start.begin(
            overlay(overlay(kept, job.asked), {"task": "match"}), data.for_the_plan(), init, device, console
        )
    config, tower = replace(first.config, text_encoder=encoder.name), first.model
    if config.batch_size == 1:
        raise ConfigError("Matching tells the images of a batch apart, so it needs a --batch-size of at least 2.")
    model = Matcher(tower, text_width=encoder.width, dim=config.match.dim).to(device)
    if config.optim.checkpointing:
        tower.set_grad_checkpointing()

    facts = _facts(data, pairs, model, first, encoder, job.hardware)
    job.announce(facts, pairs.notes)
    captions = {split: encoded(by_image(samples).values(), encoder, console) for split, samples in pairs.splits.items()}
    sets = image_sets(data, first.preprocessing, config, console)
    sets["train"].targets = torch.arange(len(sets["train"]))
    inputs: dict[str, Any] = {split: images.inputs for split, images in sets.items()}
    features = {}
    if isinstance(tower, AdaptedModel) and tower.adapter.frozen:  # Each image passes through it once.
        known = {split: images for split, images in sets.items() if split != "train" or data.whole}
        features = heads.extract(tower.trunk, known, "Features of the images", console)
        inputs = {split: partial(_in_batches, found.values) for split, found in features.items()}

    if not state:
        if saved:
            _keep_projections(model, config)
        else:
            model.head.text_mean.copy_(captions["train"].features.mean(0))
        if isinstance(tower, AdaptedModel) and config.adapt.calibrate and first.new_prompts:
            adapting.calibrate(tower, sets["train"])
        run = {"model": tower.describe(), "preprocessing": asdict(first.preprocessing)}
        state = job.begin(
            {**run, "text_encoder": encoder.describe(), "data": data.fingerprint("train", "val")}, model, config
        )
    model.load_own_state(state.weights)
    described = {"preprocessing": asdict(first.preprocessing), "classes": []}
    described |= {"matcher": model.describe(), "text_encoder": encoder.describe()}
    job.describe("match", tower, config, described, splits=data.record())

    batches, kind = data.batches(sets["train"], config, tower.stride, state.run), Matching
    closing = scoring_steps(2 * len(sets["val"]) + len(sets.get("test", ())), batches, config)
    if "train" in features:
        options = {"batch_size": config.batch_size, "balance": False, "seed": config.seed}
        batches = _FeatureBatches(features["train"].values, sets["train"], config.augment, **options)
    elif isinstance(batches, StreamedBatches):
        batches.encode, kind = encoder, StreamedMatching
    task = kind(captions["train"], captions["val"], inputs["val"], device)
    workers = plan.workers_for(config, sets["train"].cache is not None and not data.streamed, device)
    looped = replace(config, input=replace(config.input, workers=workers))
    job.loop(model, task, batches, looped, state, closing_steps=closing, adapting=isinstance(tower, AdaptedModel))
    held = {split: (sets[split], inputs[split], captions[split]) for split in sets if split != "train"}
    data = data.after(state.run, console)
    return job.conclude(conclude, out, model, data, held, config, state=state, facts=facts)


def _read_pairs(job: Job) -> RunData:
    require_no_shard_settings(job.data, job.config)
    found = check_images(read_captions(job.data), job.config.skip_unreadable, job.console)
    return RunData(found, split_captions(found, val_fraction=job.config.input.val_fraction, seed=job.config.seed))


def by_image(samples: Iterable[Sample]) -> dict[Any, list[str]]:
    captions = defaultdict(list)
    for sample in samples:
        captions[sample.path].append(sample.label)
    return captions


def images_of(pairs: LabelledImages) -> LabelledImages:
    """Each image once, with no label."""
    return replace(pairs, splits={s: [Sample(path, "") for path in by_image(x)] for s, x in pairs.splits.items()})


def encoded(captions: Iterable[Iterable[str]], encoder: TextEncoder, console: Console) -> Captions:
    def encode(texts: Any) -> Tensor:
        with console.counting("Encoding captions", len(texts)) as advance:
            return encoder(texts, advance)

    return Captions.of(captions, encode)


def _in_batches(features: Tensor, part: slice = slice(None)) -> Iterable[Tensor]:
    return features[part].split(1024) if len(features[part]) else ()


class _FeatureBatches(TrainingBatches):
    def __init__(self, features: Tensor, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.features = features

    def starting_at(self, step: int, workers: int) -> Generator[Batch, None, None]:
        own = self.micro_batches.rows(self.batch_size)
        return (Batch(self.features[indices[own]], indices[own]) for indices in map(self.indices, count(step)))


def _keep_projections(model: Matcher, config: TrainConfig) -> None:
    """Those of the matcher that --init names."""
    weights = files.read_tensors(start.init_folder(config) / folder.WEIGHTS)
    own = folder.under("head.", weights)
    if (dim := len(own["text.weight"])) != config.match.dim:
        raise ConfigError(f"--init has embeddings of {dim} numbers. Leave out --match.dim.")
    model.head.load_state_dict(own)


def _facts(
    data: RunData, pairs: LabelledImages, model: Matcher, first: start.Start, encoder: TextEncoder, hardware: str
) -> dict[str, str]:
    facts = run_facts(first.config, model, model.tower.stride, first.preprocessing, hardware)
    sizes = (
        f"{split} {counted(len(data.images.splits[split]), 'image')} with {counted(len(samples), 'caption')}"
        for split, samples in pairs.splits.items()
    )
    described = data.describe() if data.streamed else f"{pairs.layout}; {', '.join(sizes)}"
    return {"Data": described, **facts, "Texts": f"{encoder.name}, frozen"}
