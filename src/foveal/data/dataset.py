"""What every layout is read into, and what every task starts from."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from foveal.text import printable

SPLITS = "train", "val", "test"
NO_LABELS = "(none)"


class Record(NamedTuple):
    """One input, and what is known about it."""

    input: Any  # What the modality loads: an image's path, or a cloud, a series or a text.
    label: str = ""  # Its class, if it has one. Splits are stratified by it.
    target: Any = None  # Any other annotation: a mask's path, boxes, captions, or a label for each element.
    group: str | None = None  # The records of a group, such as a person's, stay on one side of a split.
    digest: str = ""  # Of the decoded input. `Modality.inspect` fills it in, and `stats` too.
    stats: Any = None
    seen: str | None = None  # "train" or "val", if the --init model had it there. Set while the data is split.

    @property
    def name(self) -> str:
        return self.digest if hasattr(self.input, "shape") else printable(self.input)


@dataclass(frozen=True)
class Dataset:
    """Records by split. Data with no splits of its own is all "train", and no split is empty."""

    source: Path
    layout: str  # In words, such as "class folders".
    splits: dict[str, list[Record]]
    notes: list[str] = field(default_factory=list)  # What the user should be told.
    skipped: int = 0  # Unreadable inputs that were left out.
    meta: Any = None  # What the files say about all records, such as the names of channels.
    task: str | None = None  # The one that the annotations are for, if only reading them shows it.
    given: dict[str, list[Record]] | None = None  # The data's own splits, once `splits` has those of a run.
    multi_label: bool = False  # Whether each label is a set of classes, as `joined` writes it.

    def __post_init__(self) -> None:
        # File names in these may hold any bytes, and both are printed and saved as JSON.
        self.notes[:] = map(printable, self.notes)
        object.__setattr__(self, "layout", printable(self.layout))

    @property
    def name(self) -> str:
        return data_name(self.source)

    @property
    def records(self) -> list[Record]:
        return [record for records in self.splits.values() for record in records]

    @property
    def classes(self) -> list[str]:
        return sorted({record.label for record in self.records})

    def counts(self, split: str) -> dict[str, int]:
        """Of each class, in the order in which a model keeps its classes."""
        return dict(sorted(Counter(record.label for record in self.splits[split]).items()))

    def class_counts(self, split: str) -> dict[str, int]:
        """Likewise. An input with several labels counts for each."""
        return count_names(self.splits[split]) if self.multi_label else self.counts(split)

    def digests(self, split: str) -> list[str]:
        return [record.digest for record in self.splits[split]]

    def fingerprint(self, splits: Iterable[str], row: Callable[[Record], tuple[Any, ...]]) -> str:
        """Of the contents of the data's own splits, whatever the files are called and wherever they lie."""
        own = self.given or self.splits
        return digest_of(sorted((split, *row(record)) for split in splits for record in own.get(split, ())))

    def seen(self) -> dict[str, Any]:
        """What a model folder keeps, so that `eval` can tell the training data from new data."""
        return {"train": self.digests("train"), "val": self.digests("val")}

    def after_training(self, state: Mapping[str, Any]) -> Self:
        """With whatever training has found out about it."""
        return self

    def sizes(self) -> str:
        return ", ".join(f"{len(records):,} {split}" for split, records in self.splits.items())

    def relative(self, record: Record) -> str:
        """The record's name in a report, which does not show where the data lies."""
        path, root = Path(record.name), self.source if self.source.is_dir() else self.source.parent
        return printable(path.relative_to(root) if path != root and path.is_relative_to(root) else path.name)

    def noting(self, *notes: str) -> Self:
        return replace(self, notes=[*self.notes, *notes])

    def mapped(self, change: Callable[[Record], Record | None]) -> Self:
        """Without the records that become None."""
        splits = {split: list(filter(None, map(change, records))) for split, records in self.splits.items()}
        return replace(self, splits=in_split_order(splits))


def joined(names: Iterable[str]) -> str:
    """Several classes as one label."""
    return ";".join(sorted({name.replace(";", ",") for name in names})) or NO_LABELS


def names_in(label: str) -> list[str]:
    return [] if label == NO_LABELS else label.split(";")


def count_names(records: Iterable[Record]) -> dict[str, int]:
    return dict(sorted(Counter(name for record in records for name in names_in(record.label)).items()))


def in_split_order(splits: Mapping[str, list[Record]]) -> dict[str, list[Record]]:
    return {split: splits[split] for split in SPLITS if splits.get(split)}


def by_content(records: Iterable[Record]) -> list[Record]:
    """So that neither training nor a score depends on the names of files or on the order of a list."""
    return sorted(records, key=lambda record: (record.label, record.digest, record.name))


def digest_of(content: object) -> str:
    return hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).hexdigest()[:16]


def data_name(source: Path) -> str:
    path = source.expanduser().absolute()
    path = path.resolve() if path.name == ".." else path
    return printable(path.stem if path.is_file() else path.name) or "data"
