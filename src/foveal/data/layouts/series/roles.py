"""Which column of a table is the id, the time, the label and so on."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from foveal.data.io.tables.grid import filled
from foveal.data.io.tables.header import Names, key, listed
from foveal.data.layouts.item_layouts import SPLIT_COLUMNS
from foveal.errors import ConfigError, DatasetError
from foveal.text import quoted

NONE = "none"
FLAGS = {"target": "--target", "time": "--series.time", "id": "--series.id", "group": "--series.group"}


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
_CHANNEL_NAMES = {"channel", "dimid", "dimension", "variable", "sensor", "signal", "feature", "parameter", "kind"}
_VALUES = {"value", "values", "reading"}
_PURPOSES = {"target": "holds the labels", "time": "holds the times", "id": "tells the series apart"}
_WITHOUT = {"time": ", or none if the rows are in order", "id": ", or none if the file is one series"}
_UNIT = re.compile(r"\s*[(\[].*|[ _](s|secs?|seconds|ms|us|ns|min|minutes|h|hours|days|utc)$", re.IGNORECASE)
_BOOKKEEPING = re.compile(r"(?i:|unnamed.*|index|idx|row|fold|.*[ _.-]id)|.*[a-z]I[dD]")

USUAL_NAMES = sorted({name for ranks in _USUAL.values() for rank in ranks for name in rank})


@dataclass(frozen=True)
class Request:
    """The columns that the user named, by role, and how to read them."""

    named: dict[str, str]
    features: list[str] | None = None
    day_first: bool | None = None
    labelled: bool = True


def usual(header: Sequence[str], role: str) -> list[str]:
    """The columns whose names suit a role best."""
    ranks = ([name for name in filled(header) if _plain(name) in rank] for rank in _USUAL[role])
    return next(filter(None, ranks), [])


def choose_roles(name: str, header: list[str], request: Request) -> tuple[dict[str, str], list[str]]:
    """The column of each role that has one, as the header spells it, and the roles that were guessed."""
    roles: dict[str, str] = {}
    settled, names = set(), Names(name, header)
    for role, column in request.named.items():
        if not names.all(column) and column.lower() == NONE and role != "target":
            settled.add(role)
        elif names.all(column) or request.labelled or role == "time":
            roles[role] = header[names.one(column, FLAGS[role])]
        elif role != "id":  # An id under another name is still sought, or its series would be merged.
            settled.add(role)
    features = set(map(key, request.features or ()))
    for role, column in roles.items():
        # A series may well be a group of its own.
        rivals = [FLAGS[other] for other in roles if roles[other] == column and {role, other} - {"id", "group"}]
        if rivals := [flag for flag in rivals if flag != FLAGS[role]] + ["--features"] * (key(column) in features):
            raise ConfigError(f"{FLAGS[role]} and {rivals[0]} both name {column!r}. Give each a column of its own.")
    guessed = []
    for role in [role for role in FLAGS if role not in roles and role not in settled]:
        found = usual(
            [column for column in header if column not in roles.values() and key(column) not in features], role
        )
        if len(found) == 1:
            roles[role] = found[0]
            guessed.append(role)
        elif role == "group":
            if found and request.labelled:
                raise DatasetError(f"{name}: {_either(found)} could group the series. Pass --series.group with one.")
        elif role == "time" or request.labelled or (role == "id" and found):
            doubt = f"It could be {_either(found)}" if found else f"Its columns are {listed(header)}"
            raise DatasetError(
                f"Cannot tell which column of {name} {_PURPOSES[role]}. {doubt}. "
                f"Pass {FLAGS[role]} with its name{_WITHOUT.get(role, '')}."
            )
    return roles, guessed


def tidy_columns(free: Sequence[str]) -> tuple[list[str], list[str]]:
    """The columns that might name a channel, and those that might hold its value."""
    return [name for name in free if key(name) in _CHANNEL_NAMES], [name for name in free if key(name) in _VALUES]


def is_bookkeeping(column: str, target: str | None) -> bool:
    """Whether its name marks it as a count or a code, which as a channel could give the label away."""
    plain = _plain(column)
    stems = {"label", "class", "target", _plain(target or "label")}
    codes = {stem + end for stem in stems for end in ("", "id", "code", "index", "idx", "num", "encoded")}
    names = (codes, _USUAL["target"][0], _USUAL["time"][0], *_USUAL["id"], *_USUAL["group"], SPLIT_COLUMNS)
    return any(plain in rank for rank in names) or bool(_BOOKKEEPING.fullmatch(column))


def _plain(column: str) -> str:
    """Such as "time" for "Time (s)" and "time_ms"."""
    return re.sub(r"[-.]", "", key(_UNIT.sub("", column[:200]) or column))


def _either(columns: list[str]) -> str:
    return " or ".join(map(quoted, columns[:5]))
