"""The three losses of a model that reads through a tree, for any loss of each query."""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.config import Policy
from foveal.models.retreever import QueryOutput
from foveal.nn.tree_policy import policy_loss
from foveal.parallel import rows

PerQuery = Callable[[Float[Tensor, "b m out"]], Float[Tensor, "b m"]]


def retrieval_losses(
    output: QueryOutput, loss: PerQuery, settings: Policy, reward: PerQuery | None = None, mask: Tensor | None = None
) -> dict[str, Tensor]:
    """A model with no tree has the first alone. The reward is minus the loss, unless another is given.

    `mask` is true for the queries that count.
    """

    def mean(losses: Tensor) -> Tensor:
        return losses.mean() if mask is None else losses.where(mask, 0).sum() / rows.mean_divisor(mask.sum())

    sample, own = output.sample, loss(output.out)
    terms = {"task": mean(own)}
    if sample is None:
        return terms
    full = None if sample.full is None else loss(sample.full)
    if full is not None:
        terms["full"] = settings.full_weight * mean(full)
    if settings.gumbel is None:
        with torch.no_grad():
            advantage = -own if reward is None else reward(output.out).float()
            # A query's own difficulty is most of its reward's variance, and reading every leaf shows it.
            if settings.baseline == "full" and full is not None:
                advantage = advantage - (-full if reward is None else reward(sample.full).float())  # type: ignore[arg-type]
        baseline = 0.0 if settings.baseline == "none" else "mean"
        policy = policy_loss(sample, advantage, baseline=baseline, entropy_weight=settings.entropy_weight, mask=mask)  # type: ignore[arg-type]
        terms["policy"] = settings.policy_weight * policy
    return terms
