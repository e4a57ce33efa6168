"""The index of some shards: each sample's label and place, and none of its image, from one pass over them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

from foveal.data.dataset import Record
from foveal.data.io.images.inspection import ImageStats, examine_all
from foveal.data.io.images.members import Member
from foveal.data.job import Job
from foveal.data.layouts.shards.archive import TarSample, read_shard
from foveal.data.layouts.shards.labels import Labels, Unusable
from foveal.data.layouts.shards.preview import HoldOut, Preview, preview_shards
from foveal.data.layouts.shards.streams import Fetcher, redacted
from foveal.errors import DatasetError

_AT_ONCE = 64


class ShardIndex(NamedTuple):
    records: list[Record]  # An image comes once for each of its captions.
    faults: dict[str, str]  # Why each sample of this name cannot be used.

    @property
    def images(self) -> int:
        return len({record.input for record in self.records})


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


def index_preview(job: Job, preview: Preview, labels: Labels, held: HoldOut) -> tuple[ShardIndex, list[str]]:
    """The training samples that are in memory, and the first label of every one in the preview."""
    index, seen = ShardIndex([], {}), []
    own = {at: sample for at, sample in enumerate(preview.samples) if not held.holds(sample)}
    kept = [sample for at, sample in own.items() if at in preview.kept]
    with job.console.counting("Checking images", len(kept)) as advance:
        for sample, texts, stats in inspect_samples(kept, labels, index.faults, advance):
            index.records.extend(_records(sample.image, texts, stats))
    for sample in own.values():
        try:
            seen.append(labels.of(sample)[0])
        except Unusable as error:
            index.faults[sample.name] = str(error)
    return index, seen


def index_shards(
    job: Job, title: str, shards: Sequence[str], labels: Labels, wanted: Callable[[TarSample], bool] | None
) -> ShardIndex:
    """Each of a run's processes reads some of the shards, and all get the whole index."""
    from foveal.parallel import world  # It loads torch, which detecting shards does not need.

    processes, rows, failure = world.current(), [], None
    index, fetcher = ShardIndex([], {}), job.resources.enter_context(closing(Fetcher()))
    faults: dict[str, str] = {}
    try:
        with job.console.counting(title, len(shards)) as advance:
            for shard in range(len(shards))[processes.part(len(shards))]:
                for sample, texts, stats in inspect_samples(filter(wanted, read_shard(shards[shard])), labels, faults):
                    image = cast(Member, sample.image)
                    rows.append([shard, image.name, image.offset, len(image.read()), texts, stats[:4], stats[5:]])
                advance(processes.size)
    except DatasetError as error:
        failure = str(error)
    names = list(map(redacted, shards))
    for their_failure, their_faults, their_rows in processes.all_gather([failure, faults, rows]):
        if their_failure:
            raise DatasetError(their_failure)
        index.faults.update(their_faults)
        for shard, name, offset, size, texts, before, after in their_rows:  # JSON has no place for a thumbnail.
            member = Member(names[shard], offset, name, partial(fetcher.read, shards[shard], offset, size))
            index.records.extend(_records(member, texts, ImageStats._make([*before, b"", *after])))
    return index


def _records(image: Member | None, labels: Iterable[str], stats: ImageStats) -> list[Record]:
    return [Record(image, label, digest=stats.digest, stats=stats) for label in labels]


def with_copies_merged(records: Iterable[Record]) -> list[Record]:
    """Captions go to the first image with the same pixels."""
    first: dict[str, Record] = {}
    return list(dict.fromkeys(first.setdefault(x.digest, x)._replace(label=x.label) for x in records))


def is_unlabelled(shards: list[str], labels: Labels) -> bool:
    """Published test sets often have no label, or -1 for each."""
    samples = preview_shards(shards, 20).samples
    unlabelled = all(texts == ["-1"] for texts in labels.readable(samples))
    return bool(samples) and unlabelled and not any(sample.fault for sample in samples)
