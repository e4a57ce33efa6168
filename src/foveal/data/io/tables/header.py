"""Find the header among the first rows, and a column in the header."""

import difflib
import statistics
from collections.abc import Sequence

from foveal.data.io.tables.grid import filled
from foveal.errors import DatasetError
from foveal.text import composed, format_names, quoted

PROBE_ROWS = 1000


def key(name: str) -> str:
    """One spelling for "Land Use", "land_use" and, as NumPy starts a header, "# landuse"."""
    return "".join(composed(name, "NFKC").casefold().replace("_", "").split()).lstrip("#") or name


def usual_width(rows: Sequence[list[str]]) -> int:
    return statistics.median_high(len(filled(row)) for row in rows[:PROBE_ROWS])


def find_header(rows: Sequence[list[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """The index of the row with most of the wanted names, and how many it has. Titles are narrow, so they lose ties."""
    keys, width = set(map(key, wanted)), usual_width(rows)
    wide = width - 1 if width > 2 else width
    best, found = (-1, False, False), 0
    for index, row in enumerate(rows[:PROBE_ROWS]):
        score = len(keys.intersection(map(key, row))), not row[0].startswith("#"), len(filled(row)) >= wide
        if score > best:
            best, found = score, index
        if best == (len(keys), True, True):
            break
    return found, best[0]


class Names:
    """A header's columns by their names. An exact match wins over one in another spelling."""

    def __init__(self, table: str, header: Sequence[str]) -> None:
        self._table, self._header = table, header
        self._exact: dict[str, list[int]] = {}
        self._alike: dict[str, list[int]] = {}
        for column, cell in enumerate(header):
            self._exact.setdefault(cell, []).append(column)
            self._alike.setdefault(key(cell), []).append(column)

    def all(self, name: str) -> list[int]:
        return self._exact.get(name) or self._alike.get(key(name), [])

    def one(self, name: str, flag: str | None = None) -> int:
        """`flag` is where the name came from, for the message."""
        if len(found := self.all(name)) == 1:
            return found[0]
        if found:
            places = format_names(f"{quoted(self._header[column])} (column {column + 1})" for column in found)
            problem = f"more than one column named {quoted(name)}: {places}. Rename all but one."
        else:
            problem = f"no column named {quoted(name)}. {_instead(self._header, name)}"
        raise DatasetError(f"{self._table} has {problem}" + (f" The name comes from {flag}." if flag else ""))


def has_column(header: Sequence[str], name: str) -> bool:
    return key(name) in map(key, header)


def listed(header: Sequence[str]) -> str:
    """For a message."""
    return format_names(map(quoted, filled(header)), 30)


def _instead(header: Sequence[str], name: str) -> str:
    spellings = {key(cell[:200]): quoted(cell) for cell in filled(header)}
    longer = [other for other in spellings if other.startswith(key(name))]
    if near := difflib.get_close_matches(key(name), spellings, 3) or longer[:3]:
        return f"Did you mean {' or '.join(spellings[other] for other in near)}?"
    if all(cell.lstrip("+-")[:1].isdigit() for cell in filled(header)):
        return "It seems to have no header. Add a first row that names the columns."
    return f"Its columns are {listed(header)}."
