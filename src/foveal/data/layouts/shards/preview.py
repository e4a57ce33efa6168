"""A bounded preview of the shards before training, and the samples that are held out of it."""

import hashlib
import heapq
import math
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from foveal.data.layouts.shards.archive import TarSample, samples_in
from foveal.data.layouts.shards.streams import Stream, base_name, is_url

MAX_SAMPLES, MAX_BYTES, MAX_SHARDS = 20_000, 2**30, 64  # Read for their labels.
MAX_KEPT, MAX_KEPT_BYTES = 4000, 2**29  # Of those, kept in memory with their images.
_MIN_HELD_SHARDS = 16  # Shards at the least, since one alone may hold few of the classes.


class Preview(NamedTuple):
    samples: list[TarSample]  # In the order of their shards. Those that are not kept have lost their image's bytes.
    kept: set[int]
    complete: bool  # Whether every sample was seen.
    estimate: int | None  # Of the samples in all the shards, if their sizes are known.


def unit_hash(*key: object) -> float:
    """A hash from 0 to 1, which is the same in every version of Python."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=6).digest()) / 2**48


def evenly_spaced(count: int, most: int) -> list[int]:
    """At most so many indices, with both ends."""
    return list(range(count)) if count <= most else [i * (count - 1) // max(1, most - 1) for i in range(most)]


def preview_shards(shards: Sequence[str], most: int | None = None) -> Preview:
    """The start of some shards, spread over all. Small data is read whole."""
    first, most = evenly_spaced(len(shards), min(MAX_SHARDS, most or MAX_SAMPLES)), most or MAX_SAMPLES
    seen: list[TarSample] = []
    heap: list[tuple[float, int, int]] = []
    held = passed = stored = 0
    sizes: list[int | None] = []
    complete = True
    for turn, index in enumerate(first + sorted(set(range(len(shards))) - set(first))):
        if turn >= len(first) and not (complete := complete and len(seen) < most and passed < MAX_BYTES):
            break
        left = max(1, len(first) - turn)
        count_limit, byte_limit = len(seen) + (most - len(seen)) / left, passed + (MAX_BYTES - passed) / left
        with closing(Stream(shards[index])) as stream:
            for sample in samples_in(stream):
                size = len(sample.image.read()) if sample.image else 0
                heapq.heappush(heap, (-unit_hash("kept", sample.checksum), len(seen), size))
                seen.append(sample)
                held, passed = held + size, passed + size + sum(map(len, sample.fields.values()))
                while len(heap) > MAX_KEPT or held > MAX_KEPT_BYTES:
                    _, dropped, size = heapq.heappop(heap)
                    seen[dropped], held = _without_image(seen[dropped]), held - size
                if sample.end is not None and (len(seen) >= count_limit or passed >= byte_limit):
                    complete = False
                    break
            position, whole = stream.stored()
        stored += position
        sizes.append(whole)
    estimate = len(seen) if complete else _estimate(shards, sizes, len(seen) / max(1, stored))
    return Preview(seen, {index for _, index, _ in heap}, complete, estimate)


def signature(shards: Sequence[str], preview: Preview) -> dict[str, Any]:
    """How `eval` knows a model's training shards. Names such as 00000.tar say little, so it has the first image too."""
    return {"train": list(map(base_name, shards)), "first": preview.samples[0].checksum if preview.samples else 0}


def _without_image(sample: TarSample) -> TarSample:
    return sample._replace(image=sample.image and replace(sample.image, content=b""))


def _estimate(shards: Sequence[str], sizes: list[int | None], samples_per_byte: float) -> int | None:
    if not any(map(is_url, shards)):
        return round(sum(map(os.path.getsize, shards)) * samples_per_byte)
    if None in sizes:
        return None
    return round(sum(filter(None, sizes)) / len(sizes) * len(shards) * samples_per_byte)


@dataclass(frozen=True)
class HoldOut:
    """A fraction of the samples of some shards. An image's bytes decide, so that its copies there stay together."""

    shards: frozenset[str] = frozenset()
    fraction: float = 0.0
    seed: int = 0

    @classmethod
    def of(cls, shards: Sequence[str], fraction: float, seed: int) -> "HoldOut":
        if not fraction:
            return cls()
        chosen = evenly_spaced(len(shards), max(_MIN_HELD_SHARDS, math.ceil(fraction * len(shards))))
        return cls(frozenset(shards[index] for index in chosen), fraction * len(shards) / len(chosen), seed)

    def holds(self, sample: TarSample) -> bool:
        return (
            sample.shard in self.shards and not sample.fault and unit_hash(self.seed, sample.checksum) < self.fraction
        )
