"""UCI's Localization Data for Person Activity, prepared as for the Human Activity benchmark."""

import re
from pathlib import Path

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.io.delimited import parse_rows
from foveal.data.io.tables.grid import Grid, filled
from foveal.data.io.tables.table import Table
from foveal.data.io.text import read_text
from foveal.data.items import Item, ItemMeta
from foveal.data.layouts.series.roles import SeriesColumns
from foveal.data.layouts.series.values import channel_values, to_grid
from foveal.errors import DatasetError
from foveal.text import format_names, printable, quoted

_ROW_START = re.compile(r"""(?m)^ *"?[A-Za-z]\d\d"? *([,;\t|]) *"?\d{3}-\d{3}-\d{3}-\d{3}"? *\1""")

_HEADER = "recording", "tag", "ticks", "date", "x", "y", "z", "activity"

_TICKS_PER_STEP, _STEPS_PER_SECOND = 100_000, 100  # Ticks of 100 ns, and steps of 10 ms.
_TAGS = {
    "010-000-024-033": "ankle_left",
    "010-000-030-096": "ankle_right",
    "020-000-033-111": "chest",
    "020-000-032-221": "belt",
}
_CLASSES = {
    "walking": ["walking"],
    "falling": ["falling"],
    "lying": ["lying", "lying down"],
    "sitting": ["sitting", "sitting down"],
    "standing up": ["standing up from lying", "standing up from sitting", "standing up from sitting on the ground"],
    "on all fours": ["on all fours"],
    "sitting on the ground": ["sitting on the ground"],
}
_TAG_INDEX = {tag: index for index, tag in enumerate(_TAGS)}
_CLASS_INDEX = {activity: index for index, merged in enumerate(_CLASSES.values()) for activity in merged}


def is_activity(path: Path, start: str, expected: bool) -> bool:
    """Under a title too, but a header makes it an ordinary table."""
    first = _ROW_START.search(start[:2000])
    above = start[: first.start()].split("\n") if first else []
    return bool(first and all(len(filled(line.split(first[1]))) < len(_HEADER) for line in above))


def read_activity(path: Path, wanted: SeriesColumns) -> Dataset:
    name, text = printable(path), read_text(path)
    top = _ROW_START.search(text)
    assert top
    lines = parse_rows(name, "\n" * text.count("\n", 0, top.start()) + text[top.start() :], top[1])
    table = Table(Grid(name, lines, top[1], list(_HEADER)), ["x", "y", "z"])
    ticks = table.texts("ticks")
    if not all(re.fullmatch(r"[0-9]{1,18}", cell) for cell in ticks):
        raise DatasetError(f"{name} has ticks that are no whole numbers. Use the file as published: Excel rounds them.")
    activities = _CLASS_INDEX if wanted.labelled else _CLASS_INDEX | {"": -1}
    tags, classes = _indices(table, "tag", _TAG_INDEX), _indices(table, "activity", activities)
    positions = np.stack([channel_values(table.numbers(axis), name) for axis in "xyz"], 1).astype(np.float32)
    titles, times = np.array(table.texts("recording")), np.array(list(map(int, ticks)))
    order, records = np.lexsort((tags, times)), []
    for title in np.unique(titles).tolist():
        rows = order[titles[order] == title]
        # The difference is taken in integers, since the ticks have more digits than a float64.
        rounded = np.rint((times[rows] - times[rows[0]]) / _TICKS_PER_STEP)
        steps, first, points = np.unique(rounded, return_index=True, return_inverse=True)
        values, _ = to_grid(points[:, None], 3 * tags[rows, None] + np.arange(3), positions[rows], (len(steps), 12))
        records.append(
            Record(Item(title, values, steps / _STEPS_PER_SECOND), target=classes[rows[first]], group=title[:1])
        )
    channels = [f"{tag}_{axis}" for tag in _TAGS.values() for axis in "xyz"]
    note = "As in the Human Activity benchmark, times are rounded to 10 ms and the 11 activities are merged into 7."
    return Dataset(
        path, "Human Activity", {"train": records}, [*table.notes, note], meta=ItemMeta(channels, list(_CLASSES))
    )


def _indices(table: Table, column: str, known: dict[str, int]) -> np.ndarray:
    try:
        return np.array([known[text.lower()] for text in table.texts(column)])
    except KeyError as error:
        problem = f"{quoted(error.args[0])} is not a known {column}"
        raise DatasetError(f"{table.name}: {problem}. Write one of {format_names(known, 11)}.") from None
