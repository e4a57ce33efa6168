"""One file or array as a cloud."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from foveal.data.io.bulk import without_collection
from foveal.data.items import Item
from foveal.data.layouts.clouds.arrays import from_array, read_npy
from foveal.data.layouts.clouds.columns import read_columns
from foveal.data.layouts.clouds.meshes import read_obj, read_off, read_stl, sample_surface
from foveal.data.layouts.clouds.pcd import read_pcd
from foveal.data.layouts.clouds.ply import read_ply
from foveal.data.layouts.clouds.shape import Shape
from foveal.errors import ConfigError, DatasetError
from foveal.text import printable

MAX_MESH_POINTS = 1_000_000
MAX_COORDINATE = 1e100  # So that squares stay finite.

READERS: dict[str, Callable[[Path], Shape]] = {
    **{".off": read_off, ".ply": read_ply, ".obj": read_obj, ".stl": read_stl, ".pcd": read_pcd, ".npy": read_npy},
    **dict.fromkeys((".xyz", ".xyzn", ".xyzrgb", ".pts", ".txt", ".csv"), read_columns),
}
CLOUD_SUFFIXES = tuple(READERS)
FORMATS = f"{', '.join(CLOUD_SUFFIXES[:-1])} or {CLOUD_SUFFIXES[-1]}"


def load_cloud(
    source: str | os.PathLike[str] | np.ndarray, *, mesh_points: int = 2048, name: str | None = None
) -> Item:
    """A cloud's points in their order, or `mesh_points` from a mesh's surface. Nothing is centred or scaled.

    The values are (n, 3), or (n, 6) with normals. A point that is not finite is a row of NaN, and a normal that is not
    known is zero. A mesh whose file labels its vertices gives those vertices.
    """
    check_mesh_points(mesh_points)
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        return Item(name or printable(path), cloud_values(read_shape(path), mesh_points, printable(path)))
    if not isinstance(source, np.ndarray):
        raise ConfigError(f"A cloud must be a path or a NumPy array, not {type(source).__name__}.")
    name = name or "the array"
    return Item(name, cloud_values(from_array(np.asarray(source), name), mesh_points, name))


def check_mesh_points(count: int) -> None:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or not 1 <= count <= MAX_MESH_POINTS:
        raise ConfigError(f"mesh_points must be a whole number from 1 to {MAX_MESH_POINTS:,}, not {count!r}.")


@without_collection()
@np.errstate(all="ignore")  # Files may hold any bit pattern as a float.
def read_shape(path: Path) -> Shape:
    if not os.path.isfile(path):
        fault = "is not a file" if os.path.exists(path) else "does not exist"
        raise DatasetError(f"{printable(path)} {fault}. Give a file of {FORMATS}.")
    if path.suffix.lower() not in READERS:
        raise DatasetError(f"{printable(path)} is not a kind of cloud that can be read. Convert it to {FORMATS}.")
    shape = READERS[path.suffix.lower()](path)
    if shape.triangles is not None and shape.guessed:  # A guess is too little reason to give up the surface.
        return shape._replace(labels=None, guessed=False)
    return shape


@np.errstate(all="ignore")
def cloud_values(shape: Shape, mesh_points: int, name: str) -> np.ndarray:
    if not len(shape.points):
        raise DatasetError(f"{name} has no points. Export it again, or remove it.")
    if shape.triangles is not None and shape.labels is None:
        shape = sample_surface(shape.points, shape.triangles, mesh_points, name)
    values = shape.points.astype(np.float64)
    finite = np.isfinite(values).all(axis=1)
    if not finite.any():
        raise DatasetError(f"{name} has no point whose x, y and z are all finite. Export it again, or remove it.")
    real = values[finite]
    if (largest := np.abs(real).max()) > MAX_COORDINATE:
        raise DatasetError(
            f"{name} has a coordinate of {largest:g}, over the limit of {MAX_COORDINATE:g}. Write nan for a gap."
        )
    # Far from the origin, as in a survey, float32 has steps of up to half a metre.
    narrow = np.abs(real.astype(np.float32) - real).max() <= 1e-6 * (np.ptp(real, axis=0).max() or largest)
    if shape.normals is not None:
        normals = shape.normals.astype(np.float64)
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        normals[~np.isfinite(normals).all(axis=1)] = 0
        if normals[finite].any():
            values = np.hstack([values, normals])
    values[~finite] = np.nan
    return np.ascontiguousarray(values, dtype=np.float32 if narrow else np.float64)
