"""Muon (Keller Jordan et al., 2024), scaled to AdamW's learning rates (Liu et al., 2025).

torch's and timm's orthogonalise one matrix at a time in bfloat16, which takes a quarter of a small model's step on a
CPU. This one stacks the matrices of each shape, and keeps to float32 there.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.optim.adamw import adamw

from foveal.parallel import shards

_MOMENTUM, _SLOW = 0.95, 0.03
_QUINTIC = 3.4445, -4.7750, 2.0315


def orthogonalise(matrices: Float[Tensor, "k rows columns"]) -> Float[Tensor, "k rows columns"]:
    """Five Newton-Schulz steps bring every singular value that is not tiny to between about 0.7 and 1.2."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = _QUINTIC
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Muon(torch.optim.Optimizer):
    """Groups with `orthogonal` set take orthogonalised Nesterov steps. The others take AdamW's.

    The `slow` parameters take a small share of their steps. They have no group of their own, since a checkpoint numbers
    its moments by the groups' order.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float = 1e-3, slow: Sequence[Tensor] = ()) -> None:
        super().__init__(groups, {"lr": lr, "weight_decay": 0.0, "orthogonal": False})
        self.slow = slow

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        starts = [p.clone() for p in self.slow]
        for group in self.param_groups:
            parameters = [p for p in group["params"] if p.grad is not None]
            (self._orthogonal if group["orthogonal"] else self._adamw)(parameters, group["lr"], group["weight_decay"])
        for p, start in zip(self.slow, starts, strict=True):
            p.lerp_(start, 1 - _SLOW)

    def _moments(self, parameters: list[Any], name: str) -> list[Tensor]:
        for p in parameters:
            if name not in self.state[p]:
                self.state[p][name] = torch.zeros((), device=p.device) if name == "count" else torch.zeros_like(p)
        return [self.state[p][name] for p in parameters]

    def _orthogonal(self, parameters: list[Any], lr: float, decay: float) -> None:
        by_shape = defaultdict(list)
        for p, momentum in zip(parameters, self._moments(parameters, "momentum"), strict=True):
            momentum.lerp_(p.grad, 1 - _MOMENTUM)
            direction = shards.full_tensor(p.grad.lerp(momentum, _MOMENTUM)).flatten(1)
            by_shape[direction.shape].append((p, direction))
        for shape, pairs in by_shape.items():
            updates = orthogonalise(torch.stack([direction for _, direction in pairs]))
            for (p, _), update in zip(pairs, updates, strict=True):
                p.mul_(1 - lr * decay).add_(
                    shards.shard_like(update.reshape(p.shape), p), alpha=-lr * 0.2 * max(shape) ** 0.5
                )

    def _adamw(self, parameters: list[Any], lr: float, decay: float) -> None:
        means, squares, counts = (self._moments(parameters, name) for name in ("mean", "square", "count"))
        options: Any = {"beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}
        adamw(
            parameters, [p.grad for p in parameters], means, squares, [], counts, lr=lr, weight_decay=decay, **options
        )
