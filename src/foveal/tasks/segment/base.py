"""What segmentation shares on every modality."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from foveal.console import Console
from foveal.tasks.base import Metric, Outcome, Task, headline_split
from foveal.tasks.segment.metrics import ConfusionMatrix
from foveal.text import plural

SHOWN, AUGMENTED = 4, 8  # Inputs in the report: of the worst and of typical ones; and augmented ones.


class BaseSegmentation(Task):
    name = annotations = head = "segment"
    softmax = True
    metric = Metric("miou", "mIoU", ".3f")
    logged = "loss", "miou", "accuracy"
    baseline_name = "the linear probe"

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
