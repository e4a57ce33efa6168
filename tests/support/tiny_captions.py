"""A tiny text encoder with random weights, and captions of coloured squares."""

import csv

import numpy as np
import torch
import transformers
from PIL import Image

COLOURS = {"red": (220, 0, 0), "green": (0, 220, 0), "blue": (0, 0, 220), "yellow": (220, 220, 0)}
HOSTILE = "=SUM(A1) <script>red\x1b[2J"


def write_encoder(folder, seed):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "square", *COLOURS]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    torch.manual_seed(seed)
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(words))
    return folder


def write_squares(root):
    random = np.random.default_rng(0)
    for split, count in (("train", 10), ("test", 3)):
        rows = [("image", "caption")]
        for name, colour in COLOURS.items():
            for index in range(count):
                file = f"{split}-{name}-{index}.png"
                Image.fromarray((colour + random.integers(0, 30, (16, 16, 3))).astype(np.uint8)).save(root / file)
                rows += [(file, f"a {name} square"), (file, HOSTILE if name == "red" else name)]
        with open(root / f"{split}.csv", "w", encoding="utf-8", newline="") as stream:
            csv.writer(stream).writerows(rows)
    return root
