"""Pascal VOC: an XML file for each image, and lists of their names for the splits."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from foveal.data.io.structured import read_xml
from foveal.data.io.text import sample_bytes
from foveal.data.layouts.boxes.annotations import Annotation, Shape, Source, centred
from foveal.data.layouts.common import add_note
from foveal.data.layouts.fields import checking, to_flag, to_label, to_number, to_size
from foveal.data.layouts.search import MAX_CANDIDATES, Search, is_for_labels, split_below, split_by_lists
from foveal.data.layouts.splits import find_split_lists
from foveal.data.split_names import split_in

VOC = "Pascal VOC annotations"
MAX_XML_BYTES = 8 * 2**20

_LISTS = (("ImageSets", "Main"), ("ImageSets",))
_EXAMPLE = "<annotation><object><name>dog</name><bndbox><xmin>10</xmin>...</bndbox></object></annotation>"


def find_voc(search: Search, root: Path, *, certain: bool) -> Source | None:
    groups: dict[Path, list[Path]] = defaultdict(list)
    for folder in search.walk(root) if root.is_dir() else ():
        files = search.files(folder, ".xml")
        if any(map(_is_voc, files[:MAX_CANDIDATES])) or (files and not certain and is_for_labels(folder)):
            groups[_top(root, folder)] += files
    return Source(VOC, Path(os.path.commonpath(list(groups))), partial(_read, search, root, groups)) if groups else None


def _is_voc(file: Path) -> bool:
    return re.search(rb"<(?:\w+:)?annotation[\s/>]", sample_bytes(file), re.I) is not None


def _top(root: Path, folder: Path) -> Path:
    """Annotations/, for Annotations/day/. The folders below it mirror those of the images."""
    for above in (folder, *folder.parents):
        if split_in(above.name) or not above.is_relative_to(root):
            break
        if is_for_labels(above):
            return above
    return folder


def _read(search: Search, root: Path, groups: dict[Path, list[Path]], notes: list[str]) -> Iterator[Annotation]:
    used, unlisted = set(), set()
    for top, files in groups.items():
        folders = search.image_folders(top, own := split_below(root, top))
        names = {file: file.relative_to(top).with_suffix("").as_posix() for file in files}
        lists = {} if own else find_split_lists(search, top.parent, _LISTS)
        paths = {file: name.split("/") for file, name in names.items()}
        splits = split_by_lists(lists, paths, "XML file", notes) if lists else {own or "train": files}
        for split, members in splits.items():
            for file in members:
                xml = read_xml(file, limit=MAX_XML_BYTES)
                if not (xml.tag == "annotation" or is_for_labels(top) or search.find_images(folders, names[file])):
                    notes.append(f"Left out {file.name}, which is not Pascal VOC.")
                    continue
                used.add(image := search.locate(folders, file, xml.findtext("filename", "").strip(), names[file]))
                if not lists:  # Otherwise they say which images count.
                    unlisted.add(image.parent)
                with checking(file, _EXAMPLE):
                    size = to_size(*(xml.findtext(f"size/{side}", "").strip() for side in ("width", "height")))
                    annotation = Annotation(file, image, split, list(_shapes(xml)), size)
                yield annotation
    bare = [x.name for folder in sorted(unlisted) if folder.is_dir() for x in search.images(folder) if x not in used]
    add_note(notes, "Left out", bare, "image", "with no XML file")


def _shapes(xml: Element) -> Iterator[Shape]:
    """An object's <part> elements are hands, heads and feet, and not further objects."""
    if xml.tag != "annotation" or xml.find("bndbox") is not None:
        raise ValueError("the boxes are not inside <annotation> and <object>")
    for element in xml.iter("object"):
        label, difficult = to_label(element.findtext("name", "")), to_flag(element.findtext("difficult"))
        if not (boxes := element.findall("robndbox") or element.findall("bndbox")):
            raise KeyError("bndbox")
        for box in boxes:
            values = {child.tag: child.text for child in box}
            if box.tag == "robndbox":  # roLabelImg's.
                *size, radians = (to_number(values[tag]) for tag in ("cx", "cy", "w", "h", "angle"))
                yield Shape(label, centred(*size), difficult=difficult, angle=math.degrees(radians))
            else:  # CVAT writes the box as it was before turning.
                x1, y1, x2, y2 = (to_number(values[tag]) for tag in ("xmin", "ymin", "xmax", "ymax"))
                angle = to_number(element.findtext("attributes/*[name='rotation']/value") or 0)
                yield Shape(label, (x1, y1, x2, y2), difficult=difficult, angle=angle)
