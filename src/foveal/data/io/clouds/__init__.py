"""Point cloud and mesh formats."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from foveal.data.io.bulk import without_collection
from foveal.data.io.clouds.columns import read_columns, read_npy
from foveal.data.io.clouds.meshes import read_obj, read_off, read_stl, sample_surface
from foveal.data.io.clouds.ply import read_ply
from foveal.data.io.clouds.scans import read_las, read_pcd
from foveal.data.io.clouds.shape import Shape, reading
from foveal.errors import DatasetError

MAX_COORDINATE = 1e100  # So that squares stay finite.

READERS: dict[str, Callable[[Path], Shape]] = {
    **{".off": read_off, ".ply": read_ply, ".obj": read_obj, ".stl": read_stl, ".pcd": read_pcd, ".npy": read_npy},
    **dict.fromkeys((".las", ".laz"), read_las),
    **dict.fromkeys((".xyz", ".xyzn", ".xyzrgb", ".pts", ".txt", ".csv"), read_columns),
}
CLOUD_SUFFIXES = tuple(READERS)
CLOUD_FORMATS = f"{', '.join(CLOUD_SUFFIXES[:-1])} or {CLOUD_SUFFIXES[-1]}"


@without_collection()
@np.errstate(all="ignore")  # Files may hold any bit pattern as a float.
def read_shape(path: Path) -> Shape:
    if not os.path.isfile(path):
        fault = "is not a file" if os.path.exists(path) else "does not exist"
        raise DatasetError(f"{path} {fault}. Give a file of {CLOUD_FORMATS}.")
    if path.suffix.lower() not in READERS:
        raise DatasetError(f"{path} is not a kind of cloud that can be read. Convert it to {CLOUD_FORMATS}.")
    with reading(path):
        shape = READERS[path.suffix.lower()](path)
        if shape.points.shape[1:] != (3,) or shape.points.dtype.kind not in "fiu":
            raise ValueError("not every point has an x, a y and a z")
        if (corners := shape.triangles) is not None and not 0 <= corners.min() <= corners.max() < len(shape.points):
            raise ValueError(f"a face has a corner outside its {len(shape.points):,} vertices")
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
