"""One pass over the shards that are to be scored. It keeps each sample's label and place, and none of its image."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from foveal.data.io.images.members import Member
from foveal.data.labelled import Sample
from foveal.data.layouts.shards.archive import Record, read_shard
from foveal.data.layouts.shards.labels import Labels, Unusable
from foveal.data.layouts.shards.streams import Fetcher, shown
from foveal.data.modalities.images.survey import ImageFacts, examine_all
from foveal.errors import DatasetError
from foveal.parallel import world

_AT_ONCE = 64


class Listing(NamedTuple):
    samples: list[Sample]  # An image comes once for each of its captions.
    facts: dict[Path, ImageFacts]
    faults: dict[str, str]


def checked(stream: Iterable[Record], labels: Labels) -> Iterator[tuple[Record, list[str], ImageFacts | str]]:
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
    wanted: Callable[[Record], bool] = lambda _: True,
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
        listing.samples.extend(Sample(path, label) for label in own)
        listing.facts[path] = ImageFacts(*rest)
    return listing


def _row(index: int, record: Record, own: list[str], facts: ImageFacts) -> list[Any]:
    assert record.image
    return [index, record.image.name, record.image.offset, len(record.image.read()), own, *facts[:4]]


def with_copies_merged(samples: Iterable[Sample], facts: dict[Path, ImageFacts]) -> list[Sample]:
    """Captions go to the first image with the same pixels."""
    first: dict[str, Path] = {}
    return list(dict.fromkeys(Sample(first.setdefault(facts[s.path].digest, s.path), s.label) for s in samples))
