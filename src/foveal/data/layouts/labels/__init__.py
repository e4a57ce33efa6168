"""Images with one label each, from class folders and lists."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from foveal.data.dataset import Dataset, Record, in_split_order
from foveal.data.io.files import Listing, is_image_name, list_folder
from foveal.data.layouts import Layout
from foveal.data.layouts.common import add_note, existing_path, unsharded
from foveal.data.layouts.labels.lists import read_list, read_lists_in
from foveal.data.layouts.masks.pairing import masks_among
from foveal.data.layouts.tree import folded
from foveal.data.split_names import split_named, splits_in
from foveal.errors import DatasetError
from foveal.text import counted, format_names, normalise

_EXPECTED = "Put the images in one folder per class, or list their paths and labels in a labels.csv."
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")


@dataclass
class _Folder:
    path: Path
    loose: list[Path] = field(default_factory=list)  # The images directly inside.
    images: list[Path] = field(default_factory=list)  # The images at any depth.
    children: list["_Folder"] = field(default_factory=list)  # The subfolders that hold images.
    empty: list[Path] = field(default_factory=list)  # The other subfolders.

    @property
    def split(self) -> str | None:
        return split_named(self.path.name)

    @property
    def nested(self) -> bool:
        """Whether most images are in subfolders. A preview picture beside them should not change the layout."""
        return 2 * len(self.loose) < len(self.images)


def read_labelled_images(path: str | os.PathLike[str]) -> Dataset:
    """Read `class/`, `split/class/` or `class/split/` folders, or a list of paths and labels. Nothing is decoded."""
    source = existing_path(path, "Give the folder or file that holds the data.")
    if not source.is_dir():
        if is_image_name(source.name):
            raise DatasetError(f"{source} is a single image. {_EXPECTED}")
        if source.suffix.lower() in _ARCHIVES:
            raise DatasetError(f"{source} is an archive. Unpack it, and give the folder.")
        return read_list(source)

    listing = list_folder(source)
    masks = masks_among(listing.images, source)
    root = _tree(source, listing._replace(images=[image for image in listing.images if image not in masks]))
    notes: list[str] = []
    while not (listed := read_lists_in(root.path)) and _is_wrapper(root):
        _note_unused(root, notes)
        root = root.children[0]
        notes.append(f"Read the data in {root.path}, the only folder with images.")
    if listed:
        # On Windows and macOS a list may spell a path in another case.
        used = {folded(os.path.abspath(record.input)) for record in listed.records}
        unlisted = [image for image in root.images if folded(os.path.abspath(image)) not in used]
        add_note(notes, "Left out", unlisted, "image", "with no label in a list")
        return replace(listed.noting(*notes), source=source)

    layout, splits = _read_folders(root, notes)
    add_note(
        notes,
        "Left out",
        [path.relative_to(source) for path in sorted(masks)],
        "mask",
        "among the photos (see --task segment)",
    )
    add_note(notes, "Ignored", [path.relative_to(source) for path in listing.ignored], "hidden or non-image file")
    return Dataset(source, layout, in_split_order(splits), notes)


def _tree(root: Path, listing: Listing) -> _Folder:
    folders = {path.parts: _Folder(path) for path in (root, *listing.folders)}
    for image in listing.images:
        folders[image.parts[:-1]].loose.append(image)
    for folder in reversed(folders.values()):  # Children before their parents.
        folder.children.reverse()
        folder.empty.reverse()
        folder.images = folder.loose + [image for child in folder.children for image in child.images]
        if folder.path != root:
            parent = folders[folder.path.parts[:-1]]
            if folder.images:
                parent.children.append(folder)
            else:
                parent.empty.append(folder.path)
    return folders[root.parts]


def _is_wrapper(folder: _Folder) -> bool:
    """Whether the data is one level down, as it is after unzipping."""
    if len(folder.children) != 1 or not folder.nested or folder.children[0].split:
        return False
    (only,) = folder.children
    one_class = only.children and all(child.split and not child.nested for child in only.children)
    return (only.nested and not one_class) or read_lists_in(only.path) is not None


def _read_folders(root: _Folder, notes: list[str]) -> tuple[str, dict[str, list[Record]]]:
    if not root.children:
        found = f"{counted(len(root.loose), 'image')} but no class folders" if root.loose else "no images"
        raise DatasetError(f"{root.path} has {found}. {_EXPECTED}")
    if all(child.split for child in root.children):
        return "split/class folders", _split_then_class(root, notes)
    if any(_is_divided(child) for child in root.children):
        return "class/split folders", _class_then_split(root, notes)
    _check_shared_subfolders(root, notes)
    if named := [child for child in root.children if child.split]:
        _check_are_classes(root, named)
        notes.append(f"Read {_names(named)} as a class, not a split, since it is among class folders.")
    return "class folders", {"train": _classes_in(root, notes)}


def _classes_in(folder: _Folder, notes: list[str]) -> list[Record]:
    _note_unused(folder, notes)
    return [sample for child in folder.children for sample in _samples(child, child)]


def _split_then_class(root: _Folder, notes: list[str]) -> dict[str, list[Record]]:
    _note_unused(root, notes)
    splits = {}
    for split, folder in _by_split(root).items():
        if folder.nested and len(folder.children) == 1 and folder.children[0].split == split:
            inner = folder.children[0]  # Unzipping train.zip often gives train/train/.
            if inner.nested or split == "test":
                _note_unused(folder, notes)
                folder = inner
        if folder.nested or len(folder.children) > 1:
            splits[split] = _classes_in(folder, notes)
        elif split == "train" or not any(child.nested for child in root.children):
            raise DatasetError(f"{folder.path} is named as a split, but has no class folders. {_EXPECTED}")
        else:
            count = counted(len(folder.images), "image")
            notes.append(f"Left out {folder.path} ({count}): it has no class folders, so no labels.")
    return splits


def _is_divided(folder: _Folder) -> bool:
    """Whether a class folder has splits inside. vehicles/train/ beside vehicles/bus/ is only a subfolder."""
    splits = {child.split for child in folder.children}
    return len(splits - {None}) > 1 or (folder.nested and None not in splits)


def _class_then_split(root: _Folder, notes: list[str]) -> dict[str, list[Record]]:
    _note_unused(root, notes)
    splits: dict[str, list[Record]] = defaultdict(list)
    for folder in root.children:
        if outside := folder.loose + [child.path for child in folder.children if not child.split]:
            divided = next(child for child in root.children if _is_divided(child))
            raise DatasetError(
                f"{divided.path} has split folders ({_names(c for c in divided.children if c.split)}), "
                f"but some images are in no split: {format_names(outside, 3)}. "
                "Move them into a split folder of their class, or give the folder of one dataset alone."
            )
        for split, child in _by_split(folder).items():
            splits[split] += _samples(child, folder)
    return splits


def _check_are_classes(root: _Folder, named: list[_Folder]) -> None:
    """Refuse folders that are named as splits beside other folders, unless they look like one more class."""
    others = [child for child in root.children if not child.split]
    inside = {child.path.name for child in named[0].children}
    elsewhere = {folder.path.name for other in others for folder in (other, *other.children)}
    like_the_others = not named[0].nested or (any(other.nested for other in others) and not inside & elsewhere)
    if len(named) > 1 or not like_the_others:
        raise DatasetError(
            f"{root.path} has split folders ({_names(named)}) beside other folders of images "
            f"({_names(others)}). Move the others away, or rename them to train, val or test. "
            "If they are all classes, rename the ones that read as splits."
        )


def _check_shared_subfolders(root: _Folder, notes: list[str]) -> None:
    """Classes that hold the same subfolders may be splits by another name, such as seg_train/ and seg_test/."""
    nested = [child for child in root.children if child.nested]
    hinted = [child for child in nested if splits_in(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", child.path.name))]
    if len(hinted) > 1 and not all(child.split for child in hinted):
        raise DatasetError(
            f"{root.path} has folders that look like splits ({_names(hinted)}), but would be read as "
            "classes. Rename them to train, val and test, or if they are classes, to names without those words."
        )
    if len(nested) == len(root.children) > 1:
        shared = set.intersection(*({folder.path.name for folder in child.children} for child in nested))
        if len(shared) > 1:
            notes.append(
                f"The classes are {_names(nested)}, though each holds the folders {format_names(sorted(shared))}. "
                "If those are the classes, rename the outer folders to train, val and test, or merge them."
            )


def _by_split(parent: _Folder) -> dict[str, _Folder]:
    found: dict[str, _Folder] = {}
    for child in parent.children:
        if child.split and found.setdefault(child.split, child) is not child:
            raise DatasetError(
                f"{parent.path} has two folders for the {child.split} split: "
                f"{_names([found[child.split], child])}. Merge them, or move one away."
            )
    return found


def _samples(folder: _Folder, class_folder: _Folder) -> list[Record]:
    label = normalise(class_folder.path.name)
    return [Record(image, label) for image in folder.images]


def _note_unused(folder: _Folder, notes: list[str]) -> None:
    add_note(notes, "Left out", folder.loose, "image", "in no class folder")
    add_note(notes, "Ignored", folder.empty, "folder", "with no images")


def _names(folders: Iterable[_Folder]) -> str:
    return format_names(f"{folder.path.name}/" for folder in folders)


LAYOUT = Layout("classes", None, lambda job: read_labelled_images(unsharded(job)), tentative=True)
