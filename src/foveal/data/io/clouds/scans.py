"""The Point Cloud Library's PCD files: ascii, binary and binary_compressed."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.io.clouds.shape import (
    Shape,
    content_lines,
    from_fields,
    parse_lines,
    read_cloud_bytes,
    stated_count,
    wrong_length,
)
from foveal.errors import DatasetError
from foveal.text import printable

MAX_UNPACKED_BYTES = 256 * 2**20
_MAX_HEADER = 2**16
_MAX_VALUES = 2**16  # To a point. PCL's longest descriptors have about 2,000.
_TYPES = {"f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"}


class _Field(NamedTuple):
    name: str
    dtype: np.dtype
    values: int

    @property
    def size(self) -> int:
        return self.dtype.itemsize * self.values


def read_pcd(path: Path) -> Shape:
    name, raw = printable(path), read_cloud_bytes(path)
    end = re.search(rb"(?mi)^[ \t]*DATA[ \t]+(ascii|binary|binary_compressed)[ \t\r]*(\n|\Z)", top := raw[:_MAX_HEADER])
    if not end:
        raise DatasetError(f"{name} has no DATA line of ascii, binary or binary_compressed. Export it again as PCD.")
    head, kind = top[: end.end()].decode("latin-1"), end[1].lower()
    header = {words[0].upper(): words[1:] for line in content_lines(name, head) if (words := line.text.split())}
    fields, count = _fields(header, name), _count(header, name)
    if not count:
        return Shape(np.zeros((0, 3)))
    body = raw[end.end() :]
    if kind == b"ascii":
        lines = content_lines(name, body.decode("latin-1"), head.count("\n") + 1)
        if len(lines) != count:
            raise wrong_length(name, count, len(lines), "points")
        starts = np.cumsum([0, *(field.values for field in fields)])
        values = parse_lines(lines, name, width=int(starts[-1]))
        columns = [values[:, start] for start in starts[:-1]]
    elif kind == b"binary":
        starts = np.cumsum([0, *(field.size for field in fields)])
        size = count * int(starts[-1])
        if len(body) < size or body[size:].strip(b"\0\r\n "):  # PCL pads files with zeros.
            raise wrong_length(name, size, len(body), "bytes of points")
        columns = [np.ndarray(count, f.dtype, body, at, starts[-1:]) for f, at in zip(fields, starts, strict=False)]
    else:
        fields, columns = _compressed(body, fields, count, name)
    return from_fields({f.name: column for f, column in zip(fields, columns, strict=True) if f.values == 1}, name)


def _fields(header: dict[str, list[str]], name: str) -> list[_Field]:
    names = header.get("FIELDS") or header.get("COLUMNS") or []
    usual = {"TYPE": "F", "SIZE": "4", "COUNT": "1"}
    types, sizes, counts = (header.get(key, [value] * len(names)) for key, value in usual.items())
    if names and len(names) == len(types) == len(sizes) == len(counts):
        codes = [kind.lower() + size for kind, size in zip(types, sizes, strict=True)]
        values = [stated_count(count, name, "values in a field") for count in counts]
        if _TYPES.issuperset(codes) and min(values) > 0 and sum(values) <= _MAX_VALUES:
            return [_Field(n, np.dtype("<" + code), v) for n, code, v in zip(names, codes, values, strict=True)]
    raise DatasetError(f"{name} has FIELDS, SIZE, TYPE and COUNT lines that do not fit together. Export it again.")


def _count(header: dict[str, list[str]], name: str) -> int:
    if "POINTS" in header:
        return stated_count(" ".join(header["POINTS"]), name, "points")
    width, height = (stated_count(" ".join(header.get(key, [])), name, "points") for key in ("WIDTH", "HEIGHT"))
    return stated_count(str(width * height), name, "points")


def _compressed(body: bytes, fields: list[_Field], count: int, name: str) -> tuple[list[_Field], list[np.ndarray]]:
    """Two sizes, and then one field after another, compressed together."""
    packed, size = int.from_bytes(body[:4], "little"), int.from_bytes(body[4:8], "little")
    if size > MAX_UNPACKED_BYTES:
        raise DatasetError(f"{name} unpacks to over the limit of 256 MiB. Save it as binary PCD.")
    if size != count * sum(field.size for field in fields):
        fields = [field for field in fields if field.name != "_"]  # Padding, which need not be stored.
    starts = np.cumsum([0, *(count * field.size for field in fields)])
    data = _unpack_lzf(body[8 : 8 + packed], size) if size == starts[-1] else None
    if data is None:
        raise DatasetError(f"{name} has compressed data that is damaged or cut short. Copy or export it again, whole.")
    return fields, [np.frombuffer(data, f.dtype, count, int(at)) for f, at in zip(fields, starts, strict=False)]


def _unpack_lzf(packed: bytes, size: int) -> bytearray | None:
    """A control byte under 32 starts a run of literal bytes, and any other a copy of earlier output."""
    out, at = bytearray(), 0
    try:
        while at < len(packed) and len(out) <= size:
            control = packed[at]
            if control < 32:
                out += packed[at + 1 : at + control + 2]
                at += control + 2
                continue
            length = (control >> 5) + 2
            if length == 9:
                at += 1
                length += packed[at]
            back = ((control & 31) << 8) + packed[at + 1] + 1
            at += 2
            if back > len(out):
                return None
            start = len(out) - back
            # A copy may overlap its own output, and then repeats.
            out += out[start : start + length] if length <= back else (out[start:] * (length // back + 1))[:length]
    except IndexError:
        return None
    return out if len(out) == size else None
