"""What YOLO's files hold: a row for each object, and the names of the classes."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from foveal.data.io.structured import MAX_YAML_BYTES, read_yaml, unique_keys
from foveal.data.io.text import read_text, sample_bytes
from foveal.data.layouts.boxes.annotations import Shape, bounds, centred
from foveal.data.layouts.fields import checking, to_label, to_number, to_text
from foveal.data.split_names import split_named
from foveal.text import quoted

MAX_SOURCES = 1_000
MAX_LABEL_BYTES = 8 * 2**20
ROW = "0 0.5 0.5 0.2 0.3: the class, then centre x, centre y, width and height in fractions of the image."

_NULL = ("", "null", "none", "~")


class Config(NamedTuple):
    names: dict[int, str]  # Of the classes. Empty if their numbers have to serve.
    file: Path | None = None
    keypoints: bool = False  # Whether what follows a box is a pose, which would otherwise look like a polygon.
    base: str = ""
    splits: Sequence[tuple[str, str]] = ()  # Each split, with a folder or list of its images as it was written.


class Row(NamedTuple):
    label: str
    category: int
    values: list[float]


def read_names(file: Path) -> Config:
    with checking(file, "cat and dog, each on a line, with no blank line between them."):
        text = read_text(file, limit=MAX_YAML_BYTES).strip()
        return Config(dict(enumerate(map(to_label, text.split("\n")))) if text else {}, file)


def read_config(file: Path) -> Config:
    def optional(value: object) -> str:
        return "" if (text := to_text(value)).lower() in _NULL else text

    with checking(file, "{train: images/train, val: images/val, names: [cat, dog]}"):
        fields = {key.strip().lower(): value for key, value in read_yaml(file).items()}
        given = [(split, value) for key, value in fields.items() if (split := split_named(key))]
        paths = [(split, x) for split, value in given for x in (value if isinstance(value, list) else [value])]
        if len(paths) > MAX_SOURCES:
            raise ValueError(f"the splits are over the limit of {MAX_SOURCES:,} paths")
        splits = list(dict.fromkeys((split, path) for split, value in paths if (path := optional(value))))
        if isinstance(listed := fields.get("names", ""), str) and (listed := optional(listed)):
            raise ValueError("names is not a list")
        pairs = listed.items() if isinstance(listed, dict) else enumerate(listed)
        names = unique_keys([(str(int(key)), to_label(to_text(name))) for key, name in pairs])
        if names and (count := optional(fields.get("nc", ""))) and to_number(count) != len(names):
            raise ValueError(f"nc is {quoted(count)}, but names has {len(names)}")
        numbered = {int(key): name for key, name in names.items()}
        return Config(numbered, file, "kpt_shape" in fields, optional(fields.get("path", "")), splits)


def has_rows(file: Path) -> bool:
    row = rb'(?m)^[^\w\n]{0,8}\d+(?:\.0+|\.\d+[eE]\+0\d)?(?:[ \t,;"]++[-+]?\.?\d[\d.eE+-]*+){4}'
    return re.search(row, sample_bytes(file).replace(b"\r", b"\n")) is not None


def read_rows(file: Path, config: Config) -> list[Row]:
    rows = []
    with checking(file, ROW):
        for line in read_text(file, limit=MAX_LABEL_BYTES).removesuffix("\x1a").split("\n"):
            cells = re.findall(r'[^\s;",]+(?:,[^\s;",]+)*', line := line.partition("#")[0])
            if len(cells) < 4:  # Commas are decimal ones only if the row has enough cells without them.
                cells = [part for cell in cells for part in cell.split(",")]
            if not cells:
                continue
            if len(cells) < 5:
                raise ValueError(f"{quoted(line)} has {len(cells)} of the 5 values that a box needs")
            number, *values = (to_number(cell, small=True) for cell in cells[: 5 if config.keypoints else None])
            if number < 0 or number % 1:  # NumPy's savetxt writes 3 as 3.000e+00.
                raise ValueError(f"the class {quoted(cells[0])} is not a whole number from 0")
            if (category := int(number)) not in config.names and config.names:
                raise ValueError(f"class {category} has no name in {config.file}, which has {len(config.names)}")
            rows.append(Row(config.names.get(category, str(category)), category, values))
    return rows


def extra_values(rows: list[Row]) -> Literal["keypoints", "angle"] | None:
    """What follows the box in every row, if that is not the rest of a polygon or a confidence."""
    longer = [row.values for row in rows if len(row.values) > 4]
    if len(set(map(len, longer))) != 1:
        return None
    boxes, rest = np.hsplit(np.array(longer), [4])
    if rest.shape[1] == 1:  # Whole numbers may be degrees, but also percentages or the ids of tracks.
        is_confidence = 0 <= rest.min() <= rest.max() <= 1
        return "angle" if not is_confidence and abs(rest).max() < 6.3 and (rest % 1).any() else None
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():  # Each point's visibility.
        return "keypoints"
    points = (rest.reshape(len(rest), -1, step)[..., :2] for step in (2, 3) if rest.shape[1] % step == 0)
    return "keypoints" if any(_are_keypoints(boxes, own) for own in points) else None


def _are_keypoints(boxes: np.ndarray, points: np.ndarray) -> bool:
    """Keypoints lie in their box, or at 0, 0 if they are hidden.

    So do the later vertices of a small polygon, if the first two are taken for a centre and a size. But then that
    size is a point in the box too, and that centre is not amid the others.
    """
    centres, sizes, hidden = boxes[:, None, :2], boxes[:, None, 2:], (points <= 0).all(2, keepdims=True)
    inside = ((abs(points - centres) <= 0.6 * sizes + 0.005) | hidden).all((1, 2))
    amid = np.all(np.any((points < centres) & ~hidden, 1) & np.any(points > centres, 1), 1)
    apart = (abs(sizes - centres) > 0.6 * sizes + 0.005).any((1, 2))
    return bool(inside.mean() >= 0.8 and (inside & (amid | apart | np.any(hidden, (1, 2)))).mean() > 0.5)


def to_shape(row: Row, extra: str | None) -> Shape:
    angle = math.degrees(row.values[4]) if extra == "angle" and len(row.values) > 4 else 0
    values = row.values[: 4 if extra else None]
    confidence = values.pop() if len(values) % 2 else 1
    if max(values) > 1.5:
        raise ValueError(f"{max(values):g} seems to be in pixels")
    if not 0 <= confidence <= 1:
        raise ValueError(f"a row ends in {confidence:g}, which is neither a confidence nor an angle in radians")
    if len(values) == 4:
        return Shape(row.label, centred(*values), category=row.category, angle=angle)
    polygon = np.reshape(values, (-1, 2))  # Four vertices may be those of a rotated box.
    return Shape(row.label, bounds(polygon), category=row.category, regions=(polygon,), may_overhang=len(polygon) == 4)
