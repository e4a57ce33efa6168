"""One pass over the shards that are to be scored. It keeps each sample's label and place, and none of its image."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from foveal.data.dataset import Record
from foveal.data.io.images.inspection import ImageStats, examine_all
from foveal.data.io.images.members import Member
from foveal.data.layouts.shards.archive import TarSample, read_shard
from foveal.data.layouts.shards.labels import Labels, Unusable
from foveal.data.layouts.shards.streams import Fetcher, shown
from foveal.errors import DatasetError
from foveal.parallel import world

_AT_ONCE = 64


class Listing(NamedTuple):
    samples: list[Record]  # An image comes once for each of its captions.
    facts: dict[Path, ImageStats]
    faults: dict[str, str]

    def add(self, image: Path, labels: Iterable[str], stats: ImageStats) -> None:
        self.samples.extend(Record(image, label, digest=stats.digest, stats=stats) for label in labels)
        self.facts[image] = stats


def checked(stream: Iterable[TarSample], labels: Labels) -> Iterator[tuple[TarSample, list[str], ImageStats | str]]:
    """Each record with its labels, and the facts of its decoded image or else why it cannot be used."""
    stream = iter(stream)
    while some := list(islice(stream, _AT_ONCE)):
        examined = dict(examine_all([record.image.as_path() for record in some if record.image]))
        for record in some:
            try:
                own = labels.of(record)
            except Unusable as error:
                yield record, [], str(error)
            else:
                assert record.image
                yield record, own, examined[record.image.as_path()]


def list_shards(
    shards: Sequence[str],
    labels: Labels,
    fetcher: Fetcher,
    advance: Callable[[int], None],
    wanted: Callable[[TarSample], bool] = lambda _: True,
) -> Listing:
    """Each of a run's processes reads a share of the shards, and all get the whole list."""
    everyone, rows, failure = world.current(), [], None
    try:
        for index in range(len(shards))[everyone.part(len(shards))]:
            for record, own, facts in checked(filter(wanted, read_shard(shards[index])), labels):
                rows.append([record.name, facts] if isinstance(facts, str) else _row(index, record, own, facts))
            advance(everyone.size)
    except DatasetError as error:
        failure = str(error)
    if failure := next(filter(None, everyone.all_gather(failure)), None):
        raise DatasetError(failure)
    listing, names = Listing([], {}, {}), list(map(shown, shards))
    for row in chain(*everyone.all_gather(rows)):
        if len(row) == 2:
            listing.faults[row[0]] = row[1]
            continue
        index, name, offset, size, own, *rest = row
        path = Member(names[index], offset, name, partial(fetcher.read, shards[index], offset, size)).as_path()
        listing.add(path, own, ImageStats(*rest))
    return listing


def with_copies_merged(samples: Iterable[Record]) -> list[Record]:
    """Captions go to the first image with the same pixels."""
    first: dict[str, Record] = {}
    return list(dict.fromkeys(first.setdefault(x.digest, x)._replace(label=x.label) for x in samples))


def _row(index: int, record: TarSample, own: list[str], facts: ImageStats) -> list[Any]:
    assert record.image
    return [index, record.image.name, record.image.offset, len(record.image.read()), own, *facts[:4]]
