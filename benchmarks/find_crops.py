"""Ways of looking again at OWL-ViT's boxes: regions of one pass through SigLIP, or a pass for each box's crop.

python benchmarks/find_crops.py DATA     about 4 minutes; DATA is as for find_calibration.py

Each way ranks the same candidates, the best few of an image for any example, by OWL-ViT's logit plus its best multiple
of the cosine. Nothing is calibrated. The time is of the second backbone alone, in int16.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from common import start, table
from find_scenes import development
from PIL import Image

import foveal
from foveal.data.cache import opened
from foveal.data.layouts.boxes import Scene
from foveal.models.detector.build import untrained
from foveal.models.detector.catalogue import DEFAULT_SECOND
from foveal.models.detector.likeness import OwlFeatures
from foveal.models.pretrained.backbones import load_backbone
from foveal.nn.packing import Packing
from foveal.tasks.detect.counting import matched
from foveal.tasks.detect.episodes import clear_instances, in_drawn_order
from foveal.tasks.detect.features import ExampleFeatures, FeatureCache
from foveal.tasks.detect.metrics import average_precision
from foveal.tasks.detect.overlaps import nms
from foveal.tasks.detect.search import Boxes, merged

CANDIDATES, MULTIPLES = {"groceries": 6, "mixed shelves": 20, "cells": 24}, (4, 8, 16, 32)
Describer = Callable[[Scene, torch.Tensor], torch.Tensor]  # Unit vectors of boxes, given as fractions.


def by_crops(name: str, side: int) -> Describer:
    """Pooled as foveal pools SigLIP, or else by the class token."""
    backbone = load_backbone(name)
    vit, packing = backbone.vit, Packing(backbone.vit, "int16")
    mean, std = (255 * torch.tensor(backbone.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))

    def describe(scene: Scene, boxes: torch.Tensor) -> torch.Tensor:
        image, margins = Image.open(scene.path).convert("RGB"), 0.05 * (boxes[:, 2:] - boxes[:, :2]) + 0.004
        wider = torch.cat([boxes[:, :2] - margins, boxes[:, 2:] + margins], 1).clamp(0, 1) * torch.tensor(
            image.size * 2
        )
        crops = np.stack([image.resize((side, side), Image.BICUBIC, box) for box in wider.tolist()])
        with packing.running():
            x = vit.embed((torch.from_numpy(crops).permute(0, 3, 1, 2) - mean) / std)
            for block in vit.blocks:
                x = block(x, x)
        x = vit.norm(x)
        return F.normalize(x[:, 0] if vit.shape.class_token else (x / (x.abs() + 0.01).sqrt()).mean(1))

    return describe


@torch.no_grad()
def rows(given: argparse.Namespace) -> Iterator[list[str]]:
    model, sets = untrained().eval(), development(given.data, given.out)
    features, tower = ExampleFeatures(model, 0, FeatureCache(model.backbone)), model.backbone.net.second
    fast = foveal.optimize(tower, "int16")

    def patches(scene: Scene) -> OwlFeatures:
        return OwlFeatures.of(next(features.encoded(scene))[1], model.backbone.second_channels)

    def by_regions(scene: Scene, boxes: torch.Tensor) -> torch.Tensor:
        own, pixels = patches(scene), features.framing.target(Image.open(scene.path))
        tokens = fast(pixels.permute(2, 0, 1)[None].float(), own.second.data.shape[1:3], None)
        return F.normalize(own.shares(boxes[None]) @ tokens, dim=2)[0]

    ways = [lambda _, boxes: torch.zeros(len(boxes), 1), by_regions]
    ways += [by_crops(DEFAULT_SECOND, 160), by_crops("facebook/dinov2-small", 112)]
    for name, count in CANDIDATES.items():
        scenes, cells = sets[name], []
        examples = [x for own in clear_instances(scenes).values() for x in in_drawn_order(own, 0)[:3]]
        places = [torch.tensor([x.box.corners]) / torch.tensor([x.scene.width, x.scene.height] * 2) for x in examples]
        queries = torch.cat([patches(x.scene).query(box) for x, box in zip(examples, places, strict=True)])
        found = []
        for own in map(patches, scenes):
            logits = own.logits(queries)
            best = nms(own.boxes[0].numpy(), logits.topk(2, 0).values[1].numpy(), 0.6)[:count]
            found.append((own.boxes[0, best], logits[:, best]))
        for describe in ways:
            wanted = torch.cat([describe(x.scene, box) for x, box in zip(examples, places, strict=True)])
            began = time.process_time()
            cosines = [wanted @ describe(scene, boxes).T for scene, (boxes, _) in zip(scenes, found, strict=True)]
            milliseconds, scores = 1000 * (time.process_time() - began) / len(scenes), []
            for multiple in MULTIPLES:
                matches = [[] for _ in examples]
                for scene, (boxes, logits), cosine in zip(scenes, found, cosines, strict=True):
                    corners = boxes.numpy() * np.float32([scene.width, scene.height] * 2)
                    for x, own, row in zip(examples, matches, (logits + multiple * cosine).numpy(), strict=True):
                        if x.scene.path != scene.path:
                            own.append(matched(merged([Boxes(corners, row)], model.nms), scene, x.box.label))
                scores.append(100 * fmean(map(average_precision, matches)))
            cells.append(f"{max(scores):.1f} in {milliseconds:.0f}")
        yield [f"{name}, {count} candidates", *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/scenes"))
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    start(arguments.threads)
    with opened():
        print("AP50, in so many ms of processor time for an image\n")
        table(["Scenes", "OWL-ViT alone", "SigLIP's regions", "SigLIP's crops", "DINOv2-S's crops"], rows(arguments))
