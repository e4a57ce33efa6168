"""Series in tables with a row per time point, or per reading."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.io.tables.dates import parse_dates
from foveal.data.io.tables.grid import Columns, check_size, column_key, filled, format_header, has_column, naming
from foveal.data.io.tables.numbers import as_label, is_ambiguous, is_fraction, looks_numeric
from foveal.data.io.tables.table import Table
from foveal.data.items import Item, ItemMeta, check_classes
from foveal.data.layouts.one_hot import exclusive_columns, to_marks
from foveal.data.layouts.series.roles import NONE, ROLE_FLAGS, SeriesColumns, choose_roles, is_bookkeeping, open_series
from foveal.data.layouts.series.values import (
    channel_values,
    check_values,
    exact_times,
    in_natural_order,
    note_averaged,
    to_grid,
)
from foveal.data.layouts.splits import find_split_column, read_split_column
from foveal.errors import DatasetError
from foveal.text import format_names, printable, quoted

_BLANK, _MIXED = -1, -2
_NUMBERED_CHANNELS = {"channel", "dimid", "dimension"}
_NAMED_CHANNELS = {"variable", "sensor", "signal", "feature", "parameter", "kind"}
_VALUES = {"value", "values", "reading"}


class _Readings(NamedTuple):
    names: list[str]
    channels: np.ndarray  # (rows, k): indices into `names`. A row has every channel or, in the tidy form, one.
    values: np.ndarray  # (rows, k).


def read_long_form(path: Path, files: dict[str, Path], wanted: SeriesColumns, notes: list[str]) -> Dataset:
    """The first file decides the columns of the others."""
    splits: dict[str, list[Record]] = {}
    classes: dict[str, int] = {}
    group, dated, day_first = wanted.named.get("group"), False, wanted.day_first
    for split, file in files.items():
        if (
            splits
            and split == "test"
            and wanted.labelled
            and not has_column(open_series(file, wanted, top=True).header, wanted.named["target"])
        ):
            notes.append(f"Left out {file}, which has no column {wanted.named['target']!r} of labels.")
            continue
        table, roles = _open(file, wanted)
        fixed = None if list(files) == ["train"] else split  # Only a table by itself is divided by its split column.
        readings = _read_channels(table, roles, wanted)
        splits |= _records(table, roles, wanted, readings, classes, fixed, printable(file.name))
        if "time" in roles and (dated := table.kind(roles["time"]) == "date") and day_first is None:
            day_first = _day_order(table, roles["time"])
        if wanted.named.get("id", NONE) != NONE and "id" not in roles:
            notes.append(
                f"{table.name} has no column {wanted.named['id']!r}, so it is read as one series. If it holds "
                "several, pass --series.id with their column."
            )
        named = {"id": NONE, "time": NONE, "group": NONE} | wanted.named | roles
        wanted = replace(wanted, named=named, features=readings.names)
        notes += table.notes
    columns = {"target": None, **wanted.named, "features": wanted.features}
    if columns["group"] == NONE and group is None:
        columns["group"] = None
    meta = ItemMeta(wanted.features or [], in_natural_order(set(classes)), columns, dated, day_first)
    data = Dataset(path, "long-form table" + "s" * (len(files) > 1), splits, notes, meta=meta)
    return _with_labels(data, classes, wanted.labelled)


def _open(path: Path, wanted: SeriesColumns) -> tuple[Table, dict[str, str]]:
    """The table, and the column of each role."""
    grid = open_series(path, wanted)
    name, header = grid.name, grid.header
    names = Columns(name, header)
    if all(map(looks_numeric, filled(header))) and not any(map(names.all, wanted.named.values())):
        raise DatasetError(
            f"{name} has no header, and does not start with a label and a series. "
            "Remove any text above the series, or add a first row that names the columns."
        )
    roles, guessed = choose_roles(name, header, wanted)
    # A row of units or totals shows in the columns of values.
    values = [column for column in wanted.features or filled(header) if len(names.all(column)) == 1]
    table = Table(grid, list(dict.fromkeys([*roles.values(), *values])))
    if guessed:
        choices = ", ".join(f"{ROLE_FLAGS[role]} {quoted(roles[role])}" for role in guessed)
        table.notes.append(f"Chose columns of {name} by their names: {choices}. Pass these flags to choose others.")
    return table, roles


def _read_names(table: Table, column: str, *, blank: bool = False) -> list[str]:
    """Ids, labels and the like, with one spelling for 1 and 1.0, and "" for a blank."""
    texts = table.texts(column)
    if not blank and "" in texts:
        raise DatasetError(f"{table.place(texts.index(''))} has no {column!r}. Fill it in on every row.")
    distinct = set(texts)
    has_whole = any(map(str.isdigit, distinct))  # Beside 999, 1,000 is not 1.
    spellings = {text: text if has_whole and is_ambiguous(text) else as_label(text) for text in distinct}
    return [spellings[text] for text in texts]


def _split_column(table: Table, roles: dict[str, str]) -> str | None:
    return find_split_column({name: name for name in table.header if name not in roles.values()}, table.texts)


def _gather(
    table: Table, roles: dict[str, str], split: str | None, file: str
) -> dict[tuple[str, str, str], np.ndarray]:
    """The rows of each series, by its split, group and name, in an order that does not depend on that of the rows."""
    import pandas as pd

    column = None if split else _split_column(table, roles)
    keys = {
        "split": read_split_column(table, column) if column else split or "train",
        "group": _read_names(table, roles["group"]) if "group" in roles else "",
        "id": _read_names(table, roles["id"]) if "id" in roles else file,
    }
    rows = pd.DataFrame(keys, range(len(table)), dtype=object).groupby(list(keys), sort=False).indices
    series = {(group, name) for _, group, name in rows}
    if len(rows) > len(series):
        table.notes.append(f"Some ids of {table.name} occur in more than one split, and give a series in each.")
    if len(series) > len({name for _, name in series}):  # Trials are often numbered afresh for each person.
        table.notes.append(f"Each {roles['group']!r} of {table.name} has series of its own, though their ids recur.")
        rows = {(part, group, f"{group}/{name}"): own for (part, group, name), own in rows.items()}
    rank = {name: index for index, name in enumerate(in_natural_order({name for _, _, name in rows}))}
    return dict(sorted(rows.items(), key=lambda series: (rank[series[0][2]], series[1][0])))


def _read_times(table: Table, column: str, day_first: bool | None) -> np.ndarray:
    kind = table.kind(column)
    if kind == "text" and any(":" in text for text in table.texts(column)[:100]):
        with naming(f"{table.name}, column {column!r}"):
            times = parse_dates([text and f"1 Jan 1970 {text}" for text in table.texts(column)], None)
        if days := [
            name for name in table.header if column_key(name) in ("date", "day") and table.kind(name) == "date"
        ]:
            table.notes.append(f"The times in {table.name} are those of {column!r} on the days of {days[0]!r}.")
            times += table.dates(days[0], day_first=day_first)
        else:
            table.notes.append(f"{table.name} has times of day and no dates, so no series is taken to pass midnight.")
    else:
        times = table.dates(column, day_first=day_first) if kind == "date" else table.numbers(column)
    if (blank := np.isnan(times)).any():
        raise DatasetError(f"{table.place(int(blank.argmax()))} has no time. Fill it in, or remove the row.")
    return exact_times(times, lambda: table.texts(column), table.name)


def _day_order(table: Table, column: str) -> bool | None:
    """Whether the day comes first, if the dates can be read in one order only."""
    if not re.match(r"\d\d?[/.-]\d\d?[/.-]", table.texts(column)[0]):
        return None
    possible = []
    for order in (True, False):
        with suppress(DatasetError):
            table.dates(column, day_first=order)
            possible.append(order)
    return possible[0] if len(possible) == 1 else None


def _read_channels(table: Table, roles: dict[str, str], wanted: SeriesColumns) -> _Readings:
    """From the columns that have no other role."""
    taken, features = {*roles.values(), _split_column(table, roles)}, wanted.features
    free = {name: column_key(name) for name in table.header if name not in taken}
    owners = [
        x
        for x, key in free.items()
        if key in _NUMBERED_CHANNELS or (key in _NAMED_CHANNELS and table.kind(x) == "text")
    ]
    values = [name for name, key in free.items() if key in _VALUES]
    if owners and values and not (features and all(map(table.has, features))):
        if len(owners + values) > 2:
            raise DatasetError(
                f"{table.name} has several columns that could name a channel or hold its value: "
                f"{format_header(owners + values)}. Keep one of each."
            )
        _note_unused(table, "columns", [name for name in filled(free) if name not in owners + values])
        return _read_tidy(table, owners[0], values[0], features)
    if features is None:
        measured = [name for name in free if not is_bookkeeping(name, roles.get("target"))]
        given_away = _spelling_labels(table, measured, roles["target"]) if "target" in roles else []
        measured = [name for name in measured if name not in given_away]
        if not (features := [name for name in measured if table.kind(name) == "number" and not table.is_empty(name)]):
            raise DatasetError(
                f"{table.name} has no column of numbers to take for a channel. Its columns are "
                f"{format_header(table.header)}. Pass --features with the channels."
            )
        _note_unused(table, "columns of codes, texts, dates or nothing", [x for x in free if x not in features])
        cure = " Pass --features to choose others." if wanted.labelled else ""
        table.notes.append(f"The channels of {table.name} are {format_names(features, 12)}.{cure}")
    if busy := next((name for name in features if table.spelling(name) in taken), None):
        raise DatasetError(f"{busy!r} has another role in {table.name}. Leave it out of --features.")
    grid = np.stack([channel_values(table.numbers(name), f"{table.name}, column {name!r}") for name in features], 1)
    return _Readings(features, np.broadcast_to(np.arange(len(features)), grid.shape), grid)


def _spelling_labels(table: Table, columns: list[str], target: str) -> list[str]:
    """Those that are the labels again, one-hot."""
    marks = {at: own for at, name in enumerate(columns) if (own := to_marks(table.texts(name))) is not None}
    if not (hot := exclusive_columns(marks)):
        return []
    labels = table.texts(target)
    pairs = set(zip(labels, np.argmax([marks[at] for at in hot], 0).tolist(), strict=True))
    return [columns[at] for at in hot] if len(pairs) == len(set(labels)) == len({at for _, at in pairs}) > 1 else []


def _read_tidy(table: Table, name_column: str, value_column: str, features: list[str] | None) -> _Readings:
    owners = _read_names(table, name_column)
    present = in_natural_order(set(owners))
    names = features or present
    check_size(f"{table.name}, with a column for each channel,", columns=len(names))
    places = Columns(table.name, names)
    found = {name: next(iter(places.all(name)), -1) for name in present}
    if not (used := set(found.values()) - {-1}):
        raise DatasetError(
            f"{table.name} has no channel named {format_names(names)}. Its channels, for --features, are "
            f"{format_names(present, 12)}."
        )
    table.notes.append(
        f"In {table.name}, {name_column!r} names the channel of each {value_column!r}: {format_names(names, 12)}."
    )
    if absent := [name for index, name in enumerate(names) if index not in used]:
        table.notes.append(f"{table.name} has no readings of {format_names(absent)}, which count as gaps.")
    _note_unused(table, "channels", [name for name in present if found[name] < 0])
    channels = np.array([found[owner] for owner in owners])
    values = channel_values(table.numbers(value_column), f"{table.name}, column {value_column!r}")
    return _Readings(names, channels[:, None], np.where(channels < 0, np.nan, values)[:, None])


def _note_unused(table: Table, what: str, names: list[str]) -> None:
    if names:
        table.notes.append(f"Left out these {what} in {table.name}: {format_names(map(quoted, names))}.")


def _read_labels(table: Table, column: str | None, labelled: bool, classes: dict[str, int]) -> np.ndarray:
    """As indices into `classes`, to which new labels are added."""
    labels = _read_names(table, column, blank=True) if column else [""] * len(table)
    distinct = filled(dict.fromkeys(labels))
    if labelled and (fraction := next(filter(is_fraction, distinct), None)):
        raise DatasetError(
            f"{table.name}, column {column!r}: {quoted(fraction)} is not a class, and series can only be classified. "
            "Pass --target with a column of names or whole numbers."
        )
    check_classes(table.name, len(distinct) * labelled)
    return np.array([classes.setdefault(label, len(classes)) if label else _BLANK for label in labels])


def _records(
    table: Table,
    roles: dict[str, str],
    wanted: SeriesColumns,
    readings: _Readings,
    classes: dict[str, int],
    split: str | None,
    file: str,
) -> dict[str, list[Record]]:
    times = _read_times(table, roles["time"], wanted.day_first) if "time" in roles else None
    if times is None and readings.values.shape[1] < len(readings.names):
        raise DatasetError(f"{table.name} has a row per channel, which needs times. Pass --series.time with a column.")
    codes = _read_labels(table, roles.get("target"), wanted.labelled, classes)
    found: dict[str, list[Record]] = {}
    empty, size, length, repeats, mixed = [], 0, 0, 0, 0
    for (part, group, name), rows in _gather(table, roles, split, file).items():
        moments, points = np.unique(rows if times is None else times[rows], return_inverse=True)
        size += len(moments) * len(readings.names)
        check_values(table.name, size)
        shape = (len(moments), len(readings.names))
        values, duplicates = to_grid(points[:, None], readings.channels[rows], readings.values[rows], shape)
        labels = _label_points(points, codes[rows], len(moments))
        if np.isnan(values).all() or (wanted.labelled and (codes[rows] == _BLANK).all()):
            empty.append(name)
            continue
        length, repeats, mixed = length + len(moments), repeats + duplicates, mixed + int((labels == _MIXED).sum())
        item = Item(name, values, None if times is None else moments)
        found.setdefault(part, []).append(Record(item, target=labels.clip(_BLANK), group=group or None))

    lack = "no values or no labels" if wanted.labelled else "no values"
    if not found:
        raise DatasetError(f"Every series in {table.name} has {lack}. Check --target and --features.")
    items = [record.input for part in found.values() for record in part]
    cells = sum(int((~np.isnan(item.values)).sum()) for item in items)
    if 2 * mixed > length or ("id" not in roles and 2 * repeats > cells):
        raise DatasetError(
            f"Most times in {table.name} occur more than once in a series, as if several series were taken for one. "
            "Pass --series.id with the column that tells them apart."
        )
    if wanted.labelled and length == len(items):
        raise DatasetError(
            f"Every series in {table.name} has one time point. Give a row per time point, and pass --series.id with "
            "the column that the rows of a series share."
        )
    table.notes += note_averaged(table.name, repeats)
    if mixed:
        table.notes.append(f"{table.name} has different labels at one time ({mixed:,} times). These count as blank.")
    if empty:
        table.notes.append(f"Left out series of {table.name} with {lack}: {format_names(empty)}.")
    return found


def _label_points(points: np.ndarray, codes: np.ndarray, length: int) -> np.ndarray:
    """The label of each time point, from those of its rows."""
    points, codes = points[codes != _BLANK], codes[codes != _BLANK]
    labels = np.full(length, _BLANK, np.int64)
    labels[points] = codes
    labels[points[labels[points] != codes]] = _MIXED
    return labels


def _with_labels(data: Dataset, classes: dict[str, int], labelled: bool) -> Dataset:
    """With targets as indices into the sorted classes, and a label for the whole if no series has two."""
    parts = data.meta.parts
    index = {name: place for place, name in enumerate(parts)}
    order = np.array([*(index[name] for name in classes), _BLANK])  # The last serves for -1.
    data = data.mapped(lambda record: record._replace(target=order[record.target]))
    found = [(record.name, np.unique(record.target[record.target != _BLANK])) for record in data.records]
    if not (changing := [(name, labels) for name, labels in found if len(labels) > 1]):
        names = [*parts, ""]
        return data.mapped(lambda record: record._replace(label=names[record.target.max()]))
    # One mistyped label turns the task into that of labelling time points, so say where labels change.
    name, labels = changing[0]
    note = (
        f"The label changes within {len(changing):,} of {len(found):,} series, so each time point has its own. "
        f"For one, {quoted(name)} has {format_names(quoted(parts[label]) for label in labels)}."
    )
    return data.noting(note) if labelled else data
