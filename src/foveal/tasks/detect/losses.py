"""IA-DETR's matching and losses. Boxes are centres and sizes, as fractions of the image."""

from collections import defaultdict
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from foveal.models.detector.boxes import cxcywh_to_xyxy, pairwise_iou
from foveal.models.detector.decoder import BoxOutput
from foveal.models.detector.iadetr import Detections
from foveal.parallel import rows

ALPHA, FOCAL, L1, GIOU, CONTRAST, TEMPERATURE = 0.25, 2.0, 5.0, 2.0, 2.0, 0.5
REPEATS = 6  # Of the truth, for the extra queries.
_POOR, _GOOD = 0.4, 0.8


class GroundTruth(NamedTuple):
    boxes: Float[Tensor, "b t 4"]
    kinds: Int[Tensor, "b t"]  # 0 matches the example, 1 is another object, and -1 is padding.
    classes: Int[Tensor, "b t"]  # -1 for a box with no class.

    def repeated(self, times: int) -> "GroundTruth":
        return GroundTruth(*(part.repeat_interleave(times, 1) for part in self))


def generalised_iou(a: Float[Tensor, "*#batch 4"], b: Float[Tensor, "*#batch 4"]) -> Float[Tensor, " *batch"]:
    """With broadcasting, which torchvision's lacks."""
    (low_a, high_a), (low_b, high_b) = ((x[..., :2] - x[..., 2:] / 2, x[..., :2] + x[..., 2:] / 2) for x in (a, b))
    intersection = _area((torch.minimum(high_a, high_b) - torch.maximum(low_a, low_b)).clamp(min=0))
    union = (_area(a[..., 2:]) + _area(b[..., 2:]) - intersection).clamp(min=1e-12)
    hull = _area(torch.maximum(high_a, high_b) - torch.minimum(low_a, low_b)).clamp(min=1e-12)
    return intersection / union - (hull - union) / hull


def _area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def _focal(logits: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of each logit if it is a positive, and if it is a negative."""
    p = logits.sigmoid()
    return ALPHA * (1 - p) ** 2 * F.softplus(-logits), (1 - ALPHA) * p**2 * F.softplus(logits)


@torch.no_grad()
def match(
    logits: Float[Tensor, "b k kinds"], boxes: Float[Tensor, "b k 4"], truth: GroundTruth
) -> Int[Tensor, "3 pairs"]:
    """The sample, the query and the true box of each pair in the cheapest one-to-one matching."""
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    positive, negative = _focal(logits)
    kinds = truth.kinds.clamp(0, logits.shape[2] - 1)[:, None].expand(-1, logits.shape[1], -1)
    found, true = boxes[:, :, None], truth.boxes[:, None]
    cost = FOCAL * (positive - negative).gather(2, kinds) + L1 * (found - true).abs().sum(3)
    costs = (cost - GIOU * generalised_iou(found, true)).nan_to_num(0, 0, 0).cpu().numpy()
    pairs = []
    for sample, real in enumerate((truth.kinds >= 0).cpu().numpy()):
        indices = real.nonzero()[0]
        queries, chosen = linear_sum_assignment(costs[sample][:, indices])
        pairs += [(sample, *pair) for pair in zip(queries.tolist(), indices[chosen].tolist(), strict=True)]
    return torch.tensor(pairs, dtype=torch.long, device=logits.device).view(-1, 3).T


def set_losses(logits: Tensor, boxes: Tensor, truth: GroundTruth, pairs: Tensor) -> dict[str, Tensor]:
    """Weighted, and divided by the number of true boxes. Proposals have one logit, which stands for every kind."""
    sample, query, index = pairs
    wanted = torch.zeros_like(logits, dtype=torch.bool)
    wanted[sample, query, truth.kinds[sample, index].clamp(max=logits.shape[2] - 1)] = True
    found, true, count = boxes[sample, query], truth.boxes[sample, index], rows.mean_divisor((truth.kinds >= 0).sum())
    return {
        "score": FOCAL * torch.where(wanted, *_focal(logits)).sum() / count,
        "l1": L1 * (found - true).abs().sum() / count,
        "giou": GIOU * (1 - generalised_iou(found, true)).sum() / count,
    }


def graded_losses(
    logits: Float[Tensor, "b k 2"], boxes: Float[Tensor, "b k 4"], truth: GroundTruth
) -> dict[str, Tensor]:
    """Ours, for proposals that are good already. There is no matching: a box's target grows with its IoU.

    The first logit learns from the boxes that match the example. The second, and the boxes, learn from all of them.
    """
    true, kinds = F.pad(truth.boxes, (0, 0, 0, 1)), F.pad(truth.kinds, (0, 1), value=-1)[:, None]  # There may be none.
    ious = pairwise_iou(cxcywh_to_xyxy(boxes.detach()), cxcywh_to_xyxy(true))
    grades = ((ious - _POOR) / (_GOOD - _POOR)).clamp(0, 1)
    wanted = torch.stack([(grades * (kinds == 0)).amax(2), (grades * (kinds >= 0)).amax(2)], 2)
    nearest, weights = true.gather(1, ious.argmax(2)[..., None].expand_as(boxes)), ious.amax(2) * (ious.amax(2) > _POOR)
    weights = weights / rows.mean_divisor(weights.sum())
    return {
        "score": F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
        / rows.mean_divisor(wanted[..., 1].sum()),
        "l1": L1 * ((boxes - nearest).abs().sum(2) * weights).sum(),
        "giou": GIOU * ((1 - generalised_iou(boxes, nearest)) * weights).sum(),
    }


def contrastive_loss(vectors: Float[Tensor, "n d"], classes: Int[Tensor, " n"]) -> Tensor:
    """Each ordered pair of one class against all the other vectors, which are detached. Class -1 is never a pair."""
    vectors, classes = rows.all_gather_uneven(F.normalize(vectors.float())), rows.all_gather_uneven(classes)
    same = classes[:, None] == classes
    against = (vectors @ vectors.detach().T / TEMPERATURE).masked_fill(same, -1e4).logsumexp(1, keepdim=True)
    pairs = same & (classes >= 0)[:, None]
    sizes = pairs.sum(1).clamp(min=1)
    by_class = F.softplus(against - vectors @ vectors.T / TEMPERATURE) * pairs / sizes[:, None] ** 2
    return CONTRAST * by_class.sum() / ((classes >= 0) / sizes).sum().clamp(min=1)


def detection_losses(
    found: Detections, truth: GroundTruth, *, contrast: bool = False, graded: bool = False
) -> dict[str, Tensor]:
    """Summed over the proposals and every layer, each with its own matching unless the losses are `graded`."""
    terms: dict[str, Any] = defaultdict(float)

    def add(stage: BoxOutput, own: GroundTruth) -> None:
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
