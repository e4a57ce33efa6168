"""Which column of a table of series has which role."""

import re
from dataclasses import dataclass
from pathlib import Path

from foveal.data.io.tables.body import data_rows
from foveal.data.io.tables.grid import Columns, Grid, column_key, filled, unclear_column
from foveal.data.io.tables.read import open_table
from foveal.data.layouts.one_hot import as_one_label
from foveal.data.layouts.splits import SPLIT_COLUMNS
from foveal.errors import ConfigError

NONE = "none"
ROLE_FLAGS = {"target": "--target", "time": "--series.time", "id": "--series.id", "group": "--series.group"}


def _numbered(nouns: str) -> set[str]:
    return {noun + end for noun in nouns.split() for end in ("", "id", "no", "nr", "number", "name", "index", "idx")}


_PEOPLE = _numbered("subject participant patient person user")
_SERIES = _numbered("series timeseries sequence seq recording record case instance trial run session window segment")
# Each role has ranks of names. The first rank that occurs decides, and two names of one rank are ambiguous.
_USUAL = {
    "target": [{"label", "labels", "target", "class", "classlabel"}, {"activity", "gesture", "category", "state"}],
    "time": [
        {"time", "timestamp", "datetime", "timestep", "timepoint", "timeindex", "timeidx", "readingid"},
        {"t", "date", "ds", "step", "frame", "tick", "seconds", "elapsed", "cycle"},
    ],
    "id": [_SERIES | {"uniqueid", "sampleid", "itemid"}, {"id"}, _PEOPLE],
    "group": [_PEOPLE | {"group", "groupid"}],
}
_PURPOSES = {
    "target": "holds the labels",
    "time": "holds the times (none, if the rows are in order)",
    "id": "tells the series apart (none, if the file is one series)",
    "group": "groups the series",
}
_UNIT = re.compile(r"\s*[(\[].*|[ _](s|secs?|seconds|ms|us|ns|min|minutes|h|hours|days|utc)$", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(?i:|unnamed.*|index|idx|row|fold|.*[ _.-]id)|.*[a-z]I[dD]")


@dataclass(frozen=True)
class SeriesColumns:
    """The columns that the user named, by role, and how to read them."""

    named: dict[str, str]
    features: list[str] | None = None
    day_first: bool | None = None
    labelled: bool = True


def open_series(path: Path, wanted: SeriesColumns, *, top: bool = False) -> Grid:
    usual = (name for ranks in _USUAL.values() for rank in ranks for name in rank)
    grid = open_table(path, [*wanted.named.values(), *usual, *(wanted.features or ())], top=top)
    has_labels = any(_plain(cell) in rank for rank in _USUAL["target"] for cell in grid.header)
    if wanted.labelled and not has_labels and wanted.named.get("target", "label") == "label":
        grid.rows, grid.is_clean = as_one_label(grid, data_rows(grid, range(len(grid.header)))), True
    return grid


def choose_roles(name: str, header: list[str], wanted: SeriesColumns) -> tuple[dict[str, str], list[str]]:
    """The column of each role that has one, as the header has it, and the roles that were guessed."""
    roles: dict[str, str] = {}
    names, guessed = Columns(name, header), []
    for role, column in wanted.named.items():
        if names.all(column) or ((wanted.labelled or role == "time") and (column.lower() != NONE or role == "target")):
            roles[role] = header[names.one(column, ROLE_FLAGS[role])]
    taken = dict.fromkeys(map(column_key, wanted.features or ()), "features")
    for role, column in roles.items():
        rival = taken.get(column_key(column))
        if (
            rival and {role, rival} != {"id", "group"} and roles.get(rival, column) == column
        ):  # A series may be a group.
            flags = f"{ROLE_FLAGS[role]} and {ROLE_FLAGS.get(rival, '--features')}"
            raise ConfigError(f"{flags} both name {column!r}. Give each a column of its own.")
        taken[column_key(column)] = role
    for role, flag in ROLE_FLAGS.items():
        given = wanted.named.get(role)
        # An id under another name is still sought, or its series would be merged.
        if role in roles or (given is not None and (role != "id" or given.lower() == NONE)):
            continue
        free = [cell for cell in filled(header) if cell not in roles.values() and column_key(cell) not in taken]
        found = next(filter(None, ([cell for cell in free if _plain(cell) in rank] for rank in _USUAL[role])), [])
        if len(found) == 1:
            roles[role] = found[0]
            guessed.append(role)
        elif role == "time" or (role == "id" and found) or (wanted.labelled and (role != "group" or found)):
            raise unclear_column(name, header, found, _PURPOSES[role], flag)
    return roles, guessed


def is_bookkeeping(column: str, target: str | None) -> bool:
    """Whether its name marks it as a count or a code, which as a channel could give the label away."""
    plain = _plain(column)
    stems = {"label", "class", "target", _plain(target or "label")}
    codes = {stem + end for stem in stems for end in ("", "id", "code", "index", "idx", "num", "encoded")}
    names = (codes, _USUAL["target"][0], _USUAL["time"][0], *_USUAL["id"], *_USUAL["group"], SPLIT_COLUMNS)
    return any(plain in rank for rank in names) or bool(_BOOKKEEPING.fullmatch(column))


def _plain(column: str) -> str:
    """Such as "time" for "Time (s)" and "time_ms"."""
    return re.sub(r"[-.]", "", column_key(_UNIT.sub("", column[:200]) or column))
