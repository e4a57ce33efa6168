"""Find copies of one picture, as after resizing or re-encoding, and the frames of one clip."""

from collections.abc import Iterable, Sequence
from itertools import compress, pairwise

import numpy as np
from scipy.fft import dctn
from scipy.spatial import KDTree

from foveal.data.dataset import Record
from foveal.data.io.images.inspection import THUMBNAIL_SIDE
from foveal.data.seen import Index, Sides, Sketches, find_originals
from foveal.data.splits import Duplicates, components, too_large

MAX_VERSIONS = 12  # More near-identical pictures than this are a clip or a fixed camera's frames.

# What a copy may differ by. Outline is the coarsest 4×4 frequencies and detail the rest, each relative to its own
# strength: two textures under the same lighting share an outline, but not their detail.
_OUTLINE_TOLERANCE = 0.06
_DETAIL_TOLERANCE = 0.25
_COLOUR_TOLERANCE = 6.0  # Levels out of 255, over 4×4 blocks.
_ROUNDING = 6.0  # What whole levels add to the distance between two sketches.
_COARSE, _COLOURS = 4, 12
_LUMA = 0.299, 0.587, 0.114  # The grey that JPEG keeps best.

# A clip holds together at one of these relative differences, and gains few pictures at the next larger one.
_STEPS = 0.6 / 1.5 ** np.arange(8)
_MIN_FRAMES, _CORE, _NEIGHBOURS = 5, 0.8, 6
_CHUNK = 2048


def find_copies(records: Iterable[Record], *, clips: bool) -> Duplicates:
    """Group pictures, in near-linear time. The order of `records` has no effect."""
    distinct = {record.digest: record for record in sorted(records, key=lambda record: (record.digest, record.label))}
    digests, labels = list(distinct), [record.label for record in distinct.values()]
    thumbnails = [record.stats.thumbnail for record in distinct.values()]
    pairs, distance = _close_pairs(thumbnails)

    # A group that grows too large is tried again more strictly, which keeps true copies and breaks chains.
    first = np.arange(len(digests))
    unsettled = np.ones(len(digests), bool)
    lookalikes = None
    for strictness in (1, 0.5, 0.25, 0):
        component = components(pairs[(distance < strictness) & unsettled[pairs[:, 0]]], len(digests))
        fits = np.bincount(component)[component] <= MAX_VERSIONS
        settled = unsettled & (fits | (clips and lookalikes is None and ~too_large(component, labels)))
        first[settled] = np.unique(component, return_index=True)[1][component[settled]]
        unsettled &= ~settled
        lookalikes = unsettled.copy() if lookalikes is None else lookalikes
    assert lookalikes is not None
    if clips:
        links = _clip_links(_sketched(thumbnails)[:, :-_COLOURS].astype(np.float32), labels)
        lookalikes[links.ravel()] = False
        component = components(np.concatenate([links, np.column_stack([np.arange(len(first)), first])]), len(first))
        first = np.unique(component, return_index=True)[1][component]
    return Duplicates({digest: digests[own] for digest, own in zip(digests, first, strict=True)}, int(lookalikes.sum()))


def _clip_links(spectra: np.ndarray, labels: list[str]) -> np.ndarray:
    """Pairs that join the frames of each clip: a chain whose steps are short beside its distance from all else.

    Frames that move differ as much as two similar photos do, so no fixed tolerance would tell them apart.
    """
    strength = np.linalg.norm(spectra, axis=1)
    usable = np.flatnonzero(strength > 1)
    outlines = spectra[usable, : _COARSE**2 - 1] / strength[usable, None]
    # Ever thinner samples reach past the crowd of frames in which nothing moves. Digests are in no order.
    found = [np.empty((0, 2), int)]
    for step in (8**level for level in range(8) if 8**level < len(usable)):
        points, leader = np.unique(outlines[::step], axis=0, return_index=True)
        distances, near = KDTree(points).query(outlines, _NEIGHBOURS, eps=2, distance_upper_bound=2 * _STEPS[0])
        rows, ranks = np.nonzero(np.isfinite(distances))
        found.append(usable[np.column_stack([rows, step * leader[near[rows, ranks]]])])
    pairs = np.concatenate(found)
    parts = (pairs[i : i + 8 * _CHUNK].T for i in range(0, len(pairs), 8 * _CHUNK))
    distance = np.concatenate([np.empty(0), *(_relative_difference(spectra[a], spectra[b]) for a, b in parts)])

    count, links = len(spectra), [np.empty((0, 2), int)]
    levels = [components(pairs[distance < step], count) for step in _STEPS]
    for wide, tight in pairwise(levels):
        size, core = np.bincount(wide)[wide], np.bincount(tight)[tight]
        is_clip = np.isin(wide, wide[(core >= _MIN_FRAMES) & (core >= _CORE * size)]) & ~too_large(wide, labels)
        links.append(np.column_stack([np.arange(count), np.unique(wide, return_index=True)[1][wide]])[is_clip])
    return np.concatenate(links)


def sketch_images(records: Sequence[Record]) -> Sketches:
    vectors = _sketched([record.stats.thumbnail for record in records])
    strength = np.linalg.norm(vectors[:, :-_COLOURS].astype(np.float32), axis=1)
    return Sketches([record.digest for record in records], vectors, _OUTLINE_TOLERANCE * strength + _ROUNDING)


def find_grey_copies(queries: Sketches, index: Index) -> Sides:
    colours = queries.vectors[:, -_COLOURS:].reshape(-1, 3, _COLOURS // 3)
    grey = np.ptp(colours, axis=1).max(1) < 1
    chosen = Sketches(list(compress(queries.digests, grey)), queries.vectors[grey], queries.tolerances[grey])
    return find_originals(chosen, index | {"sketches": _in_grey(index["sketches"])})


def _in_grey(sketches: np.ndarray) -> np.ndarray:
    """The sketches that the same pictures would have without their colours."""
    luma = np.array(_LUMA) @ sketches[:, -_COLOURS:].reshape(len(sketches), 3, _COLOURS // 3)
    return np.hstack([sketches[:, :-_COLOURS], np.tile(luma, 3).astype(sketches.dtype)])


def _sketched(thumbnails: list[bytes]) -> np.ndarray:
    """The outline, the rest of the coarsest 8×8 frequencies, and the colours of the quarters. Folders hold these."""
    rows, columns = np.divmod(np.arange(THUMBNAIL_SIDE**2), THUMBNAIL_SIDE)
    middle, parts = np.maximum(rows, columns) // _COARSE == 1, []
    for start in range(0, len(thumbnails), _CHUNK):
        outline, detail, colour = _describe(thumbnails[start : start + _CHUNK])
        quarters = colour.reshape(-1, 3, 2, 2, 2, 2).mean((3, 5)).reshape(-1, _COLOURS)
        parts.append(np.concatenate([outline, detail[:, middle], quarters], axis=1).astype(np.float16))
    return np.concatenate(parts)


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
    grey = _LUMA[0] * rgb[:, 0] + _LUMA[1] * rgb[:, 1] + _LUMA[2] * rgb[:, 2]
    spectrum = dctn(grey.reshape(count, side, side), axes=(1, 2), norm="ortho")
    outline = spectrum[:, :_COARSE, :_COARSE].reshape(count, -1)[:, 1:].copy()
    spectrum[:, :_COARSE, :_COARSE] = 0
    colour = rgb.reshape(count, 3, _COARSE, block, _COARSE, block).sum(axis=3).sum(axis=4) / block**2
    return outline, spectrum.reshape(count, -1), colour.reshape(count, -1)
