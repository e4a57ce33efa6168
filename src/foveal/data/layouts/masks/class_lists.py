"""Files that name the classes of masks: plain lists, tables of values or colours, and JSON."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.delimited import DELIMITERS, alphanumeric, find_column, first_rows, parse_rows, strip_sep_line
from foveal.data.io.images.masks import MAX_MASK_VALUE
from foveal.data.io.structured import parse_json
from foveal.data.io.text import Place, read_text
from foveal.data.layouts.common import to_label, to_number
from foveal.data.layouts.masks.records import MAX_MASK_CLASSES, ClassList, ListedClass
from foveal.data.layouts.tree import Tree
from foveal.errors import DatasetError
from foveal.text import printable, quoted

# Column names, without case or punctuation, the most specific first.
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
MAX_FILE_BYTES = 2**20

# Those that state values or colours go before those that only give an order.
_FILE_NAMES = (
    *("id2label.json", "_classes.csv", "class_dict.csv", "class_dict_seg.csv", "label_class_dict.csv"),
    *("labelmap.txt", "label_colors.txt", "label_colours.txt", "objectinfo150.txt", "classes.csv", "classes.json"),
    *("classes.txt", "class_names.txt", "labels.txt"),
)
_NUMERAL = re.compile(r"[-+]?\d{1,9}(?:[.,]\d*)?(?:[eE][-+]?0?\d)?")  # Spreadsheets write 128.0 and 1.28E+02.
_JSON_EXAMPLE = '{"0": "background", "1": "road"}'


class _Row(NamedTuple):
    number: int  # Of its line, or of its entry in JSON.
    name: str
    value: str | None = None
    colour: str | None = None


def _check_count(path: Path, count: int) -> None:
    if count > MAX_MASK_CLASSES + 2:  # One may be the void, and one a header.
        raise DatasetError(
            f"{path} lists {count:,} classes, over the limit of {MAX_MASK_CLASSES:,}. "
            "If it lists images, not classes, rename it."
        )


def _text_rows(path: Path, text: str) -> list[_Row]:
    text, stated = strip_sep_line(text)
    for delimiter in stated or DELIMITERS:
        if (rows := _under_header(path, text, delimiter)) is not None:
            return rows
    lines = [(number, line.strip().rstrip(",;").strip()) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line and not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    _check_count(path, len(lines))
    if lines and path.suffix.lower() == ".csv":
        if len(lines) > 1 and (rows := _beside_remarks(path, text, stated)) is not None:
            return rows
        if alphanumeric(lines[0][1]) in _NAME_COLUMNS:
            lines = lines[1:]
    if len(lines) == 1 and not any(form.fullmatch(lines[0][1][:_LONGEST_LINE]) for form in _FORMS):
        return [_Row(lines[0][0], _unquoted(name)) for name in re.split("[,;\t]", lines[0][1])]
    return _by_form(path, lines)


def _unquoted(name: str) -> str:
    name = name.strip()
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] and name[0] in "\"'" else name


def _under_header(path: Path, text: str, delimiter: str) -> list[_Row] | None:
    for top, header in first_rows(text, delimiter, _HEADER_ROWS):  # noqa: B007
        keys = list(map(alphanumeric, header))
        name, value = find_column(header, _NAME_COLUMNS), find_column(header, _VALUE_COLUMNS)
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
        found.append(_Row(line, cells[name], None if value is None else cells[value], channels))
    return found


def _beside_remarks(path: Path, text: str, stated: str | None) -> list[_Row] | None:
    """Under a header that has a column of names and others, but none of values or colours."""
    for delimiter in stated or ",;\t":
        # Any rows above it are titles, of one cell.
        wide = (row for row in first_rows(text, delimiter, _HEADER_ROWS) if sum(map(bool, row[1])) > 1 or not row[1][0])
        top, header = next(wide, (0, []))
        if (name := find_column(header, _NAME_COLUMNS)) is None or any(map(str.isdecimal, header)):
            continue
        rows = [(line, cells + [""] * len(header)) for line, cells in _below(path, text, delimiter, top, header)]
        for column, title in enumerate(header):
            numbers = [cells[column] for _, cells in rows]
            if column != name and any(map(str.isdecimal, numbers)) and numbers != list(map(str, range(len(rows)))):
                raise Place(path, top).error(
                    f"the column {quoted(title)} has numbers. Call it id if the masks hold them, or remove it."
                )
        if long := next((line for line, cells in rows if any(cells[len(header) :])), None):
            raise Place(path, long).error(_MORE_CELLS)
        return [_Row(line, cells[name]) for line, cells in rows]
    return None


def _below(path: Path, text: str, delimiter: str, top: int, header: list[str]) -> list[tuple[int, list[str]]]:
    """The rows after the header on line `top`, without comments or its repeats."""
    rows = [
        (line, cells)
        for line, cells in parse_rows(printable(path), text, delimiter, max_columns=_MOST_COLUMNS)
        if line > top and cells != header and not (cells[0].startswith("#") and not any(cells[1:]))
    ]
    _check_count(path, len(rows))
    return rows


def _by_form(path: Path, lines: list[tuple[int, str]]) -> list[_Row]:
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
                f"it is not written like the others, such as {quoted(example)}. Correct or remove it."
            )
        return [_Row(n, _unquoted(part["name"]), part.get("value"), part.get("colour")) for n, part in parts.items()]
    return [_Row(number, _unquoted(line)) for number, line in lines]


def _ends_in_values(lines: list[tuple[int, str]], parts: dict[int, dict[str, str]]) -> bool:
    """The numbers of "grade 1" and "grade 2" belong to the names."""
    if all(re.search(r"[\t,;:=|]\s*+-?\d++$", line) for number, line in lines if number in parts):
        return True
    return len({part["name"] for part in parts.values()}) == len(lines)


def find_class_list(tree: Tree, root: Path, mask_folders: Iterable[Path], notes: list[str]) -> ClassList | None:
    """Looks beside the masks, and in every folder from there up to `root`."""
    near = (place for folder in dict.fromkeys(mask_folders) for place in (folder, *folder.parents))
    folders = [folder for folder in dict.fromkeys(near) if folder.is_relative_to(root)]
    files = [folder / name for folder in folders for name in tree[folder].others if name.lower() in _FILE_NAMES]
    files = sorted(filter(Path.is_file, files), key=lambda file: _FILE_NAMES.index(file.name.lower()))
    if not files:
        return None
    class_list = read_class_list(files[0])
    for other in files[1:]:
        if other.name.lower() != files[0].name.lower():
            notes.append(f"Took the classes from {files[0]}, not from {other}.")
        elif read_class_list(other).entries != class_list.entries:
            raise DatasetError(f"{files[0]} and {other} list different classes. Make them agree.")
    return class_list


def read_class_list(path: Path) -> ClassList:
    text = read_text(path, limit=MAX_FILE_BYTES)
    is_json = path.suffix.lower() == ".json"
    rows = _json_rows(path, text) if is_json else _text_rows(path, text)
    if rows and rows[0].name == "__ignore__" and rows[0].value is None:  # labelme gives this line no number.
        rows = rows[1:]
    if not rows:
        raise DatasetError(f"{path} lists no class. Write one name on each line, or remove the file.")
    _check_count(path, len(rows))
    entries = []
    places: dict[int, int] = {}
    for row in rows:
        entries.append(entry := _entry(row, place := Place(path, row.number, "entry" if is_json else "line")))
        if entry.value in places:
            raise place.error(
                f"the value {entry.value} is also on {place.unit} {places[entry.value]}. Give each class its own."
            )
        places[entry.value or 0] = row.number
    if is_json:  # Keys have no order, and are often sorted as text.
        entries.sort(key=lambda entry: entry.value or 0)
    if path.name.lower() == "objectinfo150.txt":  # ADE20K follows each name with its synonyms.
        entries = [entry._replace(name=re.split("[,;]", entry.name)[0]) for entry in entries if entry.value != 0]
        entries.insert(0, ListedClass("other objects", 0, void=True))
    return ClassList(printable(path), tuple(entries))


def _entry(row: _Row, place: Place) -> ListedClass:
    value = colour = None
    if row.value is not None:
        value = _whole(row.value, -MAX_MASK_VALUE, MAX_MASK_VALUE, "value", place)
    if row.colour is not None:
        if digits := re.fullmatch(r"#?([0-9a-fA-F]{6})", row.colour.strip()):
            colour = int(digits[1], 16)
        elif len(channels := re.findall(r"[^\s,;()\[\]]+", row.colour)) == 3:
            colour = int.from_bytes(bytes(_whole(channel, 0, 255, "colour's channel", place) for channel in channels))
        else:
            raise place.error(f"the colour is {quoted(row.colour)}. Write red, green and blue, such as 128 64 0.")
    return ListedClass(to_label(row.name, place), value, colour)


def _whole(text: str, low: int, high: int, what: str, place: Place) -> int:
    number = to_number(text, f"the {what}", place) if _NUMERAL.fullmatch(text.strip()) else math.nan
    if not (number.is_integer() and low <= number <= high):
        raise place.error(f"the {what} is {quoted(text)}. Write a whole number from 0 to {high:,}.")
    return int(number)


def _json_rows(path: Path, text: str) -> list[_Row]:
    data = parse_json(printable(path), text, _JSON_EXAMPLE, objects=tuple)  # A key may be given twice.
    if isinstance(data, tuple):
        data = dict(data).get("id2label", data)
    if isinstance(data, list | tuple):
        _check_count(path, len(data))
    if isinstance(data, list) and all(isinstance(name, str) for name in data):
        return [_Row(number, name) for number, name in enumerate(data, 1)]
    if not (isinstance(data, tuple) and all(isinstance(name, str) for _, name in data)):
        raise DatasetError(f"{path} is not a list of classes. It should read like {_JSON_EXAMPLE}")
    by_value = any(key.strip().isdecimal() for key, _ in data)
    return [_Row(number, *(pair[::-1] if by_value else pair)) for number, pair in enumerate(data, 1)]
