"""Images with one label each, whichever layout they came from."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

SPLITS = ("train", "val", "test")


class Sample(NamedTuple):
    path: Path
    label: str


@dataclass(frozen=True)
class LabelledImages:
    source: Path
    layout: str
    """Words for the user, such as "split/class folders"."""
    splits: dict[str, list[Sample]]
    """Keys are among `SPLITS`, and no split is empty. Data with no splits is all "train"."""
    notes: list[str]
    """What the user should hear. Each step that returns new data adds to the notes that it was given."""

    @property
    def classes(self) -> list[str]:
        return sorted({sample.label for samples in self.splits.values() for sample in samples})


def in_split_order(splits: dict[str, list[Sample]]) -> dict[str, list[Sample]]:
    return {split: splits[split] for split in SPLITS if splits.get(split)}
