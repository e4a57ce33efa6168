"""One-shot detection: what a batch of episodes holds, and its loss."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.decoder import BoxOutput
from foveal.models.detector.iadetr import Detections
from foveal.tasks.detect.box_losses import Truth, contrastive_loss, graded_losses, match, set_losses

REPEATS = 6  # Of the truth, for the extra queries.


class Episodes(NamedTuple):
    """The parts of two `PaddedImages`, the things' corners in the examples, and the parts of a `Truth`."""

    targets: Tensor
    target_cells: Tensor
    examples: Tensor
    example_cells: Tensor
    example_boxes: Tensor
    boxes: Tensor
    kinds: Tensor
    classes: Tensor


class Detection:
    def __init__(self, validate: Callable[[nn.Module], dict[str, float]], *, contrast: bool, graded: bool) -> None:
        self.validate, self.contrast, self.graded = validate, contrast, graded

    def loss(self, model: nn.Module, batch: Any, progress: float) -> dict[str, Tensor]:
        found = model(PaddedImages(*batch[:2]), PaddedImages(*batch[2:4]), batch.example_boxes, contrast=self.contrast)
        return detection_losses(found, Truth(*batch[5:]), contrast=self.contrast, graded=self.graded)

    def rank(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        return (scores["ap50"],)

    def status(self, scores: Mapping[str, float]) -> str:
        return f"val AP50 {scores['ap50']:.1%}"


def detection_losses(
    found: Detections, truth: Truth, *, contrast: bool = False, graded: bool = False
) -> dict[str, Tensor]:
    """Summed over the proposals and every layer, each with its own matching unless the losses are `graded`."""
    terms: dict[str, Any] = defaultdict(float)

    def add(stage: BoxOutput, own: Truth) -> None:
        pairs = match(*stage[:2], own) if contrast or not graded else None
        losses = graded_losses(*stage[:2], own) if graded or pairs is None else set_losses(*stage[:2], own, pairs)
        if contrast and pairs is not None and stage.states is not None:
            losses["contrast"] = contrastive_loss(stage.states[pairs[0], pairs[1]], own.classes[pairs[0], pairs[2]])
        for name, term in losses.items():
            terms[name] = terms[name] + term

    if found.proposals is not None:
        add(found.proposals, truth)
    for layer in found.layers:
        add(BoxOutput(*(part if part is None else part[:, : found.num_queries] for part in layer)), truth)  # type: ignore[arg-type]
        if layer.logits.shape[1] > found.num_queries:
            add(BoxOutput(*(part[:, found.num_queries :] for part in layer[:2])), truth.repeated(REPEATS))
    return dict(terms)
