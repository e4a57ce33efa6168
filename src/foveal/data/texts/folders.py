"""Find the tables of a folder's splits, or its .txt files and their classes."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from foveal.data.files import is_hidden, list_folder, subfolders
from foveal.data.labelled import SPLITS
from foveal.data.tables.header import columns_named
from foveal.data.text import counted, normalise, printable, some
from foveal.data.texts.columns import Wanted, likely_labels, likely_texts, split_of
from foveal.data.texts.formats import SUFFIXES, open_sheet
from foveal.errors import DatasetError


class TextFile(NamedTuple):
    path: Path
    split: str
    label: str | None


def is_txt(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def is_plain(path: Path, wanted: Wanted) -> bool:
    """Whether a file is one text. Spreadsheets also save tables as .txt, and those name their columns."""
    if not is_txt(path):
        return False
    try:
        sheet = open_sheet(path, wanted, probe=True)
    except DatasetError:
        return True
    header = sheet.header
    if wanted.columns:
        texts = all(columns_named(header, name) for name in wanted.columns)
    else:
        texts = bool(likely_texts(header, listops=True))
    labels = columns_named(header, wanted.target) if wanted.target else likely_labels(header)
    # Between commas, one usual name may as well be a word of prose.
    return not (texts and (labels or sheet.delimiter in ("\t", None)))


def split_tables(folder: Path, wanted: Wanted) -> dict[str, list[Path]]:
    """The files named for each split, such as `dev.tsv` and `basic_val.tsv`. A bare name wins over longer ones."""
    try:
        names = sorted(name for name in os.listdir(folder) if name.lower().endswith(SUFFIXES))
    except OSError as error:
        raise DatasetError(f"Cannot list {printable(folder)}: {error.strerror}. Check its permissions.") from error
    found: dict[str, list[Path]] = {split: [] for split in SPLITS}
    for name in names:
        if is_hidden(name) or name.startswith("~$"):  # Excel's mark on a file that is open.
            continue
        splits = {split for word in re.findall("[a-z]+", name.lower()) if (split := split_of(word))}
        if len(splits) == 1 and os.path.isfile(folder / name) and not is_plain(folder / name, wanted):
            found[splits.pop()].append(folder / name)
    return {split: [p for p in paths if split_of(p.stem)] or paths for split, paths in found.items() if paths}


def text_files(folder: Path, notes: list[str], *, labelled: bool) -> tuple[str, list[TextFile]]:
    """The layout's name, and the .txt files of `[split/]class/` or `class/split/` folders, or of any if unlabelled."""
    listing = list_folder(folder)
    others = [*listing.images, *(path for path in listing.ignored if not is_hidden(path.name))]
    places = {path: path.relative_to(folder).parts[:-1] for path in others if is_txt(path)}
    nested = [parts for parts in places.values() if parts]
    layout, at, split_at = "class folders", 0, None
    if any(split_of(parts[0]) for parts in nested):
        layout, at, split_at = "split/class folders", 1, 0
    elif nested and all(len(parts) > 1 and split_of(parts[1]) for parts in nested):
        layout, split_at = "class/split folders", 1
    files, strays = [], []
    for path, parts in places.items():
        split = "train" if split_at is None else split_of(parts[split_at]) if parts else None
        # IMDb keeps its reviews with no label in "unsup", beside the classes.
        label = normalise(parts[at]) if split and len(parts) > at and parts[at] != "unsup" else None
        if label or not labelled:
            files.append(TextFile(path, split or "train", label))
        else:
            strays.append(path.relative_to(folder))
    if not files:
        wish = "a folder of .txt files for each class" if labelled else ".txt files"
        raise DatasetError(
            f"{printable(folder)} has no {'labelled ' * labelled}texts. Give a table or JSON Lines file, a folder with "
            f"such files named train, val and test, or {wish}."
        )
    if strays:
        notes.append(f"Left out {counted(len(strays), '.txt file')} in no class: {some(strays, 3)}.")
    if rest := [path.relative_to(folder) for path in others if path not in places]:
        notes.append(f"Ignored {counted(len(rest), 'file')} not named .txt: {some(rest, 3)}.")
    return layout if any(file.label for file in files) else "text files", files


def unwrapped(folder: Path) -> Path:
    """The data's own folder, where unpacking an archive has put it alone inside another."""
    try:
        [name] = (name for name in os.listdir(folder) if not is_hidden(name))
        inner = folder / name
        return inner if not split_of(name) and (len(subfolders(inner)) > 1 or split_tables(inner, Wanted())) else folder
    except (OSError, ValueError):
        return folder
