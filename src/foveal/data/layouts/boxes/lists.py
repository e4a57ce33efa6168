"""A CSV file with a row for each box."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import compress
from pathlib import Path

import numpy as np

from foveal.data.io.text import sample_bytes
from foveal.data.layouts.boxes.annotations import Annotation, Corners, Shape, Source, to_category
from foveal.data.layouts.common import add_note, as_whole
from foveal.data.layouts.fields import checking, to_label, to_number, to_size
from foveal.data.layouts.image_lists import ID_COLUMNS, LABEL_COLUMNS, ImageList, list_role, read_image_list
from foveal.data.layouts.search import MAX_CANDIDATES, Finder, Search, files_by_split
from foveal.data.split_names import is_conventional, split_in
from foveal.errors import DatasetError

LIST = "a list of boxes"

# Column names, without case or punctuation. Each may follow "bbox" or "box".
_CORNERS = "xmin ymin xmax ymax,x1 y1 x2 y2,x0 y0 x1 y1,left top right bottom,xtl ytl xbr ybr,minx miny maxx maxy"
_POINTS = {
    "corner": "xmin ymin,left top,x1 y1",
    "centre": "xcenter ycenter,centerx centery,xcentre ycentre,centrex centrey,cx cy,xc yc",
    "point": "x y",
}
_FORMS = dict.fromkeys(_CORNERS.split(","), "corners") | {
    f"{point} {size}": form
    for size in ("w h", "width height")
    for form in _POINTS
    for point in _POINTS[form].split(",")
}
_NAME_COLUMNS = (*(name for name in LABEL_COLUMNS if name not in ID_COLUMNS), "categoryname", "name", "type")
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?")
_MISSING = ("", "nan", "na", "null", "none")
_EXAMPLE = "image,xmin,ymin,xmax,ymax,label. The box may also be left,top,width,height or cx,cy,w,h."


def find_lists(search: Search, path: Path, *, certain: bool) -> Source | None:
    if not (files := search.find(path, (".csv", ".tsv"), _has_boxes if certain or path.is_dir() else bool)):
        return None
    # Beside class folders, a list of boxes is an extra unless it is named as the list of the data.
    homes = [path, *(child for child in search.children(path) if split_in(child.name))] if path.is_dir() else []
    classes = (
        sum(bool(search[x].images) for x in search.children(home) if not is_conventional(x.name)) for home in homes
    )
    boxed = all(count < 2 for count in classes) or any(map(list_role, files))
    return Source(LIST, files[0], partial(_read, search, path, files), boxed)


def _has_boxes(file: Path) -> bool:
    """Only a file whose start suggests boxes is read."""
    named = rb"(?i)x[\W_]?(?:min|1|tl|c)|min[\W_]?x|left|cx|cent|bbox|(?<![a-z])x(?![a-z])"
    if not re.search(named + rb'|\.[a-z]{3,4}"?(?:\W+[\d.]+(?:e[-+]?\d+)?){4}', sample_bytes(file)):
        return False
    try:
        return bool((table := read_image_list(file, top=True)) and _box_columns(table))
    except DatasetError:  # The reader of lists of labels says what is wrong with it.
        return False


def _box_columns(table: ImageList) -> tuple[list[int], str] | None:
    """Four, or one that holds all four numbers; and their form, which is one of `_FORMS` or "unnamed"."""
    if not (keys := table.keys):  # As keras-retinanet has them: path, x1, y1, x2, y2, class.
        cells = max((list(filter(None, row)) for row in table.rows[:MAX_CANDIDATES]), key=len)
        fits = table.image == 0 and len(cells) == 6 and all(map(_NUMBER.fullmatch, cells[1:5]))
        return ([1, 2, 3, 4], "unnamed") if fits else None
    for prefix in ("bbox", "box", ""):
        for names, form in _FORMS.items():
            if set(wanted := [prefix + name for name in names.split()]) <= set(keys):
                # Further points make it a polygon or a set of landmarks.
                return None if f"{prefix}x3" in keys else (list(map(keys.index, wanted)), form)
    return ([keys.index("bbox")], "unnamed") if "bbox" in keys else None


def _read(search: Search, root: Path, files: list[Path], notes: list[str]) -> Iterator[Annotation]:
    listed: set[Path] = set()
    for split, file in files_by_split(root, files, "lists of boxes", notes).items():
        with checking(file, _EXAMPLE):
            annotations = _read_file(file, split, notes)
        listed.update(annotation.image for annotation in annotations)
        yield from annotations
    homes = sorted(filter(Path.is_dir, {image.parent for image in listed}))
    bare = [image.name for folder in homes for image in search.images(folder) if image not in listed]
    add_note(notes, "Left out", bare, "image", "with no row (one with an empty box makes it background)")


def _read_file(file: Path, own: str | None, notes: list[str]) -> list[Annotation]:
    if not ((table := read_image_list(file)) and (found := _box_columns(table))):
        raise ValueError("this is not a list of images and their boxes")

    def cells(*names: str) -> list[str]:
        column = table.column(*names)
        return [""] * len(table.rows) if column is None or column in (table.image, *found[0]) else table.cells(column)

    boxes, normalised = _corners(table, *found)
    if any(
        box and to_number(angle or 0) for box, angle in zip(boxes, cells("angle", "rotation", "theta"), strict=True)
    ):
        raise ValueError("a box is rotated, by an angle whose unit and centre are not known")
    if not any(labels := cells(*_NAME_COLUMNS, *ID_COLUMNS) if table.header else table.cells(5)):
        notes.append(f"{file.name} has no column named class or label, so every box is an object.")
        labels = ["object"] * len(boxes)
    sizes = zip(cells("imagewidth", "imgwidth", "width"), cells("imageheight", "imgheight", "height"), strict=True)
    rows = zip(
        table.names(), table.splits(table.split_column([])), sizes, boxes, labels, cells(*ID_COLUMNS), strict=True
    )
    finder = cache(partial(Finder, file, far=True))
    annotations: dict[tuple[str, Path], Annotation] = {}
    for name, split, size, box, label, category in rows:
        split = split or own or split_in(name.replace("\\", "/").partition("/")[0]) or "train"
        if (key := (split, finder(split).resolve(name))) not in annotations:
            annotations[key] = Annotation(file, key[1], split, [], to_size(*size), normalised)
        if box:
            shape = Shape(to_label(as_whole(label)), box, category=to_category(as_whole(category)))
            annotations[key].shapes.append(shape)
    return list(annotations.values())


def _corners(table: ImageList, columns: list[int], form: str) -> tuple[list[Corners | None], bool]:
    """Those of each row, with None for an image with no box, and whether they are fractions."""
    rows: list[Sequence[str]] = list(zip(*map(table.cells, columns), strict=True))
    if len(columns) == 1:
        rows = [re.findall(r"[^\s,;()\[\]]+", cell) for (cell,) in rows]
    filled = [any(cell.lower() not in _MISSING for cell in row) for row in rows]
    numbers = np.empty((sum(filled), 4))
    for index, (name, row) in enumerate(compress(zip(table.names(), rows, strict=True), filled)):
        with checking(f"{table.file}, at {name[:200]}", _EXAMPLE):
            if len(row) != 4:
                raise ValueError(f"a box has {len(row)} values, and not four")
            numbers[index] = list(map(to_number, row))
    cells = [cell for row in compress(rows, filled) for cell in row]
    normalised = bool(cells and numbers.max() <= 1.5 and (numbers % 1).any())
    # 1.500 is a fraction of a pixel only where other numbers have as many decimals.
    grouped = None if normalised else next(filter(re.compile(r"[1-9]\.\d{3}").fullmatch, cells), None)
    if grouped and not any(map(re.compile(r"(?:0|\d{2,})\.\d{3}|.*\.\d{4,}").fullmatch, cells)):
        raise DatasetError(
            f"{table.file} has {grouped}, whose point may separate thousands. Write numbers without those."
        )
    first, second = numbers[:, :2], numbers[:, 2:]
    readings = {
        "corners": numbers,
        "corner": np.hstack([first, first + second]),
        "centre": np.hstack([first - second / 2, first + second / 2]),
    }
    if form not in readings and cells:
        # Pixels are given from a corner, as in COCO. Fractions may be from the centre, as in YOLO.
        possible = ["corner", "centre"][: 1 + normalised]
        if form == "unnamed" and (second > first).all():
            possible = [*possible, "corners"] if table.header else ["corners"]
        if normalised:
            possible = [name for name in possible if readings[name].min() >= -0.02 and readings[name].max() <= 1.02]
        if len(possible) != 1:
            raise ValueError("nothing shows which corner, centre or size each number of a box is")
        (form,) = possible
    corners = iter(readings.get(form, numbers).tolist())
    return [tuple(next(corners)) if has_box else None for has_box in filled], normalised
