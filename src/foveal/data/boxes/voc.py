"""Pascal VOC: an XML file for each image, and lists of their names for the splits."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from foveal.data.boxes.elements import Element, read_xml
from foveal.data.boxes.folders import (
    MAX_CANDIDATES,
    Tree,
    folded,
    is_for_labels,
    parts_of,
    sample_of,
    split_below,
    split_in,
    stem_of,
)
from foveal.data.boxes.places import Place
from foveal.data.boxes.records import Found, Mark, Sheet
from foveal.data.boxes.values import to_flag, to_label, to_number, to_size
from foveal.data.labelled import split_named
from foveal.data.text import counted, read_text, some

LAYOUT = "Pascal VOC annotations"

_SIDES = ("xmin", "ymin", "xmax", "ymax")


def find_voc(tree: Tree, root: Path, *, certain: bool) -> Found | None:
    groups: dict[Path, list[Path]] = defaultdict(list)
    for folder in tree.walk(root):
        files = tree.files(folder, ".xml")
        if any(map(_is_voc, files[:MAX_CANDIDATES])) or (files and not certain and is_for_labels(folder)):
            groups[_top(root, folder)] += files
    if not groups:
        return None
    return Found(LAYOUT, Path(os.path.commonpath(list(groups))), partial(_read, tree, root, groups))


def _is_voc(file: Path) -> bool:
    return re.search(rb"<(?:\w+:)?annotation[\s/>]", sample_of(file), re.I) is not None


def _top(root: Path, folder: Path) -> Path:
    """Annotations/, for Annotations/day/. The folders below it mirror those of the images."""
    for above in (folder, *folder.parents):
        if split_in(above.name) or not above.is_relative_to(root):
            break
        if is_for_labels(above):
            return above
    return folder


def _read(tree: Tree, root: Path, groups: dict[Path, list[Path]], notes: list[str]) -> Iterator[Sheet]:
    used: set[Path] = set()
    for top, files in groups.items():
        split = split_below(root, top)
        folders = tree.image_folders(top, split)
        names = {file: file.relative_to(top).with_suffix("").as_posix() for file in files}
        lists = {} if split else _lists(tree, top)
        members = _members(lists, names, notes) if lists else {split or "train": files}
        listed = {file for chosen in members.values() for file in chosen}
        for split, chosen in members.items():
            for file in chosen:
                if sheet := _sheet(tree, folders, file, names[file], split, notes):
                    used.add(sheet.image)
                    yield sheet
        used.update(image for file in set(files) - listed for image in tree.find_images(folders, names[file]))
        if lists:  # The lists say which images count.
            used.update(image for folder in folders for image in tree.images(folder))
    homes = sorted(folder for folder in {image.parent for image in used} if os.path.isdir(folder))
    if bare := [image.name for folder in homes for image in tree.images(folder) if image not in used]:
        notes.append(f"Left out {counted(len(bare), 'image')} with no XML file: {some(bare, 3)}.")


def _lists(tree: Tree, top: Path) -> dict[str, Path]:
    folder = tree.descend(top.parent, ["ImageSets", "Main"]) or tree.descend(top.parent, ["ImageSets"])
    files = tree.files(folder, ".txt") if folder else []
    roles = {file: "trainval" if file.stem.lower() == "trainval" else split_named(file.stem) for file in files}
    return {role: file for file, role in roles.items() if role}


def _members(lists: dict[str, Path], names: dict[Path, str], notes: list[str]) -> dict[str, list[Path]]:
    """The XML files of each split."""
    files = {folded(name): file for file, name in names.items()} | {name: file for file, name in names.items()}
    if "train" in lists and "val" in lists:
        lists.pop("trainval", None)
    members = {role: _listed(file, files, notes) for role, file in lists.items()}
    if both := members.pop("trainval", None):
        taken = {*members.get("train", []), *members.get("val", [])}
        members["val" if members.get("train") else "train"] = [file for file in both if file not in taken]
    listed = {file for chosen in members.values() for file in chosen}
    if rest := [file for file in names if file not in listed]:
        which = f"{counted(len(rest), 'XML file')} that no list in ImageSets names"
        if members.get("train"):
            notes.append(f"Left out {which}: {some((file.name for file in rest), 3)}.")
        else:
            members["train"] = rest
            notes.append(f"Took for training the {which}.")
    return members


def _listed(file: Path, files: dict[str, Path], notes: list[str]) -> list[Path]:
    found: dict[Path, None] = {}
    absent = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        if not (name := "/".join(parts_of(line.strip().strip('"')))):
            continue
        # A name may come with an extension or a folder, or be followed by a flag or by the XML file's path.
        spellings = [re.sub(r"(?i)\.xml$", "", stem_of(part)) for part in (name, name.split()[0])]
        spellings += [spelling.rpartition("/")[2] for spelling in spellings]
        if match := next(filter(None, (files.get(s) or files.get(folded(s)) for s in spellings)), None):
            found[match] = None
        elif not name.startswith("#"):
            absent.append(f"{name[:60]} (line {number})")
    if absent:
        if not found and split_named(file.stem) != "test":  # VOC2012's test annotations were never published.
            raise Place(file, 1).error(
                f"no name in this list has an XML file: {some(absent, 3)}. "
                "Write one name on each line, such as 000005 for Annotations/000005.xml."
            )
        notes.append(f"Left out {counted(len(absent), 'name')} in {file.name} with no XML file: {some(absent, 3)}.")
    return list(found)


def _sheet(tree: Tree, folders: list[Path], file: Path, name: str, split: str, notes: list[str]) -> Sheet | None:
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
            raise root.place.error(f"the image could be any of {some(f.name for f in found)}. Name it in <filename>.")
        found = chosen
    found = found or tree.find_images(folders, stated)
    image = found[0] if found else tree.expected(folders, name + (os.path.splitext(stated)[1] or ".jpg"))
    marks = [_mark(element) for element in _objects(root)]
    if size := root.child("size"):
        return Sheet(
            size.place, image, split, marks, to_size(size.text_of("width"), size.text_of("height"), size.place)
        )
    return Sheet(root.place, image, split, marks)


def _objects(element: Element) -> Iterator[Element]:
    """Nothing inside an object is another: its <part> elements are hands, heads and feet."""
    for child in element.children:
        if child.tag == "object":
            yield child
        elif child.tag == "bndbox":
            raise child.place.error("<bndbox> is not inside an <object>. Put it in one, with a <name>.")
        else:
            yield from _objects(child)


def _mark(element: Element) -> Mark:
    if not (box := element.child("bndbox")):
        raise element.place.error("the object has no <bndbox>. Add one with xmin, ymin, xmax and ymax, or remove it.")
    sides = []
    for tag in _SIDES:
        if not (side := box.child(tag)):
            raise box.place.error(f"<bndbox> has no <{tag}>. Add it, in pixels.")
        sides.append(to_number(side.text, f"<{tag}>", side.place))
    name, flag = element.child("name"), element.child("difficult")
    label = to_label(name.text, name.place) if name else to_label("", element.place)
    difficult = flag is not None and to_flag(flag.text, "<difficult>", flag.place)
    return Mark(box.place, label, (sides[0], sides[1], sides[2], sides[3]), difficult=difficult)
