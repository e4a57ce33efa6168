"""Training a tree's choices by REINFORCE."""

from typing import Literal, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from foveal.errors import ConfigError
from foveal.nn.inputs import check_padding, require_tensor
from foveal.ops.tree.layout import Layout
from foveal.ops.tree.reference import TreeOutput, head_policies
from foveal.parallel import rows


class TreeSample(NamedTuple):
    """What `TreeCrossAttention.sample` returns."""

    out: Float[Tensor, "b m dim"]  # Attention to the nodes beside the path.
    full: Float[Tensor, "b m dim"] | None  # Attention to every leaf, if it was asked for.
    log_prob: Float[Tensor, "b m"]  # Summed over the whole path.
    entropy: Float[Tensor, "b m"]  # Of each head's policy over the children, averaged over heads and steps.
    path: Int[Tensor, "b m steps"]  # Which child was opened at each step, from the top.


def gumbel_factors(queries: Tensor, layout: Layout) -> Float[Tensor, "b steps branching m"]:
    """exp(Gumbel noise). The argmax of this times the policy is a sample from the policy."""
    shape = len(queries), len(layout.sizes()) - 1, layout.branching, queries.shape[1]
    return -1 / rows.rand(*shape, device=queries.device).clamp(1e-20, 1 - 1e-7).log()


def path_statistics(result: TreeOutput) -> tuple[Float[Tensor, "b m"], Float[Tensor, "b m"]]:
    """The log-probability and the entropy. Both are 0 where there is nothing to choose."""
    weights = head_policies(result.scores[:, :, :-1])
    taken = weights.mean(1).gather(2, result.path[:, :, None])[:, :, 0]
    entropy = -(weights * (weights + 1e-9).log()).sum((2, 3)).mean(1) / max(1, result.path.shape[1])
    return taken.where(taken != 0, 1).log().sum(1), entropy


def policy_loss(
    sample: TreeSample,
    reward: Float[Tensor, "b m"],
    *,
    baseline: Literal["mean"] | float | Tensor = "mean",
    entropy_weight: float = 0.01,
    mask: Bool[Tensor, "b m"] | None = None,
) -> Tensor:
    """The loss that makes well-rewarded paths likelier. Add it to the task's losses on `out` and on `full`.

    Args:
        reward: Any score of each query's prediction from `sample.out`. It needs no gradient, and may be boolean.
        baseline: Subtracted from the reward, to lower the variance: "mean" is the mean reward of the other queries. It
            may be anything that does not depend on the query's own path. The paper's is 0.
        entropy_weight: Weight of the entropy bonus.
        mask: True for the queries that count.
    """
    if not isinstance(sample, TreeSample):
        raise ConfigError(f"sample must be what TreeCrossAttention.sample returns; got {type(sample).__name__}.")
    require_tensor("reward", reward)
    shape, like = sample.log_prob.shape, sample.log_prob
    for name, given in (("reward", reward), ("mask", mask), ("baseline", baseline)):
        if isinstance(given, Tensor) and given.shape != shape and (name != "baseline" or given.ndim):
            raise ConfigError(f"{name} must have one number for each query, {tuple(shape)}; got {tuple(given.shape)}.")
    check_padding(like, mask)
    if not (isinstance(baseline, Tensor | int | float) or (isinstance(baseline, str) and baseline == "mean")):
        raise ConfigError(f'baseline must be "mean", a number or a tensor; got {baseline!r}.')
    if not isinstance(entropy_weight, Tensor | int | float):
        raise ConfigError(f"entropy_weight must be a number; got {entropy_weight!r}.")
    counted = torch.ones_like(like, dtype=torch.bool) if mask is None else mask
    reward, count = reward.detach().to(like).where(counted, 0), counted.sum()
    if isinstance(expected := baseline, str):
        expected = (rows.all_sum(reward.sum()) - reward) / (rows.all_sum(count) - 1).clamp(min=1)
    advantage = (reward - expected).detach().where(counted, 0)
    gain = advantage * sample.log_prob + entropy_weight * sample.entropy
    return -gain.where(counted, 0).sum() / rows.mean_divisor(count)
