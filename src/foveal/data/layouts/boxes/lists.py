"""A CSV file with a row for each box."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.io.text import sample_bytes
from foveal.data.layouts.boxes.annotations import MAX_BOXES, TOO_MANY_BOXES, Annotation, RawBox, Source, to_category
from foveal.data.layouts.boxes.search import MAX_CANDIDATES, BoxTree, split_below
from foveal.data.layouts.common import add_note, as_whole, to_label, to_number, to_size
from foveal.data.layouts.image_lists import LABEL_COLUMNS, Finder, ImageList, ListRow, list_role, read_image_list
from foveal.data.layouts.splits import one_file_per_split
from foveal.data.split_names import is_conventional, split_in
from foveal.errors import DatasetError

LIST = "a list of boxes"
LIST_SUFFIXES = (".csv", ".tsv")

# Column names, without case or punctuation. Each may follow "bbox" or "box".
_CORNERS = (
    "xmin ymin xmax ymax",
    "x1 y1 x2 y2",
    "x0 y0 x1 y1",
    "left top right bottom",
    "xtl ytl xbr ybr",
    "minx miny maxx maxy",
)
_POINTS = {
    **dict.fromkeys(("xmin ymin", "left top", "x1 y1"), "corner"),
    **dict.fromkeys(
        ("xcenter ycenter", "centerx centery", "xcentre ycentre", "centrex centrey", "cx cy", "xc yc"), "centre"
    ),
    "x y": "point",
}
_FORMS = {
    **dict.fromkeys(_CORNERS, "corners"),
    **{f"{point} {size}": form for size in ("w h", "width height") for point, form in _POINTS.items()},
}
_ID_COLUMNS = ("categoryid", "classid", "labelid")
_MISSING = ("", "nan", "na", "null", "none")
_NAME_THEM = (
    "Give the box four columns, named xmin, ymin, xmax and ymax; left, top, width and height; or cx, cy, w and h."
)


class _Columns(NamedTuple):
    box: list[int]  # Four, or one that holds all four numbers.
    form: str  # corners; corner, centre or point, each with a size; or unnamed.


def _box_columns(table: ImageList) -> _Columns | None:
    if not table.header:  # As keras-retinanet has them: path, x1, y1, x2, y2, class.
        cells = max((row.cells for row in table.rows[:MAX_CANDIDATES]), key=len)
        fits = table.image == 0 and len(cells) == 6 and all(re.fullmatch(r"-?\d+(?:[.,]\d+)?", x) for x in cells[1:5])
        return _Columns([1, 2, 3, 4], "unnamed") if fits else None
    keys = table.header.keys
    for prefix in ("bbox", "box", ""):
        for names, form in _FORMS.items():
            if set(wanted := [prefix + name for name in names.split()]) <= set(keys):
                # Further points make it a polygon or a set of landmarks.
                return None if f"{prefix}x3" in keys else _Columns(list(map(keys.index, wanted)), form)
    return _Columns([keys.index("bbox")], "unnamed") if "bbox" in keys else None


def has_listed_boxes(file: Path) -> bool:
    """Only a file whose start suggests boxes is read."""
    named = rb"(?i)x[\W_]?(?:min|1|tl|c)|min[\W_]?x|left|cx|cent|bbox|(?<![a-z])x(?![a-z])"
    if not re.search(named + rb'|\.[a-z]{3,4}"?(?:\W+[\d.]+){4}', sample_bytes(file)):
        return False
    try:
        return bool((table := read_image_list(file)) and table.rows and _box_columns(table))
    except DatasetError:  # The reader of lists of labels says what is wrong with it.
        return False


def list_files(tree: BoxTree, root: Path, files: list[Path]) -> Source:
    return Source(LIST, files[0], partial(_read_files, tree, root, files))


def find_lists(tree: BoxTree, root: Path, *, certain: bool) -> Source | None:
    files = [file for folder in tree.walk(root) for file in tree.files(folder, *LIST_SUFFIXES)[:MAX_CANDIDATES]]
    if not (files := list(filter(has_listed_boxes, files))):
        return None
    # Beside class folders, a list of boxes is an extra unless it is named as the list of the data.
    homes = [root, *(child for child in tree.children(root) if split_in(child.name))]
    in_classes = any(
        sum(bool(tree[x].images) for x in tree.children(home) if not is_conventional(x.name)) > 1 for home in homes
    )
    return list_files(tree, root, files)._replace(boxed=not in_classes or any(map(list_role, files)))


def _read_files(tree: BoxTree, root: Path, files: list[Path], notes: list[str]) -> Iterator[Annotation]:
    named = ((split_below(root, file.parent) or split_in(file.stem, loosely=len(files) > 1), file) for file in files)
    listed = set()
    for split, file in one_file_per_split(root, named, "lists of boxes", notes).items():
        for annotation in _read_file(tree, file, split, notes):
            listed.add(annotation.image)
            yield annotation
    homes = sorted(folder for folder in {image.parent for image in listed} if folder.is_dir())
    bare = [image.name for folder in homes for image in tree.images(folder) if image not in listed]
    add_note(notes, "Left out", bare, "image", "with no row (one with an empty box makes it background)")


def _read_file(tree: BoxTree, file: Path, own: str | None, notes: list[str]) -> Iterator[Annotation]:
    if not ((table := read_image_list(file)) and (columns := _box_columns(table))):
        raise DatasetError(f"{file} is not a list of images and their boxes. Add a column of file names. {_NAME_THEM}")
    header, values = table.header or ListRow(0, []), {row.line: _values(table, row, columns) for row in table.rows}
    if (angle := header.column_named(("angle", "rotation", "theta"))) is not None:
        for row in table.rows:
            if values[row.line] and to_number(row.cell(angle) or 0, "the angle", table.place(row)):
                raise table.place(row).error(
                    "the box is rotated, by an angle whose unit and centre are not known. Give the upright "
                    "box around it."
                )
    numbers = np.array([box for box in values.values() if box]).reshape(-1, 4)
    normalised = bool(len(numbers) and numbers.max() <= 1.5 and (numbers % 1).any())
    # 1.500 is a fraction of a pixel only where other numbers have as many decimals.
    cells = [cell for row in table.rows for cell in map(row.cell, columns.box)]
    grouped = [cell for cell in cells if re.fullmatch(r"[1-9]\.\d{3}", cell)]
    if grouped and not normalised and not any(re.fullmatch(r"(?:0|\d{2,})\.\d{3}|.*\.\d{4,}", cell) for cell in cells):
        raise DatasetError(f"{file} has {grouped[0]}, whose point may separate thousands. Write numbers without those.")
    corners = iter(_corners(table, numbers, columns.form, normalised).tolist())

    def column(*names: str) -> int | None:
        return None if (found := header.column_named(names)) in (table.image, *columns.box) else found

    label = (
        column(*(x for x in LABEL_COLUMNS if x not in _ID_COLUMNS), "categoryname", "name", "type", *_ID_COLUMNS)
        if table.header
        else 5
    )
    if label is None:
        notes.append(f"{file.name} has no column named class or label, so every box is an object.")
    category, width, height = (
        column(*_ID_COLUMNS),
        column("imagewidth", "imgwidth", "width"),
        column("imageheight", "imgheight", "height"),
    )
    near = tree.children(file.parent)[:MAX_CANDIDATES]
    also = [folder for folder in near if not is_conventional(folder.name) and folder.name in file.stem]
    finders: dict[str, Finder] = {}
    annotations: dict[tuple[str, Path], Annotation] = {}
    paths: dict[tuple[str, str], Path] = {}
    for row, name, split in table.entries(table.split_column([])):
        place = table.place(row)
        split = split or own or split_in(name.replace("\\", "/").partition("/")[0]) or "train"
        if split not in finders:
            finders[split] = Finder(file, split, [*tree.image_folders(file.parent, split), *also])
        if (split, name) not in paths:
            paths[split, name] = finders[split].resolve([name])[name]
        if (key := (split, paths[split, name])) not in annotations:
            size = None if width is None or height is None else to_size(row.cell(width), row.cell(height), place)
            annotations[key] = Annotation(place, key[1], split, [], size, normalised)
        if values[row.line]:
            if len(boxes := annotations[key].boxes) == MAX_BOXES:
                raise place.error(TOO_MANY_BOXES)
            text = "object" if label is None else to_label(as_whole(row.cell(label)), place)
            known = None if category is None else to_category(as_whole(row.cell(category)))
            boxes.append(RawBox(place, text, tuple(next(corners)), category=known))
    return iter(annotations.values())


def _values(table: ImageList, row: ListRow, columns: _Columns) -> list[float]:
    """None at all for an image with no box."""
    cells = [row.cell(column) for column in columns.box]
    if len(cells) == 1:
        cells = re.findall(r"[^\s,;()\[\]]+", cells[0])
    if all(cell.lower() in _MISSING for cell in cells):
        return []
    if len(cells) != 4:
        raise table.place(row).error(f"the box has {len(cells)} values, and not four. {_NAME_THEM}")
    return [to_number(cell, "a value of the box", table.place(row)) for cell in cells]


def _corners(table: ImageList, numbers: np.ndarray, form: str, normalised: bool) -> np.ndarray:
    first, second = numbers[:, :2], numbers[:, 2:]
    readings = {
        "corners": numbers,
        "corner": np.hstack([first, first + second]),
        "centre": np.hstack([first - second / 2, first + second / 2]),
    }
    if form in readings or not len(numbers):
        return readings.get(form, numbers)
    # Pixels are given from a corner, as in COCO. Fractions may be from the centre, as in YOLO.
    possible = ["corner", "centre"][: 1 + normalised]
    if form == "unnamed" and (second > first).all():
        possible = [*possible, "corners"] if table.header else ["corners"]
    if normalised:
        possible = [name for name in possible if readings[name].min() >= -0.02 and readings[name].max() <= 1.02]
    if len(possible) != 1:
        raise DatasetError(
            f"{table.file} does not show which corner, centre or size each number of a box is. {_NAME_THEM}"
        )
    return readings[possible[0]]
