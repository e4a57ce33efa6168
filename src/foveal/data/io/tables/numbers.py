"""Numbers with a decimal point or comma, and with or without thousands separators."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from foveal.data.io.tables.grid import BadCell, is_absent
from foveal.text import composed, normalise

_VOTES = 1000
_FORMS = {
    mark: re.compile(rf"[-+]?(\d+|[1-9]\d{{0,2}}([{other} ']\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}
_AMBIGUOUS = re.compile(r"[-+−–]?[1-9]\d{0,2}[.,]\d{3}")
_DECORATED = re.compile(r"[<>≤≥~($€£¥ +-]*([\d.,' ]*\d) ?[-)%€$£°]?")
_DECIMAL = re.compile(r"[-+]?\d{1,15}[.,]\d{0,30}([eE][-+]?\d\d?)?")
_MARK_NAMES = {".": "point", ",": "comma"}


def _plain(cell: str) -> str:
    """With ASCII digits, spaces and signs."""
    if cell.isascii():
        return cell
    if any(character in cell for character in "⁰¹²³⁴⁵⁶⁷⁸⁹"):  # NFKC would turn 10³ into 103.
        return cell
    return composed(cell, "NFKC").replace("−", "-").replace("–", "-").replace("’", "'")


def _marks(cell: str) -> list[str]:
    """The decimal marks with which the cell is a number."""
    cell = _plain(cell)
    return [mark for mark, form in _FORMS.items() if form.fullmatch(cell)]


def looks_numeric(cell: str) -> bool:
    """True also of "<0.5" and "12%", so that a column of those is reported and not taken for categories."""
    if len(cell) > 100:
        return False
    decorated = _DECORATED.fullmatch(_plain(cell))
    return bool(_marks(decorated[1] if decorated else cell))


def as_label(cell: str) -> str:
    """One spelling for 1, 1.0 and 1.0000000e+00, since a gap in a column makes pandas write whole numbers so."""
    if _DECIMAL.fullmatch(cell) and (number := float(cell.replace(",", "."))).is_integer():
        return str(int(number))
    return normalise(cell)


def is_fraction(cell: str) -> bool:
    """Whether it is a number that is not whole, and so more likely a measurement than a class."""
    return bool(_DECIMAL.fullmatch(as_label(cell.strip())))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of most cells that can be read in one way only, as 1,5 can and 1,500 cannot."""
    readings = (_marks(cell) for cell in cells if ("." in cell or "," in cell) and not _AMBIGUOUS.fullmatch(cell))
    votes = Counter(islice((marks[0] for marks in readings if len(marks) == 1), _VOTES))
    return votes.most_common(1)[0][0] if votes else None


def ambiguous_number(cells: Iterable[str], mark: str) -> str | None:
    """The first cell in which `mark` could stand before decimals or between thousands."""
    return next((cell for cell in cells if mark in cell and _AMBIGUOUS.fullmatch(cell)), None)


def ambiguity(cell: str) -> BadCell:
    decimal, whole = cell.replace(",", "."), cell.replace(",", "").replace(".", "")
    return BadCell(
        cell,
        f"could be {whole} or the decimal {decimal}, and the other numbers do not show which. "
        f"Write it as {whole} or as {cell}0, and the rest of the column likewise.",
    )


def parse_numbers(cells: Sequence[str], mark: str) -> np.ndarray:
    if mark == ".":  # Most columns need nothing but float, which is many times quicker than the patterns.
        with suppress(ValueError):
            plain = np.fromiter(map(float, cells), np.float64, len(cells))
            if not np.isinf(plain).any() and "_" not in "".join(cells):
                return plain
    values = []
    for cell in cells:
        try:
            value = float(cell if mark == "." else cell.replace(".", "?").replace(",", "."))
        except ValueError:
            value = _parse(cell, mark)
        if math.isinf(value) or "_" in cell:
            raise _not_a_number(cell)
        values.append(value)
    return np.array(values, dtype=np.float64)


def _parse(cell: str, mark: str) -> float:
    if is_absent(cell):
        return math.nan
    plain = _plain(cell)
    if _FORMS[mark].fullmatch(plain):
        other = "," if mark == "." else "."
        return float(plain.replace(other, "").replace(" ", "").replace("'", "").replace(",", "."))
    if _marks(cell):
        raise BadCell(
            cell, f"does not fit the decimal {_MARK_NAMES[mark]} of the other numbers. Write them all in one way."
        )
    raise _not_a_number(cell)


def _not_a_number(cell: str) -> BadCell:
    return BadCell(
        cell, "is not a finite number. Write a plain one such as -12.5, with no unit, or leave the cell empty."
    )
