"""Dates and times, as seconds since 1970 in UTC. One order of day and month holds for a whole column."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime

import numpy as np

from foveal.data.io.tables.grid import BadCell, is_absent
from foveal.text import quoted

_EPOCH, _EPOCH_UTC = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTHS = {name[:size]: number for number, name in enumerate(_MONTH_NAMES, 1) for size in (3, 4, 9)}

_YEAR, _NAME = r"(?P<year>\d{4}|\d\d)", rf"(?P<month>{'|'.join(_MONTHS)})"
_DAY, _GAP = r"(?P<day>\d\d?)(?:st|nd|rd|th)?", r"[-/., ]{0,2}"
_EITHER_ORDER = re.compile(rf"(?P<first>\d\d?)(?P<gap>[-/.]) ?(?P<second>\d\d?)(?P=gap) ?{_YEAR}")
_DAY_FORMS = (
    _EITHER_ORDER,
    re.compile(r"(?P<year>\d{4})([-/.])(?P<month>\d\d?)\2(?P<day>\d\d?)"),
    re.compile(r"(?P<year>\d{4})[-/](?P<month>\d\d?)"),
    re.compile(r"(?P<month>\d\d?)[-/](?P<year>\d{4})"),
    re.compile(rf"(?:{_DAY}{_GAP})?{_NAME}{_GAP}{_YEAR}"),
    re.compile(rf"{_NAME}{_GAP}{_DAY}[-/., ]{{1,2}}{_YEAR}"),
    re.compile(rf"(?P<year>\d{{4}}){_GAP}{_NAME}(?:{_GAP}{_DAY})?"),
    re.compile(r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)"),
)
_WEEKDAY = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]? ")
_CLOCK = re.compile(
    r"(?P<hour>\d\d?)(?::(?P<minute>[0-5]\d)(?::(?P<second>(?:[0-5]\d|60)(?:[.,]\d+)?))?)? ?(?:(?P<half>[ap])\.?m\.?)?"
    r" ?(?P<zone>(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<hours>[01]?\d):?(?P<minutes>[0-5]\d)?)?)"
)
_CLOCK_START = re.compile(r"(?:,? |t)(?=\d\d?(?::| ?[ap]\.?m\b))")
_COMPACT = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")


def looks_like_date(cell: str) -> bool:
    return not cell.isdigit() and (_iso(cell) is not None or _match_day(_split(cell)[0]) is not None)


def is_compact_date(cell: str) -> bool:
    """Whether it is like 20240131."""
    return bool(_COMPACT.fullmatch(cell))


def is_day_count(cell: str) -> bool:
    """Whether it is like 45322, which a spreadsheet shows for 2024-01-31 in a cell with no date format."""
    return bool(re.fullmatch(r"[1-6]\d{4}([.,]\d+)?", cell))


def has_short_year(cell: str) -> bool:
    match = _match_day(_split(cell)[0])
    return match is not None and len(match["year"]) == 2


def parse_dates(cells: Sequence[str], day_first: bool | None) -> np.ndarray:
    seconds: list[float | None] = []
    zoned: dict[bool, str] = {}  # The first time of day with a zone, and the first without.
    others: dict[str, tuple[str, str]] = {}
    for cell in cells:
        if moment := _iso(cell):
            seconds.append((moment - (_EPOCH_UTC if moment.tzinfo else _EPOCH)).total_seconds())
            if len(cell) > 10:
                zoned.setdefault(moment.tzinfo is not None, cell)
        elif is_absent(cell):
            seconds.append(math.nan)
        else:
            seconds.append(None)
            if cell not in others:
                others[cell] = _split(cell)

    # Days and times of day recur, so each is read once. A message shows the first cell that has it.
    days: dict[str, str] = {}
    clocks: dict[str, str] = {}
    for cell, (day, clock) in others.items():
        days.setdefault(day, cell)
        clocks.setdefault(clock, cell)
    midnights = _read_days(days, day_first)
    offsets = {"": 0.0}
    for clock, cell in clocks.items():
        if clock:
            offsets[clock], has_zone = _read_clock(clock, cell)
            zoned.setdefault(has_zone, cell)
    if len(zoned) > 1:
        raise BadCell(zoned[False], f"has no time zone, but {quoted(zoned[True])} has. Give one to all times, or none.")
    rest = {cell: midnights[day] + offsets[clock] for cell, (day, clock) in others.items()}
    return np.array([rest[cell] if value is None else value for cell, value in zip(cells, seconds, strict=True)])


def _iso(cell: str) -> datetime | None:
    # fromisoformat takes any character between the day and the time, and so would read some numbers.
    if cell[4:5] != "-" and cell[8:9] != "T":
        return None
    try:
        return datetime.fromisoformat(cell) if cell[4] != "-" or cell[10:11] in ("", " ", "T") else None
    except ValueError:
        return None


def _split(cell: str) -> tuple[str, str]:
    """The day, and the time of day if there is one."""
    cell = " ".join(cell.lower().split())
    start = _CLOCK_START.search(cell)
    return (cell[: start.start()], cell[start.end() :]) if start else (cell, "")


def _match_day(day: str) -> re.Match[str] | None:
    day = _WEEKDAY.sub("", day)
    return next(filter(None, (form.fullmatch(day) for form in _DAY_FORMS)), None)


def _read_days(days: dict[str, str], day_first: bool | None) -> dict[str, float]:
    matches = {}
    for day, cell in days.items():
        if (match := _match_day(day)) is None:
            raise _not_a_date(cell)
        matches[day] = match
    reason = f"--table.day-first is {str(day_first).lower()}"
    if day_first is None:
        day_first, proof = _find_order(
            {days[day]: match for day, match in matches.items() if match.re is _EITHER_ORDER}
        )
        reason = f"it is in {quoted(proof)}"
    midnights = {}
    for day, match in matches.items():
        parts = match.groupdict()
        if match.re is _EITHER_ORDER:
            parts["day"], parts["month"] = (
                match.group("first", "second") if day_first else match.group("second", "first")
            )
            if int(parts["day"]) <= 12 < int(parts["month"]) <= 31:
                leading = "day" if day_first else "month"
                raise BadCell(days[day], f"is no date with the {leading} first, as {reason}. Use one order throughout.")
        year = int(parts["year"])
        if len(parts["year"]) == 2:
            year += 1900 if year >= 69 else 2000  # As in POSIX.
        try:
            found = date(year, _MONTHS.get(parts["month"]) or int(parts["month"]), int(parts.get("day") or 1))
        except ValueError:
            raise _not_a_date(days[day]) from None
        midnights[day] = (found - _EPOCH.date()).total_seconds()
    return midnights


def _find_order(matches: dict[str, re.Match[str]]) -> tuple[bool, str]:
    """Whether the day comes first, and the cell that shows it."""
    unclear = None
    for cell, match in matches.items():
        first, second = int(match["first"]), int(match["second"])
        if min(first, second) <= 12 < max(first, second) <= 31:
            return first > 12, cell
        if first != second and max(first, second) <= 12:
            unclear = unclear or cell
    if unclear:
        raise BadCell(
            unclear,
            "could have the day or the month first, and no other date shows which. "
            "Pass --table.day-first true or --table.day-first false, or write dates like 2024-01-31.",
        )
    return True, ""


def _read_clock(clock: str, cell: str) -> tuple[float, bool]:
    """Seconds from midnight in UTC, and whether a zone was given."""
    match = _CLOCK.fullmatch(clock)
    if match is None:
        raise _not_a_date(cell)
    hour, half = int(match["hour"]), match["half"]
    rest = int(match["minute"] or 0) * 60 + float((match["second"] or "0").replace(",", "."))
    if hour > (12 if half else 23 if rest else 24):  # Hourly records often end a day with 24:00.
        raise _not_a_date(cell)
    if half:
        hour = hour % 12 + 12 * (half == "p")
    ahead = int(match["hours"] or 0) * 3600 + int(match["minutes"] or 0) * 60
    return hour * 3600 + rest - (-ahead if match["sign"] == "-" else ahead), bool(match["zone"])


def _not_a_date(cell: str) -> BadCell:
    if is_day_count(cell):
        return BadCell(cell, "looks like a spreadsheet's count of days. Format the column as dates, and save it again.")
    return BadCell(
        cell, "is not a date. Write it like 2024-01-31, 2024-01-31 14:30 or 2024-01-31 14:30+01:00, or leave it empty."
    )
