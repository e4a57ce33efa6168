"""What every format is read into, and the checks that the formats share."""

import codecs
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.io.text import decode, decode_start, read_bytes, read_start
from foveal.errors import DatasetError
from foveal.text import format_names, printable

MAX_POINTS = 50_000_000
MAX_BYTES = 2**30

_LINES_WITHIN = 2**16
_SPELLINGS = {
    "x": ("easting", "posx", "positionx", "pointx", "points0"),
    "y": ("northing", "posy", "positiony", "pointy", "points1"),
    "z": ("elevation", "height", "posz", "positionz", "pointz", "points2"),
    "nx": ("normalx", "normals0"),
    "ny": ("normaly", "normals1"),
    "nz": ("normalz", "normals2"),
    "label": ("labels", "part", "partid", "class", "classid", "classification", "semantic", "seg", "segment"),
}


class Shape(NamedTuple):
    points: np.ndarray  # (n, 3)
    normals: np.ndarray | None = None  # (n, 3), of any length.
    labels: np.ndarray | None = None  # (n,), the file's own numbers, not yet checked.
    guessed: bool = False  # Nothing says that `labels` are labels: they could be intensities.
    triangles: np.ndarray | None = None  # (t, 3), indices into `points`.


def read_mixed(path: Path, *, start: int | None = None) -> bytes:
    """A file of a format that is binary or text, or only its `start`.

    Text that was saved with a byte-order mark, as UTF-16 or with the line ends of old Macs becomes plain UTF-8.
    """
    raw = read_start(path, start) if start else b""
    if not raw:
        raw = read_bytes(path, limit=MAX_BYTES, what="a cloud")
    marked = raw.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    wide = re.match(rb"\0?([\t\n\r -~]\0){64}", raw)  # Longer than the 80 bytes that a binary STL is free to fill.
    if marked or wide:
        return (decode_start(raw) if start else decode(raw, printable(path))).encode()
    old_mac = raw.find(b"\n", 0, _LINES_WITHIN) < 0 and re.search(rb"(format|DATA) ascii", raw[:_LINES_WITHIN])
    return raw.replace(b"\r", b"\n") if old_mac else raw


def stated_count(word: str, name: str, what: str) -> int:
    """A count from a header, checked before anything of that size is made."""
    if not (word.isascii() and word.isdigit()):
        raise DatasetError(f"{name} gives {word[:30]!r} as its number of {what}. Export it again.")
    if len(word) > 20 or int(word) > MAX_POINTS:
        raise DatasetError(
            f"{name} claims {word[:30]} {what}, over the limit of {MAX_POINTS:,}. Thin it out, or export it again."
        )
    return int(word)


def wrong_length(name: str, stated: int, found: int, what: str) -> DatasetError:
    return DatasetError(
        f"{name} has {found:,} {what} where its header calls for {stated:,}. Copy or export it again, whole."
    )


def roles(fields: Iterable[str]) -> dict[str, str]:
    """Which field is x, y, z, nx, ny, nz and label. Case, punctuation and a unit in brackets do not matter."""
    keys: dict[str, str] = {}
    for field in fields:
        keys.setdefault(re.sub(r"[(\[].*|^scalar[_ ]|[\W_]", "", field.lower()), field)
    spelt = {role: [keys[key] for key in (role, *others) if key in keys] for role, others in _SPELLINGS.items()}
    return {role: found[0] for role, found in spelt.items() if found}


def from_fields(fields: Mapping[str, np.ndarray], name: str) -> Shape:
    found = {role: fields[field] for role, field in roles(fields).items()}
    if not found.keys() >= {"x", "y", "z"}:
        raise DatasetError(
            f"{name} has the fields {format_names(fields, 8) or 'none'}. Name the coordinates x, y and z."
        )
    points = np.stack([found[axis] for axis in "xyz"], axis=1)
    normals = None
    if found.keys() >= {"nx", "ny", "nz"}:
        normals = np.stack([found[f"n{axis}"] for axis in "xyz"], axis=1)
    if "label" in found:
        return Shape(points, normals, found["label"])
    # CloudCompare stores whatever else it knows of a point as scalar_<name>.
    for field, values in fields.items():
        if field.lower().startswith("scalar_") and "intensity" not in field.lower() and is_whole(values):
            return Shape(points, normals, values, guessed=True)
    return Shape(points, normals)


def is_whole(values: np.ndarray) -> bool:
    """Gaps are allowed, as long as there is something else."""
    known = values[~np.isnan(values)]
    return len(known) > 0 and bool(np.all((known == np.round(known)) & (np.abs(known.astype(float)) < 2**53)))
