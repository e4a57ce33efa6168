"""PLY files through trimesh, and the labelled ones that `predict` writes."""

import io
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foveal.data.io.clouds.meshes import triangulate
from foveal.data.io.clouds.shape import (
    Shape,
    check_count,
    content_lines,
    field_roles,
    from_fields,
    read_cloud_bytes,
    wrong_length,
)
from foveal.text import printable

_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {  # Codes that NumPy and struct read alike.
    **{"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f", "double": "d"},
    **{"int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I", "int64": "q"},
    **{"uint64": "Q", "float16": "e", "float32": "f", "float64": "d"},
}
_CORNERS = "vertex_indices", "vertex_index"
_MAX_HEADER = 2**20


class _Element(NamedTuple):
    size: int
    properties: dict[str, list[str]]  # The type of each, or "list" and the types of its length and its entries.


def read_ply(path: Path) -> Shape:
    raw = read_cloud_bytes(path)
    kind, elements, start = _header(raw)
    if "vertex" not in elements:
        return Shape(np.zeros((0, 3)))
    body, vertex = raw[start:], elements["vertex"]
    if kind == "ascii":
        lines = content_lines(body.decode("latin-1"))
        if (stated := sum(element.size for element in elements.values())) != len(lines):
            raise wrong_length(stated, len(lines), "lines of data")
        body = "\n".join(lines).encode()
        for _, properties in elements.values():  # Text may have more digits than its declared type holds.
            for types in properties.values():
                types[-1] = "double"
    scalars = [field for field, types in vertex.properties.items() if len(types) == 1]
    from_fields(dict.fromkeys(scalars, np.zeros(0)), printable(path))  # It names the fields if x, y or z is missing.
    try:
        fields, polygons = _load(kind, elements, body)
    except ValueError:
        if kind == "ascii":
            raise
        span, polygons = _uneven_records(_ORDERS[kind], elements, body)
        fields, _ = _load(kind, {"vertex": vertex}, body[span])
    shape = from_fields({field: fields[field].ravel() for field in scalars}, printable(path))
    return shape._replace(triangles=triangulate(polygons))


def _header(raw: bytes) -> tuple[str, dict[str, _Element], int]:
    """The format, the elements that hold data, and where that starts."""
    end = re.search(rb"(?m)^[ \t]*+end_header[ \t\r]*(\n|\Z)", raw[:_MAX_HEADER])
    if not end or raw[:100].lstrip()[:3].lower() != b"ply":
        raise ValueError("it has no header from ply to end_header")
    kind, last, elements = None, None, {}
    for line in content_lines(raw[: end.start()].decode("latin-1")):
        match line.split():
            case ["format", named, *_] if named in _ORDERS:
                kind = named
            case ["element", name, count] if name not in elements:
                last = elements[name] = _Element(check_count(int(count), f"{name} elements"), {})
            case ["property", *types, field] if last and _is_type(types) and field not in last.properties:
                last.properties[field] = types
            case ["format" | "element" | "property", *_]:
                raise ValueError(f"{line[:80]!r} is not valid in its header")
    if kind is None:
        raise ValueError("its header has no format")
    return kind, {name: element for name, element in elements.items() if all(element)}, end.end()


def _is_type(words: list[str]) -> bool:
    kinds = words[1:] if len(words) == 3 and words[0] == "list" else words if len(words) == 1 else [""]
    return all(kind in _TYPES for kind in kinds)


def _load(kind: str, elements: dict[str, _Element], body: bytes) -> tuple[dict[str, np.ndarray], Any]:
    """The vertices' properties, and the faces. Other things get neutral names, or trimesh would build textures."""
    from trimesh.exchange.ply import load_ply

    axes = {field: role for role, field in field_roles(elements["vertex"].properties).items() if role in "xyz"}
    header = ["ply", f"format {kind} 1.0"]
    for name, (size, properties) in elements.items():
        header.append(f"element {name if name == 'vertex' else f'_{name}'} {size}")
        header += (f"property {' '.join(types)} {axes.get(field, f'_{field}')}" for field, types in properties.items())
    file = io.BytesIO("\n".join([*header, "end_header\n"]).encode() + body)
    loaded = load_ply(file, skip_materials=True)["metadata"]["_ply_raw"]
    fields = {field: loaded["vertex"]["data"][axes.get(field, f"_{field}")] for field in elements["vertex"].properties}
    corners = next((field for field in _CORNERS if "face" in elements and field in elements["face"].properties), None)
    if corners is None:
        if kind == "ascii" and "face" in elements and any(x[0] == "list" for x in elements["face"].properties.values()):
            raise ValueError("its faces have no vertex_indices")
        return fields, []
    polygons = loaded["_face"]["data"][f"_{corners}"]
    if kind == "ascii":
        return fields, np.atleast_2d(polygons) if elements["face"].size == 1 else polygons
    if (polygons["f0"] != polygons["f0"][0]).any():
        raise ValueError("its faces differ in size")
    return fields, polygons["f1"].reshape(len(polygons), -1)


def _uneven_records(order: str, elements: dict[str, _Element], body: bytes) -> tuple[slice, list[tuple[int, ...]]]:
    """Where the vertices are, and the faces, in a binary file that trimesh cannot read.

    It takes all lists to be as long as the first, but Blender mixes triangles and quads. Nor does it allow padding.
    """
    at, spans, polygons = 0, {}, []
    for name, (size, properties) in elements.items():
        start, codes = at, [[_TYPES[kind] for kind in types[-2:]] for types in properties.values()]
        lists = any(len(own) == 2 for own in codes)
        if (least := at + size * sum(struct.calcsize(order + own[0]) for own in codes)) > len(body):
            raise ValueError(f"it ends before its {size:,} {name} elements do")
        for _ in range(size if lists else 0):
            for field, (*length, code) in zip(properties, codes, strict=True):
                (count,) = struct.unpack_from(order + length[0], body, at) if length else (1,)
                at += struct.calcsize(order + "".join(length))
                if name == "face" and field in _CORNERS:
                    polygons.append(struct.unpack_from(f"{order}{count}{code}", body, at))
                at += struct.calcsize(f"{order}{count}{code}")
        spans[name] = slice(start, at := max(at, least))
    if at > len(body) or body[at:].strip(b"\0\r\n "):
        raise wrong_length(at, len(body), "bytes of data")
    return spans["vertex"], polygons


def write_labelled_ply(points: np.ndarray, labels: np.ndarray, colours: np.ndarray) -> bytes:
    """A binary PLY file, from `(n, 3)` points and colours and `(n,)` labels. float64 stays float64."""
    real = "double" if points.dtype == np.float64 else "float"
    kinds = {**dict.fromkeys("xyz", real), **dict.fromkeys(("red", "green", "blue"), "uchar"), "label": "int"}
    layout = np.dtype([(field, "<" + _TYPES[kind]) for field, kind in kinds.items()])
    records = np.empty(len(points), layout)
    for field, column in zip(kinds, (*points.T, *colours.T, labels), strict=True):
        records[field] = column
    properties = "".join(f"property {kind} {field}\n" for field, kind in kinds.items())
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    return header.encode() + records.tobytes()
