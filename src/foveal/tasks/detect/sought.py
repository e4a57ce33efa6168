"""What a search looks for, and which of the boxes that it meets are its answer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.likeness import OwlFeatures
from foveal.models.detector.proposals import ABSENT_LOGIT, ExampleEmbedding
from foveal.models.detector.prototypes import Rule, box_features, probed, resized
from foveal.tasks.detect.overlaps import box_iou, nms
from foveal.tasks.detect.preprocessing import View
from foveal.tasks.detect.search import MAX_DETECTIONS, Boxes, logit_of, merged, search_view

SAME_OBJECT = 0.8  # The IoU above which boxes of two labels are one object.
_SAME_PLACE = 0.5  # And from which another box speaks for the same one.
# A box's logit falls by a part of a negative example's lead in likeness, and steeply once that lead is clear. A thing
# that was left unlabelled or boxed badly is often given as a negative, and must not take its whole kind with it.
_DOUBT, _STEEP, _CLEAR = 0.25, 4.0, 1.5  # The last is for each backbone.
CANDIDATE = 1e-4  # A prototype's score, before its probe, that makes a box a candidate.

Parts = Sequence[Sequence[Boxes]]  # For each view of an image, the boxes of each wanted embedding.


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
    singly: bool = False  # Whether boxes round crowds are dropped. Training teaches that, but OWL-ViT draws them.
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
            return [Boxes(np.empty((0, 4), np.float32), np.empty(0, np.float32))] * len(self.labels)
        least = min(rule.threshold for rule in self.rules.values())
        if not self.probes:
            wanted = self.embeddings.repeated(torch.arange(len(self.labels)))
            found = search_view(model, target, view, wanted, logit_of(least))
            found = [x.lowered(self.handicaps.get(row, 0.0)) for row, x in enumerate(found)]
            return self._corrected(found, model, target, view) if self.against else found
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
        each = (view[row].reaching(logit_of(rule.threshold)) for view in parts for row in rows)
        return merged(each, rule.overlap, singly=self.singly)

    def _corrected(self, found: list[Boxes], model: IADETR, target: PaddedImages, view: View) -> list[Boxes]:
        """Each box first suppresses its lesser copies, which would otherwise take its place."""
        alike, corrected = likenesses(model, target, view, self.embeddings), []
        clear = _CLEAR * (1 + bool(model.backbone.second_channels))
        for label, own in zip(self.labels, found, strict=True):
            wanted = [x for x, name in zip(alike, self.labels, strict=False) if name == label]
            if unwanted := [
                x for x, names in zip(alike[len(self.labels) :], self.against, strict=True) if label in names
            ]:
                own = merged([own], self.rules[label].overlap)
                lead = np.maximum(_best_at(own.corners, unwanted) - _best_at(own.corners, wanted), 0)
                own = own.lowered(_DOUBT * lead + _STEEP * np.maximum(lead - clear, 0))
            corrected.append(own)
        return corrected


def reading_on(model: IADETR) -> float:
    """The score at which a prototype takes further proposals. Without OWL-ViT, all start at 0.01."""
    return 0.005 if model.on_owl else 0.05


def candidates(
    model: IADETR, target: PaddedImages, view: View, embeddings: ExampleEmbedding, least: float = 1.0
) -> Iterator[Candidates]:
    """For each prototype, the boxes that its probes see. A tiny threshold, `least`, adds some."""
    floor, paging = logit_of(min(least, CANDIDATE)), logit_of(reading_on(model))
    for found in search_view(model, target, view, embeddings, floor, paging_logit=paging):
        boxes, logits = (torch.from_numpy(x).to(target.data.device) for x in (view.in_fractions(found[0]), found[1]))
        yield Candidates(boxes, logits, box_features(model.backbone, target, boxes[None])[0])


def likenesses(model: IADETR, target: PaddedImages, view: View, embeddings: ExampleEmbedding) -> list[Boxes]:
    """On OWL-ViT with no bars, since those would favour a vague example. Other detectors have only their logits."""
    if not model.on_owl:
        return search_view(model, target, view, embeddings, -math.inf, MAX_DETECTIONS)
    patches = OwlFeatures.of(target, model.backbone.second_channels)
    boxes = view.in_pixels(patches.boxes[0].cpu().numpy())
    return [Boxes(boxes, x) for x in model.likeness.raw(patches, embeddings.vector).cpu().numpy()]


def _best_at(boxes: np.ndarray, searches: Sequence[Boxes]) -> np.ndarray:
    corners, logits = (np.concatenate(side) for side in zip(*searches, strict=True))
    return np.where(box_iou(boxes, corners) >= _SAME_PLACE, logits, ABSENT_LOGIT).max(1, initial=ABSENT_LOGIT)
