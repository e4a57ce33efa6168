"""BiXT-Ti/4 on a million tokens, and on a tenth of that. About three minutes; Linux and macOS."""

import resource
import sys
import time
from statistics import median

import torch
from common import start, table

import foveal

SMALL, LARGE, ROUNDS = 1296, 4096, 2  # 104,976 and 1,048,576 tokens.


def peak_gb() -> float:
    """Of the whole process, with Python, torch, the weights and the image."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


if __name__ == "__main__":
    start()
    model = foveal.create_model("bixt_ti_l64_p16s4").eval()
    times, peaks = {SMALL: [], LARGE: []}, {}
    with torch.inference_mode():
        model(torch.randn(1, 3, 512, 512))
        for side in [SMALL, LARGE, SMALL] * ROUNDS:
            images, began = torch.randn(1, 3, side, side), time.perf_counter()
            model(images)
            times[side].append(time.perf_counter() - began)
            if side == LARGE or not peaks:  # The peak never falls, so the small size can only have its first.
                peaks[side] = peak_gb()
    rows = ([f"{s}²", f"{(s // 4) ** 2:,}", f"{median(times[s]):.1f}", f"{peaks[s]:.2f}"] for s in times)
    table(["Image", "Tokens", "Seconds", "Peak GB"], rows)
    print(f"{(LARGE / SMALL) ** 2:.2f}× the tokens take {median(times[LARGE]) / median(times[SMALL]):.2f}× the time")
