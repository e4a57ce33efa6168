"""The paper's copy task: give back N/2 symbols in reverse. Training stops early at 99.9% on validation data.

The context has N/2 tokens, and there is no encoder. The published figures have --minutes 3 for N = 256, and 6 for 512.
There a step has only a few sequences, which may be why the attention does not form.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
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
def position_code(count: int) -> Tensor:
    """Sines and cosines, with periods from 3 tokens to twice the context."""
    angles = torch.arange(count)[:, None] * 2 * torch.pi / torch.logspace(0, 1, CODE // 2, base=2 * count / 3) / 3
    return torch.cat([angles.sin(), angles.cos()], 1)


def draw(length: int, batch: int, generator: torch.Generator | None = None) -> Problem:
    digits = torch.randint(10, (batch, length // 2 - 1), generator=generator)
    code = position_code(length // 2).expand(batch, -1, -1)
    symbols = F.one_hot(F.pad(digits, (1, 0), value=FIRST), SYMBOLS) * (CODE / 2) ** 0.5  # As large as the code.
    return Problem(torch.cat([symbols, code], 2), code, F.pad(digits.flip(1), (0, 1), value=LAST))


def loss(out: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(out.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)


def right(out: Tensor, targets: Tensor) -> Tensor:
    return out.argmax(2) == targets


@torch.inference_mode()
def accuracy(model: Any, length: int, batches: int, seed: int) -> float:
    generator = torch.Generator().manual_seed(seed)
    problems = (draw(length, 16, generator) for _ in range(batches))
    return sum(right(answers(model, p).out, p.targets).float().mean().item() for p in problems) / batches


def rows(given: Any) -> Iterator[list[Any]]:
    for length in given.lengths:
        for kind in given.models:
            latents = length // 2 if kind == "perceiver-many" else length.bit_length() - 1  # Few: as the tree reads.
            name, options = "retreever" if kind in RECIPES else "cross_attention", {"encoder": "none"}
            if kind.startswith("perceiver"):
                name, options = "perceiver_io", {"num_latents": latents, "depth": given.depth}
            model, steps, minutes = train(
                name,
                {"context_dim": SYMBOLS + CODE, "query_dim": CODE, "out_dim": SYMBOLS, **options},
                partial(draw, length, max(2, 2048 // length)),
                loss,
                reward=right,
                minutes=given.minutes,
                rate=given.rate,
                policy=RECIPES.get(kind, PAPER),
                validate=partial(accuracy, length=length, batches=2, seed=1),
                enough=0.999,
                checks=round(given.minutes * 6),
            )
            for label in readings(kind, model):
                score = f"{100 * accuracy(model, length, given.test_batches, seed=2):.2f}"
                yield [length, label, score, f"{minutes:.1f}", steps, *costs(model, draw(length, 1))]


if __name__ == "__main__":
    parser = arguments(__doc__, 15, MODELS)
    parser.add_argument("--lengths", nargs="+", type=int, default=[256])
    parser.add_argument("--rate", type=float, default=1e-2)
    parser.add_argument("--depth", type=int, default=2, help="Perceiver IO's blocks.")
    parser.add_argument("--test-batches", type=int, default=200)
    given = parser.parse_args()
    start(given.threads)
    table(["N", "Model", "Accuracy %", "Minutes", "Steps", *COSTS], rows(given))
