"""A table of measurements: its columns' kinds and scales, its usable rows, and its splits."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from foveal.data import groups, seen
from foveal.data.dataset import Dataset
from foveal.data.io.tables import Table, read_table
from foveal.data.job import Job
from foveal.data.layouts.splits import read_split_column
from foveal.data.missing import bounds_of, find_codes, given_codes, is_code, note_on_codes
from foveal.data.modalities.tables.points import (
    MAX_CATEGORIES,
    Column,
    Columns,
    Rows,
    Sphere,
    median_spacing,
)
from foveal.data.split_names import split_of
from foveal.data.splits import refuse_folds, require_folds
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names

MIN_ROWS = 10
_SPLIT = "split"
_LONGITUDES, _LATITUDES = {"lon", "lng", "long", "longitude", "longitudes"}, {"lat", "latitude", "latitudes"}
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
    val_fraction = val_fraction or (0.2 if rows.complete.sum() < 1000 else 0.1)
    named = _given_splits(table, rows)
    if (rule := config.group) and rule != groups.NONE:
        if not table.has(rule):
            raise ConfigError(
                f"--group takes a column of {table.name}: {format_names(table.header, 20)}; got {rule!r}."
            )
        cells = table.texts(rule)
        notes += groups.notes_on_shared({split: [cells[row] for row in own] for split, own in named.items()})
    if "val" in named:
        refuse_folds(config)
    draft = replace(draft, sphere=None if job.legacy else _sphere(draft, rows.coords[named["train"]]))
    rough = _fitted(draft, rows.take(named["train"]), table, []) if job.earlier or "val" not in named else draft
    earlier = trained_earlier(rough, rows, job.earlier)
    splits = named if "val" in named else _split(table, rough, rows, named, earlier, val_fraction, job, notes)
    columns = _fitted(draft, rows.take(splits["train"]), table, notes)
    columns = replace(columns, day_first=_day_order(table, columns, rows) if day_first is None else day_first)
    if config.group in (None, groups.NONE) and (sites := columns.sites(rows.take(splits["train"]))) is not None:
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
    """If the names and the values of two coordinates are those of degrees, and the region is not flat."""
    words = [set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", c.name).lower())) for c in draft.coords]
    found = [
        [index for index, own in enumerate(words) if own & names and draft.coords[index].kind == "number"]
        for names in (_LONGITUDES, _LATITUDES)
    ]
    if list(map(len, found)) != [1, 1] or found[0] == found[1]:
        return None
    longitudes, latitudes = coords[:, found[0][0]], coords[:, found[1][0]]
    east, north = np.abs(longitudes).max(), np.abs(latitudes).max()
    is_flat = north <= _FLAT_LATITUDE and east <= _FLAT_LONGITUDE and np.ptp(longitudes) <= _FLAT_WIDTH
    return None if is_flat or east > 360 or north > 90 else Sphere(found[0][0], found[1][0])


def left_out(table: Table, rows: Rows, columns: Columns) -> list[str]:
    lines = [table.lines[index] for index in np.flatnonzero(~rows.complete)]
    what = f"an empty coordinate or {columns.target.name!r}"
    return [f"Left out {counted(len(lines), 'row')} of {table.name} with {what}: line {format_names(lines)}."] * bool(
        lines
    )


def named_splits(table: Table) -> np.ndarray | None:
    """Each row's split, if a column of that name gives them. An empty cell means training."""
    if not (table.has(_SPLIT) and any(map(split_of, set(table.texts(_SPLIT))))):
        return None
    return np.array(read_split_column(table, _SPLIT, blank="train"))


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


def _given_splits(table: Table, rows: Rows) -> dict[str, np.ndarray]:
    named = named_splits(table)
    named = np.full(len(table), "train") if named is None else named
    splits = {name: np.flatnonzero(rows.complete & (named == name)) for name in ("train", "val", "test")}
    if len(train := splits["train"]) < MIN_ROWS:
        raise DatasetError(
            f"{table.name} has {counted(len(train), 'row')} for training with every coordinate and the target. "
            f"Give at least {MIN_ROWS}."
        )
    return {name: indices for name, indices in splits.items() if len(indices)}


def _split(
    table: Table,
    columns: Columns,
    rows: Rows,
    given: dict[str, np.ndarray],
    earlier: np.ndarray,
    fraction: float,
    job: Job,
    notes: list[str],
) -> dict[str, np.ndarray]:
    """Hold out whole groups, and if possible none that --init was trained on."""
    train = given["train"]
    group = _groups(table, columns, rows, train, groups.NONE if job.legacy else job.config.group, notes)
    count = group.max() + 1
    wanted = min(max(2, round(fraction * count)), count - 4) if count >= MIN_ROWS else max(1, round(fraction * count))
    order = np.random.default_rng(job.config.seed).permutation(count).argsort()
    if folds := job.config.folds:
        require_folds(job.config, count)
        order = order[(job.config.input.fold or 1) - 1 :: folds]
        wanted = len(order)
    elif len(clean := order[~np.isin(order, group[earlier[train]])]) >= 2:
        order = clean
    held = np.isin(group, order[: min(wanted, count - 1)])
    if (~held).sum() < 4 or held.sum() < 2:
        raise DatasetError(f"The groups of {table.name} leave too few rows to train and validate on. Add some.")
    return {"train": train[~held], "val": train[held]} | {name: given[name] for name in given.keys() - {"train"}}


def _groups(
    table: Table, columns: Columns, rows: Rows, train: np.ndarray, rule: str | None, notes: list[str]
) -> np.ndarray:
    """A number for each training row. Copies of a row stay together, or one would give the other away."""
    copies = _numbered(rows.take(train).keys())
    if (distinct := copies.max() + 1) < MIN_ROWS:
        raise DatasetError(f"{table.name} has only {counted(distinct, 'different row')}. Give {MIN_ROWS} or more.")
    if rule == groups.NONE:
        return copies
    if rule:
        cells = table.texts(rule)
        named = _numbered(cells[row] or own for row, own in zip(train.tolist(), copies.tolist(), strict=True))
        if not named.any():
            raise DatasetError(f"{table.name} has only one {rule!r}, so none can be held out. Leave out --group.")
        return named
    places = columns.place_numbers(rows.take(train))
    if (count := places.max() + 1) < MIN_ROWS:
        notes.append(
            f"The rows come from only {counted(count, 'place')}, and those held out come from the same. So the scores "
            "say little of a new one."
        )
        return copies
    if count >= distinct:
        return copies
    notes.append(f"The rows come from {count:,} places, and each place is on one side of the validation split.")
    return places


def _numbered(keys: Iterable[Hashable]) -> np.ndarray:
    """In the order in which they first occur."""
    firsts: dict[Hashable, int] = {}
    return np.array([firsts.setdefault(key, len(firsts)) for key in keys])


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
