"""Classification on any modality."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.config import Optim
from foveal.console import Console
from foveal.data import splits
from foveal.data.dataset import Dataset
from foveal.data.evaluation import Evaluation
from foveal.data.job import TrainingJob
from foveal.data.modalities import InputSet, Modality
from foveal.errors import DatasetError, ModelError
from foveal.models.defocus.classifier import loss_terms
from foveal.models.precision import Outputs
from foveal.parallel import world
from foveal.registry import LAYOUTS
from foveal.tasks.base import Baseline, Metric, Outcome, Scores, from_one, headline_split
from foveal.tasks.classify import metrics, probe
from foveal.tasks.output import ClassTable
from foveal.tasks.probing import ProbedTask, evenly
from foveal.text import percent, printable

_MISTAKES, _EXAMPLES, _INSPECTED = 24, 12, 64
_MAX_PROBED = 1000  # Training inputs, for the probe of a model with no backbone.
_FEWEST_FOR_LOSS = 10  # Validation inputs. The loss on fewer is too much chance to prefer a model to the probe.


class BaseClassification(ProbedTask):
    name = annotations = head = "classify"
    softmax = True
    metric = Metric("mean_recall", "mean recall", ".1%")
    logged = "loss", "accuracy", "mean_recall"
    compared = Metric("accuracy", "accuracy", ".1%"), metric
    explains_label = True

    labels: list[str]  # The model's classes, then any that occur only outside training.
    probed: Mapping[str, probe.Features] = {}  # The linear probe's features of any splits, if they are at hand.
    refitted: Any = None  # The model, if its head was fitted again.

    @classmethod
    def split(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Dataset:
        data = modality.inspect(data, job)
        splits.require_training(data, modality.noun)
        splits.require_two_classes(data, data.counts("train"))
        notes = splits.notes_on_classes({split: data.counts(split) for split in data.splits}, modality.noun)
        return modality.split(data, job).noting(*notes)

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Self:
        task = super().create(job, data, modality)
        task.labels = task.splits["train"].labels
        task.trains = not (task.adapting and task.model.adapter.frozen)
        job.state.setdefault("by_accuracy", job.asked.get("input", {}).get("balance") is False)
        return task

    def facts(self) -> dict[str, str]:
        return super().facts() | ({} if self.trains else {"Training": "logistic regression on cached features"})

    def seen(self) -> dict[str, Any]:
        return self.modality.seen(self.data) | {"untrained": self.labels[len(self.classes) :]}

    def initialize(self) -> Baseline | None:
        """The probe's test score is taken now, while the backbone is surely as it came. It steers nothing."""
        if not self.adapting:
            return super().initialize()
        model, config, console = self.model, self.config, self.job.console
        linear = self.baseline_model() if self.trains else model
        lacking = {split: images for split, images in self.splits.items() if split not in self.probed}
        features = {**self.probed, **probe.extract(linear, lacking, "Features for the linear probe", console)}
        head = self._fit_head(features)
        if self.start.earlier_probe and not config.input.train_on_val:
            earlier = probe.Head.of(self.start.earlier_probe, features["train"])
            head = max(head, earlier, key=lambda x: self.rank(self._head_scores(x, features["val"])))
        head.install(linear)
        self.job.state["probe"] = scores = {x: self._head_scores(head, features[x]) for x in features if x != "train"}
        if not self.trains:
            return None
        console.say(f"Linear probe: validation mean recall {self.headline(scores['val'])}.")
        if self.start.new_head and config.adapt.start_from_probe:
            head.softened(features["train"]).install(model)
        self.modality.calibrate(self.start, self.splits["train"])
        return Baseline(linear, self.summary(scores["val"]), takes_ties=len(self.splits["val"]) < _FEWEST_FOR_LOSS)

    def baseline_model(self) -> Any:
        return self.model.probe() if self.adapting else self.model

    def sample_features(self, headless: Any) -> list[tuple[Tensor, Tensor]]:
        train = self.splits["train"]
        part, count = evenly(len(train), _MAX_PROBED)
        with self.job.console.counting("Features for the linear probe", count) as advance:
            features = list(train.logits(headless, part, advance))
        return [(torch.cat(features), train.targets[part])] if features else []

    def _fit_head(self, features: Mapping[str, probe.Features]) -> probe.Head:
        validation = set(map(id, self.splits["val"].records))
        apart = torch.tensor([id(record) not in validation for record in self.splits["train"].records])
        options: Any = {"num_classes": len(self.classes), "balance": bool(self.config.input.balance)}
        return probe.best_head(features, apart, lambda x: self.rank(self._head_scores(x, features["val"])), **options)

    def _head_scores(self, head: probe.Head, features: probe.Features) -> Any:
        return metrics.score(
            metrics.predictions_of(head(features.values).log_softmax(1), features.targets), self.labels
        )

    def closing_steps(self) -> float:
        refit = ("train", "val") if self.adapting and self.config.adapt.refit else ()
        return super().closing_steps() + sum(self.modality.scoring_steps(self.splits[x], self.batches) for x in refit)

    def loss(self, model: nn.Module, batch: Any, progress: float) -> dict[str, Tensor]:
        settings = self.config.optim
        if not getattr(self.model, "has_auxiliary", False):
            return {settings.loss: criterion(settings, model(*batch.args), batch.targets)}
        own, auxiliary = loss_terms(model(*batch.args, auxiliary=True), batch.targets, partial(criterion, settings))
        return {settings.loss: own, "auxiliary": auxiliary}

    def score(self, model: Any, inputs: InputSet, console: Console) -> Outcome:
        part, parts = world.current().part(len(inputs)), []
        with console.counting("Scoring", len(inputs)) as advance:
            targets = inputs.targets[part]
            for logits in inputs.logits(model, part, advance):
                parts.append(metrics.predictions_of(logits.log_softmax(1), targets[: len(logits)]))
                targets = targets[len(logits) :]
        predictions = metrics.gathered(parts)
        return Outcome(metrics.score(predictions, inputs.labels), predictions)

    def validate(self, model: Any) -> dict[str, float]:
        if self.adapting:
            probe.refresh_statistics(model, self.splits["train"])
        return super().validate(model)

    def rank(self, scores: Scores) -> tuple[float, ...]:
        """Accuracy rewards ignoring a rare class, so it counts only if the user has turned balancing off."""
        return scores["accuracy" if self.job.state["by_accuracy"] else "mean_recall"], -scores["loss"]

    def finalize(self, scores: Scores, baseline: Scores | None) -> tuple[Scores, Scores | None]:
        """The trained head has seen only windows and changing features. One that is fitted now sees whole frames."""
        if self.adapting and self.trains and self.config.adapt.refit:
            sets = {split: self.splits[split] for split in ("train", "val")}
            features = probe.extract(self.model, sets, "Fitting the head again", self.job.console)
            fitted = self.summary(self._head_scores(head := self._fit_head(features), features["val"]))
            if self.config.input.train_on_val or self.rank(fitted) > self.rank(scores):
                head.install(self.model)
                self.refitted, scores = self.model, fitted
                self.job.console.say(f"Head fitted again: validation mean recall {self.headline(scores)}.")
        return scores, baseline

    def sample_outputs(self, count: int) -> Outputs | None:
        val = self.splits["val"]
        return Outputs(torch.cat(list(val.logits(self.model, slice(0, len(val), -(-len(val) // count))))), True)

    def results(self, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
        adaptation = None
        if self.adapting:
            adaptation = self.model.adaptation(self.splits["val"].spread(_INSPECTED))
            adaptation |= {"refitted": self.refitted is self.model, "probe": self.job.state["probe"]}
        return super().results(outcomes) | {"adaptation": adaptation}

    def report(self, header: Any, outcomes: Mapping[str, Outcome], results: Mapping[str, Any]) -> str:
        from foveal.report.classification import Sample, classification_report

        split, train, draw = headline_split(outcomes), self.splits["train"], self.modality.draw
        shown, found = self.splits[split], outcomes[split].details

        def card(picture: Any, inputs: InputSet, index: int, *prediction: Any) -> Sample:
            return Sample(picture, self.data.relative(inputs.records[index]), inputs.records[index].label, *prediction)

        examples = metrics.one_of_each(train.targets, _EXAMPLES).tolist()
        augmented = self.modality.draw_augmented(self.batches, examples) if self.trains else []
        return classification_report(
            **header,
            noun=self.modality.noun,
            train_counts=self.data.counts("train"),
            adaptation=results["adaptation"],
            mistakes=[
                card(self.draw_mistake(shown, i), shown, i, self.labels[found.predicted[i]], float(found.confidence[i]))
                for i in metrics.worst_mistakes(found, _MISTAKES)
            ],
            inputs=[card(draw(train, i), train, i) for i in examples],
            augmented=[card(picture, train, i) for picture, i in zip(augmented, examples, strict=False)],
            **self.sections(outcomes),
        )

    def draw_mistake(self, inputs: Any, index: int) -> Any:
        return self.modality.draw(inputs, index, enlarged=True)

    def sections(self, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
        """More for the report."""
        return {}

    def predict(self, inputs: Any, *, top_k: int = 1, skip_unreadable: bool = False) -> Iterator[dict[str, Any]]:
        """Label files, folders, or inputs in memory: Pillow images, NumPy arrays, or texts and pairs of them.

        Each result has `input` (the path, or the place in `inputs`), `label` and `score`, which is the model's
        probability. With `top_k` above 1, `top` lists that many labels and scores. A text model reads a string as a
        text, and a `Path` as a file.
        """
        self._require_head()
        top_k = from_one(top_k, "top_k")
        for names, part in self.modality.read_inputs(inputs, skip_unreadable, Console()):
            yield from self.answers(names, part, top_k)

    def answers(self, names: Sequence[Any], inputs: InputSet, top_k: int = 1) -> list[dict[str, Any]]:
        logits = torch.cat(list(inputs.logits(self.model)))
        return self.ranked(names, logits.log_softmax(1).exp(), self.classes, top_k)

    def evaluate(self, evaluation: Evaluation) -> Mapping[str, Any]:
        data, labels = self.labelled(evaluation)
        return self.score(self.model, self.modality.load(data, "all", labels), evaluation.job.console).scores

    def labelled(self, evaluation: Evaluation) -> tuple[Dataset, list[str]]:
        """What is to be scored, and all its labels."""
        self._require_head()
        try:
            data = self.select(evaluation)
            return data, evaluation.labels(self.classes, data.classes, data.source)
        except DatasetError as error:
            if self.modality.name != "images" or not LAYOUTS["captions"].detect(evaluation.job.source):
                raise
            raise DatasetError(
                f"{printable(evaluation.job.source)} holds captions, and {self.origin} is a classifier. "
                "Give it labelled images."
            ) from error

    @classmethod
    def format_scores(cls, scores: Mapping[str, Any]) -> str:
        low, high = scores["accuracy_interval"]
        return (
            f"accuracy: {scores['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}, n = {scores['count']:,}); "
            f"mean recall {scores['mean_recall']:.1%}"
        )

    @classmethod
    def format_baseline(cls, run: Any, split: str) -> str | None:
        if not run.probe or run.baseline_saved:
            return None
        return "Linear probe:  {accuracy:.1%} on the same images; mean recall {mean_recall:.1%}".format(
            **run.probe[split]
        )

    @classmethod
    def class_table(cls, scores: Mapping[str, Any]) -> ClassTable:
        met = (x for x in scores["classes"] if x["count"] or x["precision"] is not None)
        rows = ((x["label"], f"{x['count']:,}", *map(percent, (x["recall"], x["precision"], x["f1"]))) for x in met)
        return ClassTable(("class", "count", "recall", "precision", "F1"), rows)

    def _require_head(self) -> None:
        if not self.classes or not getattr(self.model, "global_pool", True):
            raise ModelError(
                f"{self.origin} has no classifier head. Give it one with `foveal train DATA --init {self.origin}`."
            )


def criterion(settings: Optim, logits: Tensor, targets: Tensor) -> Tensor:
    logits, smoothing = logits.float(), settings.smoothing
    if settings.loss == "ce":
        return F.cross_entropy(logits, targets, label_smoothing=smoothing)
    if targets.ndim == 1:
        targets = F.one_hot(targets, logits.shape[1]).float()
    return F.binary_cross_entropy_with_logits(logits, targets * (1 - smoothing) + smoothing / logits.shape[1])
