"""Tell labelled texts from other data, by a look at the first rows or files."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from foveal.data.io.files import is_hidden, is_image_name, is_output
from foveal.data.io.tables.grid import is_missing
from foveal.data.io.tables.header import key
from foveal.data.io.tables.numbers import looks_numeric
from foveal.data.io.text import decode_start, read_start
from foveal.data.layouts.item_layouts import split_of
from foveal.data.layouts.texts.columns import Wanted, likely_labels, likely_texts
from foveal.data.layouts.texts.encoding import is_listops
from foveal.data.layouts.texts.folders import is_txt, split_tables, unwrapped
from foveal.data.layouts.texts.formats import SUFFIXES, open_sheet
from foveal.data.layouts.texts.sheet import NESTED, PROBE_ROWS
from foveal.errors import DatasetError

_IMAGE_COLUMNS = {"image", "img", "imageid", "imgid", "imagepath", "imgpath", "imagename", "imagefile", "photo"}
_FILE_NAME = re.compile(r"\S+\.[A-Za-z]\w{1,3}")
_MAX_FOLDERS, _MAX_ENTRIES = 64, 200


def has_texts(path: str | os.PathLike[str]) -> bool:
    """Whether `path` evidently holds labelled texts. It reads little, and never raises."""
    try:
        if not os.path.isdir(path):
            return Path(path).suffix.lower() in SUFFIXES and _is_table_of_texts(Path(path))
        folder = unwrapped(Path(path))
        if tables := split_tables(folder, Wanted()):
            return _is_table_of_texts(next(iter(tables.values()))[0])
        return _has_class_folders(folder)
    except (OSError, ValueError):  # Among them DatasetError, and a path with a null byte.
        return False


def _is_table_of_texts(path: Path) -> bool:
    sheet = open_sheet(path, Wanted(), probe=True)
    if sheet.layout in ("ListOps", "LRA retrieval"):
        return True
    rows = []
    with suppress(DatasetError):  # Reading reports a bad row better than a wrong guess at the kind of data would.
        for _, cells in islice(sheet.rows, PROBE_ROWS):
            rows.append(cells)
    columns = dict(zip(sheet.header, zip(*rows, strict=False), strict=False))
    listops = any(is_listops(cell) for cells in rows for cell in cells)
    texts = likely_texts(sheet.header, listops=listops)
    if not texts or not likely_labels(sheet.header) or _IMAGE_COLUMNS & set(map(key, sheet.header)):
        return False
    if any(_most([is_image_name(cell) for cell in cells]) for cells in columns.values()):
        return False
    return not rows or any(_most([_is_text(cell) for cell in columns[names[0]]]) for names in texts)


def _has_class_folders(root: Path) -> bool:
    """Clouds, series and the boxes of images come in .txt files too, but those hold mostly numbers."""
    pending, samples = [root], []
    for folder in islice(pending, _MAX_FOLDERS):
        with os.scandir(folder) as scan:
            paths = sorted(Path(entry) for entry in islice(scan, _MAX_ENTRIES) if not is_hidden(entry.name))
        if folder != root and any(is_image_name(path.name) for path in paths):
            return False
        pending += (path for path in paths if os.path.isdir(path) and not is_output(path))
        if any(not split_of(part) for part in folder.relative_to(root).parts):
            files = list(filter(os.path.isfile, paths))
            texts = list(filter(is_txt, files))
            if files:
                samples.append(2 * len(texts) >= len(files) and any(map(_starts_with_words, texts[:3])))
    return len(samples) > 1 and _most(samples)


def _starts_with_words(path: Path) -> bool:
    text = decode_start(read_start(path, 2048))
    return sum(map(str.isalpha, text)) > 2 * sum(map(str.isdigit, text)) or is_listops(text)


def _is_text(cell: str) -> bool:
    return cell != NESTED and any(map(str.isalpha, cell)) and not (len(cell) < 300 and _is_value(cell))


def _is_value(cell: str) -> bool:
    return looks_numeric(cell) or is_missing(cell) or bool(_FILE_NAME.fullmatch(cell))


def _most(flags: Sequence[bool]) -> bool:
    return 2 * sum(flags) > len(flags)
