"""Numbers with a decimal point or comma, and with or without thousands separators."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from foveal.data.io.tables.grid import BadCell, is_absent
from foveal.text import composed, normalise, quoted

_VOTES = 1000
_FORMS = {
    mark: re.compile(rf"[-+]?(\d+|[1-9]\d{{0,2}}([{other} ']\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?([eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}
_AMBIGUOUS = re.compile(r"[-+−–]?[1-9]\d{0,2}[.,]\d{3}")
_DECORATED = re.compile(r"[<>≤≥~($€£¥ +-]*([\d.,' ]*\d) ?[-)%€$£°]?")
_DECIMAL = re.compile(r"[-+]?\d{1,15}[.,]\d{0,30}([eE][-+]?\d\d?)?")
_RESPELLED = re.compile(r"-?\dE[-+]\d\d|[０-９]{1,15}", re.IGNORECASE)  # As in 1E+00, but not a code such as 1E3.
_ACCOUNTING = re.compile(r"\((\d[^()]*)\)|(\d[^-]*)-")  # Negative numbers, as in (1.25) and 1.25-.


def _plain(cell: str) -> str:
    """With ASCII digits and spaces, and any sign in front."""
    if not cell.isascii() and not set(cell) & set("⁰¹²³⁴⁵⁶⁷⁸⁹"):  # NFKC would turn 10³ into 103.
        cell = composed(cell, "NFKC").replace("−", "-").replace("–", "-").replace("’", "'")
    return f"-{negative[1] or negative[2]}" if (negative := _ACCOUNTING.fullmatch(cell)) else cell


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
    if (_DECIMAL.fullmatch(cell) or _RESPELLED.fullmatch(cell)) and (
        number := float(cell.replace(",", "."))
    ).is_integer():
        return str(int(number))
    return normalise(cell)


def is_fraction(cell: str) -> bool:
    """Whether it is a number that is not whole, and so more likely a measurement than a class."""
    return bool(_DECIMAL.fullmatch(as_label(cell.strip())))


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark of most cells that can be read in one way only, as 1,5 can and 1,500 cannot."""
    readings = (_marks(cell) for cell in cells if ("." in cell or "," in cell) and not is_ambiguous(cell))
    votes = Counter(islice((marks[0] for marks in readings if len(marks) == 1), _VOTES))
    return votes.most_common(1)[0][0] if votes else None


def is_ambiguous(cell: str) -> bool:
    """Whether its one mark could stand before decimals or between thousands."""
    return bool(_AMBIGUOUS.fullmatch(cell.strip("()-")))


def ambiguity(cell: str) -> BadCell:
    decimal, whole = cell.replace(",", "."), cell.replace(",", "").replace(".", "")
    return BadCell(
        f"{quoted(cell)} could be {whole} or the decimal {decimal}, and the other numbers do not show which. "
        f"Write it as {whole} or as {cell}0, and the rest of the column likewise."
    )


def parse_numbers(cells: Sequence[str], mark: str = ".") -> np.ndarray:
    """As float64, with NaN where one is missing."""
    joined = "\0".join(cells)
    if "_" not in joined and (mark == "." or "." not in joined):
        with suppress(ValueError):  # Most columns need nothing but this, which is many times quicker than the patterns.
            plain = np.array(cells if mark == "." else joined.replace(",", ".").split("\0"), np.float64)
            if not np.isinf(plain).any():
                return plain
    return np.fromiter((_parse(cell, mark) for cell in cells), np.float64, len(cells))


def _parse(cell: str, mark: str) -> float:
    other = "," if mark == "." else "."
    try:
        value = float("" if other in cell or "_" in cell else cell.replace(",", "."))
    except ValueError:
        if is_absent(cell := cell.strip()):
            return math.nan
        fits = _FORMS[mark].fullmatch(plain := _plain(cell))
        value = float(re.sub(f"[{other} ']", "", plain).replace(",", ".")) if fits else math.inf
    if math.isinf(value):
        kind = "point" if mark == "." else "comma"
        raise BadCell(
            f"{quoted(cell)} is not a finite number with a decimal {kind}. "
            f"Write a plain one such as -12{mark}5, with no unit, or leave the cell empty."
        )
    return value
