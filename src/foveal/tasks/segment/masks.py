"""The masks of inspected images: checked, counted, and given a legend."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from foveal.config import checked, from_dict
from foveal.data.dataset import Dataset, Record
from foveal.data.job import Job
from foveal.data.layouts.masks import Legend, MaskStats, check_masks, load_mask, make_legend
from foveal.errors import DatasetError
from foveal.storage.restoring import SavedFolder
from foveal.text import format_names, printable


class Masks(NamedTuple):
    """The `meta` of inspected data."""

    legend: Legend
    facts: dict[Path, MaskStats]

    def counts(self, records: Iterable[Record]) -> dict[str, int]:
        """Pixels of each class."""
        total: Counter[int] = Counter()
        for record in records:
            total.update(self.facts[record.target].counts)
        return {name: total[value] for name, value in zip(self.legend.classes, self.legend.values, strict=True)}


def inspect_masks(data: Dataset, job: Job, legend: Legend | None = None) -> Dataset:
    """Without the records whose masks are unusable. A trained model has its `legend` already."""
    renamed = {"train" if split == "all" else split: own for split, own in data.splits.items()}
    sizes = {record.input: record.stats[:2] for record in data.records}
    with job.console.counting("Checking masks", len(sizes)) as advance:
        listed, skip = replace(data, splits=renamed, notes=[]), job.config.skip_unreadable
        found, facts = check_masks(listed, image_sizes=sizes, skip_unreadable=skip, advance=advance)
    notes: list[str] = []
    if legend is None:
        legend, notes = make_legend(found, facts, ignore=job.config.segment.ignore)
    elif found.meta.class_list is not None:
        _require_same_values(found, facts, legend)
    known = {*legend.values, *legend.ignored}
    for mask, own in facts.items():
        if not known.issuperset(own.counts):
            load_mask(mask, legend)  # It says what is wrong: now, rather than when the work is done.
    splits = {split: kept for split, own in data.splits.items() if (kept := [x for x in own if x.target in facts])}
    return replace(data.noting(*found.notes, *notes), splits=splits, meta=Masks(legend, facts))


def _require_same_values(found: Dataset, facts: dict[Path, MaskStats], legend: Legend) -> None:
    """Masks are read by the model's legend, so the data's own list must not give its classes other values."""
    try:
        theirs = make_legend(found, facts, ignore=None)[0]
    except DatasetError:  # One split may hold too few of the classes to say.
        return
    values = dict(zip(legend.classes, legend.values, strict=True))
    moved = [name for name, x in zip(theirs.classes, theirs.values, strict=True) if values.get(name, x) != x]
    if moved and theirs.coloured == legend.coloured:
        raise DatasetError(
            f"{printable(found.meta.class_list.source)} gives other values than the model's training masks had to: "
            f"{format_names(moved)}. Save the masks with the values in the model's config.json."
        )


def saved_legend(saved: SavedFolder) -> Legend:
    with saved.reading():
        legend = from_dict(Legend, saved.config["legend"], "legend.")
        count = checked(saved.config["segmenter"]["num_classes"], int, "num_classes")
        if {len(each) for part in (legend.classes, legend.values, legend.colours) for each in (part, set(part))} != {
            count
        }:
            raise ValueError("its legend does not match its model")
        stored = *legend.values, *legend.ignored
        if not all(0 <= colour < 2**24 for colour in legend.colours) or not all(-(2**31) <= x < 2**31 for x in stored):
            raise ValueError("its legend has a value or a colour that no mask can hold")
        if saved.config["preprocessing"]["fit"] == "crop":
            raise ValueError("it crops its images, and every pixel needs a class")
    return legend
