"""What `predict` and `explain` are given, as items."""

import os
import warnings
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from foveal.console import Console
from foveal.data.items import Item, Items
from foveal.data.layouts.clouds import find_clouds, load_cloud
from foveal.data.layouts.series.values import narrowed
from foveal.data.layouts.texts import text_items
from foveal.data.modalities.items.coding import SeriesCoding, TextCoding
from foveal.errors import DatasetError
from foveal.runs.images.sources import Unreadable
from foveal.runs.items.saved import Saved
from foveal.text import printable

Named = list[tuple[Any, Item]]  # A file's item goes by its own name, and one in memory by its place in the inputs.

_FILE_ENDINGS = ".txt", ".csv", ".tsv", ".json", ".jsonl", ".xlsx"
_AT_ONCE = {"clouds": 64, "series": 1024, "text": 1024}  # Coded together, which bounds the memory.


def read_inputs(inputs: Any, saved: Saved, console: Console) -> Iterator[tuple[Items, Named]]:
    """Short runs of items that were read alike, in their order."""
    said, step = set(), _AT_ONCE[saved.model.kind]
    sources = enumerate(_listed(inputs, saved.coding))
    for data, named in (_clouds if saved.model.kind == "clouds" else _sequences)(sources, saved, console):
        for note in [*data.notes, *saved.coding.doubts([item for _, item in named], data.channels)]:
            if note not in said:
                said.add(note)
                console.say(f"Note: {note}")
        for start in range(0, len(named), step):
            yield data, named[start : start + step]


def _sequences(sources: Iterator[tuple[int, Any]], saved: Saved, console: Console) -> Iterator[tuple[Items, Named]]:
    kind, coding = saved.model.kind, saved.coding
    paths: Any = os.PathLike if kind == "text" else str | os.PathLike
    for is_path, run in groupby(sources, key=lambda pair: isinstance(pair[1], paths)):
        if is_path:
            yield from (_file(path, saved, console) for _, path in run)
            continue
        # Each is checked and copied as it comes, since an iterator may fill one array again and again.
        taken = ((place, (_text if kind == "text" else _series)(place, member)) for place, member in run)
        while some := list(islice(taken, _AT_ONCE[kind])):
            places, members = zip(*some, strict=True)
            if isinstance(coding, TextCoding):
                data = text_items(members, unit=coding.unit, length=coding.length)
                items = [item._replace(name=str(x)) for x, item in zip(places, data.splits["train"], strict=True)]
            else:
                assert isinstance(coding, SeriesCoding)
                items = list(members)
                data = Items(Path(), "series", "arrays", {"train": items}, channels=list(coding.channels))
            yield data, list(zip(places, items, strict=True))


def _file(path: Any, saved: Saved, console: Console) -> tuple[Items, Named]:
    from foveal.runs.items.data import read_items  # Slow to import.

    data = read_items(path, saved.settings, console, saved.columns, labelled=False)
    named = [(item.name, item) for split in data.splits.values() for item in split]
    if data.kind == "text" and data.source.suffix.lower() == ".txt" and len(named) == 1:
        data.notes.append(f"{printable(data.source)} is read as one text. For several, give a .csv table.")
    return data, named


def _listed(inputs: Any, coding: object) -> Iterable[Any]:
    if hasattr(inputs, "columns") or isinstance(inputs, Tensor | dict):
        raise DatasetError(
            f"Give files, NumPy arrays or texts, not a {type(inputs).__name__}. Only predictor.model takes tensors."
        )
    if isinstance(coding, TextCoding):
        one = coding.pair and isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[0], str)
    else:
        one = isinstance(inputs, np.ndarray) and inputs.ndim < 3 and inputs.dtype.kind not in "OU"
    single = isinstance(inputs, str | bytes | os.PathLike) or not isinstance(inputs, Iterable)
    return [inputs] if one or single or (isinstance(inputs, np.ndarray) and not inputs.ndim) else inputs


def _text(place: int, text: Any) -> Any:
    parts = text if isinstance(text, tuple | list) and len(text) == 2 else [text]
    if not all(isinstance(part, str) for part in parts):
        raise DatasetError(f"Text {place} is {text!r:.60}. Give only strings, or only pairs of strings.")
    if isinstance(text, str) and text.lower().endswith(_FILE_ENDINGS) and os.path.isfile(text):
        warnings.warn(f"{text!r} is read as a text. To read the file of that name, give a Path.", stacklevel=2)
    return text


def _series(place: int, array: Any) -> Item:
    if (
        not isinstance(array, np.ndarray)
        or array.dtype.kind not in "fiub"
        or array.ndim not in (1, 2)
        or not array.size
    ):
        found = (
            f"{array.dtype} of shape {array.shape}" if isinstance(array, np.ndarray) else f"a {type(array).__name__}"
        )
        raise DatasetError(
            f"Input {place} is {found}. Give a file, or a NumPy array of numbers of shape (time points, channels)."
        )
    return Item(f"{place}, of shape {array.shape},", narrowed(array.reshape(len(array), -1)))


def _clouds(sources: Iterator[tuple[int, Any]], saved: Saved, console: Console) -> Iterator[tuple[Items, Named]]:
    """A cloud that cannot be read is named at the end."""

    def read(name: Any, source: Any) -> Item:
        words = name if isinstance(name, str) else f"Input {name}"
        item = load_cloud(source, mesh_points=saved.settings.cloud.mesh_points, name=words)
        saved.coding.check(item)  # type: ignore[union-attr]
        return item

    unreadable = Unreadable(saved.settings.skip_unreadable, console, "cloud")
    clouds = unreadable.each((pair for source in sources for pair in _cloud_files(*source)), read)
    while named := [(name, item) for name, _, item in islice(clouds, _AT_ONCE["clouds"])]:
        yield Items(Path(), "clouds", "files", {"train": [item for _, item in named]}), named
    unreadable.report()


def _cloud_files(place: int, source: Any) -> list[tuple[Any, Any]]:
    if not isinstance(source, str | os.PathLike):
        return [(place, source)]
    if not os.path.isdir(path := Path(os.path.expanduser(source))):
        return [(printable(path), path)]
    if inside := find_clouds(path):
        return [(printable(file), file) for file in inside]
    raise DatasetError(
        f"{printable(path)} has no point clouds or meshes. Give such files, or a folder that holds some."
    )
