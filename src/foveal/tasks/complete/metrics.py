"""Image completion, as in the paper on Tree Cross Attention: its loss, its scores and its pictures."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict

import torch
from jaxtyping import Float, Int, UInt8
from torch import Tensor, nn

from foveal.parallel import world
from foveal.tasks.complete.coding import CompletionBatch, PixelCoding
from foveal.tasks.regress.estimates import Z90

_BATCH = 16  # The paper's. Each batch has its own number of given pixels, so the size is a part of the protocol.
_MIN_BATCHES = 32  # A small split is gone through again, or its score would be that of one or two such numbers.
_MAX_DRAWS = 16
_BASELINE_STD = 0.05


class CompletionScores(TypedDict):
    """Over the pixels that were asked for, whose values run over a range of 1."""

    count: int  # Of images.
    log_likelihood: float  # Of a pixel, summed over its channels.
    rmse: float
    coverage_90: float
    baseline_log_likelihood: float  # Under the mean and standard deviation of the given pixels.


class Completed(NamedTuple):
    """On a scale of 0 to 255. Given pixels are as they were, with a standard deviation of 0."""

    mean: Float[Tensor, "c h w"]
    std: Float[Tensor, "c h w"]


def scoring_batches(count: int) -> int:
    once = -(-count // _BATCH)
    return once * -(-_MIN_BATCHES // once)


@torch.inference_mode()
def score(
    model: nn.Module, coding: PixelCoding, images: UInt8[Tensor, "n c h w"], advance: Callable[[], None] = lambda: None
) -> CompletionScores:
    """A batch's pixels depend on its number alone, so every model is asked the same. Processes share the batches."""
    parts = images.split(_BATCH)
    numbers = range(scoring_batches(len(images)))
    sums = torch.zeros(4, dtype=torch.float64)
    for number in numbers[world.current().part(len(numbers))]:
        batch = coding.sample(parts[number % len(parts)], torch.Generator().manual_seed(number))
        mean, std = _predict(model, coding, batch)
        given_std, given_mean = torch.std_mean(batch.given, 1, keepdim=True)
        errors = batch.targets - mean
        constant = negative_log_likelihood(given_mean, given_std.clamp(min=_BASELINE_STD), batch.targets)
        terms = (
            -negative_log_likelihood(mean, std, batch.targets),
            errors.square(),
            errors.abs() <= Z90 * std,
            -constant,
        )
        sums += len(errors) * torch.stack([term.double().mean() for term in terms])
        advance()
    likelihood, squared, covered, baseline = (
        world.current().all_sum(sums) / (len(images) * len(numbers) // len(parts))
    ).tolist()
    return {
        "count": len(images),
        "log_likelihood": likelihood,
        "rmse": math.sqrt(squared),
        "coverage_90": covered,
        "baseline_log_likelihood": baseline,
    }


@torch.inference_mode()
def complete(
    model: nn.Module, coding: PixelCoding, image: UInt8[Tensor, "c h w"], known: Int[Tensor, " n"]
) -> Completed:
    """More pixels than training ever gave are read in several random draws, whose Gaussians are mixed."""
    size = min(len(known), coding.pixels)
    draws = min(_MAX_DRAWS, -(-len(known) // size))
    order = torch.randperm(len(known), generator=torch.Generator().manual_seed(0)).repeat(2)
    contexts, everywhere = known[order[: draws * size]].view(draws, size), torch.arange(coding.area).expand(draws, -1)
    batch = coding.encode(image.expand(draws, -1, -1, -1), contexts, everywhere)
    means, stds = _predict(model, coding, batch)
    mean, std = means.mean(0), (stds.square().mean(0) + means.var(0, correction=0)).sqrt()
    mean[known], std[known] = batch.targets[0, known], 0
    return Completed(*((255 * x).T.reshape(image.shape) for x in ((mean + 0.5).clamp(0, 1), std)))


def _predict(model: nn.Module, coding: PixelCoding, batch: CompletionBatch) -> tuple[Tensor, Tensor]:
    device = next(model.parameters()).device
    return coding.gaussian(run_model(model, CompletionBatch(*(x.to(device) for x in batch))).out.cpu())


def run_model(model: nn.Module, batch: CompletionBatch, **options: Any) -> Any:
    return model(batch.context, batch.queries, coords=batch.coords, query_coords=batch.query_coords, **options)


def negative_log_likelihood(mean: Tensor, std: Tensor, targets: Float[Tensor, "b m c"]) -> Float[Tensor, "b m"]:
    return -torch.distributions.Normal(mean, std, validate_args=False).log_prob(targets).sum(2)
