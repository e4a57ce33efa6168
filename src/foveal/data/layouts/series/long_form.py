"""Series in tables with a row per time point, or per reading."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from foveal.data.io.tables import Table
from foveal.data.io.tables.header import has_column
from foveal.data.items import Item, Items
from foveal.data.labelled import SPLITS
from foveal.data.layouts.series.columns import (
    day_order,
    open_table,
    read_channels,
    read_labels,
    read_names,
    read_splits,
    read_times,
)
from foveal.data.layouts.series.probe import likely_top
from foveal.data.layouts.series.roles import NONE, Request
from foveal.data.layouts.series.values import averaged, check_values, in_natural_order, lay_out
from foveal.errors import DatasetError
from foveal.text import format_names, printable, quoted

_BLANK, _MIXED = -1, -2


def read_long_form(path: Path, files: dict[str, Path], request: Request, notes: list[str]) -> Items:
    """The first file settles the columns of the others."""
    splits: dict[str, list[Item]] = {}
    classes: dict[str, int] = {}
    group, dated, day_first = request.named.get("group"), False, request.day_first
    for split, file in files.items():
        if splits and split == "test" and request.labelled and _lacks_labels(file, request):
            notes.append(f"Left out {printable(file)}, which has no column {request.named['target']!r} of labels.")
            continue
        table, roles = open_table(file, request)
        fixed = None if list(files) == ["train"] else split  # Only a table by itself is divided by its split column.
        found, channels = _read_table(table, roles, request, classes, fixed, file)
        if "time" in roles and (dated := table.kind(roles["time"]) == "date") and day_first is None:
            day_first = day_order(table, roles["time"])
        if request.named.get("id", NONE) != NONE and "id" not in roles:
            notes.append(
                f"{table.name} has no column {request.named['id']!r}, so it is read as one series. If it holds "
                "several, pass --series.id with their column."
            )
        named = {"id": NONE, "time": NONE, "group": NONE} | request.named | roles
        request = replace(request, named=named, features=channels)
        splits |= found
        notes += table.notes
    parts = in_natural_order(set(classes))
    splits = _with_labels({split: splits[split] for split in SPLITS if split in splits}, classes, parts)
    notes += _note_changes([item for items in splits.values() for item in items], parts) if request.labelled else []
    columns: dict[str, str | list[str] | None] = {"target": None, **request.named, "features": request.features}
    if columns["group"] == NONE and group is None:
        columns["group"] = None
    layout = "long-form table" + "s" * (len(files) > 1)
    return Items(path, "series", layout, splits, notes, request.features or [], parts, columns, dated, day_first)


def _lacks_labels(path: Path, request: Request) -> bool:
    rows = likely_top(path, request)
    return bool(rows and not has_column(rows[0], request.named["target"]))


def _read_table(
    table: Table, roles: dict[str, str], request: Request, classes: dict[str, int], split: str | None, path: Path
) -> tuple[dict[str, list[Item]], list[str]]:
    """The series of each split, and the names of the channels. New labels are added to `classes`."""
    free = [name for name in table.header if name not in roles.values()]
    splits = [split or "train"] * len(table)
    if stated := read_splits(table, free):
        free.remove(stated[0])
        splits = splits if split else stated[1]
    readings = read_channels(table, free, request, roles.get("target"))
    times = read_times(table, roles["time"], request.day_first) if "time" in roles else None
    if times is None and readings.values.shape[1] < len(readings.names):
        raise DatasetError(f"{table.name} has a row per channel, which needs times. Pass --series.time with a column.")
    names = read_labels(table, roles["target"], request.labelled) if "target" in roles else [""] * len(table)
    codes = np.array([classes.setdefault(name, len(classes)) if name else _BLANK for name in names])

    found: dict[str, list[Item]] = {}
    empty, size, length, repeats, mixed = [], 0, 0, 0, 0
    for (part, group, name), rows in _gather(table, roles, splits, printable(path.name)).items():
        moments, points = np.unique(rows if times is None else times[rows], return_inverse=True)
        size += len(moments) * len(readings.names)
        check_values(table.name, size)
        shape = (len(moments), len(readings.names))
        values, met = lay_out(points[:, None], readings.channels[rows], readings.values[rows], shape)
        labels = _label_points(points, codes[rows], len(moments))
        if np.isnan(values).all() or (request.labelled and (codes[rows] == _BLANK).all()):
            empty.append(name)
            continue
        length, repeats, mixed = length + len(moments), repeats + met, mixed + int((labels == _MIXED).sum())
        item = Item(name, values, None, labels.clip(_BLANK), None if times is None else moments, group=group or None)
        found.setdefault(part, []).append(item)

    lack = "no values or no labels" if request.labelled else "no values"
    if not found:
        raise DatasetError(f"Every series in {table.name} has {lack}. Check --target and --features.")
    items = [item for part in found.values() for item in part]
    cells = sum(int((~np.isnan(item.values)).sum()) for item in items)
    if 2 * mixed > length or ("id" not in roles and 2 * repeats > cells):
        raise DatasetError(
            f"Most times in {table.name} occur more than once in a series, as if several series were taken for one. "
            "Pass --series.id with the column that tells them apart."
        )
    if request.labelled and length == len(items):
        raise DatasetError(
            f"Every series in {table.name} has one time point. Give a row per time point, and pass --series.id with "
            "the column that the rows of a series share."
        )
    table.notes += averaged(table.name, repeats)
    if mixed:
        table.notes.append(f"{table.name} has different labels at one time ({mixed:,} times). These count as blank.")
    if empty:
        table.notes.append(f"Left out series of {table.name} with {lack}: {format_names(empty)}.")
    return found, readings.names


def _gather(
    table: Table, roles: dict[str, str], splits: list[str], file: str
) -> dict[tuple[str, str, str], np.ndarray]:
    """The rows of each series, by its split, group and name, in an order that does not depend on that of the rows."""
    ids = read_names(table, roles["id"]) if "id" in roles else [file] * len(table)
    groups = read_names(table, roles["group"]) if "group" in roles else [""] * len(table)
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


def _with_labels(splits: dict[str, list[Item]], classes: dict[str, int], parts: list[str]) -> dict[str, list[Item]]:
    """With labels as indices into `parts`, and a label for the whole if no series has two."""
    index = {name: place for place, name in enumerate(parts)}
    order = np.array([*(index[name] for name in classes), _BLANK])  # The last serves for -1.
    labels = {split: [order[item.labels] for item in items] for split, items in splits.items()}
    constant = all(len(np.unique(each[each != _BLANK])) <= 1 for part in labels.values() for each in part)
    return {
        split: [
            item._replace(labels=each, label=parts[each.max()] if constant and each.max() != _BLANK else None)
            for item, each in zip(items, labels[split], strict=True)
        ]
        for split, items in splits.items()
    }


def _note_changes(items: list[Item], parts: list[str]) -> list[str]:
    """One mistyped label turns the task into that of labelling time points, so say where labels change."""
    found = ((item.name, np.unique(item.labels[item.labels != _BLANK])) for item in items if item.labels is not None)
    changing = [(name, labels) for name, labels in found if len(labels) > 1]
    return [
        f"The label changes within {len(changing):,} of {len(items):,} series, so each time point has its own. "
        f"For one, {quoted(name)} has {format_names(quoted(parts[label]) for label in labels)}."
        for name, labels in changing[:1]
    ]
