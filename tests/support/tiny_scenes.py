"""A tiny OWL-ViT with random weights, and images of coloured rectangles."""

import numpy as np
import torch
import transformers
from box_files import xml
from PIL import Image
from tiny_vits import two_towers

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "<b>=yellow": (230, 230, 20)}
SMALL = {"embed_dim": 16, "depth": 2, "num_heads": 2, "num_queries": 6, "bias_dim": 8, "example_size": 16}


def tiny_owl(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {**sizes, "vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.OwlViTConfig(
        text_config=text, vision_config={**sizes, "image_size": 64, "patch_size": 8}, projection_dim=32
    )
    model = transformers.OwlViTForObjectDetection(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm.weight" in name or "norm1.weight" in name or "norm2.weight" in name), 0.1)
        model.box_head.dense2.bias[2:] = 1.1  # Its boxes are then about as large as the rectangles.
    model.save_pretrained(folder)
    return model


def tiny_pair(root):
    """Saves an OWL-ViT and a SigLIP, and gives them as --backbone does."""
    tiny_owl(root / "owl")
    two_towers("Siglip").save_pretrained(root / "sig+lip")
    return f"{root / 'owl'}+{root / 'sig+lip'}"


def write_scenes(root, count=24):
    """In VOC's layout. Each image has two rectangles side by side, and every fourth four are the test split."""
    random, names = np.random.default_rng(0), list(COLOURS)
    for part in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / part).mkdir(parents=True)
    for index in range(count):
        width, height = (64, 48) if index % 3 else (56, 64)
        pixels, boxes = random.integers(100, 140, (height, width, 3), np.uint8), []
        for half, label in enumerate((names[index % 4], names[random.integers(4)])):
            x, y, wide, high = (int(v) for v in random.integers((0, 0, 14, 14), (8, 20, 21, 28)))
            x += half * width // 2
            pixels[y : y + high, x : x + wide] = COLOURS[label]
            boxes.append((label.replace("<", "&lt;"), (x, y, x + wide, y + high)))
        Image.fromarray(pixels).save(root / "JPEGImages" / f"{index}.png")
        (root / "Annotations" / f"{index}.xml").write_text(xml(boxes, (width, height), f"{index}.png"))
    for split, test in (("train", False), ("test", True)):
        chosen = (str(index) for index in range(count) if (index // 4 % 3 == 2) == test)
        (root / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(chosen))
    return root
