"""A task: its head, loss, metrics, baseline, predictions and report. It knows nothing of saving or resuming."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor, nn

from foveal.config import TrainConfig, checked
from foveal.console import Console
from foveal.data.dataset import Dataset, Record
from foveal.data.evaluation import Evaluation
from foveal.data.io.encodings import Conventions
from foveal.data.job import TrainingJob
from foveal.data.layouts import Layout
from foveal.data.modalities import Modality, Start
from foveal.errors import ConfigError, ModelError
from foveal.models.base import count_parameters, evaluating
from foveal.models.precision import Outputs
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.nn.packing import Packing
from foveal.storage.folder import BASELINE_OF
from foveal.tasks.choosing import layout_for
from foveal.tasks.output import ClassTable, Predictions, Result
from foveal.text import counted, figure, format_names, plural

if TYPE_CHECKING:
    from foveal.storage.restoring import SavedFolder

Numbers = TypeVar("Numbers", Tensor, np.ndarray)
Scores = Mapping[str, float]


class Metric(NamedTuple):
    """One of a task's scores, and how it is shown."""

    key: str
    name: str
    style: str = ""  # As `format` takes it. By default, four digits.
    higher_is_better: bool = True

    def show(self, value: float) -> str:
        return format(value, self.style) if self.style else figure(value)


class Outcome(NamedTuple):
    """A model's results on one split."""

    scores: Any  # As `eval` gives them.
    details: Any = None  # What else the report shows.


class Baseline(NamedTuple):
    """The cheap model that is saved in place of the trained one, if it validates better."""

    model: Any
    scores: Scores
    takes_ties: bool = False  # Otherwise the loss decides between equal scores.


class Task:
    """A model with its modality and classes. `create` makes one for a run, and `restore` from a model folder."""

    name: ClassVar[str]
    annotations: ClassVar[str]  # It reads the layouts of this task, which is usually itself.
    head: ClassVar[str | None] = None  # classify or segment, for a task on any modality that can build such a model.
    modalities: ClassVar[tuple[str, ...]] = ("images",)  # Or else it takes these.
    metric: ClassVar[Metric]  # The validation score by which models are chosen.
    compared: ClassVar[tuple[Metric, ...]] = ()  # The columns of `compare`, if not `metric` alone.
    logged: ClassVar[tuple[str, ...]] = ()  # The scores that each validation records, if more than the metric.
    baseline_name: ClassVar[str] = "the baseline"
    loss_starts_high: ClassVar[bool] = True  # So that its doubling shows a run that went badly.
    load_options: ClassVar[tuple[str, ...] | None] = None  # Of `foveal.load`, if not the modality's.
    exporter: ClassVar[Any] = None  # As `Modality.exporter`, if the modality's does not serve.
    softmax: ClassVar[bool] = False  # Whether the softmax of its model's outputs gives the classes' probabilities.
    has_context: ClassVar[bool] = False  # Whether its folder holds training data, from `context`.
    methods: ClassVar[tuple[str, ...]] = ()  # Its predictor has these too.
    subject: ClassVar[str | None] = None  # What its models are "a model of", if the modality does not say enough.
    explains_label: ClassVar[bool] = False  # Whether `foveal explain` also says which label was predicted.

    origin: Any = "memory"  # For messages: where the model was loaded from.
    identity: str | None = None  # Of the weights that were there.
    options: Mapping[str, Any] = {}  # Those that `foveal.load` was given.
    conventions = Conventions()  # With which a saved model's files are read.
    trains = True  # False if the baseline is all that was asked for.
    adapting = False  # Whether the run starts from a model that already works, to which it can go back.
    closing_seconds = 0.0  # That the final scores need, beyond `closing_steps`.

    # In a run:
    job: TrainingJob
    data: Dataset
    splits: dict[str, Any]  # What `score` takes.
    batches: Any
    start: Start

    def __init__(self, model: Any, modality: Any, classes: Sequence[str] = ()) -> None:
        self.model, self.modality, self.classes = model, modality, list(classes)
        self.packing = Packing(model)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The model as it predicts: in evaluation mode, and from packed weights that follow any change to it."""
        if self.packing.model is not self.model:
            self.packing = Packing(self.model, self.packing.precision)
        with evaluating(self.model):
            self.packing.refresh()
            with self.packing.running():
                yield

    @property
    def config(self) -> TrainConfig:
        return self.modality.config

    @config.setter
    def config(self, config: TrainConfig) -> None:
        self.modality.config = config

    # Getting ready, in the order in which `fit` calls them

    @classmethod
    def on(cls, modality: type[Modality]) -> type[Task]:
        """The class that does this task on such inputs."""
        return cls

    @classmethod
    def configure(cls, job: TrainingJob, modality: type[Modality]) -> TrainingJob:
        """Before any data is read: refuse wrong settings."""
        return modality.configure(job)

    @classmethod
    def split(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Dataset:
        """Inspect the data, and give it a validation split."""
        return modality.split(modality.inspect(data, job), job)

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Self:
        """With every setting decided, and with `job`, `data` and `splits`. `fit` loads a resumed run's weights."""
        outputs, labels = cls.outputs(data), list(dict.fromkeys([*data.counts("train"), *data.classes]))
        start = modality.create(job, data, outputs, "classify")
        task = cls(start.model, start.modality, outputs)
        task.start, task.adapting = start, isinstance(start.model, AdaptedModel)
        return task.bind(job, data, {split: task.modality.load(data, split, labels) for split in data.splits})

    @classmethod
    def outputs(cls, data: Dataset) -> list[str]:
        """The names of the head's outputs, which become `classes`."""
        return list(data.class_counts("train"))

    @classmethod
    def initial(cls, job: TrainingJob, modality: type[Modality]) -> tuple[TrainingJob, Self | None]:
        """The task in --init. If that is a saved baseline there is none, and the default model is the one it beat."""
        init = cls.restore(job.init, modality) if job.init else None
        if job.init and BASELINE_OF in job.init.config:
            with job.init.reading():
                beaten = checked(job.init.config[BASELINE_OF], str, BASELINE_OF)
            return replace(job, config=replace(job.config, model=job.config.model or beaten)), None
        return job, init

    def bind(self, job: TrainingJob, data: Dataset, splits: dict[str, Any]) -> Self:
        self.job, self.data, self.splits = job, data, splits
        return self

    def fingerprint(self, *splits: str) -> str:
        return self.modality.fingerprint(self.data, splits)

    def facts(self) -> dict[str, str]:
        """What was chosen, in words for the terminal and the report."""
        own = self.modality.facts(self.model, self.splits["train"])
        return {
            "Data": (
                f"{self.classes_in_words()} in {self.data.layout}; {plural(self.modality.noun)}: {self.data.sizes()}"
            ),
            "Classes": format_names(self.classes, 12),
            **own,
            "Model": self.model_in_words(own.get("Model")),
            "Training": self.schedule_in_words(own.get("Training")),
        }

    def classes_in_words(self) -> str:
        return counted(len(self.classes), "class")

    def model_in_words(self, *details: str | None) -> str:
        config, total, trained = self.config, count_parameters(self.model), count_parameters(self.model, trained=True)
        start = f"from {config.init}" if config.init else f"on {config.backbone}" if config.backbone else "from scratch"
        size = f"{total:,} parameters" if trained == total else f"{trained:,} of {total:,} parameters trained"
        return ", ".join(filter(None, [f"{config.model} {start}", size, *details]))

    def schedule_in_words(self, *details: str | None, batches: str | None = None) -> str:
        config = self.config
        length = f"{config.minutes:g} min in all" if config.minutes else counted(config.epochs or 0, "epoch")
        parts = [length, f"batches of {batches or config.batch_size}"]
        parts += ["classes drawn equally often"] * bool(config.input.balance)
        return ", ".join(filter(None, [*parts, *details, f"{config.optim.name} at {config.lr:g}", self.job.hardware]))

    def setup(self) -> None:
        """Fill the caches, and make `batches`."""
        self.modality.cache(self.splits, self.job.console)
        self.batches = self.modality.batches(self.job, self.data, self.splits["train"], self.model)

    def initialize(self) -> Baseline | None:
        """In a new run: fit the baseline, and give the model any first values that come from the data."""
        if self.adapting:
            self.modality.calibrate(self.start, self.splits["train"])
        return None

    def describe(self, model: Any) -> dict[str, Any]:
        """The entries of config.json from which `restore` builds the task with this model: its own, or the baseline."""
        return {"model": model.describe(), **self.modality.describe(), "classes": self.classes}

    def seen(self) -> dict[str, Any] | None:
        """What `eval` needs in order to know this data again."""
        return self.modality.seen(self.data)

    def held_out(self) -> dict[str, list[Record]]:
        """What is scored."""
        return {split: records for split, records in self.data.splits.items() if split != "train"}

    def trained_earlier(self) -> dict[str, tuple[int, int]]:
        """Of each split that is scored, how many inputs --init was trained on, and how many it has."""
        marked = {split: self.modality.grouping(self.job).marked(own) for split, own in self.held_out().items()}
        return {split: (sum(x.seen == "train" for x in own), len(own)) for split, own in marked.items()}

    def context(self) -> dict[str, Tensor] | None:
        """Data that the model needs in order to predict."""
        return None

    # Training

    @property
    def min_steps(self) -> int:
        """Between validations."""
        return self.modality.min_steps

    def closing_steps(self) -> float:
        """How many training steps take as long as the last validation and the final scores."""
        scored = (self.splits[split] for split in ("val", "val", "test") if split in self.splits)
        return sum(self.modality.scoring_steps(inputs, self.batches) for inputs in scored)

    def loss(self, model: nn.Module, batch: Any, progress: float) -> dict[str, Tensor]:
        """Named terms, each a mean over the batch, which the loop adds up. `progress` runs from 0 to 1."""
        raise NotImplementedError

    def score(self, model: Any, inputs: Any, console: Console) -> Outcome:
        """Among several processes, each takes a part, and all get the outcome of the whole."""
        raise NotImplementedError

    def validate(self, model: Any) -> dict[str, float]:
        return self.summary(self.score(model, self.splits["val"], Console(quiet=True)).scores)

    def summary(self, scores: Mapping[str, Any]) -> dict[str, float]:
        return {key: scores[key] for key in self.logged or [self.metric.key]}

    def rank(self, scores: Scores) -> tuple[float, ...]:
        """Of two models, the one with the greater rank is kept. Small splits often tie, and then the loss decides."""
        return scores[self.metric.key] * (1 if self.metric.higher_is_better else -1), -scores.get("loss", 0.0)

    def replaces(self, latest: Scores, best: Scores) -> bool:
        """Whether the latest epoch is kept in place of the best so far."""
        return self.rank(latest) > self.rank(best)

    def rank_against_baseline(self, scores: Scores) -> tuple[float, ...]:
        """A baseline with nothing pretrained in it must win on the metric itself: in a tie the trained model stays."""
        return self.rank(scores)[: None if self.adapting else 1]

    @property
    def deciding(self) -> Metric | None:
        """The score by which the baseline competes, if that is not `metric`."""
        return None

    def headline(self, scores: Scores) -> str:
        return self.metric.show(scores[self.metric.key])

    # After training

    def finalize(self, scores: Scores, baseline: Scores | None) -> tuple[Scores, Scores | None]:
        """Improve the model, which has its best weights. Returns the scores by which it and the baseline compete."""
        return scores, baseline

    def baseline_model(self) -> Any:
        """With weights that are yet to be fitted or loaded."""
        raise NotImplementedError

    def sample_outputs(self, count: int) -> Outputs | None:
        """Of at most so many validation inputs, from no cache, to check lower precisions on. None keeps float32."""
        return None

    def calibrate(self) -> None:
        """Fit the winner's thresholds or intervals to the validation data."""

    def cross_validate(self, others: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """With --folds, after `calibrate`: the validation scores of the other folds, from the scores.json of each."""
        return [fold["scores"]["val"] for fold in others]

    def results(self, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
        """Its entries of scores.json. "caution" is shown to the user, and "outdone" after it or the baseline's."""
        return self.modality.results(self.splits["train"])

    def files(self) -> dict[str, bytes]:
        """Any more for the model folder, by name."""
        return {}

    def report(self, header: Any, outcomes: Mapping[str, Outcome], results: Mapping[str, Any]) -> str:
        """An HTML page. `header` is a `foveal.report.page.Header`."""
        from foveal.report.page import plain_report

        return plain_report(header, self.metric.key, self.metric.name, self.headline)

    # A saved model

    @classmethod
    def restore(cls, saved: SavedFolder, modality: type[Modality], **options: Any) -> Self:
        """`options` has "device", and those of `load_options` that were given. The model may stay on the CPU.

        With the option "blank" it is only measured, so pretrained parts need not be read.
        """
        own, model = modality.restore(saved, **options)
        return cls(model, own, saved.names("classes"))

    @classmethod
    def from_model(cls, model: Any, modality: type[Modality], classes: Sequence[str] | None, image_size: Any) -> Self:
        """Around a model from Python. The last arguments are those of `foveal.save`."""
        own, known = modality.from_model(model, image_size)
        return cls(model, own, class_names(known if classes is None else classes, model.num_classes))

    def places(self) -> dict[str, Any]:
        """Where its pretrained parts were read from, by role, if that may not be where its folder says."""
        return dict(self.options)

    def export_facts(self) -> dict[str, Any]:
        """What an export's description needs, beside the logits, for the answers that `predict` gives."""
        return {}

    def outline(self) -> Any:
        """The layers that `restore` would build from the description, for which nothing is read or downloaded."""
        return self.modality.outline(self.model)

    def predict(self, inputs: Any) -> Iterable[dict[str, Any]]:
        """Results as they come. Any options are keyword arguments."""
        raise NotImplementedError

    def evaluate(self, evaluation: Evaluation) -> Mapping[str, Any]:
        """The scores of `evaluation.job.source`. Any options are keyword arguments."""
        data = self.select(evaluation)
        return self.score(self.model, self.modality.load(data, "all", data.classes), evaluation.job.console).scores

    def explain(self, *source: Any, **options: Any) -> Any:
        return self.modality.explain(self, *source, **options)

    def inference(self, length: int) -> Callable[[], object]:
        """One use of the model, on an input of this typical length, for measuring its cost."""
        return partial(self.model, self.modality.example(self.model, length))

    def layout(self, evaluation: Evaluation) -> Layout:
        return layout_for(evaluation.job.path, self.modality.name, self.annotations)

    def select(self, evaluation: Evaluation, data: Dataset | None = None) -> Dataset:
        """With the one split "all", of the records to score."""
        layout = self.layout(evaluation)
        if layout.select and data is None:
            return layout.select(evaluation, self.classes or None)
        return self.modality.select(data or layout.read(evaluation.job), evaluation, self.head)

    def finite(self, answers: Numbers) -> Numbers:
        """The best of some NaNs would pass for an answer."""
        if (answers != answers).any():
            raise ModelError(
                f"The model in {self.origin} answers with NaN. Either an input lies far outside the range of its "
                "training data, or its config.json or weights were changed: restore them from a copy."
            )
        return answers

    def ranked(self, names: Sequence[Any], scores: Tensor, labels: Sequence[str], top_k: int) -> list[dict[str, Any]]:
        best, results = self.finite(scores).topk(min(top_k, len(labels))), []
        for name, values, indices in zip(names, best.values.tolist(), best.indices.tolist(), strict=True):
            top = [{"label": labels[i], "score": round(value, 6)} for i, value in zip(indices, values, strict=True)]
            results.append({"input": name, **top[0], **({"top": top} if top_k > 1 else {})})
        return results

    # On the command line

    @classmethod
    def metric_of(cls, scores: Mapping[str, Any]) -> Metric:
        """That of the model which had these scores."""
        return cls.metric

    @classmethod
    def format_scores(cls, scores: Mapping[str, Any]) -> str:
        """The result of `train` and `eval`. It follows the name of the split, as in "Test accuracy: ..."."""
        return f"{cls.metric.name}: {cls.metric.show(scores[cls.metric.key])}"

    @classmethod
    def format_baseline(cls, run: Any, split: str) -> str | None:
        """The line that follows it after training. `run` is what `foveal.train` returned."""
        return None

    @classmethod
    def class_table(cls, scores: Mapping[str, Any]) -> ClassTable | None:
        return None

    def predictions(self, inputs: Any, **options: Any) -> Predictions:
        """For `foveal predict`, whose flags are the keyword arguments of this method and of `predict`."""

        def results() -> Iterable[Result]:
            for result in self.predict(inputs, **options):
                yield {key: x.tolist() if hasattr(x, "tolist") else x for key, x in result.items()}

        return Predictions(results())


def headline_split(scores: Mapping[str, object]) -> str:
    return "test" if "test" in scores else "val"


def class_names(classes: Sequence[str] | None, count: int) -> list[str]:
    names = [str(name) for name in (range(count) if classes is None else classes)]
    if len(set(names)) != len(names) or len(names) != count:
        raise ConfigError(f"The model needs {count} different class names; got {len(set(names))}.")
    return names


def refuse_image_options(*options: object) -> None:
    if any(option is not None for option in options):
        raise ConfigError("classes and image_size are for an image classifier. Leave them out.")


def from_one(value: Any, name: str) -> int:
    if (number := checked(value, int, name)) < 1:
        raise ConfigError(f"{name} must be at least 1; got {value}.")
    return int(number)
