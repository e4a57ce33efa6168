"""UCI's Localization Data for Person Activity, prepared as for the Human Activity benchmark."""

import re
from pathlib import Path

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.io.tables.numbers import parse_numbers
from foveal.data.io.text import numbered_lines
from foveal.data.items import Item, ItemMeta
from foveal.data.layouts.series.long_form import SeriesColumns
from foveal.data.layouts.series.values import channel_values, naming_cells, read_series_text, to_grid
from foveal.errors import DatasetError
from foveal.text import format_names, printable, quoted

_ROW_START = re.compile(r"[A-Z]\d\d, ?\d{3}-\d{3}-\d{3}-\d{3},")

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

_Reading = tuple[int, int, int, np.ndarray]  # Ticks, tag, class, and x, y and z.


def is_activity(path: Path, start: str, expected: bool) -> bool:
    return bool(_ROW_START.match(start.lstrip()))


def read_activity(path: Path, wanted: SeriesColumns) -> Dataset:
    recordings: dict[str, list[_Reading]] = {}
    name = printable(path)
    for number, line in numbered_lines(name, read_series_text(path)):
        if line.strip(", \t"):
            cells = [cell.strip() for cell in line.split(",", 100)]
            recordings.setdefault(cells[0], []).append(_activity_row(f"{name}, line {number}", cells, wanted.labelled))
    records = [_recording(title, readings) for title, readings in sorted(recordings.items())]
    channels = [f"{tag}_{axis}" for tag in _TAGS.values() for axis in "xyz"]
    note = "As in the Human Activity benchmark, times are rounded to 10 ms and the 11 activities are merged into 7."
    return Dataset(path, "Human Activity", {"train": records}, [note], meta=ItemMeta(channels, list(_CLASSES)))


def _activity_row(place: str, cells: list[str], labelled: bool) -> _Reading:
    if len(cells) < 7 or any(cells[8:]) or not cells[0] or not re.fullmatch(r"[0-9]{1,18}", cells[2]):
        raise DatasetError(
            f"{place} is not a recording, tag, count of ticks, date, x, y, z and activity. "
            "Use the file as published: a spreadsheet rounds its ticks."
        )
    if cells[1] not in _TAGS:
        raise DatasetError(f"{place}: {quoted(cells[1])} is not a known tag. Write one of {format_names(_TAGS)}.")
    activity = "".join(cells[7:8]).lower()
    if activity not in _CLASS_INDEX and (labelled or activity):
        raise DatasetError(
            f"{place}: {quoted(activity)} is not an activity. Write one of {format_names(_CLASS_INDEX, 11)}."
        )
    with naming_cells(place):
        position = channel_values(parse_numbers(cells[4:7], "."), place).astype(np.float32)
    return int(cells[2]), _TAG_INDEX[cells[1]], _CLASS_INDEX.get(activity, -1), position


def _recording(name: str, readings: list[_Reading]) -> Record:
    ticks, tags, classes, positions = map(np.array, zip(*sorted(readings, key=lambda row: row[:2]), strict=True))
    # The difference is taken in integers, since the ticks have more digits than a float64.
    rounded = np.rint((ticks - ticks[0]) / _TICKS_PER_STEP)
    steps, first, points = np.unique(rounded, return_index=True, return_inverse=True)
    values, _ = to_grid(points[:, None], 3 * tags[:, None] + np.arange(3), positions, (len(steps), 3 * len(_TAGS)))
    return Record(Item(name, values, steps / _STEPS_PER_SECOND), target=classes[first], group=name[0])
