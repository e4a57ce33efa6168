"""One pass over the shards that are to be scored. It keeps each sample's label and place, and none of its image."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

from foveal.data.dataset import Record
from foveal.data.io.images.inspection import ImageStats, examine_all
from foveal.data.io.images.members import Member
from foveal.data.layouts.shards.archive import TarSample, read_shard
from foveal.data.layouts.shards.labels import Labels, Unusable
from foveal.data.layouts.shards.preview import preview_shards
from foveal.data.layouts.shards.streams import Fetcher, redacted
from foveal.errors import DatasetError

_AT_ONCE = 64


@dataclass
class ShardListing:
    records: list[Record] = field(default_factory=list)  # An image comes once for each of its captions.
    faults: dict[str, str] = field(default_factory=dict)  # Why each sample of this name cannot be used.

    @property
    def images(self) -> int:
        return len({record.input for record in self.records})

    def add(self, image: Member | None, labels: Iterable[str], stats: ImageStats) -> None:
        self.records.extend(Record(image, label, digest=stats.digest, stats=stats) for label in labels)


def inspect_samples(
    samples: Iterable[TarSample], labels: Labels, faults: dict[str, str], advance: Callable[[], None] = lambda: None
) -> Iterator[tuple[TarSample, list[str], ImageStats]]:
    """Each usable sample with its labels and the statistics of its decoded image. The others are added to `faults`."""
    samples = iter(samples)
    while batch := list(islice(samples, _AT_ONCE)):
        examined: dict[Any, Any] = dict(examine_all([sample.image.as_path() for sample in batch if sample.image]))
        for sample in batch:
            advance()
            try:
                texts = labels.of(sample)
                if isinstance(stats := examined[sample.image], str):
                    raise Unusable(stats)
            except Unusable as error:
                faults[sample.name] = str(error)
            else:
                yield sample, texts, stats


def list_shards(
    shards: Sequence[str],
    labels: Labels,
    fetcher: Fetcher,
    advance: Callable[[int], None],
    wanted: Callable[[TarSample], bool] | None,
) -> ShardListing:
    """Each of a run's processes reads some of the shards, and all get the whole list."""
    from foveal.parallel import world  # It loads torch, which detecting shards does not need.

    processes, rows, failure = world.current(), [], None
    faults: dict[str, str] = {}
    try:
        for index in range(len(shards))[processes.part(len(shards))]:
            for sample, texts, stats in inspect_samples(filter(wanted, read_shard(shards[index])), labels, faults):
                assert sample.image
                numbers = *stats[:4], stats.deep, stats.bands
                rows.append([index, sample.image.name, sample.image.offset, len(sample.image.read()), texts, numbers])
            advance(processes.size)
    except DatasetError as error:
        failure = str(error)
    listing, names = ShardListing(), list(map(redacted, shards))
    for their_failure, their_faults, their_rows in processes.all_gather([failure, faults, rows]):
        if their_failure:
            raise DatasetError(their_failure)
        listing.faults |= their_faults
        for index, name, offset, size, texts, numbers in their_rows:
            image = Member(names[index], offset, name, partial(fetcher.read, shards[index], offset, size))
            listing.add(image, texts, ImageStats(*numbers[:4])._replace(deep=numbers[4], bands=numbers[5]))
    return listing


def with_copies_merged(records: Iterable[Record]) -> list[Record]:
    """Captions go to the first image with the same pixels."""
    first: dict[str, Record] = {}
    return list(dict.fromkeys(first.setdefault(x.digest, x)._replace(label=x.label) for x in records))


def is_unlabelled(shards: list[str], labels: Labels) -> bool:
    """Published test sets often have no label, or -1 for each."""
    samples = preview_shards(shards, 20).samples
    unlabelled = all(texts == ["-1"] for texts in labels.readable(samples))
    return bool(samples) and unlabelled and not any(sample.fault for sample in samples)
