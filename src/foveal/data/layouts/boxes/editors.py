"""The annotation tools' own files: LabelMe's JSON for each image, and CVAT's XML for all images."""

import base64
import io
import math
import os
import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from foveal.data.io.images.masks import run_lengths
from foveal.data.io.images.regions import Region
from foveal.data.io.structured import parse_json, read_xml
from foveal.data.io.text import read_text, sample_bytes
from foveal.data.layouts.boxes.annotations import (
    Annotation,
    Shape,
    Source,
    bounds,
    ellipse,
    rotated,
    to_polygon,
    to_runs,
)
from foveal.data.layouts.common import add_note
from foveal.data.layouts.fields import checking, to_label, to_number, to_size
from foveal.data.layouts.search import MAX_CANDIDATES, Search, split_below, split_of_file
from foveal.data.split_names import FLAWLESS, is_conventional, split_in
from foveal.errors import DatasetError
from foveal.text import printable

MAX_CVAT_BYTES = 2**29

_SAMPLE = 2**16
_LABELME = '{"imagePath": "1.jpg", "shapes": [{"label": "dog", "shape_type": "polygon", "points": [[x, y], ...]}]}'
_CVAT = '<image name="1.jpg"><box label="dog" xtl="10" ytl="5" xbr="50" ybr="25"/></image>'
_NO_AREA = "with no area, such as points and lines"


def _any_has(files: list[Path], pattern: bytes) -> bool:
    return any(re.search(pattern, sample_bytes(file, _SAMPLE)) for file in files[:MAX_CANDIDATES])


def _is_labelme(file: Path) -> bool:
    return _any_has([file], rb'"shapes"\s*:\s*\[') and _any_has([file], rb'"(?:points|imagePath)"\s*:')


def find_labelme(search: Search, root: Path, *, certain: bool) -> Source | None:
    near = list(search.walk(root)) if root.is_dir() else []
    if search.outlines or not certain:  # Class folders are for a classifier, unless another task is asked for.
        near += [child for folder in near for child in search.children(folder)[:MAX_CANDIDATES] if child not in near]
    if not (folders := [x for x in near if any(map(_is_labelme, search.files(x, ".json")[:MAX_CANDIDATES]))]):
        return None
    files = [file for folder in folders for file in search.files(folder, ".json")]
    boxed = _any_has(files, rb'"shape_type"\s*:\s*"(?:rectangle|rotation)"')
    # Old files state no type, and have only polygons.
    outlined = _any_has(files, rb'"shape_type"\s*:\s*"(?:polygon|circle|mask)"|(?s:\A(?!.*"shape_type").*"points")')
    read = partial(_read_labelme, search, root, folders)
    return Source("LabelMe annotations", Path(os.path.commonpath(folders)), read, boxed, outlined)


def _read_labelme(search: Search, root: Path, folders: list[Path], notes: list[str]) -> Iterator[Annotation]:
    splits: dict[Path, str | None] = {}
    flat: list[str] = []
    for folder in folders:
        places = search.image_folders(folder, split := split_below(root, folder))
        for file in search.files(folder, ".json"):
            if not (search.find_images(places, file.stem) or _is_labelme(file)):
                continue
            record = parse_json(printable(file), read_text(file), _LABELME, numbers=True)
            with checking(file, _LABELME):
                shapes = [_labelme_shape(shape, layer) for layer, shape in enumerate(record["shapes"], 1)]
                image = search.locate(places, file, record.get("imagePath") or "", file.stem)
                size = to_size(record.get("imageWidth"), record.get("imageHeight"))
            flat += [file.name] * shapes.count(None)
            splits[image] = split
            yield Annotation(file, image, split, list(filter(None, shapes)), size)
    add_note(notes, "Left out", flat, "shape", _NO_AREA)
    # LabelMe writes no file for an image in which nothing was drawn, nor for one that was never opened.
    homes = {image.parent: split for image, split in splits.items() if os.path.exists(image)}
    for home, split in list(homes.items()):
        if root in home.parents and not is_conventional(home.name):  # So good/ counts beside crack/.
            homes = {x: split for x in search.children(home.parent) if FLAWLESS.search(x.name.lower())} | homes
    for home, split in homes.items():
        yield from (Annotation(None, image, split, []) for image in search.images(home) if image not in splits)


def _labelme_shape(shape: dict[str, Any], layer: int) -> Shape | None:
    if (kind := shape.get("shape_type") or "polygon") not in ("polygon", "rectangle", "rotation", "circle", "mask"):
        return None
    label, points = to_label(str(shape["label"] or "")), to_polygon(shape["points"])
    region: Region = points
    if kind == "rectangle":
        return Shape(label, bounds(points), layer=layer)
    if kind == "circle":
        radius = math.dist(points[0], points[1])
        region = ellipse(points[0, 0], points[0, 1], radius, radius)
    elif kind == "mask":
        try:
            png = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
            bitmap = np.asarray(png.convert("L")) > 0
        except (ValueError, OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f'"mask" is not a PNG in base64 ({error})') from error
        lengths = [0] * int(bitmap[0, 0]) + run_lengths(bitmap)[1].tolist()
        region = to_runs(lengths, [*map(int, points.min(0)), *png.size], "C")
    return Shape(label, bounds(region), regions=(region,), layer=layer, may_overhang=kind != "polygon")


def _is_cvat(file: Path) -> bool:
    return re.search(rb"<annotations>\s*<(?:version|meta|image|track)\b", sample_bytes(file)) is not None


def find_cvat(search: Search, path: Path, *, certain: bool) -> Source | None:
    if not (files := search.find(path, (".xml",), _is_cvat)):
        return None
    boxed, outlined = _any_has(files, rb"<box\s"), _any_has(files, rb"<(?:polygon|mask|ellipse)\s")
    return Source("CVAT annotations", files[0], partial(_read_cvat, search, path, files), boxed, outlined)


def _read_cvat(search: Search, root: Path, files: list[Path], notes: list[str]) -> Iterator[Annotation]:
    flat: list[str] = []
    image_folders = cache(search.image_folders)
    for file in files:
        if (xml := read_xml(file, limit=MAX_CVAT_BYTES)).find("track") is not None:
            raise DatasetError(f'{file} holds the tracks of a video. Export it as "CVAT for images".')
        own = split_of_file(root, file, files)
        for entry in xml.iterfind("image"):
            name, split = entry.get("name", ""), split_in(entry.get("subset", "")) or own
            with checking(f"{file}, at {name[:200]}", _CVAT):
                shapes = [_cvat_shape(shape) for shape in entry if shape.tag != "tag"]
                size = to_size(entry.get("width"), entry.get("height"))
            flat += [name] * shapes.count(None)
            image = search.locate(image_folders(file.parent, split), file, name)
            yield Annotation(file, image, split, list(filter(None, shapes)), size)
    add_note(notes, "Left out", flat, "shape", _NO_AREA)


def _cvat_shape(shape: Element) -> Shape | None:
    def numbers(*names: str) -> list[float]:
        return [to_number(shape.attrib[name]) for name in names]

    if shape.tag not in ("box", "polygon", "ellipse", "mask"):
        return None
    label = to_label(shape.attrib["label"])
    angle, layer = to_number(shape.get("rotation", 0)), to_number(shape.get("z_order", 0))
    region: Region
    if shape.tag == "box":
        x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
        return Shape(label, (x1, y1, x2, y2), angle=angle, layer=layer)
    if shape.tag == "polygon":
        region = to_polygon(re.split("[,;]", shape.attrib["points"]))
    elif shape.tag == "ellipse":
        region = rotated(ellipse(*numbers("cx", "cy", "rx", "ry")), angle)
    else:
        region = to_runs(list(map(int, shape.attrib["rle"].split(","))), numbers("left", "top", "width", "height"), "C")
    return Shape(label, bounds(region), regions=(region,), layer=layer, may_overhang=shape.tag == "ellipse")
