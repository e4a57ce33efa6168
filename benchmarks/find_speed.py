"""A first and a second search of a folder, beside an earlier foveal and beside transformers' OWL-ViT.

python benchmarks/find_speed.py IMAGES [--before SRC]     about 4 minutes for 100

Each time is of a whole process, with its imports and the loading of its models. The first search has an empty cache,
and the second has another example. SRC is the `src` of an earlier checkout; without it, the peer is OWL-ViT alone in
float32, which is what version 0.1.0 ran. The last line is the check on which the default of int16 rests.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch
from common import start, table
from PIL import Image

from foveal.data.io.images.decoding import find_images
from foveal.models.detector.boxes import cxcywh_to_xyxy
from foveal.models.detector.build import untrained
from foveal.models.detector.catalogue import DEFAULT_OWL
from foveal.models.precision import Outputs, agreeing_precisions
from foveal.tasks.detect.preprocessing import Framing

BOX = [20, 20, 200, 200]


@torch.inference_mode()
def with_transformers(paths: list[Path]) -> None:
    from owl_peer import Peer
    from torchvision.ops import nms

    query = (peer := Peer()).query(paths[0], BOX)
    for path in paths:
        target = peer.target(path)
        scores = peer.logits(target, query)[0].sigmoid()
        nms(cxcywh_to_xyxy(target["boxes"])[scores >= 0.4], scores[scores >= 0.4], 0.3)


def seconds(words: list, **environment: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, *map(str, words)], env=os.environ | environment, check=True, capture_output=True)
    return time.perf_counter() - began


def compare(given: argparse.Namespace, paths: list[Path]) -> None:
    def find(example: int, *more: str, **environment: str) -> float:
        shown = f"{paths[example]}:{','.join(map(str, BOX))}"
        return seconds(["-m", "foveal", "find", given.images, "--example", shown, *more], **environment)

    times: dict[str, list[float]] = {}
    for turn in range(given.turns):
        with TemporaryDirectory() as cache:
            earlier = ("--backbone", DEFAULT_OWL, "--precision", "fp32") * (not given.before)
            path = {"PYTHONPATH": given.before} if given.before else {}
            own = {
                "Before": find(0, *earlier, FOVEAL_CACHE_GB="0", **path),
                "First search": find(0, FOVEAL_CACHE=cache),
                "Second search": find(1, FOVEAL_CACHE=cache),
            }
        if not turn:
            own["First search, int8"] = find(0, "--precision", "int8", FOVEAL_CACHE_GB="0")
            own["transformers"] = seconds([__file__, given.images, "--transformers"])
        for name, value in own.items():
            times.setdefault(name, []).append(value)
    before, first = (median(times[name]) for name in ("Before", "First search"))
    rows = (
        [name, ", ".join(f"{x:.1f}" for x in own), *(f"{median(own) / x:.2f}" for x in (before, first))]
        for name, own in times.items()
    )
    table([f"{len(paths)} images", "Seconds", "Over the earlier", "Over the first"], rows)
    model = untrained().eval()
    pixels = [Framing.of(model).target(Image.open(path)) for path in paths[:4]]
    features = lambda _: Outputs(torch.cat([x.flatten(0, 1) for x in model.backbone(pixels, [0] * 4)]))  # noqa: E731
    print("These agree with float32:", *agreeing_precisions(model, features))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", type=Path)
    parser.add_argument("--before")
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--transformers", action="store_true", help="Be that peer's process.")
    arguments = parser.parse_args()
    if arguments.transformers:
        with_transformers(find_images(arguments.images))
    else:
        start()
        compare(arguments, find_images(arguments.images))
