"""What segmentation shares on every modality."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from foveal.console import Console
from foveal.tasks.base import Metric, Outcome, headline_split
from foveal.tasks.output import ClassTable, Predictions, Result, csv_file
from foveal.tasks.probing import ProbedTask
from foveal.tasks.segment.metrics import ConfusionMatrix
from foveal.text import percent, plural, tabbed

SHOWN, AUGMENTED = 4, 8  # Inputs in the report: of the worst and of typical ones; and augmented ones.
MAX_PROBED, _PROBED_ELEMENTS = 100, 30_000  # Training inputs for the linear probe, and their elements in all.


class BaseSegmentation(ProbedTask):
    name = annotations = head = "segment"
    softmax = True
    metric = Metric("miou", "mIoU", ".3f")
    logged = "loss", "miou", "accuracy"
    compared = metric, Metric("accuracy", "accuracy", ".1%")
    penalty = 100.0

    unit: str
    counts: dict[str, int]  # Of each class's elements in training.
    colours: Sequence[int]

    def classes_in_words(self) -> str:
        return f"{super().classes_in_words()} of {plural(self.unit)}"

    def score(self, model: Any, inputs: Any, console: Console) -> Outcome:
        with console.counting("Scoring", len(inputs)) as advance:
            matrix = self.confusion_matrix(model, inputs, advance).all_gathered()
        return Outcome(matrix.scores(), matrix)

    def confusion_matrix(self, model: Any, inputs: Any, advance: Callable[[], None]) -> ConfusionMatrix:
        """Of this process's part."""
        raise NotImplementedError

    def draw(self, inputs: Any, index: int) -> tuple[Any, Any, Any]:
        """The input if it has a picture of its own, its true labels, and the predicted ones."""
        raise NotImplementedError

    def draw_augmented(self) -> list[Any]:
        raise NotImplementedError

    def report(self, header: Any, outcomes: Mapping[str, Outcome], results: Mapping[str, Any]) -> str:
        from foveal.report.segmentation import Comparison, segmentation_report

        shown, matrix = self.splits[headline_split(outcomes)], outcomes[headline_split(outcomes)].details
        worst, typical = (
            [
                Comparison(self.data.relative(shown.records[i]), *self.draw(shown, i), matrix.accuracies[i])
                for i in indices
            ]
            for indices in matrix.worst_and_typical(SHOWN)
        )
        if probe := self.job.state.get("baseline"):
            header["facts"] |= {"Linear probe": f"validation mIoU {self.headline(probe['scores'])}"}
        return segmentation_report(
            **header,
            colours=self.colours,
            train_counts=self.counts,
            worst=worst,
            typical=typical,
            augmented=self.draw_augmented(),
            noun=self.modality.noun,
            unit=self.unit,
        )

    @classmethod
    def format_scores(cls, scores: Mapping[str, Any]) -> str:
        line = f"mIoU: {scores['miou']:.3f} (n = {scores['count']:,}); accuracy {scores['accuracy']:.1%}"
        if scores["instance_miou"] is None:
            return line
        return f"{line}; mean over shapes {scores['instance_miou']:.3f}, over categories {scores['category_miou']:.3f}"

    @classmethod
    def class_table(cls, scores: Mapping[str, Any]) -> ClassTable:
        met, total = (x for x in scores["classes"] if x["iou"] is not None), max(1, scores["elements"])
        rows = ((x["label"], *map(percent, (x["count"] / total, x["recall"], x["precision"], x["iou"]))) for x in met)
        return ClassTable(("class", "share", "recall", "precision", "IoU"), rows)

    def mask_files(self, results: Iterable[Result]) -> Predictions:
        """For results whose "mask" and "overlay" are files."""

        def line(result: Result) -> str:
            largest = ", ".join(f"{name} {fraction:.0%}" for name, fraction in list(result["shares"].items())[:3])
            return tabbed(result["input"], result["mask"], largest)

        def csv(done: Sequence[Result]) -> bytes:
            rows = ([x["input"], x["mask"], *(x["shares"].get(name, 0) for name in self.classes)] for x in done)
            return csv_file([["input", "mask", *self.classes], *rows])

        return Predictions(results, line, csv, "mask", "masks")


def draw_elements(classes: Tensor, inputs: int, seed: int) -> Tensor:
    """For the probe, from one of so many `inputs`. A class is drawn by the root of its size, since mIoU counts each."""
    labelled = (classes >= 0).nonzero()[:, 0]
    own, count = classes[labelled].long(), -(-_PROBED_ELEMENTS // inputs) if len(labelled) else 0
    ends = own.bincount().double().rsqrt()[own].cumsum(0)
    draws = torch.rand(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return labelled[torch.searchsorted(ends, draws * ends[-1:].sum())]
