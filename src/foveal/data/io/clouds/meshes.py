"""OFF, OBJ and STL meshes through trimesh, and points drawn from a surface.

trimesh's loaders get geometry alone, in memory and with no resolver, so they open no material, texture or address.
The points that are drawn depend on the order of the triangles and of their corners. So every format gives the faces in
the file's order, each as a fan from its first corner.
"""

import io
import re
from collections.abc import Sequence
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from foveal.data.io.clouds.shape import Shape, check_count, content_lines, read_cloud_bytes, wrong_length
from foveal.data.io.text import read_text
from foveal.errors import DatasetError
from foveal.text import quoted

_STL_HEADER, _STL_FACET = 84, 50  # Bytes.


def read_off(path: Path) -> Shape:
    from trimesh.exchange.off import load_off

    # Many of ModelNet's files have no line break between the keyword and the counts.
    text = "\n".join(content_lines(read_text(path)))
    if not (head := re.match(r"(?i)(?:ST)?C?(N?)C?OFF\s*+(\d++) +(\d++) *(\d*+).*", text.replace("\t", " "))):
        raise ValueError("it does not start with OFF, COFF or NOFF and its numbers of vertices and faces")
    vertices, faces = check_count(int(head[2]), "vertices"), check_count(int(head[3]), "faces")
    lines = text[head.end() :].split("\n")[1:]
    if len(lines) - vertices - faces not in (0, int(head[4] or 0)):  # Edges are seldom listed, even if counted.
        raise wrong_length(vertices + faces, len(lines), "lines of vertices and faces")
    fans: list[str] = []
    for line in lines[vertices : vertices + faces]:
        size, *corners = line.split()  # A colour may follow them.
        if not 0 <= int(size) <= len(corners):
            raise ValueError(f"the face {quoted(line)} does not have {size} corners")
        fans += _fan("3", corners[: int(size)])
    mesh = load_off(io.StringIO("\n".join([f"OFF {vertices} {len(fans)}", *lines[:vertices], *fans])))
    normals = np.loadtxt(lines[:vertices], usecols=(3, 4, 5), ndmin=2) if head[1] and vertices else None
    return Shape(mesh["vertices"], normals, triangles=mesh["faces"] if fans else None)


def _fan(keyword: str, corners: Sequence[object]) -> list[str]:
    """A polygon as lines of triangles. trimesh would sort the faces by size, and start some at another corner."""
    return [f"{keyword} {corners[0]} {second} {third}" for second, third in pairwise(corners[1:])]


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
    """trimesh would group the faces by material, and count negative indices from the last vertex of the file."""
    from trimesh.exchange.obj import load_obj

    # A backslash continues a line, unless it ends a name or the path of a material.
    text = re.sub(r"(?m)#.*|^[ \t]*+(mtllib|usemtl|o|g)\b.*", "", read_text(path))
    text = re.sub(r"\\[ \t]*+\n", " ", text.replace("\x1a", ""))
    rows: dict[str, list[str]] = {"v": [], "vn": [], "f": []}
    for keyword, rest in re.findall(r"(?m)^[^\S\n]*+(vn|v|f)\b(.*)", text):
        if keyword != "f":
            if len(words := rest.split()) < 3:
                raise ValueError(f"{quoted(keyword + rest)} does not have an x, a y and a z")
            rows[keyword].append(" ".join([keyword, *words[:3]]))
            continue
        corners = [int(word.partition("/")[0]) for word in rest.split()]
        corners = [corner + len(rows["v"]) + 1 if corner < 0 else corner for corner in corners]
        if min(corners, default=1) < 1:
            raise ValueError("a face has a corner before the first vertex, which is number 1")
        rows["f"] += _fan("f", corners)
    if not rows["v"]:
        return Shape(np.zeros((0, 3)))
    if rows["f"] or len(rows["vn"]) != len(rows["v"]):
        del rows["vn"]
    loaded = load_obj(io.StringIO("\n".join(chain(*rows.values()))), skip_materials=True, maintain_order=True)
    (mesh,) = loaded["geometry"].values() if rows["f"] else [loaded]
    return Shape(mesh["vertices"], mesh.get("vertex_normals"), triangles=mesh.get("faces"))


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
