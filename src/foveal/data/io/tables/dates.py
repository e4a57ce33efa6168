"""Dates and times, as seconds since 1970 in UTC. One order of day and month holds for a whole column.

pandas is given the formats. Left to guess them, it takes each cell by itself, and so mixes the orders.
"""

import re
from collections.abc import Sequence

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
_CURE = "Write it like 2024-01-31, 2024-01-31 14:30 or 2024-01-31 14:30+01:00, or leave it empty."


def looks_like_date(cell: str) -> bool:
    return not cell.isdigit() and _match(cell) is not None


def has_short_year(cell: str) -> bool:
    return (match := _match(cell)) is not None and not re.search(r"\d{4}", match["day"])


def parse_dates(cells: Sequence[str], day_first: bool | None) -> np.ndarray:
    """NaN where one is missing."""
    known = [cell for cell in dict.fromkeys(cells) if not is_absent(cell)]
    shapes = set("\0".join(known).translate(_ZEROS).split("\0"))
    if len(shapes) == 1 and _ISO.fullmatch(shapes.pop()):  # The quick way, for a column in one form of ISO 8601.
        seconds = _seconds(cells, "ISO8601")
        if all(is_absent(cells[row]) for row in np.flatnonzero(np.isnan(seconds)).tolist()):
            return seconds
    parts = {cell: match.group("day", "clock", "zone") if (match := _match(cell)) else ("", "", "") for cell in known}
    # Days, times of day and zones recur, so each is read once.
    days = list(dict.fromkeys(day for day, _, _ in parts.values()))
    midnights = dict(zip(days, _read_days(days, day_first).tolist(), strict=True))
    clocks = {clock: _read_clock(clock or "0") for clock in {clock for _, clock, _ in parts.values()}}
    local = {cell: midnights[day] + clocks[clock] for cell, (day, clock, _) in parts.items()}
    if bad := next((cell for cell, value in local.items() if value != value), None):
        raise BadCell(f"{quoted(bad)} is not a date. {_CURE}")
    seconds = np.array([local.get(cell, np.nan) for cell in cells])
    if zones := {zone: cell for cell, (_, _, zone) in parts.items() if zone}:
        if bare := next((cell for cell, (_, clock, zone) in parts.items() if clock and not zone), None):
            raise BadCell(f"{quoted(bare)} has no time zone, but others have. Give one to all times, or none.")
        named = np.array([parts[cell][2] if cell in parts else None for cell in cells], object)
        for zone, cell in zones.items():
            seconds[named == zone] -= offsets(zone, seconds[named == zone], zones, cell)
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


def _read_days(days: list[str], day_first: bool | None) -> np.ndarray:
    plain = np.array([" ".join(re.findall(rf"\d+|(?={_MONTH})[a-z]{{3}}", day)) for day in days], object)
    either = {day: found for day, own in zip(days, plain, strict=True) if (found := _EITHER_ORDER.fullmatch(own))}
    pairs = {day: (int(found[1]), int(found[2])) for day, found in either.items()}
    order = "%d %m %Y" if _is_day_first(pairs, day_first) else "%m %d %Y"
    seconds = np.full(len(days), np.nan)
    for form in (order, *_FORMATS, order.replace("Y", "y"), "%d %b %y", "%b %d %y", "%b %y"):
        if (rest := np.isnan(seconds)).any():
            seconds[rest] = _seconds(plain[rest].tolist(), form)
    return seconds


def _is_day_first(pairs: dict[str, tuple[int, int]], given: bool | None) -> bool:
    """From the first two numbers of each date."""
    proofs = {pair[0] > 12: day for day, pair in pairs.items() if min(pair) <= 12 < max(pair) <= 31}
    if len(orders := {*proofs, given} - {None}) > 1:
        other = quoted(proofs[True]) if given is None else f"--table.day-first {given}".lower()
        raise BadCell(f"{quoted(proofs[given is False])} and {other} differ in the order of day and month. Use one.")
    if not orders and (unclear := next((day for day, pair in pairs.items() if min(pair) < max(pair) <= 12), None)):
        raise BadCell(
            f"{quoted(unclear)} could have the day or the month first, and no other date shows which. "
            "Pass --table.day-first true or --table.day-first false, or write dates like 2024-01-31."
        )
    return False not in orders


def _read_clock(clock: str) -> float:
    """Seconds since midnight, or NaN. It may be 24:00, with which hourly records often end a day."""
    if (match := _CLOCK.fullmatch(clock)) is None:
        return np.nan
    hour, rest, half = int(match[1]), int(match[2] or 0) * 60 + float((match[3] or "0").replace(",", ".")), match[4]
    if hour > (12 if half else 23 if rest else 24):
        return np.nan
    return 3600 * (hour % 12 + 12 * (half == "p") if half else hour) + rest
