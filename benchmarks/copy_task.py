"""The paper's copy task: give back N/2 symbols in reverse. Training stops early at 99.9% on validation data.

The context has N/2 tokens, and there is no encoder. The published figures have --models tree --seeds 0 1 2, with
--steps 1600 for N = 512, and --steps 2500 --batch 4 for 1,024. At 512, --grow 0 solves it too.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from common import start, table
from querying import COSTS, PAPER, Problem, answers, arguments, costs, readings, train
from torch import Tensor

SYMBOLS, FIRST, LAST, CODE = 12, 10, 11, 64
RECIPES = {
    "tree": replace(PAPER, baseline="mean"),
    "tree-no-baseline": replace(PAPER, baseline="none"),
    "tree-gumbel": replace(PAPER, gumbel=1.0),
}
MODELS = [*RECIPES, "full", "perceiver-few", "perceiver-many"]


@cache
def position_code(count: int, kind: str) -> Tensor:
    """Sines and cosines. The periods are the paper's, the powers of two up to 1,024, or stretched with the context."""
    periods = {
        "paper": 2 * torch.pi * torch.logspace(0, 1, CODE // 2 + 1, base=10_000)[:-1],
        "octaves": 2.0 ** (1 + torch.arange(CODE // 2) % 10) / (1 + 2 * (torch.arange(CODE // 2) // 20)),
        "stretched": 3 * torch.logspace(0, 1, CODE // 2, base=2 * count / 3),
    }[kind]
    angles = torch.arange(count)[:, None] * 2 * torch.pi / periods
    return torch.cat([angles.sin(), angles.cos()], 1)


def draw(length: int, kind: str, batch: int, generator: torch.Generator | None = None) -> Problem:
    digits = torch.randint(10, (batch, length // 2 - 1), generator=generator)
    code = position_code(length // 2, kind).expand(batch, -1, -1)
    symbols = F.one_hot(F.pad(digits, (1, 0), value=FIRST), SYMBOLS) * (CODE / 2) ** 0.5  # As large as the code.
    return Problem(torch.cat([symbols, code], 2), code, F.pad(digits.flip(1), (0, 1), value=LAST))


def draw_for_training(length: int, given: Any, done: float) -> Problem:
    """While it grows, each problem is cut into subtrees with their own queries. These double from 16 tokens."""
    doublings = (length // 32).bit_length() - 1
    parts = 2 ** max(0, math.ceil(doublings * (1 - done / given.grow))) if given.grow else 1
    context, queries, targets, *_ = draw(length, given.code, given.batch)
    return Problem(*(x.reshape(len(x) * parts, -1, *x.shape[2:]) for x in (context, queries.flip(1), targets.flip(1))))


def loss(out: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(out.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)


def right(out: Tensor, targets: Tensor) -> Tensor:
    return out.argmax(2) == targets


@torch.no_grad()
def accuracy(model: Any, length: int, kind: str, batches: int, seed: int) -> float:
    generator = torch.Generator().manual_seed(seed)
    problems = (draw(length, kind, 16, generator) for _ in range(batches))
    return sum(right(answers(model, p).out, p.targets).float().mean().item() for p in problems) / batches


def rows(given: Any) -> Iterator[list[Any]]:
    for length, kind, seed in product(given.lengths, given.models, given.seeds):
        latents = length // 2 if kind == "perceiver-many" else length.bit_length() - 1  # Few: as the tree reads.
        name, options = "retreever" if kind in RECIPES else "cross_attention", {"encoder": "none"}
        if kind.startswith("perceiver"):
            name, options = "perceiver_io", {"num_latents": latents, "depth": given.depth}
        model, steps, minutes = train(
            name,
            {"context_dim": SYMBOLS + CODE, "query_dim": CODE, "out_dim": SYMBOLS, **options},
            partial(draw_for_training, length, given),
            loss,
            reward=right,
            steps=given.steps,
            rate=given.rate,
            seed=seed,
            optimizer_name=given.optimizer,
            policy=replace(RECIPES.get(kind, PAPER), entropy_weight=given.entropy),
            validate=partial(accuracy, length=length, kind=given.code, batches=2, seed=1),
            enough=0.999,
        )
        for label in readings(kind, model):
            score = f"{100 * accuracy(model, length, given.code, given.test_batches, seed=2):.2f}"
            yield [length, label, seed, score, f"{minutes:.1f}", steps, *costs(model, draw(length, given.code, 1))]


if __name__ == "__main__":
    parser = arguments(__doc__, MODELS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[512, 1024])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--optimizer", choices=("muon", "adamw"), default="muon")
    parser.add_argument("--entropy", type=float, default=0.1, help="The weight of the bonus.")
    parser.add_argument("--code", choices=("paper", "octaves", "stretched"), default="paper", help="Of positions.")
    parser.add_argument("--grow", type=float, default=0.25, help="The fraction of steps in which the length grows.")
    parser.add_argument("--depth", type=int, default=2, help="Perceiver IO's blocks.")
    parser.add_argument("--test-batches", type=int, default=20)
    given = parser.parse_args()
    start(given.threads)
    table(["N", "Model", "Seed", "Accuracy %", "Minutes", "Steps", *COSTS], rows(given))
