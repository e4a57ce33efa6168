"""OFF, OBJ and STL meshes, and points drawn from a surface."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from foveal.data.io.clouds.shape import (
    MAX_POINTS,
    Line,
    Shape,
    bad_line,
    content_lines,
    parse_lines,
    read_cloud_bytes,
    stated_count,
    wrong_length,
)
from foveal.data.io.text import decode_start, read_text
from foveal.errors import DatasetError
from foveal.text import printable

_MAX_HEADER = 2**16
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def read_off(path: Path) -> Shape:
    name, text = printable(path), read_text(path)
    lines = content_lines(name, text[:_MAX_HEADER])
    # Many of ModelNet's files have no line break between the keyword and the counts.
    keyword = re.fullmatch(r"(?:ST)?C?(N?)C?OFF\s*+([\d\s]*)", lines[0].text, re.IGNORECASE) if lines else None
    if not keyword:
        raise DatasetError(f"{name} does not start with OFF, COFF or NOFF. Export it as a text OFF file, or as PLY.")
    start = 1 if keyword[2] else 2
    counts = (keyword[2] or "".join(line.text for line in lines[1:2])).split()
    if len(counts) < 2:
        raise DatasetError(f"{name} does not give its numbers of vertices and faces after OFF. Export it again.")
    vertices, faces = stated_count(counts[0], name, "vertices"), stated_count(counts[1], name, "faces")
    lines = content_lines(name, text)[start:]
    edges = counts[2] if len(counts) > 2 else "0"  # Seldom listed, even when they are counted.
    if len(lines) != vertices + faces and str(len(lines) - vertices - faces) != edges:
        raise wrong_length(name, vertices + faces, len(lines), "lines of vertices and faces")
    values = parse_lines(lines[:vertices], name, columns=range(6 if keyword[1] else 3))
    polygons = [counted_polygon(line, line.text.split(), vertices, name) for line in lines[vertices:][:faces]]
    return Shape(values[:, :3], values[:, 3:] if keyword[1] else None, triangles=triangulate(polygons, name))


def counted_polygon(line: Line, words: list[str], vertices: int, name: str) -> list[int]:
    """A number of corners and then the corners. A colour may follow."""
    try:
        count = int(words[0])
        corners = [int(word) for word in words[1 : count + 1]]
    except (ValueError, IndexError):
        raise bad_line(name, line, "is not a face, such as 3 0 1 2") from None
    if len(corners) != count:
        raise bad_line(name, line, f"does not have {count} corners")
    if corners and not 0 <= min(corners) <= max(corners) < vertices:
        raise bad_line(name, line, f"has a corner outside the vertices 0 to {vertices - 1}")
    return corners


def triangulate(polygons: Sequence[Sequence[int]] | np.ndarray, name: str) -> np.ndarray | None:
    """A fan from each polygon's first corner, which is exact for convex ones."""
    if isinstance(polygons, np.ndarray):
        sizes, corners = np.full(len(polygons), polygons.shape[1]), polygons
    else:
        sizes, corners = np.fromiter(map(len, polygons), int), np.array(list(chain.from_iterable(polygons)))
    counts = np.maximum(sizes - 2, 0)
    if (total := int(counts.sum())) > MAX_POINTS:
        raise DatasetError(f"{name} is over the limit of {MAX_POINTS:,} triangles. Simplify the mesh.")
    if not total:
        return None
    firsts = np.repeat(np.cumsum(sizes) - sizes, counts)
    seconds = firsts + 1 + np.arange(total) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.ravel(corners)[np.stack([firsts, seconds, seconds + 1], 1)].astype(np.int64)


def read_obj(path: Path) -> Shape:
    """Geometry only: materials and textures are never opened."""
    name = printable(path)
    vertices: list[Line] = []
    normals: list[Line] = []
    faces: list[tuple[Line, list[int]]] = []
    for line in _joined(content_lines(name, read_text(path))):
        keyword, *words = line.text.split() or [""]
        if keyword in ("v", "vn"):
            (vertices if keyword == "v" else normals).append(line)
        elif keyword == "f":
            try:
                indices = [int(word.partition("/")[0]) for word in words]
            except ValueError:
                raise bad_line(name, line, "is not a face, such as f 1 2 3") from None
            # Negative indices count back from the vertices so far, not from all of them.
            faces.append((line, [index + len(vertices) if index < 0 else index - 1 for index in indices]))
    for line, corners in faces:
        if corners and not 0 <= min(corners) <= max(corners) < len(vertices):
            raise bad_line(name, line, f"has a corner outside the vertices 1 to {len(vertices)}")
    paired = not faces and len(normals) == len(vertices)
    return Shape(
        parse_lines(vertices, name, columns=(1, 2, 3)),
        parse_lines(normals, name, columns=(1, 2, 3)) if paired else None,
        triangles=triangulate([corners for _, corners in faces], name),
    )


def _joined(lines: list[Line]) -> list[Line]:
    """A backslash continues a line, unless it ends the path of a material."""
    joined, pending = [], []
    for line in lines:
        pending.append(line.text.removesuffix("\\"))
        if not (line.text.endswith("\\") and pending[0].startswith(("f", "v"))):
            joined.append(Line(line.number - len(pending) + 1, " ".join(pending)) if len(pending) > 1 else line)
            pending = []
    return [*joined, Line(lines[-1].number, " ".join(pending))] if pending else joined


def read_stl(path: Path) -> Shape:
    name, raw = printable(path), read_cloud_bytes(path)
    count = int.from_bytes(raw[80:84], "little")
    size = 84 + count * _FACET.itemsize
    # Many binary files start with "solid" too, but text has no zero byte where the count would be.
    if b"\0" not in raw[:84] and raw.lstrip()[:5].lower() == b"solid":
        lines = content_lines(name, decode_start(raw).lower())
        corners = [line for line in lines if line.text.startswith("vertex")]
        facets = sum(line.text.startswith("facet") for line in lines)
        if len(corners) != 3 * facets or not lines[-1].text.replace(" ", "").startswith("endsolid"):
            raise DatasetError(f"{name} lacks its endsolid, or has a facet without three vertices. Export it again.")
        points = parse_lines(corners, name, columns=(1, 2, 3), width=4)
    elif len(raw) < size or len(raw) >= size + _FACET.itemsize:
        raise DatasetError(
            f"{name} is not a text STL, and has {len(raw):,} bytes where a binary one with its header has {size:,}. "
            "Copy or export it again, whole."
        )
    else:
        points = np.frombuffer(raw, _FACET, count, offset=84)["corners"].reshape(-1, 3)
    return Shape(points, triangles=np.arange(len(points)).reshape(-1, 3))


def sample_surface(vertices: np.ndarray, triangles: np.ndarray, count: int, name: str) -> Shape:
    """Uniformly by area. The seed is fixed, so the points depend on the mesh alone."""
    origin, second, third = (vertices[triangles[:, corner]].astype(np.float64) for corner in range(3))
    normals = np.cross(second - origin, third - origin)
    areas = np.nan_to_num(np.linalg.norm(normals, axis=1), nan=0, posinf=0)
    if not areas.any():
        raise DatasetError(f"{name} has faces, but none with an area. Export it again, or without its faces.")
    total = np.cumsum(areas / areas.max())
    pick, u, v = np.random.default_rng(0).random((3, count))
    face = np.searchsorted(total, pick * total[-1], side="right")
    beyond = u + v > 1  # In the other half of the parallelogram, which folds back onto the triangle.
    u, v = np.where(beyond, 1 - u, u)[:, None], np.where(beyond, 1 - v, v)[:, None]
    return Shape(origin[face] + u * (second[face] - origin[face]) + v * (third[face] - origin[face]), normals[face])
