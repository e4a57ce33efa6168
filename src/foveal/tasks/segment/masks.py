"""The masks of inspected images: checked, counted, and given a legend."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from foveal.config import checked, from_dict
from foveal.data.dataset import Dataset, Record
from foveal.data.io.images.mask_regions import mask_bands
from foveal.data.io.images.regions import DrawnMask
from foveal.data.job import Job
from foveal.data.layouts.masks import Legend, MaskStats, check_masks, class_indices, make_legend
from foveal.data.layouts.masks.records import ListedClass, MaskMeta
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
        if self.legend.instances:
            total[self.legend.values[1]] = sum(
                n for value, n in total.items() if value > 0 and value not in self.legend.ignored
            )
        return {name: total[value] for name, value in zip(self.legend.classes, self.legend.values, strict=True)}


def inspect_masks(data: Dataset, job: Job, legend: Legend | None = None) -> Dataset:
    """Without the records whose masks are unusable. A trained model has its `legend` already."""
    if legend and any(isinstance(record.target, DrawnMask) and record.target.values for record in data.records):
        data = _drawn_by(legend, data)
    renamed = {"train" if split == "all" else split: own for split, own in data.splits.items()}
    sizes = {record.input: record.stats[:2] for record in data.records}
    with job.console.counting("Checking masks", len(sizes)) as advance:
        listed, skip = replace(data, splits=renamed, notes=[]), job.config.skip_unreadable
        found, facts = check_masks(listed, image_sizes=sizes, skip_unreadable=skip, advance=advance)
    notes: list[str] = []
    if legend is None:
        legend, notes = make_legend(
            found, facts, ignore=job.config.segment.ignore, instances=job.config.segment.instances
        )
    elif found.meta.class_list is not None and not legend.instances:
        _require_same_values(found, facts, legend)
    known = {*legend.values, *legend.ignored}
    for mask, own in facts.items():
        if not (legend.instances or known.issuperset(own.counts)):
            for band in mask_bands(mask):
                class_indices(band, legend, mask)  # It says what is wrong: now, rather than when the work is done.
    splits = {split: kept for split, own in data.splits.items() if (kept := [x for x in own if x.target in facts])}
    return replace(data.noting(*found.notes, *notes), splits=splits, meta=Masks(legend, facts))


def _drawn_by(legend: Legend, data: Dataset) -> Dataset:
    """Outlines name their classes, so they are drawn with the model's values, whichever classes these data have."""
    values = dict(zip(legend.classes, legend.values, strict=True))
    background, listed = (
        values.get("background", legend.values[0]),
        {x.name: x.value for x in data.meta.class_list.entries},
    )
    values |= {name: value for name, value in listed.items() if name not in values and value in legend.ignored}
    labels = {label for record in data.records for label, _ in record.target.regions}
    values |= {label: background for label in labels - values.keys() - listed.keys() if label}  # Its other names.
    if unknown := sorted(label for label in labels - values.keys() if label):
        raise DatasetError(
            f"{printable(data.source)} has classes that the model was not trained on: {format_names(unknown, 10)}. "
            f"Remove them, or rename them to one of: {format_names(legend.classes, 20)}."
        )
    own: Any = {"values": values, "background": background, "form": "colour" if legend.coloured else "index"}
    splits = {
        split: [x._replace(target=replace(x.target, **own)) for x in found] for split, found in data.splits.items()
    }
    entries = tuple(ListedClass(name, value) for name, value in zip(legend.classes, legend.values, strict=True))
    return replace(data, splits=splits, meta=MaskMeta(data.meta.class_list._replace(entries=entries)))


def _require_same_values(found: Dataset, facts: dict[Path, MaskStats], legend: Legend) -> None:
    """Masks are read by the model's legend, so the data's own list must not give its classes other values."""
    try:
        theirs = make_legend(found, facts, ignore=None, instances=False)[0]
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
        if legend.instances and count != 2:
            raise ValueError("its legend of instances does not have two classes")
        stored = *legend.values, *legend.ignored
        if not all(0 <= colour < 2**24 for colour in legend.colours) or not all(-(2**31) <= x < 2**31 for x in stored):
            raise ValueError("its legend has a value or a colour that no mask can hold")
        if saved.config["preprocessing"]["fit"] == "crop":
            raise ValueError("it crops its images, and every pixel needs a class")
    return legend
