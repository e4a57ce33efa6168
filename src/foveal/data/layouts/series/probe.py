"""Look at the top of a table, to learn its columns before it is read."""

import os
from pathlib import Path

from foveal.data.io.tables import TABLE_SUFFIXES
from foveal.data.io.tables.header import PROBE_ROWS
from foveal.data.io.tables.numbers import is_fraction
from foveal.data.io.tables.read import top_rows
from foveal.data.layouts.series.forms import form_of
from foveal.data.layouts.series.layouts import find_files
from foveal.data.layouts.series.roles import USUAL_NAMES, Request, choose_roles
from foveal.errors import FovealError


def series_columns(path: str | os.PathLike[str]) -> dict[str, str] | None:
    """The "id", "time" and "target" columns, if a table or a folder of tables seems to have a row per time point."""
    try:
        file = next(iter(find_files(Path(path))[0].values()))
        if file.suffix.lower() not in TABLE_SUFFIXES or form_of(file):
            return None
        header, *rows = likely_top(file, Request({})) or [[]]
        roles, _ = choose_roles("", header, Request({"group": "none"}))
    except (FovealError, OSError, ValueError):
        return None
    rows = [row for row in rows if len(row) >= len(header)]
    ids, times, labels = ({row[header.index(roles[role])] for row in rows} for role in ("id", "time", "target"))
    # In a table sorted by time, the first rows may all be of different series.
    recurs = len(ids) < len(rows) or (len(times) == 1 and len(rows) > PROBE_ROWS // 2)
    if not recurs or len(header) < 4 or any(map(is_fraction, labels)):
        return None
    return {role: roles[role] for role in ("id", "time", "target")}


def likely_top(path: Path, request: Request) -> list[list[str]]:
    """A table's header and first rows."""
    return top_rows(path, [*request.named.values(), *USUAL_NAMES])
