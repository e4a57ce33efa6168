"""The paper's GP regression: train on functions of an RBF kernel, and test on those and on Matérn 5/2.

The models have width 48 and 3 layers, and Perceiver IO as many latents as the tree reads nodes.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from common import start, table
from querying import COSTS, PAPER, Problem, answers, arguments, costs, gaussian, place_code, readings, train
from torch import Tensor

NOISE, LONGEST, OCTAVES = 0.02, 46, 4
SIZES = {"context_dim": 2 * OCTAVES + 2, "query_dim": 2 * OCTAVES + 1, "embed_dim": 48, "num_heads": 3, "depth": 3}
MODELS = {
    "retreever": {},
    "perceiver_io": {"num_latents": 7},  # As many as the tree reads.
    "cross_attention": {},
}


def draw(
    kernel: str, batch: int, generator: torch.Generator | None = None, sizes: Any = None
) -> tuple[Problem, Tensor]:
    """A problem, and the covariance of its context and then its targets."""
    uniform = partial(torch.rand, generator=generator, dtype=torch.float64)
    known = sizes[0] if sizes else int(torch.randint(3, LONGEST + 1, (), generator=generator))
    asked = sizes[1] if sizes else int(torch.randint(3, 50 - known, (), generator=generator))
    x = uniform(batch, known + asked, 1) * 4 - 2
    length, amplitude = 0.1 + 0.5 * uniform(batch, 1, 1), 0.1 + 0.9 * uniform(batch, 1, 1)
    r = (x - x.mT).abs() / length
    shape = (
        (-r.square() / 2).exp() if kernel == "rbf" else (1 + 5**0.5 * r + 5 * r.square() / 3) * (-(5**0.5) * r).exp()
    )
    covariance = amplitude.square() * shape + NOISE**2 * torch.eye(known + asked)
    y = (torch.linalg.cholesky(covariance) @ torch.randn(x.shape, generator=generator, dtype=x.dtype)).float()
    x = x.float()
    code = place_code(x, OCTAVES)
    context = torch.cat([code, y * 2], 2)[:, :known]
    return Problem(context, code[:, known:], y[:, known:], x[:, :known], x[:, known:]), covariance


def loss(out: Tensor, targets: Tensor) -> Tensor:
    return -gaussian(out, NOISE / 2).log_prob(targets).sum(2)


def exact_loss(problem: Problem, covariance: Tensor) -> Tensor:
    """Of the posterior, given each function's true length scale and amplitude: a ceiling."""
    n = problem.context.shape[1]
    weights = torch.linalg.solve(covariance[:, :n, :n], covariance[:, :n, n:])
    variance = covariance.diagonal(0, 1, 2)[:, n:] - (weights * covariance[:, :n, n:]).sum(1)
    mean = weights.mT @ problem.context[..., -1:].double() / 2
    return -torch.distributions.Normal(mean, variance[..., None].sqrt()).log_prob(problem.targets)


@torch.inference_mode()
def likelihoods(model: Any, kernel: str, batches: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    drawn = (draw(kernel, 16, generator) for _ in range(batches))
    losses = (loss(answers(model, p).out, p.targets) if model else exact_loss(p, covariance) for p, covariance in drawn)
    return -torch.stack([each.mean() for each in losses])


def scores(model: Any, batches: int) -> list[str]:
    both = (likelihoods(model, kernel, batches, seed=2) for kernel in ("rbf", "matern"))
    return [f"{each.mean():.2f} ± {each.std() / batches**0.5:.2f}" for each in both]


def rows(given: Any) -> Iterator[list[Any]]:
    for name in given.models:
        model, steps, _ = train(
            name,
            {**SIZES, **MODELS[name]},
            lambda _: draw("rbf", 24)[0],
            loss,
            minutes=given.minutes,
            rate=2e-3,
            seed=given.seeds[0],
            policy=PAPER,
            validate=lambda model: likelihoods(model, "rbf", 100, seed=1).mean().item(),
            checks=6,
        )
        for label in readings(name, model):
            yield [label, *scores(model, given.test_batches), steps, *costs(model, draw("rbf", 1, sizes=(47, 47))[0])]
    yield ["exact posterior", *scores(None, given.test_batches), *"-" * 5]


if __name__ == "__main__":
    parser = arguments(__doc__, list(MODELS))
    parser.add_argument("--minutes", type=float, default=30, help="Of training, for each model.")
    parser.add_argument("--test-batches", type=int, default=3000)
    given = parser.parse_args()
    start(given.threads)
    table(["Model", "RBF", "Matérn", "Steps", *COSTS], rows(given))
