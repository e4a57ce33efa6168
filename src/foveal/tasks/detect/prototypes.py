"""Fitting what `predict` needs: an embedding of each trained class, probes that correct its boxes, and its rule."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.console import Console
from foveal.data.layouts.boxes import Scene
from foveal.models.detector.boxes import pairwise_iou, xyxy_to_cxcywh
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.proposals import ExampleEmbedding
from foveal.models.detector.prototypes import SHAPES, Prototypes, probed, resized
from foveal.tasks.detect.counting import best_rules, parts_of
from foveal.tasks.detect.episodes import Instance, drawn, in_drawn_order
from foveal.tasks.detect.features import ExampleFeatures
from foveal.tasks.detect.metrics import embed, match_boxes, true_boxes
from foveal.tasks.detect.overlaps import box_iou, nms
from foveal.tasks.detect.search import concatenated
from foveal.tasks.detect.sought import Sought, candidates

_EXAMPLES = 32
PROBED_VIEWS = 600  # The most training images or tiles that the probes are fitted on.
_FEW_SCENES, _FOLDS = 60, 4  # A smaller validation split is made up with training images, by cross-validation.
_DUPLICATE, _WRONG_BOXES, _BOXES_EACH = 0.7, 8, 6  # A view gives a class so many boxes, and more for each true one.
_POOR, _GOOD = 0.4, 0.7  # The IoUs at which a box's target is 0 and 1.
_NEAR = 0.3  # The IoU from which a box teaches sizes.
_DECAY, _RIDGE = 0.1, 3.0


class Samples(NamedTuple):
    """Candidates for one class."""

    boxes: Tensor
    logits: Tensor
    features: Tensor
    nearest: Tensor  # The true box that each overlaps most, or else an empty one.
    scenes: Tensor  # The number of each one's.


@torch.no_grad()
def fit_prototypes(
    model: IADETR,
    features: ExampleFeatures,
    pool: Mapping[str, list[Instance]],
    train: Sequence[Scene],
    val: Sequence[Scene],
    console: Console,
) -> Prototypes:
    """`pool` has the training boxes that can serve as examples, by class."""
    labels, train = list(pool), _spread(train, features)
    embeddings = concatenated([_prototype(model, features, in_drawn_order(x, 0)[:_EXAMPLES]) for x in pool.values()])
    own = Prototypes.of(labels, model.threshold, embeddings)
    spare = train[: max(0, _FEW_SCENES - len(val))]
    with console.counting("Fitting the trained classes", len(train) + len(val) + len(spare)) as advance:
        by_view = []
        for number, scene in enumerate(train):
            by_view += _samples(model, features, own, scene, number)
            advance()
        samples = [Samples(*map(torch.cat, zip(*each, strict=True))) for each in zip(*by_view, strict=True)]

        def probes(left_out: int) -> list[tuple[Tensor, Tensor]]:
            kept = (Samples(*(part[x.scenes % _FOLDS != left_out] for part in x)) for x in samples)
            return [(probe.to(own.vector.device), sizes.to(own.vector.device)) for probe, sizes in map(_probes, kept)]

        sought, found = Sought(embeddings, labels, own.rule_of_each(model.nms), probes=probes(-1)), []
        own.probes, own.sizes = map(torch.stack, zip(*sought.probes, strict=True))
        for fold, scenes in [(-1, val), *((x, spare[x::_FOLDS]) for x in range(min(_FOLDS, len(spare))))]:
            asked = sought if fold < 0 else replace(sought, probes=probes(fold))
            for scene in scenes:
                found.append((scene, parts_of(model, features, asked, scene)))
                advance()
    own.threshold, own.rules = best_rules(labels, found, model.nms)
    return own


def _spread(scenes: Sequence[Scene], features: ExampleFeatures) -> list[Scene]:
    """The classes take turns to give one, and so does the background."""
    by_class: dict[str, list[Scene]] = {}
    for scene in sorted(scenes, key=lambda x: drawn(x.path.stem)):
        for label in {box.label for box in scene.boxes} or {""}:
            by_class.setdefault(label, []).append(scene)
    chosen, room = [], PROBED_VIEWS
    for scene in dict.fromkeys(chain(*zip_longest(*(by_class[label] for label in sorted(by_class))))):
        if scene and room > 0:
            chosen.append(scene)
            room -= len(features.views(scene))
    return chosen


def _prototype(model: IADETR, features: ExampleFeatures, examples: list[Instance]) -> ExampleEmbedding:
    """On OWL-ViT their mean. Other backbones' grids of tokens differ, so there it is the most typical."""
    each = [embed(model, features, example) for example in examples]
    if model.on_owl:
        return concatenated(each).mean()
    vectors = F.normalize(torch.cat([embedding.vector for embedding in each]))
    return each[int((vectors @ vectors.mean(0)).argmax())]


def _samples(
    model: IADETR, features: ExampleFeatures, own: Prototypes, scene: Scene, number: int
) -> list[list[Samples]]:
    """By view and class."""
    by_view = []
    for view, target in features.encoded(scene):
        by_view.append(row := list[Samples]())
        for label, found in zip(own.labels, candidates(model, target, view, own.embeddings), strict=True):
            boxes, logits, described = (x.cpu().numpy() for x in found)
            true, crowds = (view.in_fractions(true_boxes(scene, label, crowds=x)) for x in (False, True))
            best, rest = np.split(nms(boxes, logits, _DUPLICATE), [_WRONG_BOXES + _BOXES_EACH * len(true)])
            # A probe that had met none of the poor boxes could give them any score.
            kept = np.concatenate([best, rest[:: max(1, len(rest) // (_WRONG_BOXES * (1 + bool(len(true)))))]])
            kept, true = kept[match_boxes(boxes[kept], true, crowds)[1]], np.pad(true, ((1, 0), (0, 0)))
            nearest = true[box_iou(boxes[kept], true).argmax(1)]
            parts = boxes[kept], logits[kept], described[kept].astype("f2"), nearest, np.full_like(kept, number)
            row.append(Samples(*map(torch.from_numpy, parts)))
    return by_view


def _probes(own: Samples) -> tuple[Tensor, Tensor]:
    """The sizes come first, by ridge regression, since the resized boxes are those to be scored."""

    def overlaps(boxes: Tensor) -> Tensor:
        return pairwise_iou(boxes[:, None], own.nearest[:, None])[:, 0, 0]

    features, is_near = own.features.float(), overlaps(own.boxes) > _NEAR
    shapes, (found, true) = (
        features[is_near, -SHAPES:],
        (xyxy_to_cxcywh(x[is_near])[:, 2:] for x in (own.boxes, own.nearest)),
    )
    mean = shapes.sum(0) / max(len(shapes), 1)
    x = F.pad(shapes - mean, (1, 0), value=1)
    sizes = torch.linalg.solve(x.T @ x + _RIDGE * torch.eye(1 + SHAPES), x.T @ (true / found).log())
    sizes[0] -= mean @ sizes[1:]
    targets = ((overlaps(resized(sizes, own.boxes, features)) - _POOR) / (_GOOD - _POOR)).clamp(0, 1)
    return _probe(own.logits, features, targets), sizes


def _probe(logits: Tensor, features: Tensor, targets: Tensor) -> Tensor:
    """A logistic regression that starts from the logits, and is pulled back to them."""
    mean, weights = features.sum(0) / max(len(features), 1), torch.zeros(2 + features.shape[1], requires_grad=True)
    features, optimizer = (
        features - mean,
        torch.optim.LBFGS([weights], max_iter=60, tolerance_change=1e-3, line_search_fn="strong_wolfe"),
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = F.binary_cross_entropy_with_logits(probed(weights, logits, features), targets, reduction="sum")
        (total := total + weights[:2].square().sum() + _DECAY * weights[2:].square().sum()).backward()
        return total

    optimizer.step(loss)
    weights = weights.detach()
    weights[1] -= mean @ weights[2:]
    return weights
