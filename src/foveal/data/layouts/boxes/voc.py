"""Pascal VOC: an XML file for each image, and lists of their names for the splits."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from foveal.data.io.structured import Element, read_xml
from foveal.data.io.text import Place, sample_bytes
from foveal.data.layouts.boxes.annotations import Annotation, RawBox, Source
from foveal.data.layouts.boxes.search import MAX_CANDIDATES, BoxTree, is_for_labels, split_below
from foveal.data.layouts.boxes.shapes import centred
from foveal.data.layouts.common import add_note, to_flag, to_label, to_number, to_size
from foveal.data.layouts.splits import NameIndex, complete_splits, find_split_lists
from foveal.data.layouts.tree import folded, parts_of
from foveal.data.split_names import split_in
from foveal.text import format_names

VOC = "Pascal VOC annotations"

_LISTS = (("ImageSets", "Main"), ("ImageSets",))
_SIDES = ("xmin", "ymin", "xmax", "ymax")


def find_voc(tree: BoxTree, root: Path, *, certain: bool) -> Source | None:
    groups: dict[Path, list[Path]] = defaultdict(list)
    for folder in tree.walk(root):
        files = tree.files(folder, ".xml")
        if any(map(_is_voc, files[:MAX_CANDIDATES])) or (files and not certain and is_for_labels(folder)):
            groups[_top(root, folder)] += files
    if not groups:
        return None
    return Source(VOC, Path(os.path.commonpath(list(groups))), partial(_read, tree, root, groups))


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


def _read(tree: BoxTree, root: Path, groups: dict[Path, list[Path]], notes: list[str]) -> Iterator[Annotation]:
    used: set[Path] = set()
    for top, files in groups.items():
        split = split_below(root, top)
        folders = tree.image_folders(top, split)
        names = {file: file.relative_to(top).with_suffix("").as_posix() for file in files}
        lists = {} if split else find_split_lists(tree, top.parent, _LISTS)
        members = _members(lists, names, notes) if lists else {split or "train": files}
        listed = {file for chosen in members.values() for file in chosen}
        for split, chosen in members.items():
            for file in chosen:
                if annotation := _annotation(tree, folders, file, names[file], split, notes):
                    used.add(annotation.image)
                    yield annotation
        used.update(image for file in set(files) - listed for image in tree.find_images(folders, names[file]))
        if lists:  # The lists say which images count.
            used.update(image for folder in folders for image in tree.images(folder))
    homes = sorted(folder for folder in {image.parent for image in used} if os.path.isdir(folder))
    bare = [image.name for folder in homes for image in tree.images(folder) if image not in used]
    add_note(notes, "Left out", bare, "image", "with no XML file")


def _members(lists: dict[str, Path], names: dict[Path, str], notes: list[str]) -> dict[str, list[Path]]:
    """The XML files of each split."""
    index, listed = NameIndex({file: name.split("/") for file, name in names.items()}), {}
    if "train" in lists and "val" in lists:
        lists.pop("trainval", None)
    for split, file in lists.items():
        found, absent = index.read_list(file)
        if found:
            listed[split] = found
        elif absent and split != "test":  # VOC2012's test annotations were never published.
            raise Place(file).error(
                f"no name in this list has an XML file: {format_names(absent, 3)}. "
                "Write one name on each line, such as 000005 for Annotations/000005.xml."
            )
        add_note(notes, "Left out", absent, "name", f"in {file.name} with no XML file")
    return complete_splits(listed, {file: file.name for file in names}, "XML file", notes)


def _annotation(
    tree: BoxTree, folders: list[Path], file: Path, name: str, split: str, notes: list[str]
) -> Annotation | None:
    root = read_xml(file)
    # The file's own name goes first, because <filename> is left behind when files are renamed.
    stated = root.text_of("filename")
    found = tree.find_images(folders, name)
    if root.tag != "annotation":
        if found or is_for_labels(file.parent):
            raise root.place.error(f"Pascal VOC starts with <annotation>, not <{root.tag[:60]}>. Move the file away.")
        notes.append(f"Left out {file.name}, which is not Pascal VOC.")
        return None
    if len(found) > 1:
        if not (chosen := [image for image in found if [folded(image.name)] == parts_of(folded(stated))[-1:]]):
            raise root.place.error(
                f"the image could be any of {format_names(f.name for f in found)}. Name it in <filename>."
            )
        found = chosen
    found = found or tree.find_images(folders, stated)
    image = found[0] if found else tree.expected(folders, name + (os.path.splitext(stated)[1][:10] or ".jpg"))
    boxes = [_box(element) for element in _objects(root)]
    size = root.child("size")
    stated_size = to_size(size.text_of("width"), size.text_of("height"), size.place) if size else None
    return Annotation((size or root).place, image, split, boxes, stated_size)


def _objects(element: Element) -> Iterator[Element]:
    """Nothing inside an object is another: its <part> elements are hands, heads and feet."""
    for child in element.children:
        if child.tag == "object":
            yield child
        elif child.tag == "bndbox":
            raise child.place.error("<bndbox> is not inside an <object>. Put it in one, with a <name>.")
        else:
            yield from _objects(child)


def _box(element: Element) -> RawBox:
    angle = 0.0
    if box := element.child("robndbox"):  # roLabelImg's.
        *size, radians = _numbers(box, ("cx", "cy", "w", "h", "angle"))
        corners, angle = centred(*size), math.degrees(radians)
    elif box := element.child("bndbox"):
        x1, y1, x2, y2 = _numbers(box, _SIDES)
        corners, attributes = (x1, y1, x2, y2), element.child("attributes")
        for attribute in attributes.children if attributes else ():  # CVAT writes the box as it was before turning.
            if attribute.text_of("name") == "rotation":
                angle = to_number(attribute.text_of("value") or 0, "the rotation", attribute.place)
    else:
        raise element.place.error("the object has no <bndbox>. Add one with xmin, ymin, xmax and ymax, or remove it.")
    name, flag = element.child("name"), element.child("difficult")
    label = to_label(name.text, name.place) if name else to_label("", element.place)
    difficult = flag is not None and to_flag(flag.text, "<difficult>", flag.place)
    return RawBox(box.place, label, corners, difficult=difficult, angle=angle)


def _numbers(box: Element, tags: Sequence[str]) -> Iterator[float]:
    for tag in tags:
        if not (child := box.child(tag)):
            raise box.place.error(f"<{box.tag}> has no <{tag}>. Add it.")
        yield to_number(child.text, f"<{tag}>", child.place)
