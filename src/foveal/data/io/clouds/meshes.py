"""OFF, OBJ and STL meshes, and points drawn from a surface. No material, texture or address is ever opened.

The points that are drawn depend on the order of the triangles and of their corners. So every format gives the faces in
the file's order, each as a fan from its first corner. trimesh sorts those of OFF and OBJ files by size and material,
and so NumPy reads these.
"""

import io
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from foveal.data.io.clouds.shape import Shape, check_count, content_lines, read_cloud_bytes, wrong_length
from foveal.data.io.text import read_text
from foveal.errors import DatasetError
from foveal.text import quoted

_STL_HEADER, _STL_FACET = 84, 50  # Bytes.


def read_off(path: Path) -> Shape:
    # Many of ModelNet's files have no line break between the keyword and the counts.
    text = "\n".join(content_lines(read_text(path)))
    if not (head := re.match(r"(?i)(?:ST)?C?(N?)C?OFF\s*+(\d++)[ \t]+(\d++)[ \t]*(\d*+).*", text)):
        raise ValueError("it does not start with OFF, COFF or NOFF and its numbers of vertices and faces")
    vertices, faces = check_count(int(head[2]), "vertices"), check_count(int(head[3]), "faces")
    lines = text[head.end() :].split("\n")[1:]
    if len(lines) - vertices - faces not in (0, int(head[4] or 0)):  # Edges are seldom listed, even if counted.
        raise wrong_length(vertices + faces, len(lines), "lines of vertices and faces")
    normals = _vectors(lines[:vertices], first=3) if head[1] else None
    polygons = list(map(_off_face, lines[vertices : vertices + faces]))
    return Shape(_vectors(lines[:vertices]), normals, triangles=triangulate(polygons))


def _vectors(lines: list[str], first: int = 0) -> np.ndarray:
    return np.loadtxt(lines, usecols=range(first, first + 3), ndmin=2) if lines else np.zeros((0, 3))


def _off_face(line: str) -> list[int]:
    size, *corners = line.split()  # A colour may follow them.
    if not 0 <= int(size) <= len(corners):
        raise ValueError(f"the face {quoted(line)} does not have {size} corners")
    return list(map(int, corners[: int(size)]))


def triangulate(polygons: Sequence[Sequence[int]] | np.ndarray) -> np.ndarray | None:
    """A fan from each polygon's first corner, which is exact for convex ones."""
    if isinstance(polygons, np.ndarray) and polygons.ndim == 2:
        sizes, corners = np.full(len(polygons), polygons.shape[1]), polygons
    else:
        sizes, corners = np.fromiter(map(len, polygons), int), np.array(list(chain.from_iterable(polygons)))
    counts = np.maximum(sizes - 2, 0)
    if not (total := check_count(int(counts.sum()), "triangles")):
        return None
    if (corners % 1 != 0).any():
        raise ValueError("the corners of its faces are not whole numbers")
    firsts = np.repeat(np.cumsum(sizes) - sizes, counts)
    seconds = firsts + 1 + np.arange(total) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.ravel(corners)[np.stack([firsts, seconds, seconds + 1], 1)].astype(np.int64)


def read_obj(path: Path) -> Shape:
    # A backslash continues a line, unless it ends a name or the path of a material.
    text = re.sub(r"(?m)#.*|^[ \t]*+(mtllib|usemtl|o|g)\b.*", "", read_text(path))
    text = re.sub(r"\\[ \t]*+\n", " ", text.replace("\x1a", ""))
    rows: dict[str, list[Any]] = {"v": [], "vn": [], "f": []}
    for keyword, rest in re.findall(r"(?m)^[^\S\n]*+(vn|v|f)\b(.*)", text):
        if keyword == "f":  # Corners count from 1, or back from the latest vertex.
            corners = (int(word.partition("/")[0]) for word in rest.split())
            rows["f"].append([corner + len(rows["v"]) if corner < 0 else corner - 1 for corner in corners])
        else:
            rows[keyword].append(f"{keyword} {rest}")
    triangles = triangulate(rows["f"])
    normals = _vectors(rows["vn"], first=1) if triangles is None and len(rows["vn"]) == len(rows["v"]) else None
    return Shape(_vectors(rows["v"], first=1), normals, triangles=triangles)


def read_stl(path: Path) -> Shape:
    from trimesh.exchange.stl import load_stl_ascii, load_stl_binary

    raw = read_cloud_bytes(path)
    # Many binary files start with "solid" too, but text has no zero byte where the count would be.
    if b"\0" not in raw[:_STL_HEADER] and raw.lstrip()[:5].lower() == b"solid":
        lines = content_lines(raw.decode("latin-1").lower().replace("\r", "\n"))
        # As one solid with no name, since trimesh looks for its keywords inside names too.
        facets = [line for line in lines if line.startswith(("facet", "vertex"))]
        mesh = load_stl_ascii(io.BytesIO("\n".join(["solid", *facets, "endsolid"]).encode()))
        whole = 4 * len(mesh.get("faces", ())) == len(facets)
        if not (whole and lines[-1].replace(" ", "").startswith("endsolid")):
            raise ValueError("it lacks its endsolid, or has a facet without three vertices")
    else:
        size = _STL_HEADER + _STL_FACET * int.from_bytes(raw[80:_STL_HEADER], "little")
        if not 0 <= len(raw) - size < _STL_FACET:  # Some programs add a line break.
            raise wrong_length(size, len(raw), "bytes")
        mesh = load_stl_binary(io.BytesIO(raw[:size]))
    return Shape(mesh.get("vertices", np.zeros((0, 3))), triangles=mesh.get("faces"))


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
