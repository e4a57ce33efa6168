"""Tell labelled texts from other data, and find the tables of splits or the .txt files of classes."""

import os
import re
from collections.abc import Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from foveal.data.dataset import SPLITS
from foveal.data.io.files import (
    entries_of,
    is_hidden,
    is_image_name,
    is_model_folder,
    list_folder,
    naming_os_errors,
    sample_folders,
    subfolders,
)
from foveal.data.io.tables.grid import NESTED, column_key, has_column, is_missing
from foveal.data.io.tables.numbers import looks_numeric
from foveal.data.io.text import read_head
from foveal.data.layouts.common import add_note, detector
from foveal.data.layouts.folders import Folder, arrange
from foveal.data.layouts.texts.encoding import is_listops
from foveal.data.layouts.texts.tables import (
    SAMPLE_ROWS,
    TEXT_SUFFIXES,
    TextColumns,
    likely_labels,
    likely_texts,
    open_texts,
    with_one_hot_labels,
)
from foveal.data.split_names import split_of, words_in
from foveal.errors import DatasetError

_IMAGE_COLUMNS = {"image", "img", "imageid", "imgid", "imagepath", "imgpath", "imagename", "imagefile", "photo"}
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]\w{1,3}")


@detector
def has_texts(path: Path) -> bool:
    """Whether `path` evidently holds labelled texts, going by its first rows or files."""
    if not path.is_dir():
        return path.suffix.lower() in TEXT_SUFFIXES and _is_table_of_texts(path)
    if tables := split_tables(folder := unwrapped(path), TextColumns()):
        return _is_table_of_texts(next(iter(tables.values()))[0])
    return _has_class_folders(folder)


def _is_table_of_texts(path: Path) -> bool:
    layout, table = open_texts(path, TextColumns(), top=True)
    if layout in ("ListOps", "LRA retrieval"):
        return True
    rows = [cells for _, cells in islice(with_one_hot_labels(table, table.rows, TextColumns()), SAMPLE_ROWS)]
    columns = dict(zip(table.header, zip_longest(*rows, fillvalue=""), strict=False))
    listops = any(is_listops(cell) for cells in rows for cell in cells)
    texts = likely_texts(table.header, listops=listops)
    if not texts or not likely_labels(table.header) or _IMAGE_COLUMNS & set(map(column_key, table.header)):
        return False
    if any(_most([is_image_name(cell) for cell in cells]) for cells in columns.values()):
        return False
    return not rows or any(_most([_is_text(cell) for cell in columns.get(names[0], ())]) for names in texts)


def _has_class_folders(root: Path) -> bool:
    """Clouds, series and the boxes of images come in .txt files too, but those hold mostly numbers."""
    samples = []
    for folder, files in sample_folders(root):
        if folder != root and any(is_image_name(path.name) for path in files):
            return False
        if files and not all(map(split_of, folder.relative_to(root).parts)):
            texts = list(filter(is_txt, files))
            samples.append(2 * len(texts) >= len(files) and any(map(_starts_with_words, texts[:3])))
    return len(samples) > 1 and _most(samples)


def _starts_with_words(path: Path) -> bool:
    text = read_head(path, 2048)
    return sum(map(str.isalpha, text)) > 2 * sum(map(str.isdigit, text)) or is_listops(text)


def _is_text(cell: str) -> bool:
    return cell != NESTED and any(map(str.isalpha, cell)) and not (len(cell) < 300 and _is_value(cell))


def _is_value(cell: str) -> bool:
    return looks_numeric(cell) or is_missing(cell) or bool(_FILE_NAME.fullmatch(cell))


def _most(flags: Sequence[bool]) -> bool:
    return 2 * sum(flags) > len(flags)


class TextFile(NamedTuple):
    path: Path
    split: str
    label: str | None


def is_txt(path: Path) -> bool:
    return path.suffix.lower() == ".txt"


def is_plain(path: Path, wanted: TextColumns) -> bool:
    """Whether a file is one text. Spreadsheets also save tables as .txt, and those name their columns."""
    if not is_txt(path):
        return False
    try:
        _, table = open_texts(path, wanted, top=True)
    except DatasetError:
        return True
    header = table.header
    if wanted.columns:
        texts = all(has_column(header, name) for name in wanted.columns)
    else:
        texts = bool(likely_texts(header, listops=True))
    labels = has_column(header, wanted.target) if wanted.target else bool(likely_labels(header))
    # Between commas, one usual name may as well be a word of prose.
    return not (texts and (labels or table.delimiter in ("\t", None)))


def split_tables(folder: Path, wanted: TextColumns) -> dict[str, list[Path]]:
    """The files named for each split, such as `dev.tsv` and `basic_val.tsv`. A bare name wins over longer ones."""
    with naming_os_errors():
        names = [name for name in entries_of(folder).files if name.lower().endswith(TEXT_SUFFIXES)]
    found: dict[str, list[Path]] = {split: [] for split in SPLITS}
    for name in names:
        if name.startswith("~$"):  # Excel's lock on a file that is open.
            continue
        splits = {split for word in words_in(name) if (split := split_of(word))}
        if len(splits) == 1 and os.path.isfile(folder / name) and not is_plain(folder / name, wanted):
            found[splits.pop()].append(folder / name)
    return {split: [p for p in paths if split_of(p.stem)] or paths for split, paths in found.items() if paths}


def text_files(folder: Path, notes: list[str], *, labelled: bool) -> tuple[str, list[TextFile]]:
    """The layout's name, and the .txt files of `[split/]class/` or `class/split/` folders, or of any if unlabelled."""
    listing = list_folder(folder)
    others = [*listing.images, *(path for path in listing.ignored if not is_hidden(path.name))]
    layout, placed = arrange(Folder.of(folder, filter(is_txt, others)), notes)
    # IMDb keeps its reviews with no label in "unsup", beside the classes.
    every = [TextFile(path, split or "train", None if label == "unsup" else label) for path, split, label in placed]
    files = [file for file in every if file.label or not labelled]
    if not files:
        wish = "a folder of .txt files for each class" if labelled else ".txt files"
        raise DatasetError(
            f"{folder} has no {'labelled ' * labelled}texts. Give a table or JSON Lines file, a folder with "
            f"such files named train, val and test, or {wish}."
        )
    loose = [x.path for x in placed if x.label and not x.split and "split" in layout]
    add_note(notes, "Took for training", loose, "file", "in no split folder")
    unclassified = [file.path.relative_to(folder) for file in every if labelled and not file.label]
    add_note(notes, "Left out", unclassified, ".txt file", "in no class")
    add_note(notes, "Ignored", [x.relative_to(folder) for x in others if not is_txt(x)], "file", "not named .txt")
    return layout if any(file.label for file in files) else "text files", files


def unwrapped(folder: Path) -> Path:
    """The data's own folder, where unpacking an archive has put it alone inside another."""
    try:
        [name] = islice((x for x in os.listdir(folder) if not (is_hidden(x) or is_model_folder(folder / x))), 2)
        inner = folder / name
        return (
            inner
            if not split_of(name) and (len(subfolders(inner)) > 1 or split_tables(inner, TextColumns()))
            else folder
        )
    except (OSError, ValueError):
        return folder
