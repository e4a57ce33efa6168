"""Find the tables of a folder's splits, or its .txt files and their classes."""

import os
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.files import is_hidden, is_output, list_folder, naming_os_errors, subfolders
from foveal.data.io.tables.header import has_column
from foveal.data.labelled import SPLITS, words_in
from foveal.data.layouts.item_layouts import class_layout, split_and_class, split_depth, split_of
from foveal.data.layouts.texts.columns import Wanted, likely_labels, likely_texts
from foveal.data.layouts.texts.formats import SUFFIXES, open_sheet
from foveal.errors import DatasetError
from foveal.text import counted, format_names, normalise, printable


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
        texts = all(has_column(header, name) for name in wanted.columns)
    else:
        texts = bool(likely_texts(header, listops=True))
    labels = has_column(header, wanted.target) if wanted.target else bool(likely_labels(header))
    # Between commas, one usual name may as well be a word of prose.
    return not (texts and (labels or sheet.delimiter in ("\t", None)))


def split_tables(folder: Path, wanted: Wanted) -> dict[str, list[Path]]:
    """The files named for each split, such as `dev.tsv` and `basic_val.tsv`. A bare name wins over longer ones."""
    with naming_os_errors():
        names = sorted(name for name in os.listdir(folder) if name.lower().endswith(SUFFIXES))
    found: dict[str, list[Path]] = {split: [] for split in SPLITS}
    for name in names:
        if is_hidden(name) or name.startswith("~$"):  # Excel's mark on a file that is open.
            continue
        splits = {split for word in words_in(name) if (split := split_of(word))}
        if len(splits) == 1 and os.path.isfile(folder / name) and not is_plain(folder / name, wanted):
            found[splits.pop()].append(folder / name)
    return {split: [p for p in paths if split_of(p.stem)] or paths for split, paths in found.items() if paths}


def text_files(folder: Path, notes: list[str], *, labelled: bool) -> tuple[str, list[TextFile]]:
    """The layout's name, and the .txt files of `[split/]class/` or `class/split/` folders, or of any if unlabelled."""
    listing = list_folder(folder)
    others = [*listing.images, *(path for path in listing.ignored if not is_hidden(path.name))]
    places = {path: path.relative_to(folder).parts[:-1] for path in others if is_txt(path)}
    depth = split_depth(places.values())
    files, strays = [], []
    for path, names in places.items():
        split, label = split_and_class(names, depth)
        # IMDb keeps its reviews with no label in "unsup", beside the classes.
        label = normalise(label) if label and label != "unsup" and (split or depth != 0) else None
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
    if depth and (loose := [file.path for file in files if not split_and_class(places[file.path], depth)[0]]):
        notes.append(f"Took for training {counted(len(loose), 'file')} in no split folder: {format_names(loose, 3)}.")
    if strays:
        notes.append(f"Left out {counted(len(strays), '.txt file')} in no class: {format_names(strays, 3)}.")
    if rest := [path.relative_to(folder) for path in others if path not in places]:
        notes.append(f"Ignored {counted(len(rest), 'file')} not named .txt: {format_names(rest, 3)}.")
    return class_layout(depth) if any(file.label for file in files) else "text files", files


def unwrapped(folder: Path) -> Path:
    """The data's own folder, where unpacking an archive has put it alone inside another."""
    try:
        [name] = islice((x for x in os.listdir(folder) if not (is_hidden(x) or is_output(folder / x))), 2)
        inner = folder / name
        return inner if not split_of(name) and (len(subfolders(inner)) > 1 or split_tables(inner, Wanted())) else folder
    except (OSError, ValueError):
        return folder
