"""The annotation tools' own files: LabelMe's JSON for each image, and CVAT's XML for all images."""

import base64
import io
import math
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from defusedxml import ElementTree
from PIL import Image

from foveal.data.io.images.masks import run_lengths
from foveal.data.io.images.regions import Region, Runs
from foveal.data.io.structured import parse_json
from foveal.data.io.text import Place, read_bytes, read_text, sample_bytes
from foveal.data.layouts.boxes.annotations import MAX_BOXES, TOO_MANY_BOXES, Annotation, RawBox, Source
from foveal.data.layouts.boxes.search import MAX_CANDIDATES, BoxTree, split_below
from foveal.data.layouts.boxes.shapes import bounds, ellipse, rotated, to_polygon, to_runs
from foveal.data.layouts.common import add_note, to_label, to_number, to_size
from foveal.data.layouts.tree import single_image
from foveal.data.split_names import FLAWLESS, is_conventional, split_in
from foveal.text import printable

LABELME, CVAT = "LabelMe annotations", "CVAT annotations"
MAX_CVAT_BYTES = 2**29

_SAMPLE = 2**16
_EXAMPLE = '{"imagePath": "1.jpg", "shapes": [{"label": "dog", "shape_type": "polygon", "points": [[x, y], ...]}]}'
_NO_AREA = "with no area, such as points and lines"


def _kinds(files: list[Path], boxes: bytes, outlines: bytes) -> dict[str, bool]:
    samples = [sample_bytes(file, _SAMPLE) for file in files[:MAX_CANDIDATES]]
    outlined = any(re.search(outlines, sample) for sample in samples)
    return {"boxed": any(re.search(boxes, sample) for sample in samples), "outlined": outlined}


def _is_labelme(file: Path) -> bool:
    sample = sample_bytes(file, _SAMPLE)
    return bool(re.search(rb'"shapes"\s*:\s*\[', sample) and re.search(rb'"(?:points|imagePath)"\s*:', sample))


def find_labelme(tree: BoxTree, root: Path, *, certain: bool) -> Source | None:
    near = list(tree.walk(root))
    if tree.outlines or not certain:  # Class folders are for a classifier, unless another task is asked for.
        near += [child for folder in near for child in tree.children(folder)[:MAX_CANDIDATES] if child not in near]
    folders = [x for x in near if any(map(_is_labelme, tree.files(x, ".json")[:MAX_CANDIDATES]))]
    if not folders:
        return None
    files = [file for folder in folders for file in tree.files(folder, ".json")]
    kind, untyped = (
        rb'"shape_type"\s*:\s*"(?:%b)"',
        rb'|(?s:\A(?!.*"shape_type").*"points")',
    )  # Old files have only polygons.
    kinds = _kinds(files, kind % b"rectangle|rotation", kind % b"polygon|circle|mask" + untyped)
    return Source(LABELME, Path(os.path.commonpath(folders)), partial(_read_labelme, tree, root, folders), **kinds)


def _read_labelme(tree: BoxTree, root: Path, folders: list[Path], notes: list[str]) -> Iterator[Annotation]:
    splits: dict[Path, str] = {}
    flat: list[str] = []
    for folder in folders:
        places = tree.image_folders(folder, split := split_below(root, folder))
        for file in tree.files(folder, ".json"):
            # The file's own name goes first, because imagePath is left behind when files are renamed.
            if not (found := tree.find_images(places, file.stem)) and not _is_labelme(file):
                continue
            place, record = Place(file), parse_json(printable(file), read_text(file), _EXAMPLE, numbers=True)
            if not (isinstance(record, dict) and isinstance(shapes := record.get("shapes"), list)):
                raise place.error(f'there is no list of "shapes". The file should read like {_EXAMPLE}')
            if len(shapes) > MAX_BOXES:
                raise place.error(TOO_MANY_BOXES)
            name = str(record.get("imagePath") or f"{file.stem}.jpg")
            found = found if len(found) == 1 else tree.find_images(places, name)
            image = single_image(found, name, place) or tree.expected(places, name)
            boxes = [_labelme_shape(shape, Place(file, number, "shape")) for number, shape in enumerate(shapes, 1)]
            flat += [file.name] * boxes.count(None)
            size, splits[image] = to_size(record.get("imageWidth"), record.get("imageHeight"), place), split or "train"
            yield Annotation(place, image, splits[image], list(filter(None, boxes)), size)
    add_note(notes, "Left out", flat, "shape", _NO_AREA)
    # LabelMe writes no file for an image in which nothing was drawn, nor for one that was never opened.
    homes = {image.parent: split for image, split in splits.items() if image.exists()}
    for home, split in list(homes.items()):
        if root in home.parents and not is_conventional(home.name):  # So good/ counts beside crack/.
            homes = {x: split for x in tree.children(home.parent) if FLAWLESS.search(x.name.lower())} | homes
    for folder, split in homes.items():
        for image in tree.images(folder):
            if image not in splits:
                yield Annotation(Place(image), image, split, [], annotated=False)


def _labelme_shape(shape: Any, place: Place) -> RawBox | None:
    if not isinstance(shape, dict):
        raise place.error(f"this is not an object. The file should read like {_EXAMPLE}")
    if (kind := shape.get("shape_type") or "polygon") not in ("polygon", "rectangle", "rotation", "circle", "mask"):
        return None
    label, points = to_label(str(shape.get("label", "") or ""), place), to_polygon(shape.get("points"), place)
    region: Region = points
    if kind == "rectangle":
        return RawBox(place, label, bounds(points), layer=place.number)
    if kind == "circle":
        radius = math.dist(points[0], points[1])
        region = ellipse(points[0, 0], points[0, 1], radius, radius)
    elif kind == "mask":
        region = _labelme_bitmap(shape.get("mask"), points, place)
    return RawBox(place, label, bounds(region), regions=(region,), layer=place.number, may_overhang=kind != "polygon")


def _labelme_bitmap(encoded: Any, corners: np.ndarray, place: Place) -> Runs:
    try:
        bitmap = np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]).convert("L")) > 0
    except (ValueError, TypeError, OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise place.error(f'"mask" is not a PNG in base64 ({error}). Draw the shape again.') from error
    lengths = [0] * int(bitmap[0, 0]) + run_lengths(bitmap)[1].tolist()
    return to_runs(lengths, [*map(int, corners.min(0)), *bitmap.shape[::-1]], "C", place)


def is_cvat(file: Path) -> bool:
    return re.search(rb"<annotations>\s*<(?:version|meta|image|track)\b", sample_bytes(file)) is not None


def cvat_files(tree: BoxTree, root: Path, files: list[Path]) -> Source:
    kinds = _kinds(files, rb"<box\s", rb"<(?:polygon|mask|ellipse)\s")
    return Source(CVAT, files[0], partial(_read_cvat, tree, root, files), **kinds)


def find_cvat(tree: BoxTree, root: Path, *, certain: bool) -> Source | None:
    files = [
        file for folder in tree.walk(root) for file in tree.files(folder, ".xml")[:MAX_CANDIDATES] if is_cvat(file)
    ]
    return cvat_files(tree, root, files) if files else None


def _read_cvat(tree: BoxTree, root: Path, files: list[Path], notes: list[str]) -> Iterator[Annotation]:
    flat: list[str] = []
    for file in files:
        try:
            top = ElementTree.fromstring(read_bytes(file, limit=MAX_CVAT_BYTES).lstrip())
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise Place(file).error(f"the XML cannot be read: {error}. Export it again.") from error
        if top.find("track") is not None:
            raise Place(file).error('it holds the tracks of a video. Export it as "CVAT for images".')
        own = split_below(root, file.parent) or split_in(file.stem, loosely=len(files) > 1)
        folders: dict[str | None, list[Path]] = {}
        for number, entry in enumerate(top.iterfind("image"), 1):
            place, name = Place(file, number, "image"), entry.get("name", "")
            if (split := split_in(entry.get("subset", "")) or own) not in folders:
                folders[split] = tree.image_folders(file.parent, split)
            if len(entry) > MAX_BOXES:
                raise place.error(TOO_MANY_BOXES)
            found = single_image(tree.find_images(folders[split], name), name, place)
            boxes = [_cvat_shape(shape, place) for shape in entry if shape.tag != "tag"]
            flat += [name] * boxes.count(None)
            size, image = (
                to_size(entry.get("width"), entry.get("height"), place),
                found or tree.expected(folders[split], name),
            )
            yield Annotation(place, image, split or "train", list(filter(None, boxes)), size)
    add_note(notes, "Left out", flat, "shape", _NO_AREA)


def _cvat_shape(shape: Any, place: Place) -> RawBox | None:
    def numbers(*names: str, default: int | None = None) -> list[float]:
        return [to_number(shape.get(name, default), f"{name} of <{shape.tag}>", place) for name in names]

    if shape.tag not in ("box", "polygon", "ellipse", "mask"):
        return None
    label, (angle, layer) = to_label(shape.get("label", ""), place), numbers("rotation", "z_order", default=0)
    region: Region
    if shape.tag == "box":
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
        return RawBox(place, label, (x1, y1, x2, y2), angle=angle, layer=layer)
    if shape.tag == "polygon":
        region = to_polygon(re.split("[,;]", shape.get("points", "")), place)
    elif shape.tag == "ellipse":
        region = rotated(ellipse(*numbers("cx", "cy", "rx", "ry")), angle)
    else:
        lengths = [int(x) if re.fullmatch(r"\s*\d{1,12}\s*", x) else None for x in shape.get("rle", "").split(",")]
        region = to_runs(lengths, numbers("left", "top", "width", "height"), "C", place)
    return RawBox(place, label, bounds(region), regions=(region,), layer=layer, may_overhang=shape.tag == "ellipse")
