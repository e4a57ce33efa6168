"""Images a second from 196 to 9,216 tokens, beside timm's models. Draws throughput.png. About five minutes.

The peers' patch size is BiXT's stride. Swin-T has that many tokens only in its first stage, and its usual setting is
the row of 3,136.
"""

from functools import partial
from pathlib import Path

import torch
from common import peer, start, table
from matplotlib.figure import Figure

import foveal
from foveal.bench.timing import median_seconds

SIZES = [(224, 16), (384, 16), (224, 8), (384, 8), (224, 4), (384, 4)]  # Image side and stride.
PEERS = {
    "DeiT-Ti": "deit_tiny_patch16_224",
    "DeiT-S": "deit_small_patch16_224",
    "Swin-T": "swin_tiny_patch4_window7_224",
}
STYLES = {"BiXT-Ti": {"color": "C0", "linewidth": 2.5}, "BiXT-Ti, reference": {"color": "C0", "linestyle": ":"}}


@torch.inference_mode()
def measure(side: int, stride: int, batch: int) -> dict[str, float]:
    images, model = torch.randn(batch, 3, side, side), foveal.create_model("bixt_ti_l64_p16", stride=stride).eval()
    contenders = {
        "BiXT-Ti": partial(model, images),
        "BiXT-Ti, reference": foveal.use_backend("reference")(lambda: model(images)),
        **{name: partial(peer(timm_name, side, stride), images) for name, timm_name in PEERS.items()},
    }
    return {name: batch / seconds for name, seconds in median_seconds(contenders, seconds=3, rounds=3).items()}


def draw(rates: dict[int, dict[str, float]], path: Path) -> None:
    figure = Figure((7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for index, name in enumerate(rates[196]):
        style = STYLES.get(name, {"color": f"C{index - 1}"})
        axes.loglog(list(rates), [row[name] for row in rates.values()], marker="o", markersize=4, label=name, **style)
    axes.set_xticks(list(rates), [f"{tokens:,}" for tokens in rates])
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.set(
        xlabel="tokens (Swin: in its first stage)", ylabel="images a second", title="Inference, float32, 2 CPU threads"
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path)


if __name__ == "__main__":
    start()
    rates, rows = {}, []
    for side, stride in SIZES:
        tokens = (side // stride) ** 2
        batch = min(16, 9216 // tokens)
        rates[tokens] = measure(side, stride, batch)
        rows.append([f"{tokens:,}", f"{side}² / {stride}", batch, *(f"{rate:.3g}" for rate in rates[tokens].values())])
    table(["Tokens", "Image / stride", "Batch", *rates[196]], rows)
    draw(rates, Path("throughput.png"))
