"""The synthetic tasks of Indirect Attention, on fresh data at every step, with baselines and ablations.

python benchmarks/indirect_tasks.py sorting|any_order|retrieval|noisy [--only NAME ...]

Models have 4 layers of width 64, and train with Muon. The learning rate and the steps were chosen for Indirect
Attention on other examples, and every model gets the same. The noisy task is our design.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common import start, table
from torch import Tensor, nn

from foveal.engine.muon import Muon
from foveal.nn import IndirectDecoder

LETTERS, DIM, HEADS, DEPTH, BATCH, TESTS = 10, 64, 4, 4, 64, 5000
ORDERS = torch.rand(5, LETTERS, generator=torch.Generator().manual_seed(1)).argsort(1)
PROTOTYPES = torch.randn(LETTERS, 16, generator=torch.Generator().manual_seed(2))
SIGMAS = 0.0, 0.5, 1.0, 2.0, 4.0
STEPS = {"sorting": 700, "any_order": 1400, "retrieval": 600, "noisy": 120}
MODELS: dict[str, dict[str, Any]] = {
    "Indirect": {},
    "Naive misaligned": {"offset_bias": "none"},
    "Cross": {"cross": True},
    "Cross + self-attention": {"cross": True, "self_attention": True},
    "Indirect + self-attention": {"self_attention": True},
    "Offsets fixed": {"update": "static"},
    "Offsets by row": {"update": "row"},
    "Bias = offset": {"offset_bias": "identity"},
    "Deeper bias": {"bias_depth": 2},
}

Draw = Callable[[int, torch.Generator], tuple[Tensor, Tensor, Tensor]]  # The guide X, the content Y, the labels.


def sorting(count: int, random: torch.Generator, any_order: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Each letter's index once Y is sorted in X's order. Ties keep their order."""
    x = ORDERS[torch.randint(len(ORDERS), (count,), generator=random)]
    if any_order:
        x = torch.rand(count, LETTERS, generator=random).argsort(1)
    y = torch.randint(LETTERS, (count, LETTERS), generator=random)
    return x, y, x.argsort(1).gather(1, y).argsort(dim=1, stable=True).argsort(1)


def retrieval(count: int, random: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Where X's three letters start in Y. They occur once."""
    y = torch.randint(LETTERS, (2 * count + 8, LETTERS), generator=random)
    windows, starts = y.unfold(1, 3, 1), torch.randint(LETTERS - 2, (len(y),), generator=random)
    x = windows[torch.arange(len(y)), starts]
    once = (windows == x[:, None]).all(2).sum(1) == 1
    return x[once][:count], y[once][:count], starts[once][:count]


def noisy(count: int, random: torch.Generator, sigma: float) -> tuple[Tensor, Tensor, Tensor]:
    """The class of the slot that X marks, from its prototype with noise."""
    classes = torch.randint(LETTERS, (count, LETTERS), generator=random)
    marked = torch.randint(LETTERS, (count,), generator=random)
    y = PROTOTYPES[classes] + sigma * torch.randn(count, LETTERS, 16, generator=random)
    return F.one_hot(marked, LETTERS), y, classes[torch.arange(count), marked]


class CrossLayer(nn.Module):
    def __init__(self, self_attention: bool) -> None:
        super().__init__()
        self.among = nn.MultiheadAttention(DIM, HEADS, batch_first=True) if self_attention else None
        self.across, self.norms = nn.MultiheadAttention(DIM, HEADS, batch_first=True), nn.ModuleList()
        self.norms.extend(nn.LayerNorm(DIM) for _ in range(2))
        self.mlp = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, 2 * DIM), nn.GELU(), nn.Linear(2 * DIM, DIM))

    def forward(self, z: Tensor, asked: Tensor) -> Tensor:
        if self.among is not None:
            z = z + self.among(*[self.norms[0](z)] * 3, need_weights=False)[0]
        z = z + self.across(self.norms[1](z), asked, asked, need_weights=False)[0]
        return z + self.mlp(z)


class Solver(nn.Module):
    """In cross-attention Y asks X; for noisy values X asks Y, since that is the way that can solve the task."""

    def __init__(self, task: str, cross: bool = False, self_attention: bool = False, **options: Any) -> None:
        super().__init__()
        self.task, self.cross, self.guide = task, cross, nn.Embedding(LETTERS, DIM)
        self.content = nn.Linear(16, DIM) if task == "noisy" else self.guide
        if cross:
            self.positions, self.norm = nn.Parameter(torch.randn(LETTERS, DIM)), nn.LayerNorm(DIM)
            self.layers = nn.ModuleList(CrossLayer(self_attention) for _ in range(DEPTH))
        else:
            options |= {"num_queries": 1, "content": False} if task == "noisy" else {"num_queries": LETTERS}
            self.decoder = IndirectDecoder(
                DIM, HEADS, depth=DEPTH, length=LETTERS, self_attention=self_attention, **options
            )
        self.head = nn.Linear(DIM, 1 if task == "retrieval" else LETTERS)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        keys, values = self.guide(x), self.content(y)
        if self.cross:
            keys, values = keys + self.positions[: x.shape[1]], values + self.positions
            z, asked = (keys[x.bool()][:, None], values) if self.task == "noisy" else (values, keys)
            for layer in self.layers:
                z = layer(z, asked)
            z = self.norm(z)
        else:
            z = self.decoder(keys, values)
        logits = self.head(z)
        return logits[..., 0] if self.task == "retrieval" else logits[:, 0] if self.task == "noisy" else logits


def trained(task: str, draw: Draw, options: dict[str, Any], steps: int, lr: float, seed: int) -> Solver:
    torch.manual_seed(seed)
    model, random = Solver(task, **options), torch.Generator().manual_seed(seed)
    maps = {p for name, p in model.named_parameters() if "layers." in name and p.ndim == 2 and min(p.shape) >= DIM}
    groups = [
        {"params": [p for p in model.parameters() if (p in maps) == hidden], "orthogonal": hidden, "weight_decay": 0.01}
        for hidden in (True, False)
    ]
    optimizer = Muon(groups)
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = lr * min((step + 1) / (0.05 * steps), 1.0, (1 - step / steps) / 0.6)
        x, y, labels = draw(BATCH, random)
        F.cross_entropy(model(x, y).flatten(0, -2), labels.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


@torch.no_grad()
def accuracy(answer: Callable[[Tensor, Tensor], Tensor], draw: Draw, seed: int) -> str:
    x, y, labels = draw(TESTS, torch.Generator().manual_seed(seed))
    return f"{(answer(x, y).argmax(-1) == labels).float().mean() * 100:.1f}"


def rows(given: argparse.Namespace, draws: list[Draw]) -> Iterator[list[str]]:
    seed = 2000 if given.validate else 1000
    for name in given.only or list(MODELS)[: 4 if given.task == "noisy" else None]:
        began, steps = time.process_time(), given.steps or STEPS[given.task]
        models = [trained(given.task, draw, MODELS[name], steps, given.lr, given.seed) for draw in draws]
        scores = [accuracy(model, draw, seed) for model, draw in zip(models, draws, strict=True)]
        yield [name, *scores, f"{time.process_time() - began:.0f}"]
    if given.task == "noisy":
        yield [
            "Nearest prototype",
            *(accuracy(lambda x, y: -torch.cdist(y[x.bool()], PROTOTYPES), d, seed) for d in draws),
            "-",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=STEPS)
    parser.add_argument("--only", nargs="+", choices=MODELS)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--lr", type=float, default=0.005)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validate", action="store_true", help="Score other examples, for choosing settings.")
    given = parser.parse_args()
    start(1)
    by_task: dict[str, dict[str, Draw]] = {
        "sorting": {"Five orders": sorting},
        "any_order": {"Any order": partial(sorting, any_order=True)},
        "retrieval": {"Retrieval": retrieval},
        "noisy": {f"σ = {sigma:g}": partial(noisy, sigma=sigma) for sigma in SIGMAS},
    }
    table(["Model", *by_task[given.task], "CPU seconds"], rows(given, list(by_task[given.task].values())))
