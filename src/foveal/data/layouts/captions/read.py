"""Images with captions: recognise them, and read each pair as a sample whose label is the caption."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.files import is_image_name, naming_os_errors, subfolders
from foveal.data.io.text import decode_start, read_start, read_text
from foveal.data.labelled import SPLITS, LabelledImages, Sample, in_split_order
from foveal.data.layouts.captions.coco import has_caption_key, is_coco, read_coco
from foveal.data.layouts.captions.files import MAX_DEPTH, candidates, finder_for, has_class_folders, split_in_name
from foveal.data.layouts.captions.lists import PROBE_CHARACTERS, find_header, is_token_file, read_pairs, read_tokens
from foveal.data.layouts.captions.splits import split_captions
from foveal.data.layouts.captions.text import Pair, checked, clean, read_texts
from foveal.data.layouts.labels.lists import is_json, read_list, read_lists_in, refuse_spreadsheet, role_of
from foveal.data.layouts.labels.rows import PATH_COLUMNS, Row
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable

__all__ = ["clean", "has_captions", "read_captions", "read_texts", "split_captions"]

_EXPECTED = "Give a CSV file with the header image,caption and a line for each pair, or COCO's captions JSON."


class _Captions(NamedTuple):
    file: Path
    layout: str
    read: Callable[[list[str]], Iterator[Pair]]
    """Gives the pairs, and adds to the notes."""
    certain: bool = True
    """False if the file could as well be a list of classes."""


def has_captions(source: str | os.PathLike[str]) -> bool:
    """Whether a file or folder holds captions rather than classes. It opens no image, and never raises."""
    try:
        path = Path(os.path.expanduser(source))
        if not path.is_dir():
            return path.is_file() and (found := _recognise(path)) is not None and found.certain
        folder, files = _search(path)
        # As for classes, a list with the name of a split takes precedence over the folders beside it.
        for file in sorted((file for file in files if file.parent == folder and role_of(file)), key=_rank):
            if found := _try(file):
                return found.certain
            if _names_images(file):
                return False
        return any(found and found.certain for found in map(_try, files)) and not has_class_folders(path)
    except (OSError, ValueError, TypeError):  # DatasetError is a ValueError.
        return False


def read_captions(source: str | os.PathLike[str]) -> LabelledImages:
    """Read a caption file, or a folder of them. A list with no captions gives its labels. Nothing is decoded."""
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        raise DatasetError(f"{printable(path)} does not exist. {_EXPECTED}")
    if is_image_name(path.name) and not path.is_dir():
        raise DatasetError(f"{printable(path)} is a single image. {_EXPECTED}")
    refuse_spreadsheet(path)
    notes: list[str] = []
    with naming_os_errors():
        folder, files = _search(path) if path.is_dir() else (None, [])
        chosen = _choose(folder, files, notes) if folder else list(filter(None, [_recognise(path)]))
        data = _combine(path, chosen, notes) if chosen else _read_labels(path, folder)
    if not data.splits:
        raise DatasetError(f"{printable(path)} has no image with a caption. {_EXPECTED}")
    return _without_repeats(data)


def _recognise(file: Path) -> _Captions | None:
    text = read_text(file)
    if is_json(file):
        if is_coco(text) and has_caption_key(text):
            return _Captions(file, "COCO captions", partial(read_coco, file))
        return None
    if is_token_file(text):
        return _Captions(file, "Flickr caption tokens", lambda notes: read_tokens(file, text))
    if header := find_header(file, text):
        return _Captions(file, "a list of images and captions", partial(read_pairs, file, text, header), header.certain)
    return None


def _try(file: Path) -> _Captions | None:
    """For a file that nobody named, and that may not even be text."""
    with suppress(DatasetError):
        return _recognise(file)
    return None


def _rank(file: Path) -> tuple[int, bool]:
    return SPLITS.index(role_of(file) or "train"), file.suffix.lower() == ".txt"


def _names_images(file: Path) -> bool:
    head = decode_start(read_start(file, PROBE_CHARACTERS))
    header = Row(1, re.split(r"[\t;,|]", head.partition("\n")[0]))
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
    named: dict[str | None, list[_Captions]] = defaultdict(list)
    others = []
    for file in files:
        split = split_in_name(file)
        expected = split or re.search("caption|token", file.name.lower())  # So its errors are worth hearing.
        if found := (_recognise if expected else _try)(file):
            named[split].append(found)
        elif split:
            others.append((split, file))
    if not named:
        return []
    unnamed = named.pop(None, [])
    if "train" not in named and unnamed:
        named["train"] = [found for found in unnamed if found.certain] or unnamed
    elif unnamed:
        notes.append(
            f"Read the files that are named for splits, and not {format_names(found.file.name for found in unnamed)}."
        )
    for rivals in named.values():
        if len(rivals) > 1:
            raise DatasetError(
                f"{printable(folder)} has several caption files for one split: "
                f"{format_names(r.file.name for r in rivals)}. "
                "Give the path of the one to use, move the others away, or name them train, val and test."
            )
    for split, file in others:
        if split == "test" and split not in named:
            notes.append(f"Left out {file.name}, which has no captions.")
        elif split not in named:
            raise DatasetError(
                f"{printable(file)} is named for a split, but has no captions. "
                "Write it like the caption files beside it, with the same header, or move it away."
            )
    return [named[split][0] for split in SPLITS if split in named]


def _combine(source: Path, chosen: list[_Captions], notes: list[str]) -> LabelledImages:
    splits: dict[str, list[Sample]] = defaultdict(list)
    for file, _, read, _ in chosen:
        own = split_in_name(file) or "train"
        pairs, empty = defaultdict(list), []
        for pair in read(notes):
            if re.match(r"https?://", pair.name):
                raise pair.place.error("the image is a web address. Download it, and give the file's path.")
            if caption := checked(pair.caption, pair.place):
                pairs[pair.split or own].append((pair.name.replace("\\", "/"), caption))
            else:
                empty.append(pair.place.where)
        if empty:
            notes.append(f"Skipped {counted(len(empty), 'empty caption')} in {file.name}: {format_names(empty, 3)}.")
        for split, members in pairs.items():
            finder = finder_for(file, split)
            found = {name: finder.find(name) for name in dict(members)}
            # Missing files stay, so that they are all named with the other unreadable ones.
            paths = {name: path or finder.usual / name for name, path in found.items()}
            splits[split] += [Sample(paths[name], caption) for name, caption in members]
    layout = f"{' and '.join(dict.fromkeys(c.layout for c in chosen))} ({format_names(c.file.name for c in chosen)})"
    return LabelledImages(source, printable(layout), in_split_order(splits), [printable(note) for note in notes])


def _read_labels(source: Path, folder: Path | None) -> LabelledImages:
    """A list of paths and labels, with each label as the caption."""
    if not folder and is_json(source) and is_coco(read_text(source)):
        raise DatasetError(f"{printable(source)} has annotations but no captions. Give COCO's captions_*.json.")
    try:
        data = read_lists_in(folder) if folder else read_list(source)
    except DatasetError as error:
        cause = str(error).partition("\n")[0]
        raise DatasetError(
            f"Found no captions in {printable(source)}. {_EXPECTED}\nNor can labels stand in for them: {cause}"
        ) from error
    if not data:
        raise DatasetError(f"{printable(source)} has no caption file. {_EXPECTED}")
    splits = {split: [Sample(path, clean(label)) for path, label in samples] for split, samples in data.splits.items()}
    notes = [*data.notes, "Found no column of captions, so each image's label is its caption."]
    return replace(data, source=source, splits=splits, notes=notes)


def _without_repeats(data: LabelledImages) -> LabelledImages:
    splits = {split: list(dict.fromkeys(samples)) for split, samples in data.splits.items()}
    repeats = sum(len(data.splits[split]) - len(samples) for split, samples in splits.items())
    notes = [f"Left out {counted(repeats, 'repeat')} of the same image and caption."] if repeats else []
    return replace(data, splits=splits, notes=data.notes + notes)
