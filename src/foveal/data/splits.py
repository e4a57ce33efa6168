"""Hold a validation split out of training, and say what could mislead in the data's own splits."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, TypeVar

from foveal.config import TrainConfig
from foveal.data.items import Items
from foveal.data.labelled import LabelledImages, Sample, in_split_order
from foveal.data.modalities.images.duplicates import Copies, find_copies
from foveal.data.modalities.images.survey import Survey
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, printable

Split = TypeVar("Split", LabelledImages, Items)

_MISSING_LABELS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "?", "unlabelled", "unlabeled"}


def make_splits(found: Survey, *, val_fraction: float = 0.1, seed: int = 0) -> LabelledImages:
    """The data with a "val" split: its own, or one held out of each class of "train" with copies kept together."""
    data = found.data
    check_splittable(data, val_fraction)
    _check_trainable(data)
    splits, notes = dict(data.splits), list(data.notes)
    # From the training images alone: a test image could otherwise link two groups, and so steer the split.
    copies = find_copies(found.facts[sample.path] for sample in splits["train"])
    groups = _groups(found, copies, splits["train"])
    if mixed := [group for group in groups.values() if len({sample.label for sample in group}) > 1]:
        example = format_names(f"{path} ({label})" for label, path in {s.label: s.path for s in mixed[0]}.items())
        count = counted(len(mixed), "training image")
        notes.append(f"Found copies or near-copies of {count} under another label, as in {example}.")
    if not splits.get("val"):
        held = hold_out(groups, val_fraction, seed)
        if not held:
            raise DatasetError(
                f"No validation images can be held out of {printable(data.source)}: each class has only one image, "
                "or copies of one. Add more images, or give a val split of your own. For captions, add --task match."
            )
        splits["train"] = [sample for name, group in groups.items() if name not in held for sample in group]
        splits["val"] = [sample for name, group in groups.items() if name in held for sample in group]
        notes += _notes_on_holding_out(splits, len(groups), copies.lookalikes)
    notes += _notes_on_classes(data) + notes_on_leaks(found)
    return replace(data, splits=in_split_order(splits), notes=notes)


def with_val_trained(data: Split, config: TrainConfig) -> Split:
    """With --input.train-on-val, the training split takes in the validation split."""
    if not config.input.train_on_val:
        return data
    if "test" not in data.splits:
        raise ConfigError(
            f"With --input.train-on-val only a test split can score the model, and {printable(data.source)} has none. "
            "Add one, or leave out the flag."
        )
    splits: Any = {**data.splits, "train": [*data.splits["train"], *data.splits["val"]]}
    note = "The validation split is trained on too, so its scores say nothing of new data."
    return replace(data, splits=splits, notes=[*data.notes, note])


def held_out(found: Survey, samples: list[Sample], fraction: float, seed: int) -> list[Sample]:
    """A share of each class of `samples`, with copies kept together."""
    if not samples:
        return []
    groups = _groups(found, find_copies(found.facts[sample.path] for sample in samples), samples)
    return [sample for name in hold_out(groups, fraction, seed) for sample in groups[name]]


def _labels(samples: Iterable[Any]) -> Counter[str]:
    return Counter(sample.label for sample in samples)


def check_splittable(data: LabelledImages, val_fraction: float) -> None:
    if not 0 < val_fraction < 1:
        raise ConfigError(f"val_fraction is {val_fraction}, but must be above 0 and below 1.")
    if not data.splits.get("train"):
        raise DatasetError(
            f"{printable(data.source)} has no training images, only {' and '.join(data.splits)}. Add a train split."
        )


def _check_trainable(data: LabelledImages) -> None:
    if len(labels := _labels(data.splits["train"])) < 2:
        raise DatasetError(
            f"{printable(data.source)} has only one class to train on ({format_names(labels)}), and a "
            "classifier needs two. "
            "Give the folder that holds one folder per class."
        )


def _groups(found: Survey, copies: Copies, samples: list[Sample]) -> dict[str, list[Sample]]:
    """Each picture's samples, ordered by content, so that neither location nor listing order has any effect."""
    groups = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: (sample.label, found.facts[sample.path].digest, sample.path)):
        groups[copies.group[found.facts[sample.path].digest]].append(sample)
    return groups


def shuffled(names: Iterable[str], seed: int) -> list[str]:
    # A hash is the same shuffle in every version of Python and NumPy, and new images barely disturb it.
    return sorted(names, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())


def hold_out(groups: Mapping[str, Sequence[Any]], fraction: float, seed: int) -> set[str]:
    """The names of the groups to validate on."""
    order = shuffled(groups, seed)
    sizes = {name: _labels(groups[name]) for name in order}
    total = _labels([sample for group in groups.values() for sample in group])
    # Recall over one or two images is mostly noise, so a small class gives up to a fifth, until it has given five.
    wanted = {label: min(n - 1, max(1, round(n * fraction), min(5, n // 5))) for label, n in total.items()}
    held: set[str] = set()
    taken: Counter[str] = Counter()
    for name in order:
        if all(taken[label] + n <= wanted[label] for label, n in sizes[name].items()):
            held.add(name)
            taken.update(sizes[name])
    # Where every group is larger than a class's share, take the smallest that leaves each class an image.
    for name in sorted(order, key=lambda name: len(groups[name])):
        size = sizes[name]
        if any(not taken[label] for label in size) and all(
            taken[label] + n < total[label] for label, n in size.items()
        ):
            held.add(name)
            taken.update(size)
    return held


def _notes_on_holding_out(splits: dict[str, list[Sample]], pictures: int, lookalikes: int) -> list[str]:
    total = len(splits["train"]) + len(splits["val"])
    notes = [f"Held out {len(splits['val']):,} of {counted(total, 'training image')} for validation."]
    if total > pictures:
        count = counted(total - pictures, "duplicate")
        notes.append(f"Kept {count} (the same or nearly the same picture) on the original's side of that split.")
    if lookalikes > pictures / 10:  # Any large dataset has a few.
        notes.append(
            f"{lookalikes:,} images look much alike, as frames from a fixed camera do, and may be on both sides of "
            "that split. If they show the same objects, give a val split of your own."
        )
    if kept := sorted(_labels(splits["train"]).keys() - _labels(splits["val"]).keys()):
        notes.append(f"Too few distinct images to hold one out, so trained on but not validated: {format_names(kept)}.")
    return notes


def notes_on_labels(classes: list[str]) -> list[str]:
    """Only notes, since "a" beside "A", or "NA" for a region, can be meant."""
    spellings = defaultdict(list)
    for label in classes:
        spellings[re.sub(r"[\s_-]+", " ", label).strip().casefold()].append(label)
    notes = []
    if alike := [" / ".join(group) for group in spellings.values() if len(group) > 1]:
        notes.append(f"These count as different classes; if they are one, spell them alike: {format_names(alike)}.")
    if missing := [label for label in classes if label.casefold() in _MISSING_LABELS]:
        notes.append(
            f"These count as classes; if they mean that there is no label, remove them: {format_names(missing)}."
        )
    return notes


def _notes_on_classes(data: LabelledImages) -> list[str]:
    notes = notes_on_labels(data.classes)
    trained = _labels(data.splits["train"]).keys()
    for split, samples in data.splits.items():
        present = _labels(samples)
        if missing := sorted(trained - present.keys()):
            notes.append(f"The {split} split has no images of: {format_names(missing)}.")
        if unknown := sorted(present.keys() - trained):
            count = counted(sum(present[label] for label in unknown), "image")
            notes.append(
                f"The {split} split has {count} of classes with no training images, which will count as mistakes: "
                f"{format_names(unknown)}."
            )
    return notes


def notes_on_leaks(found: Survey) -> list[str]:
    if len(found.data.splits) < 2:
        return []
    copies = find_copies(found.facts.values())
    groups = {split: _groups(found, copies, samples) for split, samples in in_split_order(found.data.splits).items()}
    notes = []
    for earlier, later in combinations(groups, 2):
        if shared := [name for name in groups[later] if name in groups[earlier]]:
            count = counted(sum(len(groups[later][name]) for name in shared), "duplicate")
            example = " and ".join(printable(groups[split][shared[0]][0].path) for split in (later, earlier))
            notes.append(
                f"The {later} split has {count} of {earlier} images (the same or nearly the same picture), "
                f"which can flatter its score. One pair is {example}."
            )
    return notes
