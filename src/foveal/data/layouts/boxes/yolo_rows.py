"""A YOLO label file: a row for each box, with the class's number and then shares of the image's sides."""

import re
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.text import read_lines
from foveal.data.layouts.boxes.folders import sample_of
from foveal.data.layouts.boxes.records import MAX_BOXES, TOO_MANY_BOXES, Mark, around
from foveal.data.layouts.places import Place
from foveal.data.layouts.values import shown, to_number

MAX_LABEL_BYTES = 8 * 2**20

_ROW = "Write class, centre x, centre y, width and height, as in 0 0.5 0.5 0.2 0.3"
_LARGEST_SHARE = 1.5


class Classes(NamedTuple):
    names: dict[int, str]  # Empty if the numbers have to serve.
    file: Path | None = None
    keypoints: bool = False  # Whether what follows a box is a pose, which would otherwise look like a polygon.


def has_rows(file: Path) -> bool:
    row = rb'(?m)^[^\w\n]{0,8}\d+(?:\.0+|\.\d+[eE]\+0\d)?(?:[ \t,;"]++[-+]?\.?\d[\d.eE+-]*+){4}'
    return re.search(row, sample_of(file).replace(b"\r", b"\n")) is not None


def read_rows(file: Path, classes: Classes) -> list[Mark]:
    lines, marks = list(islice(read_lines(file, limit=MAX_LABEL_BYTES), MAX_BOXES + 1)), []
    if len(lines) > MAX_BOXES:
        raise Place(file, lines[-1][0]).error(TOO_MANY_BOXES)
    for number, line in lines:
        if cells := _cells(line.partition("#")[0].removesuffix("\x1a")):
            marks.append(_mark(cells, classes, Place(file, number)))
    return marks


def _cells(line: str) -> list[str]:
    """Commas are decimal ones if the row has enough cells without them."""
    cells = [cell for cell in (cell.strip(',"') for cell in line.replace(";", " ").split()) if cell]
    return cells if len(cells) >= 4 else [part.strip('"') for cell in cells for part in cell.split(",")]


def _mark(cells: list[str], classes: Classes, place: Place) -> Mark:
    if len(cells) < 5:
        raise place.error(f"the row has {len(cells)} of the 5 values that a box needs. {_ROW}.")
    label = _label(cells[0], classes, place)
    values = [to_number(cell, "a value", place, small=True) for cell in cells[1 : 5 if classes.keypoints else None]]
    confidence = values.pop() if len(values) % 2 else 1
    if max(values) > _LARGEST_SHARE:
        raise place.error(
            f"{max(values):g} seems to be in pixels, and YOLO has shares of the image, from 0 to 1. "
            "Divide x and width by the image's width, and y and height by its height."
        )
    if not 0 <= confidence <= 1:
        raise place.error(f"the row ends in {confidence:g}, which is not a confidence from 0 to 1. {_ROW}.")
    if len(values) > 4:
        return Mark(place, label, around(values))
    x, y, width, height = values
    return Mark(place, label, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))


def _label(cell: str, classes: Classes, place: Place) -> str:
    # NumPy's savetxt writes 3 as 3.000e+00.
    if (
        not re.fullmatch(r"\+?\d[\d.,]*(?:[eE][-+]?\d+)?", cell)
        or (number := to_number(cell, "the class", place, small=True)) % 1
    ):
        raise place.error(f"the class is {shown(cell)}, and not a whole number from 0. {_ROW}.")
    if not classes.names:
        return str(int(number))
    if int(number) not in classes.names:
        raise place.error(
            f"class {int(number)} has no name in {classes.file}, whose numbers run from {min(classes.names)} to "
            f"{max(classes.names)}. Add the name, or correct the number."
        )
    return classes.names[int(number)]
