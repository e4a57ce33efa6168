"""Split captioned images by image, so that no picture is both trained on and scored."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from foveal.config import TrainConfig
from foveal.data import splits
from foveal.data.dataset import Dataset, Record, by_content, in_split_order
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable

MIN_IMAGES = 2  # Matching needs a wrong image beside the right one.


def by_image(pairs: Iterable[Record]) -> list[Record]:
    """From a record for each caption to one for each image, whose target is its captions. Copies are one image."""
    images: dict[str, Record] = {}
    captions = defaultdict(set)
    for pair in pairs:
        captions[images.setdefault(pair.digest, pair).digest].add(pair.label)
    return [record._replace(label="", target=tuple(sorted(captions[digest]))) for digest, record in images.items()]


def split_captions(pairs: Dataset, config: TrainConfig, grouping: splits.Grouping) -> Dataset:
    """With a record for each image, in an order set by content alone."""
    splits.require_training(pairs, "image")
    files, notes = {record.input: record.digest for record in pairs.records}, []
    first = {files[path]: path for path in sorted(files, reverse=True)}
    if copies := sorted(files.keys() - first.values()):
        notes.append(
            f"Merged {counted(len(copies), 'file')} with the same pixels as another: {format_names(copies, 3)}."
        )
    merged = pairs.mapped(lambda record: record._replace(input=first[record.digest]))
    parts = {split: by_content(by_image(records)) for split, records in merged.splits.items()}
    for split in ("val", "test"):
        scored = {record.digest for record in parts.get(split, ())}
        if shared := [record.input for record in parts["train"] if record.digest in scored]:
            count = counted(len(shared), "image")
            notes.append(f"Dropped from training {count} also in the {split} split: {format_names(shared, 3)}.")
            parts["train"] = [record for record in parts["train"] if record.digest not in scored]
    if len(train := parts["train"]) < MIN_IMAGES:
        raise DatasetError(
            f"{printable(pairs.source)} has {counted(len(train), 'distinct image')} for training alone, and matching "
            f"needs {MIN_IMAGES}. Add training images that are in no other split."
        )
    notes += splits.notes_on_leaks(replace(pairs, splits=parts), "image", grouping)
    notes += [f"The {x} split has only one image, so its scores mean nothing." for x in parts if len(parts[x]) == 1]
    if "val" not in parts:
        held = _hold_out(pairs, grouping.of(train)[0], config)
        notes.append(f"Held out {len(held):,} of {counted(len(train), 'training image')} for validation.")
        parts["train"], parts["val"] = ([x for x in train if (x.digest in held) == side] for side in (False, True))
    return replace(pairs.noting(*notes), splits=in_split_order(parts), given=pairs.splits)


def _hold_out(data: Dataset, groups: splits.Groups, config: TrainConfig) -> set[str]:
    """The digests of the images to validate on."""
    count = sum(map(len, groups.values()))
    most = count - MIN_IMAGES
    wanted = min(most, max(MIN_IMAGES, round(count * config.input.val_fraction)))
    held = {record.digest for name in splits.fold_of(groups, config) for record in groups[name]}
    for name in () if held else splits.candidates(groups, config.seed, MIN_IMAGES):
        # A group may overshoot the fraction only while validation is still too small.
        if len(held) + len(groups[name]) <= (most if len(held) < MIN_IMAGES else wanted):
            held |= {record.digest for record in groups[name]}
    if len(held) < MIN_IMAGES:
        raise DatasetError(
            f"No validation images can be held out of {printable(data.source)}: it has "
            f"{counted(len(groups), 'distinct picture')} to train on, and each side needs {MIN_IMAGES}. "
            "Add more images, or give a val split of your own."
        )
    return held
