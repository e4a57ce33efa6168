"""Small data sets that a model can learn in a moment: masks, clouds, series and texts."""

import csv

import numpy as np
from PIL import Image

SMALL = {"arch.embed_dim": 16, "arch.depth": 2, "device": "cpu", "quiet": True, "adapt.fallback": False}
SIZES = {"train": 24, "val": 6, "test": 8}


def write_masks(root):
    """A red box and a green one on noise, in images of several sizes. The top row is 255, to be ignored."""
    random = np.random.default_rng(0)
    for split, count in SIZES.items():
        for folder in ("images", "masks"):
            (root / split / folder).mkdir(parents=True)
        for index in range(count):
            height, width = [(32, 40), (48, 60), (40, 30)][index % 3]
            mask = np.zeros((height, width), np.uint8)
            for value in (1, 2):
                y, x = random.integers(height // 2), random.integers(width // 2)
                mask[y : y + height // 2, x : x + width // 2] = value
            pixels = np.array([[60, 60, 60], [200, 0, 0], [0, 200, 0]])[mask] + random.integers(0, 50, (*mask.shape, 3))
            mask[0] = 255
            Image.fromarray(pixels.astype(np.uint8)).save(root / split / "images" / f"{index}.png")
            Image.fromarray(mask).save(root / split / "masks" / f"{index}.png")
    (root / "classes.txt").write_text("floor\n<b>red\n=green\n")
    return root


def write_scenes_with_masks(root, counts=(("train", 3), ("test", 3)), size=(70, 90)):
    """Images that are several tiles across, of red and green squares on noise."""
    random = np.random.default_rng(0)
    for split, count in counts:
        for folder in ("images", "masks"):
            (root / split / folder).mkdir(parents=True)
        for index in range(count):
            height, width = size[0] + 7 * (index % 3), size[1] - 5 * (index % 3)
            cells = random.integers(3, size=(height // 11 + 1, width // 11 + 1), dtype=np.uint8)
            mask = cells.repeat(11, 0).repeat(11, 1)[:height, :width]
            pixels = np.array([[60, 60, 60], [200, 0, 0], [0, 200, 0]])[mask] + random.integers(0, 50, (*mask.shape, 3))
            mask[0] = 255
            Image.fromarray(pixels.astype(np.uint8)).save(root / split / "images" / f"{index}.png")
            Image.fromarray(mask).save(root / split / "masks" / f"{index}.png")
    (root / "classes.txt").write_text("floor\n<b>red\n=green\n")
    return root


def write_clouds(root, *, parts=False):
    """Rods and discs, or with `parts` clouds whose points are labelled by their side. Sizes and units vary."""
    random = np.random.default_rng(0)
    for split, count in SIZES.items():
        for index in range(count):
            name, scale = [("rod", [0.1, 1, 0.1]), ("disc", [1, 0.05, 1])][index % 2]
            points = random.uniform(-1, 1, (random.integers(40, 90), 3)) * scale
            labels = points[:, 1 - index % 2] > 0
            rows = np.c_[points * random.uniform(1, 99) + 5000, labels][:, : 3 + parts]
            (root / split / name).mkdir(parents=True, exist_ok=True)
            np.savetxt(root / split / name / f"{index}.xyz", rows, fmt=["%.4f"] * 3 + ["%d"] * parts)
    return root


def write_series(root):
    """Slow and fast waves in two channels, of unequal lengths and with gaps."""
    random = np.random.default_rng(0)
    root.mkdir(parents=True, exist_ok=True)
    for split in ("train", "test"):
        lines = ["@problemName waves", "@univariate false", "@classLabel true slow fast", "@data"]
        for index in range(SIZES[split]):
            steps = np.arange(random.integers(30, 70))
            waves = 100 + np.sin(steps * (0.2, 1.5)[index % 2] + random.uniform(0, 6, (2, 1)))
            cells = [["?" if random.random() < 0.05 else f"{x:.3f}" for x in wave] for wave in waves]
            lines.append(":".join([*map(",".join, cells), ("slow", "fast")[index % 2]]))
        (root / f"waves_{split.upper()}.ts").write_text("\n".join(lines))
    return root


def write_table(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def write_activity(path, recordings=6, length=90):
    """A long-form table at uneven times, whose label changes with the level of one channel."""
    random, rows = np.random.default_rng(0), [("id", "time", "level", "noise", "activity")]
    for name in range(recordings):
        times, high = random.uniform(0.5, 2, length).cumsum() + 1.7e9, (np.arange(length) + 5 * name) // 12 % 2
        for time, state in zip(times, high, strict=True):
            noise = "" if random.random() < 0.2 else f"{random.normal():.2f}"
            rows.append(
                (f"r{name}", f"{time:.2f}", f"{3 * state + random.normal(0, 0.3):.2f}", noise, ("rest", "=run")[state])
            )
    return write_table(path, rows)


def write_texts(path, *, pairs=False):
    """Texts in two vocabularies. A pair takes the label of its second text."""
    random = np.random.default_rng(0)
    words = {"fruit": ["apple", "äpfel", "<script>", "pear"], "count": ["1", "22", "333", "4o4o"]}
    rows = [("premise", "hypothesis", "label", "split") if pairs else ("text", "label", "split")]
    for split, count in SIZES.items():
        for index in range(count):
            label = list(words)[index % 2]
            text = " ".join(random.choice(words[label], random.integers(8, 30)))
            rows.append((*[f"is it so, in case {random.integers(999)}?"] * pairs, text, label, split))
    return write_table(path, rows)
