"""peft's LoRA and timm's fine-tuning in a plain training loop, for a given time. Needs the `benchmark` extra.

    python benchmarks/peers.py DATA --seconds 200 [--only PATTERN] [--lr-factor 0.3]

DATA is laid out as {train,test}/<class>/. Each peer trains on every training image, with random resized crops, AdamW, a
warm-up and a cosine decay that follows the clock, in bfloat16 where the processor has it. The time covers loading the
model, training and scoring. Flips are off, as in foveal, since they cost accuracy on packages. Each learning rate is
the better of two on the validation groceries of photo_sets.py.
"""

import argparse
import math
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import timm
import torch
import torch.nn.functional as F
import transformers
from common import start, table
from photos import MEAN, STD, Photos, cropped
from torch import Tensor, nn

from foveal.nn.frozen import has_fast_bfloat16

BATCH = 16
# The model, the side that it is scored at, the side that it trains at, and the learning rate.
PEERS = {
    "peft LoRA, DINOv2-S": ("facebook/dinov2-small", 168, 126, 3e-3),
    "peft LoRA, SigLIP 2 B": ("google/siglip2-base-patch16-224", 224, 224, 3e-3),
    "timm, DINOv2-S": ("vit_small_patch14_dinov2.lvd142m", 168, 126, 3e-5),
    "timm, ConvNeXt-T": ("convnext_tiny.fb_in22k", 192, 160, 3e-4),
}


class WithLoRA(nn.Module):
    """Rank 8 on the queries and values, under a head that starts at zero."""

    def __init__(self, name: str, classes: int) -> None:
        super().__init__()
        self.is_siglip = "siglip" in name
        stock = (transformers.SiglipVisionModel if self.is_siglip else transformers.AutoModel).from_pretrained(name)
        config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*\.(q_proj|v_proj|query|value)")
        self.backbone, self.head = peft.get_peft_model(stock, config), nn.Linear(stock.config.hidden_size, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = 2 * (pixels * STD + MEAN) - 1 if self.is_siglip else pixels
        return self.head(self.backbone(pixel_values=pixels).pooler_output)

    def get_classifier(self) -> nn.Module:
        return self.head


def run(peer: str, data: Path, seconds: float, factor: float = 1.0) -> tuple[float, float, float]:
    """The test accuracy in per cent, the epochs, and the seconds that it took."""
    began, (name, side, train_side, rate) = time.perf_counter(), PEERS[peer]
    classes = sorted(folder.name for folder in data.glob("train/*/"))
    train, test = (
        Photos.read([(path, classes.index(path.parent.name)) for path in sorted(data.glob(f"{split}/*/*"))], size)
        for split, size in (("train", 224), ("test", side))
    )
    if peer.startswith("peft"):
        model: Any = WithLoRA(name, len(classes))
    else:
        any_size = {"dynamic_img_size": True} if name.startswith("vit") else {}
        model = timm.create_model(name, pretrained=True, num_classes=len(classes), **any_size)
    head = list(model.get_classifier().parameters())
    rest = [x for x in model.parameters() if x.requires_grad and not any(x is own for own in head)]
    for weight in head:
        nn.init.zeros_(weight)
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": head}], weight_decay=0.01, fused=True)

    def logits(pixels: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=has_fast_bfloat16()):
            return model(pixels.contiguous(memory_format=torch.channels_last)).float()

    with torch.no_grad():
        model.eval(), logits(test.pixels[:BATCH])
        tried, _ = time.perf_counter(), logits(test.pixels[:BATCH])
    first = time.perf_counter()
    allowed, seen, order = seconds - (first - began) - (first - tried) * len(test.targets) / BATCH, 0, []
    model.train()
    while (done := (time.perf_counter() - first) / max(allowed, 1)) < 1:
        order = order if len(order) >= BATCH else torch.randperm(len(train.targets)).tolist()
        batch, order, seen = train[order[:BATCH]], order[BATCH:], seen + BATCH
        for group, peak in zip(optimizer.param_groups, (rate * factor, 3e-3), strict=True):
            group["lr"] = peak * min(done / 0.1, (1 + math.cos(math.pi * done)) / 2)
        pixels = cropped(batch.pixels, train_side, 0.35, mirror=False)
        F.cross_entropy(logits(pixels), batch.targets, label_smoothing=0.1).backward()
        nn.utils.clip_grad_norm_([*rest, *head], 1)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        model.eval()
        right = torch.cat([logits(part).argmax(1) for part in test.pixels.split(BATCH)]) == test.targets
    return 100 * float(right.float().mean()), seen / len(train.targets), time.perf_counter() - began


def rows(data: Path, seconds: float, only: str = "", factor: float = 1.0) -> Iterator[list[str]]:
    for peer in (name for name in PEERS if re.search(only, name)):
        accuracy, epochs, took = run(peer, data, seconds, factor)
        yield [peer, f"{accuracy:.1f}", f"{epochs:.1f}", f"{took:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--only", default="")
    parser.add_argument("--lr-factor", type=float, default=1.0)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    start(given.threads)
    table(["Peer", "Test %", "Epochs", "Seconds"], rows(given.data, given.seconds, given.only, given.lr_factor))
