"""Masked language modelling on bytes: the loss against the tokens that a masked byte reads. About 15 minutes.

The text is Python's language reference, which `pydoc` ships, unless --text names a file. Its last tenth is the test
split, and the twentieth before that validates. A window has 256 bytes, of which 15% are masked.

The tree and full attention have no encoder, so all that a query learns passes through that one read. An encoder would
put the answer into the query's own leaf. Perceiver IO needs its encoder, and has two blocks.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from common import start, table
from copy_task import CODE, loss, position_code
from querying import PAPER, Problem, answers, arguments, train
from torch import Tensor

LENGTH, MASKED, SYMBOLS = 256, 38, 64  # The commonest bytes, one symbol for all others, and the mask.
BARE = {"encoder": "none", "num_heads": 4}
MODELS = {
    "full": ("cross_attention", BARE),
    **{f"tree-{b}": ("retreever", BARE | {"branching": b}) for b in (2, 4, 16)},
    **{f"nearby-{b}": ("retreever", BARE | {"branching": b, "distance_bias": True}) for b in (2, 4, 16)},
    **{f"perceiver-{count}": ("perceiver_io", {"num_latents": count, "depth": 2}) for count in (9, 31)},
}


def symbols(text: str) -> Tensor:
    raw = torch.tensor(list(" ".join(text.lower().split()).encode()))
    return raw.bincount(minlength=256).argsort(descending=True, stable=True).argsort()[raw].clamp(max=SYMBOLS - 2)


def draw(text: Tensor, batch: int, generator: torch.Generator | None = None) -> Problem:
    windows = text.unfold(0, LENGTH, 1)[torch.randint(len(text) - LENGTH, (batch,), generator=generator)]
    hidden = torch.rand(batch, LENGTH, generator=generator).argsort(1)[:, :MASKED]
    code, places = position_code(LENGTH, "octaves"), torch.arange(LENGTH).float()[:, None]
    shown = F.one_hot(windows.scatter(1, hidden, SYMBOLS - 1), SYMBOLS) * (CODE / 2) ** 0.5
    context = torch.cat([shown, code.expand(batch, -1, -1)], 2)
    return Problem(context, code[hidden], windows.gather(1, hidden), places.expand(batch, -1, -1), places[hidden])


@torch.no_grad()
def mean_loss(model: Any, text: Tensor, batches: int) -> float:
    generator = torch.Generator().manual_seed(1)
    problems = (draw(text, 32, generator) for _ in range(batches))
    return sum(loss(answers(model, x).out, x.targets).mean().item() for x in problems) / batches


def rows(given: Any) -> Iterator[list[Any]]:
    # pydoc's topics overlap, so each paragraph is taken once.
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    whole = symbols(given.text.read_text(encoding="utf-8") if given.text else " ".join(paragraphs))
    text, validation, test = whole.tensor_split([len(whole) * 17 // 20, len(whole) * 9 // 10])
    shares = (text.bincount(minlength=SYMBOLS) + 1) / len(text)
    yield ["The bytes' frequencies", "", 0, *(f"{-shares[x].log().mean():.3f}" for x in (validation, test)), ""]
    for kind, seed in product(given.models, given.seeds):
        name, options = MODELS[kind]
        model, _, minutes = train(
            name,
            {"context_dim": SYMBOLS + CODE, "query_dim": CODE, "out_dim": SYMBOLS, **options},
            lambda _: draw(text, given.batch),
            loss,
            steps=given.steps,
            rate=given.rate,
            seed=seed,
            policy=replace(PAPER, policy_weight=given.policy_weight),
            validate=lambda model: -mean_loss(model, validation, 4),
            checks=4,
        )
        example = draw(test, 1)
        memory = model.build(example.context, coords=example.coords)
        scores = map(partial(mean_loss, model, batches=20), (validation, test))
        read = memory.tokens_read if name == "retreever" else len(memory)
        yield [kind, seed, read, *(f"{x:.3f}" for x in scores), f"{minutes:.1f}"]


if __name__ == "__main__":
    parser = arguments(__doc__, list(MODELS))
    parser.add_argument("--text", type=Path)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rate", type=float, default=1e-2)
    parser.add_argument("--policy-weight", type=float, default=1.0)
    given = parser.parse_args()
    start(given.threads)
    table(["Model", "Seed", "Tokens read", "Validation", "Test loss, nats", "Minutes"], rows(given))
