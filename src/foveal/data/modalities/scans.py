"""Scans: clouds of a site, with z up and far more points than a model reads at once.

They keep their scale, and are read in blocks of neighbours. A block is often smaller than a roof, so each point also
gets its heights above ever wider surroundings.
"""

import math
from collections.abc import Sequence
from itertools import product
from statistics import median

import numpy as np

from foveal.data.items import Item

LEVELS, HEIGHTS = 6, 4  # Sizes of cell, each twice the last, and features for each.
BLOCK_RADIUS = 24  # In spacings: about that of 1,024 points.

_FEWEST_POINTS, _FLATNESS = 20_000, 2
_BITS = 31  # Of a cell's row or column.
_NEAR = np.array(list(product((-1, 0, 1), repeat=2)))
_CHUNK = 2**16


def are_scans(items: Sequence[Item]) -> bool:
    """LAS files are. Others must be large and flat."""

    def is_scan(item: Item) -> bool:
        x, y, z = np.nanstd(item.values[:: 1 + len(item.values) // _CHUNK, :3], 0)
        is_flat = len(item.values) >= _FEWEST_POINTS and _FLATNESS * z < min(x, y)
        return is_flat or item.name.lower().endswith((".las", ".laz"))

    return 2 * sum(map(is_scan, items)) > len(items)


def typical_spacing(items: Sequence[Item]) -> float:
    """The side of a square that holds one point, seen from above."""
    from scipy.spatial import KDTree

    def spacing(item: Item) -> float:
        places = item.values[np.isfinite(item.values[:, 0]), :2]
        count = min(32, len(places))
        distances, _ = KDTree(places, balanced_tree=False).query(places[:: 1 + len(places) // 1000], [count])
        return float(np.median(distances)) * math.sqrt(math.pi / count)

    return float(f"{median(map(spacing, items[:: 1 + len(items) // 16])):.3g}") or 1.0


def hilbert_order(points: np.ndarray) -> np.ndarray:
    """Along a Hilbert curve, so that any run of points is a compact block. Equal keys keep their order."""
    x, y = _cells(points[:, :2], 1).T
    keys = np.zeros(len(points), np.int64)
    for bit in reversed(range(int(max(x.max(), y.max())).bit_length())):
        right, up = x >> bit & 1, y >> bit & 1
        keys = 4 * keys + (3 * right ^ up)
        mirror = -(right & ~up)
        x, y = np.where(up, x, y ^ mirror), np.where(up, y, x ^ mirror)
    return keys.argsort(kind="stable")


def heights(points: np.ndarray, out: np.ndarray) -> None:
    """Writes LEVELS × HEIGHTS columns. The points are in spacings, and start at 0.

    For each level they are z minus: the lowest z in the point's cell; the lowest in the 3 × 3 cells around it; a plane
    through those nine cells' lowest points, which follows a slope; and the highest z in the nine.
    """
    by_height = points[:, 2].argsort(kind="stable")
    lowest = highest = by_height  # Only a cell's lowest point can be the lowest of a larger cell.
    owners = np.empty(len(points), np.int64)
    for level in range(LEVELS):
        side = 2.0 ** (level + 1)
        keys, first, inverse = np.unique(_keys(points[lowest], side), return_index=True, return_inverse=True)
        if level:
            owners = inverse[owners]
        else:
            owners[lowest] = inverse
        lowest = lowest[first]
        highest = highest[::-1][np.unique(_keys(points[highest[::-1]], side), return_index=True)[1]]
        low, top = points[lowest], points[highest, 2]
        parts = (_surroundings(keys, slice(at, at + _CHUNK), low, top) for at in range(0, len(keys), _CHUNK))
        around = np.concatenate(list(parts))
        for at in range(0, len(points), _CHUNK):
            own, cells = points[at : at + _CHUNK], owners[at : at + _CHUNK]
            floor, ceiling, offset, *slopes = around[cells].T
            plane = low[cells, 2] + offset + ((own[:, :2] - low[cells, :2]).T * slopes).sum(0)
            surfaces = np.stack([low[cells, 2], floor, plane, ceiling], 1)
            out[at : at + _CHUNK, level * HEIGHTS : (level + 1) * HEIGHTS] = np.arcsinh(4 * (own[:, 2:] - surfaces)) / 3
        order = points[lowest, 2].argsort(kind="stable")
        lowest, owners, highest = lowest[order], order.argsort()[owners], highest[top.argsort(kind="stable")]


def _cells(places: np.ndarray, side: float) -> np.ndarray:
    return np.minimum(places / side, 2**_BITS - 3).astype(np.int64)


def _keys(points: np.ndarray, side: float) -> np.ndarray:
    return (_cells(points[:, :2], side) + 1) @ [2**_BITS, 1]


def _surroundings(keys: np.ndarray, part: slice, low: np.ndarray, top: np.ndarray) -> np.ndarray:
    """For each cell: the least and greatest z, and the plane's offset from its lowest point and its two slopes."""
    wanted = keys[part, None] + _NEAR @ [2**_BITS, 1]
    found = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
    is_there = keys[found] == wanted
    found = np.where(is_there, found, found[:, 4:5])  # The middle one.
    relative = low[found] - low[part, None]
    terms = np.dstack([np.ones_like(wanted), relative[..., :2]]) * is_there[..., None]
    transposed = terms.transpose(0, 2, 1)
    plane = np.linalg.solve(transposed @ terms + np.diag([0, 1, 1]), transposed @ relative[..., 2:])[..., 0]
    return np.column_stack([low[found, 2].min(1), top[found].max(1), plane])
