"""Fit the top-k probe from image labels alone.

One label for 10,000 patches gives gradient descent too little to go on: it finds some patch that happens to tell each
training image apart. So a class's detector starts from patches that recur in its images and in no others, as in Song
et al. (2014), and is then refitted on its own best patches against the hardest negatives (Andrews et al., 2002).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.models.pretrained.probe import Features, fit_heads

TOPS = 3, 24  # The patches that are pooled for a small sign, and for a larger one.

_SAMPLE, _SHRINKAGE = 25_000, 0.5
_CORESET, _CORESET_WIDTH, _CORESET_SOURCE = 192, 128, 4096
_SEED_IMAGES = 40  # Of the class, and of the others.
_ROUNDS, _POSITIVES, _HARD, _EASY, _PENALTY = 2, 3, 16, 20, 3000.0
_MEAN_PENALTY = 10.0
_CLEARLY = 0.8  # A detector for the last class, or a wider pooling, must bring the loss down to this fraction.


class Fitted(NamedTuple):
    """A linear layer and its pooling, and the logits that each image got from a fit that had not seen it."""

    weight: Tensor
    bias: Tensor
    top: int | None
    held_out: Tensor
    loss: float


class Whitening(NamedTuple):
    mean: Tensor
    matrix: Tensor  # Its first columns are the axes of greatest variance.

    @classmethod
    def of(cls, bags: Sequence[Tensor]) -> "Whitening":
        # An odd step, since the patches of a tile come in a regular order.
        sample = torch.cat([bag[:: len(bag) * len(bags) // _SAMPLE | 1].float() for bag in bags])
        values, axes = torch.linalg.eigh(torch.cov(sample.T, correction=0).double())
        values = values.clamp(min=0) + _SHRINKAGE * values.mean() + 1e-9
        return cls(sample.mean(0), (axes * values.rsqrt()).float().flip(1))

    def __call__(self, features: Tensor) -> Tensor:
        return (features.float() - self.mean) @ self.matrix

    def undone(self, layers: Tensor) -> tuple[Tensor, Tensor]:
        """The weights and biases on raw features, of layers on whitened ones whose last column is the bias."""
        weight = layers[:, :-1] @ self.matrix.T
        return weight, layers[:, -1] - weight @ self.mean


@torch.no_grad()
def fit_probe(bags: Sequence[Tensor], means: Tensor, targets: Tensor, folds: Tensor, num_classes: int) -> Fitted:
    """The pooling with the least loss across `folds`. A bag has an image's patches, and `means` their exact means.

    `targets` are classes, or for several labels a mark for each class.
    """
    whiten, trained = Whitening.of(bags), _training_sets(folds)
    coresets = [_coreset(bag, whiten) for bag in bags]
    marks = targets if targets.ndim == 2 else targets[:, None] == torch.arange(num_classes)
    found = [_fit_detectors(bags, coresets, whiten, positive, trained) for positive in marks.T]
    weight, bias = whiten.undone(torch.stack([layers[-1] for layers, _ in found]))
    best = torch.stack(
        [scores[torch.arange(len(bags)), :, folds.clamp(max=len(trained) - 1)] for _, scores in found], 2
    )
    candidates = []
    for top in TOPS:
        pooled = best[:, :top].nanmean(1)
        every = _calibrated(pooled, targets, torch.ones(num_classes))
        others = (_calibrated(pooled, targets, 1 - row) for row in torch.eye(num_classes) if targets.ndim == 1)
        fewer = min(others, key=lambda x: x[2], default=every)
        gain, offset, loss = every if every[2] < _CLEARLY * fewer[2] else fewer
        if gain.any():
            candidates.append(Fitted(weight * gain[:, None], bias * gain + offset, top, pooled * gain + offset, loss))
    candidates.append(fit_pooled(Features(means, targets), folds, num_classes))
    # Pooling fewer patches holds up better when an image is larger than those of training.
    return min(enumerate(candidates), key=lambda pair: pair[1].loss / _CLEARLY ** pair[0])[1]


@torch.no_grad()
def fit_pooled(train: Features, folds: Tensor, num_classes: int) -> Fitted:
    """Logistic regression on one feature for each image."""
    held_out, trained = torch.zeros(len(folds), num_classes), _training_sets(folds)
    for fold, rows in enumerate(trained):
        part = Features(train.values[rows], train.targets[rows])
        (head,) = fit_heads(part, num_classes, balance=True, penalties=(_MEAN_PENALTY,))
        own = folds.clamp(max=len(trained) - 1) == fold
        logits = head(train.values[own])
        held_out[own] = (logits if train.targets.ndim == 2 else logits.log_softmax(1)).clamp(-30, 30)
    gain, offset, loss = _calibrated(held_out, train.targets, torch.ones(num_classes), shared=True)
    weight = head.weight / head.std
    bias = head.bias - weight @ head.mean
    return Fitted(weight * gain[:, None], bias * gain + offset, None, held_out * gain + offset, loss)


def _training_sets(folds: Tensor) -> list[Tensor]:
    """Without each fold in turn, and then with all. One fold alone cannot be held out."""
    count = int(folds.max()) + 1
    return [*(folds != fold for fold in range(count) if count > 1), torch.ones_like(folds, dtype=torch.bool)]


def _coreset(bag: Tensor, whiten: Whitening) -> Tensor:
    """Whitened patches that cover the bag, by farthest-point sampling, which is sure to keep the rare ones."""
    x = (bag.float() - whiten.mean) @ whiten.matrix[:, :_CORESET_WIDTH]
    norms, kept = x.square().sum(1), torch.arange(len(x))
    if len(x) > _CORESET_SOURCE:  # Most of a large bag is ordinary.
        kept = torch.cat([norms.topk(_CORESET_SOURCE // 2).indices, kept[:: 2 * len(x) // _CORESET_SOURCE | 1]])
    x, norms, chosen = x[kept], norms[kept], []
    distances = norms.clone()
    for _ in range(min(_CORESET, len(x))):
        chosen.append(index := int(distances.argmax()))
        torch.minimum(distances, torch.addmv(norms + norms[index], x, x[index], alpha=-2), out=distances)
    return whiten(bag[kept[chosen]])


def _seeds(coresets: Sequence[Tensor], positive: Tensor, trained: Sequence[Tensor]) -> Tensor:
    """For each training set, the mean of the patches whose likes best tell the class's images from the others."""
    own, others = (
        x[:: -(-len(x) // _SEED_IMAGES) or 1] for x in (positive.nonzero()[:, 0], (~positive).nonzero()[:, 0])
    )
    candidates = torch.cat([coresets[index] for index in own])
    source = own.repeat_interleave(torch.tensor([len(coresets[index]) for index in own]))
    unit = F.normalize(candidates)
    among_own, among_others = (
        torch.stack([(unit @ F.normalize(coresets[index]).T).amax(1) for index in images], 1)
        for images in (own, others)
    )
    among_own[source[:, None] == own] = torch.nan  # A patch is always like itself.
    seeds = torch.zeros(len(trained), candidates.shape[1] + 1)
    for seed, rows in zip(seeds, trained, strict=True):
        if rows[own].any():
            (mean, variance), (other_mean, other_variance) = (
                _moments(x[:, rows[images]]) for x, images in ((among_own, own), (among_others, others))
            )
            contrast = (mean - other_mean) / ((variance + other_variance) / 2 + 1e-3).sqrt()
            best = torch.stack([contrast.where(source == index, -math.inf).argmax() for index in own[rows[own]]])
            # Where the sign is faint, an image's best patch is often something else.
            seed[:-1] = candidates[best[contrast[best].topk(-(-len(best) // 3)).indices]].mean(0)
    return seeds


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    mean = x.nanmean(1, keepdim=True)
    return mean[:, 0].nan_to_num(), (x - mean).square().nanmean(1).nan_to_num()


def _fit_detectors(
    bags: Sequence[Tensor], coresets: Sequence[Tensor], whiten: Whitening, positive: Tensor, trained: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """A layer for each training set, and each bag's highest scores by them: (bags, top, sets), padded with NaN."""

    def search(layers: Tensor) -> list[tuple[Tensor, Tensor]]:
        weight, bias = whiten.undone(layers)
        return [F.linear(bag.float(), weight, bias).topk(min(len(bag), max(TOPS)), 0) for bag in bags]

    found = search(layers := _seeds(coresets, positive, trained))
    negatives = [[coresets[index][-_EASY:] for index in (rows & ~positive).nonzero()[:, 0]] for rows in trained]
    for _ in range(_ROUNDS):
        for fold, rows in enumerate(trained):
            if negatives[fold] and (rows & positive).any():
                positives, hard = (
                    whiten(torch.cat([bags[i][found[i][1][:count, fold]] for i in (rows & side).nonzero()[:, 0]]))
                    for side, count in ((positive, _POSITIVES), (~positive, _HARD))
                )
                negatives[fold].append(hard)
                layers[fold] = fit_detector(positives, torch.cat(negatives[fold]))
        found = search(layers)
    return layers, torch.stack([F.pad(x, (0, 0, 0, max(TOPS) - len(x)), value=torch.nan) for x, _ in found])


def fit_detector(positives: Tensor, negatives: Tensor) -> Tensor:
    """Logistic regression on whitened features, by Newton's method. The bias comes last.

    Both sides weigh the same however many there are, so that the scores of every fold are on one scale.
    """
    x = F.pad(torch.cat([positives, negatives]), (0, 1), value=1.0)
    targets = (torch.arange(len(x)) < len(positives)).float()
    weights = 100 * (targets / len(positives) + 2 * (1 - targets) / len(negatives))
    layer, penalty = torch.zeros(x.shape[1]), F.pad(torch.full((x.shape[1] - 1,), _PENALTY), (0, 1), value=1e-3)
    for _ in range(5):
        p = (x @ layer).sigmoid()
        hessian = (x.T * (weights * p * (1 - p))) @ x + penalty.diag()
        layer -= torch.linalg.solve(hessian, x.T @ (weights * (p - targets)) + penalty * layer)
    return layer


def _calibrated(scores: Tensor, targets: Tensor, used: Tensor, *, shared: bool = False) -> tuple[Tensor, Tensor, float]:
    """A gain that is not negative and an offset for each class's score, and their loss. Classes count equally.

    As in Platt's scaling the targets are smoothed by the counts, so that a few images that separate well give no
    certainty. The loss is that of the true targets.
    """
    if targets.ndim == 2:  # Each class against its absence, which has no look of its own.
        pairs = zip(F.pad(scores.T[..., None], (1, 0)), targets.T.long(), strict=True)
        gains, offsets, losses = zip(*(_calibrated(*pair, torch.arange(2.0)) for pair in pairs), strict=True)
        return torch.stack(gains)[:, 1], torch.stack(offsets).diff()[:, 0], sum(losses) / len(losses)
    classes = scores.shape[1]
    counts = targets.bincount(minlength=classes).float()
    weights = 1 / counts[targets] / counts.count_nonzero()
    soft = (F.one_hot(targets, classes) * counts + 1 / classes) / (counts[targets, None] + 1)
    centre, spread = scores.mean(0), scores.std(0, correction=0).clamp(min=1e-6)
    spread = spread.mean() if shared else spread
    x = (scores - centre) / spread
    root, offset = torch.ones(1 if shared else classes, requires_grad=True), torch.zeros(classes, requires_grad=True)

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = F.cross_entropy(x * root.square() * used + offset, soft, reduction="none") @ weights
        total.backward()
        return total

    optimizer = torch.optim.LBFGS([root, offset], max_iter=30, tolerance_change=1e-6, line_search_fn="strong_wolfe")
    optimizer.step(loss)
    gain = root.detach().square() * used / spread
    bias = offset.detach() - gain * centre
    return gain, bias, float(F.cross_entropy(scores * gain + bias, targets, reduction="none") @ weights)
