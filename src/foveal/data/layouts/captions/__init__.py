"""Images with captions. Each pair is read as a record whose label is the caption."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from foveal.data.dataset import SPLITS, Dataset, Record, in_split_order
from foveal.data.io.delimited import find_column
from foveal.data.io.files import entries_of, holds_images, is_image_name, naming_os_errors, subfolders
from foveal.data.io.tables.read import BINARY_SUFFIXES
from foveal.data.io.text import read_head, read_lines
from foveal.data.layouts import Layout
from foveal.data.layouts.captions.formats import Format, format_of
from foveal.data.layouts.coco import OTHER_KINDS
from foveal.data.layouts.common import MAX_CAPTION_CHARACTERS, add_note, clean, detector, existing_path, unsharded
from foveal.data.layouts.image_lists import LIST_SUFFIXES, PATH_COLUMNS, list_role, list_split
from foveal.data.layouts.labels.lists import read_list, read_lists_in
from foveal.data.layouts.search import MAX_CANDIDATES, Finder
from foveal.data.layouts.splits import one_file_per_split
from foveal.data.split_names import split_in
from foveal.errors import DatasetError
from foveal.text import counted, format_names, quoted

__all__ = ["clean", "has_captions", "read_captions", "read_texts"]

MAX_DEPTH = 3

_USUAL_NAME = re.compile(r"(?i)(?:captions?|token|labels|metadata|train|val|test)(?:[a-z_]*|20\d\d|[28]00)\.\w+$")
_EXPECTED = "Give a CSV file with the header image,caption and a line for each pair, or COCO's captions JSON."


@detector
def has_captions(path: Path) -> bool:
    """Whether a file or folder holds captions rather than classes. It opens no image."""
    if not path.is_dir():  # A workbook is slow to open, and nearly always holds measurements.
        is_text = path.is_file() and path.suffix.lower() not in BINARY_SUFFIXES
        return bool(is_text and (found := format_of(path)) and found.certain)
    folder, files = _search(path)
    # As for classes, a list with the name of a split takes precedence over the folders beside it.
    roles = {file: role for file in files if file.parent == folder and (role := list_role(file))}
    for file in sorted(roles, key=lambda file: (SPLITS.index(roles[file]), file.suffix.lower() == ".txt")):
        if found := _try_format(file):
            return found.certain
        head = read_head(file, 2**16)
        header = re.split(r"[\t;,|]", head.partition("\n")[0])
        is_headed = len(header) > 1 and find_column(header, PATH_COLUMNS) is not None
        if is_headed or any(map(is_image_name, re.split(r'[\s;,|"]', head))):
            return False
    return any(found and found.certain for found in map(_try_format, files)) and not _has_class_folders(path)


@naming_os_errors()
def read_captions(source: str | os.PathLike[str]) -> Dataset:
    """Read a caption file, or a folder of them. A list with no captions gives its labels. Nothing is decoded."""
    path = existing_path(source, _EXPECTED)
    if is_image_name(path.name) and not path.is_dir():
        raise DatasetError(f"{path} is a single image. {_EXPECTED}")
    notes: list[str] = []
    if path.is_dir():
        folder, files = _search(path)
        chosen = _choose(folder, files, notes)
    else:
        folder, chosen = None, {path: found} if (found := format_of(path)) else {}
    data = _combine(path, chosen, notes) if chosen else _read_labels(path, folder)
    if not data.splits:
        raise DatasetError(f"{path} has no image with a caption. {_EXPECTED}")
    distinct = replace(data, splits={split: list(dict.fromkeys(records)) for split, records in data.splits.items()})
    repeats = len(data.records) - len(distinct.records)
    return distinct.noting(f"Left out {counted(repeats, 'repeat')} of the same image and caption.") if repeats else data


def _split_in(name: str) -> str | None:
    """The split of val_captions or captions_val2017."""
    return split_in(re.sub(r"(?i)captions?|annotations?|images?", " ", name))


def _try_format(file: Path) -> Format | None:
    """For a file that nobody named, and that may not even be text."""
    with suppress(DatasetError):
        return format_of(file)
    return None


def _search(folder: Path, depth: int = MAX_DEPTH) -> tuple[Path, list[Path]]:
    """The folder with files that may hold captions, and those files. Unzipping often leaves them a level down."""
    children, files = subfolders(folder), []
    for place in (folder, *(child for child in children if child.name.lower() == "annotations")):
        names = sorted(name for name in entries_of(place).files if name.lower().endswith(LIST_SUFFIXES))
        names = [name for name in names if not name.lower().startswith(("instances_", "readme", "licen", *OTHER_KINDS))]
        if len(names) > MAX_CANDIDATES:  # Some data sets have a text file for each image.
            names = sorted(filter(_USUAL_NAME.search, names), key=len)[:MAX_CANDIDATES]
        files += [place / name for name in names if os.path.isfile(place / name)]
    return _search(children[0], depth - 1) if depth and not files and len(children) == 1 else (folder, files)


def _has_class_folders(folder: Path, depth: int = MAX_DEPTH) -> bool:
    """Whether images are sorted into several folders that are not splits, here or a little further down."""
    below = [child for child in subfolders(folder) if child.name.lower() != "annotations" and holds_images(child)]
    if len(below) > 1 and sum(_split_in(child.name) is not None for child in below) < 2:
        return True
    return depth > 0 and any(_has_class_folders(child, depth - 1) for child in below)


def _choose(folder: Path, files: list[Path], notes: list[str]) -> dict[Path, Format]:
    """One file for each split. With no file named for training, it is the one that is named for no split."""
    splits, formats = {file: list_split(file) or _split_in(file.stem) for file in files}, {}
    for file, split in splits.items():
        expected = split or re.search("caption|token", file.name.lower())  # So its errors are reported.
        if found := (format_of if expected else _try_format)(file):
            formats[file] = found
    if any(found.certain and not splits[file] for file, found in formats.items()):
        formats = {file: found for file, found in formats.items() if found.certain or splits[file]}
    chosen = one_file_per_split(folder, ((splits[file], file) for file in formats), "caption files", notes)
    chosen = {split or "train": file for split, file in chosen.items()}
    for file, split in splits.items():
        if chosen and split == "test" and split not in chosen:
            notes.append(f"Left out {file.name}, which has no captions.")
        elif chosen and split and split not in chosen:
            raise DatasetError(
                f"{file} is named for a split, but has no captions. "
                "Write it like the caption files beside it, with the same header, or move it away."
            )
    return {chosen[split]: formats[chosen[split]] for split in SPLITS if split in chosen}


def _combine(source: Path, chosen: dict[Path, Format], notes: list[str]) -> Dataset:
    splits: dict[str, list[Record]] = defaultdict(list)
    for file, found in chosen.items():
        own, finder, empty = list_split(file) or _split_in(file.stem) or "train", cache(partial(Finder, file)), []
        for name, text, split in found.read(file, notes):
            if name.startswith(("http://", "https://")):
                raise DatasetError(f"{file}: {quoted(name)} is a web address. Download it, and give the file's path.")
            if caption := _checked(file, text):
                splits[split or own].append(Record(finder(split or own).resolve(name), caption))
            else:
                empty.append(name)
        add_note(notes, "Skipped", empty, "empty caption", f"in {file.name}")
    layouts = " and ".join(dict.fromkeys(found.layout for found in chosen.values()))
    return Dataset(source, f"{layouts} ({format_names(file.name for file in chosen)})", in_split_order(splits), notes)


def _read_labels(source: Path, folder: Path | None) -> Dataset:
    """A list of paths and labels, with each label as the caption."""
    try:
        data = read_lists_in(folder) if folder else read_list(source)
    except DatasetError as error:
        cause = str(error).partition("\n")[0]
        raise DatasetError(
            f"Found no captions in {source}. {_EXPECTED}\nNor can labels stand in for them: {cause}"
        ) from error
    if not data:
        raise DatasetError(f"{source} has no caption file. {_EXPECTED}")
    data = replace(data, source=source).mapped(lambda record: record._replace(label=clean(record.label)))
    return data.noting("Found no column of captions, so each image's label is its caption.")


def _checked(file: Path, text: str) -> str:
    """The cleaned text, unless it is too long to be a caption."""
    if len(text := text.strip()) > MAX_CAPTION_CHARACTERS:
        raise DatasetError(
            f"{file}: {quoted(text)} is over the limit of {MAX_CAPTION_CHARACTERS:,} characters. Cut it."
        )
    return clean(text)


def read_texts(path: str | os.PathLike[str]) -> list[str]:
    """The texts of a file that has one on each line: cleaned, in order, and each once."""
    file = Path(os.path.expanduser(path))
    if is_image_name(file.name):
        raise DatasetError(f"{file} is an image. Give a text file with one text on each line.")
    if not (distinct := list(dict.fromkeys(_checked(file, line) for _, line in read_lines(file)))):
        raise DatasetError(f"{file} has no texts. Write one on each line.")
    return distinct


LAYOUT = Layout("captions", has_captions, lambda job: read_captions(unsharded(job)), task="match", tentative=True)
