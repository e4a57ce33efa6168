"""Files of captions: delimited text under a header, Flickr's tokens, and COCO's JSON."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.delimited import DELIMITERS, is_quoted, raw_rows, strip_sep_line, unquoted
from foveal.data.io.files import is_image_name
from foveal.data.io.text import Place, numbered_lines
from foveal.data.layouts.captions.files import finder_for, split_in_name
from foveal.data.layouts.coco import CocoFile
from foveal.data.layouts.common import add_note
from foveal.data.layouts.image_lists import LABEL_COLUMNS, PATH_COLUMNS, ImageList, ListRow, check_rows
from foveal.errors import DatasetError
from foveal.text import format_names, printable

PREVIEW_CHARACTERS = 2**16

_PREVIEW_ROWS = 200
_HEADER_ROWS = 50
# The most specific first. All but the first two may as well head a column of classes or remarks.
_CAPTION_WORDS = ("caption", "sentence", "text", "description", "comment", "alt", "prompt", "title")
_CAPTION_COLUMN = re.compile(rf"(?:image|img)?({'|'.join(_CAPTION_WORDS)})s?(?:text)?\d*")
_TOKEN = re.compile(r'"?([^\t]+?)#\d++"?(?: *+[\t,;]| |$)(.*)')
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_LIST = re.compile(rf"\[(?:{_STRING},?\s*+)++\]")
MAX_CELLS = 1_000
_COCO_EXAMPLES = {"annotations": '{"image_id": 1, "caption": "A dog."}'}


class Caption(NamedTuple):
    place: Place
    image: str
    text: str
    split: str | None = None


class CaptionHeader(NamedTuple):
    row: ListRow
    delimiter: str
    image: int
    captions: list[int]
    certain: bool  # Whether these are captions even if nobody asked for captions.


def find_caption_header(file: Path, text: str) -> CaptionHeader | None:
    """The header that names a column of captions, beside a column of images. Only the first rows are read."""

    def likeness(row: ListRow) -> tuple[bool, bool, int]:
        return row.column_named(PATH_COLUMNS) is not None, bool(_caption_words(row)), row.line

    head, stated = strip_sep_line(text[:PREVIEW_CHARACTERS])
    for delimiter in stated or DELIMITERS.replace(" ", ""):
        rows: list[ListRow] = []
        with suppress(DatasetError):  # It is raised again on reading, if this is the delimiter.
            rows.extend(islice(_rows(file, head, delimiter), _PREVIEW_ROWS))
        above = takewhile(lambda row: row.image_column is None, rows[:_HEADER_ROWS])
        header = max((row for row in above if len(row.cells) > 1), key=likeness, default=None)  # The others are titles.
        if header is None or not (words := _caption_words(header)):
            continue
        word, below = min(words.values(), key=_CAPTION_WORDS.index), [row for row in rows if row.line > header.line]
        captions = [column for column in words if words[column] == word]
        if (image := _image_column(file, header, below, captions, sure=word == "caption")) is not None:
            texts = [row.cell(captions[0]) for row in below]
            # Class names are short, and recur.
            like_prose = 2 * len(set(texts) - {""}) > len(texts) or len(" ".join(texts).split()) >= 3 * len(texts)
            certain = header.column_named(LABEL_COLUMNS) is None and (word in _CAPTION_WORDS[:2] or like_prose)
            return CaptionHeader(header, delimiter, image, captions, certain)
    return None


def _caption_words(row: ListRow) -> dict[int, str]:
    return {column: found[1] for column, name in enumerate(row.keys) if (found := _CAPTION_COLUMN.fullmatch(name))}


def _image_column(file: Path, header: ListRow, below: list[ListRow], captions: list[int], *, sure: bool) -> int | None:
    names = header.keys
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


def read_caption_list(file: Path, text: str, header: CaptionHeader, notes: list[str]) -> Iterator[Caption]:
    check_rows(file, text)
    top, delimiter, image, columns, _ = header
    rows = _rows(file, strip_sep_line(text)[0], delimiter)
    table = ImageList(
        file, top, [r for r in rows if r.line > top.line and r.cells != top.cells and not _is_comment(r, header)], image
    )
    if unclosed := next((row for row in table.rows if _has_open_quote(row, delimiter)), None):
        raise table.place(unclosed).error("a quote is left open. Close it, or remove it.")
    split_column = table.split_column(
        c for c, key in enumerate(top.keys) if c not in columns and key not in LABEL_COLUMNS
    )
    # Some programs end every row with a separator.
    width = max([len(top.written), *(n for n, _ in Counter(len(row.written) for row in table.rows).most_common(1))])
    is_last, before, joined = columns == [len(top.cells) - 1], columns[0] - 1, []
    for row, name, split in table.entries(split_column, " A caption that runs over several lines needs quotes."):
        place, captions = table.place(row), [row.cell(column) for column in columns]
        if len(row.cells) > len(top.cells) or (len(row.written) > width and not is_last):
            # Spare cells can only be pieces of the caption if it has no quotes, and follows no other free text.
            fixed = before in (image, split_column) or row.cell(before).isdecimal()
            if not (is_last and fixed) or is_quoted(row.written[columns[0]]):
                raise place.error("there are more cells than in the header. Quote any that holds the separator.")
            captions = [delimiter.join(row.written[columns[0] : len(row.cells)])]
            joined.append(f"line {row.line}")
        # Under caption_1 to caption_5, an image may well have only three.
        for caption in [each for cell in captions if cell for each in _listed(cell)] or [""]:
            yield Caption(place, name, caption, split)
    if rivals := [top.cell(column) for column in _caption_words(top) if column not in columns]:
        taken = format_names(map(top.cell, columns))
        notes.append(f"Took captions from column {taken} of {file.name}, not {format_names(rivals)}.")
    add_note(
        notes, "Read to the end of the line for", joined, "caption", f"in {file.name} with {delimiter!r} outside quotes"
    )


def _listed(cell: str) -> list[str]:
    """pandas writes a column of lists as ['one', 'two']."""
    if cell.startswith(("['", '["')) and len(cell) <= 100_000 and _LIST.fullmatch(cell):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(text) for text in re.findall(_STRING, cell)]
    return [cell]


def _is_comment(row: ListRow, header: CaptionHeader) -> bool:
    """Whether "#" starts a comment. It can also start a file name or a caption."""
    first, name = row.cells[0], row.cell(header.image)
    if 0 in header.captions:
        return first.startswith("#") and not name
    return first.startswith("# ") or (first.startswith("#") and not is_image_name(name))


def is_token_file(text: str) -> bool:
    """Whether the first lines read like `1.jpg#0<TAB>A dog runs.`"""
    found = (_TOKEN.match(line) for _, line in islice(_token_lines("", text[:PREVIEW_CHARACTERS]), 20))
    return 2 * sum(tokens := [bool(token and is_image_name(token[1])) for token in found]) >= len(tokens) > 0


def _token_lines(name: str, text: str) -> Iterator[tuple[int, str]]:
    lines = numbered_lines(name, strip_sep_line(text)[0])
    return ((number, line) for number, line in lines if line.strip(",;") and not line.startswith("# "))


def read_tokens(file: Path, text: str) -> Iterator[Caption]:
    check_rows(file, text)
    for number, line in _token_lines(printable(file), text):
        place = Place(file, number)
        if not (token := _TOKEN.match(line)):
            cure = "Write it like 1.jpg#0, a tab and the caption, or remove it."
            raise place.error(f'"{line[:60]}" names no image. {cure}')
        if "\t" in token[2].strip() and not is_quoted(token[2]):
            raise place.error("there is a third column. Keep only the image and the caption.")
        yield Caption(place, token[1], unquoted(token[2]))


def _rows(file: Path, text: str, delimiter: str) -> Iterator[ListRow]:
    """The rows that hold anything."""
    for line, written in raw_rows(printable(file), text, delimiter, max_columns=MAX_CELLS):
        cells = list(map(unquoted, written))
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield ListRow(line, cells, written)


def _has_open_quote(row: ListRow, delimiter: str) -> bool:
    """Whether a quote is never closed, or is closed only after it has swallowed the row of another image."""
    for index, cell in enumerate(row.written):
        if not cell.lstrip(" ").startswith('"'):
            continue
        if "\n" in cell:
            lines = (line.split(delimiter) for line in cell.split("\n") if delimiter in line)
            if any(is_image_name(part.strip(' "')) for parts in lines for part in parts):
                return True
        elif cell.count('"') == 1 and not any('"' in later for later in row.written[index + 1 :]):
            return True
    return False


def is_coco(text: str) -> bool:
    """Whether the text has COCO's annotations, of any kind. It is not parsed, so damage is left for the reader."""
    return re.search(r'"annotations"\s*:\s*\[', text) is not None


def read_coco_captions(file: Path, notes: list[str]) -> Iterator[Caption]:
    coco = CocoFile(file, _COCO_EXAMPLES)
    names = {key: name for _, _, key, name in coco.images()}
    bare = dict.fromkeys(names.values())
    for place, entry in coco.entries("annotations"):
        bare.pop(name := coco.image_of(entry, place, names), None)
        caption = entry.get("caption", False)  # Unlike a missing one, an empty one is only skipped.
        is_text = isinstance(caption, str | None)
        yield Caption(place, name, (caption or "") if is_text else coco.text(entry, "caption", place))
    add_note(notes, "Left out", bare, "image", f"in {file.name} with no captions")
