"""Files that name the classes: plain lists, tables of values or colours, and JSON."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from foveal.data.io.syntax.jsons import parse_json
from foveal.data.io.text import read_text
from foveal.data.layouts.masks.class_rows import Row, check_count, read_rows
from foveal.data.layouts.masks.decoding import MAX_VALUE
from foveal.data.layouts.masks.records import ClassList, Entry
from foveal.data.layouts.places import Place
from foveal.data.layouts.tree import Tree
from foveal.data.layouts.values import shown, to_label, to_number
from foveal.errors import DatasetError
from foveal.text import printable

MAX_FILE_BYTES = 2**20

# Those that state values or colours go before those that only give an order.
_FILE_NAMES = (
    *("id2label.json", "_classes.csv", "class_dict.csv", "class_dict_seg.csv", "label_class_dict.csv"),
    *("labelmap.txt", "label_colors.txt", "label_colours.txt", "objectinfo150.txt", "classes.csv", "classes.json"),
    *("classes.txt", "class_names.txt", "labels.txt"),
)
_NUMERAL = re.compile(r"[-+]?\d{1,9}(?:[.,]\d*)?(?:[eE][-+]?0?\d)?")  # Spreadsheets write 128.0 and 1.28E+02.
_JSON_EXAMPLE = '{"0": "background", "1": "road"}'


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
            raise DatasetError(f"{printable(files[0])} and {printable(other)} list different classes. Make them agree.")
    return class_list


def read_class_list(path: Path) -> ClassList:
    text = read_text(path, limit=MAX_FILE_BYTES)
    rows = _json_rows(path, text) if path.suffix.lower() == ".json" else read_rows(path, text)
    if rows and rows[0].name == "__ignore__" and rows[0].value is None:  # labelme gives this line no number.
        rows = rows[1:]
    if not rows:
        raise DatasetError(f"{printable(path)} lists no class. Write one name on each line, or remove the file.")
    check_count(path, len(rows))
    entries = [_entry(row, Place(path, row.line)) for row in rows]
    lines: dict[int, int] = {}
    for row, entry in zip(rows, entries, strict=True):
        if entry.value is not None and entry.value in lines:
            raise Place(path, row.line).error(
                f"the value {entry.value} is also on line {lines[entry.value]}. Give each class its own."
            )
        lines[entry.value or 0] = row.line
    if path.suffix.lower() == ".json":  # Keys have no order, and are often sorted as text.
        entries.sort(key=lambda entry: entry.value or 0)
    if path.name.lower() == "objectinfo150.txt":  # ADE20K follows each name with its synonyms.
        entries = [entry._replace(name=re.split("[,;]", entry.name)[0]) for entry in entries if entry.value != 0]
        entries.insert(0, Entry("other objects", 0, void=True))
    return ClassList(printable(path), tuple(entries))


def _entry(row: Row, place: Place) -> Entry:
    value = colour = None
    if row.value is not None:
        value = _whole(row.value, -MAX_VALUE, MAX_VALUE, "value", place)
    if row.colour is not None:
        if digits := re.fullmatch(r"#?([0-9a-fA-F]{6})", row.colour.strip()):
            colour = int(digits[1], 16)
        elif len(channels := re.findall(r"[^\s,;()\[\]]+", row.colour)) == 3:
            colour = int.from_bytes(bytes(_whole(channel, 0, 255, "colour's channel", place) for channel in channels))
        else:
            raise place.error(f"the colour is {shown(row.colour)}. Write red, green and blue, such as 128 64 0.")
    return Entry(to_label(row.name, place), value, colour)


def _whole(text: str, low: int, high: int, what: str, place: Place) -> int:
    number = to_number(text, f"the {what}", place) if _NUMERAL.fullmatch(text.strip()) else math.nan
    if not (number.is_integer() and low <= number <= high):
        raise place.error(f"the {what} is {shown(text)}. Write a whole number from 0 to {high:,}.")
    return int(number)


def _json_rows(path: Path, text: str) -> list[Row]:
    data = parse_json(printable(path), text, _JSON_EXAMPLE, objects=tuple)  # A key may be given twice.
    if isinstance(data, tuple):
        data = dict(data).get("id2label", data)
    if isinstance(data, list | tuple):
        check_count(path, len(data))
    if isinstance(data, list) and all(isinstance(name, str) for name in data):
        return [Row(_line_of(name, text), name) for name in data]
    if not (isinstance(data, tuple) and all(isinstance(name, str) for _, name in data)):
        raise DatasetError(f"{printable(path)} is not a list of classes. It should read like {_JSON_EXAMPLE}")
    if not any(key.strip().isdecimal() for key, _ in data):
        return [Row(_line_of(name, text), name, value) for name, value in data]
    return [Row(_line_of(value, text), name, value) for value, name in data]


def _line_of(key: str, text: str) -> int:
    return text.count("\n", 0, max(0, text.find(f'"{key}"'))) + 1
