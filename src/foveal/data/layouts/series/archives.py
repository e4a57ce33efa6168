"""The files of the UEA and UCR archives, with a series on each line.

A .ts file, as aeon and sktime write it, starts with tags. Each line of UCR text has a label and one channel.
"""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.io.delimited import MAX_COLUMNS, Row, raw_rows, strip_sep_line, unquoted
from foveal.data.io.tables.dates import looks_like_date, parse_dates
from foveal.data.io.tables.grid import is_absent, is_missing
from foveal.data.io.tables.numbers import (
    ambiguity,
    ambiguous_number,
    decimal_mark,
    is_fraction,
    looks_numeric,
    parse_numbers,
)
from foveal.data.io.text import numbered_lines
from foveal.data.items import Item, ItemMeta, check_classes
from foveal.data.layouts.series.long_form import SeriesColumns
from foveal.data.layouts.series.values import (
    MAX_SERIES_LINE,
    channel_values,
    check_times,
    check_values,
    exact_times,
    label_of,
    naming_cells,
    note_averaged,
    read_series_text,
    to_grid,
    without_padding,
)
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable, quoted

_COMMENTS = ("#", "%")
_TAG = re.compile(
    r"@(problemname|timestamps|missing|univariate|dimensions?|equallength|serieslength|(class|target)label|data)(\s|$)",
    re.IGNORECASE,
)
_SWITCHES = ("timestamps", "univariate", "equallength", "classlabel", "targetlabel")
_PAIR = re.compile(r"\(([^()]*)\)")
_BETWEEN_CHANNELS = re.compile(r":(?![^():]*(?::[^():]*){0,3}\))")  # Not the colons of a time of day in brackets.
ARCHIVE_NAME = re.compile(r".+_(TRAIN|TEST|VAL)")

_UNIT_RANGE = re.compile(r"0\b|1\.?0*$")
_SHORTEST = 12  # A row of a point cloud, with colours, normals and a part, or of a box has fewer numbers.


class _Header(NamedTuple):
    on: set[str]  # The switches that are true.
    classes: dict[str, str]  # By their lower-case spelling, since aeon ignores case.
    channels: int | None


def is_ts(path: Path, start: str, expected: bool) -> bool:
    first = next((line for _, line in numbered_lines("", start) if not line.startswith(_COMMENTS)), "")
    return first.startswith("@") or path.suffix.lower() == ".ts" if expected else bool(_TAG.match(first))


def read_ts(path: Path, wanted: SeriesColumns) -> Dataset:
    name, labelled = printable(path), wanted.labelled
    numbered = numbered_lines(name, read_series_text(path))
    lines = ((f"{name}, line {number}", line) for number, line in numbered if not line.startswith(_COMMENTS))
    header = _read_header(name, lines, labelled)
    stamped = "timestamps" in header.on
    records: list[Record] = []
    channels, length, size, repeats = header.channels, 0, 0, 0
    file = printable(path.name)
    for place, line in lines:
        if line.startswith("@"):
            raise DatasetError(f"{place} has a tag after @data. Keep one header, at the top of the file.")
        fields = _BETWEEN_CHANNELS.split(line, MAX_COLUMNS + 1) if stamped else line.split(":", MAX_COLUMNS + 1)
        if len(fields) > MAX_COLUMNS + 1:
            raise DatasetError(f"{place} is over the limit of {MAX_COLUMNS:,} channels. Put a comma between values.")
        label = _take_label(place, fields, header, labelled)
        channels = channels or len(fields)
        if len(fields) != channels:
            raise DatasetError(
                f"{place} has {counted(len(fields), 'channel')}, but the file has {channels}. "
                "Put a colon between channels and one before the label, and check @dimensions and @classLabel."
            )
        with naming_cells(place):
            if stamped:
                stamps, columns = _read_pairs(place, fields, wanted.day_first)
                times, points = np.unique(stamps, return_inverse=True)
            else:
                columns = [_read_values(place, field) for field in fields]
                times, points = None, np.concatenate([np.arange(len(column)) for column in columns])
        count = int(points.max(initial=0)) + 1
        length = length or count
        if "equallength" in header.on and not stamped and count != length:
            raise DatasetError(
                f"{place} has {counted(count, 'time point')}, but the first series has {length:,}. "
                "Complete the line, or write @equalLength false."
            )
        size += count * channels
        check_values(name, size)
        owners = np.repeat(np.arange(channels), list(map(len, columns)))
        values, duplicates = to_grid(
            points, owners, np.concatenate([channel_values(x, place) for x in columns]), (count, channels)
        )
        repeats += duplicates
        values = without_padding(values, place)
        times = None if times is None else times[: len(values)]
        records.append(Record(Item(f"{file}#{len(records) + 1}", values, times), label or ""))
    if not records:
        raise DatasetError(f"{name} has no series after @data. Add some, one on each line.")
    names = [str(channel) for channel in range(records[0].input.values.shape[1])]
    return Dataset(path, ".ts", {"train": records}, note_averaged(name, repeats), meta=ItemMeta(names))


def _read_header(name: str, lines: Iterator[tuple[str, str]], labelled: bool) -> _Header:
    on, classes, channels = {"classlabel"}, {}, None
    for place, line in lines:
        if not line.startswith("@"):
            raise DatasetError(
                f"{place}: {quoted(line)} is not a tag. A .ts file of series starts with tags such as "
                "@classLabel true a b, and has its series after the line @data."
            )
        tag, *words = line.split()
        key, first = tag[1:].lower(), "".join(words[:1]).lower()
        if key == "data":
            if words:
                raise DatasetError(f"{place} has more than @data. Start the series on the next line.")
            break
        if key in ("relation", "attribute"):
            raise DatasetError(f"{name} is an ARFF file. Give the .ts form of the data, which the archive also has.")
        if key in _SWITCHES:
            if first not in ("true", "false"):
                raise DatasetError(f"{place}: {quoted(tag)} needs true or false after it.")
            (on.add if first == "true" else on.discard)(key)
        if key == "classlabel":
            check_classes(name, len(words) - 1)
            classes = {label.lower(): label for label in map(label_of, words[1:]) if label}
            classes |= {label: label for label in map(label_of, words[1:]) if label}
        elif key in ("dimension", "dimensions"):
            if not re.fullmatch(r"[1-9][0-9]{0,8}", first):
                raise DatasetError(f"{place}: {quoted(tag)} needs the number of channels after it.")
            channels = int(first)
    else:
        raise DatasetError(f"{name} has no line @data. A .ts file has tags, then @data, then a series on each line.")
    if labelled and "targetlabel" in on:
        raise DatasetError(
            f"{name} has a number to predict for each series (@targetLabel true), but series can only be classified. "
            "Give a file with @classLabel true."
        )
    if labelled and "classlabel" not in on:
        raise DatasetError(f"{name} has no labels (@classLabel false), so it serves for prediction only. Add labels.")
    return _Header(on, classes, channels or (1 if "univariate" in on else None))


def _take_label(place: str, fields: list[str], header: _Header, labelled: bool) -> str | None:
    """Remove the label from the end of the fields."""
    if "targetlabel" in header.on:
        del fields[max(1, len(fields) - 1) :]
        return None
    if "classlabel" not in header.on:
        return None
    last = fields[-1]
    has_label = len(fields) > 1 and (label_of(last) in header.classes or "," not in last)
    label = label_of(fields.pop()) if has_label else None
    if label is None:
        if labelled:
            raise DatasetError(f"{place} has no label. End the line with a colon and the class.")
        return None
    known = header.classes.get(label) or header.classes.get(label.lower())
    # The tag has no way to list a name with a space, other than as its words.
    if labelled and header.classes and not known and not all(word in header.classes for word in label.split()):
        raise DatasetError(
            f"{place}: the label {quoted(label)} is not among those of @classLabel, "
            f"{format_names(dict.fromkeys(header.classes.values()), 12)}. Correct it, or add it there."
        )
    return known or label


def _read_values(place: str, field: str) -> np.ndarray:
    if "(" in field:
        raise DatasetError(f"{place} has (time,value) pairs. Write @timeStamps true in the header.")
    return parse_numbers([cell.strip() for cell in field.split(",")], ".")


def _read_pairs(place: str, fields: list[str], day_first: bool | None) -> tuple[np.ndarray, list[np.ndarray]]:
    """The times of all the readings, and the values of each channel."""
    stamps: list[str] = []
    columns = []
    for field in fields:
        pairs = [pair.rpartition(",") for pair in _PAIR.findall(field)]
        if not is_missing(rest := _PAIR.sub("", field).strip(", \t")):
            raise DatasetError(
                f"{place}: {quoted(rest)} is not a (time,value) pair. Write it as one, or write @timeStamps false."
            )
        stamps += [stamp.strip() for stamp, _, _ in pairs]
        columns.append(parse_numbers([value.strip() for _, _, value in pairs], "."))
    dated = stamps and looks_like_date(stamps[0])
    times = parse_dates(stamps, day_first) if dated else parse_numbers(stamps, ".")
    if np.isnan(times).any():
        raise DatasetError(f"{place} has a value with no time. Write each as (time,value).")
    check_times(times, place)
    return times if dated else exact_times(times, stamps), columns


def is_ucr(path: Path, start: str, expected: bool) -> bool:
    start, delimiter = _with_delimiter(start)
    rows = [row[:101] for _, row in islice(_rows("", start, delimiter), 20)]
    if not _has_no_header(rows):
        return False
    if expected:
        return True
    if path.suffix.lower() == ".ts" or any(is_fraction(row[0]) for row in rows):
        return False
    if ARCHIVE_NAME.fullmatch(path.stem):
        return True
    # YOLO's polygons also follow a class, but lie between 0 and 1 and are set apart by spaces.
    polygons = delimiter not in "\t," and all(_UNIT_RANGE.match(cell) for row in rows for cell in row[1:])
    return max(map(len, rows)) > _SHORTEST and not polygons


def _has_no_header(rows: list[list[str]]) -> bool:
    if not rows:
        return False
    label, *cells = rows[0]
    values = [cell for cell in cells if not is_absent(cell)]
    # One bad cell among many is for the reader to report.
    if not values or sum(map(looks_numeric, values)) < 0.9 * len(values):
        return False
    # Columns may be named by numbers, as in "label,1,2,3" or pandas' "0,1,2,3".
    if looks_numeric(label):
        return len(rows[0]) < 4 or rows[0] != [str(column) for column in range(len(rows[0]))]
    if label.lower() in ("", "label", "class", "target", "id", "name", "y") or looks_like_date(label):
        return False
    return not any(looks_numeric(row[0]) for row in rows[1:])


def _rows(name: str, text: str, delimiter: str, *, cells: int | None = None) -> Iterator[Row]:
    """The rows that hold anything, or only their first `cells`."""
    quotes = '"' in text
    for line, written in raw_rows(name, text, delimiter, quotes=quotes, max_columns=MAX_SERIES_LINE):
        if any(map(str.strip, written)) and not written[0].lstrip().startswith("#"):
            yield line, list(map(unquoted if quotes else str.strip, written[:cells]))


def _with_delimiter(text: str) -> tuple[str, str]:
    text, stated = strip_sep_line(text)
    lines = (line for _, line in numbered_lines("", text[: 2**20]) if line.strip(",;\t ") and line[0] != "#")
    return text, stated or _delimiter(next(lines, ""))


def _delimiter(line: str) -> str:
    """Commas come late, since they may be decimal ones, as in "1 0,5 0,7"."""
    if mark := next((mark for mark in "\t;|" if mark in line), None):
        return mark
    words = line.split()
    spaced = len(words) > 2 and all(word.count(",") <= 1 and word.strip(",") == word for word in words)
    return "," if "," in line and not spaced else " "


def read_ucr(path: Path, wanted: SeriesColumns) -> Dataset:
    name, file, labelled = printable(path), printable(path.name), wanted.labelled
    text, delimiter = _with_delimiter(read_series_text(path))
    mark = decimal_mark(cell for _, row in _rows(name, text[: 2**20], delimiter) for cell in row)
    firsts = _rows(name, text, delimiter, cells=1)
    fraction = next(((number, row[0]) for number, row in firsts if is_fraction(row[0])), None)
    if fraction and labelled:
        raise DatasetError(
            f"{name}, line {fraction[0]} starts with {quoted(fraction[1])}, which is not a class. "
            "Start each line with its label, a name or a whole number."
        )
    records: list[Record] = []
    for number, row in _rows(name, text, delimiter):
        place = f"{name}, line {number}"
        label = None if fraction else label_of(row.pop(0))
        if labelled and label is None:
            raise DatasetError(f"{place} has no label. Start the line with its class.")
        with naming_cells(place):
            if mark is None and (ambiguous := ambiguous_number(row, ",")):
                raise ambiguity(ambiguous)
            values = channel_values(parse_numbers(row, mark or "."), place)
        records.append(Record(Item(f"{file}#{len(records) + 1}", without_padding(values[:, None], place)), label or ""))
    if not records:
        raise DatasetError(f"{name} has no series. Write a label and the values of a series on each line.")
    notes = [] if labelled else [f"The first column of {name} is taken for {'values' if fraction else 'labels'}."]
    return Dataset(path, "UCR text", {"train": records}, notes, meta=ItemMeta(["0"]))
