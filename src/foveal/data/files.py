"""Find the image files under a folder."""

import os
from pathlib import Path
from typing import NamedTuple

from foveal.data.text import normalise, printable
from foveal.errors import DatasetError

HEIC_SUFFIXES = (".heic", ".heif", ".hif")
RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw")
# Photos that cannot be decoded count as images too, so that they are named as unreadable and never dropped unseen.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".jxl", ".dcm", *HEIC_SUFFIXES, *RAW_SUFFIXES),
)
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


class Listing(NamedTuple):
    images: list[Path]
    folders: list[Path]
    ignored: list[Path]  # Hidden files and folders, and files that are not images.


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


def subfolders(folder: Path) -> list[Path]:
    """The folders directly inside, but for hidden ones. No file is examined, so it is quick among many images."""
    with os.scandir(folder) as scan:
        return sorted(folder / entry.name for entry in scan if _is_folder(entry) and not is_hidden(entry.name))


def holds_images(root: Path) -> bool:
    """Whether any of the first few hundred folders has an image."""
    for _, (_, folders, names) in zip(range(300), os.walk(root), strict=False):
        folders[:] = sorted(name for name in folders if not is_hidden(name))
        if any(is_image_name(name) and not is_hidden(name) for name in names):
            return True
    return False


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def list_folder(root: Path) -> Listing:
    """Everything under `root`, in the same order on every system. Links are followed, except back upwards."""
    listing = Listing([], [], [])
    real_root = root.resolve()
    pending = [(root, {real_root, *real_root.parents})]
    while pending:
        folder, above = pending.pop()
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: (normalise(entry.name), entry.name))
        except OSError as error:
            raise DatasetError(
                f"Cannot list {printable(folder)}: {error.strerror}. Check the path and its permissions."
            ) from error
        below = []
        for entry in entries:
            path = folder / entry.name
            if is_hidden(entry.name):
                listing.ignored.append(path)
            elif not _is_folder(entry):
                (listing.images if is_image_name(entry.name) else listing.ignored).append(path)
            elif (real := path.resolve()) not in above:
                listing.folders.append(path)
                below.append((path, above | {real}))
        pending += reversed(below)
    return listing
