"""What a search looks for, and which of the boxes that it meets are its answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.proposals import ExampleEmbedding
from foveal.models.detector.prototypes import Rule, box_features, probed, resized
from foveal.tasks.detect.overlaps import box_iou, nms
from foveal.tasks.detect.preprocessing import View
from foveal.tasks.detect.search import Boxes, logit_of, merged, search_view

SAME_OBJECT = 0.8  # The IoU above which boxes of two labels are one object.
_SAME_PLACE = 0.5  # And above which a negative example's box speaks against another.
_PENALTY = 2.0  # A box's logit falls by so many times a negative example's lead.
# A prototype's scores, before its probe, that make a box a candidate, and that make the decoder take further proposals.
CANDIDATE, READING_ON = 1e-4, 0.005

Parts = Sequence[Sequence[Boxes]]  # For each view of an image, the boxes of each embedding.


class Candidates(NamedTuple):
    boxes: Tensor  # Corners, as fractions of the view.
    logits: Tensor
    features: Tensor


@dataclass(frozen=True)
class Sought:
    embeddings: ExampleEmbedding  # The wanted ones, and then the negative ones.
    labels: Sequence[str]  # Of each wanted one.
    rules: Mapping[str, Rule]  # By label.
    against: Sequence[Sequence[str]] = ()  # For each negative one, the labels that it speaks against.
    handicaps: Mapping[int, float] = field(default_factory=dict)  # What some rows' logits are lowered by.
    probes: Sequence[tuple[Tensor, Tensor]] = ()  # Each one's for logits and for sizes, if they are prototypes.

    @classmethod
    def trained(cls, model: IADETR) -> "Sought":
        own = model.prototypes
        assert own
        probes = () if own.probes is None else list(zip(own.probes, own.sizes, strict=True))
        return cls(own.embeddings, own.labels, own.rule_of_each(model.nms), probes=probes)

    def at(self, threshold: float) -> "Sought":
        return replace(self, rules={label: x._replace(threshold=threshold) for label, x in self.rules.items()})

    def in_view(self, model: IADETR, target: PaddedImages | None, view: View) -> list[Boxes]:
        """There is no `target` if the view is blank."""
        if target is None:
            return [Boxes(np.empty((0, 4), np.float32), np.empty(0, np.float32))] * len(self.embeddings.vector)
        least = min(rule.threshold for rule in self.rules.values())
        if not self.probes:
            return search_view(model, target, view, self.embeddings, logit_of(least))
        found = []
        for (probe, sizes), x in zip(self.probes, candidates(model, target, view, self.embeddings, least), strict=True):
            boxes, logits = resized(sizes, x.boxes, x.features), probed(probe, x.logits, x.features)
            found.append(Boxes(view.in_pixels(boxes.cpu().numpy()), logits.cpu().numpy()))
        return found

    def answer(self, parts: Parts) -> tuple[Boxes, list[str]]:
        """By falling score, with their labels. A box that suits several labels goes to its best."""
        by_label = {label: self._boxes_of(label, parts) for label in self.rules}
        boxes, logits = (np.concatenate(side) for side in zip(*by_label.values(), strict=True))
        names = [label for label, own in by_label.items() for _ in own.logits]
        overlap = SAME_OBJECT if len(by_label) > 1 else 1.0
        order = nms(boxes, logits, overlap)
        return Boxes(boxes[order], logits[order]), [names[index] for index in order]

    def _boxes_of(self, label: str, parts: Parts) -> Boxes:
        rule, rows = self.rules[label], [row for row, own in enumerate(self.labels) if own == label]
        least = logit_of(rule.threshold)
        each = (view[row].lowered(self.handicaps.get(row, 0.0)) for view in parts for row in rows)
        boxes, logits = merged((x.reaching(least) for x in each), rule.overlap)
        if rows := [row for row, own in enumerate(self.against, len(self.labels)) if label in own]:
            rivals = merged((view[row] for view in parts for row in rows), _SAME_PLACE)
            logits = logits - _PENALTY * np.array([_lead(rivals, *x) for x in zip(boxes, logits, strict=True)], "f4")
        return Boxes(boxes, logits).reaching(least)


def candidates(
    model: IADETR, target: PaddedImages, view: View, embeddings: ExampleEmbedding, least: float = 1.0
) -> Iterator[Candidates]:
    """For each prototype, the boxes that its probes see. A tiny threshold, `least`, adds some."""
    floor, paging = logit_of(min(least, CANDIDATE)), logit_of(READING_ON)
    for found in search_view(model, target, view, embeddings, floor, paging_logit=paging):
        boxes, logits = (torch.from_numpy(x).to(target.data.device) for x in (view.in_fractions(found[0]), found[1]))
        yield Candidates(boxes, logits, box_features(model.backbone, target, boxes[None])[0])


def _lead(rivals: Boxes, box: np.ndarray, logit: float) -> float:
    is_near = box_iou(box[None], rivals.corners)[0] >= _SAME_PLACE
    return rivals.logits[is_near].max(initial=logit) - logit
