"""A label for each pixel of an image."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from foveal.config import Segment, from_dict
from foveal.console import Console
from foveal.data import splits
from foveal.data.batches import workers_for
from foveal.data.dataset import Dataset, digest_of
from foveal.data.evaluation import Evaluation
from foveal.data.io.images.decoding import ImageSource
from foveal.data.job import TrainingJob
from foveal.data.layouts.masks import Legend, encode_mask, has_masks, read_masked_images
from foveal.data.modalities import Modality, Start
from foveal.data.modalities.frozen import FrozenEncoder, random_image
from foveal.data.modalities.images.masks import MaskBatch, MaskBatches, MaskSet, is_unaugmented
from foveal.data.modalities.images.preprocess import to_image, to_pixels
from foveal.data.modalities.images.sources import Inputs, Named, expand
from foveal.data.modalities.unreadable import Unreadable
from foveal.errors import ConfigError, DatasetError
from foveal.models.precision import Outputs
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.models.registry import dense_options
from foveal.models.segmenter import Segmenter, build_segmenter, made_dense
from foveal.nn.decoders import LinearDecoder
from foveal.parallel import world
from foveal.report.colours import distinct_colours
from foveal.storage import folder
from foveal.storage.provenance import adopted
from foveal.storage.restoring import SavedFolder
from foveal.tasks.base import Baseline, class_names
from foveal.tasks.output import File, Predictions, picture_file
from foveal.tasks.segment import decoding, metrics
from foveal.tasks.segment.base import AUGMENTED, MAX_PROBED, BaseSegmentation, draw_elements
from foveal.tasks.segment.masks import inspect_masks, saved_legend
from foveal.text import counted

REPORT_SIDE = 480  # Of the report's pictures.
_MAX_CACHED = 1000  # Images for the linear probe, if their features are at hand.


class PixelSegmentation(BaseSegmentation):
    unit, min_steps, methods = "pixel", 20, ("overlay",)
    exporter = "exporters.images:segmenter_graphs"
    subject = "images with masks"

    watched: MaskSet  # What is validated on during training.

    def __init__(self, model: Segmenter, modality: Any, legend: Legend) -> None:
        super().__init__(model, modality, legend.classes)
        self.legend, self.colours = legend, legend.colours

    @classmethod
    def configure(cls, job: TrainingJob, modality: type[Modality]) -> TrainingJob:
        if job.config.segment.head == "tree" or job.config.input.fit == "crop":
            raise ConfigError(
                "Images take --segment.head linear or fpn, and --input.fit pad or stretch. Choose among those."
            )
        job = super().configure(job, modality)
        if job.config.model:
            dense_options(job.config.model)
        return job

    @classmethod
    def split(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Dataset:
        """It only inspects: what is held out depends on whether the images are read in tiles."""
        splits.require_training(data, modality.noun)
        return inspect_masks(modality.inspect(data, job), job)

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Self:
        advice = "If the images are tiles of a few scenes, or frames far apart in a video, name those with --group."
        data = modality.split(data, job).noting(*[advice] * ("val" not in data.splits and not job.config.group))
        task = cls.with_model(job, data, modality)
        task.bind(job, data, {split: task._load(data, split) for split in data.splits})
        task.counts, task.watched = data.meta.counts(data.splits["train"]), task.splits["val"]
        return task

    @classmethod
    def with_model(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Self:
        start, legend = modality.create(job, data, [""], "segment"), data.meta.legend
        if job.resumed:
            task = cls(build_segmenter(start.model, job.state["segmenter"]), start.modality, legend)
        else:
            model, new_head = _new_segmenter(start, legend, job.init)
            task = cls(model, start.modality, legend)
            task.config = replace(task.config, segment=replace(task.config.segment, head=model.describe()["head"]))
            task.start = start._replace(model=model.tower, new_head=new_head)
        task.adapting = isinstance(start.model, AdaptedModel)
        return task

    def _load(self, data: Dataset, split: str) -> MaskSet:
        return MaskSet(data.splits[split], self.legend, self.modality.preprocessing)

    def fingerprint(self, *names: str) -> str:
        own, masks = self.data.given or {}, self.data.meta.facts
        rows = sorted((name, x.digest, masks[x.target].digest) for name in names for x in own.get(name, ()))
        return digest_of((rows, self.legend.classes))

    def model_in_words(self, *details: str | None) -> str:
        return super().model_in_words(*details, f"{self.config.segment.head} head")

    def setup(self) -> None:
        """The caches are filled as far as there is room."""
        model, console, train, val = self.model, self.job.console, self.splits["train"], self.watched
        room = self.config.input.cache_gb * 1e9
        for split, images in (("train", train), ("val", val)):
            if (room := room - images.nbytes - 2 * images.shape.numel() / images.shape[1] * (images is train)) >= 0:
                with console.counting(f"Loading {split} images", len(images) * (1 + (images is train))) as advance:
                    images.keep_in_memory(advance)
                    if images is train:
                        images.keep_masks(advance)
        shape = model.head.taps, math.prod(-(-x // model.stride) for x in train.shape[2:]), model.tower.num_features
        frozen = self.adapting and model.tower.adapter.frozen
        if frozen and is_unaugmented(self.config) and math.prod(shape) * (2 * len(train) + 4 * len(val)) <= room:
            self._cache_features(shape)
        self.batches = MaskBatches(train, self.config, model.stride)
        self.batches.workers = workers_for(self.config, self.job.device, cached=train.cache is not None)

    @torch.no_grad()
    def _cache_features(self, shape: tuple[int, int, int]) -> None:
        train, val, model = self.splits["train"], self.watched, self.model.eval()
        like, example = next(model.parameters()), random_image(train.shape)
        encode = FrozenEncoder(model.tower.trunk, lambda x: torch.stack(model.encode(x.to(like)), 1), example)
        with self.job.console.counting("Features of the images", len(train) + len(val)) as advance:
            # Those of validation are kept in full, so that its scores are those that `eval` gives.
            for images, dtype in ((train, torch.bfloat16), (val, torch.float32)):
                images.layers = torch.empty(len(images), *shape, dtype=dtype)
                for indices in torch.arange(len(images)).split(max(1, 2048 // shape[1])):
                    images.layers[indices] = encode(images.preprocessing.normalise(images.pixels(indices)), dtype)
                    advance(len(indices))
        # The test images have yet to pass through the backbone.
        self.closing_seconds = encode.seconds_each * len(self.splits.get("test", ()))

    def initialize(self) -> Baseline | None:
        """A backbone's linear probe is also what a new head starts from."""
        if not self.adapting:
            return super().initialize()
        starts = self.start.new_head and self.config.adapt.start_from_probe
        baseline = self.fit_probe(self.baseline_model()) if starts or self.config.adapt.fallback else None
        if baseline and starts:
            _init_from_probe(baseline.model, self.model.head)
        self.modality.calibrate(self.start, self.splits["train"])
        return baseline

    def baseline_model(self) -> Segmenter:
        if not self.adapting:
            return self.model
        with torch.random.fork_rng(devices=[]):
            return Segmenter(self.model.tower.probe(), self.model.num_classes, head="linear")

    def sample_features(self, headless: Segmenter) -> list[tuple[Tensor, Tensor]]:
        train, everyone, parts = self.splits["train"], world.current(), []
        count, size = min(len(train), MAX_PROBED if train.layers is None else _MAX_CACHED), train.shape[2:]
        with self.job.console.counting("Features for the linear probe", count) as advance:
            for index in torch.linspace(0, len(train) - 1, count).round().long()[everyone.part(count), None]:
                ((_, planes),) = decoding.each_coarse(headless, train, index)
                drawn = draw_elements(mask := train.resized_masks(index).flatten(), count, int(index))
                places = 2 * (torch.stack(torch.unravel_index(drawn, size), 1) + 0.5) / torch.tensor(size) - 1
                parts.append((headless.sampled(planes[None].cpu(), places.flip(1)[None], size)[0], mask[drawn].long()))
                advance(everyone.size)
        return parts

    def sample_outputs(self, count: int) -> Outputs | None:
        images = self.watched
        chosen = torch.arange(0, len(images), -(-len(images) * 8 // count)).split(1)
        logits = (decoding.coarse_logits(self.model, images.preprocessing.normalise(images.pixels(x))) for x in chosen)
        return Outputs(torch.cat([x[0].flatten(1).T for x in logits]))

    def describe(self, model: Segmenter) -> dict[str, Any]:
        return super().describe(model.tower) | {"segmenter": model.describe(), "legend": asdict(self.legend)}

    def seen(self) -> dict[str, Any]:
        return self.data.seen() | adopted(x.target for x in self.data.records if isinstance(x.target, Path))

    def closing_steps(self) -> float:
        scored = 2 * len(self.splits["val"]) + len(self.splits.get("test", ()))
        pixels = math.prod(self.splits["val"].shape[2:])
        return scored * pixels / 2 / (self.batches.batch_size * math.prod(self.batches.size))

    def loss(self, model: nn.Module, batch: MaskBatch, progress: float) -> dict[str, Tensor]:
        logits = model(batch.inputs, places=batch.places, layers=batch.layers.unbind(1) or None)
        return metrics.losses(logits, batch.targets, self.config.segment.overlap)

    def confusion_matrix(self, model: Any, inputs: MaskSet, advance: Callable[[], None]) -> metrics.ConfusionMatrix:
        return decoding.confusion_matrix(model, inputs, advance)

    def draw(self, inputs: MaskSet, index: int) -> tuple[Any, Any, Any]:
        from foveal.report.masks import overlay

        image = inputs.preprocessing.picture(inputs.records[index].input, (REPORT_SIDE, REPORT_SIDE))
        image = ImageOps.contain(image, (REPORT_SIDE, REPORT_SIDE)) if max(image.size) > REPORT_SIDE else image
        truth = Image.fromarray(inputs.mask(index).astype(np.int32)).resize(image.size, Image.Resampling.NEAREST)
        ((_, coarse),) = decoding.each_coarse(self.model, inputs, torch.tensor([index]))
        predicted = decoding.mask_of(self.model, coarse, inputs.preprocessing, image.size[::-1])
        return image, overlay(image, np.asarray(truth), self.colours), overlay(image, predicted, self.colours)

    def draw_augmented(self) -> list[Any]:
        from foveal.report.masks import overlay

        size, pictures = self.batches.size, []
        height, width = (max(1, round(side * min(1, REPORT_SIDE / max(size)))) for side in size)
        places = F.affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], align_corners=False).flatten(1, 2)
        for index in range(min(AUGMENTED, len(self.splits["train"]))):
            pixels, targets = self.batches.augmented(torch.tensor([index]), places)
            image = to_image(pixels[0]).resize((width, height))
            pictures.append(overlay(image, targets.view(height, width).numpy(), self.colours))
        return pictures

    @classmethod
    def from_model(cls, model: Any, modality: type[Modality], classes: Any, image_size: Any) -> Self:
        own, count = modality.from_model(model.tower, image_size)[0], model.num_classes
        if own.preprocessing.fit == "crop":  # Every pixel needs a class.
            own.preprocessing = replace(own.preprocessing, fit="pad")
        if model.legend:
            legend = from_dict(Legend, model.legend)
        else:
            ignored, colours = (255,) if count < 256 else (), tuple(distinct_colours(count))
            legend = Legend(tuple(class_names(None, count)), tuple(range(count)), colours, ignored, False)
        names = class_names(legend.classes if classes is None else classes, count)
        return cls(model, own, replace(legend, classes=tuple(names)))

    def outline(self) -> Segmenter:
        return build_segmenter(self.modality.outline(self.model.tower), self.model.describe())

    @classmethod
    def restore(cls, saved: SavedFolder, modality: type[Modality], **options: Any) -> Self:
        (own, tower), legend = modality.restore(saved, **options), saved_legend(saved)
        with saved.building():
            model = build_segmenter(tower, saved.config["segmenter"] | {"num_classes": len(legend.classes)})
        saved.fill(model)
        model.legend = saved.config["legend"]
        with saved.reading():
            unmasked = saved.config.get("training", {}).get("segment", {}).get("unmasked")
            own.config = replace(own.config, segment=from_dict(Segment, {"unmasked": unmasked}, "training.segment."))
        return cls(model, own, legend)

    def predict(self, inputs: Inputs, *, skip_unreadable: bool = False) -> Iterator[dict[str, Any]]:
        """Segment files, folders, Pillow images or NumPy arrays.

        Each result has `input`, `mask` (indices into `classes`, at the size of the upright original) and `shares`,
        the fraction of the pixels that each class has, largest first.
        """
        return (result for _, result in self.masks(inputs, skip_unreadable))

    def masks(self, inputs: Inputs, skip_unreadable: bool) -> Iterator[tuple[ImageSource, dict[str, Any]]]:
        preprocessing, unreadable = self.modality.preprocessing, Unreadable(skip_unreadable, console := Console())
        opened = unreadable.each(without_masks(inputs, console), lambda _, x: preprocessing.open_with_size(x))
        for name, source, (image, size) in opened:
            coarse = decoding.coarse_logits(
                self.model, preprocessing.normalise(to_pixels(preprocessing.resize(image))[None])
            )[0]
            mask = decoding.mask_of(self.model, self.finite(coarse), preprocessing, size)
            yield source, {"input": name, "mask": mask, "shares": metrics.class_fractions(mask, self.classes)}
        unreadable.report()

    def predictions(self, inputs: Inputs, skip_unreadable: bool = False, **_: Any) -> Predictions:
        def with_files(source: ImageSource, result: dict[str, Any]) -> dict[str, Any]:
            mask, overlay = encode_mask(result["mask"], self.legend), self.overlay(source, result["mask"])
            return result | {"mask": File(".png", mask), "overlay": File("-overlay.jpg", picture_file(overlay, "JPEG"))}

        return self.mask_files(with_files(*pair) for pair in self.masks(inputs, skip_unreadable))

    def overlay(self, image: ImageSource, mask: np.ndarray) -> Image.Image:
        """The image tinted by a mask of it, above a legend."""
        return self.tinted(self.modality.preprocessing.picture(image), mask)

    def tinted(self, picture: Image.Image, mask: np.ndarray) -> Image.Image:
        from foveal.report.masks import overlay, with_legend

        colours = self.colours
        fits = isinstance(mask, np.ndarray) and mask.shape == picture.size[::-1] and mask.dtype.kind in "iu"
        if not fits or not -1 <= mask.min() <= mask.max() < len(colours):
            raise ConfigError(f"mask must hold indices into classes, with the image's shape {picture.size[::-1]}.")
        names = list(metrics.class_fractions(mask, self.classes))
        return with_legend(overlay(picture, mask, colours), names, [colours[self.classes.index(x)] for x in names])

    def evaluate(self, evaluation: Evaluation, *, unmasked: str | None = None) -> Mapping[str, Any]:
        """`unmasked` replaces the run's `segment.unmasked`."""
        job, segment = evaluation.job, from_dict(Segment, {"unmasked": unmasked or self.config.segment.unmasked})
        data = self.layout(evaluation).read(replace(job, config=replace(job.config, segment=segment)))
        data = self.with_masks(self.select(evaluation, data), evaluation)
        return self.score(self.model, self._load(data, "all"), evaluation.job.console).scores

    def with_masks(self, chosen: Dataset, evaluation: Evaluation) -> Dataset:
        """The records whose masks can be used."""
        data = inspect_masks(chosen, evaluation.job, self.legend)
        evaluation.note(*data.notes)
        evaluation.skipped += len(chosen.records) - len(data.records)
        return data


def _new_segmenter(start: Start, legend: Legend, init: SavedFolder | None) -> tuple[Segmenter, bool]:
    """With as much of --init's head as fits. The second result says whether its last layer is new."""
    config, settings = start.modality.config, start.modality.config.segment
    # A backbone's probe has another head than the model that it beat.
    afresh = init and folder.BASELINE_OF in init.config and isinstance(start.model, AdaptedModel)
    before = init.config.get("segmenter") if init and not afresh else None
    spec: dict[str, Any] = {"head": "fpn", "detail": True} | (before or {}) | {"num_classes": len(legend.classes)}
    chosen = {"head": settings.head, "head_width": settings.width, "detail": settings.detail}
    spec |= {key: value for key, value in chosen.items() if value is not None}
    if isinstance(start.model, AdaptedModel) and config.adapt.start_from_probe and not before:
        spec["residual"] = spec["head"] == "fpn"
    model = build_segmenter(made_dense(start.model), spec)
    if not (init and before and {**before, "num_classes": model.num_classes} == model.describe()):
        return model, True
    same, weights = tuple(init.config["classes"]) == legend.classes, folder.under("head.", init.weights)
    kept = {key: x for key, x in weights.items() if same or not key.startswith(("fc.", "linear.fc."))}
    model.head.load_state_dict(kept, strict=False)
    return model, not same


@torch.no_grad()
def _init_from_probe(probe: Segmenter, head: Any) -> None:
    """A pyramid then learns only what the probe gets wrong."""
    if isinstance(head, LinearDecoder):
        head.load_state_dict(probe.head.state_dict())
    elif head.linear is not None:
        head.linear.load_state_dict(probe.head.state_dict())
        head.fc.weight.zero_()
        head.fc.bias.zero_()


def without_masks(inputs: Inputs, console: Console) -> Iterable[Named]:
    """A data set's folder holds its masks as images too."""
    given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    masks = set()
    for path in (Path(x).expanduser() for x in given if isinstance(x, str | os.PathLike)):
        with suppress(DatasetError):
            if path.is_dir() and has_masks(path):
                masks |= {record.target for record in read_masked_images(path).records}
    if masks:
        console.say(f"Note: Left out {counted(len(masks), 'mask')} among the images.")
    return (pair for pair in expand(inputs) if not (isinstance(pair[1], Path) and pair[1] in masks))
