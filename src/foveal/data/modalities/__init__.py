"""The kinds of input. A modality knows how its inputs become tensors, which model reads those, and how to draw them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from foveal.config import TrainConfig, from_dict, overlay
from foveal.console import Console
from foveal.data import groups, seen, splits
from foveal.data.dataset import Dataset, Record
from foveal.data.evaluation import Evaluation
from foveal.data.job import Job, TrainingJob
from foveal.errors import ConfigError
from foveal.text import stem_of

if TYPE_CHECKING:
    from torch import Tensor, nn

    from foveal.storage.restoring import SavedFolder


class InputSet:
    """Some records as a model reads them: a split, or a part of the inputs to predict on."""

    records: Sequence[Record]
    labels: Any  # The names of the classes.
    targets: Any  # For each record, the index of its class or an array of them.

    def __len__(self) -> int:
        return len(self.records)

    def logits(
        self, model: nn.Module, part: slice = slice(None), advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[Tensor]:
        """`(records, classes)` on the CPU, a batch at a time and in order."""
        raise NotImplementedError


class Start(NamedTuple):
    """What a run begins with."""

    modality: Any
    model: Any
    new_head: bool = False
    new_adapter: bool = False
    earlier_probe: Any = None  # The head of --init, if that is a linear probe of the same classes.


class Modality:
    """The class methods serve before there is a model. An instance has a model's `preprocessing`."""

    name: ClassVar[str] = "tensors"
    noun: ClassVar[str] = "input"
    heads: ClassVar[tuple[str, ...]] = ()  # That its models can have: classify, segment.
    min_steps: ClassVar[int] = 1  # Between validations.
    load_options: ClassVar[tuple[str, ...]] = ()  # Those of `foveal.load` that `restore` takes.
    variable_length: ClassVar[bool] = False  # If so, `results` has the typical "length", for `example`.
    saves_settings: ClassVar[bool] = False  # Whether `restore` reads the settings, in config.json's "training".
    # Gives `foveal.export` its graphs: a function of the task and `length`, or the name of one in foveal.
    exporter: ClassVar[Any] = "exporters.graph:graphs"
    subject: ClassVar[str | None] = None  # What its models are "a model of", if not the plural of `noun`.
    reader_settings: ClassVar[tuple[str, ...]] = ()  # Those that flags may change for a saved model's data.
    file_per_input: ClassVar[bool] = True  # Otherwise --skip-unreadable has nothing to skip.

    def __init__(self, preprocessing: Any, config: TrainConfig) -> None:
        self.preprocessing, self.config = preprocessing, config

    # Data

    @classmethod
    def inherited(cls, init: SavedFolder, config: TrainConfig) -> dict[str, Any]:
        """The settings of --init that say what the data is, and so are needed before its layout is chosen."""
        return {}

    @classmethod
    def configure(cls, job: TrainingJob) -> TrainingJob:
        """Before any data is read: refuse wrong names, and add the settings that --init decides."""
        return job

    @classmethod
    def labelled(cls, data: Dataset, task: str | None, *, fixed: bool = False) -> tuple[Dataset, str]:
        """The task that the labels allow, and the records that have one for it. A trained model's is `fixed`."""
        return data, task or data.task or "classify"

    @classmethod
    def inspect(cls, data: Dataset, job: Job) -> Dataset:
        """Give each record its digest."""
        raise NotImplementedError

    @classmethod
    def with_groups(cls, data: Dataset, job: Job) -> Dataset:
        """Those of --group."""
        return groups.with_groups(data, job.config.group)

    @classmethod
    def duplicates(cls, records: Sequence[Record], *, related: bool = True) -> splits.Duplicates:
        """Near-copies, and if `related` also the parts of one recording. Those with one digest are always copies."""
        return splits.Duplicates({})

    @classmethod
    def grouping(cls, job: Job) -> splits.Grouping:
        related = not job.legacy and job.config.group != groups.NONE
        return splits.Grouping(partial(cls.duplicates, related=related), related, cls.recognise, job.earlier)

    @classmethod
    def sketches(cls, records: Sequence[Record]) -> seen.Sketches | None:
        return None

    @classmethod
    def index(cls, data: Dataset) -> seen.Index:
        """What `recognise` needs beside the digests. Of a large data set, a sample."""
        distinct = {record.digest: record for split in ("val", "train") for record in data.splits[split]}
        records = [distinct[digest] for digest in sorted(distinct)[: seen.MAX_SKETCHES]]
        if not (sketches := cls.sketches(records)):
            return {}
        return seen.sketch_index(sketches, cls.duplicates(records).group, set(data.digests("train")))

    @classmethod
    def recognise(cls, records: Sequence[Record], run: seen.Run) -> seen.Sides:
        """Which of these, or of their originals, a run has seen."""
        known = dict.fromkeys(run["val"], "val") | dict.fromkeys(run["train"], "train")
        found = {record.digest: known[record.digest] for record in records if record.digest in known}
        rest, index = list({x.digest: x for x in records if x.digest not in known}.values()), seen.unpack(run)
        sketches = cls.sketches(rest) if rest and "sketches" in index else None
        return found | (seen.find_originals(sketches, index) if sketches else {})

    @classmethod
    def split(cls, data: Dataset, job: Job) -> Dataset:
        return splits.with_validation(data, job.config, cls.noun, cls.grouping(job))

    @classmethod
    def fingerprint(cls, data: Dataset, names: Sequence[str]) -> str:
        return data.fingerprint(names, lambda record: (record.label, record.digest))

    def select(self, data: Dataset, evaluation: Evaluation, task: str | None) -> Dataset:
        """With the one split "all", of the records to score."""
        return evaluation.select(data, self.inspect, self.noun)

    # The model

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, classes: Sequence[str], head: str) -> Start:
        """Fit the preprocessing, settle the open settings and build a model whose `head` can classify or segment."""
        raise NotImplementedError

    @classmethod
    def restore(cls, saved: SavedFolder, **options: Any) -> tuple[Self, Any]:
        """With the saved model, on the CPU."""
        raise NotImplementedError

    @classmethod
    def from_model(cls, model: Any, image_size: Any) -> tuple[Self, Sequence[str] | None]:
        """For a model from Python, with the names of its classes if it knows them."""
        raise ConfigError(f"A model of {cls.name} cannot be saved by itself. Copy its folder instead.")

    def outline(self, model: Any) -> Any:
        """The layers that `restore` would build from the model's description."""
        return model

    def describe(self) -> dict[str, Any]:
        """Its entries of config.json."""
        return {"kind": self.name, "preprocessing": asdict(self.preprocessing)}

    def facts(self, model: Any, train: Any) -> dict[str, str]:
        """What it adds to the lines "Input", "Model" and "Training" of the terminal and the report."""
        return {}

    def results(self, train: Any) -> dict[str, Any]:
        """Its entries of scores.json."""
        return {}

    # Tensors

    def load(self, data: Dataset, split: str, labels: Sequence[str]) -> Any:
        """An `InputSet`, which decodes nothing yet. `labels` has every record's."""
        raise NotImplementedError

    def reading(self, changes: Mapping[str, Any] = {}) -> TrainConfig:
        """The settings with which data is read for this model."""
        return from_dict(TrainConfig, overlay({}, changes))

    def cache(self, sets: dict[str, Any], console: Console) -> None:
        """Keep decoded inputs in memory."""

    def batches(self, job: TrainingJob, data: Dataset, train: Any, model: Any) -> Any:
        """Augmented training batches. Each has `args` for the model, and `targets`."""
        raise NotImplementedError

    def scoring_steps(self, inputs: Any, batches: Any) -> float:
        """How many training steps take as long as scoring these."""
        return len(inputs) / batches.batch_size / 3

    def read_inputs(self, inputs: Any, skip_unreadable: bool, console: Console) -> Iterator[tuple[list[Any], Any]]:
        """What `predict` was given, as names and an `InputSet`, a part at a time."""
        raise NotImplementedError

    def seen(self, data: Dataset) -> dict[str, Any]:
        return data.seen()

    def example(self, model: Any, length: int) -> Tensor:
        """A batch of one input of this typical length, on which to measure the model's cost."""
        raise NotImplementedError

    # Pictures

    def draw(self, inputs: Any, index: int, *, enlarged: bool = False) -> Any:
        """A Pillow image or a text that shows what the model reads."""
        return inputs.records[index].name

    def draw_augmented(self, batches: Any, indices: Sequence[int]) -> list[Any]:
        return []

    def evidence(self, task: Any, source: Any, *, label: str | None = None) -> Any:
        """A picture of what speaks for a classifier's answer. With None, `explain` draws."""
        return None

    def explain(self, task: Any, source: Any) -> Any:
        raise NotImplementedError

    # On the command line

    def parse_inputs(self, words: Sequence[str]) -> list[Any]:
        """What `predict` and `explain` are given for the words after MODEL. Any keyword arguments are flags."""
        return list(words)

    @classmethod
    def figure_name(cls, source: Any, row: int) -> str:
        """How the files of `foveal explain` start. With the folder's name: cats/1.jpg, dogs/1.jpg."""
        return "-".join(stem_of(source))
