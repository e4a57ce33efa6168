"""Dates and times, as seconds since 1970 in UTC. One order of day and month holds for a whole column.

pandas is given the formats. Left to guess them, it takes each cell by itself, and so mixes the orders.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from foveal.data.io.tables.grid import BadCell, is_absent
from foveal.data.io.tables.zones import ZONE, offsets
from foveal.text import quoted

_MONTH = (
    "jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:tember|t)?|oct(?:ober)?"
    "|nov(?:ember)?|dec(?:ember)?"
)
_DAY, _YEAR, _GAP = r"\d\d?(?:st|nd|rd|th)?", r"(?:\d{4}|\d\d)", r"[-/., ]{0,2}"
_DAYS = (
    r"\d{4}(?P<a>[-/.])\d\d?(?P=a)\d\d?",
    rf"\d\d?(?P<b>[-/.]) ?\d\d?(?P=b) ?{_YEAR}",
    r"\d{4}[-/]\d\d?|\d\d?[-/]\d{4}|\d{8}",
    rf"(?:{_MONTH}){_GAP}{_DAY}[-/., ]{{1,2}}{_YEAR}",
    rf"(?:{_DAY}{_GAP})?(?:{_MONTH}){_GAP}{_YEAR}",
    rf"\d{{4}}{_GAP}(?:{_MONTH})(?:{_GAP}{_DAY})?",
)
_MOMENT = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]? )?(?P<day>{'|'.join(_DAYS)})"
    r"(?:(?:,? |t)(?P<clock>\d\d?(?::[\d:.,]+)? ?[ap]\.?m\b\.?|\d\d?:[\d:.,]+"
    r"|(?<=t)\d[\d.,]+|(?<=-\d\d )\d\d(?:\d\d){0,2})"
    rf" ?(?P<zone>{ZONE})?)?"
)
_YEAR_LAST = re.compile(r"([a-z]{3} [a-z]{3} \d\d?) (\d\d:.*) (\d{4})")  # As `date` and Java write it.
_CLOCK = re.compile(r"(\d\d?)(?::?([0-5]\d)(?::?((?:[0-5]\d|60)(?:[.,]\d+)?))?)? ?(?:([ap])\.?m\.?)?")
_ISO = re.compile(r"0000-00-00(?:[ T]00:00(?::00(?:\.0{1,6})?)?(?:Z|[-+]00:00)?)?")
_ZEROS = str.maketrans("123456789", "0" * 9)
_EITHER_ORDER = re.compile(r"(\d\d?) (\d\d?) \d+")
# Of days with one space between their parts. %y is from 1969 to 2068, as in POSIX.
_FORMATS = ("%Y %m %d", "%Y%m%d", "%Y %m", "%m %Y", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%b %Y", "%Y %b")
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")


def looks_like_date(cell: str) -> bool:
    return not cell.isdigit() and _match(cell) is not None


def is_compact_date(cell: str) -> bool:
    """Whether it is like 20240131."""
    return bool(_COMPACT.fullmatch(cell))


def is_day_count(cell: str) -> bool:
    """Whether it is like 45322, which a spreadsheet shows for 2024-01-31 in a cell with no date format."""
    return bool(re.fullmatch(r"[1-6]\d{4}([.,]\d+)?", cell))


def has_short_year(cell: str) -> bool:
    return (match := _match(cell)) is not None and not re.search(r"\d{4}", match["day"])


def parse_dates(cells: Sequence[str], day_first: bool | None) -> np.ndarray:
    seconds = np.full(len(cells), np.nan)
    if rows := [row for row, cell in enumerate(cells) if not is_absent(cell)]:
        known = [cells[row] for row in rows]
        seconds[rows] = found if (found := _read_iso(known)) is not None else _read_parts(known, day_first)
    return seconds


def _match(cell: str) -> re.Match[str] | None:
    cell = " ".join(cell[:200].lower().split())
    if late := _YEAR_LAST.fullmatch(cell):
        cell = f"{late[1]} {late[3]} {late[2]}"
    return _MOMENT.fullmatch(cell)


def _seconds(cells: Sequence[str], form: str) -> np.ndarray:
    """NaN where a cell does not have the format."""
    import pandas as pd

    moments = pd.to_datetime(np.array(cells, object), format=form, utc=True, errors="coerce").tz_convert(None)
    return (moments.to_numpy("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def _read_iso(cells: list[str]) -> np.ndarray | None:
    """The quick way, for a column in one form of ISO 8601."""
    shapes = set("\0".join(cells).translate(_ZEROS).split("\0"))
    if len(shapes) > 1 or not _ISO.fullmatch(shapes.pop()):
        return None
    return None if np.isnan(seconds := _seconds(cells, "ISO8601")).any() else seconds


def _read_parts(cells: list[str], day_first: bool | None) -> np.ndarray:
    parts = {}
    for cell in dict.fromkeys(cells):
        if (match := _match(cell)) is None:
            raise _not_a_date(cell)
        parts[cell] = match.group("day", "clock", "zone")
    # Days, times of day and zones recur, so each is read once. A message shows the first cell that has it.
    days, clocks, zones = (_firsts((own[at], cell) for cell, own in parts.items() if own[at]) for at in range(3))
    times = {clock: _read_clock(clock, cell) for clock, cell in clocks.items()}
    if zones and (bare := next((cell for cell, (_, clock, zone) in parts.items() if clock and not zone), None)):
        zoned = quoted(next(iter(zones.values())))
        raise BadCell(bare, f"has no time zone, but {zoned} has. Give one to all times, or none.")
    midnights = dict(zip(days, _read_days(days, day_first).tolist(), strict=True))
    seconds = np.array([midnights[day] + times.get(clock, 0) for day, clock, _ in map(parts.__getitem__, cells)])
    named = np.array([parts[cell][2] for cell in cells], object)
    for zone, cell in zones.items():
        seconds[named == zone] -= offsets(zone, seconds[named == zone], zones, cell)
    return seconds


def _firsts(pairs: Iterable[tuple[Any, str]]) -> dict[Any, str]:
    firsts: dict[Any, str] = {}
    for key, value in pairs:
        firsts.setdefault(key, value)
    return firsts


def _read_days(days: dict[str, str], day_first: bool | None) -> np.ndarray:
    cells = list(days.values())
    plain = [" ".join(re.findall(rf"\d+|(?={_MONTH})[a-z]{{3}}", day)) for day in days]
    either = {cell: match for cell, day in zip(cells, plain, strict=True) if (match := _EITHER_ORDER.fullmatch(day))}
    order = "%d %m %Y" if _is_day_first(either, day_first) else "%m %d %Y"
    seconds = np.full(len(plain), np.nan)
    for form in (order, *_FORMATS, order.replace("Y", "y"), "%d %b %y", "%b %d %y", "%b %y"):
        if len(rest := np.flatnonzero(np.isnan(seconds))):
            seconds[rest] = _seconds([plain[index] for index in rest], form)
    if np.isnan(seconds).any():
        raise _not_a_date(cells[np.isnan(seconds).argmax()])
    return seconds


def _is_day_first(matches: dict[str, re.Match[str]], given: bool | None) -> bool:
    pairs = {cell: (int(match[1]), int(match[2])) for cell, match in matches.items()}
    proofs = _firsts((pair[0] > 12, cell) for cell, pair in pairs.items() if min(pair) <= 12 < max(pair) <= 31)
    if given is None and not proofs:
        if unclear := next((cell for cell, pair in pairs.items() if min(pair) < max(pair) <= 12), None):
            raise BadCell(
                unclear,
                "could have the day or the month first, and no other date shows which. "
                "Pass --table.day-first true or --table.day-first false, or write dates like 2024-01-31.",
            )
        return True
    day_first = next(iter(proofs)) if given is None else given
    if odd := proofs.get(not day_first):
        reason = f"it is in {quoted(proofs[day_first])}" if given is None else f"--table.day-first is {given}".lower()
        leading = "day" if day_first else "month"
        raise BadCell(odd, f"is no date with the {leading} first, as {reason}. Use one order throughout.")
    return day_first


def _read_clock(clock: str, cell: str) -> float:
    """Seconds from midnight. pandas refuses 24:00, with which hourly records often end a day."""
    if (match := _CLOCK.fullmatch(clock)) is None:
        raise _not_a_date(cell)
    hour, rest, half = int(match[1]), int(match[2] or 0) * 60 + float((match[3] or "0").replace(",", ".")), match[4]
    if hour > (12 if half else 23 if rest else 24):
        raise _not_a_date(cell)
    return 3600 * (hour % 12 + 12 * (half == "p") if half else hour) + rest


def _not_a_date(cell: str) -> BadCell:
    if is_day_count(cell):
        return BadCell(cell, "looks like a spreadsheet's count of days. Format the column as dates, and save it again.")
    return BadCell(
        cell, "is not a date. Write it like 2024-01-31, 2024-01-31 14:30 or 2024-01-31 14:30+01:00, or leave it empty."
    )
