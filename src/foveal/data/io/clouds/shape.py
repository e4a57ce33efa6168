"""What every cloud format is read into, and the checks that the formats share."""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.io.text import decode, read_bytes
from foveal.errors import DatasetError
from foveal.text import composed, format_names, printable

MAX_POINTS = 50_000_000
MAX_CLOUD_BYTES = 2**30

_LINES_WITHIN = 2**16
_ALIASES = {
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


def read_cloud_bytes(path: Path) -> bytes:
    """A file of a format that is binary or text.

    Text that was saved with a byte-order mark, as UTF-16 or with the line ends of old Macs becomes plain UTF-8.
    """
    raw = read_bytes(path, limit=MAX_CLOUD_BYTES, what="a cloud")
    marked = raw.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    wide = re.match(rb"\0?([\t\n\r -~]\0){64}", raw)  # Longer than the 80 bytes that a binary STL is free to fill.
    if marked or wide:
        return decode(raw, printable(path)).encode()
    old_mac = raw.find(b"\n", 0, _LINES_WITHIN) < 0 and re.search(rb"(format|DATA) ascii", raw[:_LINES_WITHIN])
    return raw.replace(b"\r", b"\n") if old_mac else raw


def check_count(count: int, what: str) -> int:
    """A count from a header, before anything of that size is made."""
    if not 0 <= count <= MAX_POINTS:
        raise ValueError(
            f"it declares {count:,} {what}, {'over the limit of' if count > 0 else 'not 0 to'} {MAX_POINTS:,}"
        )
    return count


def wrong_length(stated: int, found: int, what: str) -> ValueError:
    return ValueError(f"it has {found:,} {what} where its header calls for {stated:,}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Adds the file's name and a cure to whatever a reader or its library raises."""
    try:
        yield
    except (DatasetError, MemoryError, ImportError):
        raise
    except BaseException as error:  # A panic in lazrs is no Exception.
        if not (isinstance(error, Exception) or type(error).__name__ == "PanicException"):
            raise
        cause = f"it lacks or misnames {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        cause = " ".join(cause.partition("; use `usecols`")[0].split())[:200].rstrip(".")
        cure = (
            "Thin it out, or cut it into tiles"
            if "over the limit" in cause
            else "Correct it, or export it again, whole"
        )
        raise DatasetError(f"{printable(path)} cannot be read: {printable(cause)}. {cure}.") from error


def field_roles(fields: Iterable[str]) -> dict[str, str]:
    """Which field is x, y, z, nx, ny, nz and label. Case, punctuation and a unit in brackets do not matter."""
    keys: dict[str, str] = {}
    for field in fields:
        keys.setdefault(re.sub(r"[(\[].*|^scalar[_ ]|[\W_]", "", composed(field, "NFKC").lower()), field)
    named = {role: [keys[key] for key in (role, *others) if key in keys] for role, others in _ALIASES.items()}
    return {role: found[0] for role, found in named.items() if found}


def from_fields(fields: Mapping[str, np.ndarray], name: str) -> Shape:
    found = {role: fields[field] for role, field in field_roles(fields).items()}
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


def content_lines(text: str) -> list[str]:
    """Without comments and blank lines."""
    return [content for line in text.split("\n") if (content := line.partition("#")[0].replace("\x1a", "").strip())]
