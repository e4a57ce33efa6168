"""What scanners write: PCD files through pypcd4, and LAS and LAZ files through laspy, which also get labels."""

import io
import re
from pathlib import Path

import numpy as np

from foveal.data.io.clouds.shape import (
    MAX_CLOUD_BYTES,
    Shape,
    check_count,
    content_lines,
    from_fields,
    read_cloud_bytes,
    reading,
    wrong_length,
)
from foveal.data.io.text import read_bytes
from foveal.text import printable

_MAX_HEADER = 2**16
_MAX_VALUES = 2**16  # To a point. PCL's longest descriptors have about 2,000.
_MAX_UNPACKED_BYTES = 4 * MAX_CLOUD_BYTES


def read_pcd(path: Path) -> Shape:
    from pypcd4 import MetaData, PointCloud

    raw = read_cloud_bytes(path)
    if not (end := re.search(rb"(?mi)^[ \t]*+DATA[ \t]+(\w+)[ \t\r]*(\n|\Z)", raw[:_MAX_HEADER])):
        raise ValueError("it has no DATA line")
    header = {key.lower(): words for key, *words in map(str.split, content_lines(raw[: end.start()].decode("latin-1")))}
    kind, body, names = end[1].decode().lower(), raw[end.end() :], header.get("fields") or header.get("columns", [])
    # Files from before version 0.7 leave out lines that pypcd4 requires.
    usual = {"type": "F", "size": "4", "count": "1"}
    types, sizes, counts = (header.get(key, [value] * len(names)) for key, value in usual.items())
    points = int(header["points"][0]) if "points" in header else int(header["width"][0]) * int(header["height"][0])
    if not check_count(points, "points"):
        return Shape(np.zeros((0, 3)))
    fields = list(zip(names, map(str.upper, types), map(int, sizes), map(int, counts), strict=True))
    if sum(abs(count) for *_, count in fields) > _MAX_VALUES:
        raise ValueError(f"it is over the limit of {_MAX_VALUES:,} values to a point")
    stated = points * sum(size * count for *_, size, count in fields)
    if kind == "ascii":  # Text may have more digits than its declared type holds.
        fields = [(name, "F", 8, count) for name, *_, count in fields]
        if len(lines := content_lines(body.decode("latin-1"))) != points:
            raise wrong_length(points, len(lines), "points")
        body = "\n".join(" ".join(line.split()) for line in lines).encode()
    elif kind == "binary":
        if len(body) < stated or body[stated:].strip(b"\0\r\n "):  # PCL pads files with zeros.
            raise wrong_length(stated, len(body), "bytes of points")
    elif (unpacked := int.from_bytes(body[4:8], "little")) != stated or stated > MAX_CLOUD_BYTES:
        if unpacked > MAX_CLOUD_BYTES:
            raise ValueError("it unpacks to over the limit of 1 GiB")
        fields = [field for field in fields if field[0] != "_"]  # Padding, which need not be stored.
        if unpacked != points * sum(size * count for *_, size, count in fields):
            raise wrong_length(stated, unpacked, "bytes of points")
    described = dict(zip(usual, list(zip(*fields, strict=True))[1:], strict=True))
    keys = tuple(f"f{at}" for at in range(len(fields)))  # Names may repeat.
    head = MetaData(fields=keys, points=points, width=points, data=kind, **described)
    data = np.atleast_1d(PointCloud.from_fileobj(io.BytesIO(head.compose_header().encode() + body)).pc_data)
    scalars = {name: data[key] for key, (name, *_, count) in zip(keys, fields, strict=True) if count == 1}
    return from_fields(scalars, printable(path))


def read_las(path: Path) -> Shape:
    """The coordinates are scaled and offset in float64, and the classes are the labels."""
    import laspy

    raw = read_bytes(path, limit=MAX_CLOUD_BYTES, what="a cloud")
    # The parallel decompressor's threads would not survive the fork of a data worker.
    with laspy.open(io.BytesIO(raw), laz_backend=laspy.LazBackend.Lazrs, read_evlrs=False) as reader:
        stated = check_count(reader.header.point_count, "points")
        if stated * reader.header.point_format.size > _MAX_UNPACKED_BYTES:
            raise ValueError("it unpacks to over the limit of 4 GiB")
        points = reader.read_points(stated)
    if len(points) != stated:
        raise wrong_length(stated, len(points), "points")
    named = "x", "y", "z", *points.point_format.extra_dimension_names
    fields = {name: values for name in named if (values := np.array(points[name])).ndim == 1}
    classes = np.array(points["classification"], np.int16)
    if classes.any():  # Class 0 alone means "never classified". Beside others it is often "everything else".
        fields["classification"] = np.where(np.array(points["withheld"], bool), -1, classes)
    return from_fields(fields, printable(path))


def with_classes(path: Path, codes: np.ndarray) -> bytes:
    """The LAS or LAZ file with a class from 0 to 255 for each point, and all else as it is."""
    import laspy

    with reading(path):
        scan = laspy.read(path, laz_backend=laspy.LazBackend.Lazrs)
        if len(scan.points) != len(codes):
            raise wrong_length(len(codes), len(scan.points), "points")
        if scan.point_format.id < 6 and codes.max() > 31:  # The older formats have five bits for it.
            scan = laspy.convert(scan, point_format_id=(6, 6, 7, 7, 9, 10)[scan.point_format.id], file_version="1.4")
        scan.classification = codes.astype(np.uint8)
        scan.write(out := io.BytesIO(), path.suffix.lower() == ".laz", laspy.LazBackend.Lazrs)
    return out.getvalue()
