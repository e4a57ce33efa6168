"""A completion run's images: read, split, and with the unseen classes set apart."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from torch import Tensor

from foveal.config import TrainConfig, unknown_name
from foveal.console import Console
from foveal.data.labelled import SPLITS
from foveal.data.layouts.galleries.folders import gallery_of, list_images
from foveal.data.layouts.galleries.gallery import Gallery, Picture, by_content, named_by, pixels_of
from foveal.data.layouts.galleries.idx import idx_sets, read_idx
from foveal.data.modalities.images.canvas import Canvas
from foveal.data.splits import shuffled, with_val_trained
from foveal.errors import ConfigError, DatasetError
from foveal.runs.images.data import check_images
from foveal.text import counted, printable


@dataclass(frozen=True)
class CompletionData:
    whole: Gallery  # As it was found.
    seen: Gallery  # With a validation split.
    unseen: list[Picture]  # Scored beside the test split, or else the validation split.

    def fingerprint(self, *splits: str) -> str:
        rows = [(name, x.digest, x.label) for name in splits for x in self.whole.splits.get(name, ())]
        return hashlib.sha256(repr(sorted(rows)).encode()).hexdigest()[:16]

    def digests(self, split: str) -> list[str]:
        return [picture.digest for picture in self.seen.splits[split]]

    def describe(self) -> str:
        sizes = [f"{len(pictures):,} {split}" for split, pictures in self.seen.splits.items()]
        return f"{self.seen.layout}; images: {', '.join(sizes + [f'{len(self.unseen):,} unseen'] * bool(self.unseen))}"


def read_gallery(source: str | PathLike[str], skip_unreadable: bool, console: Console) -> Gallery:
    path = Path(source).expanduser()
    if sets := idx_sets(path):
        return read_idx(path, sets)
    return gallery_of(check_images(list_images(path), skip_unreadable, console))


def set_apart(pictures: Sequence[Picture], unseen: Iterable[str]) -> tuple[list[Picture], list[Picture]]:
    """Those of seen classes, and the others."""
    labels = {picture.label for picture in pictures}
    apart = {label for name in unseen for label in named_by(name, labels)}
    return [x for x in pictures if x.label not in apart], [x for x in pictures if x.label in apart]


def read_data(source: str | PathLike[str], config: TrainConfig, console: Console) -> CompletionData:
    whole, names = read_gallery(source, config.skip_unreadable, console), config.unseen or ()
    everything, where = whole.pictures, printable(whole.source)
    labels = {picture.label for picture in everything} - {""}
    for name in names:
        if not labels:
            raise ConfigError(f"{where} has no class folders or labels, so no class can be unseen. Leave out --unseen.")
        if not named_by(name, labels):
            raise ConfigError(f"{unknown_name('class', name, sorted(labels), listed=len(labels) < 50)} Check --unseen.")
    splits, notes = {split: set_apart(part, names)[0] for split, part in whole.splits.items()}, list(whole.notes)
    if not (train := splits.get("train")):
        raise DatasetError(f"{where} has no training images{' outside --unseen' * bool(names)}. Add some.")
    if not splits.get("val"):
        groups = shuffled({picture.group for picture in train}, config.seed)
        if len(groups) < 2:
            raise DatasetError(f"{where} has one training image, or copies of one, so none can be held out. Add more.")
        held = set(groups[: min(len(groups) - 1, max(1, round(len(groups) * config.input.val_fraction)))])
        splits |= {"train": [x for x in train if x.group not in held], "val": [x for x in train if x.group in held]}
        notes.append(f"Held out {len(splits['val']):,} of {counted(len(train), 'training image')} for validation.")
    seen = replace(whole, splits={split: splits[split] for split in SPLITS if splits.get(split)}, notes=notes)
    seen = with_val_trained(seen, config)  # type: ignore[type-var]
    seen.splits["train"] = by_content(seen.splits["train"])
    scored = whole.splits.get("test" if "test" in seen.splits else "val", everything)
    return CompletionData(whole, seen, set_apart(scored, names)[1])


def load_pixels(pictures: Sequence[Picture], canvas: Canvas, name: str, console: Console) -> Tensor:
    with console.counting(f"Loading {name} images", len(pictures)) as advance:
        return pixels_of(pictures, canvas.frame, advance)
