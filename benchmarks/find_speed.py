"""One example against a folder of images: `foveal.find` beside transformers' OWL-ViT with its example cached.

python benchmarks/find_speed.py IMAGES     about 8 minutes for 100

Both run in float32, from files to boxes after NMS, with the models loaded. They take turns, 20 images at a time.
Our example is encoded again at every turn, and the peer's never.
"""

import argparse
import time
from pathlib import Path

import torch
from common import start, table
from owl_peer import Peer
from PIL import Image
from torchvision.ops import nms

import foveal
from foveal.data.io.images.decoding import find_images
from foveal.models.detector.boxes import cxcywh_to_xyxy
from foveal.models.detector.build import untrained

BOX, TURN = [20, 20, 200, 200], 20

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    paths = find_images(parser.parse_args().images)[:100]
    start()
    peer, model = Peer(), untrained()
    query = peer.query(paths[0], BOX)

    @torch.inference_mode()
    def theirs(some: list[Path], size: int) -> None:
        for at in range(0, len(some), size):
            images = [Image.open(path).convert("RGB") for path in some[at : at + size]]
            features = peer.model.image_embedder(peer.processor(images=images, return_tensors="pt")["pixel_values"])[0]
            flat = features.flatten(1, 2)
            scores = peer.model.class_predictor(flat, query.expand(len(flat), -1, -1))[0][..., 0].sigmoid()
            for boxes, own in zip(cxcywh_to_xyxy(peer.model.box_predictor(flat, features)), scores, strict=True):
                nms(boxes[own >= model.threshold], own[own >= model.threshold], model.nms)

    def timed(call, *arguments) -> float:
        began = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - began

    def ours(some: list[Path]) -> None:
        foveal.find(foveal.Example(paths[0], BOX), some, model)

    ours(paths[:1])
    size = min((1, 4), key=lambda size: timed(theirs, paths[:4], size))  # The peer gets its better batch size.
    turns = [
        (timed(theirs, paths[at : at + TURN], size), timed(ours, paths[at : at + TURN]))
        for at in range(0, len(paths), TURN)
    ]
    (slow, quick), ratios = map(sum, zip(*turns, strict=True)), sorted(a / b for a, b in turns)
    row = (
        len(paths),
        f"{slow:.0f} (batches of {size})",
        f"{quick:.0f}",
        f"{slow / quick:.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})",
    )
    table(["Images", "transformers, s", "foveal, s", "Speed-up (range of turns)"], [row])
