"""Inference at the Long Range Arena's size beside the Transformer on SDPA, and a 4K image in one pass. Two minutes."""

import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from common import start, table
from torch import Tensor, nn

import foveal
from foveal.bench.costs import macs_of
from foveal.bench.timing import median_seconds

REPEATS = 3


class StockTransformer(nn.Module):
    """The same sizes, from torch's own modules and `scaled_dot_product_attention`."""

    def __init__(self, length: int, dim: int = 64, heads: int = 2) -> None:
        super().__init__()
        self.heads, self.embed, self.position = heads, nn.Embedding(128, dim), nn.Parameter(torch.randn(length, dim))
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                [
                    nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 3 * dim)),
                    nn.Linear(dim, dim),
                    nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim)),
                ]
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 128), nn.ReLU(), nn.Linear(128, 2))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids) + self.position
        for qkv, proj, ffn in self.blocks:
            parts = qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            x = x + proj(F.scaled_dot_product_attention(*parts).transpose(1, 2).flatten(2))
            x = x + ffn(x)
        return self.head(x.mean(1))


def rows() -> Iterator[list[str]]:
    for length, batch in ((2048, 1), (4096, 1), (4096, 8)):
        sizes = {"num_classes": 2, "vocab_size": 128, "length": length}
        ours, own = (foveal.create_model(name, **sizes).eval() for name in ("bixt_lra", "transformer_lra"))
        ids = torch.randint(128, (batch, length))
        contenders = {
            "BiXT": partial(ours, ids),
            "reference": foveal.use_backend("reference")(partial(ours, ids)),
            "stock": partial(StockTransformer(length).eval(), ids),
            "own": partial(own, ids),
        }
        with torch.inference_mode():
            runs = [median_seconds(contenders, seconds=1.5, rounds=3) for _ in range(REPEATS)]
        ratios = [min(run["stock"], run["own"]) / run["BiXT"] for run in runs]
        times = (f"{median(run[name] for run in runs) * 1e3:.1f}" for name in contenders)
        fewer = macs_of(partial(own, ids[:1])) / macs_of(partial(ours, ids[:1]))
        speed_up = f"{median(ratios):.1f}× ({min(ratios):.1f} to {max(ratios):.1f})"
        yield [f"{length:,}", str(batch), *times, speed_up, f"{fewer:.1f}×"]


def four_k() -> str:
    """From pixels in memory to the mask, through `predict`. It comes first, so that the peak of memory is its own."""
    with tempfile.TemporaryDirectory() as folder:
        model = foveal.create_model("bixt", task="segment", num_classes=11)
        predictor = foveal.load(foveal.save(model, folder, image_size=(2160, 3840)), device="cpu")
    image, began = np.random.default_rng(0).integers(256, size=(2160, 3840, 3), dtype=np.uint8), time.perf_counter()
    (result,) = predictor.predict(image)
    seconds, unit = time.perf_counter() - began, 1e9 if sys.platform == "darwin" else 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    tokens, size = 2160 * 3840 // model.stride**2, result["mask"].shape
    return f"A mask of {size} from {tokens:,} tokens in one pass: {seconds:.1f} s, at most {peak:.1f} GB.\n"


if __name__ == "__main__":
    start()
    print(four_k())
    peers = "Stock Transformer ms", "transformer_lra ms"
    table(["Tokens", "Batch", "BiXT ms", "Reference backend ms", *peers, "Speed-up", "Fewer MACs"], rows())
