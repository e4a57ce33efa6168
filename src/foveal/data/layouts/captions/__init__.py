"""Images with captions. Each pair is read as a record whose label is the caption."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from foveal.data.dataset import SPLITS, Dataset, Record, in_split_order
from foveal.data.io.files import is_image_name, naming_os_errors, subfolders
from foveal.data.io.text import Place, read_head, read_lines, read_text
from foveal.data.layouts import Layout
from foveal.data.layouts.captions.files import MAX_DEPTH, candidates, finder_for, has_class_folders, split_in_name
from foveal.data.layouts.captions.formats import (
    PREVIEW_CHARACTERS,
    Caption,
    find_caption_header,
    is_coco,
    is_token_file,
    read_caption_list,
    read_coco_captions,
    read_tokens,
)
from foveal.data.layouts.common import MAX_CAPTION_CHARACTERS, add_note, clean, detector, existing_path, unsharded
from foveal.data.layouts.image_lists import PATH_COLUMNS, ListRow, is_json, list_role, refuse_spreadsheet
from foveal.data.layouts.labels.lists import read_list, read_lists_in
from foveal.data.layouts.splits import one_file_per_split
from foveal.errors import DatasetError
from foveal.text import counted, format_names

__all__ = ["clean", "has_captions", "read_captions", "read_texts"]

_EXPECTED = "Give a CSV file with the header image,caption and a line for each pair, or COCO's captions JSON."


class _Captions(NamedTuple):
    file: Path
    layout: str
    read: Callable[[list[str]], Iterator[Caption]]  # It adds to the notes.
    certain: bool = True  # False if the file could as well be a list of classes.


@detector
def has_captions(path: Path) -> bool:
    """Whether a file or folder holds captions rather than classes. It opens no image."""
    if not path.is_dir():
        return path.is_file() and (found := _detect(path)) is not None and found.certain
    folder, files = _search(path)
    # As for classes, a list with the name of a split takes precedence over the folders beside it.
    for file in sorted((file for file in files if file.parent == folder and list_role(file)), key=_rank):
        if found := _try_detect(file):
            return found.certain
        if _names_images(file):
            return False
    return any(found and found.certain for found in map(_try_detect, files)) and not has_class_folders(path)


def read_captions(source: str | os.PathLike[str]) -> Dataset:
    """Read a caption file, or a folder of them. A list with no captions gives its labels. Nothing is decoded."""
    path = existing_path(source, _EXPECTED)
    if is_image_name(path.name) and not path.is_dir():
        raise DatasetError(f"{path} is a single image. {_EXPECTED}")
    refuse_spreadsheet(path)
    notes: list[str] = []
    with naming_os_errors():
        folder, files = _search(path) if path.is_dir() else (None, [])
        chosen = _choose(folder, files, notes) if folder else list(filter(None, [_detect(path)]))
        data = _combine(path, chosen, notes) if chosen else _read_labels(path, folder)
    if not data.splits:
        raise DatasetError(f"{path} has no image with a caption. {_EXPECTED}")
    return _without_repeats(data)


def _detect(file: Path) -> _Captions | None:
    text = read_text(file)
    if is_json(file):
        if is_coco(text) and re.search(r'"caption"\s*:', text):
            return _Captions(file, "COCO captions", partial(read_coco_captions, file))
        return None
    if is_token_file(text):
        return _Captions(file, "Flickr caption tokens", lambda notes: read_tokens(file, text))
    if header := find_caption_header(file, text):
        return _Captions(
            file, "a list of images and captions", partial(read_caption_list, file, text, header), header.certain
        )
    return None


def _try_detect(file: Path) -> _Captions | None:
    """For a file that nobody named, and that may not even be text."""
    with suppress(DatasetError):
        return _detect(file)
    return None


def _rank(file: Path) -> tuple[int, bool]:
    return SPLITS.index(list_role(file) or "train"), file.suffix.lower() == ".txt"


def _names_images(file: Path) -> bool:
    head = read_head(file, PREVIEW_CHARACTERS)
    header = ListRow(1, re.split(r"[\t;,|]", head.partition("\n")[0]))
    return any(map(is_image_name, re.split(r'[\s;,|"]', head))) or (
        len(header.cells) > 1 and header.column_named(PATH_COLUMNS) is not None
    )


def _search(folder: Path) -> tuple[Path, list[Path]]:
    """The folder with files that may hold captions, and those files. Unzipping often leaves them a level down."""
    below = folder
    for _ in range(MAX_DEPTH + 1):
        files = candidates(below)
        if any(not file.stem.lower().startswith(("readme", "licen")) for file in files):
            return below, files
        if len(children := subfolders(below)) != 1:
            break
        (below,) = children
    return folder, []


def _choose(folder: Path, files: list[Path], notes: list[str]) -> list[_Captions]:
    """One file for each split. With no file named for training, it is the one that is named for no split."""
    splits, found = {file: split_in_name(file) for file in files}, {}
    for file, split in splits.items():
        expected = split or re.search("caption|token", file.name.lower())  # So its errors are reported.
        if captions := (_detect if expected else _try_detect)(file):
            found[file] = captions
    named = [(splits[file], file) for file in found if splits[file]]
    unnamed = [file for file in found if not splits[file]]
    if "train" in dict(named):
        named += [(None, file) for file in unnamed]
    else:
        named += [("train", file) for file in [file for file in unnamed if found[file].certain] or unnamed]
    chosen = one_file_per_split(folder, named, "caption files", notes)
    for file, split in splits.items():
        if chosen and split == "test" and split not in chosen:
            notes.append(f"Left out {file.name}, which has no captions.")
        elif chosen and split and split not in chosen:
            raise DatasetError(
                f"{file} is named for a split, but has no captions. "
                "Write it like the caption files beside it, with the same header, or move it away."
            )
    return [found[chosen[split]] for split in SPLITS if split in chosen]


def _combine(source: Path, chosen: list[_Captions], notes: list[str]) -> Dataset:
    splits: dict[str, list[Record]] = defaultdict(list)
    for file, _, read, _ in chosen:
        own = split_in_name(file) or "train"
        pairs, empty = defaultdict(list), []
        for pair in read(notes):
            if re.match(r"https?://", pair.image):
                raise pair.place.error("the image is a web address. Download it, and give the file's path.")
            if caption := _checked(pair.text, pair.place):
                pairs[pair.split or own].append((pair.image, caption))
            else:
                empty.append(f"{pair.place.unit} {pair.place.number}")
        add_note(notes, "Skipped", empty, "empty caption", f"in {file.name}")
        for split, members in pairs.items():
            paths = finder_for(file, split).resolve(name for name, _ in members)
            splits[split] += [Record(paths[name], caption) for name, caption in members]
    layout = f"{' and '.join(dict.fromkeys(c.layout for c in chosen))} ({format_names(c.file.name for c in chosen)})"
    return Dataset(source, layout, in_split_order(splits), notes)


def _read_labels(source: Path, folder: Path | None) -> Dataset:
    """A list of paths and labels, with each label as the caption."""
    if not folder and is_json(source) and is_coco(read_text(source)):
        raise DatasetError(f"{source} has annotations but no captions. Give COCO's captions_*.json.")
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


def _without_repeats(data: Dataset) -> Dataset:
    splits = {split: list(dict.fromkeys(samples)) for split, samples in data.splits.items()}
    repeats = sum(len(data.splits[split]) - len(samples) for split, samples in splits.items())
    notes = [f"Left out {counted(repeats, 'repeat')} of the same image and caption."] if repeats else []
    return replace(data, splits=splits, notes=data.notes + notes)


def _checked(text: str, place: Place) -> str:
    """The cleaned text, unless it is too long to be a caption."""
    if len(text := text.strip()) > MAX_CAPTION_CHARACTERS:
        raise place.error(
            f"the text has {len(text):,} characters, over the limit of {MAX_CAPTION_CHARACTERS:,}. Shorten it."
        )
    return clean(text)


def read_texts(path: str | os.PathLike[str]) -> list[str]:
    """The texts of a file that has one on each line: cleaned, in order, and each once."""
    file = Path(os.path.expanduser(path))
    if is_image_name(file.name):
        raise DatasetError(f"{file} is an image. Give a text file with one text on each line.")
    texts = (_checked(line, Place(file, number)) for number, line in read_lines(file))
    if not (distinct := list(dict.fromkeys(texts))):
        raise DatasetError(f"{file} has no texts. Write one on each line.")
    return distinct


LAYOUT = Layout("captions", has_captions, lambda job: read_captions(unsharded(job)), task="match", tentative=True)
