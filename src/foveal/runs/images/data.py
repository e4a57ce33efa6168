"""A run's data: read, checked, split and recognised again later."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from foveal.config import Shards, TrainConfig
from foveal.console import Console
from foveal.data.batches import TrainingBatches
from foveal.data.labelled import LabelledImages, Sample
from foveal.data.layouts.labels.folders import read_labelled_images
from foveal.data.layouts.shards.finding import is_shards, shards_name
from foveal.data.modalities.images.image_set import ImageSet
from foveal.data.modalities.images.survey import Survey, survey
from foveal.data.splits import make_splits, with_val_trained
from foveal.errors import ConfigError
from foveal.text import counted, printable


@dataclass(frozen=True)
class RunData:
    found: Survey
    images: LabelledImages  # With a validation split.

    streamed: ClassVar[bool] = False

    @cached_property
    def counts(self) -> dict[str, int]:
        """Training images for each of the model's classes, in its order."""
        return dict(sorted(Counter(sample.label for sample in self.images.splits["train"]).items()))

    @property
    def classes(self) -> list[str]:
        return list(self.counts)

    @property
    def untrained(self) -> list[str]:
        """Classes that occur only in the validation or test split."""
        return [label for label in self.images.classes if label not in self.counts]

    @property
    def name(self) -> str:
        return data_name(self.images.source)

    @property
    def whole(self) -> bool:
        """Whether `images` has all of the training split."""
        return True

    def for_the_plan(self) -> Self:
        return self

    def batches(self, images: ImageSet, config: TrainConfig, stride: int, run: dict[str, Any]) -> TrainingBatches:
        """`run` is what the run's state carries along."""
        assert config.batch_size is not None
        options: Any = {"batch_size": config.batch_size, "balance": bool(config.input.balance), "seed": config.seed}
        return TrainingBatches(images, config.augment, stride=stride, **options)

    def after(self, run: dict[str, Any], console: Console) -> Self:
        """With whatever training has found out about it."""
        return self

    def record(self) -> dict[str, Any]:
        """What `eval` needs in order to know this data again."""
        return {"train": self.digests("train"), "val": self.digests("val"), "untrained": self.untrained}

    def digests(self, split: str) -> list[str]:
        return [self.found.facts[sample.path].digest for sample in self.images.splits[split]]

    def fingerprint(self, *splits: str) -> str:
        """Of the pixels and labels in the data's own splits, whatever the files are called and wherever they lie."""
        own = self.found.data.splits
        rows = ((name, s.label, self.found.facts[s.path].digest) for name in splits for s in own.get(name, ()))
        return hashlib.sha256(repr(sorted(rows)).encode()).hexdigest()[:16]

    def describe(self) -> str:
        sizes = ", ".join(f"{len(samples):,} {split}" for split, samples in self.images.splits.items())
        return f"{counted(len(self.classes), 'class')} in {self.images.layout}; images: {sizes}"

    def relative(self, sample: Sample) -> str:
        root = self.images.source if self.images.source.is_dir() else self.images.source.parent
        return printable(sample.path.relative_to(root) if sample.path.is_relative_to(root) else sample.path.name)


def data_name(source: str | PathLike[str]) -> str:
    if is_shards(source) and not Path(source).expanduser().is_dir():
        return shards_name(source)
    path = Path(source).expanduser().absolute()
    path = path.resolve() if path.name == ".." else path
    return printable(path.stem if path.is_file() else path.name) or "data"


def check_images(data: LabelledImages, skip_unreadable: bool, console: Console) -> Survey:
    with console.counting("Checking images", sum(map(len, data.splits.values()))) as advance:
        return survey(data, skip_unreadable=skip_unreadable, advance=advance)


def require_no_shard_settings(source: str | PathLike[str], config: TrainConfig) -> None:
    if config.shards != Shards():
        raise ConfigError(
            f"The shards settings are for WebDataset shards, and {printable(source)} is not. Leave them out."
        )


def read_run_data(source: str | PathLike[str], config: TrainConfig, console: Console) -> RunData:
    require_no_shard_settings(source, config)
    found = check_images(read_labelled_images(source), config.skip_unreadable, console)
    images = make_splits(found, val_fraction=config.input.val_fraction, seed=config.seed)

    def by_content(samples: Iterable[Sample]) -> list[Sample]:
        return sorted(samples, key=lambda sample: (sample.label, found.facts[sample.path].digest))

    images = with_val_trained(images, config)
    # The order of training must not depend on file names or on the order of a list's rows.
    images.splits["train"] = by_content(images.splits["train"])
    return RunData(found, images)
