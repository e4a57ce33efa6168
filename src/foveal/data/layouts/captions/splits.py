"""Split pairs of image and caption by image, so that no picture is both trained on and scored."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from foveal.data.labelled import LabelledImages, Sample, in_split_order
from foveal.data.modalities.images.duplicates import find_copies
from foveal.data.modalities.images.survey import Survey
from foveal.data.splits import check_splittable, notes_on_leaks, shuffled
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable

MIN_IMAGES = 2  # Matching needs a wrong image beside the right one.

_Captions = dict[str, set[str]]  # By the digest of their image.


def split_captions(found: Survey, *, val_fraction: float, seed: int) -> LabelledImages:
    """The data with a "val" split, its own or a share of the training images, in an order set by content alone."""
    data, notes = found.data, list(found.data.notes)
    check_splittable(data, val_fraction)
    paths: dict[str, Path] = {}
    for path in sorted(found.facts):
        paths.setdefault(found.facts[path].digest, path)
    if copies := sorted(found.facts.keys() - paths.values()):
        notes.append(
            f"Merged {counted(len(copies), 'file')} with the same pixels as another: {format_names(copies, 3)}."
        )
    splits: dict[str, _Captions] = {split: defaultdict(set) for split in data.splits}
    for split, samples in data.splits.items():
        for sample in samples:
            splits[split][found.facts[sample.path].digest].add(sample.label)

    train = splits["train"]
    for split in ("val", "test"):
        if shared := sorted(train.keys() & splits.get(split, {}).keys()):
            examples = format_names((paths[digest] for digest in shared), 3)
            notes.append(
                f"Dropped from training {counted(len(shared), 'image')} also in the {split} split: {examples}."
            )
            for digest in shared:
                del train[digest]
    if len(train) < MIN_IMAGES:
        raise DatasetError(
            f"{printable(data.source)} has {counted(len(train), 'distinct image')} for training alone, and matching "
            f"needs {MIN_IMAGES}. Add training images that are in no other split."
        )
    images = {split: [Sample(paths[digest], "") for digest in captions] for split, captions in splits.items()}
    notes += notes_on_leaks(replace(found, data=replace(data, splits=images)))
    for split, captions in splits.items():
        if len(captions) < MIN_IMAGES:
            notes.append(f"The {split} split has only one image, so its scores mean nothing.")

    if "val" not in splits:
        held = _hold_out(found, [paths[digest] for digest in train], val_fraction, seed)
        notes.append(f"Held out {len(held):,} of {counted(len(train), 'training image')} for validation.")
        splits["val"] = {digest: train.pop(digest) for digest in held}
    pairs = {
        split: [Sample(paths[digest], caption) for digest in sorted(captions) for caption in sorted(captions[digest])]
        for split, captions in splits.items()
    }
    return replace(data, splits=in_split_order(pairs), notes=notes)


def _hold_out(found: Survey, images: list[Path], fraction: float, seed: int) -> list[str]:
    """The digests of the images to validate on. Resized and re-encoded copies stay on one side."""
    groups = defaultdict(list)
    for digest, name in find_copies(found.facts[path] for path in images).group.items():
        groups[name].append(digest)
    order = [groups[name] for name in shuffled(groups, seed)]
    most = len(images) - MIN_IMAGES
    wanted = min(most, max(MIN_IMAGES, round(len(images) * fraction)))
    held: list[str] = []
    for group in order:
        # A group may overshoot the share only while validation is still too small.
        if len(held) + len(group) <= (most if len(held) < MIN_IMAGES else wanted):
            held += group
    if len(held) < MIN_IMAGES:
        raise DatasetError(
            f"No validation images can be held out of {printable(found.data.source)}: it has "
            f"{counted(len(groups), 'distinct picture')} to train on, and each side needs {MIN_IMAGES}. "
            "Add more images, or give a val split of your own."
        )
    return held
