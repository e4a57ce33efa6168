"""The paper's image completion, on Fashion-MNIST: from 3 to 196 random pixels, predict others. Also draws pictures."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from common import start, table
from fashion_folder import DEBIAN, read_images
from matplotlib.figure import Figure
from querying import COSTS, PAPER, Problem, answers, arguments, costs, gaussian, place_code, readings, train
from torch import Tensor

SIDE, MOST, LEAST_STD = 28, 196, 0.05
PLACES = torch.cartesian_prod(*[torch.linspace(-1, 1, SIDE)] * 2)
PIXELS = PLACES * (SIDE - 1) / 2
CODES = place_code(2 * PLACES, octaves=4)
SIZES = {"context_dim": CODES.shape[1] + 1, "query_dim": CODES.shape[1], "out_dim": 2, "embed_dim": 32, "depth": 2}
MODELS = {
    "retreever": ("retreever", {}),
    "retreever-attached": ("retreever", {"aggregation": "mean"}),  # So the summaries' gradient reaches the encoder.
    "retreever-nearby": ("retreever", {"aggregation": "mean", "distance_bias": True}),
    "perceiver_io": ("perceiver_io", {"num_latents": 9}),  # As many as the nodes that the tree reads.
    "cross_attention": ("cross_attention", {}),
}


def problem(images: Tensor, known: Tensor, asked: Tensor) -> Problem:
    given, wanted = (images.gather(1, pixels)[..., None] / 255 - 0.5 for pixels in (known, asked))
    return Problem(torch.cat([CODES[known], given * 4], 2), CODES[asked], wanted, PIXELS[known], PIXELS[asked])


def draw(images: Tensor, generator: torch.Generator | None = None) -> Problem:
    known = int(torch.randint(3, MOST + 1, (), generator=generator))
    asked = int(torch.randint(3, 200 - known, (), generator=generator))
    pixels = torch.rand(images.shape, generator=generator).argsort(1)
    return problem(images, pixels[:, :known], pixels[:, known : known + asked])


def loss(out: Tensor, targets: Tensor) -> Tensor:
    return -gaussian(out, LEAST_STD).log_prob(targets).sum(2)


@torch.inference_mode()
def likelihood(model: Any, images: Tensor) -> float:
    generator = torch.Generator().manual_seed(1)
    problems = (draw(batch, generator) for batch in images.split(16))
    return -torch.stack([loss(answers(model, p).out, p.targets).mean() for p in problems]).mean().item()


def picture(rows: dict[str, Tensor], file: Path) -> None:
    figure = Figure(figsize=(8, 0.85 * len(rows)), layout="constrained")
    for plot, (name, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        plot.imshow(torch.cat(list(images.view(-1, SIDE, SIDE)), 1), cmap="gray", vmin=-0.5, vmax=0.5)
        plot.set(xticks=[], yticks=[], facecolor="#2563a8")
        plot.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=9)
    figure.savefig(file, dpi=110, bbox_inches="tight")


def rows(given: Any) -> Iterator[list[Any]]:
    every, test = (torch.tensor(read_images(prefix, given.data)).flatten(1) for prefix in ("train", "t10k"))
    validation, images, shown = every[:800], every[800:], test[:8]
    known = torch.rand(shown.shape).argsort(1)[:, :MOST]
    whole, truth = problem(shown, known, torch.arange(SIDE**2).expand(len(shown), -1)), shown / 255 - 0.5
    pictures = {
        "image": truth,
        f"{MOST} pixels given": truth.where(torch.zeros_like(shown).scatter(1, known, 1) > 0, torch.nan),
    }
    for name, seed in product(given.models, given.seeds):
        model, _, minutes = train(
            MODELS[name][0],
            SIZES | MODELS[name][1],
            lambda _: draw(images[torch.randint(len(images), (given.batch,))]),
            loss,
            steps=given.steps,
            rate=given.rate,
            seed=seed,
            policy=replace(PAPER, policy_weight=given.policy_weight, baseline=given.baseline),
            validate=lambda model: likelihood(model, validation),
            checks=2,
        )
        with torch.inference_mode():
            answer = gaussian(answers(model, whole).out, LEAST_STD)
        pictures[name] = answer.mean
        if name == "retreever":
            pictures["its deviation"] = answer.stddev * 3 - 0.5
        for label in readings(name, model):
            scores = (f"{likelihood(model, x):.3f}" for x in (validation, test[:4000]))
            yield [label, seed, *scores, f"{minutes:.1f}", *costs(model, whole)]
    picture(pictures, given.picture)


if __name__ == "__main__":
    parser = arguments(__doc__, list(MODELS))
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rate", type=float, default=5e-3)
    parser.add_argument("--policy-weight", type=float, default=1.0, help="Of REINFORCE's loss. The paper's is 1.")
    parser.add_argument("--baseline", choices=("none", "mean", "full"), default="full", help="The paper has none.")
    parser.add_argument("--data", type=Path, default=DEBIAN, help="The folder of IDX files.")
    parser.add_argument("--picture", type=Path, default=Path("completion.png"))
    given = parser.parse_args()
    start(given.threads)
    table(["Model", "Seed", "Validation", "Test log-likelihood", "Minutes", *COSTS], rows(given))
