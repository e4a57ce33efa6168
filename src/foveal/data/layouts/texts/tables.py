"""Files of many texts (tables, JSON and Long Range Arena's), and their columns."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from foveal.data.dataset import joined
from foveal.data.io.delimited import PREVIEW_CHARACTERS, Row, unquoted
from foveal.data.io.encodings import decode_start, likely_encoding
from foveal.data.io.files import naming_os_errors
from foveal.data.io.structured import first_entries, parse_json, parse_json_lines
from foveal.data.io.tables.grid import (
    NESTED,
    Columns,
    Grid,
    check_size,
    column_key,
    filled,
    has_column,
    unclear_column,
)
from foveal.data.io.tables.read import TABLE_SUFFIXES, open_table
from foveal.data.io.text import read_start, read_text
from foveal.data.layouts.one_hot import as_one_label
from foveal.data.layouts.texts.encoding import is_listops
from foveal.errors import ConfigError, DatasetError
from foveal.text import format_names, printable

# Without case, spaces or underscores. "text" and "label" win over the others.
_TEXTS = (
    *("text", "texts", "sentence", "review", "reviewtext", "content", "document", "body", "article", "abstract"),
    *("message", "comment", "commenttext", "tweet", "sequence"),
)
_PAIRS = (
    *(("text1", "text2"), ("texta", "textb"), ("sentence1", "sentence2"), ("sentencea", "sentenceb")),
    *(("question1", "question2"), ("question", "sentence"), ("premise", "hypothesis")),
)
_LABELS = ("label", "labels", "goldlabel", "class", "classname", "category", "target", "sentiment", "topic")
SAMPLE_ROWS = 50
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (*TABLE_SUFFIXES, *JSON_SUFFIXES)
_EXAMPLE = '{"text": "A fine film.", "label": "pos"}'
MAX_LRA_BYTES = 16 * 2**30
MAX_LRA_LINE = 64 * 2**20

_PAIR_START = re.compile(r"""\s*+[01](\.0)?\t[^\t\n]*+\t[^\t\n]*+\t"?b['"]""")
_ESCAPES = r"""(?:[^\\]++|\\[\\'"nrt]|\\x[0-9a-fA-F]{2})*+"""


@dataclass(frozen=True)
class TextColumns:
    """Names of columns. None leaves one to be guessed."""

    target: str | None = None
    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.columns is None:
            return
        if not 1 <= len(self.columns) <= 2 or not all(isinstance(name, str) and name for name in self.columns):
            raise ConfigError(f"--text.columns takes one name, or two for pairs of texts, not {self.columns!r}.")
        if len(set(self.names)) < len(self.columns) + (self.target is not None):
            raise ConfigError(
                f"--text.columns and --target name a column twice: {format_names(self.names)}. Change one."
            )

    @property
    def names(self) -> list[str]:
        return [*(self.columns or ()), *([] if self.target is None else [self.target])]

    @property
    def likely(self) -> list[str]:
        """The names to look for in a header."""
        usual = [*_TEXTS, *(name for pair in _PAIRS for name in pair), "source"]
        return [*(self.columns or usual), *(_LABELS if self.target is None else [self.target])]


def likely_texts(header: Sequence[str], *, listops: bool = False) -> list[list[str]]:
    """Each column, or pair of columns, with a usual name. Outside ListOps, "Source" says where a row is from."""
    names = {column_key(cell): cell for cell in header}
    if listops and "source" in names:
        return [[names["source"]]]
    pairs = [[names[first], names[second]] for first, second in _PAIRS if first in names and second in names]
    singles = [names["text"]] if "text" in names else [cell for cell in header if column_key(cell) in _TEXTS]
    return pairs + [[cell] for cell in singles if not any(cell in pair for pair in pairs)]


def likely_labels(header: Sequence[str]) -> list[str]:
    return [cell for cell in header if column_key(cell) == "label"] or [
        cell for cell in header if column_key(cell) in _LABELS
    ]


def text_columns(name: str, header: Sequence[str], wanted: TextColumns, *, listops: bool) -> list[int]:
    if wanted.columns:
        return [Columns(name, header).one(column, "--text.columns") for column in wanted.columns]
    others = [cell for cell in filled(header) if wanted.target is None or column_key(cell) != column_key(wanted.target)]
    found = likely_texts(others, listops=listops)
    if len(found) != 1:
        raise unclear_column(name, header, [" with ".join(x) for x in found], "holds the texts", "--text.columns")
    return [Columns(name, header).one(column) for column in found[0]]


def label_column(
    name: str, header: Sequence[str], wanted: TextColumns, texts: list[int], *, needed: bool
) -> int | None:
    if wanted.target is not None:
        present = needed or has_column(header, wanted.target)
        return Columns(name, header).one(wanted.target, "--target") if present else None
    found = likely_labels([cell for column, cell in enumerate(header) if column not in texts])
    if len(found) == 1:
        return Columns(name, header).one(found[0])
    if needed:
        raise unclear_column(name, header, found, "holds the labels", "--target")
    return None


def with_one_hot_labels(table: Grid, rows: Iterable[Row], wanted: TextColumns) -> Iterator[Row]:
    is_labelled = likely_labels(table.header) or wanted.target not in (None, "label")
    return iter(rows) if is_labelled else as_one_label(table, rows, several=True)


def open_texts(path: Path, wanted: TextColumns, *, top: bool = False) -> tuple[str, Grid]:
    """The name of a file's layout, and its cells. With `top`, only the first rows are read."""
    if not os.path.isfile(path):
        raise DatasetError(f"There is no file or folder at {path}. Check the path.")
    name, start = printable(path), read_start(path, PREVIEW_CHARACTERS)
    head = decode_start(start)
    if path.suffix.lower() in JSON_SUFFIXES or head.lstrip().startswith('{"'):
        whole_lines = head.rpartition("\n")[0] if len(start) == PREVIEW_CHARACTERS else ""
        return _open_json(path, whole_lines or head, top, wanted.target)
    # Long Range Arena's files are too large to hold as text, so they are streamed.
    header, *lines = head.split("\n", SAMPLE_ROWS)[:SAMPLE_ROWS]
    rows = _lra_rows(path, likely_encoding(start))
    if header.rstrip() == "Source\tTarget" and any(is_listops(line.partition("\t")[0]) for line in lines):
        return "ListOps", Grid(name, islice(rows, 1, None), "\t", ["Source", "Target"])
    if _PAIR_START.match(head):
        pairs = (_pair(name, line, cells) for line, cells in rows)
        return "LRA retrieval", Grid(name, pairs, "\t", ["label", "id1", "id2", "text1", "text2"])
    return "table", open_table(path, wanted.likely, literal=True, top=top)


def _open_json(path: Path, head: str, top: bool, target: str | None) -> tuple[str, Grid]:
    """An object on each line, or one list of objects."""
    name, text = printable(path), head if top else read_text(path)
    if is_list := head.lstrip().startswith("["):
        entries = first_entries(text, SAMPLE_ROWS) if top else parse_json(name, text, f"[{_EXAMPLE}]")
        records = dict(enumerate(entries, 1))
    else:
        check_size(name, rows=text.count("\n") - 1)
        records = dict(islice(parse_json_lines(name, text, _EXAMPLE), SAMPLE_ROWS if top else None))
    if not any(records.values()) or not all(isinstance(record, dict) for record in records.values()):
        raise DatasetError(f"{name} is empty, or holds more than objects. Write each text like {_EXAMPLE}")
    fields = list(dict.fromkeys(field for record in records.values() for field in record))
    check_size(name, rows=len(records), columns=len(fields))
    labels = {field for field in fields if column_key(field) in (*_LABELS, "tags", column_key(target or "label"))}
    rows = ((number, [_cell(record.get(x), x in labels) for x in fields]) for number, record in records.items())
    return "JSON" if is_list else "JSON Lines", Grid(name, rows, header=list(map(printable, fields)), is_clean=True)


def _cell(value: Any, is_label: bool) -> str:
    if is_label and isinstance(value, list) and all(isinstance(name, str) for name in value):
        return joined(filter(None, map(str.strip, value)))
    if isinstance(value, list | dict):
        return NESTED
    return json.dumps(value) if isinstance(value, bool) else (value or "").strip()


def _lra_rows(path: Path, encoding: str) -> Iterator[Row]:
    too_large = DatasetError(
        f"{printable(path)} is over the limit of {MAX_LRA_BYTES // 2**30} GiB, or of {MAX_LRA_LINE // 2**20} MiB on "
        "a line. Give a part of it."
    )
    try:
        with naming_os_errors(), open(path, buffering=2**20, encoding=encoding) as file:
            size = path.stat().st_size
            for line, text in enumerate(iter(lambda: file.readline(MAX_LRA_LINE + 1), ""), 1):
                if size > MAX_LRA_BYTES or len(text) > MAX_LRA_LINE:
                    raise too_large
                if any(cells := [unquoted(cell) for cell in text.lstrip("\ufeff").split("\t", 100)]):
                    yield line, cells
    except UnicodeError as error:
        raise DatasetError(f"{printable(path)} is not {encoding} text throughout. Save it as UTF-8 text.") from error


def _pair(name: str, line: int, cells: list[str]) -> Row:
    """With the texts of its two bytes literals, which have the escapes that `repr` writes."""
    whole = (
        cell[:2] + cell[2:][-1:] in ("b''", 'b""') and re.fullmatch(_ESCAPES, cell[2:-1]) for cell in filled(cells[3:5])
    )
    if len(cells) < 5 or not all(whole):
        raise DatasetError(
            f"{name}, line {line} is not a label, two ids and two whole bytes literals, such as b'caf\\xc3\\xa9'. "
            "Correct it, or fetch the file again if it was cut short."
        )
    # This codec gives one character for each byte, whether escaped or not.
    raw = (cell[2:-1].encode().decode("unicode_escape").encode("latin-1") for cell in cells[3:5])
    return line, [*cells[:3], *(text.decode(errors="replace") for text in raw), *cells[5:]]
