"""A run's clouds, series or texts: read, given a task, and split."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from foveal.config import TrainConfig
from foveal.console import Console
from foveal.data.io.bulk import without_collection
from foveal.data.items import NOUNS, Item, Items
from foveal.data.layouts.clouds import read_clouds
from foveal.data.layouts.series import read_series
from foveal.data.layouts.texts import read_texts
from foveal.data.modalities.items.coding import Coding
from foveal.data.modalities.items.item_set import ItemSet
from foveal.data.modalities.items.splits import Digests, label_counts, make_splits
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, printable

UNITS = {"clouds": "point", "series": "time point"}


def read_items(
    source: str | PathLike[str],
    config: TrainConfig,
    console: Console,
    columns: Mapping[str, Any] | None = None,
    *,
    labelled: bool = True,
) -> Items:
    """`columns` are those that an earlier reading chose. The settings come before them."""
    path, kind = Path(source).expanduser(), config.input.kind
    if kind == "clouds":
        with ExitStack() as stack:
            bars: list[Any] = []

            def advance(done: int, total: int) -> None:
                if not bars:
                    bars.append(stack.enter_context(console.counting("Reading clouds", total)))
                bars[0]()

            points, skip = config.cloud.mesh_points, config.skip_unreadable
            return read_clouds(path, mesh_points=points, skip_unreadable=skip, advance=advance)
    given: dict[str, Any] = {"target": config.target, "columns": config.text.columns, "unit": config.text.unit}
    if kind == "series":
        series = config.series
        given = {"target": config.target, "id": series.id, "time": series.time, "group": series.group}
        given |= {"features": config.features}
    given = {key: (columns or {}).get(key) if value is None else value for key, value in given.items()}
    if kind == "series":
        return read_series(path, **given, day_first=config.table.day_first, labelled=labelled)
    return read_texts(path, **given, length=config.text.length, labelled=labelled)


def labelled_for(data: Items, task: str | None, *, fixed: bool = False) -> tuple[Items, Any]:
    """The task that the labels allow, and the data without the items that have no label for it.

    The task is `fixed` if a trained model has it.
    """
    items = [item for split in data.splits.values() for item in split]
    noun, source = NOUNS[data.kind], printable(data.source)
    whole, each = (any(getattr(item, key) is not None for item in items) for key in ("label", "labels"))
    if task is None and whole and each and data.kind == "clouds":
        raise ConfigError(
            f"{source} has a class for each shape and a part for each point. "
            "Choose with --task classify or --task segment."
        )
    notes = list(data.notes)
    if task is None and whole and each:
        notes.append(
            "The label never changes within a series, so each gets one. --task segment labels each time point."
        )
    task = task or ("classify" if whole or not each else "segment")
    if not (each if task == "segment" else whole):
        wanted = UNITS.get(data.kind, "part") if task == "segment" else f"whole {noun}"
        other = "classify" if task == "segment" else "segment"
        cure = f"Use --task {other}." if whole or each else "Put the files in a folder for each class."
        cure = "The model is scored on those. Give data like its own." if fixed else cure
        raise DatasetError(f"{source} has no label for each {wanted}. {cure}")

    def usable(item: Item) -> bool:
        return (
            item.label is not None if task == "classify" else item.labels is not None and bool((item.labels >= 0).any())
        )

    if unlabelled := [item for item in items if not usable(item)]:
        notes.append(
            f"Left out {counted(len(unlabelled), noun)} with no label, such as {printable(unlabelled[0].name)}."
        )
    splits = {split: kept for split, members in data.splits.items() if (kept := list(filter(usable, members)))}
    return replace(data, splits=splits, notes=notes), task


class ItemData(NamedTuple):
    found: Items  # With its own splits.
    items: Items  # With a validation split.
    digests: Digests
    counts: dict[str, int]  # In training, for each of the model's classes.
    labels: list[str]  # Those classes, and then any that occur only outside training.
    each: bool

    def fingerprint(self, *splits: str) -> str:
        return self.digests.fingerprint(self.found, *splits)

    def sets(self, coding: Coding) -> dict[str, ItemSet]:
        splits = self.items.splits.items()
        return {split: ItemSet(items, self.items, coding, self.labels, each=self.each) for split, items in splits}

    def describe(self) -> str:
        sizes = ", ".join(f"{len(items):,} {split}" for split, items in self.items.splits.items())
        per = f" of {UNITS[self.items.kind]}s" if self.each else ""
        nouns = counted(2, NOUNS[self.items.kind]).removeprefix("2 ")
        return f"{counted(len(self.counts), 'class')}{per} in {self.items.layout}; {nouns}: {sizes}"


@without_collection()
def split_items(found: Items, config: TrainConfig) -> ItemData:
    digests, each = Digests(found), config.task == "segment"
    items = make_splits(found, config, digests)
    counts = label_counts(items, "train", each=each)
    labels = dict.fromkeys(label for split in items.splits for label in label_counts(items, split, each=each))
    return ItemData(found, items, digests, counts, list(labels), each)
