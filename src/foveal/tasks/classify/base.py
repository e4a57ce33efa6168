"""Training a classifier on any modality."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.config import Optim, overlay
from foveal.config.resolve import shown
from foveal.console import Console
from foveal.data import label_sets, splits
from foveal.data.dataset import Dataset, names_in
from foveal.data.items import check_classes
from foveal.data.job import TrainingJob
from foveal.data.modalities import Modality
from foveal.data.modalities.images.views import Views
from foveal.errors import ConfigError
from foveal.models.defocus.classifier import loss_terms
from foveal.models.last_layer import rescale
from foveal.models.precision import FEWEST_DECISIONS, Outputs, packing_for
from foveal.tasks.base import Baseline, Outcome, Scores, headline_split
from foveal.tasks.classify import metrics, probe
from foveal.tasks.classify.answering import marks_of, saved_rule
from foveal.tasks.classify.decisions import Rule
from foveal.tasks.classify.finishing import MAX_DESCRIBED, Finishing
from foveal.tasks.probing import evenly
from foveal.text import counted, format_names, printable

_INSPECTED = 64
_MAX_PROBED = 1000  # Training inputs, for the probe of a model with no backbone.
_FEWEST_FOR_LOSS = 10  # Validation inputs. The loss on fewer is too much chance to prefer a model to the probe.


class BaseClassification(Finishing):
    probed: Mapping[str, probe.Features] = {}  # The linear probe's features of any splits, if they are at hand.
    refitted: Any = None  # The model, if its head was fitted again.
    extracted: Mapping[str, Tensor] = {}  # The training split's features: the "probe"'s, and the "trained" model's.

    @classmethod
    def split(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Dataset:
        asked, rule, known = job.config.multi_label, *_rule_of_init(job)
        if not job.resumed:
            is_continued = rule.multi_label and set(data.classes) <= set(known)
            job.state["multi_label"] = (is_continued or label_sets.has_sets(data)) if asked is None else asked
            job.state["whole_labels"] = sorted(set(known) & set(data.classes)) if rule.multi_label else []
        if several := job.state.get("multi_label"):
            data = label_sets.as_sets(data, job.state["whole_labels"])
        data = modality.inspect(data, job)
        splits.require_training(data, modality.noun)
        if not several:
            splits.require_two_classes(data, data.counts("train"))
            notes = splits.notes_on_classes({split: data.counts(split) for split in data.splits}, modality.noun)
            return modality.split(data, job).noting(*notes)
        counts = {split: data.class_counts(split) for split in data.splits}
        splits.require_two_classes(data, counts["train"])
        check_classes(printable(data.source), len(counts["train"]), each=True)
        notes = splits.notes_on_labels(sorted(set().union(*counts.values())))
        if unknown := sorted(set().union(*counts.values()) - counts["train"].keys()):
            notes.append(f"These classes are not in the training split, and are not scored: {format_names(unknown)}.")
        if asked is None:
            example = " and ".join(names_in(max(data.classes, key=lambda label: ";" in label))[:3])
            notes.append(f"An input may have several classes, such as {example}. If not, add --multi-label false.")
        return label_sets.split_by_rarest(data, lambda own: modality.split(own, job)).noting(*notes)

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Self:
        task = super().create(with_own_defaults(job, data), data, modality)
        task.trains = not (task.adapting and task.model.adapter.frozen)
        if job.init and job.init.config.get("classes") == task.classes:
            task._forget_shares(_rule_of_init(job)[0])
        return task

    def _forget_shares(self, rule: Rule) -> None:
        """Its head goes on training with the classes drawn equally often, and is calibrated again afterwards."""
        own = None if self.start.new_head else self.last_layer()
        for layer in filter(None, (self.start.earlier_probe, own and own[1])):
            rescale(layer, 1.0, -torch.tensor(rule.offsets or 0.0))

    def bind(self, job: TrainingJob, data: Dataset, splits: dict[str, Any]) -> Self:
        super().bind(job, data, splits).follow(Rule(data.multi_label))
        job.state.setdefault("by_accuracy", job.asked.get("input", {}).get("balance") is False)
        rule, known = _rule_of_init(job)
        if rule.thresholded and known == self.classes and not (self.config.recall or self.config.input.train_on_val):
            self.config = replace(self.config, recall=tuple(f"{known[i]}={rule.recalls[i]}" for i in rule.thresholded))
            self.data = data.noting(f"As for --init's model, --recall is {shown(self.config.recall)}.")
        self.recalls()  # So that a wrong name is refused before any work.
        return self

    def facts(self) -> dict[str, str]:
        views = f" of each image and {counted(count, 'view')} of it" if (count := self.config.adapt.views) else ""
        facts = super().facts() | (
            {} if self.trains else {"Training": f"logistic regression on cached features{views}"}
        )
        return facts | ({"Backbone": self.job.state["backbones"]} if "backbones" in self.job.state else {})

    def classes_in_words(self) -> str:
        return super().classes_in_words() + ", several to an input," * self.rule.multi_label

    def seen(self) -> dict[str, Any]:
        names = dict.fromkeys(name for split in self.data.splits for name in self.data.class_counts(split))
        return self.modality.seen(self.data) | {"untrained": sorted(names.keys() - set(self.classes))}

    def initialize(self) -> Baseline | None:
        """The probe's test score is taken now, while the backbone is surely as it came. It steers nothing."""
        if not self.adapting:
            return super().initialize()
        model, config, console = self.model, self.config, self.job.console
        linear = self.baseline_model() if self.trains else model
        # A probe that is the model gets its test score at the end.
        lacking = {x: own for x, own in self.splits.items() if x not in self.probed and (self.trains or x != "test")}
        if config.adapt.views:
            lacking["views"] = Views(self.splits["train"], config.adapt.views, config.augment, config.seed)
        features = {**self.probed, **probe.extract(linear, lacking, "Features for the linear probe", console)}
        views, features = features.pop("views", None), self._with_truth(features)
        self.extracted = {"probe": features["train"].values}
        head = self._fit_head(features, views)
        if self.start.earlier_probe and not config.input.train_on_val:
            earlier = probe.Head.of(self.start.earlier_probe, features["train"])
            head = max(head, earlier, key=lambda x: self.rank(self._head_scores(x, features["val"])))
        head.install(linear)
        self.job.state["probe"] = scores = {x: self._head_scores(head, features[x]) for x in features if x != "train"}
        if not self.trains:
            return None
        console.say(f"Linear probe: validation {self.metric.name} {self.headline(scores['val'])}.")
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
        return [(torch.cat(features), self.truth(train)[part])] if features else []

    def _with_truth(self, features: Mapping[str, probe.Features]) -> dict[str, probe.Features]:
        return {split: x._replace(targets=self.truth(self.splits[split])) for split, x in features.items()}

    def _fit_head(self, features: Mapping[str, probe.Features], views: probe.Features | None = None) -> probe.Head:
        validation, train = set(map(id, self.splits["val"].records)), features["train"]
        apart = torch.tensor([id(record) not in validation for record in self.splits["train"].records])
        if views:
            rows = torch.arange(len(apart) + len(views.values)) % len(apart)
            train, apart = probe.Features(torch.cat([train.values, views.values]), train.targets[rows]), apart[rows]
            features = {**features, "train": train}
        options: Any = {"num_classes": len(self.classes), "balance": bool(self.config.input.balance)}
        return probe.best_head(features, apart, lambda x: self.rank(self._head_scores(x, features["val"])), **options)

    def _head_scores(self, head: probe.Head, features: probe.Features) -> Any:
        found = metrics.predictions_of(head(features.values), features.targets)
        return metrics.score(found, self.scored_labels(self.splits["val"]))

    def closing_steps(self) -> float:
        """Calibration reads the validation split again, and familiarity the training split unless a refit has."""
        train, val = (self.modality.scoring_steps(self.splits[x], self.batches) for x in ("train", "val"))
        if self.adapting and self.config.adapt.refit:
            return super().closing_steps() + train + 2 * val
        return super().closing_steps() + val + train * min(1, MAX_DESCRIBED / len(self.splits["train"]))

    @cached_property
    def _marks(self) -> Tensor:
        return marks_of(self.splits["train"].labels, self.classes).float().to(self.job.device)

    def criterion(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not self.rule.multi_label:
            return criterion(self.config.optim, logits, targets)
        marks = self._marks[targets] if targets.ndim == 1 else targets @ self._marks[: targets.shape[1]]  # Mixup's.
        return F.binary_cross_entropy_with_logits(logits.float(), marks) * len(self.classes) ** 0.5

    def loss(self, model: nn.Module, batch: Any, progress: float) -> dict[str, Tensor]:
        name = "bce" if self.rule.multi_label else self.config.optim.loss
        if not getattr(self.model, "has_auxiliary", False):
            return {name: self.criterion(model(*batch.args), batch.targets)}
        own, auxiliary = loss_terms(model(*batch.args, auxiliary=True), batch.targets, self.criterion)
        return {name: own, "auxiliary": auxiliary}

    def validate(self, model: Any) -> dict[str, float]:
        if self.adapting:
            probe.refresh_statistics(model, self.splits["train"])
        found = self.predictions_on(model, val := self.splits["val"], Console(quiet=True))
        return self.summary(metrics.score(found, self.scored_labels(val)))

    def summary(self, scores: Mapping[str, Any]) -> dict[str, float]:
        return {key: scores[key] or 0.0 for key in ("loss", "accuracy", "mean_recall", *["ap"] * self.rule.multi_label)}

    def rank(self, scores: Scores) -> tuple[float, ...]:
        """Accuracy rewards ignoring a rare class, so it counts only if the user has turned balancing off."""
        by_accuracy = self.job.state["by_accuracy"] and not self.rule.multi_label
        return scores["accuracy" if by_accuracy else self.metric.key] or 0.0, -scores["loss"]

    def finalize(self, scores: Scores, baseline: Scores | None) -> tuple[Scores, Scores | None]:
        """The trained head has seen only windows and changing features. One that is fitted now sees whole frames."""
        if self.adapting and self.trains and self.config.adapt.refit:
            sets = {split: self.splits[split] for split in ("train", "val")}
            self.model.merge()
            with packing_for(self.model, "auto", self.job.state.get("frozen_precisions", ())).running():
                features = self._with_truth(probe.extract(self.model, sets, "Fitting the head again", self.job.console))
            self.extracted = {**self.extracted, "trained": features["train"].values}
            fitted = self.summary(self._head_scores(head := self._fit_head(features), features["val"]))
            if self.config.input.train_on_val or self.rank(fitted) > self.rank(scores):
                head.install(self.model)
                self.refitted, scores = self.model, fitted
                self.job.console.say(f"Head fitted again: validation {self.metric.name} {self.headline(scores)}.")
        return scores, baseline

    def sample_outputs(self, count: int) -> Outputs | None:
        val = self.splits["val"]
        logits = torch.cat(list(val.logits(self.model, slice(0, len(val), -(-len(val) // count)))))
        if self.rule.multi_label:
            return Outputs(logits)
        return Outputs(logits - logits.mean(1, keepdim=True), len(val) >= FEWEST_DECISIONS)  # Fewer could show nothing.

    @torch.no_grad()
    def training_features(self) -> Tensor:
        """A backbone is slow, and the probe or the refit has read the training images already."""
        if not self.adapting:
            return super().training_features()
        train, is_probe = self.splits["train"], not self.trains or self.model is not self.start.model
        if (values := self.extracted.get("probe" if is_probe else "trained")) is None:
            if not is_probe:
                return super().training_features()
            values = probe.extract(self.model, {"": train}, "Describing the inputs", self.job.console)[""].values
        values = values[:: -(-len(values) // MAX_DESCRIBED)]
        return self.model.fc_norm(values.to(next(self.model.parameters()))).float().cpu()

    def results(self, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
        adaptation = None
        if self.adapting:
            adaptation = self.model.adaptation(self.splits["val"].spread(_INSPECTED))
            adaptation |= {"refitted": self.refitted is self.model, "probe": self.job.state["probe"]}
        return self.modality.results(self.splits["train"]) | super().results(outcomes) | {"adaptation": adaptation}

    def report(self, header: Any, outcomes: Mapping[str, Outcome], results: Mapping[str, Any]) -> str:
        from foveal.tasks.classify.reporting import report

        return report(self, header, outcomes[headline_split(outcomes)], headline_split(outcomes), results)

    def draw_mistake(self, inputs: Any, index: int) -> Any:
        return self.modality.draw(inputs, index, enlarged=True)

    def sections(self, outcome: Outcome, split: str) -> dict[str, Any]:
        """More for the report."""
        return {}


def _rule_of_init(job: TrainingJob) -> tuple[Rule, list[str]]:
    """With its classes."""
    if not job.init or "decisions" not in job.init.config:
        return Rule(), []
    return saved_rule(job.init, len(classes := job.init.names("classes"))), classes


def with_own_defaults(job: TrainingJob, data: Dataset) -> TrainingJob:
    """Combinations of labels are not drawn equally often: that would favour the oddest inputs."""
    if job.config.multi_label and not data.multi_label:
        raise ConfigError(f"--multi-label does not apply to {data.layout}. List the files and their labels.")
    if not data.multi_label or job.resumed:
        return job
    return replace(job, asked=overlay({"input": {"balance": False}}, job.asked))


def criterion(settings: Optim, logits: Tensor, targets: Tensor) -> Tensor:
    logits, smoothing = logits.float(), settings.smoothing
    if settings.loss == "ce":
        return F.cross_entropy(logits, targets, label_smoothing=smoothing)
    if targets.ndim == 1:
        targets = F.one_hot(targets, logits.shape[1]).float()
    return F.binary_cross_entropy_with_logits(logits, targets * (1 - smoothing) + smoothing / logits.shape[1])
