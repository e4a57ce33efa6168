"""The records that tokenizers, trunks, tasks and reports hand to one another."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict

if TYPE_CHECKING:
    from jaxtyping import Bool, Float
    from torch import Tensor

__all__ = ["Encoding", "Tokens"]


class Tokens(NamedTuple):
    """What a tokenizer gives a trunk."""

    features: Float[Tensor, "b n d"]
    mask: Bool[Tensor, "b n"] | None = None  # True for a real token; None when all are.
    coords: Float[Tensor, "b n axes"] | None = None  # Where tokens lie, when a grid does not say.
    grid: tuple[int, int] | None = None  # Rows and columns of tokens that are stored row by row.


class Encoding(NamedTuple):
    """What a trunk gives a head."""

    summary: Float[Tensor, "b k d"]  # Vectors that stand for the whole input, such as the latents.
    tokens: Tokens
    layers: tuple[Tensor, ...] = ()  # Token features after each layer that was asked for.

    @property
    def pooled(self) -> Float[Tensor, "b d"]:
        return self.summary.mean(1)


class Points(NamedTuple):
    """Rows of a table, in a model's units."""

    coords: Float[Tensor, "b n axes"]
    features: Float[Tensor, "b n features"]
    values: Float[Tensor, "b n"] | None  # None for queries.

    @classmethod
    def unpacked(cls, rows: Float[Tensor, "b n columns"], axes: int) -> Points:
        """From the three side by side. Only the coordinates may need float64."""
        return cls(rows[..., :axes], rows[..., axes:-1].float(), rows[..., -1].float())


class Batch(NamedTuple):
    """What a task's loss reads. Images have class indices or probabilities as targets, and a context has queries."""

    inputs: Tensor
    targets: Tensor

    @property
    def args(self) -> tuple[Tensor]:
        return (self.inputs,)


class ClassScore(TypedDict):
    """One class's scores. A ratio with nothing to count is None."""

    label: str
    count: int
    precision: float | None
    recall: float | None
    f1: float | None
    auc: float | None  # With `ap`, of this class against the rest.
    ap: float | None


class ThresholdScore(TypedDict):
    """How a threshold from --recall does."""

    label: str
    target: float
    threshold: float
    cases: int
    caught: int
    least_recall: float  # With 95% confidence, by Clopper and Pearson.
    others: int
    false_alarms: int


class Confusion(TypedDict):
    """A non-zero cell of the confusion matrix, off its diagonal."""

    label: str
    predicted: str
    count: int


class ClassificationScores(TypedDict):
    """Scores on one split. `classes` lists every class of the model, in the model's order."""

    count: int
    accuracy: float  # With several labels, the fraction of inputs that get just theirs.
    accuracy_interval: list[float]  # Wilson, 95%.
    mean_recall: float  # Over the classes that the split holds.
    auc: float | None  # With `ap`, the mean over those classes. Of two classes, the rarer one's.
    ap: float | None
    ece: float  # The expected calibration error, in 15 equal bins.
    f1: NotRequired[float]  # With several labels, the mean over the classes.
    thresholds: NotRequired[list[ThresholdScore]]
    loss: float
    classes: list[ClassScore]
    confusions: list[Confusion]  # Commonest first.


class PartScore(TypedDict):
    """One class's scores, counted in pixels, points or time points. A ratio with nothing to count is None."""

    label: str
    count: int
    precision: float | None
    recall: float | None
    iou: float | None


class SegmentationScores(TypedDict):
    """Scores on one split, from one confusion matrix over all its labelled elements."""

    count: int  # Of inputs.
    elements: int
    miou: float  # Over the classes that are present or predicted.
    accuracy: float
    mean_recall: float
    loss: float
    instance_miou: float | None  # ShapeNetPart's: the mean over shapes of the mean IoU of their category's parts.
    category_miou: float | None  # The same, averaged within each category first.
    classes: list[PartScore]
    confusions: list[Confusion]  # Commonest first.


class DistanceScores(TypedDict):
    """Scores on the rows within a band of distances from the measurements."""

    nearest: float
    farthest: float
    count: int
    rmse: float
    crps: float
    coverage_90: float


class RegressionScores(TypedDict):
    """Scores on one split, in the user's units."""

    count: int
    rmse: float
    mae: float
    r2: float | None  # None if the values are all the same.
    crps: float  # The continuous ranked probability score: an absolute error for distributions.
    log_likelihood: float  # Of a row, on average.
    coverage_90: float  # The share of values within their 90% intervals.
    by_distance: NotRequired[list[DistanceScores]]
    distances_in: NotRequired[str]  # Their unit.


class Adaptation(TypedDict):
    """What a run added to a pretrained backbone."""

    method: str
    backbone: str
    parameters: dict[str, int]  # Of the "backbone", the "method" and the "head", and how many are "trained".
    forgetting: float | None
    selection: list[float] | None  # GaPT's, for each block but the last.
    refitted: bool
    probe: dict[str, ClassificationScores]  # The linear probe's scores, by split.
