"""The .ts files of the UEA and UCR archives, as aeon and sktime write them: tags, then a series on each line."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.io.syntax.rows import MAX_COLUMNS
from foveal.data.io.tables.dates import looks_like_date, parse_dates
from foveal.data.io.tables.grid import is_missing
from foveal.data.io.tables.numbers import parse_numbers
from foveal.data.io.text import numbered_lines
from foveal.data.items import Item, Items, check_classes
from foveal.data.layouts.series.roles import Request
from foveal.data.layouts.series.values import (
    averaged,
    check_times,
    check_values,
    exact_times,
    label_of,
    lay_out,
    read_series_text,
    reading,
    single,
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


class _Header(NamedTuple):
    on: set[str]  # The switches that are true.
    classes: dict[str, str]  # By their lower-case spelling, since aeon ignores case.
    channels: int | None


def is_ts(path: Path, start: str, said: bool) -> bool:
    first = next((line for _, line in numbered_lines("", start) if not line.startswith(_COMMENTS)), "")
    return first.startswith("@") or path.suffix.lower() == ".ts" if said else bool(_TAG.match(first))


def read_ts(path: Path, request: Request) -> Items:
    name, labelled = printable(path), request.labelled
    numbered = numbered_lines(name, read_series_text(path))
    lines = ((f"{name}, line {number}", line) for number, line in numbered if not line.startswith(_COMMENTS))
    header = _read_header(name, lines, labelled)
    stamped = "timestamps" in header.on
    items: list[Item] = []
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
        with reading(place):
            if stamped:
                stamps, columns = _read_pairs(place, fields, request.day_first)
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
        values, met = lay_out(points, owners, np.concatenate([single(x, place) for x in columns]), (count, channels))
        repeats += met
        values = without_padding(values, place)
        times = None if times is None else times[: len(values)]
        items.append(Item(f"{file}#{len(items) + 1}", values, label, times=times))
    if not items:
        raise DatasetError(f"{name} has no series after @data. Add some, one on each line.")
    names = [str(channel) for channel in range(items[0].values.shape[1])]
    return Items(path, "series", ".ts", {"train": items}, averaged(name, repeats), names)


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
