"""Shards as a run's data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from foveal.data.dataset import Dataset, Record, digest_of
from foveal.data.layouts.shards.labels import Labels
from foveal.data.layouts.shards.preview import HoldOut
from foveal.data.layouts.shards.streams import base_name
from foveal.text import counted, format_names, printable

_PLANNED = 100_000  # No default depends on the count beyond this.
MAX_SKIPPED = 10_000  # Names that a run remembers.


@dataclass(frozen=True)
class TrainingStream:
    """What the loader's workers need to read the training samples."""

    shards: Sequence[str]
    held: HoldOut
    labels: Labels
    classes: Sequence[str]
    count: int
    fallbacks: Sequence[Record]  # A few valid ones in memory, for a batch in which none can be read.


@dataclass(frozen=True, kw_only=True)
class ShardDataset(Dataset):
    """The training split is a subset, in memory. The other splits are whole, and fetched when needed."""

    stream: TrainingStream
    title: str
    train_counts: dict[str, int]
    exact: bool  # Whether the count of training samples is more than an estimate.
    in_memory: bool  # Whether the subset is all of them.
    signature: dict[str, Any]  # Saved, so that `eval` can hold out the same samples.
    unreadable: frozenset[str]

    @property
    def name(self) -> str:
        return self.title

    def counts(self, split: str) -> dict[str, int]:
        return self.train_counts if split == "train" else super().counts(split)

    def repeated_subset(self) -> list[Record]:
        """The subset, repeated to stand for the whole training split."""
        subset, count = self.splits["train"], min(self.stream.count, _PLANNED)
        return [subset[index * len(subset) // count] for index in range(count)]

    def after_training(self, state: Mapping[str, Any]) -> Self:
        skipped = state.get("stream", {}).get("skipped", [])
        if not (new := [name for name in skipped if name not in self.unreadable]):
            return self
        count = f"{'at least ' * (len(skipped) == MAX_SKIPPED)}{counted(len(new), 'unreadable sample')}"
        note = f"Training met and skipped {count}: {format_names(new, 3)}."
        return replace(self.noting(note), skipped=self.skipped + len(new))

    def seen(self) -> dict[str, Any]:
        return super().seen() | {"shards": self.signature}

    def fingerprint(self, splits: Iterable[str], row: Callable[[Record], tuple[Any, ...]]) -> str:
        """Of the training shards' names, the subset, and the other splits. The shards may move."""
        names = list(map(base_name, self.stream.shards))
        return digest_of((names, self.stream.classes, super().fingerprint(splits, row)))

    def sizes(self) -> str:
        others = (f"{len(records):,} {split}" for split, records in self.splits.items() if split != "train")
        return ", ".join([f"{'about ' * (not self.exact)}{self.stream.count:,} train", *others])

    def relative(self, record: Record) -> str:
        return printable(f"{base_name(record.input.archive)}/{record.input.name}")
