"""Files of many texts (delimited text, workbooks, JSON and Long Range Arena's), and their columns.

`read_table` will not do: it would take a text that starts with "#" for a comment, and "NA" for a missing value.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from foveal.data.io.delimited import (
    ONE_COLUMN,
    Row,
    check_quotes,
    first_rows,
    is_quoted,
    raw_rows,
    strip_sep_line,
    unquoted,
)
from foveal.data.io.encodings import decode_start, likely_encodings
from foveal.data.io.files import naming_os_errors
from foveal.data.io.structured import first_entries, parse_json, parse_json_lines
from foveal.data.io.tables.grid import (
    Columns,
    check_size,
    column_key,
    filled,
    find_header,
    format_header,
    has_column,
    read_rows_text,
)
from foveal.data.io.tables.read import TABLE_SUFFIXES, read_binary_table
from foveal.data.io.text import read_start, read_text
from foveal.data.layouts.texts.encoding import is_listops
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, printable, quoted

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
PREVIEW_BYTES = 2**21
NESTED = "\0nested"  # The cell for a list or object in JSON, which is an error only in a column that is read.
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
        raise _unclear(name, header, "text", [" with ".join(names) for names in found], "--text.columns")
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
        raise _unclear(name, header, "label", found, "--target")
    return None


def _unclear(name: str, header: Sequence[str], what: str, found: list[str], flag: str) -> DatasetError:
    problem = (
        f"more than one column that may hold the {what} ({format_names(found)})" if found else f"no usual {what} column"
    )
    cure = "" if found else ", or add a header if those are data"
    return DatasetError(f"{name} has {problem}. Its columns are {format_header(header)}. Name one with {flag}{cure}.")


@dataclass
class TextTable:
    name: str
    layout: str
    header: list[str]
    rows: Iterable[Row]  # To be read once, since the largest files are streamed.
    notes: list[str] = field(default_factory=list)
    uncalculated: set[tuple[int, int]] = field(default_factory=set)  # Line and column of formulas with no result.
    delimiter: str | None = None
    unit: str = "line"  # What the rows' numbers count.


def open_table(path: Path, wanted: TextColumns, *, preview: bool = False) -> TextTable:
    """With `preview`, only the first rows are read."""
    if grid := read_binary_table(path, wanted.likely, top=preview):
        table = _under_header(grid.name, "table", zip(grid.lines, grid.rows, strict=True), wanted)
        table.notes[:0], table.uncalculated, table.unit = grid.notes, grid.uncalculated, grid.unit
        return table
    if not os.path.isfile(path):
        raise DatasetError(f"There is no file or folder at {path}. Check the path.")
    start = read_start(path, PREVIEW_BYTES)
    return (
        _lra_table(path, start) or _json_table(path, start, preview) or _delimited_table(path, start, wanted, preview)
    )


def _header_index(rows: Sequence[Row], wanted: TextColumns) -> tuple[int, int]:
    """Which of the first rows is the header, and how many likely names it has."""
    top = [[cell[:200] for cell in cells] for _, cells in rows[:SAMPLE_ROWS]]
    index, matches = find_header(top, wanted.likely)
    if matches < 2 and not set(map(column_key, wanted.names)) & set(map(column_key, top[index])):
        # One usual name may as well be a label, such as "review".
        index, _ = find_header(top, [])
        matches = find_header([top[index]], wanted.likely)[1]
    return index, matches


def _under_header(name: str, layout: str, rows: Iterable[Row], wanted: TextColumns) -> TextTable:
    rows = iter(rows)
    first = list(islice(rows, 1000))
    top = [row for row in first if any(row[1])]
    if not top:
        raise DatasetError(f"{name} is empty. Give a table with a header and rows.")
    index, _ = _header_index(top, wanted)
    start, header = top[index]
    table = TextTable(name, layout, header, [])
    if index:
        sample = quoted(" ".join(filled(top[0][1])))
        table.notes.append(f"Left out {counted(index, 'line')} above the header of {name}: {sample}.")
    table.rows = _padded(table, _without_empty_end(chain((row for row in first if row[0] > start), rows)))
    return table


def _without_empty_end(rows: Iterable[Row]) -> Iterator[Row]:
    empty: list[int] = []
    for row in rows:
        if not any(row[1]):
            empty.append(row[0])
            continue
        if empty:
            yield from ((line, [""]) for line in empty)
            empty = []
        yield row


def _padded(table: TextTable, rows: Iterable[Row]) -> Iterator[Row]:
    """The rows that hold data, each at least as long as the header. With one column, an empty row is an empty text."""
    header = table.header
    width = max(column for column, cell in enumerate(header) if cell) + 1
    short, repeats = [], []
    for count, (line, cells) in enumerate(rows, 1):
        if count % 1024 == 1:
            check_size(table.name, rows=count, columns=width)
        if width > 1 and not any(cells):
            continue
        if width > 1 and cells[:width] == header[:width]:
            repeats.append(line)
            continue
        if any(cells[width:]):
            raise DatasetError(
                f"{table.name}, line {line} has {len(cells)} cells, but the header names {width}. Put quotes around "
                "a text that holds the separator, and double the quotes inside it."
            )
        if len(cells) < width:
            short.append(line)
        yield line, cells + [""] * (len(header) - len(cells))
    if repeats:
        table.notes.append(f"Left out the repeated header of {table.name}, on line {format_names(repeats)}.")
    if short:
        table.notes.append(
            f"{table.name} has fewer cells than columns on line {format_names(short)}. The last columns count "
            "as empty. "
            "A text with a line break needs quotes around it."
        )


def _delimited_table(path: Path, start: bytes, wanted: TextColumns, preview: bool) -> TextTable:
    name = printable(path)
    text, stated = strip_sep_line(decode_start(start) if preview else read_rows_text(path, quotes=True))
    fits = {delimiter: _fit(text, delimiter, wanted) for delimiter in stated or "\t,;|"}
    delimiter = max(fits, key=lambda delimiter: fits[delimiter])
    if (width := fits[delimiter][-1]) == 1:
        delimiter = ONE_COLUMN
    # Delimiters inside the texts are no cells.
    check_size(name, cells=min(text.count(delimiter), width * text.count("\n")))

    def cut(*, quotes: bool) -> Iterator[Row]:
        return islice(raw_rows(name, text, delimiter, quotes=quotes), SAMPLE_ROWS if preview else None)

    def cleaned(line: int, cells: list[str]) -> Row:
        if not (preview or literal):
            check_quotes(name, line, cells)
        return line, list(map(str.strip if literal else unquoted, cells))

    # In a TSV such as GLUE's, quotes are part of the texts. Read as markup, one that opens a text swallows rows.
    literal = (
        delimiter == "\t"
        and '"' in text
        and any(_has_stray_quote(cell) for _, cells in cut(quotes=True) for cell in cells)
        and _uneven(cut(quotes=False), width) <= _uneven(cut(quotes=True), width)
    )
    table = _under_header(name, "table", (cleaned(*row) for row in cut(quotes=not literal)), wanted)
    table.delimiter = delimiter
    if literal:
        table.notes.append(f"The quotes in {name} are taken as part of its texts, and each line as a row.")
    return table


def _fit(text: str, delimiter: str, wanted: TextColumns) -> tuple[int, bool, float, int]:
    """How well a delimiter sets names apart and keeps rows even, and then the width of the header."""
    if not (rows := first_rows(text, delimiter, SAMPLE_ROWS)):
        return 0, False, 0, 1
    index, matches = _header_index(rows, wanted)
    width = len(rows[index][1])
    return matches, width > 1, sum(len(cells) == width for _, cells in rows) / len(rows), width


def _has_stray_quote(cell: str) -> bool:
    return '"' in cell and (not is_quoted(cell) or ("\n" in cell and '""' not in cell.strip()[1:-1]))


def _uneven(rows: Iterable[Row], width: int) -> int:
    return sum(len(cells) != width and any(map(str.strip, cells)) for _, cells in rows)


def _json_table(path: Path, start: bytes, preview: bool) -> TextTable | None:
    """An object on each line, or one list of objects."""
    name, top = printable(path), decode_start(start)
    if path.suffix.lower() not in JSON_SUFFIXES and not top.lstrip().startswith('{"'):
        return None
    if top.lstrip().startswith("["):
        entries = first_entries(top, SAMPLE_ROWS) if preview else parse_json(name, read_text(path), f"[{_EXAMPLE}]")
        check_size(name, rows=len(entries))
        return _from_records(TextTable(name, "JSON", [], [], unit="entry"), enumerate(entries, 1))
    text = read_rows_text(path) if not preview else top if len(start) < PREVIEW_BYTES else top.rpartition("\n")[0]
    records = islice(parse_json_lines(name, text, _EXAMPLE), SAMPLE_ROWS if preview else None)
    return _from_records(TextTable(name, "JSON Lines", [], []), records)


def _from_records(table: TextTable, numbered: Iterable[tuple[int, Any]]) -> TextTable:
    records: dict[int, dict[str, Any]] = {}
    fields: dict[str, Any] = {}
    for number, record in numbered:
        if not isinstance(record, dict):
            raise DatasetError(f"{table.name}, entry {number}: This is not an object. Write each like {_EXAMPLE}")
        records[number] = record
        fields |= record
        if len(records) % 256 == 0:
            check_size(table.name, rows=len(records), columns=len(fields))
    if not fields:
        raise DatasetError(f"{table.name} is empty. Write one object on each line, like {_EXAMPLE}")
    check_size(table.name, rows=len(records), columns=len(fields))
    table.header = list(map(printable, fields))
    table.rows = ((number, [_cell(record.get(field)) for field in fields]) for number, record in records.items())
    return table


def _cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return NESTED
    return json.dumps(value) if isinstance(value, bool) else (value or "").strip()


def _lra_table(path: Path, start: bytes) -> TextTable | None:
    """Long Range Arena's ListOps and retrieval files are too large to hold as text, so they are streamed."""
    top, encoding = decode_start(start), likely_encodings(start)[0]
    header, *lines = top.split("\n", SAMPLE_ROWS)[:SAMPLE_ROWS]
    if header.rstrip() == "Source\tTarget" and any(is_listops(line.partition("\t")[0]) for line in lines):
        table = TextTable(printable(path), "ListOps", ["Source", "Target"], [])
        table.rows = _padded(table, islice(_lra_rows(path, encoding), 1, None))
    elif _PAIR_START.match(top):
        table = TextTable(printable(path), "LRA retrieval", ["label", "id1", "id2", "text1", "text2"], [])
        table.rows = _padded(table, _lra_pairs(path, encoding))
    else:
        return None
    return table


def _lra_rows(path: Path, encoding: str) -> Iterator[Row]:
    name = printable(path)
    try:
        if path.stat().st_size > MAX_LRA_BYTES:
            raise DatasetError(f"{name} is over the limit of {MAX_LRA_BYTES // 2**30} GiB. Give a part of it.")
        with naming_os_errors(), open(path, buffering=2**20, encoding=encoding) as file:
            for line, text in enumerate(iter(lambda: file.readline(MAX_LRA_LINE + 1), ""), 1):
                if len(text) > MAX_LRA_LINE:
                    raise DatasetError(
                        f"{name}, line {line} is over the limit of {MAX_LRA_LINE // 2**20} MiB. Shorten it."
                    )
                yield line, [unquoted(cell) for cell in text.lstrip("\ufeff").rstrip("\n").split("\t", 100)]
    except UnicodeError as error:
        raise DatasetError(f"{name} is not {encoding} text throughout. Save it as UTF-8 text.") from error


def _lra_pairs(path: Path, encoding: str) -> Iterator[Row]:
    for line, cells in _lra_rows(path, encoding):
        if not any(cells):
            continue
        if len(cells) < 5 or any(cells[5:]):
            raise DatasetError(
                f"{path}, line {line} has {len(cells)} fields. Give five, with tabs between them: "
                "a label, two ids and two texts."
            )
        yield line, [*cells[:3], *(_literal(path, line, cell) for cell in cells[3:5])]


def _literal(path: Path, line: int, cell: str) -> str:
    """The text of a bytes literal, with the escapes that `repr` writes."""
    body = cell[2:-1]
    if cell and not (len(cell) > 2 and cell[:2] + cell[-1] in ("b''", 'b""') and re.fullmatch(_ESCAPES, body)):
        raise DatasetError(
            f"{path}, line {line}: {quoted(cell)} is not a whole bytes literal, such as b'caf\\xc3\\xa9'. "
            "Correct it, or fetch the file again if it was cut short."
        )
    # This codec gives one character for each byte, whether escaped or not.
    return body.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
