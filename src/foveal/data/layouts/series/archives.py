"""The files of the UEA and UCR archives, with a series on each line.

A .ts file, as aeon and sktime write it, starts with tags. Each line of UCR text has a label and one channel.
"""

import re
from collections.abc import Iterator
from itertools import chain, dropwhile, islice
from pathlib import Path

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.io.delimited import MAX_COLUMNS, Row, parse_rows, strip_sep_line, until_error
from foveal.data.io.tables.dates import looks_like_date, parse_dates
from foveal.data.io.tables.grid import BadCell, check_size, filled, is_absent, is_missing, naming
from foveal.data.io.tables.numbers import (
    ambiguity,
    decimal_mark,
    is_ambiguous,
    is_fraction,
    looks_numeric,
    parse_numbers,
)
from foveal.data.io.tables.read import numeric_delimiter
from foveal.data.io.text import check_line_length, numbered_lines, read_text
from foveal.data.items import Item, ItemMeta, check_classes
from foveal.data.layouts.series.roles import SeriesColumns
from foveal.data.layouts.series.values import (
    channel_values,
    check_values,
    exact_times,
    label_of,
    note_averaged,
    to_grid,
    without_padding,
)
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable, quoted

MAX_LINE = 16 * 2**20  # Characters.

_COMMENTS = ("#", "%")
_TAG = re.compile(
    r"@(problemname|timestamps|missing|univariate|dimensions?|equallength|serieslength|(class|target)label|data)(\s|$)",
    re.IGNORECASE,
)
_PAIR = re.compile(r"\(([^()]*)\)")
_BETWEEN_CHANNELS = re.compile(r":(?![^():]*(?::[^():]*){0,3}\))")  # Not the colons of a time of day in brackets.
ARCHIVE_NAME = re.compile(r".+_(TRAIN|TEST|VAL)")

_UNIT_RANGE = re.compile(r"0\b|1\.?0*$")
_MOST_TITLES = 5
_SHORTEST = 12  # A row of a point cloud, with colours, normals and a part, or of a box has fewer numbers.


def _read_text(path: Path) -> str:
    check_line_length(name := printable(path), text := read_text(path), MAX_LINE)
    check_size(name, rows=text.count("\n") - 1)
    return text


def is_ts(path: Path, start: str, expected: bool) -> bool:
    first = next((line for _, line in numbered_lines("", start) if not line.startswith(_COMMENTS)), "")
    return first.startswith("@") or path.suffix.lower() == ".ts" if expected else bool(_TAG.match(first))


def read_ts(path: Path, wanted: SeriesColumns) -> Dataset:
    name, file = printable(path), printable(path.name)
    lines = (row for row in numbered_lines(name, _read_text(path)) if not row[1].startswith(_COMMENTS))
    tags = _read_tags(name, lines)
    on = {tag for tag, words in tags.items() if words and words[0].lower() == "true"}
    if wanted.labelled and ("targetlabel" in on or "classlabel" not in on):
        raise DatasetError(f"{name} has no labels of classes, and series can only be classified. Add @classLabel true.")
    check_classes(name, len(tags["classlabel"]) - 1)
    listed = list(filter(None, map(label_of, tags["classlabel"][1:])))
    classes = {label.lower(): label for label in listed} | {label: label for label in listed}  # aeon ignores case.
    stated = "".join(tags.get("dimensions") or tags.get("dimension") or ["1"] * ("univariate" in on))
    channels = int(stated) if re.fullmatch(r"[0-9]{1,9}", stated) else 0
    records: list[Record] = []
    length, size, repeats = 0, 0, 0
    for number, line in lines:
        fields = (
            _BETWEEN_CHANNELS.split(line, MAX_COLUMNS + 1) if "timestamps" in on else line.split(":", MAX_COLUMNS + 1)
        )
        with naming(place := f"{name}, line {number}"):
            if len(fields) > MAX_COLUMNS + 1:
                raise BadCell(f"it is over the limit of {MAX_COLUMNS:,} channels. Put a comma between values.")
            if "targetlabel" in on:
                del fields[max(1, len(fields) - 1) :]
            label = (
                _take_label(fields, classes, wanted.labelled) if "classlabel" in on and "targetlabel" not in on else ""
            )
            if len(fields) != (channels := channels or len(fields)):
                raise BadCell(
                    f"it has {counted(len(fields), 'channel')}, but the file has {channels}. "
                    "Put a colon between channels and one before the label, and check @dimensions."
                )
            if "timestamps" in on:
                stamps, columns = _read_pairs(place, fields, wanted.day_first)
                times, points = np.unique(stamps, return_inverse=True)
            elif "(" in fields[0]:
                raise BadCell("it has (time,value) pairs. Write @timeStamps true in the header.")
            else:
                columns = [parse_numbers(field.split(",")) for field in fields]
                times, points = None, np.concatenate([np.arange(len(column)) for column in columns])
            count = int(points.max(initial=0)) + 1
            if count != (length := length or count) and "equallength" in on and times is None:
                raise BadCell(
                    f"it has {count:,} time points, not {length:,}. Complete it, or write @equalLength false."
                )
        check_values(name, size := size + count * channels)
        owners = np.repeat(np.arange(channels), list(map(len, columns)))
        readings = np.concatenate([channel_values(column, place) for column in columns])
        values, duplicates = to_grid(points, owners, readings, (count, channels))
        values, repeats = without_padding(values, place), repeats + duplicates
        item = Item(f"{file}#{len(records) + 1}", values, None if times is None else times[: len(values)])
        records.append(Record(item, label))
    if not records:
        raise DatasetError(f"{name} has no series after @data. Add some, one on each line.")
    meta = ItemMeta([str(channel) for channel in range(channels)])
    return Dataset(path, ".ts", {"train": records}, note_averaged(name, repeats), meta=meta)


def _read_tags(name: str, lines: Iterator[tuple[int, str]]) -> dict[str, list[str]]:
    """The words after each tag, up to @data."""
    tags = {"classlabel": ["true"]}
    for _, line in lines:
        tag, *words = line.split()
        if tag.lower() == "@data" and not words:
            return tags
        if tag.lower() in ("@relation", "@attribute"):
            raise DatasetError(f"{name} is an ARFF file. Give the .ts form of the data, which the archive also has.")
        if not tag.startswith("@") or tag.lower() == "@data":
            break
        tags[tag[1:].lower()] = words
    raise DatasetError(
        f"{name} has no line @data under its tags. A .ts file has tags such as @classLabel true a b, then @data, and "
        "then a series on each line."
    )


def _take_label(fields: list[str], classes: dict[str, str], labelled: bool) -> str:
    """Remove the label from the end of the fields."""
    has_label = len(fields) > 1 and (label_of(fields[-1]) in classes or "," not in fields[-1])
    label = (label_of(fields.pop()) if has_label else None) or ""
    known = classes.get(label) or classes.get(label.lower())
    if labelled and not label:
        raise BadCell("it has no label. End the line with a colon and the class.")
    # The tag has no way to list a name with a space, other than as its words.
    if labelled and classes and not known and not all(word in classes for word in label.split()):
        listed = format_names(dict.fromkeys(classes.values()), 12)
        raise BadCell(f"the label {quoted(label)} is not among those of @classLabel, {listed}. Correct it, or add it.")
    return known or label


def _read_pairs(place: str, fields: list[str], day_first: bool | None) -> tuple[np.ndarray, list[np.ndarray]]:
    """The times of all the readings, and the values of each channel."""
    pairs = [[pair.rpartition(",") for pair in _PAIR.findall(field)] for field in fields]
    stamps = [stamp.strip() for channel in pairs for stamp, _, _ in channel]
    times = parse_dates(stamps, day_first) if stamps and looks_like_date(stamps[0]) else parse_numbers(stamps)
    if np.isnan(times).any() or not all(is_missing(_PAIR.sub("", field).strip(", \t")) for field in fields):
        raise BadCell("it has a value with no time. Write each as (time,value), or write @timeStamps false.")
    return exact_times(times, lambda: stamps, place), [parse_numbers([pair[2] for pair in own]) for own in pairs]


def is_ucr(path: Path, start: str, expected: bool) -> bool:
    start, delimiter = _with_delimiter(start)
    rows = [row[:101] for _, row in islice(until_error(_rows("", start, delimiter)), 20)]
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


def _rows(name: str, text: str, delimiter: str) -> Iterator[Row]:
    rows = (row for row in parse_rows(name, text, delimiter, max_columns=MAX_LINE) if not row[1][0].startswith("#"))
    top = list(islice(rows, _MOST_TITLES + 1))
    width = max((len(filled(cells)) for _, cells in top), default=0)
    yield from chain(dropwhile(lambda row: _is_title(filled(row[1]), width), top), rows)


def _is_title(cells: list[str], width: int) -> bool:
    """Mostly words, and far narrower than the series, unlike a header."""
    return 2 * len(cells) < width and 2 * sum(looks_numeric(cell) or is_absent(cell) for cell in cells) < len(cells)


def _with_delimiter(text: str) -> tuple[str, str]:
    text, stated = strip_sep_line(text)
    return text, stated or numeric_delimiter(text)


def read_ucr(path: Path, wanted: SeriesColumns) -> Dataset:
    name, file = printable(path), printable(path.name)
    text, delimiter = _with_delimiter(_read_text(path))
    mark = decimal_mark(cell for _, row in until_error(_rows(name, text[: 2**20], delimiter)) for cell in row)
    # Series that come for prediction may have no labels, which shows in a first value that is not whole.
    bare = not wanted.labelled and any(is_fraction(row[0]) for _, row in _rows(name, text, delimiter))
    records: list[Record] = []
    for number, row in _rows(name, text, delimiter):
        with naming(place := f"{name}, line {number}"):
            first = "" if bare else row.pop(0)
            if wanted.labelled and (is_fraction(first) or not label_of(first)):
                raise BadCell(
                    f"{quoted(first)} is not a class. Start the line with its label, a name or a whole number."
                )
            if mark is None and (unclear := next((cell for cell in row if "," in cell and is_ambiguous(cell)), None)):
                raise ambiguity(unclear)
            values = without_padding(channel_values(parse_numbers(row, mark or "."), place)[:, None], place)
        records.append(Record(Item(f"{file}#{len(records) + 1}", values), label_of(first) or ""))
    if not records:
        raise DatasetError(f"{name} has no series. Write a label and the values of a series on each line.")
    notes = [] if wanted.labelled else [f"The first column of {name} is taken for {'values' if bare else 'labels'}."]
    return Dataset(path, "UCR text", {"train": records}, notes, meta=ItemMeta(["0"]))
