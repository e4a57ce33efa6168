"""A detection run's images: checked, split, and parted into seen and unseen classes."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from os import PathLike

from foveal.config import TrainConfig, unknown_name
from foveal.console import Console
from foveal.data.labelled import LabelledImages, Sample
from foveal.data.layouts.boxes import Scene, Scenes, read_boxes
from foveal.data.modalities.images.survey import Survey
from foveal.data.splits import check_splittable, held_out, notes_on_leaks
from foveal.errors import ConfigError, DatasetError
from foveal.runs.images.data import check_images, data_name
from foveal.text import counted, normalise, printable


@dataclass(frozen=True)
class BoxData:
    source: Scenes
    found: Survey
    splits: dict[str, list[Scene]]  # To score. Those of "train" have the seen classes' boxes alone.
    choosing: list[Scene]  # The validation images that may steer training, likewise.
    seen: list[str]
    unseen: list[str]
    notes: list[str]

    @property
    def name(self) -> str:
        return data_name(self.source.source)

    def digests(self, scenes: Iterable[Scene]) -> list[str]:
        return [self.found.facts[scene.path].digest for scene in scenes]

    def fingerprint(self, *splits: str) -> str:
        """Of the pixels and the boxes, whatever their format."""
        own = ((split, scene) for split in splits for scene in self.splits.get(split, ()))
        rows = sorted((split, self.found.facts[x.path].digest, [box[:3] for box in x.boxes]) for split, x in own)
        return hashlib.sha256(repr(rows).encode()).hexdigest()[:16]

    def describe(self) -> str:
        sizes = (
            f"{split} {counted(len(scenes), 'image')} with {counted(sum(len(x.boxes) for x in scenes), 'box')}"
            for split, scenes in self.splits.items()
        )
        return f"{self.source.layout}; {', '.join(sizes)}"


def read_scenes(source: str | PathLike[str], skip_unreadable: bool, drop_hard: bool) -> Scenes:
    data = read_boxes(source, skip_unreadable=skip_unreadable)
    if drop_hard:
        splits = {
            split: [x._replace(boxes=tuple(b for b in x.boxes if not (b.crowd or b.difficult))) for x in scenes]
            for split, scenes in data.splits.items()
        }
        data = replace(data, splits=splits)
    return data


def as_images(data: Scenes, labels: Mapping[Scene, str] = {}) -> LabelledImages:
    splits = {split: [Sample(x.path, labels.get(x, "")) for x in scenes] for split, scenes in data.splits.items()}
    return LabelledImages(data.source, data.layout, splits, data.notes)


def named(asked: Iterable[str], classes: list[str], flag: str) -> list[str]:
    """The classes that a user means, in any case of letters."""
    folded, chosen = {label.casefold(): label for label in classes}, set()
    for name in map(normalise, asked):
        if name not in classes and name.casefold() not in folded:
            raise ConfigError(f"{flag}: {unknown_name('class', name, classes)}")
        chosen.add(name if name in classes else folded[name.casefold()])
    return sorted(chosen)


def read_box_data(source: str | PathLike[str], config: TrainConfig, console: Console) -> BoxData:
    data = read_scenes(source, config.skip_unreadable, config.detect.drop_hard)
    check_splittable(as_images(data), config.input.val_fraction)
    unseen = named(config.unseen or (), data.classes, "--unseen")
    frequency = Counter(b.label for x in data.splits["train"] for b in x.boxes if not b.crowd and b.label not in unseen)

    def seen_only(scenes: Iterable[Scene]) -> list[Scene]:
        """An image of unseen things alone is left out, or it would teach that they are background."""
        kept = ((x, tuple(box for box in x.boxes if box.label in frequency)) for x in scenes)
        return [x._replace(boxes=boxes) for x, boxes in kept if boxes or not x.boxes]

    # Validation takes its share of each class, and an image counts for its rarest.
    rarest = {
        x: min((b.label for b in x.boxes if b.label in frequency), key=frequency.__getitem__, default="")
        for x in data.splits["train"]
    }
    found = check_images(as_images(data, rarest), config.skip_unreadable, console)
    splits = {split: [x for x in scenes if x.path in found.facts] for split, scenes in data.splits.items()}
    notes, usable = list(found.data.notes), {x.path for x in seen_only(splits["train"])}
    if not splits.get("val"):
        samples = [sample for sample in found.data.splits.get("train", ()) if sample.path in usable]
        held = {sample.path for sample in held_out(found, samples, config.input.val_fraction, config.seed)}
        notes.append(f"Held out {len(held):,} of {counted(len(usable), 'training image')} for validation.")
        # With no test split, the images that training cannot use are where the unseen classes get their score.
        splits["val"] = [x for x in splits["train"] if x.path in held or not (x.path in usable or splits.get("test"))]
        if more := len(splits["val"]) - len(held):
            notes.append(f"The validation split also has {counted(more, 'image')} of unseen classes alone.")
        splits["train"] = [x for x in splits["train"] if x.path not in held]
    if config.input.train_on_val:
        if not splits.get("test"):
            raise ConfigError(f"--input.train-on-val needs a test split, and {printable(source)} has none.")
        splits["train"] += splits["val"]
        notes.append("The validation images are trained on too, so their scores say nothing of new images.")
    train, choosing = seen_only(splits["train"]), seen_only(splits["val"])
    seen = sorted({box.label for x in train for box in x.boxes if not box.crowd})
    if not any(box.label in seen and not box.crowd for x in choosing for box in x.boxes):
        raise DatasetError(
            f"{printable(source)} has too few boxes{' outside --unseen' if unseen else ''} to train and validate on. "
            "A class must be in two images that are not copies of each other. `foveal find` needs no training."
        )
    splits = {"train": train, "val": splits["val"]} | ({"test": splits["test"]} if splits.get("test") else {})
    unseen = [label for label in data.classes if label not in seen]
    return BoxData(data, found, splits, choosing, seen, unseen, notes + notes_on_leaks(found))
