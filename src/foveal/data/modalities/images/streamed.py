"""Training batches from shards. Each is read, decoded and augmented by one reader of one process."""

import json
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.config import TrainConfig
from foveal.data.dataset import Record
from foveal.data.io.images.decoding import UnreadableImage
from foveal.data.job import TrainingJob
from foveal.data.layouts.shards.archive import TarSample
from foveal.data.layouts.shards.dataset import MAX_SKIPPED, ShardDataset, TrainingStream
from foveal.data.layouts.shards.index import inspect_samples
from foveal.data.layouts.shards.labels import Unusable, require_usable
from foveal.data.layouts.shards.order import Reader, Windows
from foveal.data.layouts.shards.preview import unit_hash
from foveal.data.modalities.images.augment import mix
from foveal.data.modalities.images.batches import TrainingBatches
from foveal.data.modalities.images.image_set import ImageSet
from foveal.errors import DatasetError
from foveal.parallel import world
from foveal.text import format_names, printable
from foveal.types import Batch


class Pairs(NamedTuple):
    """Images, each with one caption. Equal images have equal numbers, and so do equal texts."""

    inputs: Tensor
    images: Tensor
    texts: Tensor
    features: Tensor


class _Row(NamedTuple):
    image: Any
    number: int
    labels: list[str]


class _Made(NamedTuple):
    inputs: Tensor
    targets: Tensor  # Classes, or the numbers of the images.
    captions: list[str]
    skipped: list[str]
    place: str | None  # With a window's last batch. JSON, which the loader leaves as it is.


def _cycled(items: list[Any], count: int) -> list[Any]:
    return [items[index % len(items)] for index in range(count)]


class StreamedBatches(TrainingBatches):
    """A process has a reader for each worker that the run began with, and they take turns step by step.

    `images` are the few that are in memory. `saved` is written with the run's state, and has the readers' places.
    """

    def __init__(
        self, source: TrainingStream, images: ImageSet, config: TrainConfig, *, stride: int, saved: dict[str, Any]
    ) -> None:
        assert config.batch_size is not None
        options: Any = {"batch_size": config.batch_size, "balance": False, "seed": config.seed, "stride": stride}
        super().__init__(images, config.augment, **options)
        self.source, self.config, self.saved = source, config, saved
        # An estimate may differ between machines and resumed runs, and the schedule must not.
        count = saved.setdefault("count", min(world.current().all_gather(source.count)))
        self.steps_per_epoch = -(-count // self.batch_size)
        self.encode: Callable[[Sequence[str]], Tensor] | None = None
        self._index = {label: position for position, label in enumerate(source.classes)}
        self._windows: dict[int, Windows] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Workers that are spawned need neither the text encoder nor the images in memory."""
        return self.__dict__ | {"encode": None, "images": ImageSet([], [], self.images.preprocessing)}

    def starting_at(self, step: int, workers: int) -> Generator[Any, None, None]:
        everyone, places = world.current(), self.saved.get("places")
        if not places or len(places) != self.micro_batches.size:  # Other processes cannot take up the old places.
            passes = 1 + max(place[0] for own in places for place in own) if places else 0
            readers = min(everyone.all_gather(max(1, workers)))
            places = self.saved["places"] = [
                [Reader.start_of(passes)] * readers for _ in range(self.micro_batches.size)
            ]
        # The loader gives its workers steps in turn, so a reader stays with one if their number divides the readers'.
        readers = len(places[0])
        workers = max((n for n in range(1, workers + 1) if readers % n == 0), default=0)
        try:
            with closing(super().starting_at(step, workers)) as batches:
                for turn, made in enumerate(batches, step):
                    if made.place:  # At the same step in every process.
                        for own, place in zip(places, everyone.all_gather(made.place), strict=True):
                            own[turn % readers] = json.loads(place)
                    if self.config.skip_unreadable and everyone.all_max(torch.tensor(len(made.skipped))):
                        names = set(self.saved.get("skipped", ())).union(*everyone.all_gather(made.skipped))
                        self.saved["skipped"] = sorted(names)[:MAX_SKIPPED]
                    yield self._for_the_task(made)
        finally:
            while self._windows:
                self._windows.popitem()[1].reader.close()

    def _for_the_task(self, made: _Made) -> Batch | Pairs:
        if self.encode is None:
            return Batch(made.inputs, made.targets)
        texts = torch.tensor([int(unit_hash(text) * 2**48) for text in made.captions])
        return Pairs(made.inputs, made.targets, texts, self.encode(made.captions))

    def make(self, step: int) -> Any:
        records, place = self._windows_for(step).take()
        records = _cycled(records, len(self.micro_batches.rows(self.batch_size)))
        faults: dict[str, str] = {}
        try:
            rows = [_Row(record.image, record.checksum, self.source.labels.of(record)) for record in records]
            inputs = self._inputs(rows)
        except (Unusable, UnreadableImage):
            rows = self._usable(records, faults)
            inputs = self._inputs(rows)
        rest = list(faults), json.dumps(place) if place else None
        if self.source.labels.task == "match":
            turn = int(torch.randint(2**31, ()))
            captions = [row.labels[int(unit_hash(turn, row.number) * len(row.labels))] for row in rows]
            return _Made(inputs, torch.tensor([row.number for row in rows]), captions, *rest)
        batch = mix(Batch(inputs, torch.tensor(list(map(self._class_of, rows)))), self.settings, len(self._index))
        return _Made(batch.inputs, batch.targets, [], *rest)

    def _windows_for(self, step: int) -> Windows:
        deal, places = self.micro_batches, self.saved["places"][self.micro_batches.rank]
        turn, own = divmod(step, len(places))
        if own not in self._windows:
            number, source = deal.rank * len(places) + own, self.source
            where = {"reader": number, "readers": deal.size * len(places), "seed": self.seed}
            reader = Reader(source.shards, source.held, place=places[own], **where)
            length = -(-self.config.shards.shuffle * deal.size * self.settings.repeat // self.batch_size)
            length = min(length, -(-self.steps_per_epoch * self.settings.repeat // len(places)))  # Or a pass.
            rows = -(-len(deal.rows(self.batch_size)) // self.settings.repeat)
            self._windows[own] = Windows(reader, rows=rows, length=length, key=(self.seed, 3, number), turn=turn)
        return self._windows[own]

    def _inputs(self, rows: list[_Row]) -> Tensor:
        preprocessing = self.images.preprocessing
        images = ImageSet([Record(row.image) for row in rows], None, preprocessing)
        own = TrainingBatches(images, self.settings, batch_size=len(rows), balance=False, seed=0)
        own.window = self.window
        with self.holding(self.micro_batches.rows(self.batch_size)):
            return preprocessing.normalise(own.augmented(torch.arange(len(rows))))

    def _usable(self, records: list[TarSample], faults: dict[str, str]) -> list[_Row]:
        """The good ones, repeated to fill the batch. With none, one that is in memory stands in."""
        usable = inspect_samples(records, self.source.labels, faults)
        rows = [_Row(sample.image, sample.checksum, labels) for sample, labels, _ in usable]
        try:
            require_usable(faults, skip_unreadable=self.config.skip_unreadable)
        except DatasetError as error:
            raise DatasetError(f"{error} With that and --resume, this run goes on.") from None
        return _cycled(rows or [self._stand_in()], len(records))

    def _stand_in(self) -> _Row:
        sample = self.source.fallbacks[int(torch.randint(len(self.source.fallbacks), ()))]
        return _Row(sample.input, 0, [sample.label])

    def _class_of(self, row: _Row) -> int:
        if row.labels[0] not in self._index:
            raise DatasetError(
                f"{printable(row.image)} has the class {printable(row.labels[0])}, which is not among those that the "
                f"run began with: {format_names(self._index)}. Name every class in a file, one on each line, "
                "and train again "
                "with --shards.classes FILE and --overwrite."
            )
        return self._index[row.labels[0]]


def stream(job: TrainingJob, data: ShardDataset, sample: ImageSet, config: TrainConfig, stride: int) -> StreamedBatches:
    saved = job.state.setdefault("stream", {})
    if (processes := len(saved.get("places", ()))) not in (0, world.current().size):
        job.console.say(
            f"Note: The run had another number of processes ({processes}), so a new pass over the shards begins."
        )
    return StreamedBatches(data.stream, sample, config, stride=stride, saved=saved)
