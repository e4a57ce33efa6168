"""BiXT-Ti/4 at 384², beside its own reference backend and timm's DeiT-Ti. About two minutes."""

import torch
from common import best_product_rate, peer, start, table

import foveal
from foveal.bench.costs import count_macs
from foveal.bench.timing import median_seconds

if __name__ == "__main__":
    start()
    model, deit = foveal.create_model("bixt_ti_l64_p16s4").eval(), peer("deit_tiny_patch16_224", 384, 4)
    images, macs = torch.randn(1, 3, 384, 384), count_macs(model, (3, 384, 384))
    contenders = {
        "BiXT-Ti/4": lambda: model(images),
        "BiXT-Ti/4, reference backend": foveal.use_backend("reference")(lambda: model(images)),
        "DeiT-Ti, 9,216 tokens": lambda: deit(images),
    }
    with torch.inference_mode():
        times = median_seconds(contenders, seconds=14, rounds=7)
    ours = times["BiXT-Ti/4"]
    table(["Model", "Seconds", "Ratio"], ([name, f"{t:.3f}", f"{t / ours:.2f}×"] for name, t in times.items()))
    print(f"BiXT: {2 * macs / ours / 1e9:.0f} GFLOP/s. torch's best matrix product: {best_product_rate():.0f} GFLOP/s")
