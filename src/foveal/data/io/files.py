"""Walk folders, and tell images from other files by name."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from foveal.errors import DatasetError
from foveal.text import normalise

MAX_LEVELS = 64
MAX_VISITS = 32  # Of one folder, by different links. A few links among neighbours can make millions of ways.

HEIC_SUFFIXES = (".heic", ".heif", ".hif")
RAW_SUFFIXES = (".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw")
# Photos that cannot be decoded count as images too, so that they are named as unreadable and never dropped unseen.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".svs", ".btf", ".jp2", ".jxl", ".dcm", *HEIC_SUFFIXES, *RAW_SUFFIXES),
)
_SYSTEM_FOLDERS = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
_MODEL_FILES = {".lock"}, {"resume.safetensors"}, {"config.json", "model.safetensors"}
_SAMPLE_SIZE = 300  # Folders, or names in one.


class Entries(NamedTuple):
    """The names in a folder, in the same order on every system."""

    folders: list[str]
    files: list[str]
    hidden: list[str]


class Listing(NamedTuple):
    images: list[Path]
    folders: list[Path]
    ignored: list[Path]  # Hidden files and folders, and files that are not images.


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() in _SYSTEM_FOLDERS


@contextmanager
def naming_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DatasetError(
            f"Cannot read {error.filename}: {error.strerror}. Check the path and its permissions."
        ) from error


def entries_of(folder: Path) -> Entries:
    """Model folders are left out, since `foveal train .` writes them among the data."""
    entries = Entries([], [], [])
    with os.scandir(folder) as scan:
        for entry in sorted(scan, key=lambda entry: (normalise(entry.name), entry.name)):
            if is_hidden(entry.name):
                entries.hidden.append(entry.name)
            elif not _is_folder(entry):
                entries.files.append(entry.name)
            elif not is_model_folder(entry):
                entries.folders.append(entry.name)
    return entries


def subfolders(folder: Path) -> list[Path]:
    """As in `entries_of`, but quicker among many images."""
    with os.scandir(folder) as scan:
        return sorted(
            folder / x.name for x in scan if _is_folder(x) and not is_hidden(x.name) and not is_model_folder(x)
        )


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def is_model_folder(folder: os.PathLike[str], depth: int = 2) -> bool:
    """Whether this is a model folder, or holds nothing but those."""
    entries = []
    with suppress(OSError), os.scandir(folder) as scan:
        for entry in islice(scan, _SAMPLE_SIZE):
            if is_image_name(entry.name):
                return False
            entries.append(entry)
    if any(map({entry.name for entry in entries}.issuperset, _MODEL_FILES)):
        return True
    visible = [entry for entry in entries if not is_hidden(entry.name)]
    return bool(depth and visible) and all(_is_folder(entry) and is_model_folder(entry, depth - 1) for entry in visible)


class Visits:
    """Lists a folder once however many links lead to it, and stops a walk that they lead round and round."""

    def __init__(self) -> None:
        self._real: dict[Path, str] = {}
        self._resolve = cache(os.path.realpath)
        self._entries: dict[str, Entries] = {}
        self._counts: Counter[str] = Counter()

    def real(self, folder: Path) -> str:
        if folder not in self._real:
            self._real[folder] = self._resolve(os.path.join(self._real.get(folder.parent, folder.parent), folder.name))
        return self._real[folder]

    def enter(self, folder: Path) -> Entries:
        self._counts[real := self.real(folder)] += 1
        if self._counts[real] > MAX_VISITS:
            raise DatasetError(
                f"Links lead to {real} in over {MAX_VISITS} ways. Remove those that the data does not need."
            )
        if real not in self._entries:
            self._entries[real] = entries_of(folder)
        return self._entries[real]


def walk(root: Path) -> Iterator[tuple[Path, Entries]]:
    """Each folder before those inside it. Links are followed, except back upwards."""
    visits = Visits()

    def below(folder: Path, above: set[str], level: int) -> Iterator[tuple[Path, Entries]]:
        if level > MAX_LEVELS:
            raise DatasetError(f"{root} is over the limit of {MAX_LEVELS} levels of folders. Move the data further up.")
        above = above | {visits.real(folder)}
        with naming_os_errors():
            entries = visits.enter(folder)
        yield folder, entries
        for name in entries.folders:
            if visits.real(folder / name) not in above:
                yield from below(folder / name, above, level + 1)

    return below(root, set(map(str, Path(os.path.realpath(root)).parents)), 0)


def holds_images(root: Path) -> bool:
    """Whether any of the first few hundred folders has an image."""
    with suppress(DatasetError):  # Reading the folder says what is wrong with it.
        return any(any(map(is_image_name, entries.files)) for _, entries in islice(walk(root), _SAMPLE_SIZE))
    return False


def sample_folders(root: Path, skip: Callable[[str], bool] = lambda name: False) -> Iterator[tuple[Path, list[Path]]]:
    """A bounded sample of folders and their files, to detect a layout by. Depth first, so that files are reached."""
    pending = [root]
    for _ in range(200):
        if not pending:
            return
        with suppress(OSError), os.scandir(folder := pending.pop()) as scan:
            paths = sorted(Path(entry) for entry in islice(scan, 500) if not is_hidden(entry.name))
            folders = set(filter(os.path.isdir, paths))
            pending += (path for path in paths if path in folders and not (skip(path.name) or is_model_folder(path)))
            yield folder, [path for path in paths if path not in folders]


def list_folder(root: Path) -> Listing:
    """Everything under `root`."""
    listing = Listing([], [], [])
    for folder, entries in walk(root):
        if folder != root:
            listing.folders.append(folder)
        listing.ignored.extend(folder / name for name in entries.hidden)
        for name in entries.files:
            (listing.images if is_image_name(name) else listing.ignored).append(folder / name)
    return listing
