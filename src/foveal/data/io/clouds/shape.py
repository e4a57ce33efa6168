"""What every cloud format is read into, and the checks and parsing that the formats share."""

import codecs
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.io.text import check_line_length, check_lines, decode, read_bytes
from foveal.errors import DatasetError
from foveal.text import format_names, printable, quoted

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
MAX_CLOUD_LINE = 4 * 2**20  # Characters. A file of labels may have them all on one line.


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


def stated_count(word: str, name: str, what: str) -> int:
    """A count from a header, checked before anything of that size is made."""
    if not (word.isascii() and word.isdigit()):
        raise DatasetError(f"{name} gives {word[:30]!r} as its number of {what}. Export it again.")
    if len(word) > 20 or int(word) > MAX_POINTS:
        raise DatasetError(
            f"{name} declares {word[:30]} {what}, over the limit of {MAX_POINTS:,}. Thin it out, or export it again."
        )
    return int(word)


def wrong_length(name: str, stated: int, found: int, what: str) -> DatasetError:
    return DatasetError(
        f"{name} has {found:,} {what} where its header calls for {stated:,}. Copy or export it again, whole."
    )


def field_roles(fields: Iterable[str]) -> dict[str, str]:
    """Which field is x, y, z, nx, ny, nz and label. Case, punctuation and a unit in brackets do not matter."""
    keys: dict[str, str] = {}
    for field in fields:
        keys.setdefault(re.sub(r"[(\[].*|^scalar[_ ]|[\W_]", "", field.lower()), field)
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


class Line(NamedTuple):
    number: int
    text: str


def check_text(name: str, text: str) -> None:
    check_lines(name, text)
    check_line_length(name, text, MAX_CLOUD_LINE)


def content_lines(name: str, text: str, first: int = 1) -> list[Line]:
    """Without comments and blank lines."""
    check_text(name, text)
    lines = (line.partition("#")[0].strip(" \t\r\x1a\xa0") for line in text.split("\n"))
    return [Line(number, line) for number, line in enumerate(lines, first) if line]


def is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return cell.isascii() and "_" not in cell  # Python reads these, but NumPy does not.


def parse_lines(
    lines: Sequence[Line],
    name: str,
    *,
    width: int | None = None,
    columns: Sequence[int] | None = None,
    delimiter: str | None = None,
) -> np.ndarray:
    """As float64 (lines, columns). Each line must have `width` cells, or with no `width` at least the `columns`."""
    wanted = range(width or 0) if columns is None else columns
    if not lines:
        return np.zeros((0, len(wanted)))
    texts = [line.text for line in lines]
    try:
        values = np.loadtxt(texts, delimiter=delimiter, usecols=columns, comments=None, ndmin=2)
    except ValueError:
        pass
    else:
        even = columns is None or width is None or all(len(text.split(delimiter)) == width for text in texts)
        if even and values.shape == (len(lines), len(wanted)):
            return values
    for line in lines:  # Slowly, to say where.
        cells = [cell.strip() for cell in line.text.split(delimiter)]
        if len(cells) <= max(wanted) or width not in (None, len(cells)):
            raise bad_line(name, line, f"should have {width or max(wanted) + 1} values, not {len(cells)}")
        if bad := [cells[column] for column in wanted if not is_number(cells[column])]:
            raise bad_line(name, line, f"has {bad[0][:30]!r} in place of a plain number such as -12.5, or nan")
    raise DatasetError(f"{name} has stray control characters among its numbers. Export it again.")


def bad_line(name: str, line: Line, fault: str) -> DatasetError:
    return DatasetError(
        f"{name}, line {line.number}: {quoted(line.text)} {fault}. Correct it, or export the file again."
    )
