"""A run's images and masks: read, checked and split."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from foveal.config import TrainConfig
from foveal.console import Console
from foveal.data.labelled import LabelledImages, Sample, in_split_order
from foveal.data.layouts.masks import (
    Legend,
    MaskedImages,
    MaskFacts,
    Pair,
    load_mask,
    make_legend,
    read_masked_images,
    survey_masks,
)
from foveal.data.modalities.images.survey import ImageFacts, Survey
from foveal.data.splits import check_splittable, held_out, notes_on_leaks, with_val_trained
from foveal.errors import DatasetError
from foveal.runs.images.data import RunData, check_images
from foveal.text import counted, printable


class MaskData(NamedTuple):
    run: RunData  # The images alone, with a validation split.
    masks: dict[Path, Path]  # Each image's.
    facts: dict[Path, MaskFacts]
    legend: Legend

    def pairs(self, split: str) -> list[Pair]:
        return [Pair(sample.path, self.masks[sample.path]) for sample in self.run.images.splits[split]]

    @property
    def counts(self) -> dict[str, int]:
        """Training pixels of each class."""
        total: Counter[int] = Counter()
        for pair in self.pairs("train"):
            total.update(self.facts[pair.mask].counts)
        return {name: total[value] for name, value in zip(self.legend.classes, self.legend.values, strict=True)}

    def fingerprint(self, *splits: str) -> str:
        own, images = self.run.found.data.splits, self.run.found.facts
        rows = (
            (name, images[s.path].digest, self.facts[self.masks[s.path]].digest)
            for name in splits
            for s in own.get(name, ())
        )
        return hashlib.sha256(repr((sorted(rows), self.legend.classes)).encode()).hexdigest()[:16]


def images_of(data: MaskedImages) -> LabelledImages:
    splits = {split: [Sample(pair.image, "") for pair in pairs] for split, pairs in data.splits.items()}
    return LabelledImages(data.source, data.layout, splits, data.notes)


def check_masks(
    data: MaskedImages, images: Mapping[Path, ImageFacts], skip_unreadable: bool, console: Console
) -> tuple[MaskedImages, dict[Path, MaskFacts]]:
    sizes = {path: (fact.height, fact.width) for path, fact in images.items()}
    with console.counting("Checking masks", len(sizes)) as advance:
        return survey_masks(data, image_sizes=sizes, skip_unreadable=skip_unreadable, advance=advance)


def require_known(masks: Iterable[Path], facts: Mapping[Path, MaskFacts], legend: Legend) -> None:
    """Now, rather than when the work is done. Loading a mask with a strange value says what is wrong."""
    known = {*legend.values, *legend.ignored}
    for mask in masks:
        if not known.issuperset(facts[mask].counts):
            load_mask(mask, legend)


def read_mask_data(source: str | PathLike[str], config: TrainConfig, console: Console) -> MaskData:
    listed = read_masked_images(Path(source).expanduser())
    check_splittable(images_of(listed), config.input.val_fraction)
    found = check_images(images_of(listed), config.skip_unreadable, console)
    listed, facts = check_masks(replace(listed, notes=found.data.notes), found.facts, config.skip_unreadable, console)
    found = Survey(images_of(listed), found.facts, found.unreadable)
    check_splittable(found.data, config.input.val_fraction)
    legend, notes = make_legend(listed, facts, ignore=config.segment.ignore)
    masks = {pair.image: pair.mask for pairs in listed.splits.values() for pair in pairs}
    require_known(masks.values(), facts, legend)

    splits, notes = dict(found.data.splits), [*listed.notes, *notes, *notes_on_leaks(found)]
    if "val" not in splits:
        every = splits["train"]
        held = set(held_out(found, every, config.input.val_fraction, config.seed))
        if not held:
            raise DatasetError(
                f"No validation image can be held out of {printable(source)}: it has one image, or copies of one. "
                "Add more."
            )
        splits["train"], splits["val"] = ([x for x in every if (x in held) == side] for side in (False, True))
        notes.append(
            f"Held out {len(held):,} of {counted(len(every), 'training image')} for validation. If they are frames of "
            "a video or tiles of one scene, give a val split of your own."
        )
    images = with_val_trained(replace(found.data, splits=in_split_order(splits), notes=notes), config)
    images.splits["train"] = sorted(images.splits["train"], key=lambda sample: found.facts[sample.path].digest)
    return MaskData(RunData(found, images), masks, facts, legend)
