"""PLY files, as text and in both byte orders."""

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foveal.data.io.clouds.meshes import counted_polygon, triangulate
from foveal.data.io.clouds.shape import (
    Line,
    Shape,
    bad_line,
    content_lines,
    from_fields,
    parse_lines,
    read_cloud_bytes,
    stated_count,
    wrong_length,
)
from foveal.errors import ConfigError, DatasetError
from foveal.text import printable

_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {  # Codes that NumPy and struct read alike.
    **{"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f", "double": "d"},
    **{"int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I", "int64": "q"},
    **{"uint64": "Q", "float16": "e", "float32": "f", "float64": "d"},
}
_CORNERS = ("vertex_indices", "vertex_index")
_MAX_HEADER = 2**20
_MAX_ELEMENTS = 100  # Kinds, such as vertex and face.


class _Property(NamedTuple):
    code: str
    length_code: str | None = None  # Of a list.


class _Element(NamedTuple):
    name: str
    size: int
    properties: dict[str, _Property]


def read_ply(path: Path) -> Shape:
    name, raw = printable(path), read_cloud_bytes(path)
    end = re.search(rb"(?m)^[ \t]*end_header[ \t\r]*(\n|\Z)", top := raw[:_MAX_HEADER])
    if not end or top[:100].lstrip()[:3].lower() != b"ply":
        raise DatasetError(f"{name} has no header from ply to end_header. Export it again as PLY.")
    head = top[: end.end()].decode("latin-1")
    order, elements = _header(content_lines(name, head)[1:-1], name)
    vertices = next((element for element in elements if element.name == "vertex"), None)
    if vertices is None or not vertices.size:
        return Shape(np.zeros((0, 3)))
    if order:
        fields, triangles = _binary(raw, end.end(), elements, order, name)
    else:
        lines = content_lines(name, raw[end.end() :].decode("latin-1"), head.count("\n") + 1)
        fields, triangles = _text(lines, elements, vertices.size, name)
    if triangles is not None and not 0 <= triangles.min() <= triangles.max() < vertices.size:
        raise DatasetError(f"{name} has a face with a corner outside its {vertices.size:,} vertices. Export it again.")
    return from_fields(fields, name)._replace(triangles=triangles)


def _header(lines: list[Line], name: str) -> tuple[str, list[_Element]]:
    order = None
    elements: list[_Element] = []
    for line in lines:
        if len(elements) > _MAX_ELEMENTS:
            raise DatasetError(f"{name} is over the limit of {_MAX_ELEMENTS} kinds of element. Export it again.")
        match line.text.split():
            case ["format", kind, *_] if kind in _ORDERS:
                order = _ORDERS[kind]
            case ["element", kind, count] if all(kind != element.name for element in elements):
                elements.append(_Element(kind, stated_count(count, name, f"{kind} elements"), {}))
            case ["property", *_, field] if elements and field in elements[-1].properties:
                raise bad_line(name, line, "repeats a property")
            case ["property", "list", length, kind, field] if elements and length in _TYPES and kind in _TYPES:
                if _TYPES[length] in "efd":
                    raise bad_line(name, line, "gives a list a length that is not an integer")
                elements[-1].properties[field] = _Property(_TYPES[kind], _TYPES[length])
            case ["property", kind, field] if elements and kind in _TYPES:
                elements[-1].properties[field] = _Property(_TYPES[kind])
            case ["format" | "element" | "property", *_]:
                raise bad_line(name, line, "is not valid in a PLY header")
    if order is None:
        raise DatasetError(f"{name} has no format line in its header. Export it again as PLY.")
    return order, [element for element in elements if element.size and element.properties]


def _text(
    lines: list[Line], elements: list[_Element], vertices: int, name: str
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    if (stated := sum(element.size for element in elements)) != len(lines):
        raise wrong_length(name, stated, len(lines), "lines of data")
    fields, triangles = {}, None
    for element in elements:
        own, lines = lines[: element.size], lines[element.size :]
        names = list(element.properties)
        # After a list, a property has no fixed column.
        fixed = next((at for at, kind in enumerate(element.properties.values()) if kind.length_code), len(names))
        if element.name == "vertex" and fixed:
            whole = fixed == len(names)
            values = parse_lines(own, name, width=fixed) if whole else parse_lines(own, name, columns=range(fixed))
            fields = dict(zip(names, values.T, strict=False))
        elif element.name == "face" and fixed < len(names):
            if names[fixed] not in _CORNERS:
                raise DatasetError(f"{name}: the first list of a face is not vertex_indices. Export it as binary PLY.")
            polygons = [counted_polygon(line, line.text.split()[fixed:], vertices, name) for line in own]
            triangles = triangulate(polygons, name)
    return fields, triangles


def _binary(
    raw: bytes, at: int, elements: list[_Element], order: str, name: str
) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    fields, triangles = {}, None
    for element in elements:
        try:
            columns, at = _records(raw, at, element, order)
        except (struct.error, ValueError):
            raise DatasetError(
                f"{name} ends before its {element.size:,} {element.name} elements do. Copy or export it again, whole."
            ) from None
        lists = [field for field, kind in element.properties.items() if kind.length_code]
        if element.name == "vertex":
            fields = {field: np.asarray(column) for field, column in columns.items() if field not in lists}
        elif element.name == "face" and (corners := next((field for field in lists if field in _CORNERS), None)):
            if element.properties[corners].code in "efd":
                raise DatasetError(f"{name} has faces whose corners are not integers. Export it again.")
            polygons = columns[corners]
            ready = isinstance(polygons, np.ndarray) and polygons.shape[1] == 3
            triangles = polygons if ready else triangulate(polygons, name)
    if raw[at:].strip(b"\0\r\n "):
        raise wrong_length(name, at, len(raw), "bytes")
    return fields, triangles


def _records(raw: bytes, start: int, element: _Element, order: str) -> tuple[dict[str, Any], int]:
    """Each property's values, and where they end. At once if all lists are as long as the first record's."""
    least = sum(struct.calcsize(order + (kind.length_code or kind.code)) for kind in element.properties.values())
    if start + least * element.size > len(raw):
        raise ValueError
    first, end = _record(raw, start, element, order)
    if (stop := start + (end - start) * element.size) <= len(raw):
        layout: list[Any] = []
        lengths = {}
        for (field, kind), value in zip(element.properties.items(), first, strict=True):
            if kind.length_code:
                lengths[f"{field} length"] = len(value)
                layout.append((f"{field} length", order + kind.length_code))
            layout.append((field, order + kind.code, (len(value),) if kind.length_code else ()))
        records = np.frombuffer(raw, np.dtype(layout), element.size, start)
        if all((records[field] == length).all() for field, length in lengths.items()):
            return {field: records[field] for field in element.properties}, stop
    rows = [first]
    for _ in range(element.size - 1):
        row, end = _record(raw, end, element, order)
        rows.append(row)
    return dict(zip(element.properties, zip(*rows, strict=True), strict=True)), end


def _record(raw: bytes, at: int, element: _Element, order: str) -> tuple[list[Any], int]:
    values = []
    for kind in element.properties.values():
        length = 1
        if kind.length_code:
            (length,) = struct.unpack_from(order + kind.length_code, raw, at)
            at += struct.calcsize(order + kind.length_code)
        value = struct.unpack_from(layout := f"{order}{length}{kind.code}", raw, at)
        values.append(value if kind.length_code else value[0])
        at += struct.calcsize(layout)
    return values, at


def write_labelled_ply(points: np.ndarray, labels: np.ndarray, colours: np.ndarray) -> bytes:
    """A binary PLY file with x y z, red green blue and label.

    Args:
        points: (n, 3), or more columns, which are dropped. float64 stays float64.
        labels: (n,) integers, with -1 for none.
        colours: (n, 3) integers from 0 to 255, one colour for each point.
    """
    points, labels, colours = np.asarray(points), np.asarray(labels), np.asarray(colours)
    if points.ndim != 2 or points.shape[1] < 3 or labels.shape != (len(points),) or colours.shape != (len(points), 3):
        raise ConfigError(
            "points, labels and colours must have the shapes (n, 3), (n,) and (n, 3), "
            f"not {points.shape}, {labels.shape} and {colours.shape}."
        )
    for what, values, low, high in (("labels", labels, -1, 2**31 - 1), ("colours", colours, 0, 255)):
        if values.dtype.kind not in "iu" or (values.size and not low <= int(values.min()) <= int(values.max()) <= high):
            raise ConfigError(f"{what} must be integers from {low} to {high}.")
    real = "double" if points.dtype == np.float64 else "float"
    kinds = {**dict.fromkeys("xyz", real), **dict.fromkeys(("red", "green", "blue"), "uchar"), "label": "int"}
    layout = np.dtype([(field, "<" + _TYPES[kind]) for field, kind in kinds.items()])
    records = np.empty(len(points), layout)
    for field, column in zip(kinds, (*points.T[:3], *colours.T, labels), strict=True):
        records[field] = column
    properties = "".join(f"property {kind} {field}\n" for field, kind in kinds.items())
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    return header.encode() + records.tobytes()
