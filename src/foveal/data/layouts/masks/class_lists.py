"""Files that name the classes of masks: plain lists, tables of values or colours, and JSON."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import compress, dropwhile
from pathlib import Path

from foveal.data.io.delimited import alphanumeric, find_column, strip_sep_line
from foveal.data.io.images.masks import MAX_MASK_VALUE
from foveal.data.io.structured import parse_json
from foveal.data.io.tables.read import open_table
from foveal.data.io.text import read_text
from foveal.data.layouts.fields import checking, to_label, to_number
from foveal.data.layouts.masks.records import MAX_MASK_CLASSES, ClassList, ListedClass
from foveal.data.layouts.tree import Tree
from foveal.errors import DatasetError
from foveal.text import printable, quoted

MAX_FILE_BYTES = 2**20

# Those that state values or colours go before those that only give an order.
_FILE_NAMES = (
    *("id2label.json", "_classes.csv", "class_dict.csv", "class_dict_seg.csv", "label_class_dict.csv"),
    *("labelmap.txt", "label_colors.txt", "label_colours.txt", "objectinfo150.txt", "classes.csv", "classes.json"),
    *("classes.txt", "class_names.txt", "labels.txt"),
)
# Column names, without case or punctuation, the most specific first.
_NAME_COLUMNS = ("name", "names", "classname", "classnames", "labelname", "class", "classes", "label", "category")
_VALUE_COLUMNS = ("pixelvalue", "value", "id", "idx", "index", "classid", "labelid", "classindex")
_COLOUR_COLUMNS = (("r", "g", "b"), ("red", "green", "blue"), ("rgb",), ("color",), ("colour",), ("hex",))
_COLUMNS = (*_NAME_COLUMNS, *_VALUE_COLUMNS, *(name for group in _COLOUR_COLUMNS for name in group))
_LONGEST_LINE = 1100  # A longer one holds no valid name, and would take the patterns too long.

_GAP, _VALUE, _NAME = r"[\s,;:=|]++", r"(?P<value>-?\d++)", r"(?P<name>.*[^\s,;:=|])"
_COLOUR = r"[(\[\"]?(?P<colour>#[0-9a-fA-F]{6}|\d++[\s,;]++\d++[\s,;]++\d++)[)\]\"]?"
_FORMS = (
    rf"(?P<name>[^:]++):{_COLOUR}:[^:]*+:?[^:]*+",  # CVAT's name:r,g,b:parts:actions.
    r"(?P<name>[^:]++):(?P<colour>[^:,]*+,[^:]*+):[^:]*+:[^:]*+",  # The same, with numbers such as 128.0.
    *map(_GAP.join, ((_VALUE, _COLOUR, _NAME), (_VALUE, _NAME, _COLOUR), (_NAME, _VALUE, _COLOUR))),
    *map(_GAP.join, ((_COLOUR, _NAME), (_NAME, _COLOUR), (_VALUE, _NAME), (_NAME, _VALUE))),
)
_JSON_EXAMPLE = '{"0": "background", "1": "road"}'


def find_class_list(tree: Tree, root: Path, mask_folders: Iterable[Path], notes: list[str]) -> ClassList | None:
    """Looks beside the masks, and in every folder from there up to `root`."""
    near = (place for folder in dict.fromkeys(mask_folders) for place in (folder, *folder.parents))
    folders = [folder for folder in dict.fromkeys(near) if folder.is_relative_to(root)]
    files = [folder / name for folder in folders for name in tree[folder].others if name.lower() in _FILE_NAMES]
    if not (files := sorted(filter(Path.is_file, files), key=lambda file: _FILE_NAMES.index(file.name.lower()))):
        return None
    class_list = read_class_list(files[0])
    for other in files[1:]:
        if other.name.lower() != files[0].name.lower():
            notes.append(f"Took the classes from {files[0]}, not from {other}.")
        elif read_class_list(other).entries != class_list.entries:
            raise DatasetError(f"{files[0]} and {other} list different classes. Make them agree.")
    return class_list


def read_class_list(path: Path) -> ClassList:
    text, is_json = read_text(path, limit=MAX_FILE_BYTES), path.suffix.lower() == ".json"
    with checking(path, _JSON_EXAMPLE if is_json else "road, 1 road or road 128 64 128, with a class on each line."):
        if not text.strip():
            raise ValueError("it lists no class")
        entries = _from_json(path, text) if is_json else _from_table(path)
        entries = _from_lines(text) if entries is None else entries
        if entries[:1] == [ListedClass("__ignore__")]:  # LabelMe gives this line no number.
            del entries[0]
        if not 0 < len(entries) <= MAX_MASK_CLASSES + 1:  # One may be the void.
            raise ValueError(
                f"it lists {len(entries):,} classes, and may have from 1 to the limit of {MAX_MASK_CLASSES:,}"
            )
        value, uses = Counter(entry.value for entry in entries).most_common(1)[0]
        if value is not None and uses > 1:
            raise ValueError(f"{uses} classes have the value {value}")
    if path.name.lower() == "objectinfo150.txt":  # ADE20K follows each name with its synonyms.
        entries = [entry._replace(name=re.split("[,;]", entry.name)[0]) for entry in entries if entry.value != 0]
        entries.insert(0, ListedClass("other objects", 0, void=True))
    return ClassList(printable(path), tuple(entries))


def _entry(name: str, value: str | None = None, colour: str | None = None) -> ListedClass:
    number = None if value is None else _whole(value, -MAX_MASK_VALUE, MAX_MASK_VALUE)
    if colour is None:
        return ListedClass(to_label(name), number)
    if digits := re.fullmatch(r"#?([0-9a-fA-F]{6})", colour.strip()):
        return ListedClass(to_label(name), number, int(digits[1], 16))
    if len(channels := re.findall(r"[^\s,;()\[\]]+", colour)) != 3:
        raise ValueError(f"the colour {quoted(colour)} is not red, green and blue")
    return ListedClass(to_label(name), number, int.from_bytes(bytes(_whole(text, 0, 255) for text in channels)))


def _whole(text: str, low: int, high: int) -> int:
    if not ((number := to_number(text)).is_integer() and low <= number <= high):
        raise ValueError(f"{quoted(text)} is not a whole number from 0 to {high:,}")
    return int(number)


def _from_json(path: Path, text: str) -> list[ListedClass]:
    data = parse_json(printable(path), text, _JSON_EXAMPLE, objects=tuple)  # A key may be given twice.
    data = dict(data).get("id2label", data) if isinstance(data, tuple) else data
    if isinstance(data, list):
        return list(map(_entry, data))
    by_value = any(key.strip().isdecimal() for key, _ in data)
    # Keys have no order, and are often sorted as text.
    return sorted((_entry(*(pair[::-1] if by_value else pair)) for pair in data), key=lambda entry: entry.value or 0)


def _from_table(path: Path) -> list[ListedClass] | None:
    """None unless a header names the column of names. Outside a CSV file, also one of values or colours."""
    grid = open_table(path, _COLUMNS, top=True)
    # A class may be called "label" too, so of the rows that look most like a header, it is the first.
    top = [*grid.titles, grid.header, *(cells for _, cells in grid.rows)]
    at, header = max(enumerate(top[:20]), key=lambda x: (len({*map(alphanumeric, x[1])} & {*_COLUMNS}), len(x[1])))
    name, value, keys = (
        find_column(header, _NAME_COLUMNS),
        find_column(header, _VALUE_COLUMNS),
        [*map(alphanumeric, header)],
    )
    colour = next(([*map(keys.index, group)] for group in _COLOUR_COLUMNS if set(group) <= set(keys)), [])
    if name is None or header[0].startswith("# ") or any(map(str.isdecimal, header)):
        return None
    is_plain, is_data = value is None and not colour, len(top) == 1 or (len(header) == 1 and at > 0)
    is_csv = path.suffix.lower() == ".csv"
    if is_csv and len(top) == 1 and keys[0] in _COLUMNS:
        return []  # A header alone, and not a line of names.
    if is_plain and (not is_csv or grid.delimiter == " " or is_data):
        return None
    grid = open_table(path, _COLUMNS)
    rows = [cells for cells in [*grid.titles, grid.header, *(cells for _, cells in grid.rows)][at:] if cells != header]
    rows = [cells + [""] * (len(header) - len(cells)) for cells in rows if cells[0][:1] != "#" or any(cells[1:])]
    if not is_plain and len(rows) > 2 and alphanumeric(rows[-1][name]) == "total":  # A spreadsheet's sums.
        del rows[-1]
    last = len(header) - 1
    for cells in rows:
        if last in (name, *colour[-1:]):  # It may hold the delimiter unquoted.
            cells[last:] = [(grid.delimiter or " ").join(filter(None, cells[last:]))]
        elif any(cells[last + 1 :]):
            raise ValueError(f"the row of {quoted(cells[name])} has more cells than the header")
    for column, title in enumerate(header if is_plain else ()):
        numbers = [cells[column] for cells in rows]
        if column != name and any(map(str.isdecimal, numbers)) and numbers != list(map(str, range(len(rows)))):
            raise DatasetError(f"{path}: the column {quoted(title)} has numbers. Call it id if the masks hold them.")
    return [
        _entry(x[name], None if value is None else x[value], " ".join(x[c] for c in colour) if colour else None)
        for x in rows
    ]


def _from_lines(text: str) -> list[ListedClass]:
    """The first form that most lines have must be that of all. With none, each line is a name."""
    lines = [line.strip().rstrip(",;").strip() for line in strip_sep_line(text)[0].split("\n")]
    lines = [line for line in lines if line and not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    if lines and re.fullmatch(_FORMS[0], lines[-1][:_LONGEST_LINE]):  # CVAT's colons set a class apart from a title.
        lines = list(dropwhile(lambda line: " " in line and line.count(":") < 2 and line.count(",") < 2, lines))
    if len(lines) == 1 and not any(re.fullmatch(form, lines[0][:_LONGEST_LINE]) for form in _FORMS):
        return [_entry(_unquoted(name)) for name in re.split("[,;\t]", lines[0])]
    if any(len(line) > _LONGEST_LINE for line in lines):
        raise ValueError(f"a line is over the limit of {_LONGEST_LINE:,} characters")
    for form in _FORMS:
        matches = [re.fullmatch(form, " ".join(line.split())) for line in lines]
        if 2 * len(found := [match.groupdict() for match in matches if match]) <= len(lines):
            continue
        # The numbers of "grade 1" and "grade 2" belong to the names.
        is_apart = all(re.search(r"[\t,;:=|]\s*+-?\d++$", line) for line in compress(lines, matches))
        if form == _FORMS[-1] and not is_apart and len({parts["name"] for parts in found}) < len(lines):
            break
        if None in matches:
            raise ValueError(f"{quoted(lines[matches.index(None)])} is not written like the others")
        return [_entry(_unquoted(parts["name"]), parts.get("value"), parts.get("colour")) for parts in found]
    return [_entry(_unquoted(line)) for line in lines]


def _unquoted(name: str) -> str:
    return re.sub(r"""^(["'])(.*)\1$""", r"\2", name.strip())
