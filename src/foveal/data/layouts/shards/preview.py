"""A bounded look at the shards before training, and the samples that are held out of it."""

import hashlib
import heapq
import math
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from foveal.data.layouts.shards.archive import TarSample, records
from foveal.data.layouts.shards.streams import Stream, is_url

SEEN, SEEN_BYTES, SEEN_SHARDS = 20_000, 2**30, 64  # Read for their labels.
KEPT, KEPT_BYTES = 4000, 2**29  # Of those, kept in memory with their images.
_HELD_FROM = 16  # Shards at the least, since one alone may hold few of the classes.


class Preview(NamedTuple):
    seen: list[TarSample]  # In the order of their shards. Those that are not kept have lost their image's bytes.
    kept: set[int]
    complete: bool  # Whether every sample was seen.
    estimate: int | None  # Of the samples in all the shards, if their sizes are known.


def draw(*key: object) -> float:
    """From 0 to 1, and the same in every version of Python."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=6).digest()) / 2**48


def spread(count: int, most: int) -> list[int]:
    """Evenly, with both ends."""
    return list(range(count)) if count <= most else [i * (count - 1) // max(1, most - 1) for i in range(most)]


def preview_shards(shards: Sequence[str], most: int | None = None) -> Preview:
    """The start of some shards, spread over all. Small data is read whole."""
    first, most = spread(len(shards), min(SEEN_SHARDS, most or SEEN)), most or SEEN
    seen: list[TarSample] = []
    heap: list[tuple[float, int, int]] = []
    held = passed = stored = 0
    sizes: list[int | None] = []
    complete = True
    for turn, index in enumerate(first + sorted(set(range(len(shards))) - set(first))):
        if turn >= len(first) and not (complete := complete and len(seen) < most and passed < SEEN_BYTES):
            break
        left = max(1, len(first) - turn)
        count_limit, byte_limit = len(seen) + (most - len(seen)) / left, passed + (SEEN_BYTES - passed) / left
        with closing(Stream(shards[index])) as stream:
            for record in records(stream):
                size = len(record.image.read()) if record.image else 0
                heapq.heappush(heap, (-draw("kept", record.checksum), len(seen), size))
                seen.append(record)
                held, passed = held + size, passed + size + sum(map(len, record.fields.values()))
                while len(heap) > KEPT or held > KEPT_BYTES:
                    _, dropped, size = heapq.heappop(heap)
                    seen[dropped], held = _emptied(seen[dropped]), held - size
                if record.end is not None and (len(seen) >= count_limit or passed >= byte_limit):
                    complete = False
                    break
            position, whole = stream.stored()
        stored += position
        sizes.append(whole)
    estimate = len(seen) if complete else _estimate(shards, sizes, len(seen) / max(1, stored))
    return Preview(seen, {index for _, index, _ in heap}, complete, estimate)


def _emptied(record: TarSample) -> TarSample:
    return record._replace(image=record.image and replace(record.image, content=b""))


def _estimate(shards: Sequence[str], sizes: list[int | None], samples_per_byte: float) -> int | None:
    if not any(map(is_url, shards)):
        return round(sum(map(os.path.getsize, shards)) * samples_per_byte)
    if None in sizes:
        return None
    return round(sum(filter(None, sizes)) / len(sizes) * len(shards) * samples_per_byte)


@dataclass(frozen=True)
class HoldOut:
    """A share of the samples of some shards. An image's bytes decide, so that its copies there stay together."""

    shards: frozenset[str] = frozenset()
    share: float = 0.0
    seed: int = 0

    @classmethod
    def of(cls, shards: Sequence[str], fraction: float, seed: int) -> "HoldOut":
        chosen = spread(len(shards), max(_HELD_FROM, math.ceil(fraction * len(shards))))
        return cls(frozenset(shards[index] for index in chosen), fraction * len(shards) / len(chosen), seed)

    def holds(self, record: TarSample) -> bool:
        return record.shard in self.shards and not record.fault and draw(self.seed, record.checksum) < self.share
