"""Cut a text file of classes into names, values and colours, with a header or without."""

import re
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.syntax.rows import DELIMITERS, cut, first_rows, stated_delimiter
from foveal.data.layouts.masks.records import MAX_CLASSES
from foveal.data.layouts.places import Place
from foveal.data.layouts.values import shown
from foveal.errors import DatasetError
from foveal.text import printable

# Column names, without case or punctuation, the most telling first.
_NAME_COLUMNS = ("name", "names", "classname", "classnames", "labelname", "class", "classes", "label", "category")
_VALUE_COLUMNS = ("pixelvalue", "value", "id", "idx", "index", "classid", "labelid", "classindex")
_COLOUR_COLUMNS = (("r", "g", "b"), ("red", "green", "blue"), ("rgb",), ("color",), ("colour",), ("hex",))
_HEADER_ROWS = 20
_MOST_COLUMNS = 1000
_MORE_CELLS = "there are more cells than in the header. Put quotes around the name."
_LONGEST_LINE = 1100  # A longer one holds no valid name.

_GAP, _VALUE, _NAME = r"[\s,;:=|]++", r"(?P<value>-?\d++)", r"(?P<name>.*[^\s,;:=|])"
_COLOUR = r"[(\[\"]?(?P<colour>#[0-9a-fA-F]{6}|\d++[\s,;]++\d++[\s,;]++\d++)[)\]\"]?"
_FORMS = [
    re.compile(form)
    for form in (
        rf"(?P<name>[^:]++):{_COLOUR}:[^:]*+:?[^:]*+",  # CVAT's name:r,g,b:parts:actions.
        r"(?P<name>[^:]++):(?P<colour>[^:,]*+,[^:]*+):[^:]*+:[^:]*+",  # The same, with numbers such as 128.0.
        _GAP.join((_VALUE, _COLOUR, _NAME)),
        _GAP.join((_VALUE, _NAME, _COLOUR)),
        _GAP.join((_NAME, _VALUE, _COLOUR)),
        _GAP.join((_COLOUR, _NAME)),
        _GAP.join((_NAME, _COLOUR)),
        _GAP.join((_VALUE, _NAME)),
        _GAP.join((_NAME, _VALUE)),
    )
]


class Row(NamedTuple):
    line: int
    name: str
    value: str | None = None
    colour: str | None = None


def check_count(path: Path, count: int) -> None:
    if count > MAX_CLASSES + 2:  # One may be the void, and one a header.
        raise DatasetError(
            f"{printable(path)} lists {count:,} classes, over the limit of {MAX_CLASSES:,}. "
            "If it lists images, not classes, rename it."
        )


def read_rows(path: Path, text: str) -> list[Row]:
    text, stated = stated_delimiter(text)
    for delimiter in stated or DELIMITERS:
        if (rows := _under_header(path, text, delimiter)) is not None:
            return rows
    lines = [(number, line.strip().rstrip(",;").strip()) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line and not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    check_count(path, len(lines))
    if lines and path.suffix.lower() == ".csv":
        if len(lines) > 1 and (rows := _beside_remarks(path, text, stated)) is not None:
            return rows
        if _key(lines[0][1]) in _NAME_COLUMNS:
            lines = lines[1:]
    if len(lines) == 1 and not any(form.fullmatch(lines[0][1][:_LONGEST_LINE]) for form in _FORMS):
        return [Row(lines[0][0], _unquoted(name)) for name in re.split("[,;\t]", lines[0][1])]
    return _by_form(path, lines)


def _key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def _unquoted(name: str) -> str:
    name = name.strip()
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'" else name


def _under_header(path: Path, text: str, delimiter: str) -> list[Row] | None:
    for top, header in first_rows(text, delimiter, _HEADER_ROWS):  # noqa: B007
        keys = list(map(_key, header))
        name, value = _column(header, _NAME_COLUMNS), _column(header, _VALUE_COLUMNS)
        colour = next(([*map(keys.index, group)] for group in _COLOUR_COLUMNS if set(group) <= set(keys)), None)
        if name is not None and (value is not None or colour) and not header[0].startswith("# "):
            break
    else:
        return None
    found = []
    for line, cells in _below(path, text, delimiter, top, header):
        if name == len(header) - 1:  # The last column may hold the delimiter unquoted.
            cells[name:] = [delimiter.join(filter(None, cells[name:]))]
        elif colour == [len(header) - 1]:
            cells[colour[0] :] = [" ".join(cells[colour[0] :])]
        elif any(cells[len(header) :]):
            raise Place(path, line).error(_MORE_CELLS)
        cells += [""] * len(header)
        channels = " ".join(cells[column] for column in colour) if colour else None
        found.append(Row(line, cells[name], None if value is None else cells[value], channels))
    return found


def _beside_remarks(path: Path, text: str, stated: str | None) -> list[Row] | None:
    """Under a header that has a column of names and others, but none of values or colours."""
    for delimiter in stated or ",;\t":
        # Any rows above it are titles, of one cell.
        wide = (row for row in first_rows(text, delimiter, _HEADER_ROWS) if sum(map(bool, row[1])) > 1 or not row[1][0])
        top, header = next(wide, (0, []))
        if (name := _column(header, _NAME_COLUMNS)) is None or any(map(str.isdecimal, header)):
            continue
        rows = [(line, cells + [""] * len(header)) for line, cells in _below(path, text, delimiter, top, header)]
        for column, title in enumerate(header):
            numbers = [cells[column] for _, cells in rows]
            if column != name and any(map(str.isdecimal, numbers)) and numbers != list(map(str, range(len(rows)))):
                raise Place(path, top).error(
                    f"the column {shown(title)} has numbers. Call it id if the masks hold them, or remove it."
                )
        if long := next((line for line, cells in rows if any(cells[len(header) :])), None):
            raise Place(path, long).error(_MORE_CELLS)
        return [Row(line, cells[name]) for line, cells in rows]
    return None


def _column(header: list[str], names: tuple[str, ...]) -> int | None:
    keys = list(map(_key, header))
    return next((keys.index(key) for key in names if key in keys), None)


def _below(path: Path, text: str, delimiter: str, top: int, header: list[str]) -> list[tuple[int, list[str]]]:
    """The rows after the header on line `top`, without comments or its repeats."""
    rows = [
        (line, cells)
        for line, cells in cut(printable(path), text, delimiter, max_columns=_MOST_COLUMNS)
        if line > top and cells != header and not (cells[0].startswith("#") and not any(cells[1:]))
    ]
    check_count(path, len(rows))
    return rows


def _by_form(path: Path, lines: list[tuple[int, str]]) -> list[Row]:
    """The first form that most lines have must be that of all. With none, each line is a name."""
    if long := next((number for number, line in lines if len(line) > _LONGEST_LINE), None):
        raise Place(path, long).error(f"the line is over the limit of {_LONGEST_LINE:,} characters. Shorten it.")
    for form in _FORMS:
        found = {number: form.fullmatch(" ".join(line.split())) for number, line in lines}
        parts = {number: match.groupdict() for number, match in found.items() if match}
        if 2 * len(parts) <= len(lines):
            continue
        if form is _FORMS[-1] and not _ends_in_values(lines, parts):
            break
        if odd := next((number for number in found if number not in parts), None):
            example = next(line for number, line in lines if number in parts)
            raise Place(path, odd).error(
                f"it is not written like the others, such as {shown(example)}. Correct or remove it."
            )
        return [Row(n, _unquoted(part["name"]), part.get("value"), part.get("colour")) for n, part in parts.items()]
    return [Row(number, _unquoted(line)) for number, line in lines]


def _ends_in_values(lines: list[tuple[int, str]], parts: dict[int, dict[str, str]]) -> bool:
    """The numbers of "grade 1" and "grade 2" belong to the names."""
    if all(re.search(r"[\t,;:=|]\s*+-?\d++$", line) for number, line in lines if number in parts):
        return True
    return len({part["name"] for part in parts.values()}) == len(lines)
