"""Time series as people save them: the UEA and UCR archives' files, and tables with a row per time point."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foveal.data.dataset import Dataset
from foveal.data.groups import FOLDER, is_pattern
from foveal.data.io.bulk import without_collection
from foveal.data.io.tables.grid import PREVIEW_ROWS
from foveal.data.io.tables.numbers import is_fraction
from foveal.data.io.tables.read import TABLE_SUFFIXES
from foveal.data.items import ItemMeta
from foveal.data.job import Job
from foveal.data.layouts import Layout
from foveal.data.layouts.series.files import find_series_files, has_series, reader_for
from foveal.data.layouts.series.long_form import read_long_form
from foveal.data.layouts.series.roles import ROLE_FLAGS, SeriesColumns, choose_roles, open_series
from foveal.errors import ConfigError, DatasetError, FovealError
from foveal.text import counted, format_names

__all__ = ["has_series", "read_series", "series_columns"]


@without_collection()
def read_series(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    id: str | None = None,
    time: str | None = None,
    features: Sequence[str] | None = None,
    group: str | None = None,
    day_first: bool | None = None,
    labelled: bool = True,
) -> Dataset:
    """Read a file of series, or a folder with a file for each split.

    Args:
        target: A table's column of labels. This and the other columns are guessed from their names if not given.
        id: The column that tells series apart, or "none" if a file is one series.
        time: The column of times, or "none" if the rows are in order and evenly spaced.
        features: The channels to read, in this order.
        group: The column of what several series share, such as a person, or "none".
        day_first: Whether 01/02/2024 is in February, where no other date shows it.
        labelled: If False, labels may be absent, and so may the columns `id` and `group`.
    """
    path = Path(path)
    if features is not None:
        features = [features] if isinstance(features, str) else list(features)
        if not features or len(set(features)) < len(features):
            raise ConfigError(f"--features must name at least one channel, and each once, but is {features}.")
    files, notes = find_series_files(path)
    readers = {split: read for split, file in files.items() if (read := reader_for(file))}
    given = {"target": target, "id": id, "time": time, "group": group}
    named = {role: column for role, column in given.items() if column is not None}
    wanted = SeriesColumns(named, features, day_first, labelled)
    if not readers:
        return read_long_form(path, files, wanted, notes)
    if odd := [file for split, file in files.items() if split not in readers]:
        raise DatasetError(f"{odd[0]} does not start with a series, as the other splits do. Save all in one format.")
    parts = {split: read(files[split], wanted) for split, read in readers.items()}
    if labelled and (unused := [ROLE_FLAGS[role] for role in named]):
        notes.append(f"{path} has no named columns, so {format_names(unused)} had no effect.")
    return _join(path, parts, features, notes)


def _join(path: Path, parts: dict[str, Dataset], features: list[str] | None, notes: list[str]) -> Dataset:
    first, *others = parts.values()
    for other in others:
        if _contents(other) != _contents(first):
            raise DatasetError(
                f"{first.source} has {_contents(first)}, but {other.source} has "
                f"{_contents(other)}. Give splits of one data set."
            )
    # Features stay None unless given, or else another file's extra channels would be dropped silently.
    columns = {"target": None, "id": None, "time": None, "features": features, "group": None}
    data = Dataset(
        path,
        first.layout + (" files" if others else " file"),
        {split: part.records for split, part in parts.items()},
        list(dict.fromkeys(notes + [note for part in parts.values() for note in part.notes])),
        meta=ItemMeta(features or first.meta.channels, first.meta.parts, columns),
    )
    if features is None:
        return data
    places = {name: place for place, name in enumerate(first.meta.channels)}
    if absent := [name for name in features if name not in places]:
        raise DatasetError(
            f"{path} has no channel named {format_names(absent)}. "
            f"Its channels, for --features, are {format_names(places, 12)}."
        )
    kept = [places[name] for name in features]
    return data.mapped(lambda x: x._replace(input=x.input._replace(values=x.input.values[:, kept])))


def _contents(part: Dataset) -> str:
    timed = part.splits["train"][0].input.times is not None
    return counted(len(part.meta.channels), "channel") + (" with times" if timed else "")


def series_columns(path: str | os.PathLike[str]) -> dict[str, str] | None:
    """The "id", "time" and "target" columns, if a table or a folder of tables seems to have a row per time point."""
    try:
        file = next(iter(find_series_files(Path(path))[0].values()))
        if file.suffix.lower() not in TABLE_SUFFIXES or reader_for(file):
            return None
        top = open_series(file, SeriesColumns({}), top=True)
        header = top.header
        rows = [row for _, row in top.rows if len(row) >= len(header)]
        roles, _ = choose_roles("", header, SeriesColumns({"group": "none"}))
    except (FovealError, OSError, ValueError):
        return None
    ids, times, labels = ({row[header.index(roles[role])] for row in rows} for role in ("id", "time", "target"))
    # In a table sorted by time, the first rows may all be of different series.
    recurs = len(ids) < len(rows) or (len(times) == 1 and len(rows) > PREVIEW_ROWS // 2)
    if not recurs or len(header) < 4 or any(map(is_fraction, labels)):
        return None
    return {role: roles[role] for role in ("id", "time", "target")}


def _read(job: Job) -> Dataset:
    config, own = job.config, job.config.series
    column = None if config.group is None or config.group == FOLDER or is_pattern(config.group) else config.group
    roles: Any = {"target": config.target, "id": own.id, "time": own.time, "group": own.group or column}
    roles |= {"features": config.features, "day_first": config.table.day_first}
    return read_series(job.path, **roles, labelled=job.labelled)


LAYOUT = Layout("series", lambda x: has_series(x) or series_columns(x), _read, "series", task=None, tentative=True)
