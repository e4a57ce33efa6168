"""Noisy sheets, half of which have one small red spot."""

import numpy as np
from PIL import Image

SPOT = 8


def sheet(seed, spotted, size=(64, 96)):
    """The pixels, and the spot's box."""
    random = np.random.default_rng(seed)
    pixels = random.integers(90, 150, (*size, 1), np.uint8).repeat(3, 2)
    y, x = (int(random.integers(side // SPOT)) * SPOT for side in size)
    if spotted:
        pixels[y : y + SPOT, x : x + SPOT] = 255, 0, 0
    return pixels, (x, y, x + SPOT, y + SPOT)


def write_sheets(root, train=10, test=3, size=(64, 96)):
    """So many of each class. A file's name is its seed."""
    for split, first, count in (("train", 0, train), ("test", 1000, test)):
        for seed in range(first, first + 2 * count):
            (folder := root / split / ("spot" if seed % 2 else "plain")).mkdir(parents=True, exist_ok=True)
            Image.fromarray(sheet(seed, seed % 2, size)[0]).save(folder / f"{seed}.png")
    return root
