"""Find the time points that series share: windows of one recording, and what a model was trained on.

Both compare hashes of blocks of consecutive time points. Flat or coarse signals agree by chance, so a block counts only
if it carries enough information.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from foveal.data.dataset import Record
from foveal.data.seen import Index, Sketches, rounding_errors
from foveal.data.splits import Duplicates, Span, too_large

_MIN_WIDTH, _MAX_WIDTH, _MAX_BLOCKS = 8, 2**24, 250_000
_MIN_BITS = 32
_BUCKETS = 2**20
_MAX_MISMATCHES = 32  # For each series. A periodic signal could otherwise take quadratic time.
_MIN_RUN = 3  # Blocks in a row, unless they are a whole series.
_SKETCH = 16
# The low bits of a saved block's hash. A narrowed block is the float32 form of one that needs float64.
_FIRST, _LAST, _INFORMATIVE, _NARROWED = 1, 2, 4, 8
_FLAGS = np.uint64(4)


def _mixed(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer. Model folders hold its results, so it is fixed."""
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def _hashed(values: np.ndarray) -> np.ndarray:
    """Of each row."""
    hashes = np.ones(len(values), np.uint64)
    for channel in values.T:
        hashes = _mixed(hashes + (np.where(np.isnan(channel), np.inf, channel).astype(float) + 0.0).view(np.uint64))
    return hashes


def _blocks(points: np.ndarray, width: int) -> np.ndarray:
    """The hash of the block that starts at each point. `width` is a power of 2."""
    for half in (2**level for level in range(width.bit_length() - 1)):
        points = _mixed(points[:-half] * np.uint64(3) + points[half:])
    return points


def _surprise(hashes: np.ndarray) -> np.ndarray:
    buckets = (hashes % np.uint64(min(_BUCKETS, 16 * len(hashes)))).astype(np.intp)
    return np.log2(len(hashes) / np.bincount(buckets).clip(1))[buckets]


class _Joined:
    """Some series, end to end."""

    def __init__(self, records: Sequence[Record]) -> None:
        own = [record.input.values for record in records]
        channels = max(x.shape[1] for x in own)
        own = [x if x.shape[1] == channels else np.pad(x, ((0, 0), (0, channels - x.shape[1]))) for x in own]
        self.values, self.lengths = np.concatenate(own), np.array(list(map(len, own)))
        self.stops = self.lengths.cumsum()
        self.starts, self.points = self.stops - self.lengths, _hashed(self.values)

    def narrowed(self) -> np.ndarray | None:
        """The points' hashes in float32, if they are others."""
        return None if self.values.dtype == np.float32 else _hashed(self.values.astype(np.float32))

    def information(self) -> tuple[np.ndarray, int]:
        """The bits before each point, and the width of a block that usually has enough of them."""
        with np.errstate(over="ignore", invalid="ignore"):
            steps = _hashed(np.diff(self.values, axis=0, prepend=self.values[:1]))
        bits = np.minimum(_surprise(self.points), _surprise(steps))
        bits[1:][self.points[1:] == self.points[:-1]] = 0
        width = _MIN_WIDTH
        while width * bits.mean() < 1.5 * _MIN_BITS and 4 * width <= min(np.median(self.lengths), _MAX_WIDTH):
            width *= 2
        return np.append(0, bits.cumsum()), width

    def owners(self, places: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Of the blocks at these places, the places and series of those that lie within one."""
        owners = self.stops.searchsorted(places, "right")
        within = places + width <= self.stops[owners]
        return places[within], owners[within]


def find_overlaps(records: Sequence[Record]) -> Duplicates:
    """Group the windows of each recording. One that is too large to hold out is grouped in stretches."""
    records = sorted({record.digest: record for record in records}.values(), key=lambda record: record.digest)
    if len(records) < 2:
        return Duplicates({})
    recording, offsets = _aligned(_Joined(records))
    whole = too_large(recording, [record.label for record in records])
    group, spans, cut = {}, {}, defaultdict(list)
    for index in np.lexsort((offsets, recording)).tolist():
        record, name, start = records[index], records[recording[index]].digest, int(offsets[index])
        group[record.digest] = name
        if whole[index]:
            spans[record.digest] = Span(name, start, start + len(record.input.values))
            cut[name, record.label].append(record.digest)
    for digests in cut.values():
        for stretch in np.array_split(digests, min(len(digests), 10)):
            group |= dict.fromkeys(stretch.tolist(), str(stretch[0]))
    return Duplicates(group, spans=spans)


def _aligned(series: _Joined) -> tuple[np.ndarray, np.ndarray]:
    """Each one's recording, and its start in that. Two series overlap if they agree until one of them ends."""
    count, points, (bits, width) = len(series.lengths), series.points, series.information()
    recording, offsets, members = np.arange(count), np.zeros(count, int), [[index] for index in range(count)]
    places, owners = series.owners(np.flatnonzero(bits[width:] - bits[:-width] >= _MIN_BITS), width)
    if not len(places):
        return recording, offsets
    # It is enough to look everywhere for the first informative block of each series.
    hashes, heads = _blocks(points, width)[places], np.unique(owners, return_index=True)[1]
    heads = heads[hashes[heads].argsort(kind="stable")]
    found = heads[hashes[heads].searchsorted(hashes).clip(max=len(heads) - 1)]
    hits = np.flatnonzero((hashes[found] == hashes) & (owners[found] != owners))
    first, second = owners[hits], owners[found[hits]]
    shifts = places[hits] - series.starts[first] - places[found[hits]] + series.starts[second]
    mismatches: Counter[int] = Counter()
    for a, b, shift in zip(first, second, shifts, strict=True):
        if recording[a] == recording[b] or mismatches[a] >= _MAX_MISMATCHES:
            continue
        ours = points[series.starts[a] + max(shift, 0) : series.stops[a]]
        theirs = points[series.starts[b] + max(-shift, 0) : series.stops[b]]
        if not np.array_equal(ours[: len(theirs)], theirs[: len(ours)]):
            mismatches[a] += 1
            continue
        kept, moved, move = recording[a], recording[b], offsets[a] + shift - offsets[b]
        if len(members[kept]) < len(members[moved]):
            kept, moved, move = moved, kept, -move
        offsets[members[moved]] += move
        recording[members[moved]] = kept
        members[kept] += members[moved]
    return recording, offsets


def block_index(records: Sequence[Record]) -> Index:
    """Blocks that cover the series. They are wider in a large data set, which bounds their number."""
    series = _Joined(records)
    bits, width = series.information()
    while len(series.points) > width * _MAX_BLOCKS and 2 * width <= series.lengths.max():
        width *= 2
    places = [
        np.append(np.arange(start, stop - width, width), stop - width)
        for start, stop in zip(series.starts, series.stops, strict=True)
        if stop - start >= width
    ]
    if not places:
        return {}
    starts, owners = series.owners(np.concatenate(places)[: 2 * _MAX_BLOCKS], width)
    flags = _FIRST * (starts == series.starts[owners]) + _LAST * (starts + width == series.stops[owners])
    flags += _INFORMATIVE * (bits[starts + width] - bits[starts] >= _MIN_BITS)
    blocks = [
        _blocks(points, width)[starts] << _FLAGS | (flags + extra).astype(np.uint64)
        for points, extra in ((series.points, 0), (series.narrowed(), _NARROWED))
        if points is not None
    ]
    return {"blocks": np.unique(np.concatenate(blocks)), "width": np.array([width])}


def trained_points(records: Sequence[Record], index: Index) -> list[np.ndarray]:
    """For each series, which of its time points are in the blocks of `index`."""
    series, blocks, width = _Joined(records), index.get("blocks", np.empty(0)), int(np.sum(index.get("width", 0)))
    trained = np.zeros(len(series.points), bool)
    if len(blocks) and width >= _MIN_WIDTH:
        if (narrowed := series.narrowed()) is not None:  # Series that need float64 may differ where float32 agrees.
            blocks = blocks[blocks & np.uint64(_NARROWED) == 0]
        for points in (series.points, narrowed):
            if points is not None and len(blocks):
                _mark(trained, series, _blocks(points, width) << _FLAGS, blocks, width)
    return np.split(trained, series.stops[:-1])


def _mark(trained: np.ndarray, series: _Joined, hashes: np.ndarray, blocks: np.ndarray, width: int) -> None:
    found = blocks[blocks.searchsorted(hashes).clip(max=len(blocks) - 1)]
    places, owners = series.owners(np.flatnonzero(found >> _FLAGS == hashes >> _FLAGS), width)
    if not len(places):
        return
    firsts = np.flatnonzero(np.append(True, (np.diff(places) > width) | (np.diff(owners) > 0)))
    lasts, flags = np.append(firsts[1:], len(places)) - 1, (found[places] & np.uint64(15)).astype(int)
    for first, last, flag in zip(firsts, lasts, np.bitwise_or.reduceat(flags, firsts), strict=True):
        start, stop, owner = places[first], places[last] + width, owners[first]
        # Where the series starts or ends inside a block, the rest of that block is in it too.
        opens, closes = flags[first] & _FIRST, flags[last] & _LAST
        start = series.starts[owner] if not opens and start - series.starts[owner] < width else start
        stop = series.stops[owner] if not closes and series.stops[owner] - stop < width else stop
        whole = (opens and closes) or stop - start == series.lengths[owner]
        if flag & _INFORMATIVE and (whole or stop - start >= _MIN_RUN * width):
            trained[start:stop] = True


def sketch_series(records: Sequence[Record]) -> Sketches:
    """A count sketch, whose distances are about the root mean square differences between series of one size."""
    most = max(record.input.values.size for record in records)
    signs = (_mixed(np.arange(1, most + 1, dtype=np.uint64)) >> np.uint64(63)).astype(np.int8) * 2 - 1
    vectors, tolerances = [], []
    for record in records:
        own = record.input.values
        values = np.nan_to_num(own.astype(float), posinf=0, neginf=0)
        signed = np.append(values.ravel() * signs[: own.size], np.zeros(-own.size % _SKETCH))
        vectors.append(signed.reshape(-1, _SKETCH).sum(0) / np.sqrt(own.size))
        # Errors of rounding are uniform, so their root mean square is 0.58 of the largest.
        error = np.sqrt(np.square(rounding_errors(own[:: max(1, len(own) // 64)])).mean())
        error += np.abs(values).max() * np.finfo(own.dtype).eps
        tolerances.append(min(1.2 * error, 0.25 * np.sqrt(values.var(0).mean())))
    return Sketches([record.digest for record in records], np.array(vectors), np.array(tolerances))
