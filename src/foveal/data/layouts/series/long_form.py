"""Series in tables with a row per time point or per reading, and the role of each column."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.io.delimited import MAX_COLUMNS
from foveal.data.io.tables.dates import parse_dates
from foveal.data.io.tables.grid import Columns, Grid, column_key, filled, format_header, has_column, naming
from foveal.data.io.tables.numbers import as_label, is_ambiguous, is_fraction, looks_numeric
from foveal.data.io.tables.read import open_table, read_table
from foveal.data.io.tables.table import Table
from foveal.data.items import Item, ItemMeta, check_classes
from foveal.data.layouts.series.values import (
    channel_values,
    check_values,
    exact_times,
    in_natural_order,
    note_averaged,
    to_grid,
)
from foveal.data.layouts.splits import SPLIT_COLUMNS, find_split_column, read_split_column
from foveal.errors import ConfigError, DatasetError
from foveal.text import format_names, printable, quoted

NONE = "none"
ROLE_FLAGS = {"target": "--target", "time": "--series.time", "id": "--series.id", "group": "--series.group"}
_BLANK, _MIXED = -1, -2


def _numbered(nouns: str) -> set[str]:
    return {noun + end for noun in nouns.split() for end in ("", "id", "no", "nr", "number", "name", "index", "idx")}


_PEOPLE = _numbered("subject participant patient person user")
_SERIES = _numbered("series timeseries sequence seq recording record case instance trial run session window segment")
# Each role has ranks of names. The first rank that occurs decides, and two names of one rank are ambiguous.
_USUAL = {
    "target": [{"label", "labels", "target", "class", "classlabel"}, {"activity", "gesture", "category", "state"}],
    "time": [
        {"time", "timestamp", "datetime", "timestep", "timepoint", "timeindex", "timeidx", "readingid"},
        {"t", "date", "ds", "step", "frame", "tick", "seconds", "elapsed", "cycle"},
    ],
    "id": [_SERIES | {"uniqueid", "sampleid", "itemid"}, {"id"}, _PEOPLE],
    "group": [_PEOPLE | {"group", "groupid"}],
}
_CHANNEL_NAMES = {"channel", "dimid", "dimension", "variable", "sensor", "signal", "feature", "parameter", "kind"}
_VALUES = {"value", "values", "reading"}
_PURPOSES = {"target": "holds the labels", "time": "holds the times", "id": "tells the series apart"}
_WITHOUT = {"time": ", or none if the rows are in order", "id": ", or none if the file is one series"}
_UNIT = re.compile(r"\s*[(\[].*|[ _](s|secs?|seconds|ms|us|ns|min|minutes|h|hours|days|utc)$", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(?i:|unnamed.*|index|idx|row|fold|.*[ _.-]id)|.*[a-z]I[dD]")

_USUAL_NAMES = sorted({name for ranks in _USUAL.values() for rank in ranks for name in rank})


@dataclass(frozen=True)
class SeriesColumns:
    """The columns that the user named, by role, and how to read them."""

    named: dict[str, str]
    features: list[str] | None = None
    day_first: bool | None = None
    labelled: bool = True


def _usual_columns(header: Sequence[str], role: str) -> list[str]:
    """The columns whose names suit a role best."""
    ranks = ([name for name in filled(header) if _plain(name) in rank] for rank in _USUAL[role])
    return next(filter(None, ranks), [])


def choose_roles(name: str, header: list[str], wanted: SeriesColumns) -> tuple[dict[str, str], list[str]]:
    """The column of each role that has one, as the header has it, and the roles that were guessed."""
    roles: dict[str, str] = {}
    settled, names = set(), Columns(name, header)
    for role, column in wanted.named.items():
        if not names.all(column) and column.lower() == NONE and role != "target":
            settled.add(role)
        elif names.all(column) or wanted.labelled or role == "time":
            roles[role] = header[names.one(column, ROLE_FLAGS[role])]
        elif role != "id":  # An id under another name is still sought, or its series would be merged.
            settled.add(role)
    features = set(map(column_key, wanted.features or ()))
    for role, column in roles.items():
        # A series may well be a group of its own.
        rivals = [ROLE_FLAGS[other] for other in roles if roles[other] == column and {role, other} - {"id", "group"}]
        if rivals := [flag for flag in rivals if flag != ROLE_FLAGS[role]] + ["--features"] * (
            column_key(column) in features
        ):
            raise ConfigError(
                f"{ROLE_FLAGS[role]} and {rivals[0]} both name {column!r}. Give each a column of its own."
            )
    guessed = []
    for role in [role for role in ROLE_FLAGS if role not in roles and role not in settled]:
        found = _usual_columns(
            [column for column in header if column not in roles.values() and column_key(column) not in features], role
        )
        if len(found) == 1:
            roles[role] = found[0]
            guessed.append(role)
        elif role == "group":
            if found and wanted.labelled:
                raise DatasetError(f"{name}: {_any_of(found)} could group the series. Pass --series.group with one.")
        elif role == "time" or wanted.labelled or (role == "id" and found):
            hint = f"It could be {_any_of(found)}" if found else f"Its columns are {format_header(header)}"
            raise DatasetError(
                f"Cannot tell which column of {name} {_PURPOSES[role]}. {hint}. "
                f"Pass {ROLE_FLAGS[role]} with its name{_WITHOUT.get(role, '')}."
            )
    return roles, guessed


def _is_bookkeeping(column: str, target: str | None) -> bool:
    """Whether its name marks it as a count or a code, which as a channel could give the label away."""
    plain = _plain(column)
    stems = {"label", "class", "target", _plain(target or "label")}
    codes = {stem + end for stem in stems for end in ("", "id", "code", "index", "idx", "num", "encoded")}
    names = (codes, _USUAL["target"][0], _USUAL["time"][0], *_USUAL["id"], *_USUAL["group"], SPLIT_COLUMNS)
    return any(plain in rank for rank in names) or bool(_BOOKKEEPING.fullmatch(column))


def _plain(column: str) -> str:
    """Such as "time" for "Time (s)" and "time_ms"."""
    return re.sub(r"[-.]", "", column_key(_UNIT.sub("", column[:200]) or column))


def _any_of(columns: list[str]) -> str:
    return " or ".join(map(quoted, columns[:5]))


def preview(path: Path, wanted: SeriesColumns) -> Grid:
    return open_table(path, [*wanted.named.values(), *_USUAL_NAMES], top=True)


class _Readings(NamedTuple):
    names: list[str]
    channels: np.ndarray  # (rows, k): indices into `names`. A row has every channel or, in the tidy form, one.
    values: np.ndarray  # (rows, k).


def _read_series_table(path: Path, wanted: SeriesColumns) -> tuple[Table, dict[str, str]]:
    """The table, and the column of each role."""
    name, header = printable(path), preview(path, wanted).header
    names = Columns(name, header)
    if all(map(looks_numeric, filled(header))) and not any(map(names.all, wanted.named.values())):
        raise DatasetError(
            f"{name} has no header, and does not start with a label and a series. "
            "Remove any text above the series, or add a first row that names the columns."
        )
    roles, guessed = choose_roles(name, header, wanted)
    # A row of units or totals shows in the columns of values.
    values = [column for column in wanted.features or filled(header) if len(names.all(column)) == 1]
    table = read_table(path, list(dict.fromkeys([*roles.values(), *values])))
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


def _read_labels(table: Table, column: str, labelled: bool) -> list[str]:
    labels = _read_names(table, column, blank=True)
    fractions = set(filter(is_fraction, distinct := set(labels)))
    if labelled and fractions:
        row = next(row for row, label in enumerate(labels) if label in fractions)
        raise DatasetError(
            f"{table.place(row, column)}: {quoted(labels[row])} is not a class, and series can only be "
            "classified. Pass --target with a column of names or whole numbers."
        )
    check_classes(table.name, len(distinct - {""}) if labelled else 0)
    return labels


def _read_times(table: Table, column: str, day_first: bool | None) -> np.ndarray:
    kind = table.kind(column)
    if kind == "text" and any(":" in text for text in table.texts(column)[:100]):
        times = _read_clocks(table, column, day_first)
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


def _read_clocks(table: Table, column: str, day_first: bool | None) -> np.ndarray:
    """Times of day, with their days if another column has them."""
    with naming(f"{table.name}, column {column!r}"):
        times = parse_dates([text and f"1 Jan 1970 {text}" for text in table.texts(column)], None)
    if days := [name for name in table.header if column_key(name) in ("date", "day") and table.kind(name) == "date"]:
        table.notes.append(f"The times in {table.name} are those of {column!r} on the days of {days[0]!r}.")
        return times + table.dates(days[0], day_first=day_first)
    table.notes.append(f"{table.name} has times of day and no dates, so no series is taken to pass midnight.")
    return times


def _read_channels(table: Table, free: list[str], wanted: SeriesColumns, target: str | None) -> _Readings:
    """From the columns `free`, which have no other role."""
    features = wanted.features
    name_columns = [name for name in free if column_key(name) in _CHANNEL_NAMES]
    value_columns = [name for name in free if column_key(name) in _VALUES]
    name_columns = [
        name
        for name in name_columns
        if table.kind(name) == "text" or column_key(name) in ("channel", "dimid", "dimension")
    ]
    if name_columns and value_columns and not (features and all(map(table.has, features))):
        if len(name_columns) > 1 or len(value_columns) > 1:
            raise DatasetError(
                f"{table.name} has several columns that could name a channel or hold its value: "
                f"{format_names(map(quoted, name_columns + value_columns))}. Keep one of each."
            )
        if others := [name for name in free if name and name not in name_columns + value_columns]:
            table.notes.append(f"Left out these columns of {table.name}: {format_names(map(quoted, others))}.")
        return _read_tidy(table, name_columns[0], value_columns[0], features)
    if features is None:
        features = _choose_features(table, free, target)
        cure = " Pass --features to choose others." if wanted.labelled else ""
        table.notes.append(f"The channels of {table.name} are {format_names(features, 12)}.{cure}")
    allowed = set(free)
    for name in features:
        if table.spelling(name) not in allowed:
            raise DatasetError(f"{name!r} has another role in {table.name}. Leave it out of --features.")
    values = np.stack([channel_values(table.numbers(name), f"{table.name}, column {name!r}") for name in features], 1)
    return _Readings(features, np.broadcast_to(np.arange(len(features)), values.shape), values)


def _choose_features(table: Table, free: list[str], target: str | None) -> list[str]:
    left_out: dict[str, list[str]] = {}
    features = []
    for name in free:
        if _is_bookkeeping(name, target):
            left_out.setdefault("as counts or codes, going by their names", []).append(name)
        elif table.kind(name) != "number":
            left_out.setdefault("as texts or dates", []).append(name)
        elif table.is_empty(name):
            left_out.setdefault("as empty", []).append(name)
        else:
            features.append(name)
    if not features:
        raise DatasetError(
            f"{table.name} has no column of numbers to take for a channel. Its columns are "
            f"{format_header(table.header)}. Pass --features with the channels."
        )
    for reason, names in left_out.items():
        table.notes.append(f"Left out columns of {table.name}, {reason}: {format_names(map(quoted, names))}.")
    return features


def _read_tidy(table: Table, name_column: str, value_column: str, features: list[str] | None) -> _Readings:
    owners = _read_names(table, name_column)
    present = in_natural_order(set(owners))
    names = features or present
    if len(names) > MAX_COLUMNS:
        raise DatasetError(
            f"{table.name} is over the limit of {MAX_COLUMNS:,} channels in {quoted(name_column)}. Choose "
            "with --features."
        )
    indices = {column_key(name): index for index, name in enumerate(names)} | {
        name: index for index, name in enumerate(names)
    }
    found = {name: indices.get(name, indices.get(column_key(name), -1)) for name in present}
    used = set(found.values())
    absent = [name for index, name in enumerate(names) if index not in used]
    if absent == names:
        raise DatasetError(
            f"{table.name} has no channel named {format_names(absent)}. Its channels, for --features, are "
            f"{format_names(present, 12)}."
        )
    table.notes.append(
        f"In {table.name}, {name_column!r} names the channel of each {value_column!r}: {format_names(names, 12)}."
    )
    if absent:
        table.notes.append(f"{table.name} has no readings of {format_names(absent)}, which count as gaps.")
    if others := [name for name in present if found[name] < 0]:
        table.notes.append(f"Left out these channels of {table.name}: {format_names(others)}.")
    channels = np.array([found[owner] for owner in owners])
    values = np.where(
        channels < 0, np.nan, channel_values(table.numbers(value_column), f"{table.name}, column {value_column!r}")
    )
    return _Readings(names, channels[:, None], values[:, None])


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
            and not has_column(preview(file, wanted).header, wanted.named["target"])
        ):
            notes.append(f"Left out {file}, which has no column {wanted.named['target']!r} of labels.")
            continue
        table, roles = _read_series_table(file, wanted)
        fixed = None if list(files) == ["train"] else split  # Only a table by itself is divided by its split column.
        found, channels = _read_table(table, roles, wanted, classes, fixed, file)
        if "time" in roles and (dated := table.kind(roles["time"]) == "date") and day_first is None:
            day_first = _day_order(table, roles["time"])
        if wanted.named.get("id", NONE) != NONE and "id" not in roles:
            notes.append(
                f"{table.name} has no column {wanted.named['id']!r}, so it is read as one series. If it holds "
                "several, pass --series.id with their column."
            )
        named = {"id": NONE, "time": NONE, "group": NONE} | wanted.named | roles
        wanted = replace(wanted, named=named, features=channels)
        splits |= found
        notes += table.notes
    columns = {"target": None, **wanted.named, "features": wanted.features}
    if columns["group"] == NONE and group is None:
        columns["group"] = None
    meta = ItemMeta(wanted.features or [], in_natural_order(set(classes)), columns, dated, day_first)
    data = Dataset(path, "long-form table" + "s" * (len(files) > 1), splits, notes, meta=meta)
    return _with_labels(data, classes, wanted.labelled)


def _read_table(
    table: Table, roles: dict[str, str], wanted: SeriesColumns, classes: dict[str, int], split: str | None, path: Path
) -> tuple[dict[str, list[Record]], list[str]]:
    """The series of each split, and the names of the channels. New labels are added to `classes`."""
    free = [name for name in table.header if name not in roles.values()]
    splits = [split or "train"] * len(table)
    if column := find_split_column({name: name for name in free}, table.texts):
        free.remove(column)
        stated = read_split_column(table, column)
        splits = splits if split else stated
    readings = _read_channels(table, free, wanted, roles.get("target"))
    times = _read_times(table, roles["time"], wanted.day_first) if "time" in roles else None
    if times is None and readings.values.shape[1] < len(readings.names):
        raise DatasetError(f"{table.name} has a row per channel, which needs times. Pass --series.time with a column.")
    names = _read_labels(table, roles["target"], wanted.labelled) if "target" in roles else [""] * len(table)
    codes = np.array([classes.setdefault(name, len(classes)) if name else _BLANK for name in names])

    found: dict[str, list[Record]] = {}
    empty, size, length, repeats, mixed = [], 0, 0, 0, 0
    for (part, group, name), rows in _gather(table, roles, splits, printable(path.name)).items():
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
    return found, readings.names


def _gather(
    table: Table, roles: dict[str, str], splits: list[str], file: str
) -> dict[tuple[str, str, str], np.ndarray]:
    """The rows of each series, by its split, group and name, in an order that does not depend on that of the rows."""
    ids = _read_names(table, roles["id"]) if "id" in roles else [file] * len(table)
    groups = _read_names(table, roles["group"]) if "group" in roles else [""] * len(table)
    rows: dict[tuple[str, str, str], list[int]] = {}
    for row, series in enumerate(zip(splits, groups, ids, strict=True)):
        rows.setdefault(series, []).append(row)
    distinct = len(set(ids))
    # Trials are often numbered afresh for each person.
    recurs = len({(group, name) for _, group, name in rows}) > distinct
    if recurs:
        table.notes.append(f"Each {roles['group']!r} of {table.name} has series of its own, though their ids recur.")
    if len(rows) > len({series[1:] for series in rows}):
        table.notes.append(f"Some ids of {table.name} occur in more than one split, and give a series in each.")
    named = {(split, group, f"{group}/{name}" if recurs else name): at for (split, group, name), at in rows.items()}
    rank = {name: index for index, name in enumerate(in_natural_order({name for _, _, name in named}))}
    return {series: np.array(named[series]) for series in sorted(named, key=lambda series: rank[series[2]])}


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
