"""Find the files of one data set of series, and the reader for each."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from foveal.data.dataset import SPLITS, Dataset
from foveal.data.io.files import is_hidden, naming_os_errors
from foveal.data.io.tables.read import TABLE_SUFFIXES
from foveal.data.io.text import read_head
from foveal.data.layouts.common import detector
from foveal.data.layouts.series.activity import is_activity, read_activity
from foveal.data.layouts.series.archives import ARCHIVE_NAME, is_ts, is_ucr, read_ts, read_ucr
from foveal.data.layouts.series.roles import SeriesColumns
from foveal.data.split_names import split_of
from foveal.errors import DatasetError
from foveal.text import format_names

SUFFIXES = (".ts", ".tsv", ".txt")  # Of one split in several formats, the earliest is read.
_READ = ("", *SUFFIXES, *TABLE_SUFFIXES)
_SPLIT_FILE = re.compile(r"(train|val|test|dev)[a-z]*(\.\w+)?$", re.IGNORECASE)
_MAX_ENTRIES, _MAX_FOLDERS = 2000, 30  # Only so many are listed, so that a folder of images is passed over quickly.


@detector
def has_series(path: Path) -> bool:
    """Whether it is a .ts file, a UCR text file, the Human Activity file, or a folder of such. Tables do not count."""
    return bool(_series_files(path) or _data_folders(path)) if path.is_dir() else is_series_file(path)


def name_and_split(path: Path) -> tuple[str, str | None]:
    """Such as ("GunPoint", "train") for GunPoint_TRAIN.ts, and ("", "test") for test.csv."""
    *name, last = re.split(r"[-_. ](?=[^-_. ]*$)", path.stem)
    split = split_of(last)
    return ("".join(name), split) if split else (path.stem, None)


def find_series_files(path: Path) -> tuple[dict[str, Path], list[str]]:
    """The file of each split, and notes. A file that is given by itself is "train", whatever its name."""
    with naming_os_errors():
        if path.is_dir():
            return _in_folder(path)
        if not path.is_file():
            problem = "is not a file or folder" if path.exists() else "does not exist"
            raise DatasetError(f"{path} {problem}. Check the path.")
    return {"train": path}, _note_siblings(path)


def _entries(folder: Path, keep: Callable[[os.DirEntry[str]], bool]) -> list[Path]:
    with os.scandir(folder) as scan:
        # A split must be found however many other files lie beside it.
        seen = (entry for at, entry in enumerate(scan) if at < _MAX_ENTRIES or _SPLIT_FILE.search(entry.name))
        visible = (entry for entry in seen if not is_hidden(entry.name))
        return sorted(folder / entry.name for entry in visible if keep(entry) and not entry.name.startswith("~$"))


def _series_files(folder: Path) -> list[Path]:
    def is_likely(path: Path) -> bool:
        return path.suffix.lower() == ".ts" or path.stem.lower().startswith("conflong") or bool(name_and_split(path)[1])

    files = _entries(folder, os.DirEntry.is_file)
    return [path for path in files if (len(files) == 1 or is_likely(path)) and is_series_file(path)]


def _data_folders(folder: Path) -> list[Path]:
    return [inner for inner in _entries(folder, os.DirEntry.is_dir)[:_MAX_FOLDERS] if _series_files(inner)]


def _candidates(folder: Path) -> list[Path]:
    """A file that is named as a split counts even if it is damaged, so that it is reported and not dropped."""
    files = [path for path in _entries(folder, os.DirEntry.is_file) if path.suffix.lower() in _READ]
    splits = [path for path in files if name_and_split(path)[1]]
    if series := _series_files(folder):
        names = {name_and_split(path)[0].lower() for path in series}
        return sorted({*series, *(path for path in splits if name_and_split(path)[0].lower() in names)})
    return splits or [path for path in files if path.suffix and not path.stem.lower().startswith(("readme", "licen"))]


def _in_folder(folder: Path) -> tuple[dict[str, Path], list[str]]:
    files = _candidates(folder)
    if not any(name_and_split(path)[1] or is_series_file(path) for path in files) and (inner := _data_folders(folder)):
        return _in_subfolders(folder, inner)
    sets: dict[str, list[Path]] = {}
    for path in files:
        sets.setdefault(name_and_split(path)[0].lower(), []).append(path)
    if not sets:
        raise DatasetError(
            f"{folder} has no series. Give a .ts file, a table, or a folder with NAME_TRAIN and NAME_TEST files."
        )
    notes = []
    # The archive keeps variants, such as NAME_eq_TRAIN.ts, beside the data set that the folder is named for.
    own = sets.get(folder.resolve().name.lower(), [])
    if len(sets) > 1 and any(name_and_split(path)[1] for path in own):
        notes.append(
            f"Left out {format_names(path.name for path in files if path not in own)}: {folder} has another name."
        )
        files = own
    elif len(sets) > 1:
        raise DatasetError(
            f"{folder} has several data sets: {format_names(paths[0].name for paths in sets.values())}. "
            "Pick one: give its file, or a folder with only its files."
        )
    found = {}
    for split in SPLITS:
        if formats := sorted((path for path in files if name_and_split(path)[1] == split), key=_rank):
            found[split] = formats[0]
    found = found or {"train": min(files, key=_rank)}
    if others := [path.name for path in files if path not in found.values()]:
        notes.append(
            f"Read {format_names(path.name for path in found.values())} in {folder}, and not {format_names(others)}."
        )
    return found, notes


def _in_subfolders(folder: Path, inner: list[Path]) -> tuple[dict[str, Path], list[str]]:
    files = {split_of(path.name): _series_files(path) for path in inner}
    if None not in files and len(files) == len(inner) and all(len(paths) == 1 for paths in files.values()):
        return {split: files[split][0] for split in SPLITS if split in files}, []
    if len(inner) == 1:
        return _in_folder(inner[0])
    raise DatasetError(
        f"{folder} has several data sets, such as {format_names(path.name for path in inner)}. "
        f"Pick one, such as {inner[0]}."
    )


def _rank(path: Path) -> int:
    suffix = path.suffix.lower()
    return SUFFIXES.index(suffix) if suffix in SUFFIXES else len(SUFFIXES)


def _note_siblings(path: Path) -> list[str]:
    name, split = name_and_split(path)
    try:
        beside = _entries(path.parent, os.DirEntry.is_file) if split == "train" else []
    except OSError:
        return []
    tests = [other for other in beside if name_and_split(other) == (name, "test") and other.suffix == path.suffix]
    return [
        f"Read {path.name} alone. Give its folder, {path.parent}, to add {test.name} as the test split."
        for test in tests[:1]
    ]


def reader_for(path: Path, *, expected: bool = True) -> Callable[[Path, SeriesColumns], Dataset] | None:
    """None for a table. Unless the file is `expected` to hold series, only a clear case counts."""
    start = read_head(path, 2**18)
    readers = ((is_ts, read_ts), (is_ucr, read_ucr), (is_activity, read_activity))
    return next((read for fits, read in readers if fits(path, start, expected)), None)


def is_series_file(path: Path) -> bool:
    """Whether a file of unknown purpose holds series, other than as a table."""
    suffix = path.suffix.lower()
    named = suffix in SUFFIXES or (suffix in ("", ".csv") and ARCHIVE_NAME.fullmatch(path.stem))
    return bool(named and reader_for(path, expected=False))
