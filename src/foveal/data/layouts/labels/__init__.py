"""Images with one label each, from class folders and lists."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from foveal.data.dataset import Dataset, Record, in_split_order
from foveal.data.io.files import Listing, is_image_name, list_folder
from foveal.data.layouts import Layout
from foveal.data.layouts.common import add_note, existing_path, unsharded
from foveal.data.layouts.folders import Folder, arrange
from foveal.data.layouts.labels.lists import read_list, read_lists_in
from foveal.data.layouts.masks.pairing import masks_among
from foveal.data.layouts.tree import folded
from foveal.errors import DatasetError
from foveal.text import counted

_EXPECTED = "Put the images in one folder per class, or list their paths and labels in a labels.csv."
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")


def read_labelled_images(path: str | os.PathLike[str], several: bool | None = None) -> Dataset:
    """Read `class/`, `split/class/` or `class/split/` folders, or a list of paths and labels. Nothing is decoded."""
    source = existing_path(path, "Give the folder or file that holds the data.")
    if not source.is_dir():
        if is_image_name(source.name):
            raise DatasetError(f"{source} is a single image. {_EXPECTED}")
        if source.suffix.lower() in _ARCHIVES:
            raise DatasetError(f"{source} is an archive. Unpack it, and give the folder.")
        return read_list(source, several)

    listing = list_folder(source)
    masks = masks_among(listing.images, source)
    top = Folder.of(source, (image for image in listing.images if image not in masks), strict=True)
    notes: list[str] = []
    if listed := _lists_in(top, several):
        # On Windows and macOS a list may spell a path in another case.
        used = {folded(os.path.abspath(record.input)) for record in listed.records}
        unlisted = [image for image in top.places if folded(os.path.abspath(image)) not in used]
        add_note(notes, "Left out", unlisted, "image", "with no label in a list")
        return replace(listed.noting(*notes), source=source)

    layout, placed = arrange(top, notes)
    splits = defaultdict(list)
    for image, split, label in placed:
        if label:
            splits[split or "train"].append(Record(image, label))
    if not splits or ("train" not in splits and any(x.split == "train" for x in placed)):
        found = f"{counted(len(placed), 'image')} but no class folders to train on" if placed else "no images"
        raise DatasetError(f"{source} has {found}. {_EXPECTED}")
    add_note(notes, "Left out", [x.path for x in placed if not x.label], "image", "in no class folder")
    add_note(notes, "Ignored", _empty_folders(listing), "folder", "with no images")
    beside = [path.relative_to(source) for path in sorted(masks)]
    add_note(notes, "Left out", beside, "mask", "among the photos (see --task segment)")
    add_note(notes, "Ignored", [path.relative_to(source) for path in listing.ignored], "hidden or non-image file")
    return Dataset(source, layout, in_split_order(splits), notes)


def _lists_in(folder: Folder, several: bool | None) -> Dataset | None:
    """Those of this folder, or of the one that it wraps."""
    if (listed := read_lists_in(folder.path, several)) or not (inner := folder.only_child) or inner.split:
        return listed
    return _lists_in(inner, several) if folder.is_wrapper else read_lists_in(inner.path, several)


def _empty_folders(listing: Listing) -> list[Path]:
    """The outermost of those that have no image at any depth."""
    used = {parts[:end] for parts in {image.parts[:-1] for image in listing.images} for end in range(len(parts) + 1)}
    return [folder for folder in listing.folders if folder.parts not in used and folder.parts[:-1] in used]


LAYOUT = Layout(
    "classes", None, lambda job: read_labelled_images(unsharded(job), job.config.multi_label), tentative=True
)
