"""NumPy files, and what the columns of an array mean when they have no names."""

import math
from pathlib import Path

import numpy as np

from foveal.data.layouts.clouds.shape import MAX_BYTES, MAX_POINTS, Shape, from_fields, is_whole, wrong_length
from foveal.errors import DatasetError
from foveal.text import printable

MAX_COLUMNS = 32


def npy_header(path: Path) -> tuple[tuple[int, ...], np.dtype, int]:
    """The shape, the type, and how many bytes follow."""
    try:
        with open(path, "rb") as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(file)
            return shape, dtype, path.stat().st_size - file.tell()
    except OSError as error:
        raise DatasetError(f"Cannot read {printable(path)}: {error.strerror}. Check the path.") from error
    except Exception as error:  # NumPy lets through whatever Python's parser raises on a damaged header.
        raise DatasetError(f"{printable(path)} is not a NumPy array. Write it with numpy.save.") from error


def read_array(path: Path) -> np.ndarray:
    name = printable(path)
    shape, dtype, found = npy_header(path)
    if dtype.hasobject:
        raise DatasetError(f"{name} holds pickled objects, which are never loaded. Save a plain array of numbers.")
    size = math.prod(shape) * dtype.itemsize
    if size > MAX_BYTES or max(map(abs, shape), default=0) > MAX_POINTS:
        raise DatasetError(
            f"{name} claims the shape {shape!s:.60}, over the limit of 1 GiB or {MAX_POINTS:,} points. "
            "Thin it out, or save it again."
        )
    if size > found or min(shape, default=0) < 0:
        raise wrong_length(name, size, found, "bytes")
    try:
        return np.load(path, allow_pickle=False)
    except (OSError, ValueError, OverflowError) as error:
        raise DatasetError(f"{name} is a damaged array. Write it again with numpy.save.") from error


def read_npy(path: Path) -> Shape:
    return from_array(read_array(path), printable(path))


def from_array(array: np.ndarray, name: str) -> Shape:
    """Columns with no names: x y z first, normals where three are of unit length, and perhaps labels last."""
    if array.dtype.names and array.ndim == 1:
        plain = [f for f in array.dtype.names if array[f].dtype.kind in "fiu" and array[f].ndim == 1]
        return from_fields({field: array[field] for field in plain}, name)
    if array.dtype.kind not in "fiu":
        raise DatasetError(f"{name} holds {array.dtype} values. Give real numbers, of shape (points, 3).")
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim == 3:
        raise DatasetError(
            f"{name} has the shape {array.shape}, like a stack of clouds. Give each by itself, of shape (points, 3)."
        )
    if array.ndim == 2 and _is_turned(*array.shape):
        raise DatasetError(
            f"{name} has the shape {array.shape}, like a cloud with a point in each column. Transpose it."
        )
    if array.ndim != 2 or not 3 <= array.shape[1] <= MAX_COLUMNS:
        raise DatasetError(
            f"{name} has the shape {array.shape}. Give each point a row of 3 to {MAX_COLUMNS} columns, x y z first."
        )
    width = array.shape[1]
    at = next((at for at in (3, 6, width - 3) if 3 <= at <= width - 3 and are_normals(array[:, at : at + 3])), None)
    normals = None if at is None else array[:, at : at + 3]
    # Columns that come in threes are colours or normals.
    if width % 3 and at != width - 3 and is_whole(array[:, -1]):
        return Shape(array[:, :3], normals, array[:, -1], guessed=True)
    return Shape(array[:, :3], normals)


def _is_turned(height: int, width: int) -> bool:
    return 3 <= height <= 10 and (width > MAX_COLUMNS or (height == 3 and width > 7))


def are_normals(columns: np.ndarray) -> bool:
    """Some may be zero or missing, where a program could not estimate them."""
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(columns.astype(np.float64), axis=1)
    lengths = lengths[lengths > 0]
    return len(lengths) > 0 and bool(np.mean(np.abs(lengths - 1) < 0.02) >= 0.95)
