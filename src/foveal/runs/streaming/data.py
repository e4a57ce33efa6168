"""Shards as a run's data."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from foveal.config import TrainConfig
from foveal.console import Console
from foveal.data.labelled import Sample
from foveal.data.layouts.shards.streams import base_name
from foveal.data.modalities.images.image_set import ImageSet
from foveal.data.modalities.images.streamed import MOST_SKIPPED, Source, StreamedBatches
from foveal.runs.images.data import RunData
from foveal.text import counted, format_names, printable

_PLANNED = 100_000  # No choice of the plan depends on the count beyond this.


@dataclass(frozen=True)
class ShardData(RunData):
    """The training split of `images` is a sample, in memory. The other splits are whole, and fetched when needed."""

    source: Source
    title: str
    train_counts: dict[str, int]
    exact: bool  # Whether the count of training samples is more than an estimate.
    in_memory: bool
    known_by: dict[str, Any]

    streamed = True

    @cached_property
    def counts(self) -> dict[str, int]:
        return self.train_counts

    @property
    def name(self) -> str:
        return self.title

    @property
    def whole(self) -> bool:
        return self.in_memory

    def for_the_plan(self) -> Self:
        """The plan goes by the length of the training split, so the sample is stretched to stand for all of it."""
        sample, count = self.images.splits["train"], min(self.source.count, _PLANNED)
        stretched = [sample[index * len(sample) // count] for index in range(count)]
        return replace(self, images=replace(self.images, splits={"train": stretched}))

    def batches(self, images: ImageSet, config: TrainConfig, stride: int, run: dict[str, Any]) -> StreamedBatches:
        return StreamedBatches(self.source, images, config, stride=stride, saved=run.setdefault("stream", {}))

    def after(self, run: dict[str, Any], console: Console) -> Self:
        skipped = run.get("stream", {}).get("skipped", [])
        if not (new := [name for name in skipped if name not in self.found.unreadable]):
            return self
        count = f"{'at least ' * (len(skipped) == MOST_SKIPPED)}{counted(len(new), 'unreadable sample')}"
        note = f"Training met and skipped {count}: {format_names(new, 3)}."
        console.say(f"Note: {note}")
        found = replace(self.found, unreadable=self.found.unreadable | dict.fromkeys(new, ""))
        return replace(self, found=found, images=replace(self.images, notes=[*self.images.notes, note]))

    def record(self) -> dict[str, Any]:
        return super().record() | {"shards": self.known_by}

    def fingerprint(self, *splits: str) -> str:
        """Of the training shards' names, the sample, and the other splits. The shards may move."""
        names = list(map(base_name, self.source.shards))
        return hashlib.sha256(repr((names, self.source.classes, super().fingerprint(*splits))).encode()).hexdigest()[
            :16
        ]

    def describe(self) -> str:
        sizes = [f"{'about ' * (not self.exact)}{self.source.count:,} train"]
        sizes += [f"{len(samples):,} {split}" for split, samples in self.images.splits.items() if split != "train"]
        classes = f"{counted(len(self.classes), 'class')} in " if self.source.labels.task == "classify" else ""
        return f"{classes}{self.images.layout}; images: {', '.join(sizes)}"

    def relative(self, sample: Sample) -> str:
        member: Any = sample.path
        return printable(f"{base_name(member.archive)}/{member.name}")
