"""A table of measurements: its columns' kinds and scales, its usable rows, and its splits."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from foveal.config import TrainConfig
from foveal.data.dataset import Dataset
from foveal.data.io.tables import Table, read_table
from foveal.data.layouts.splits import read_split_column
from foveal.data.missing import bounds_of, find_codes, given_codes, is_code, note_on_codes
from foveal.data.modalities.tables.points import (
    MAX_CATEGORIES,
    Column,
    Columns,
    Rows,
    median_spacing,
)
from foveal.data.split_names import split_of
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names

MIN_ROWS = 10
_SPLIT = "split"


@dataclass(frozen=True, kw_only=True)
class Measurements(Dataset):
    """Its rows are too many to be records, so a split is the indices of complete rows. `meta` is the table."""

    splits: dict[str, np.ndarray]  # type: ignore[assignment]
    columns: Columns
    rows: Rows
    val_fraction: float

    def split(self, *names: str) -> Rows:
        return self.rows.take(np.concatenate([self.splits[name] for name in names]))

    def with_columns(self, columns: Columns) -> Self:
        """As a trained model reads the table, but with the table's own codes for missing values."""
        for role in ("coords", "features"):
            pairs = zip(getattr(columns, role), getattr(self.columns, role), strict=True)
            coded: Any = {role: tuple(replace(old, missing=new.missing, bounds=new.bounds) for old, new in pairs)}
            columns = replace(columns, **coded)
        return replace(self, columns=columns, rows=columns.read(self.meta))


def measure(data: Dataset, config: TrainConfig, val_fraction: float | None) -> Measurements:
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
    splits = _split(table, rows, val_fraction, config.seed)
    columns = _fitted(draft, rows.take(splits["train"]), table, notes)
    columns = replace(columns, day_first=_day_order(table, columns, rows) if day_first is None else day_first)
    if (sites := columns.sites(rows.take(splits["train"]))) is not None:
        notes.append(
            f"The rows come from {sites.max() + 1:,} sites, and those held out come from the same. So the scores and "
            "the intervals' coverage hold at these sites, and say little of a new one."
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


def _split(table: Table, rows: Rows, fraction: float, seed: int) -> dict[str, np.ndarray]:
    named = named_splits(table)
    named = np.full(len(table), "train") if named is None else named
    splits = {name: np.flatnonzero(rows.complete & (named == name)) for name in ("train", "val", "test")}
    if len(train := splits["train"]) < MIN_ROWS:
        raise DatasetError(
            f"{table.name} has {counted(len(train), 'row')} for training with every coordinate and the target. "
            f"Give at least {MIN_ROWS}."
        )
    if not len(splits["val"]):
        # Copies of a row stay together, or one would give the other away.
        firsts: dict[bytes, int] = {}
        group = np.array([firsts.setdefault(key, len(firsts)) for key in rows.take(train).keys()])  # noqa: SIM118
        if len(firsts) < MIN_ROWS:
            raise DatasetError(
                f"{table.name} has only {counted(len(firsts), 'different row')}. Give {MIN_ROWS} or more."
            )
        count = min(max(2, round(fraction * len(firsts))), len(firsts) - 4)
        held = np.random.default_rng(seed).permutation(len(firsts))[group] < count
        splits |= {"train": train[~held], "val": train[held]}
    return {name: indices for name, indices in splits.items() if len(indices)}


def _fitted(draft: Columns, train: Rows, table: Table, notes: list[str]) -> Columns:
    """Scales and categories, from the training rows alone."""
    if not np.ptp(train.values):
        raise DatasetError(
            f"{table.name}, column {draft.target.name!r} is the same in every training row. Name another."
        )
    target = replace(draft.target, centre=float(train.values.mean()), scale=float(train.values.std()))
    stds = np.where(np.ptp(train.coords, axis=0) > 0, train.coords.std(0), 0)
    plain = [std for c, std in zip(draft.coords, stds, strict=True) if c.kind == "number" and std]
    shared = max(plain) if plain and max(plain) < 10 * min(plain) else None  # Probably one unit, as on a map.
    coords = []
    for column, centre, std in zip(draft.coords, train.coords.mean(0), stds, strict=True):
        if not std:
            notes.append(f"The coordinate {column.name!r} is the same in every training row.")
        scale = shared if shared and column.kind == "number" else std or 1.0
        coords.append(replace(column, centre=float(centre), scale=float(scale)))
    features = [_fitted_feature(c, cells, notes) for c, cells in zip(draft.features, train.features.T, strict=True)]
    gap = median_spacing(train.coords / [c.scale for c in coords])
    return replace(draft, target=target, coords=tuple(coords), features=tuple(features), gap=gap)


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
