"""What the benchmarks of ReTreever share: a training loop, and the costs of building and asking."""

import argparse
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

import foveal
from foveal.bench.timing import median_seconds
from foveal.config import Optim, Policy
from foveal.engine.optimizers import create_optimizer, learning_rate
from foveal.tasks.retrieval import retrieval_losses

OPTIM = Optim(weight_decay=0.0, warmup=0.02)
PAPER = Policy(policy_weight=1.0, full_weight=1.0)
COSTS = ["% tokens", "Memory, kB", "Build, ms", "Query, ms"]


class Problem(NamedTuple):
    context: Tensor
    queries: Tensor
    targets: Tensor
    coords: Tensor | None = None
    query_coords: Tensor | None = None


def arguments(doc: str, models: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--threads", type=int, default=2)
    return parser


def clock() -> float:
    """A run on one thread counts its own processor time, so that two can share a machine fairly."""
    return time.process_time() if torch.get_num_threads() == 1 else time.perf_counter()


def answers(model: Any, problem: Problem, **options: Any) -> Any:
    return model(problem.context, problem.queries, coords=problem.coords, query_coords=problem.query_coords, **options)


def place_code(x: Tensor, octaves: int) -> Tensor:
    """Coordinates from -2 to 2, with sines and cosines that a model would otherwise spend minutes learning."""
    angles = (x[..., None] * 2.0 ** torch.arange(octaves) * torch.pi / 4).flatten(-2)
    return torch.cat([x, angles.sin(), angles.cos()], -1)


def gaussian(out: Tensor, least: float) -> torch.distributions.Normal:
    mean, spread = out.chunk(2, 2)
    return torch.distributions.Normal(mean, least + torch.nn.functional.softplus(spread), validate_args=False)


def train(
    name: str,
    options: dict[str, Any],
    draw: Callable[[float], Problem],
    loss: Callable[[Tensor, Tensor], Tensor],
    *,
    steps: int | None = None,
    minutes: float = torch.inf,
    rate: float,
    seed: int = 0,
    optimizer_name: str = "muon",
    policy: Policy,
    reward: Callable[[Tensor, Tensor], Tensor] | None = None,
    validate: Callable[[Any], float],
    enough: float = torch.inf,
    checks: int = 15,
) -> tuple[Any, int, float]:
    """Train on fresh problems for so many steps or minutes, or until validation gives `enough`.

    `draw` is told the fraction that is done. Returns the best model on validation, the steps and the minutes.
    """
    torch.manual_seed(seed)
    model = foveal.create_model(name, **options)
    optimizer, began = create_optimizer(model, replace(OPTIM, name=optimizer_name)), clock()
    best, most, steps, checked = (-torch.inf, {}), steps or torch.inf, 0, 0
    while (done := max(steps / most, (clock() - began) / 60 / minutes)) < 1:
        if int(done * checks) > checked:
            checked, score = int(done * checks), validate(model.eval())
            print(
                f"{name}: {(clock() - began) / 60:.1f} minutes, {steps} steps, validation {score:.4f}", file=sys.stderr
            )
            best = max(best, (score, deepcopy(model.state_dict())), key=itemgetter(0))
            if score >= enough:
                break
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(done, rate, OPTIM)
        if not model.training:
            model.train()
        problem, steps = draw(done), steps + 1
        given = answers(model, problem, full=policy.full_weight > 0, gumbel=policy.gumbel)

        def against_targets(score: Any, targets: Tensor = problem.targets) -> Any:
            return score and (lambda out: score(out, targets))

        sum(retrieval_losses(given, against_targets(loss), policy, against_targets(reward)).values()).backward()
        torch.nn.utils.clip_grad_norm_(
            [p for group in optimizer.param_groups for p in group["params"]], 1, foreach=True
        )
        optimizer.step()
        optimizer.zero_grad()
    if validate(model.eval()) < best[0]:
        model.load_state_dict(best[1])
    return model, steps, (clock() - began) / 60


@torch.inference_mode()
def costs(model: Any, problem: Problem) -> list[str]:
    """For the first context of a problem. Memory is that of the keys and values that are kept."""
    context, queries, _, coords, where = (None if x is None else x[:1] for x in problem)
    memory = model.build(context, coords=coords)
    walks = getattr(model, "all_leaves", None) is False
    stored = sum(memory._tree.layout.sizes()) if walks else len(memory)
    contenders = {
        "build": lambda: model.build(context, coords=coords),
        "ask": lambda: model.ask(queries, memory, where),
    }
    return [
        f"{100 * (memory.tokens_read if walks else len(memory)) / context.shape[1]:.1f}",
        f"{stored * memory._tree.table.shape[2] * 4 / 1e3:.0f}",
        *(f"{seconds * 1e3:.2f}" for seconds in median_seconds(contenders, seconds=0.5).values()),
    ]


def readings(name: str, model: Any) -> Any:
    """A trained model under its name; and a ReTreever once more, reading all its leaves."""
    yield name
    if hasattr(model, "all_leaves"):
        model.all_leaves = True
        yield f"{name}, all leaves"
        model.all_leaves = False
