"""The order in which one reader meets the training samples. A few numbers say where it stands."""

from collections import deque
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from foveal.data.layouts.shards.archive import TarSample, read_shard
from foveal.data.layouts.shards.preview import HoldOut
from foveal.data.layouts.shards.streams import redacted
from foveal.errors import DatasetError

_OPEN = 4  # Shards that a reader draws from in turn.


class Piece(NamedTuple):
    """Of every run of as many samples as there are readers, those from `low` up to `high`."""

    shard: int
    low: int
    high: int


def pieces(shards: int, reader: int, readers: int) -> list[Piece]:
    """An equal stretch of the shards laid end to end. Only those at its two ends are shared with other readers."""
    first, last = reader * shards, (reader + 1) * shards
    own = range(first // readers, -(-last // readers))
    return [Piece(i, max(0, first - i * readers), min(readers, last - i * readers)) for i in own]


@dataclass
class _Open:
    piece: int
    offset: int = 0
    number: int = 0  # Of the next sample in its shard.
    samples: Generator[TarSample, None, None] | None = None


class Reader:
    """Samples without end. Each pass shuffles and divides the shards anew, and the readers meet each sample once.

    `place` is what `place()` gave. Each reader begins its next pass when it is ready, so none ever runs out.
    """

    def __init__(
        self, shards: Sequence[str], held: HoldOut, *, reader: int, readers: int, seed: int, place: Sequence[Any]
    ) -> None:
        self._shards, self._held, self._reader, self._readers, self._seed = shards, held, reader, readers, seed
        self._start_pass(place[0])
        self._begun, self._open = place[1], deque(_Open(*numbers) for numbers in place[2])

    @staticmethod
    def start_of(passes: int) -> list[Any]:
        return [passes, 0, []]

    def place(self) -> list[Any]:
        return [self._passes, self._begun, [[x.piece, x.offset, x.number] for x in self._open]]

    def take(self, count: int) -> list[TarSample]:
        taken: list[TarSample] = []
        last_yielding = self._passes
        while len(taken) < count:
            while len(self._open) < _OPEN and self._begun < len(self._pieces):
                self._open.append(_Open(self._begun))
                self._begun += 1
            if not self._open:
                self._start_pass(self._passes + 1)
                if self._passes - last_yielding > 100 * self._readers:
                    raise DatasetError(
                        f"Nothing is left to train on in {redacted(self._shards[0])}. Restore the shards."
                    )
            elif sample := self._next(self._open.popleft()):
                taken.append(sample)
                last_yielding = self._passes
        return taken

    def close(self) -> None:
        for shard in self._open:
            if shard.samples:
                shard.samples.close()

    def _start_pass(self, passes: int) -> None:
        order = np.random.default_rng([self._seed, 2, passes]).permutation(len(self._shards))
        own = pieces(len(order), self._reader, self._readers)
        self._passes, self._begun = passes, 0
        self._pieces = [piece._replace(shard=int(order[piece.shard])) for piece in own]

    def _next(self, shard: _Open) -> TarSample | None:
        """A shard that has more goes to the back of the queue."""
        piece = self._pieces[shard.piece]

        def own() -> bool:
            return piece.low <= (shard.number + self._passes) % self._readers < piece.high

        shard.samples = shard.samples or read_shard(self._shards[piece.shard], shard.offset, own)
        for sample in shard.samples:
            wanted = bool(sample.fault) or (own() and not self._held.holds(sample))
            shard.number += 1
            if sample.end is None:
                shard.samples.close()
                return sample if wanted else None
            if wanted:
                shard.offset = sample.end
                self._open.append(shard)
                return sample
        return None


class Windows:
    """A reader's samples, shuffled within windows of `length` batches. The next window fills as this one empties.

    A window depends only on its number and on where the reader stood at its start, so it can be read again. `turn`
    counts the batches that have been taken, and the reader must stand at the start of that one's window.
    """

    def __init__(self, reader: Reader, *, rows: int, length: int, key: Sequence[int], turn: int) -> None:
        self.reader, self._rows, self._length, self._key = reader, rows, length, key
        self._turn = turn - turn % length
        self._filling = reader.take(rows * length)
        self._turn_over()
        while self._turn < turn:
            self.take()

    def take(self) -> tuple[list[TarSample], list[Any] | None]:
        """A batch, and with a window's last, the place where the next window began."""
        batch, place = [self._emptying.pop() for _ in range(self._rows)], self._place
        self._filling += self.reader.take(self._rows)
        self._turn += 1
        if self._emptying:
            return batch, None
        self._turn_over()
        return batch, place

    def _turn_over(self) -> None:
        order = np.random.default_rng([*self._key, self._turn // self._length]).permutation(len(self._filling))
        self._emptying: list[TarSample] = [self._filling[index] for index in order]
        self._filling, self._place = [], self.reader.place()
