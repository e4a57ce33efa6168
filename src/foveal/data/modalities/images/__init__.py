"""Images: brought to one size, and read by a model from scratch or by an adapted backbone."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import islice
from statistics import median
from typing import Any, ClassVar, Self

import torch
from PIL import Image
from torch import Tensor

from foveal.config import TrainConfig
from foveal.console import Console
from foveal.data.batches import workers_for
from foveal.data.dataset import Dataset, Record
from foveal.data.io.images.decoding import ImageSource
from foveal.data.job import Job, TrainingJob
from foveal.data.layouts.shards.dataset import ShardDataset
from foveal.data.modalities import Modality, Start
from foveal.data.modalities.images import start
from foveal.data.modalities.images.batches import TrainingBatches, window_size
from foveal.data.modalities.images.image_set import ImageSet, decode_all, inference_batch_size
from foveal.data.modalities.images.inspect import inspect_images
from foveal.data.modalities.images.preprocess import Preprocessing, to_image
from foveal.data.modalities.images.sources import Inputs, expand
from foveal.data.modalities.unreadable import Unreadable
from foveal.data.seen import Run, Sides, Sketches, unpack
from foveal.data.splits import Duplicates
from foveal.models.adapters import holds_backbone
from foveal.models.build import outline
from foveal.models.classifier import Classifier
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.storage.restoring import SavedFolder
from foveal.text import counted

_CALIBRATION_IMAGES, _MUCH_SHRUNK = 16, 4
_FITS = {"pad": "whole frame, padded if need be", "stretch": "whole frame, stretched", "crop": "centre crop"}


class Images(Modality):
    name, noun = "images", "image"
    load_options: ClassVar[tuple[str, ...]] = "backbone", "image_size"
    heads = "classify", "segment"
    exporter = "exporters.images:graphs"
    preprocessing: Preprocessing

    @classmethod
    def configure(cls, job: TrainingJob) -> TrainingJob:
        start.check_names(job)
        return job

    @classmethod
    def inspect(cls, data: Dataset, job: Job) -> Dataset:
        return inspect_images(data, job)

    @classmethod
    def duplicates(cls, records: Sequence[Record], *, related: bool = True) -> Duplicates:
        from foveal.data.modalities.images.duplicates import find_copies  # It loads SciPy.

        usable = [record for record in records if record.stats.thumbnail]
        return find_copies(usable, clips=related) if usable else Duplicates({})

    @classmethod
    def sketches(cls, records: Sequence[Record]) -> Sketches | None:
        from foveal.data.modalities.images.duplicates import sketch_images

        usable = [record for record in records if record.stats and record.stats.thumbnail]
        return sketch_images(usable) if usable else None

    @classmethod
    def recognise(cls, records: Sequence[Record], run: Run) -> Sides:
        from foveal.data.modalities.images.duplicates import find_grey_copies

        found, index = super().recognise(records, run), unpack(run)
        rest = cls.sketches([record for record in records if record.digest not in found and "sketches" in index])
        if rest and rest.vectors.shape[1] == index["sketches"].shape[1]:
            found |= find_grey_copies(rest, index)
        return found

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, classes: Sequence[str], head: str) -> Start:
        config, preprocessing, model, *rest = (
            start.resume(job) if job.resumed else start.begin(job, data, classes, head)
        )
        return Start(cls(preprocessing, config), model, *rest)

    @classmethod
    def restore(
        cls, saved: SavedFolder, backbone: Any = None, image_size: Any = None, **options: Any
    ) -> tuple[Self, Any]:
        """Of a segmenter or a matcher, the model is the image tower."""
        model, preprocessing = start.restore(saved, backbone, blank=options.get("blank", False))
        if backbone is not None and holds_backbone(model.describe()):
            warnings.warn(
                f"{saved.path} holds all its weights, so the backbone that was given is not used.", stacklevel=4
            )
        if image_size is not None:
            model.set_input_size(image_size)
        _, height, width = model.pretrained_cfg["input_size"]
        return cls(replace(preprocessing, height=height, width=width), TrainConfig()), model

    @classmethod
    def from_model(cls, model: Classifier, image_size: Any) -> tuple[Self, Sequence[str] | None]:
        preprocessing = Preprocessing.from_timm(model.pretrained_cfg)
        if image_size is not None:
            height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
            preprocessing = replace(preprocessing, height=height, width=width)
        return cls(preprocessing, TrainConfig()), model.pretrained_cfg.get("label_names")

    def outline(self, model: Classifier) -> Classifier:
        return outline(model)

    def describe(self) -> dict[str, Any]:
        return {"preprocessing": asdict(self.preprocessing)}

    def facts(self, model: Any, train: Any) -> dict[str, str]:
        frame, stride = self.preprocessing, getattr(model, "tower", model).stride
        window = window_size(frame, self.config.augment.window, stride)
        tokens = -(-frame.height // stride) * -(-frame.width // stride)
        areas = [record.stats.height * record.stats.width for record in train.records if record.stats]
        shrunk = math.sqrt(median(areas or [0]) / frame.height / frame.width)
        return {
            "Input": f"{frame.height} high × {frame.width} wide, {frame.decoding.in_words(frame.channels)}, "
            + _FITS[frame.fit]
            + f", shrunk {shrunk:.0f} times" * (shrunk >= _MUCH_SHRUNK),
            "Model": f"{counted(tokens, 'token')} at stride {stride}",
            "Training": f"random windows of {window[0]} × {window[1]}" if window else "",
        }

    def load(self, data: Dataset, split: str, labels: Sequence[str] | None) -> ImageSet:
        return ImageSet(data.splits[split], labels, self.preprocessing)

    def cache(self, sets: dict[str, ImageSet], console: Console) -> None:
        config = self.config
        room, cropped = config.input.cache_gb * 1e9, config.augment.crop or config.augment.offset_crop
        # A random crop needs the original. With a backbone the test images are read twice: the probe has a score too.
        for split, wanted in (("val", True), ("train", not cropped), ("test", config.backbone and not cropped)):
            if wanted and split in sets and (room := room - sets[split].nbytes) >= 0 and sets[split].cache is None:
                with console.counting(f"Loading {split} images", len(sets[split])) as advance:
                    sets[split].keep_in_memory(advance)
        if config.augment.offset_crop:
            with console.counting("Loading train images", len(sets["train"])) as advance:
                sets["train"].keep_uncropped(room, advance)

    def batches(self, job: TrainingJob, data: Dataset, train: ImageSet, model: Classifier) -> TrainingBatches:
        from foveal.data.modalities.images.streamed import stream

        config = self.config
        options: Any = {"batch_size": config.batch_size, "balance": bool(config.input.balance), "seed": config.seed}
        batches = (
            stream(job, data, train, config, model.stride)
            if isinstance(data, ShardDataset)
            else TrainingBatches(train, config.augment, stride=model.stride, **options)
        )
        cached = train.cache is not None and not isinstance(data, ShardDataset)
        batches.workers = workers_for(config, job.device, cached=cached)
        return batches

    def calibrate(self, start: Start, train: ImageSet) -> None:
        """Give a new adapter its first values."""
        if isinstance(start.model, AdaptedModel) and start.new_adapter and self.config.adapt.calibrate:
            start.model.calibrate(train.spread(_CALIBRATION_IMAGES).to(next(start.model.parameters())))

    def scoring_steps(self, inputs: ImageSet, batches: TrainingBatches) -> float:
        """Scoring an image takes about a third as long as training on it, or half where no weight needs a gradient."""
        frozen = self.config.backbone and not holds_backbone({"name": self.config.model})
        steps = len(inputs) / batches.batch_size / (2 if frozen else 3)
        return steps * math.prod(inputs.shape[2:]) / math.prod(batches.window) if batches.window else steps

    def read_inputs(self, inputs: Inputs, skip_unreadable: bool, console: Console) -> Iterator[tuple[list[Any], Any]]:
        sources, frame, unreadable = expand(inputs), self.preprocessing, Unreadable(skip_unreadable, console)
        size = inference_batch_size(frame)

        def decoded() -> Iterator[tuple[Any, Tensor]]:
            # An iterator's images are shrunk one at a time: they may be large, or share one buffer.
            stream, step = iter(sources), size if isinstance(sources, list) else 1
            while part := list(islice(stream, step)):
                outcomes = decode_all(lambda pair: unreadable.attempt(frame.load, pair[1]), part, frame)
                yield from ((name, x) for (name, _), x in zip(part, outcomes, strict=True) if unreadable.passed(x))

        stream = decoded()
        while batch := list(islice(stream, size)):
            images = ImageSet([Record(name) for name, _ in batch], None, frame)
            images.cache = torch.stack([pixels for _, pixels in batch])
            yield [name for name, _ in batch], images
        unreadable.report()

    def example(self, model: Any, length: int) -> Tensor:
        frame = self.preprocessing
        return torch.rand(1, frame.channels, frame.height, frame.width, generator=torch.Generator())

    def draw(self, inputs: ImageSet, index: int, *, enlarged: bool = False) -> Image.Image:
        if enlarged:
            return self.preprocessing.enlarged(inputs.records[index].input, 320)
        return to_image(inputs.pixels(torch.tensor([index]))[0])

    def draw_augmented(self, batches: TrainingBatches, indices: Sequence[int]) -> list[Image.Image]:
        return [to_image(pixels) for pixels in batches.augmented(torch.tensor(indices))]

    def evidence(self, task: Any, image: ImageSource, *, label: str | None = None) -> Image.Image:
        from foveal.data.modalities.images.evidence import evidence

        return evidence(task, image, label)

    def explain(self, task: Any, image: ImageSource, *, layer: int | None = None) -> dict[int, Image.Image]:
        """Pictures by layer of what the model looks at. -1 is the last layer.

        Those of a De-focus model have their scores in `info["over_focus"]`.
        """
        from foveal.data.modalities.images.explain import explain

        return explain(getattr(task.model, "tower", task.model), self.preprocessing, image, layer, task.finite)
