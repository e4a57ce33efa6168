"""Files of captions: a list under a header, Flickr's tokens, and COCO's JSON."""

import ast
import re
import statistics
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.files import is_image_name
from foveal.data.io.text import read_head, read_text
from foveal.data.layouts.coco import CocoFile, Entry, has_keys, image_name, referred
from foveal.data.layouts.common import add_note
from foveal.data.layouts.fields import to_text
from foveal.data.layouts.image_lists import (
    CAPTION_COLUMN,
    CAPTION_WORDS,
    LABEL_COLUMNS,
    ImageList,
    is_json,
    read_image_list,
)
from foveal.errors import DatasetError
from foveal.text import format_names, quoted

_TOKEN = re.compile(r'"?([^\t]+?)#\d++"?(?: *+[\t,;]| |$)(.*)')
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_LIST = re.compile(rf"\[(?:{_STRING},?\s*+)++\]")

Caption = tuple[str, str, str | None]  # The image as it was written, the text, and the split if the file states it.


class Format(NamedTuple):
    layout: str
    read: Callable[[Path, list[str]], Iterator[Caption]]  # It adds to the notes.
    certain: bool = True  # False if the file could as well be a list of classes.


def format_of(file: Path) -> Format | None:
    """By a part of the file, so damage is left for the reader."""
    if is_json(file):
        fits = has_keys(file, rb"images|annotations") and has_keys(file, rb"caption", value=b"")
        return Format("COCO captions", _read_coco) if fits else None
    tokens = [_TOKEN.match(line) for line in _token_lines(read_head(file, 2**16))[:20]]
    if 2 * sum(bool(token and is_image_name(token[1])) for token in tokens) >= len(tokens) > 0:
        return Format("Flickr caption tokens", _read_tokens)
    if not (
        (table := read_image_list(file, top=True)) and table.delimiter != " " and (columns := _caption_columns(table))
    ):
        return None
    # Class names are short, and recur.
    texts = table.cells(columns[0])
    like_prose = 2 * len(set(texts) - {""}) > len(texts) or len(" ".join(texts).split()) >= 3 * len(texts)
    is_named = _caption_words(table)[columns[0]] in CAPTION_WORDS[:2]
    certain = table.column(*LABEL_COLUMNS) is None and (is_named or like_prose)
    return Format("a list of images and captions", _read_list, certain)


def _caption_words(table: ImageList) -> dict[int, str]:
    found = {column: CAPTION_COLUMN.fullmatch(key) for column, key in enumerate(table.keys) if column != table.image}
    return {column: match[1] for column, match in found.items() if match}


def _caption_columns(table: ImageList) -> list[int]:
    words = _caption_words(table)
    return [column for column, word in words.items() if word == min(words.values(), key=CAPTION_WORDS.index)]


def _read_list(file: Path, notes: list[str]) -> Iterator[Caption]:
    if not ((table := read_image_list(file)) and (columns := _caption_columns(table))):
        return
    free = (column for column, key in enumerate(table.keys) if column not in columns and key not in LABEL_COLUMNS)
    split_column, last, joined = table.split_column(free), len(table.header) - 1, []
    usual = statistics.mode(map(len, table.rows or [[]]))  # Some programs end every row with a separator.
    written = cache(lambda: read_text(file).split("\n"))
    for row, line, name, split in zip(table.rows, table.lines, table.names(), table.splits(split_column), strict=True):
        cells = [row[column] for column in columns if column < len(row)]
        if any(row[last + 1 :]) or (len(row) > max(usual, last + 1) and columns != [last]):
            # Spare cells can only be pieces of the caption if it has no quotes, and follows no other free text.
            fixed = last - 1 in (table.image, split_column) or row[last - 1].isdecimal()
            pieces = written()[line - 1].split(table.delimiter) if table.delimiter and line else []
            if columns != [last] or not fixed or len(pieces) != len(row) or re.fullmatch(r' *"[^"]*" *', pieces[last]):
                raise table.too_long(row)
            cells = [(table.delimiter or "").join(pieces[last:]).strip().rstrip(table.delimiter)]
            joined.append(name)
        # Under caption_1 to caption_5, an image may well have only three.
        for caption in [each for cell in cells if cell for each in _listed(cell)] or [""]:
            yield name, caption, split
    if rivals := [table.header[column] for column in _caption_words(table) if column not in columns]:
        taken = format_names(map(table.title, columns))
        notes.append(f"Took captions from column {taken} of {file.name}, not {format_names(rivals)}.")
    reason = f"in {file.name} with {table.delimiter!r} outside quotes"
    add_note(notes, "Read to the end of the line for", joined, "caption", reason)


def _listed(cell: str) -> list[str]:
    """pandas writes a column of lists as ['one', 'two']."""
    if cell.startswith(("['", '["')) and len(cell) <= 100_000 and _LIST.fullmatch(cell):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(text) for text in re.findall(_STRING, cell)]
    return [cell]


def _token_lines(text: str) -> list[str]:
    """Without comments, and the titles above the first line that may name an image."""
    lines = (x for x in map(str.strip, text.split("\n")) if x.strip(",;") and not x.startswith(("# ", "sep=")))
    return list(dropwhile(lambda line: not re.search(r"#\d|\w\.[A-Za-z]{3}", line), lines))


def _read_tokens(file: Path, notes: list[str]) -> Iterator[Caption]:
    for line in _token_lines(read_text(file)):
        token = _TOKEN.match(line)
        if token and re.fullmatch(r'"(?:[^"]|"")*+"', text := token[2].strip()):
            yield token[1], text[1:-1].replace('""', '"'), None
        elif token and "\t" not in text:
            yield token[1], text, None
        else:
            raise DatasetError(f"{file}: {quoted(line)} is not like 1.jpg#0, a tab and the caption. Correct it.")


def _read_coco(file: Path, notes: list[str]) -> Iterator[Caption]:
    def caption(entry: Entry) -> Caption:
        return referred(entry, "image", names), "" if entry["caption"] is None else to_text(entry["caption"]), None

    coco = CocoFile(file, '{"image_id": 1, "caption": "A dog."}')
    names = coco.names("images", image_name)
    bare = dict.fromkeys(names.values())
    for found in coco.read("annotations", caption):
        bare.pop(found[0], None)
        yield found
    add_note(notes, "Left out", bare, "image", f"in {file.name} with no captions")
