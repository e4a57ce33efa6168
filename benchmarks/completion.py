"""The paper's image completion: from 3 to 196 random pixels, predict others. Also draws pictures.

python benchmarks/completion.py                  Fashion-MNIST, in place of the paper's EMNIST
python benchmarks/completion.py --photos DIR     the JPEG files under DIR at 32 pixels, in place of its CelebA
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import start, table
from fashion_folder import DEBIAN, read_images
from jaxtyping import UInt8
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from querying import COSTS, PAPER, Problem, answers, arguments, costs, gaussian, place_code, readings, train
from torch import Tensor

MOST, LEAST_STD = 196, 0.05
SIZES = {"context_dim": 18, "query_dim": 18, "embed_dim": 32, "depth": 2}  # The context has the pixel's value too.
MODELS = {
    "retreever": ("retreever", {}),
    "retreever-attached": ("retreever", {"aggregation": "mean"}),  # So the summaries' gradient reaches the encoder.
    "retreever-nearby": ("retreever", {"aggregation": "mean", "distance_bias": True}),
    "perceiver_io": ("perceiver_io", {"num_latents": 9}),  # As many as the nodes that the tree reads.
    "cross_attention": ("cross_attention", {}),
}


@cache
def places(count: int) -> tuple[Tensor, Tensor]:
    """The code and the coordinates of each pixel of a square."""
    side = math.isqrt(count)
    fractions = torch.cartesian_prod(*[torch.linspace(-1, 1, side)] * 2)
    return place_code(2 * fractions, octaves=4), fractions * (side - 1) / 2


def problem(images: UInt8[Tensor, "b pixels channels"], known: Tensor, asked: Tensor) -> Problem:
    given, wanted = (images.take_along_dim(pixels[..., None], 1) / 255 - 0.5 for pixels in (known, asked))
    codes, coords = places(images.shape[1])
    return Problem(torch.cat([codes[known], given * 4], 2), codes[asked], wanted, coords[known], coords[asked])


def draw(images: Tensor, generator: torch.Generator | None = None) -> Problem:
    known = int(torch.randint(3, MOST + 1, (), generator=generator))
    asked = int(torch.randint(3, 200 - known, (), generator=generator))
    pixels = torch.rand(images.shape[:2], generator=generator).argsort(1)
    return problem(images, pixels[:, :known], pixels[:, known : known + asked])


def read(given: Any) -> list[Tensor]:
    """The training, validation and test images. Photos are few, so each is also mirrored and turned."""
    if not given.photos:
        every, test = (torch.tensor(read_images(x, given.data)).flatten(1)[..., None] for x in ("train", "t10k"))
        return [every[800:], every[:800], test[:4000]]
    files = sorted(given.photos.rglob("*.jpg"))
    photos = torch.tensor(np.stack([ImageOps.fit(Image.open(x).convert("RGB"), (32, 32)) for x in files]))
    test, validation, *train = photos[torch.randperm(len(files), generator=torch.Generator().manual_seed(0))].chunk(8)
    return [
        torch.cat([x.rot90(turns, (1, 2)) for turns in range(4) for x in (part, part.flip(2))]).flatten(1, 2)
        for part in (torch.cat(train), validation, test)
    ]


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
        strip = torch.cat(list(images.unflatten(1, (math.isqrt(images.shape[1]), -1))), 1).expand(-1, -1, 3) + 0.5
        plot.imshow(torch.cat([strip.nan_to_num().clamp(0, 1), strip[..., :1].isfinite()], 2))
        plot.set(xticks=[], yticks=[], facecolor="#2563a8")
        plot.set_ylabel(name, rotation=0, ha="right", va="center", fontsize=9)
    figure.savefig(file, dpi=110, bbox_inches="tight")


def rows(given: Any) -> Iterator[list[Any]]:
    images, validation, test = read(given)
    (_, count, channels), shown = images.shape, test[:8]
    sizes = SIZES | {"context_dim": SIZES["context_dim"] + channels, "out_dim": 2 * channels}
    known = torch.rand(len(shown), count).argsort(1)[:, :MOST]
    whole, truth = problem(shown, known, torch.arange(count).expand(len(shown), -1)), shown / 255 - 0.5
    is_known = torch.zeros(len(shown), count, dtype=torch.bool).scatter(1, known, True)[..., None]
    pictures = {"image": truth, f"{MOST} pixels given": truth.where(is_known, torch.nan)}
    for name, seed in product(given.models, given.seeds):
        model, _, minutes = train(
            MODELS[name][0],
            sizes | MODELS[name][1],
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
            scores = (f"{likelihood(model, x):.3f}" for x in (validation, test))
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
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--picture", type=Path, default=Path("completion.png"))
    given = parser.parse_args()
    start(given.threads)
    table(["Model", "Seed", "Validation", "Test log-likelihood", "Minutes", *COSTS], rows(given))
