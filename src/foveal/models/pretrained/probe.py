"""Logistic regression on cached features: the linear probe, and the last fit of any head."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.models.pretrained.adapted import AdaptedModel

# On the squared weights, against the sum of the images' losses, for features of unit variance. Strongest first.
PENALTIES = (100.0, 10.0, 1.0, 0.1)
# Variation within a class is mostly pose and background. Damping it helps where a class has few images.
WHITENINGS = (0.0, 0.7)
_ROUNDS, _STEPS, _TOLERANCE = 5, 20, 1e-6
_CHUNK = 1024  # Samples at once, which stay in the CPU's cache from the logits to the gradient.
_LEAST_CURVATURE = 1e-2  # Of a bias, which has next to none if its class is absent or never in doubt.


class Features(NamedTuple):
    values: Tensor  # (images, width)
    targets: Tensor  # Each one's class, or for several labels (images, classes) of marks.


class Head(NamedTuple):
    """logits = (features - mean) / std · weightᵀ + bias"""

    mean: Tensor
    std: Tensor
    weight: Tensor
    bias: Tensor

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear((features - self.mean) / self.std, self.weight, self.bias)

    @classmethod
    @torch.no_grad()
    def of(cls, layer: nn.Linear, train: Features) -> "Head":
        """The same logits, in terms of these features' statistics."""
        mean, std = _statistics(train.values)
        weight, bias = layer.weight.float().cpu(), layer.bias.float().cpu()
        return cls(mean, std, weight * std, bias + weight @ mean)

    def softened(self, train: Features) -> "Head":
        """The same answers, less sure. A probe is sure of every training image, which would leave nothing to learn."""
        logits, scales = self(train.values), torch.logspace(-2, 0, 41)
        if train.targets.ndim == 2:
            return self._replace(weight=self.weight / 2, bias=self.bias * 0.7)
        losses = torch.stack([F.cross_entropy(logits * x, train.targets, label_smoothing=0.1) for x in scales])
        scale = 0.7 * scales[losses.argmin()]
        return self._replace(weight=self.weight * scale, bias=self.bias * scale)

    @torch.no_grad()
    def fold_into(self, layer: Any) -> None:
        layer.weight.copy_((weight := self.weight / self.std).view_as(layer.weight))
        layer.bias.copy_(self.bias - weight @ self.mean)

    @torch.no_grad()
    def install(self, model: AdaptedModel) -> None:
        head, norm = model.head, model.fc_norm
        assert isinstance(head, nn.Linear)
        if isinstance(norm, nn.BatchNorm1d):
            norm.get_buffer("running_mean").copy_(self.mean)
            norm.get_buffer("running_var").copy_(self.std**2 - norm.eps)
            head.load_state_dict({"weight": self.weight, "bias": self.bias})
        else:
            self.fold_into(head)


def _statistics(values: Tensor) -> tuple[Tensor, Tensor]:
    return values.mean(0), (values.var(0, correction=0) + 1e-5).sqrt()


def _whitener(x: Tensor, targets: Tensor, strength: float) -> Tensor:
    """A matrix that evens out the scatter within classes, which is first shrunk towards a sphere."""
    counts = targets.bincount().clamp(min=1)
    residuals = x - (x.new_zeros(len(counts), x.shape[1]).index_add(0, targets, x) / counts[:, None])[targets]
    values, axes = torch.linalg.eigh((residuals.T @ residuals / len(x)).double())
    values = strength * values.clamp(min=0) + (1 - strength) * values.mean() + 1e-6
    matrix = ((axes * values.rsqrt()) @ axes.T).float()
    return matrix / (x @ matrix).std(0, correction=0).clamp(min=1e-3)


@torch.no_grad()
def fit_heads(
    train: Features, num_classes: int, *, balance: bool, penalties: tuple[float, ...], whitening: float = 0.0
) -> list[Head]:
    """A head for each penalty. Each fit starts from the one before."""
    mean, std = _statistics(train.values)
    x = (train.values - mean).div_(std)
    several = train.targets.ndim == 2
    groups = torch.zeros(len(x), dtype=torch.long) if several else train.targets
    basis = _whitener(x, groups, whitening) if whitening else torch.eye(x.shape[1])
    # The penalty is the same along any axes, and along the principal ones the Hessian is close to its diagonal.
    basis = basis @ torch.linalg.eigh((basis.T @ (x.T @ x) @ basis).double())[1].float()
    counts = groups.bincount()
    sample_weights = len(x) / counts.count_nonzero() / counts[groups] if balance else torch.ones(len(x))
    parts = zip(*(part.split(_CHUNK) for part in (x, train.targets, sample_weights)), strict=True)
    chunks = [
        _Chunk(F.pad(own @ basis, (0, 1), value=1.0), targets.T.float() if several else targets[None], weights)
        for own, targets, weights in parts
    ]
    weight, heads = torch.zeros(num_classes, len(basis) + 1), []  # The last column is the bias, which has no penalty.
    for penalty in penalties:
        for _ in range(_ROUNDS):
            weight, converged = _improve(weight, chunks, F.pad(torch.full((len(basis),), penalty), (0, 1)))
            if converged:
                break
        heads.append(Head(mean, std, weight[:, :-1] @ basis.T, weight[:, -1].clone()))
    return heads


class _Chunk(NamedTuple):
    x: Tensor  # (samples, width + 1)
    targets: Tensor  # (1, samples) of classes, or (classes, samples) of marks as floats.
    sample_weights: Tensor

    def forward(self, weight: Tensor) -> tuple[float, Tensor]:
        """The sum of the losses, and the probabilities as (classes, samples), which vectorises for a few classes."""
        if self.targets.is_floating_point():
            losses = F.binary_cross_entropy_with_logits(logits := weight @ self.x.T, self.targets, reduction="none")
            return float(losses.sum(dtype=torch.float64)), logits.clamp_(min=-40).sigmoid_()
        logs = (weight @ self.x.T).log_softmax(0)
        loss = -float((logs.gather(0, self.targets) * self.sample_weights).sum(dtype=torch.float64))
        # Smaller probabilities would be subnormal numbers, which a CPU multiplies many times as slowly.
        return loss, logs.clamp_(min=-40).exp_()

    def errors(self, probabilities: Tensor) -> Tensor:
        if self.targets.is_floating_point():
            return probabilities.sub_(self.targets)
        return probabilities.scatter_add_(0, self.targets, -torch.ones(self.targets.shape)).mul_(self.sample_weights)


def _improve(start: Tensor, chunks: list[_Chunk], penalties: Tensor) -> tuple[Tensor, bool]:
    """The weights after a round of L-BFGS on the penalised sum of losses, and whether they have converged.

    Plain L-BFGS needs more steps as the samples grow in number, since their curvature outgrows the penalty's. So the
    weights are scaled by the Hessian's diagonal, and the tolerance is relative to the loss.
    """

    def penalty_of(weight: Tensor) -> float:
        return float((penalties * weight.square()).sum(dtype=torch.float64)) / 2

    before, curvature = penalty_of(start), penalties.repeat(len(start), 1)
    for chunk in chunks:
        loss, probabilities = chunk.forward(start)
        before += loss
        curvature.addmm_(probabilities * (1 - probabilities) * chunk.sample_weights, chunk.x.square())
    scale, step = curvature.clamp(min=_LEAST_CURVATURE).rsqrt(), torch.zeros_like(start)

    def change_in_loss() -> float:
        weight = start + step * scale
        total, gradient = penalty_of(weight), penalties * weight
        for chunk in chunks:
            loss, probabilities = chunk.forward(weight)
            total += loss
            gradient.addmm_(chunk.errors(probabilities), chunk.x)
        step.grad = gradient * scale
        return total - before

    options: Any = {"max_iter": _STEPS, "max_eval": 5 * _STEPS, "tolerance_change": _TOLERANCE * before}
    optimizer = torch.optim.LBFGS([step], line_search_fn="strong_wolfe", **options)
    optimizer.step(change_in_loss)
    return start + step * scale, optimizer.state[step]["n_iter"] < _STEPS
