"""What `predict` and `explain` are given, as items."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from foveal.data.clouds import find_clouds, load_cloud
from foveal.data.items import Item, Items
from foveal.data.sets.coding import SeriesCoding, TextCoding
from foveal.data.text import printable
from foveal.data.texts import text_items
from foveal.errors import DatasetError
from foveal.runs.console import Console
from foveal.runs.items.data import read_items
from foveal.runs.items.saved import Saved

Named = list[tuple[Any, Item]]  # A file's item goes by its own name, and one in memory by its place in the inputs.

_CLOUDS_AT_ONCE = 64


def read_inputs(inputs: Any, saved: Saved, console: Console, failures: list[str]) -> Iterator[tuple[Items, Named]]:
    """Runs of items that were read alike. A cloud that cannot be read is added to `failures`."""
    kind, coding = saved.model.kind, saved.coding
    sources = list(enumerate(_listed(inputs, coding)))
    if kind == "clouds":
        yield from _clouds(sources, saved, failures)
        return
    paths = os.PathLike if kind == "text" else str | os.PathLike
    for is_path, run in groupby(sources, key=lambda pair: isinstance(pair[1], paths)):  # type: ignore[arg-type]
        places, members = zip(*run, strict=True)
        if is_path:
            for data in (read_items(path, saved.settings, console, saved.columns, labelled=False) for path in members):
                if kind == "text" and data.source.suffix.lower() == ".txt" and sum(map(len, data.splits.values())) == 1:
                    data.notes.append(f"{printable(data.source)} is read as one text. For several, give a .csv table.")
                for note in data.notes:
                    console.say(f"Note: {note}")
                yield data, [(item.name, item) for split in data.splits.values() for item in split]
            continue
        if isinstance(coding, TextCoding):
            data = text_items(members, unit=coding.unit, length=coding.length)
        else:
            assert isinstance(coding, SeriesCoding)
            series = [_series(place, array) for place, array in zip(places, members, strict=True)]
            data = Items(Path(), "series", "arrays", {"train": series}, channels=list(coding.channels))
        yield data, list(zip(places, data.splits["train"], strict=True))


def _listed(inputs: Any, coding: object) -> list[Any]:
    if hasattr(inputs, "columns") or isinstance(inputs, Tensor | dict):
        raise DatasetError(
            f"Give files, NumPy arrays or texts, not a {type(inputs).__name__}. Only predictor.model takes tensors."
        )
    if isinstance(coding, TextCoding):
        one = coding.pair and isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[0], str)
    else:
        one = isinstance(inputs, np.ndarray) and inputs.ndim < 3 and inputs.dtype != object
    return (
        [inputs]
        if one or isinstance(inputs, str | bytes | os.PathLike) or not isinstance(inputs, Iterable)
        else list(inputs)
    )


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
    return Item(f"{place}, of shape {array.shape},", array.reshape(len(array), -1).astype(np.float32))


def _clouds(sources: list[tuple[int, Any]], saved: Saved, failures: list[str]) -> Iterator[tuple[Items, Named]]:
    found: list[tuple[Any, Any]] = []
    for place, source in sources:
        if not isinstance(source, str | os.PathLike):
            found.append((place, source))
        elif not (path := Path(source).expanduser()).is_dir():
            found.append((printable(path), path))
        elif inside := find_clouds(path):
            found += [(printable(file), file) for file in inside]
        else:
            raise DatasetError(
                f"{printable(path)} has no point clouds or meshes. Give such files, or a folder that holds some."
            )
    blank = Items(Path(), "clouds", "files", {})
    for start in range(0, len(found), _CLOUDS_AT_ONCE):
        named = []
        for name, source in found[start : start + _CLOUDS_AT_ONCE]:
            try:
                words = name if isinstance(name, str) else f"Input {name}"
                item = load_cloud(source, mesh_points=saved.settings.cloud.mesh_points, name=words)
                saved.coding.check(item)  # type: ignore[union-attr]
                named.append((name, item))
            except DatasetError as error:
                failures.append(str(error))
        if named:
            yield replace(blank, splits={"train": [item for _, item in named]}), named
