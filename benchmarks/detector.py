"""A few steps of torchvision's stock Faster R-CNN on each De-focus trunk, from scratch. It shows that they fit.

python benchmarks/detector.py VOC     about 4 minutes; VOC has Annotations/ and JPEGImages/
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import torch
from common import start, table
from defusedxml import ElementTree
from torchvision.io import decode_image
from torchvision.models.detection import FasterRCNN
from torchvision.ops import remove_small_boxes

import foveal

STEPS = 200


def read(root: Path) -> tuple[list, int]:
    samples, classes = [], {}
    for file in sorted(root.glob("Annotations/*.xml")):
        things = ElementTree.parse(file).findall("object")
        boxes = torch.tensor(
            [[float(x.findtext(f"bndbox/{a}{b}")) for b in ("min", "max") for a in "xy"] for x in things]
        )
        labels = torch.tensor([classes.setdefault(x.findtext("name"), len(classes) + 1) for x in things])
        image, kept = decode_image(root / "JPEGImages" / f"{file.stem}.jpg", "RGB") / 255, remove_small_boxes(boxes, 1)
        samples.append((image, {"boxes": boxes[kept], "labels": labels[kept]}))
    return samples, len(classes) + 1


def rows(root: Path) -> Iterator[list[str]]:
    samples, num_classes = read(root)
    for name in ("defocus_mamba", "defocus_vit", "defocus_retnet"):
        backbone = foveal.dense_backbone(foveal.create_model(name, patch_size=16), tile=(8, 8), out_channels=32)
        detector = FasterRCNN(backbone, num_classes, min_size=240, max_size=320, box_batch_size_per_image=128)
        optimizer, losses = torch.optim.AdamW(detector.parameters(), 3e-4), []
        for index in torch.randperm(max(STEPS, len(samples)))[:STEPS] % len(samples):
            image, target = samples[index]
            loss = sum(detector([image], [target]).values())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        yield [name, f"{fmean(losses[:20]):.2f}", f"{fmean(losses[-20:]):.2f}"]


if __name__ == "__main__":
    start(threads=1)
    table(["Trunk", "Loss, first 20 steps", "Last 20"], rows(Path(sys.argv[1])))
