"""Lists of images and captions: delimited text under a header, and Flickr's token files."""

import ast
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.files import is_image_name
from foveal.data.io.syntax.rows import DELIMITERS, is_quoted, stated_delimiter, unquoted
from foveal.data.io.text import numbered_lines
from foveal.data.labelled import SPLITS, split_named
from foveal.data.layouts.captions.files import finder_for, split_in_name
from foveal.data.layouts.captions.rows import Record, cut_records, has_open_quote
from foveal.data.layouts.captions.text import Pair
from foveal.data.layouts.labels.rows import (
    FLAG_COLUMNS,
    LABEL_COLUMNS,
    PATH_COLUMNS,
    SPLIT_COLUMNS,
    Row,
    check_rows,
    split_stated,
)
from foveal.data.layouts.places import Place
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable, quoted

PROBE_CHARACTERS = 2**16

_PROBE_ROWS = 200
_HEADER_ROWS = 50
# The most telling first. All but the first two may as well head a column of classes or remarks.
_CAPTION_WORDS = ("caption", "sentence", "text", "description", "comment", "alt", "prompt", "title")
_CAPTION_COLUMN = re.compile(rf"(?:image|img)?({'|'.join(_CAPTION_WORDS)})s?(?:text)?\d*")
_TOKEN = re.compile(r'"?([^\t]+?)#\d++"?(?: *+[\t,;]| |$)(.*)')
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_LIST = re.compile(rf"\[(?:{_STRING},?\s*+)++\]")


class Header(NamedTuple):
    record: Record
    delimiter: str
    image: int
    captions: list[int]
    rivals: list[int]
    """Other columns with a name that captions can have."""
    certain: bool
    """Whether these are captions even if nobody asked for captions."""


def find_header(file: Path, text: str) -> Header | None:
    """The header that names a column of captions, beside a column of images. Only the first rows are looked at."""
    head, stated = stated_delimiter(text[:PROBE_CHARACTERS])
    for delimiter in stated or DELIMITERS.replace(" ", ""):
        records: list[Record] = []
        with suppress(DatasetError):  # It is raised again on reading, if this is the delimiter.
            records.extend(islice(cut_records(file, head, delimiter), _PROBE_ROWS))
        first = next((i for i, (row, _) in enumerate(records) if row.image_column is not None), len(records))
        above = [i for i in range(min(first, _HEADER_ROWS)) if len(records[i].row.cells) > 1]
        at = max(above, key=lambda i: _like_header(records[i].row), default=None)  # The others are titles.
        if at is None or not _caption_words(records[at].row):
            continue
        if header := _read_header(file, records[at], [row for row, _ in records[at + 1 :]], delimiter):
            return header
    return None


def _like_header(row: Row) -> tuple[bool, bool, int]:
    return row.column_named(PATH_COLUMNS) is not None, bool(_caption_words(row)), row.line


def _caption_words(row: Row) -> dict[int, str]:
    return {column: found[1] for column, name in enumerate(row.names) if (found := _CAPTION_COLUMN.fullmatch(name))}


def _read_header(file: Path, record: Record, below: list[Row], delimiter: str) -> Header | None:
    words = _caption_words(record.row)
    word = min(words.values(), key=_CAPTION_WORDS.index)
    captions = [column for column in words if words[column] == word]
    if (image := _image_column(file, record.row, below, captions, sure=word == "caption")) is None:
        return None
    texts = [row.cell(captions[0]) for row in below]
    # Class names are short, and recur.
    like_prose = 2 * len(set(texts) - {""}) > len(texts) or len(" ".join(texts).split()) >= 3 * len(texts)
    certain = record.row.column_named(LABEL_COLUMNS) is None and (word in _CAPTION_WORDS[:2] or like_prose)
    return Header(record, delimiter, image, captions, [c for c in words if c not in captions], certain)


def _image_column(file: Path, header: Row, below: list[Row], captions: list[int], *, sure: bool) -> int | None:
    names = header.names
    named = [names.index(name) for name in PATH_COLUMNS if name in names]
    for column in (*named, *range(len(names))):
        if column not in captions and any(is_image_name(row.cell(column)) for row in below):
            return column
    if not named:
        return None
    # Names without extensions count if they lead to images, or if the header leaves no doubt.
    finder = finder_for(file, split_in_name(file) or "train")
    found = (column for column in named if any(finder.find(row.cell(column)) for row in below[:20]))
    return next(found, named[0] if sure else None)


def read_pairs(file: Path, text: str, header: Header, notes: list[str]) -> Iterator[Pair]:
    check_rows(file, text)
    top = header.record.row
    records = [
        record
        for record in cut_records(file, stated_delimiter(text)[0], header.delimiter)
        if record.row.line > top.line and record.row.cells != top.cells and not _is_comment(record.row, header)
    ]
    split_column = _split_column(header, records)
    flagged = split_column is not None and top.names[split_column] in FLAG_COLUMNS
    with_suffixes = any(is_image_name(row.cell(header.image)) for row, _ in records)
    # Some programs end every row with a separator.
    widths = Counter(len(record.written) for record in records).most_common(1)
    width = max([len(header.record.written), *(usual for usual, _ in widths)])
    caption_is_last = header.captions == [len(top.cells) - 1]
    joined = []
    for record in records:
        row, place = record.row, Place(file, record.row.line)
        if has_open_quote(record, header.delimiter):
            raise place.error("a quote is left open. Close it, or remove it.")
        captions = [row.cell(column) for column in header.captions if column < len(row.cells)]
        if len(row.cells) > len(top.cells) or (len(record.written) > width and not caption_is_last):
            if not (caption_is_last and _starts_in_place(record, header, split_column)):
                cure = "Put quotes around any caption that holds the separator."
                raise place.error(f"there are more cells than in the header. {cure}")
            captions = [header.delimiter.join(record.written[header.captions[0] : len(row.cells)])]
            joined.append(row.line)
        name = row.cell(header.image)
        if not name or (with_suffixes and not is_image_name(name) and not os.path.isfile(file.parent / name)):
            found = format_names(cell[:60] for cell in row.cells if cell)
            cure = "Correct the line or remove it. A caption that runs over several lines needs quotes around it."
            raise place.error(f'"{found}" has no path of an image. {cure}')
        stated = "" if split_column is None else row.cell(split_column)
        if not (split := split_stated(stated, flagged=flagged)) and split_column is not None:
            raise place.error(f"{quoted(stated)} is not a split. Use one of {', '.join(SPLITS)}.")
        # Under caption_1 to caption_5, an image may well have only three.
        for caption in [each for cell in captions if cell for each in _listed(cell)] or [""]:
            yield Pair(place, name, caption, split)
    if header.rivals:
        taken, left = (format_names(map(top.cell, columns)) for columns in (header.captions, header.rivals))
        notes.append(f"Took captions from column {taken} of {file.name}, not {left}.")
    if joined:
        notes.append(
            f"Read to the end of the line for {counted(len(joined), 'caption')} in {file.name} with "
            f"{header.delimiter!r} outside quotes, first on line {joined[0]}."
        )


def _listed(cell: str) -> list[str]:
    """pandas writes a column of lists as ['one', 'two']."""
    if cell.startswith(("['", '["')) and len(cell) <= 100_000 and _LIST.fullmatch(cell):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(text) for text in re.findall(_STRING, cell)]
    return [cell]


def _is_comment(row: Row, header: Header) -> bool:
    """Whether "#" starts a comment. It can also start a file name or a caption."""
    first, name = row.cells[0], row.cell(header.image)
    if 0 in header.captions:
        return first.startswith("#") and not name
    return first.startswith("# ") or (first.startswith("#") and not is_image_name(name))


def _split_column(header: Header, records: list[Record]) -> int | None:
    """By name, or else the column that holds only the names of splits."""
    top = header.record.row
    if (named := top.column_named((*SPLIT_COLUMNS, *FLAG_COLUMNS))) is not None:
        return named
    others = (c for c, name in enumerate(top.names) if c not in header.captions and name not in LABEL_COLUMNS)
    return next((c for c in others if all(split_named(row.cell(c)) for row, _ in records)), None)


def _starts_in_place(record: Record, header: Header, split_column: int | None) -> bool:
    """Whether spare cells can only be pieces of the caption: it has no quotes, and follows no other free text."""
    before = header.captions[0] - 1
    fixed = before in (header.image, split_column) or record.row.cell(before).isdecimal()
    return fixed and not is_quoted(record.written[before + 1])


def is_token_file(text: str) -> bool:
    """Whether the first lines read like `1.jpg#0<TAB>A dog runs.`"""
    found = (_TOKEN.match(line) for _, line in islice(_token_lines("", text[:PROBE_CHARACTERS]), 20))
    return 2 * sum(tokens := [bool(token and is_image_name(token[1])) for token in found]) >= len(tokens) > 0


def _token_lines(name: str, text: str) -> Iterator[tuple[int, str]]:
    lines = numbered_lines(name, stated_delimiter(text)[0])
    return ((number, line) for number, line in lines if line.strip(",;") and not line.startswith("# "))


def read_tokens(file: Path, text: str) -> Iterator[Pair]:
    check_rows(file, text)
    for number, line in _token_lines(printable(file), text):
        place = Place(file, number)
        if not (token := _TOKEN.match(line)):
            cure = "Write it like 1.jpg#0, a tab and the caption, or remove it."
            raise place.error(f'"{line[:60]}" names no image. {cure}')
        if "\t" in token[2].strip() and not is_quoted(token[2]):
            raise place.error("there is a third column. Keep only the image and the caption.")
        yield Pair(place, token[1], unquoted(token[2]))
