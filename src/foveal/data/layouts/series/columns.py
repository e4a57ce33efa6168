"""The columns of a table with a row per time point, or per reading, as arrays."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.io.syntax.rows import MAX_COLUMNS
from foveal.data.io.tables import Table, read_table
from foveal.data.io.tables.dates import parse_dates
from foveal.data.io.tables.grid import filled
from foveal.data.io.tables.header import Names, key, listed
from foveal.data.io.tables.numbers import as_label, is_fraction, looks_numeric, two_way_cell
from foveal.data.items import check_classes
from foveal.data.layouts.item_layouts import SPLIT_COLUMNS, split_of
from foveal.data.layouts.series.probe import likely_top
from foveal.data.layouts.series.roles import FLAGS, Request, choose_roles, is_bookkeeping, tidy_columns
from foveal.data.layouts.series.values import check_times, exact_times, in_natural_order, reading, single
from foveal.errors import DatasetError
from foveal.text import format_names, printable, quoted


class Readings(NamedTuple):
    names: list[str]
    channels: np.ndarray  # (rows, k): indices into `names`. A row has every channel or, in the tidy form, one.
    values: np.ndarray  # (rows, k).


def open_table(path: Path, request: Request) -> tuple[Table, dict[str, str]]:
    """The table, and the column of each role."""
    name = printable(path)
    rows = likely_top(path, request)
    header = rows[0] if rows else read_table(path, []).header
    if header[0] == "#" and rows[1:] and len(header) > len(rows[1]):  # As NumPy starts a header.
        header = header[1:]
    names = Names(name, header)
    if all(map(looks_numeric, filled(header))) and not any(map(names.all, request.named.values())):
        raise DatasetError(
            f"{name} has no header, and does not start with a label and a series. "
            "Remove any text above the series, or add a first row that names the columns."
        )
    roles, guessed = choose_roles(name, header, request)
    # A row of units or totals shows in the columns of values.
    values = [column for column in request.features or filled(header) if len(names.all(column)) == 1]
    table = read_table(path, list(dict.fromkeys([*roles.values(), *values])))
    if guessed:
        choices = ", ".join(f"{FLAGS[role]} {quoted(roles[role])}" for role in guessed)
        table.notes.append(f"Chose columns of {name} by their names: {choices}. Pass these flags to choose others.")
    return table, roles


def read_names(table: Table, column: str, *, blank: bool = False) -> list[str]:
    """Ids, labels and the like, with one spelling for 1 and 1.0, and "" for a blank."""
    texts = table.texts(column)
    if not blank and "" in texts:
        raise DatasetError(f"{table.place(texts.index(''))} has no {column!r}. Fill it in on every row.")
    spellings = {text: as_label(text) for text in set(texts)}
    if any(map(str.isdigit, spellings)):  # Beside 999, 1,000 is not 1.
        spellings |= {text: text for text in spellings if two_way_cell([text], ",") or two_way_cell([text], ".")}
    return [spellings[text] for text in texts]


def read_labels(table: Table, column: str, labelled: bool) -> list[str]:
    labels = read_names(table, column, blank=True)
    fractions = set(filter(is_fraction, distinct := set(labels)))
    if labelled and fractions:
        row = next(row for row, label in enumerate(labels) if label in fractions)
        raise DatasetError(
            f"{table.place(row, column)}: {quoted(labels[row])} is not a class, and series can only be "
            "classified. Pass --target with a column of names or whole numbers."
        )
    check_classes(table.name, len(distinct - {""}) if labelled else 0)
    return labels


def read_times(table: Table, column: str, day_first: bool | None) -> np.ndarray:
    kind = table.kind(column)
    if kind == "text" and any(":" in text for text in table.texts(column)[:100]):
        times = _read_clocks(table, column, day_first)
    else:
        times = table.dates(column, day_first=day_first) if kind == "date" else table.numbers(column)
    if (blank := np.isnan(times)).any():
        raise DatasetError(f"{table.place(int(blank.argmax()))} has no time. Fill it in, or remove the row.")
    check_times(times, table.name)
    return exact_times(times, table.texts(column)) if kind == "number" else times


def day_order(table: Table, column: str) -> bool | None:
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
    with reading(f"{table.name}, column {column!r}"):
        times = parse_dates([text and f"1 Jan 1970 {text}" for text in table.texts(column)], None)
    if days := [name for name in table.header if key(name) in ("date", "day") and table.kind(name) == "date"]:
        table.notes.append(f"The times in {table.name} are those of {column!r} on the days of {days[0]!r}.")
        return times + table.dates(days[0], day_first=day_first)
    table.notes.append(f"{table.name} has times of day and no dates, so no series is taken to pass midnight.")
    return times


def read_splits(table: Table, free: Sequence[str]) -> tuple[str, list[str]] | None:
    """The column of splits, if there is one, and the split of each row."""
    for column in (name for name in free if key(name) in SPLIT_COLUMNS):
        if key(column) == "split" or any(map(split_of, set(table.texts(column)))):
            return column, table.splits(column)
    return None


def read_channels(table: Table, free: list[str], request: Request, target: str | None) -> Readings:
    """From the columns `free`, which have no other role."""
    features = request.features
    namers, holders = tidy_columns(free)
    namers = [name for name in namers if table.kind(name) == "text" or key(name) in ("channel", "dimid", "dimension")]
    if namers and holders and not (features and all(map(table.has, features))):
        if len(namers) > 1 or len(holders) > 1:
            raise DatasetError(
                f"{table.name} has several columns that could name a channel or hold its value: "
                f"{format_names(map(quoted, namers + holders))}. Keep one of each."
            )
        if others := [name for name in free if name and name not in namers + holders]:
            table.notes.append(f"Left out these columns of {table.name}: {format_names(map(quoted, others))}.")
        return _read_tidy(table, namers[0], holders[0], features)
    if features is None:
        features = _choose_features(table, free, target)
        cure = " Pass --features to choose others." if request.labelled else ""
        table.notes.append(f"The channels of {table.name} are {format_names(features, 12)}.{cure}")
    allowed = set(free)
    for name in features:
        if table.spelling(name) not in allowed:
            raise DatasetError(f"{name!r} has another role in {table.name}. Leave it out of --features.")
    values = np.stack([single(table.numbers(name), f"{table.name}, column {name!r}") for name in features], 1)
    return Readings(features, np.broadcast_to(np.arange(len(features)), values.shape), values)


def _choose_features(table: Table, free: list[str], target: str | None) -> list[str]:
    left_out: dict[str, list[str]] = {}
    features = []
    for name in free:
        if is_bookkeeping(name, target):
            left_out.setdefault("as counts or codes, going by their names", []).append(name)
        elif table.kind(name) != "number":
            left_out.setdefault("as texts or dates", []).append(name)
        elif not any(table.texts(name)):
            left_out.setdefault("as empty", []).append(name)
        else:
            features.append(name)
    if not features:
        raise DatasetError(
            f"{table.name} has no column of numbers to take for a channel. Its columns are "
            f"{listed(table.header)}. Pass --features with the channels."
        )
    for reason, names in left_out.items():
        table.notes.append(f"Left out columns of {table.name}, {reason}: {format_names(map(quoted, names))}.")
    return features


def _read_tidy(table: Table, namer: str, holder: str, features: list[str] | None) -> Readings:
    owners = read_names(table, namer)
    present = in_natural_order(set(owners))
    names = features or present
    if len(names) > MAX_COLUMNS:
        raise DatasetError(
            f"{table.name} is over the limit of {MAX_COLUMNS:,} channels in {quoted(namer)}. Choose with --features."
        )
    indices = {key(name): index for index, name in enumerate(names)} | {name: index for index, name in enumerate(names)}
    found = {name: indices.get(name, indices.get(key(name), -1)) for name in present}
    used = set(found.values())
    absent = [name for index, name in enumerate(names) if index not in used]
    if absent == names:
        raise DatasetError(
            f"{table.name} has no channel named {format_names(absent)}. Its channels, for --features, are "
            f"{format_names(present, 12)}."
        )
    table.notes.append(f"In {table.name}, {namer!r} names the channel of each {holder!r}: {format_names(names, 12)}.")
    if absent:
        table.notes.append(f"{table.name} has no readings of {format_names(absent)}, which count as gaps.")
    if others := [name for name in present if found[name] < 0]:
        table.notes.append(f"Left out these channels of {table.name}: {format_names(others)}.")
    channels = np.array([found[owner] for owner in owners])
    values = np.where(channels < 0, np.nan, single(table.numbers(holder), f"{table.name}, column {holder!r}"))
    return Readings(names, channels[:, None], values[:, None])
