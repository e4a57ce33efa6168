"""Choose the scale at which images are read, by cross-validating a cheap probe on some of the training split."""

import math
from collections import Counter
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple, Self

import torch
from torch import Tensor

from foveal.data.dataset import Dataset
from foveal.data.job import TrainingJob
from foveal.data.label_sets import by_rarest
from foveal.data.modalities import Modality
from foveal.data.modalities.tiles import typical_size
from foveal.models.pretrained.probe import Features
from foveal.models.tiles.probe import Fitted, fit_pooled
from foveal.parallel import world
from foveal.tasks.classify.answering import marks_of
from foveal.tasks.classify.metrics import one_of_each, predictions_of, ranking_scores

_FOLDS = 5
# A scale is affordable if it gives an image no more than the first, or the whole data no more than the second.
_IMAGE_TOKENS, _ALL_TOKENS, _GPU_FACTOR = 2**14, 2_000_000, 16
_TOKENS_A_MINUTE = 60_000  # Of --minutes. Two cores read about twice as many.
_FIRST_STEP = 1.9  # The coarsest scale that is tried shows at least this much more than the shrunk image.
_TRIAL_TOKENS, _FEWEST, _MOST = 100_000, 64, 160  # At that scale, and so many images.
_MANY_CLASSES = 8  # With more, a probe that works at all is taken to show that these are photos of objects.
# Losses, as fractions of that of guessing.
_PERFECT, _SOLVED, _USELESS = 0.08, 0.15, 0.75
_CLEARLY_BETTER, _CLEARLY_WORSE = 0.7, 1.25
_CHANCE = 0.04  # What one image more or less that goes wrong adds to the loss.


class Result(NamedTuple):
    scale: float | None  # None for the shrunk image.
    loss: float
    precision: float  # Average precision, over the classes.

    def in_words(self) -> str:
        return f"{f'scale {self.scale:g}' if self.scale else 'shrunk'} {self.loss:.3f} (AP {self.precision:.3f})"


class Trial:
    """`rows` are the training images that are tried, and `scales` the affordable ones, from coarse to fine."""

    def __init__(self, job: TrainingJob, data: Dataset, modality: Modality, stride: int, shrunk: float) -> None:
        self.console, self.classes, train = job.console, list(data.class_counts("train")), data.splits["train"]
        factor, minutes = 1 if job.device.type == "cpu" else _GPU_FACTOR, job.config.minutes
        total = sum(record.stats.height * record.stats.width for record in data.records) / stride**2
        each = math.prod(typical_size(train)) / stride**2
        most = factor * max(_IMAGE_TOKENS / each, _ALL_TOKENS / total)
        most = min(most, factor * minutes * _TOKENS_A_MINUTE / total) if minutes else most
        every = [scale for power in range(8, -1, -1) if (scale := 2.0**-power) >= min(1, _FIRST_STEP * shrunk)]
        self.scales = [scale for scale in every if scale**2 <= most] or every[:1]
        self.is_affordable, self.results = self.scales[0] ** 2 <= most, list[Result]()
        count = max(_FEWEST, _FOLDS * len(self.classes), min(_MOST, round(_TRIAL_TOKENS / each / self.scales[0] ** 2)))
        self.rows, self.folds = spread_in_folds(job, data, modality, count)
        labels, self.guessing = [train[row].label for row in self.rows], math.log(len(self.classes))
        if data.multi_label:
            self.targets, self.guessing = marks_of(labels, self.classes), math.log(2)
        else:
            self.targets = torch.tensor(list(map(self.classes.index, labels)))

    @classmethod
    def of(cls, job: TrainingJob, data: Dataset, modality: Modality, stride: int, shrunk: float) -> Self | None:
        """None if there are too few images to tell, or too little time."""
        trial = cls(job, data, modality, stride, shrunk)
        return trial if trial.is_affordable and trial.folds.max() > 1 else None

    def is_worthwhile(self, shrunk: Features) -> bool:
        """From the features of the shrunk training images."""
        loss = self._add(
            None, fit_pooled(Features(shrunk.values[self.rows], self.targets), self.folds, len(self.classes))
        )
        return loss > (_USELESS if len(self.classes) > _MANY_CLASSES else _SOLVED)

    def run(self, fit: Callable[[float], Fitted]) -> float | None:
        """Go from coarse to fine for as long as that helps, or nothing has worked yet. None is the shrunk image."""
        chosen = shrunk = self.results[0] if self.results else None
        if shrunk:
            self.console.say(f"Cross-validated loss: {shrunk.in_words()}.")
        for scale in self.scales:
            loss, result = self._add(scale, fit(scale)), self.results[-1]
            self.console.say(f"Cross-validated loss: {result.in_words()}.")
            # So few images cannot tell two close losses apart, and then the finer scale is the safer.
            if not chosen or result.loss < (
                chosen.loss * _CLEARLY_WORSE + _CHANCE if chosen.scale else chosen.loss * _CLEARLY_BETTER
            ):
                chosen = result
            is_lost = chosen.loss > _USELESS * self.guessing
            promises = chosen is result or (shrunk and chosen is shrunk and result.loss < shrunk.loss)
            if loss < _PERFECT or not (promises or is_lost):
                break
        assert chosen
        return chosen.scale

    def in_words(self) -> str:
        tried = ", ".join(result.in_words() for result in self.results)
        is_cut_short = self.results[-1].scale == self.scales[-1] < 1
        return (
            f"Cross-validated loss on {len(self.rows):,} images: {tried}."
            + " Finer scales need --scale." * is_cut_short
        )

    def _add(self, scale: float | None, fitted: Fitted) -> float:
        """Every process goes by the main one's figures."""
        ranking = ranking_scores(predictions_of(fitted.held_out, self.targets))
        figures = [fitted.loss, fmean([precision for _, precision in ranking.values()] or [0.0])]
        self.results.append(Result(scale, *world.current().all_gather(figures)[0]))
        return self.results[-1].loss / self.guessing


def spread_in_folds(job: TrainingJob, data: Dataset, modality: Modality, most: int) -> tuple[Tensor, Tensor]:
    """Some training rows, evenly from the classes, and the fold of each.

    Each class's groups are dealt out in turn. There are no more folds than the rarest class has groups.
    """
    train = data.splits["train"]
    train = list(map(by_rarest(train), train)) if data.multi_label else train
    places = {label: place for place, label in enumerate(sorted({record.label for record in train}))}
    rows = one_of_each(torch.tensor([places[record.label] for record in train]), most).sort().values
    records = [train[row] for row in rows]
    groups = sorted(modality.grouping(job).of(records)[0].items())
    sizes = Counter(label for _, group in groups for label in {record.label for record in group})
    count = min(_FOLDS, *[max(sizes.values())] if data.multi_label else sizes.values())
    dealt, folds = Counter[str](), dict[str, int]()
    for _, group in groups:
        label = min(sorted(record.label for record in group), key=sizes.__getitem__)
        folds |= {record.name: dealt[label] % count for record in group}
        dealt[label] += 1
    return rows, torch.tensor([folds[record.name] for record in records])
