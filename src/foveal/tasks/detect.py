"""One-shot detection: what a batch of episodes holds, and its loss."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from foveal.models.finder.backbones import Pictures
from foveal.models.finder.decoder import Stage
from foveal.models.finder.detector import Detections
from foveal.tasks.box_losses import Truth, contrastive_loss, match, set_losses

REPEATS = 6  # Of the truth, for the extra queries.


class Episodes(NamedTuple):
    """The parts of two `Pictures`, the things' corners in the examples, and the parts of a `Truth`."""

    targets: Tensor
    target_cells: Tensor
    examples: Tensor
    example_cells: Tensor
    example_boxes: Tensor
    boxes: Tensor
    kinds: Tensor
    classes: Tensor


class Detection:
    def __init__(self, validate: Callable[[nn.Module], dict[str, float]], *, contrast: bool) -> None:
        self.validate, self.contrast = validate, contrast

    def loss(self, model: nn.Module, batch: Any, progress: float) -> dict[str, Tensor]:
        found = model(Pictures(*batch[:2]), Pictures(*batch[2:4]), batch.example_boxes, contrast=self.contrast)
        return detection_losses(found, Truth(*batch[5:]), contrast=self.contrast)

    def rank(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        return (scores["ap50"],)

    def status(self, scores: Mapping[str, float]) -> str:
        return f"val AP50 {scores['ap50']:.1%}"


def detection_losses(found: Detections, truth: Truth, *, contrast: bool = False) -> dict[str, Tensor]:
    """Summed over the proposals and every layer, each with its own matching."""
    terms: dict[str, Any] = defaultdict(float)

    def add(stage: Stage, own: Truth) -> Tensor:
        pairs = match(stage.logits, stage.boxes, own)
        for name, term in set_losses(stage.logits, stage.boxes, own, pairs).items():
            terms[name] = terms[name] + term
        return pairs

    if found.proposals is not None:
        add(found.proposals, truth)
    for logits, boxes, states in found.layers:
        sample, query, place = add(Stage(logits[:, : found.ordinary], boxes[:, : found.ordinary]), truth)
        if logits.shape[1] > found.ordinary:
            add(Stage(logits[:, found.ordinary :], boxes[:, found.ordinary :]), truth.repeated(REPEATS))
        if contrast and states is not None:
            terms["contrast"] = terms["contrast"] + contrastive_loss(
                states[sample, query], truth.classes[sample, place]
            )
    return dict(terms)
