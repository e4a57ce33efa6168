"""Which rows of a table are held out."""

from dataclasses import replace

import numpy as np

from foveal.data import groups
from foveal.data.io.tables import Table, read_table
from foveal.data.job import Job
from foveal.data.layouts.splits import read_split_column
from foveal.data.modalities.tables import gaps
from foveal.data.modalities.tables.points import Columns, Rows, unwrapped
from foveal.data.modalities.tables.repeats import distinct_rows
from foveal.data.split_names import split_of
from foveal.data.splits import require_folds
from foveal.errors import DatasetError
from foveal.text import counted

MIN_ROWS = 10
_MIN_PLACES_FOR_GAPS = 40
_SPLIT = "split"
_NAMES = "train", "val", "test"


def named_splits(table: Table) -> dict[str, np.ndarray] | None:
    """Whether each row is in each split, if a column of that name gives them. An empty cell means training."""
    if not (table.has(_SPLIT) and any(map(split_of, set(table.texts(_SPLIT))))):
        return None
    named = np.array(read_split_column(table, _SPLIT, blank="train"), object)
    return {name: named == name for name in _NAMES}


def given_splits(table: Table, rows: Rows) -> dict[str, np.ndarray]:
    named = named_splits(table) or {"train": rows.complete}
    splits = {name: np.flatnonzero(rows.complete & own) for name, own in named.items()}
    if len(train := splits["train"]) < MIN_ROWS:
        raise DatasetError(
            f"{table.name} has {counted(len(train), 'row')} for training with every coordinate and the target. "
            f"Give at least {MIN_ROWS}."
        )
    return {name: indices for name, indices in splits.items() if len(indices)}


def split_rows(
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
    train, config = given["train"], job.config
    rule = groups.NONE if job.legacy else config.group
    group = _groups(table, columns, rows, train, rule, notes)
    count = group.max() + 1
    wanted = min(max(2, round(fraction * count)), count - 4) if count >= MIN_ROWS else max(1, round(fraction * count))
    order = np.random.default_rng(config.seed).permutation(count).argsort()
    if folds := config.folds:
        require_folds(config, count)
        order = order[(config.input.fold or 1) - 1 :: folds]
        wanted = len(order)
    elif len(clean := order[~np.isin(order, group[earlier[train]])]) >= 2:
        order = clean
    wanted, in_gaps = min(wanted, count - 1, len(order)), not (rule or folds) and count >= _MIN_PLACES_FOR_GAPS
    if in_gaps and (config.table.queries or columns.sites(rows.take(train)) is None):
        coords = rows.coords[train[np.unique(group, return_index=True)[1]]]
        order = _in_gaps(columns, coords, _asked(columns, rows, given, job), order, wanted, notes)
    held = np.isin(group, order[:wanted])
    if (~held).sum() < 4 or held.sum() < 2:
        raise DatasetError(f"The groups of {table.name} leave too few rows to train and validate on. Add some.")
    return {"train": train[~held], "val": train[held]} | {name: given[name] for name in given.keys() - {"train"}}


def _asked(columns: Columns, rows: Rows, given: dict[str, np.ndarray], job: Job) -> tuple[str, np.ndarray] | None:
    """Where predictions will be asked for, if that is known: in words, and the coordinates."""
    if not (source := job.config.table.queries):
        return ("the test rows", rows.coords[given["test"]]) if "test" in given else None
    table = read_table(source, (columns := replace(columns, features=())).inputs)
    if not (queries := columns.read(table, target=False)).placed.any():
        raise DatasetError(f"No row of {table.name} has every coordinate. Give --table.queries places to predict at.")
    return f"the rows of {table.name}", queries.coords[queries.placed]


def _in_gaps(
    columns: Columns,
    coords: np.ndarray,
    asked: tuple[str, np.ndarray] | None,
    order: np.ndarray,
    count: int,
    notes: list[str],
) -> np.ndarray:
    """So many of the places in `order`, as far from the rest as the asked ones are, or else the gaps in the extent."""
    tree = gaps.search_tree(columns.in_gaps(coords))
    if asked:
        wanted = tree.query(columns.in_gaps(gaps.sample_of(asked[1])))[0]
    else:
        wanted = gaps.distances_in_gaps(tree, columns.in_gaps(gaps.within_extent(unwrapped(coords, columns.sphere))))
    held = gaps.hold_out(tree, wanted, order, count)
    if len(wanted):
        found = gaps.search_tree(np.delete(tree.data, held, 0)).query(tree.data[gaps.sample_of(held)])[0]
        unit, name = columns.spacing
        ours, theirs = (np.percentile(x, [50, 90]) * unit for x in (found, wanted))
        notes.append(
            f"In {name}, half of the validation rows lie within {ours[0]:.3g} of a training row, and a tenth beyond "
            f"{ours[1]:.3g}. For {asked[0] if asked else 'the gaps in the data'} that is {theirs[0]:.3g} and "
            f"{theirs[1]:.3g}."
            + " Expect larger errors there than validation shows." * bool(theirs[1] > 2 * ours[1])
            + " To validate for other places, give them in --table.queries." * bool(not asked and ours[1] > 3 * unit)
        )
    return held


def _groups(
    table: Table, columns: Columns, rows: Rows, train: np.ndarray, rule: str | None, notes: list[str]
) -> np.ndarray:
    """A number for each training row. Copies of a row stay together, or one would give the other away."""
    copies = _in_order(*distinct_rows(rows.take(train).keys()))
    if (distinct := copies.max() + 1) < MIN_ROWS:
        raise DatasetError(f"{table.name} has only {counted(distinct, 'different row')}. Give {MIN_ROWS} or more.")
    if rule == groups.NONE:
        return copies
    if rule:
        cells, numbers = table.texts(rule), dict[object, int]()
        keys = (cells[row] or own for row, own in zip(train.tolist(), copies.tolist(), strict=True))
        named = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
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


def _in_order(firsts: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Numbered in the order in which they first occur."""
    return firsts.argsort().argsort()[numbers]
