"""Time zones, as offsets, abbreviations and the names of the tz database."""

import re
import zoneinfo
from collections.abc import Collection
from typing import Any

import numpy as np

from foveal.data.io.tables.grid import BadCell
from foveal.text import quoted

_NAMES = (  # Hours ahead of UTC, and their abbreviations.
    *((0, "z ut utc gmt wet"), (1, "bst cet met mez wat west"), (2, "cest mest mesz eet cat sast")),
    *((3, "eest msk eat idt trt"), (5, "pkt"), (5.75, "npt"), (7, "ict wib"), (8, "awst hkt sgt pht myt wita")),
    *((9, "jst kst wit"), (9.5, "acst"), (10, "aest chst"), (10.5, "acdt"), (11, "aedt"), (12, "nzst"), (13, "nzdt")),
    *((-2.5, "ndt"), (-3, "adt art brt"), (-3.5, "nst"), (-4, "ast edt"), (-5, "est cdt"), (-6, "mdt")),
    *((-7, "mst pdt"), (-8, "pst akdt"), (-9, "akst hdt"), (-10, "hst")),
)
_ABBREVIATIONS = {name: hours for hours, names in _NAMES for name in names.split()}
# Those with several meanings, and the others in a column that show which is meant.
_SHARED = {"cst": {"cdt": -6, "est": -6, "mst": -6, "pst": -6}, "ist": {"gmt": 1, "idt": 2}}
_OFFSET = re.compile(r"(?:z|utc|gmt)? ?([-+])([01]?\d):?([0-5]\d)?(?![\d:])")

ZONE = (
    r"(?:[a-z]{1,4} ?)?[-+]\d[\d:]{0,4}(?: ?[(\[]?[a-z][-+\w/ ]{1,40}[)\]]?)?"  # +01:00, perhaps with a name.
    r"|[(\[]?(?:[a-z]{1,4}|[a-z]+/[-+\w/]+)[)\]]?"
)


def offsets(zone: str, local: np.ndarray, others: Collection[str], cell: str) -> Any:
    """Seconds ahead of UTC at the `local` times, in the order of their rows. `others` are the column's zones."""
    zone, others = zone.strip("()[]"), {other.strip("()[]") for other in others}
    if found := _OFFSET.match(zone):
        return int(f"{found[1]}1") * (3600 * int(found[2]) + 60 * int(found[3] or 0))
    if zone in _ABBREVIATIONS:
        return 3600 * _ABBREVIATIONS[zone]
    if len(meant := {hours for other, hours in _SHARED.get(zone, {}).items() if other in others}) == 1:
        return 3600 * meant.pop()
    # The database's names have capitals in odd places, so they are matched and not built.
    if "/" in zone and (written := re.search(re.escape(zone), cell, re.IGNORECASE)):
        return _offsets_by_rules(written[0], local, cell)
    problem = "that means different things in different countries" if zone in _SHARED else "that is not known"
    raise BadCell(
        f"{quoted(cell)} has a time zone {problem}. Write its offset or its place, as in +05:30 or Asia/Kolkata."
    )


def _offsets_by_rules(name: str, local: np.ndarray, cell: str) -> np.ndarray:
    import pandas as pd

    try:
        zone = zoneinfo.ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise BadCell(
            f"{quoted(cell)} has a time zone that is not known. Write one like Europe/Berlin, or +01:00."
        ) from None
    times = pd.DatetimeIndex(np.floor(local).astype("int64").astype("datetime64[s]"))
    try:
        in_utc = times.tz_localize(zone, ambiguous="infer").tz_convert(None)
    except Exception as error:  # Its type is pytz's before pandas 3.
        raise BadCell(
            f"a change of clocks in {name} skips or repeats a time: {str(error).partition(', try')[0]}. "
            "Write the offsets, as in +01:00.",
        ) from None
    return np.asarray((times - in_utc).total_seconds())
