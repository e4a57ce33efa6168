"""What follows a classifier's training: calibration, thresholds, familiarity, and the results of other folds."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from foveal.config import unknown_name
from foveal.console import Console
from foveal.data.dataset import Record, names_in
from foveal.errors import ConfigError
from foveal.models.last_layer import rescale
from foveal.parallel import world
from foveal.storage.folder import OUT_OF_FOLD
from foveal.tasks.base import Outcome
from foveal.tasks.classify import folds, metrics
from foveal.tasks.classify.answering import Classifying
from foveal.tasks.classify.calibration import Calibration, fit_calibration
from foveal.tasks.classify.decisions import Rule, threshold_in_words, threshold_scores
from foveal.tasks.classify.familiarity import Familiarity
from foveal.tasks.output import csv_file
from foveal.tasks.probing import evenly
from foveal.text import counted, plural
from foveal.types import ThresholdScore

MAX_DESCRIBED = 1000  # Training inputs, from which the familiar is known.
_MAX_HELD_OUT, _MOST_LOGITS = 10_000, 2**25


class Finishing(Classifying):
    held_out_rows: Sequence[folds.HeldOut] = ()  # Of all folds.
    doubts: Mapping[int, float] = {}
    chosen_on: Sequence[ThresholdScore] = ()  # How the thresholds do on the data that they come from.

    def recalls(self) -> dict[int, float]:
        """Those of --recall, by class."""
        folded, found = {name.casefold(): name for name in self.classes}, {}
        for name, _, recall in (word.rpartition("=") for word in self.config.recall or ()):
            if (known := name if name in self.classes else folded.get(name.casefold())) is None:
                raise ConfigError(f"--recall: {unknown_name('class', name, self.classes)}")
            found[index := self.classes.index(known)] = float(recall)
            if not self.config.folds and not self.marks(self.splits["val"])[:, index].any():
                raise ConfigError(
                    f"--recall: no validation {self.modality.noun} is {known}, so nothing can show its threshold. Add "
                    f"more {plural(self.modality.noun)} of it."
                )
        return found

    def marks(self, inputs: Any) -> Tensor:
        truth = self.truth(inputs)
        return truth if truth.ndim == 2 else truth[:, None] == torch.arange(len(self.classes))

    def shares(self) -> Tensor:
        """Of each class, among the inputs that were given for training and validation."""
        truth = torch.cat([self.truth(self.splits[split]) for split in ("train", "val")])
        counts = truth.sum(0) if truth.ndim == 2 else truth.bincount(minlength=len(self.classes))[: len(self.classes)]
        return counts.clamp(min=0.5) / len(truth)

    @property
    def is_balanced(self) -> bool:
        """Whether the model was fitted as if the classes were equally common."""
        return bool(self.config.input.balance) and not self.rule.multi_label

    def calibrate(self) -> None:
        """On the validation split. If that was trained on, only the classes' shares are put right."""
        val, size, several = self.splits["val"], len(self.classes), self.rule.multi_label
        most = len(val) if self.config.recall else min(_MAX_HELD_OUT, _MOST_LOGITS // size)
        with self.running():
            rows, truth = self.read_evenly(val, most, "Calibrating")
        self.familiarity = self._familiarity(rows[:, size:], truth)
        usable = rows[:, :size].isfinite().all(1) & (several or truth < size) & (not self.config.input.train_on_val)
        calibration = fit_calibration(rows[usable, :size], truth[usable], self.shares(), balanced=self.is_balanced)
        if not self.rescale(calibration):
            calibration = Calibration(1.0, torch.zeros(size))
        keeps_labels = self.config.input.balance and not several
        self.follow(Rule(several, tuple(calibration.offsets.tolist()) if keeps_labels else ()))
        if self.config.recall:
            logits = calibration(rows[:, :size])
            self.follow(self.rule.meeting(self.recalls(), self.rule.probabilities(logits), self.marks(val)))
            self._tell(*reversed(metrics.predictions_of(logits, truth, self.rule).marks(self.rule.thresholded)))

    def rescale(self, calibration: Calibration) -> bool:
        """Within the model, so that an export and `predictor.model` give the same probabilities."""
        if found := self.last_layer():
            rescale(found[1], *calibration)
        return found is not None

    def read_evenly(self, inputs: Any, most: int, title: str) -> tuple[Tensor, Tensor]:
        """What `read` gives for at most so many, and their truth."""
        (part, count), everyone = evenly(len(inputs), most), world.current()
        with self.job.console.counting(title, count) as advance:
            rows = list(self.read(inputs, part, advance))
        return everyone.all_cat(rows), everyone.all_cat([self.truth(inputs)[part]] if rows else [])

    def training_features(self) -> Tensor:
        with self.running():
            rows, _ = self.read_evenly(self.splits["train"], MAX_DESCRIBED, "Describing the inputs")
        return rows[:, len(self.classes) :]

    def _familiarity(self, held_out: Tensor, truth: Tensor) -> Familiarity | None:
        if not held_out.shape[1]:
            return None
        return Familiarity.fit(self.training_features(), held_out, truth if truth.ndim == 1 else 0 * truth[:, 0])

    def _tell(self, named: Tensor, truth: Tensor) -> None:
        self.chosen_on = threshold_scores(self.rule, named, truth, self.classes)
        if self.held_out_rows or ("test" in self.splits and not self.config.folds):  # Or the result says the same.
            where = "Over all folds" if self.held_out_rows else "On validation data"
            for found in self.chosen_on:
                self.job.console.say(f"{where}, {threshold_in_words(found, self.modality.noun)}")
        if not self.config.folds and any(found["least_recall"] < found["target"] for found in self.chosen_on):
            self.job.console.say("Note: With --folds 5, every training case would count towards a threshold.")

    def held_out_json(self, found: metrics.Predictions) -> dict[str, Any]:
        return folds.to_json(self.splits["val"].records, found, self.classes, self.rule, [*self.recalls()])

    def cross_validate(self, others: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        """Any thresholds are set again, now from every case, and each fold is scored by those."""
        scored = super().cross_validate(others)
        with self.running():
            own = self.held_out_json(self.predictions_on(self.model, self.splits["val"], Console(quiet=True)))
        records = [record for split in ("train", "val") for record in self.splits[split].records]
        self.held_out_rows = rows = folds.gathered(records, [own, *(fold.get("held_out", {}) for fold in others)])
        self.doubts = folds.doubted(rows, multi_label=self.rule.multi_label)
        if recalls := self.recalls():
            scores = torch.tensor([[row.scores.get(name, 0.0) for name in self.classes] for row in rows])
            truth = torch.tensor([[name in self._names(row.record) for name in self.classes] for row in rows])
            self.follow(self.rule.meeting(recalls, scores, truth))
            logits = scores.logit(1e-12) if self.rule.multi_label else scores.clamp(min=1e-30).log()
            found = metrics.predictions_of(
                logits, truth if self.rule.multi_label else truth.byte().argmax(1), self.rule
            )
            self._tell(found.marks(self.rule.thresholded)[1], truth[:, self.rule.thresholded])
            named = found.marks(range(len(self.classes)))[1].tolist()
            self.held_out_rows = [
                row._replace(predicted=list(compress(self.classes, said)))
                for row, said in zip(rows, named, strict=True)
            ]
            for number, theirs in enumerate(scored, 2):
                if (inside := torch.tensor([row.fold == number for row in rows])).any():
                    again = metrics.score(metrics.Predictions(*(x[inside] for x in found)), self.classes, self.rule)
                    scored[number - 2] = {**again, **{key: theirs[key] for key in ("auc", "ap", "loss")}}
            for index in recalls.keys() - set(self.rule.thresholded):
                warnings.warn(f"No fold could spare {self.classes[index]}, so it has no threshold.", stacklevel=2)
        self.job.console.say(
            f"Probably wrong: {counted(len(self.doubts), 'label')} of {len(rows):,}. {OUT_OF_FOLD} lists them first."
            if self.doubts
            else f"No label looks wrong. {OUT_OF_FOLD} has the predictions."
        )
        return scored

    def _names(self, record: Record) -> list[str]:
        return names_in(record.label) if self.rule.multi_label else [record.label]

    def results(self, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
        results: dict[str, Any] = {"thresholds": self.chosen_on} if self.chosen_on else {}
        if self.config.input.fold:
            results["held_out"] = self.held_out_json(outcomes["val"].details)
        if self.held_out_rows:
            results["probably_wrong"] = [self.data.relative(self.held_out_rows[i].record) for i in self.doubts]
        return results

    def files(self) -> dict[str, bytes]:
        if not (rows := self.held_out_rows):
            return {}
        names = [self.data.relative(row.record) for row in rows]
        return {OUT_OF_FOLD: csv_file(folds.as_table(rows, names, self.doubts, self.rule.multi_label))}
