"""A table of measurements: its columns' kinds and scales, its usable rows, and its splits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from foveal.data import groups, seen
from foveal.data.dataset import Dataset
from foveal.data.io.tables import Table, read_table
from foveal.data.job import Job
from foveal.data.missing import bounds_of, find_codes, given_codes, is_code, note_on_codes
from foveal.data.modalities.tables.gaps import sample_of
from foveal.data.modalities.tables.points import (
    MAX_CATEGORIES,
    Column,
    Columns,
    Rows,
    Sphere,
    degrees,
    median_spacing,
)
from foveal.data.modalities.tables.splitting import given_splits, split_rows
from foveal.data.splits import refuse_folds
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names

_VAL_FRACTION, _FEW_ZEROS = 0.2, 0.05
_SKEWED, _SHIFTS = 1.25, np.array([0, 0.03, 0.1, 0.3, 1])  # The latter are shares of the median.
# Degrees. Within these a region is nearly flat, and two axes serve a tree better than three.
_FLAT_LATITUDE, _FLAT_LONGITUDE, _FLAT_WIDTH = 45, 170, 45


@dataclass(frozen=True, kw_only=True)
class Measurements(Dataset):
    """Its rows are too many to be records, so a split is the indices of complete rows. `meta` is the table."""

    splits: dict[str, np.ndarray]  # type: ignore[assignment]
    columns: Columns
    rows: Rows
    val_fraction: float
    earlier: np.ndarray  # Whether --init was trained on each row.

    def split(self, *names: str) -> Rows:
        return self.rows.take(np.concatenate([self.splits[name] for name in names]))

    def with_columns(self, columns: Columns) -> Self:
        """As a trained model reads the table, but with the table's own codes for missing values."""
        for role in ("coords", "features"):
            pairs = zip(getattr(columns, role), getattr(self.columns, role), strict=True)
            coded: Any = {role: tuple(replace(old, missing=new.missing, bounds=new.bounds) for old, new in pairs)}
            columns = replace(columns, **coded)
        return replace(self, columns=columns, rows=columns.read(self.meta))


def measure(data: Dataset, job: Job, val_fraction: float | None) -> Measurements:
    config = job.config
    table, target, day_first = data.meta, str(config.target), config.table.day_first
    coords, features = tuple(config.coords or ()), tuple(config.features or ())
    names = [table.spelling(name) for name in (target, *coords, *features)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        cause = "A row must not see its own target" if twice[0] == names[0] else "A column has one role"
        raise ConfigError(
            f"{cause}, but {twice[0]!r} is named twice. Give it once, in --target, --coords or --features."
        )
    kinds = [Column(name, table.kind(name)) for name in names]
    _check_kinds(table, kinds[0], kinds[1 : 1 + len(coords)])
    # Every text at first, so that a row is told from another. Training's own are chosen after the split.
    kinds = [
        replace(c, categories=tuple(sorted(set(table.texts(c.name)) - {""}))) if c.kind == "text" else c for c in kinds
    ]
    kinds, on_codes = _with_codes(table, kinds, len(coords), given_codes(config.missing))
    draft = Columns(kinds[0], tuple(kinds[1 : 1 + len(coords)]), tuple(kinds[1 + len(coords) :]), day_first=day_first)
    rows = draft.read(table)
    notes: list[str] = []
    val_fraction = val_fraction or _VAL_FRACTION
    named = given_splits(table, rows)
    if (rule := config.group) and rule != groups.NONE:
        if not table.has(rule):
            raise ConfigError(
                f"--group takes a column of {table.name}: {format_names(table.header, 20)}; got {rule!r}."
            )
        cells = table.texts(rule)
        notes += groups.notes_on_shared({split: [cells[row] for row in own] for split, own in named.items()})
    if "val" in named:
        refuse_folds(config)
    if config.table.queries and ("val" in named or config.folds or config.group):
        raise ConfigError(
            "--table.queries chooses the validation rows. Leave out it, or --group, --folds and val rows."
        )
    draft = replace(draft, sphere=None if job.legacy else _sphere(draft, rows.coords[named["train"]]))
    rough = _fitted(draft, rows.take(named["train"]), table, []) if job.earlier or "val" not in named else draft
    earlier = trained_earlier(rough, rows, job.earlier)
    splits = named if "val" in named else split_rows(table, rough, rows, named, earlier, val_fraction, job, notes)
    columns = _fitted(draft, rows.take(splits["train"]), table, notes)
    columns = columns if job.legacy else _with_warp(columns, rows.values[splits["train"]], config.table.log)
    notes += _on_wild_values(table, rows, columns, rows.take(np.concatenate([splits["train"], splits["val"]])))
    columns = replace(columns, day_first=_day_order(table, columns, rows) if day_first is None else day_first)
    if (
        config.group in (None, groups.NONE)
        and not config.table.queries
        and (sites := columns.sites(rows.take(splits["train"]))) is not None
    ):
        notes.append(
            f"The rows come from {sites.max() + 1:,} sites, and those held out come from the same. So the scores and "
            "the intervals' coverage hold at these sites, and say little of a new one. --group with their "
            "column holds out whole sites."
        )
    rows = columns.read(table) if any(c.kind == "text" for c in kinds) else rows
    if config.missing is None:
        columns = _with_bounds(columns, rows.take(splits["train"]))
    notes, skipped = [*table.notes, *on_codes, *left_out(table, rows, columns), *notes], int((~rows.complete).sum())
    return Measurements(
        data.source,
        data.layout,
        splits=splits,
        notes=notes,
        skipped=skipped,
        meta=table,
        columns=columns,
        rows=rows,
        val_fraction=val_fraction,
        earlier=earlier,
    )


def _with_codes(
    table: Table, columns: list[Column], axes: int, given: tuple[float, ...] | None
) -> tuple[list[Column], list[str]]:
    """The target, the coordinates and the features, each with its codes for a missing value; and a note of them."""
    coded, found = [], {}
    for place, column in enumerate(columns):
        if column.kind == "number":
            numbers, is_coord = table.numbers(column.name), 0 < place <= axes
            # With --missing 0, a grid that starts at 0 keeps its first row.
            codes = find_codes(numbers, given) if given is None or is_coord else given
            column, found[column.name] = replace(column, missing=codes), (codes, int(is_code(numbers, codes).sum()))
        coded.append(column)
    return coded, note_on_codes(found)


def _with_bounds(columns: Columns, train: Rows) -> Columns:
    """Coordinates get none, since a query may lie anywhere."""
    pairs = zip((columns.target, *columns.features), (train.values, *train.features.T), strict=True)
    target, *features = (replace(c, bounds=bounds_of(cells)) if c.kind == "number" else c for c, cells in pairs)
    return replace(columns, target=target, features=tuple(features))


def trained_earlier(columns: Columns, rows: Rows, runs: Sequence[seen.Run]) -> np.ndarray:
    """Whether each row is one that these runs, of the models behind --init, were trained on."""
    trained, complete = np.zeros(len(rows.values), bool), rows.complete
    for known in (seen.unpack(run).get("rows", np.empty((0, 0))) for run in runs):
        if len(known) and known.shape[1] == len(columns.coords) + 1:
            trained[complete] |= columns.find_measured(rows.take(complete), known) >= 0
    return trained


def _sphere(draft: Columns, coords: np.ndarray) -> Sphere | None:
    """If two coordinates are degrees, and the region is not flat."""
    if not (sphere := degrees(draft.coords, coords)):
        return None
    longitudes, north = coords[:, sphere.longitude], np.abs(coords[:, sphere.latitude]).max()
    is_flat = north <= _FLAT_LATITUDE and np.abs(longitudes).max() <= _FLAT_LONGITUDE
    return None if is_flat and np.ptp(longitudes) <= _FLAT_WIDTH else sphere


def _with_warp(columns: Columns, values: np.ndarray, log: bool | None) -> Columns:
    """A positive target with a long tail is modelled by its logarithm, with the shift that makes it most symmetric."""

    def skewness(x: np.ndarray) -> float:
        return float((((x - x.mean()) / x.std()) ** 3).mean()) if x.std() else 0.0

    columns, lowest = replace(columns, bounded=True), values.min()
    if log and lowest < 0:
        raise ConfigError(f"{columns.target.name!r} goes down to {lowest:g}, so it has no logarithm. Drop --table.log.")
    plain = skewness(values := sample_of(values))
    if not (log or (log is None and lowest >= 0 and plain >= _SKEWED and (values == 0).mean() <= _FEW_ZEROS)):
        return columns
    shifts = _SHIFTS[int(lowest == 0) :] * np.median(values[values > 0])
    least, shift = min((abs(skewness(np.log(values + shift))), float(shift)) for shift in shifts)
    return replace(columns, shift=shift) if log or least < plain / 2 else columns


def _on_wild_values(table: Table, rows: Rows, columns: Columns, context: Rows) -> list[str]:
    low, high = columns.scaling(context).usual
    cut = context.values[(context.values < low) | (context.values > high)]
    wild = np.flatnonzero(rows.complete & np.isin(rows.values, cut))
    return [
        f"{table.name}, line {format_names(table.lines[at] for at in wild)}: {columns.target.name!r} lies far from all "
        f"other rows, as {rows.values[at]:g} does. The model takes it for the nearest of {low:g} to {high:g}."
        for at in wild[:1]
    ]


def left_out(table: Table, rows: Rows, columns: Columns) -> list[str]:
    lines = [table.lines[index] for index in np.flatnonzero(~rows.complete)]
    what = f"an empty coordinate or {columns.target.name!r}"
    return [f"Left out {counted(len(lines), 'row')} of {table.name} with {what}: line {format_names(lines)}."] * bool(
        lines
    )


def _day_order(table: Table, columns: Columns, rows: Rows) -> bool | None:
    """Whether the day comes first, if some date shows it. A short table of queries may not."""
    for column, seconds in zip((*columns.coords, *columns.features), np.hstack(rows[:2]).T, strict=True):
        if column.kind == "date":
            days = np.nan_to_num(seconds).astype("int64").astype("datetime64[s]").astype("datetime64[D]")
            late = np.flatnonzero((days - days.astype("datetime64[M]")).astype(int) > 13)[:1]
            for index in late:
                one = read_table({"date": [table.texts(column.name)[index]]}, ["date"])
                for order in (True, False):
                    try:
                        one.dates("date", day_first=order)
                    except DatasetError:
                        return not order
    return None


def _check_kinds(table: Table, target: Column, coords: list[Column]) -> None:
    for column in (target, *coords):
        if column.kind == "text" or (column is target and column.kind == "date"):
            example = next(text for text in table.texts(column.name) if text)
            need = "--target takes numbers" if column is target else "--coords take numbers or dates; --features any"
            raise DatasetError(
                f"{table.name}, column {column.name!r} holds {column.kind}s, such as {example[:40]!r}. {need}."
            )


def _fitted(draft: Columns, train: Rows, table: Table, notes: list[str]) -> Columns:
    """Scales and categories, from the training rows alone."""
    if not np.ptp(train.values):
        raise DatasetError(
            f"{table.name}, column {draft.target.name!r} is the same in every training row. Name another."
        )
    target = replace(draft.target, centre=float(train.values.mean()), scale=float(train.values.std()))
    places, sphere = draft.places(train.coords), draft.sphere
    centres, stds = places.mean(0), np.where(np.ptp(places, axis=0) > 0, places.std(0), 0)
    if sphere:  # Its three axes share a scale.
        stds[[sphere.longitude, sphere.latitude]] = stds[[sphere.longitude, sphere.latitude, -1]].max()
        sphere, centres, stds = replace(sphere, centre=float(centres[-1])), centres[:-1], stds[:-1]
    plain = [std for c, std in zip(draft.coords, stds, strict=True) if c.kind == "number" and std]
    shared = max(plain) if plain and max(plain) < 10 * min(plain) else None  # Probably one unit, as on a map.
    coords = []
    for column, centre, std in zip(draft.coords, centres, stds, strict=True):
        if not std:
            notes.append(f"The coordinate {column.name!r} is the same in every training row.")
        scale = shared if shared and column.kind == "number" else std or 1.0
        coords.append(replace(column, centre=float(centre), scale=float(scale)))
    features = [_fitted_feature(c, cells, notes) for c, cells in zip(draft.features, train.features.T, strict=True)]
    fitted = replace(draft, target=target, coords=tuple(coords), features=tuple(features), sphere=sphere)
    return replace(fitted, gap=median_spacing(places / fitted.scales))


def _fitted_feature(column: Column, cells: np.ndarray, notes: list[str]) -> Column:
    known = cells[~np.isnan(cells)]
    if not len(known):
        raise DatasetError(f"The feature {column.name!r} is empty in every training row. Leave it out of --features.")
    if column.kind != "text":
        low, centre, high = np.percentile(known, [16, 50, 84])
        scale = (high - low) / 2 or (known.std() if np.ptp(known) else 1.0)
        return replace(column, centre=float(centre), scale=float(scale), gaps=len(known) < len(cells))
    counts = Counter(known.astype(int).tolist())
    if len(counts) > MAX_CATEGORIES:
        notes.append(
            f"The feature {column.name!r} has {len(counts):,} values. "
            f"All but the {MAX_CATEGORIES} commonest count as empty."
        )
    return replace(column, categories=tuple(column.categories[code] for code, _ in counts.most_common(MAX_CATEGORIES)))
