"""Find the header among the first rows, and a column in the header."""

import difflib
import statistics
import unicodedata
from collections.abc import Sequence

from foveal.data.tables.grid import filled, quoted
from foveal.data.text import some
from foveal.errors import DatasetError

PROBE_ROWS = 1000


def key(name: str) -> str:
    """One spelling for "Land Use", "land_use" and, as NumPy starts a header, "# landuse"."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", "").split()).lstrip("#") or name


def usual_width(rows: Sequence[list[str]]) -> int:
    return statistics.median_high(len(filled(row)) for row in rows[:PROBE_ROWS])


def find_header(rows: Sequence[list[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """The index of the row with most of the wanted names, and how many it has. Titles are narrow, so they lose ties."""
    keys, width = set(map(key, wanted)), usual_width(rows)
    wide = width - 1 if width > 2 else width
    scores = [
        (len(keys.intersection(map(key, row))), not row[0].startswith("#"), len(filled(row)) >= wide)
        for row in rows[:PROBE_ROWS]
    ]
    best = max(scores)
    return scores.index(best), best[0]


def columns_named(header: Sequence[str], name: str) -> list[int]:
    exact = [column for column, cell in enumerate(header) if cell == name]
    return exact or [column for column, cell in enumerate(header) if key(cell) == key(name)]


def find_column(table: str, header: Sequence[str], name: str) -> int:
    found = columns_named(header, name)
    if len(found) > 1:
        places = some(f"{quoted(header[column])} (column {column + 1})" for column in found)
        raise DatasetError(f"{table} has more than one column named {name!r}: {places}. Rename all but one.")
    if found:
        return found[0]
    spellings = {key(cell): quoted(cell) for cell in filled(header)}
    longer = [other for other in spellings if other.startswith(key(name))]
    if near := difflib.get_close_matches(key(name), spellings, 3) or longer[:3]:
        cure = f"Did you mean {' or '.join(spellings[other] for other in near)}?"
    elif all(cell.lstrip("+-")[:1].isdigit() for cell in filled(header)):
        cure = "It seems to have no header. Add a first row that names the columns."
    else:
        cure = f"Its columns are {some(spellings.values(), 30)}."
    raise DatasetError(f"{table} has no column named {name!r}. {cure}")
