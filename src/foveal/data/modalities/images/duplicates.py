"""Find copies of one picture: the same pixels, or the same after resizing or re-encoding."""

from collections.abc import Iterable

import numpy as np
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from foveal.data.io.images.inspection import THUMBNAIL_SIDE, ImageStats
from foveal.data.splits import Duplicates

MAX_VERSIONS = 12  # More near-identical pictures than this are a fixed camera's frames, not copies of one.

# What a copy may differ by. Outline is the coarsest 4×4 frequencies and detail the rest, each relative to its own
# strength: two textures under the same lighting share an outline, but not their detail.
_OUTLINE_TOLERANCE = 0.06
_DETAIL_TOLERANCE = 0.25
_COLOUR_TOLERANCE = 6.0  # Levels out of 255, over 4×4 blocks.
_COARSE = 4
_CHUNK = 2048


def find_copies(stats: Iterable[ImageStats]) -> Duplicates:
    """Group pictures, in near-linear time. The order of `stats` has no effect."""
    thumbnails = {x.digest: x.thumbnail for x in stats}
    digests = sorted(thumbnails)
    pairs, distance = _close_pairs([thumbnails[digest] for digest in digests])

    # A group that grows too large is tried again more strictly, which keeps true copies and breaks chains.
    group = {}
    unsettled = np.ones(len(digests), bool)
    lookalikes = 0
    for strictness in (1, 0.5, 0.25, 0):
        first, second = pairs[(distance < strictness) & unsettled[pairs[:, 0]]].T
        ends = first.astype(np.int32), second.astype(np.int32)  # SciPy 1.11 gives nonsense for wider ones.
        graph = coo_array((np.ones(len(first)), ends), shape=(len(digests), len(digests)))
        component = connected_components(graph, directed=False)[1]
        settled = unsettled & (np.bincount(component)[component] <= MAX_VERSIONS)
        names: dict[int, str] = {}
        for index in np.flatnonzero(settled):
            group[digests[index]] = names.setdefault(component[index], digests[index])
        unsettled &= ~settled
        lookalikes = max(lookalikes, int(unsettled.sum()))
    return Duplicates(group, lookalikes)


def _close_pairs(thumbnails: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of indices with similar outlines, and how far apart each pair is, where 1 is the most for a copy."""
    outlines = np.concatenate([_describe(thumbnails[i : i + _CHUNK])[0] for i in range(0, len(thumbnails), _CHUNK)])
    strength = np.linalg.norm(outlines, axis=1)
    # A k-d tree is slow on many equal points, and blank pictures have nothing to compare anyway.
    usable = np.flatnonzero(strength > 1)
    points, leader, inverse = np.unique(
        outlines[usable] / strength[usable, None], axis=0, return_index=True, return_inverse=True
    )
    if not len(points):
        return np.empty((0, 2), int), np.empty(0)
    # A bounded number of approximate neighbours keeps the search near-linear, however alike the pictures are.
    near = KDTree(points).query(points, k=MAX_VERSIONS + 1, eps=1, distance_upper_bound=2 * _OUTLINE_TOLERANCE)
    rows, ranks = np.nonzero(near[0] < _OUTLINE_TOLERANCE)
    first = np.concatenate([usable[leader[rows]], usable])
    second = np.concatenate([usable[leader[near[1][rows, ranks]]], usable[leader[inverse.ravel()]]])
    pairs = np.unique(np.sort(np.stack([first, second], axis=1)[first != second], axis=1), axis=0)
    distances = [_distance(thumbnails, pairs[i : i + _CHUNK]) for i in range(0, len(pairs), _CHUNK)]
    return pairs, np.concatenate([np.empty(0), *distances])


def _distance(thumbnails: list[bytes], pairs: np.ndarray) -> np.ndarray:
    (outline_a, detail_a, colour_a), (outline_b, detail_b, colour_b) = (
        _describe([thumbnails[index] for index in side]) for side in pairs.T
    )
    outline = _relative_difference(outline_a, outline_b) / _OUTLINE_TOLERANCE
    detail = _relative_difference(detail_a, detail_b) / _DETAIL_TOLERANCE
    colour = np.sqrt(np.square(colour_a - colour_b).mean(axis=1)) / _COLOUR_TOLERANCE
    return np.maximum.reduce([outline, detail, colour])


def _relative_difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    strength = np.maximum(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    return np.linalg.norm(a - b, axis=1) / np.maximum(strength, 1e-3)


def _describe(thumbnails: list[bytes]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each thumbnail's outline, detail and coarse colours, as rows."""
    count, side, block = len(thumbnails), THUMBNAIL_SIDE, THUMBNAIL_SIDE // _COARSE
    rgb = np.empty((count, 3, side * side), np.float32)
    for index, thumbnail in enumerate(thumbnails):
        rgb[index] = np.frombuffer(thumbnail, np.uint8).reshape(side * side, -1).T
    grey = 0.299 * rgb[:, 0] + 0.587 * rgb[:, 1] + 0.114 * rgb[:, 2]  # Luma, which JPEG keeps best.
    spectrum = dctn(grey.reshape(count, side, side), axes=(1, 2), norm="ortho")
    outline = spectrum[:, :_COARSE, :_COARSE].reshape(count, -1)[:, 1:].copy()
    spectrum[:, :_COARSE, :_COARSE] = 0
    colour = rgb.reshape(count, 3, _COARSE, block, _COARSE, block).sum(axis=3).sum(axis=4) / block**2
    return outline, spectrum.reshape(count, -1), colour.reshape(count, -1)
