"""The losses and scores of segmentation. The target -1 is ignored."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from foveal.parallel import rows, world
from foveal.types import PartScore, SegmentationScores

_MAX_CONFUSIONS = 200


def cross_entropy(logits: Float[Tensor, "b n classes"], targets: Int[Tensor, "b n"]) -> Float[Tensor, "b n"]:
    flat = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="none")
    return flat.view_as(targets)


def soft_iou_loss(logits: Float[Tensor, "b n classes"], targets: Int[Tensor, "b n"]) -> Tensor:
    """One minus the IoU of the probabilities, averaged over the classes that the batch holds."""
    real, flat = (targets >= 0).flatten(), targets.flatten().clamp(min=0)
    probabilities = logits.float().flatten(0, 1).softmax(1) * real[:, None]
    zeros = probabilities.new_zeros(probabilities.shape[1])
    intersection, true = (
        zeros.index_add(0, flat, probabilities.gather(1, flat[:, None])[:, 0]),
        zeros.index_add(0, flat, real.float()),
    )
    intersection, true, predicted = rows.all_sum(torch.stack([intersection, true, probabilities.sum(0)]))
    missed = 1 - intersection / (predicted + true - intersection).clamp(min=1)
    return (missed * (true > 0)).sum() / (true > 0).sum().clamp(min=1)


def losses(logits: Tensor, targets: Tensor, overlap: float) -> dict[str, Tensor]:
    terms = {"ce": cross_entropy(logits, targets).sum() / rows.mean_divisor((targets >= 0).sum())}
    return terms | ({"overlap": overlap * soft_iou_loss(logits, targets)} if overlap else {})


def class_fractions(mask: np.ndarray, classes: Sequence[str]) -> dict[str, float]:
    """Of the classes that a mask holds, largest first."""
    counts = torch.from_numpy(mask[mask >= 0].astype(np.int32)).bincount(minlength=len(classes)).tolist()
    return fractions_of(counts, classes)


def fractions_of(counts: Sequence[int], classes: Sequence[str]) -> dict[str, float]:
    return {
        classes[i]: round(counts[i] / sum(counts), 6)
        for i in np.argsort(np.negative(counts), kind="stable")
        if counts[i]
    }


class ConfusionMatrix:
    """The confusion matrix of a split, an input at a time. `labels` may go on beyond the model's classes."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels, self.matrix = labels, torch.zeros(len(labels), len(labels), dtype=torch.long)
        self.accuracies: dict[int, float] = {}  # Of each input that has a labelled element.
        self._count, self._loss, self._losses = 0, 0.0, 0
        self._shapes: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = defaultdict(list)

    def add(self, index: int, predicted: Tensor, targets: Tensor, category: str | None = None) -> None:
        self.add_matrix(index, self.matrix_of(predicted, targets), category)

    def matrix_of(self, predicted: Tensor, targets: Tensor) -> Tensor:
        size, real = len(self.labels), targets.flatten() >= 0
        codes = (targets.flatten().int() * size + predicted.flatten().int())[real]
        return codes.bincount(minlength=size * size).view(size, size)

    def add_matrix(self, index: int, matrix: Tensor, category: str | None = None) -> None:
        """That of one whole input."""
        self.matrix += matrix
        self._count += 1
        if total := int(matrix.sum()):
            self.accuracies[index] = int(matrix.trace()) / total
        if category is not None:
            self._shapes[category].append((matrix.diagonal().clone(), matrix.sum(1), matrix.sum(0)))

    def add_loss(self, logits: Float[Tensor, "n classes"], targets: Int[Tensor, " n"]) -> None:
        targets = targets.long().where(targets < logits.shape[1], -1)
        self._loss += float(cross_entropy(logits[None], targets[None]).sum())
        self._losses += int((targets >= 0).sum())

    def all_gathered(self) -> "ConfusionMatrix":
        """With what the other processes found."""
        if (everyone := world.current()).size == 1:
            return self
        whole = ConfusionMatrix(self.labels)
        whole.matrix = everyone.all_sum(self.matrix)
        shapes = {key: [torch.stack(x).tolist() for x in own] for key, own in self._shapes.items()}
        mine = [self._count, self._loss, self._losses, self.accuracies, shapes]
        for count, loss, counted, accuracies, by_category in everyone.all_gather(mine):
            whole._count += count
            whole._loss += loss
            whole._losses += counted
            whole.accuracies |= {int(index): accuracy for index, accuracy in accuracies.items()}
            for category, own in by_category.items():
                whole._shapes[category] += [tuple(torch.tensor(x)) for x in own]  # type: ignore[misc]
        return whole

    def scores(self) -> SegmentationScores:
        matrix, labels = self.matrix, self.labels
        correct, true, predicted = matrix.diagonal().tolist(), matrix.sum(1).tolist(), matrix.sum(0).tolist()
        classes: list[PartScore] = [
            {"label": label, "count": t, "precision": _ratio(r, c), "recall": _ratio(r, t), "iou": _ratio(r, t + c - r)}
            for label, r, t, c in zip(labels, correct, true, predicted, strict=True)
        ]
        wrong = matrix.clone().fill_diagonal_(0).flatten()
        commonest = wrong.argsort(descending=True, stable=True)[: min(_MAX_CONFUSIONS, int(wrong.count_nonzero()))]
        by_category = [_shape_ious(shapes) for shapes in self._shapes.values()]
        return {
            "count": self._count,
            "elements": sum(true),
            "miou": fmean([row["iou"] for row in classes if row["iou"] is not None] or [0]),
            "accuracy": _ratio(sum(correct), sum(true)) or 0.0,
            "mean_recall": fmean([row["recall"] for row in classes if row["recall"] is not None] or [0]),
            "loss": self._loss / max(1, self._losses),
            "instance_miou": fmean(iou for ious in by_category for iou in ious) if by_category else None,
            "category_miou": fmean(map(fmean, by_category)) if by_category else None,
            "classes": classes,
            "confusions": [
                {"label": labels[at // len(labels)], "predicted": labels[at % len(labels)], "count": int(wrong[at])}
                for at in commonest.tolist()
            ],
        }

    def worst_and_typical(self, count: int) -> tuple[list[int], list[int]]:
        ranked = sorted(self.accuracies, key=lambda index: (self.accuracies[index], index))
        worst, rest = ranked[: min(count, len(ranked) // 2)], ranked[min(count, len(ranked) // 2) :]
        return worst, list(dict.fromkeys(rest[len(rest) * (2 * i + 1) // (2 * count)] for i in range(count) if rest))


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def _shape_ious(shapes: list[tuple[Tensor, Tensor, Tensor]]) -> list[float]:
    """Over the parts that any shape of the category has. One that is neither there nor predicted scores 1."""
    correct, true, predicted = (torch.stack(column) for column in zip(*shapes, strict=True))
    union = true + predicted - correct
    return (correct / union).where(union > 0, 1.0)[:, true.sum(0) > 0].mean(1).nan_to_num(1).tolist()
