"""The paper's diagnostics of over-focus. They are gradients through a whole block, so they suit any mixer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from foveal.models.defocus import blocks
from foveal.models.defocus.trunk import DefocusTrunk
from foveal.models.trunk import chosen_layers
from foveal.nn.options import checked_size
from foveal.types import Tokens

_TOKENS_PER_PASS = 8192


class Focus(NamedTuple):
    """One layer's maps. Each row of `attention`, and each other map, is divided by its largest value."""

    attention: Float[Tensor, "b queries m"]  # Patches are in the order of reading, and a query's own entry is 0.
    queries: Int[Tensor, " queries"]  # The patch of each row.
    receptive_field: Float[Tensor, "b rows columns"]  # The last token's.
    gradient: Float[Tensor, "b rows columns"] | None  # The loss's gradient; None without a head.
    over_focus: dict[str, Float[Tensor, " b"]]  # For each map, from 0 for a uniform map to 1 for a single patch.


def over_focus(weights: Float[Tensor, "*b m"], allowed: Tensor) -> Tensor:
    """One minus the entropy over its greatest value. The paper has no score, so this one is ours."""
    total = weights.sum(-1, keepdim=True)
    entropy = torch.special.entr(weights / total.where(total > 0, 1)).sum(-1)
    return (1 - entropy / allowed.log()).clamp(0, 1).where((allowed > 1) & (total[..., 0] > 0), torch.nan)


def on_grid(values: Float[Tensor, "b m"], indices: Tensor | None, grid: Any) -> Float[Tensor, "b rows columns"]:
    return (values if indices is None else torch.empty_like(values).scatter(1, indices, values)).unflatten(1, grid)


@torch.inference_mode(False)
@torch.enable_grad()
def focus_maps(
    trunk: DefocusTrunk,
    tokens: Tokens,
    loss: Callable[[Tensor], Tensor] | None,
    layers: Sequence[int] | None,
    queries: int,
) -> dict[int, Focus]:
    queries = checked_size(queries, "queries")
    depth, count, device = len(trunk.blocks), tokens.features.shape[1], tokens.features.device
    wanted = range(depth) if layers is None else chosen_layers(layers, depth)
    sequence, indices = trunk.start(tokens._replace(features=tokens.features.detach().clone().requires_grad_()))
    inputs = [sequence.x]
    for block in trunk.blocks:
        inputs.append(block(blocks.MixerInput(inputs[-1])))
    grads = torch.autograd.grad(loss(trunk.norm(inputs[-1])), inputs[:-1]) if loss else None

    rows = torch.linspace(count - 1, 0, min(queries, count), device=device).round().long().flip(0)
    last, every, found = rows.new_tensor([sequence.x.shape[1] - 1]), rows.new_tensor(count), {}
    for index in wanted:
        block, x = trunk.blocks[index], inputs[index].detach()
        causal = getattr(block.mixer, "causal", True)
        parts = rows.split(max(1, _TOKENS_PER_PASS // x.shape[:2].numel()))
        attention = torch.cat([_influence(block, x, part, causal) for part in parts], 1)[..., :count]
        maps = {"receptive_field": _influence(block, x, last, causal)[:, 0, :count]}
        if grads:
            maps["gradient"] = grads[index][:, :count].float().norm(dim=2)
        scores = {"attention": over_focus(attention, rows if causal else every - 1).nanmean(1)}
        scores |= {name: over_focus(values, every) for name, values in maps.items()}
        shown = {name: on_grid(_scale_to_peak(values), indices, tokens.grid) for name, values in maps.items()}
        found[index] = Focus(_scale_to_peak(attention), rows, shown["receptive_field"], shown.get("gradient"), scores)
    return found


def _influence(block: blocks.Block, x: Tensor, rows: Tensor, causal: bool) -> Float[Tensor, "b rows l"]:
    """‖∂‖y[t]‖ / ∂x[s]‖ for each t of `rows`, which rise, with a copy of the batch for each. 0 where s is t."""
    length = int(rows[-1]) + 1 if causal else x.shape[1]
    copies = x[:, :length].repeat_interleave(len(rows), 0).requires_grad_()
    own = torch.arange(len(copies), device=x.device), rows.repeat(len(x))
    (grad,) = torch.autograd.grad(block(blocks.MixerInput(copies))[own].norm(dim=1).sum(), copies)
    sizes = x.new_zeros(len(copies), x.shape[1], dtype=torch.float32)
    sizes[:, :length] = grad.float().norm(dim=2)
    sizes[own] = 0
    return sizes.unflatten(0, (len(x), len(rows)))


def _scale_to_peak(values: Tensor) -> Tensor:
    return values / values.amax(-1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)
