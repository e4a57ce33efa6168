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


class Features(NamedTuple):
    values: Tensor  # (images, width)
    targets: Tensor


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


@torch.enable_grad()
def fit_heads(
    train: Features, num_classes: int, *, balance: bool, penalties: tuple[float, ...], whitening: float = 0.0
) -> list[Head]:
    """A head for each penalty. Each fit starts from the one before."""
    mean, std = _statistics(train.values)
    x = (train.values - mean) / std
    basis = _whitener(x, train.targets, whitening) if whitening else torch.eye(x.shape[1])
    x = x @ basis
    class_weights = 1 / train.targets.bincount(minlength=num_classes).clamp(min=1) if balance else None
    weight, bias = (torch.zeros(shape, requires_grad=True) for shape in ((num_classes, x.shape[1]), (num_classes,)))
    heads = []
    for penalty in penalties:

        def loss(penalty: float = penalty) -> Tensor:
            weight.grad = bias.grad = None
            # The sum, since L-BFGS's tolerances are absolute and a separable set's mean loss is tiny.
            total = len(x) * F.cross_entropy(F.linear(x, weight, bias), train.targets, class_weights)
            total = total + penalty / 2 * weight.square().sum()
            total.backward()
            return total.detach()

        torch.optim.LBFGS([weight, bias], max_iter=100, history_size=20, line_search_fn="strong_wolfe").step(loss)
        heads.append(Head(mean, std, weight.detach() @ basis.T, bias.detach().clone()))
    return heads
