"""Stream the files of Long Range Arena's ListOps and retrieval tasks, which are too large to hold as text."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from foveal.data.io.syntax.rows import Row, unquoted
from foveal.data.io.text import decode_start, likely_encodings
from foveal.data.layouts.texts.columns import Wanted
from foveal.data.layouts.texts.encoding import is_listops
from foveal.data.layouts.texts.sheet import PROBE_ROWS, Sheet, fitted
from foveal.errors import DatasetError
from foveal.text import printable, quoted

MAX_FILE_BYTES = 16 * 2**30
MAX_LINE = 64 * 2**20

_PAIR_START = re.compile(r"""\s*+[01](\.0)?\t[^\t\n]*+\t[^\t\n]*+\t"?b['"]""")
_ESCAPES = r"""(?:[^\\]++|\\[\\'"nrt]|\\x[0-9a-fA-F]{2})*+"""


def lra_sheet(path: Path, start: bytes, wanted: Wanted, probe: bool) -> Sheet | None:
    top, encoding = decode_start(start), likely_encodings(start)[0]
    header, *lines = top.split("\n", PROBE_ROWS)[:PROBE_ROWS]
    if header.rstrip() == "Source\tTarget" and any(is_listops(line.partition("\t")[0]) for line in lines):
        sheet = Sheet(printable(path), "ListOps", ["Source", "Target"], [])
        sheet.rows = fitted(sheet, islice(_rows(path, encoding), 1, None))
    elif _PAIR_START.match(top):
        sheet = Sheet(printable(path), "LRA retrieval", ["label", "id1", "id2", "text1", "text2"], [])
        sheet.rows = fitted(sheet, _pairs(path, encoding))
    else:
        return None
    return sheet


def _rows(path: Path, encoding: str) -> Iterator[Row]:
    name = printable(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise DatasetError(f"{name} is over the limit of {MAX_FILE_BYTES // 2**30} GiB. Give a part of it.")
        with open(path, buffering=2**20, encoding=encoding) as file:
            for line, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
                if len(text) > MAX_LINE:
                    raise DatasetError(f"{name}, line {line} is over the limit of {MAX_LINE // 2**20} MiB. Shorten it.")
                yield line, [unquoted(cell) for cell in text.lstrip("\ufeff").rstrip("\n").split("\t", 100)]
    except OSError as error:
        raise DatasetError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    except UnicodeError as error:
        raise DatasetError(f"{name} is not {encoding} text throughout. Save it as UTF-8 text.") from error


def _pairs(path: Path, encoding: str) -> Iterator[Row]:
    for line, cells in _rows(path, encoding):
        if not any(cells):
            continue
        if len(cells) < 5 or any(cells[5:]):
            raise DatasetError(
                f"{printable(path)}, line {line} has {len(cells)} fields. Give five, with tabs between them: "
                "a label, two ids and two texts."
            )
        yield line, [*cells[:3], *(_literal(path, line, cell) for cell in cells[3:5])]


def _literal(path: Path, line: int, cell: str) -> str:
    """The text of a bytes literal, with the escapes that `repr` writes."""
    body = cell[2:-1]
    if cell and not (len(cell) > 2 and cell[:2] + cell[-1] in ("b''", 'b""') and re.fullmatch(_ESCAPES, body)):
        raise DatasetError(
            f"{printable(path)}, line {line}: {quoted(cell)} is not a whole bytes literal, such as b'caf\\xc3\\xa9'. "
            "Correct it, or fetch the file again if it was cut short."
        )
    # This codec gives one character for each byte, whether escaped or not.
    return body.encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")
