"""What is fitted before the aggregators train: the top-k probe, and the selector that learns from it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from foveal.console import Console
from foveal.data.modalities.tiles.bags import Bag, TileSet, unusualness
from foveal.errors import ModelError
from foveal.models.tiles.aggregators import TopKProbe
from foveal.models.tiles.classifier import TileClassifier
from foveal.models.tiles.probe import Fitted, Whitening, fit_detector, fit_probe
from foveal.models.tiles.selector import Lesson
from foveal.tasks.classify.metrics import one_of_each

Marks = Callable[[TileSet], Tensor]  # Whether each image has each class.

_TAUGHT_IMAGES = 80  # Of each split.
_PEAKS, _HARD, _EASY, _ROUNDS = 3, 16, 32, 2
_BACKGROUND_WEIGHT = 0.2  # Of an image whose class has no look of its own, and so nothing that must be found.


def fitted_probe(train: TileSet, rows: Tensor, truth: Tensor, folds: Tensor, title: str, console: Console) -> Fitted:
    """`truth` and `folds` are those of these `rows`."""
    with console.counting(title, len(rows)) as advance:
        bags = train.bags(rows.tolist(), advance)
    if not (means := torch.stack([bag.mean for bag in bags])).isfinite().all():
        raise ModelError("The backbone gives features that are not finite. Restore it from a copy.")
    return fit_probe([bag.features for bag in bags], means, truth, folds, train.reader.model.num_classes)


def install(fitted: Fitted, probe: TopKProbe) -> None:
    probe.load_state_dict({"weight": fitted.weight, "bias": fitted.bias})
    probe.top = fitted.top


@torch.no_grad()
def fit_selector(model: TileClassifier, train: TileSet, val: TileSet, marks: Marks, console: Console) -> None:
    """The probe's evidence in the full images is the only teacher."""
    probe, selector, reader = model.head.probe, model.head.selector, train.reader
    if probe.top is None:
        return
    views: list[list[tuple[Bag, Bag, Tensor, bool]]] = [[], []]
    rows = [one_of_each(images.targets, _TAUGHT_IMAGES).tolist() for images in (train, val)]
    with console.counting("Coarse views", sum(map(len, rows))) as advance:
        for own, images, indices in zip(views, (train, val), rows, strict=True):
            shows = (marks(images) & probe.is_visible.cpu()).any(1)
            for index in indices:
                with reader.open(images.records[index].input) as image:
                    coarse = reader.coarse_view(image, unusualness)
                bag = images.bag(index)
                evidence = probe.evidence(probe(bag.features.to(probe.weight))).float().cpu()
                coarse = images.shelf.put(coarse) if images.shelf else coarse
                own.append((bag, coarse, evidence, bool(shows[index])))
                advance()
    weight, bias = _saliency(views[0])
    selector.saliency.load_state_dict({"weight": weight, "bias": bias})

    def lesson(bag: Bag, coarse: Bag, evidence: Tensor, shows: bool) -> Lesson:
        glimpse, grid = reader.glimpse(coarse, bag.grid), bag.grid
        most = evidence.min().repeat(grid.tiles).scatter_reduce(0, grid.tile_at(bag.coords), evidence, "amax")
        return Lesson(glimpse, most.view(grid.shape)[*glimpse.places.T], 1.0 if shows else _BACKGROUND_WEIGHT)

    # On the CPU, since the steps are tiny.
    selector.cpu().fit(*([lesson(*view) for view in own] for own in views))
    selector.to(probe.weight.device)


def _saliency(views: Sequence[tuple[Bag, Bag, Tensor, bool]]) -> tuple[Tensor, Tensor]:
    """A linear layer that tells the coarse patches over the probe's peaks from those far from any."""
    whiten, positives, apart = Whitening.of([coarse.features for _, coarse, *_ in views]), [], []
    for bag, coarse, evidence, shows in views:
        peaks = bag.coords[evidence.topk(min(_PEAKS, len(evidence))).indices]
        distances = ((coarse.coords[:, None] - peaks) * coarse.grid.sides).abs().amax(2)
        positives += [coarse.features[distances.argmin(0)]] * shows
        apart.append((distances.amin(1) > 4 * shows).nonzero()[:, 0])
    bags = [coarse.features for _, coarse, *_ in views]
    negatives = [own[rows[:: len(rows) // _EASY | 1]] for own, rows in zip(bags, apart, strict=True)]
    negatives.append(whiten.mean[None].half())  # Small images may have no patch that is far from a peak.
    for _ in range(_ROUNDS + 1):
        weight, bias = whiten.undone(fit_detector(whiten(torch.cat(positives)), whiten(torch.cat(negatives)))[None])
        for own, rows in zip(bags, apart, strict=True):
            negatives.append(own[rows[(own[rows].float() @ weight[0]).topk(min(_HARD, len(rows))).indices]])
    return weight, bias
