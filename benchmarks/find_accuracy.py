"""Untrained `find` beside transformers' image-guided OWL-ViT, on the same episodes and with the same NMS.

python benchmarks/find_accuracy.py ANNOTATIONS [--split val]     about 15 minutes for 100 images, the first time

An image is asked for its classes and one absent class, with five draws of examples. Settings were chosen on training
images of COCO and of the seen groceries. Reading a crop in two ways was added after a first scoring, so that row is not
a clean test.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import stdev

import numpy as np
import torch
from common import start, table
from owl_peer import Peer

from foveal.console import Console
from foveal.data.cache import default_folder, opened
from foveal.data.layouts.boxes import Scene, read_boxes
from foveal.models.detector.build import untrained
from foveal.models.detector.owl_proposals import cxcywh_to_xyxy
from foveal.tasks.detect.episodes import Instance, draw_queries
from foveal.tasks.detect.features import ExampleFeatures, FeatureCache
from foveal.tasks.detect.metrics import MAX_DETECTIONS, Searcher, examples_in, match_scenes, searcher, summary
from foveal.tasks.detect.search import Boxes, merged


def peer_answers(peer: Peer, overlap: float) -> Searcher:
    def answer(scene: Scene, examples: list[Instance]) -> list[Boxes]:
        target = peer.target(scene.path)
        queries = torch.cat([peer.query(x.scene.path, x.pixels) for x in examples], 1)
        boxes = cxcywh_to_xyxy(target["boxes"]).numpy() * np.float32([scene.width, scene.height] * 2)
        best = peer.logits(target, queries).topk(MAX_DETECTIONS)
        return [merged([Boxes(boxes[i.numpy()], x.numpy())], overlap) for x, i in zip(*best, strict=True)]

    return answer


def rows(given: argparse.Namespace) -> Iterator[list[str]]:
    data, model, console = read_boxes(given.data), untrained(image_size=given.image_size).eval(), Console()
    scenes = [record.target for record in data.splits[given.split or next(iter(data.splits))]]
    classes = sorted({box.label for record in data.records for box in record.target.boxes})
    protocols = [draw_queries(scenes, [classes], draws=5, absent=n) for n in (1, len(classes))]
    answers = {}
    for name, crops in (("foveal, image and box", False), ("foveal, crop alone", True)):
        features = ExampleFeatures(model, 0, FeatureCache(model.backbone), crops=crops)
        features.prepare("Encoding", scenes, examples_in(protocols[1]), console)
        answers[name] = searcher(model, features)
    answers["transformers, crop"] = peer_answers(Peer(given.peer_cache), model.nms)
    for name, answer in answers.items():
        usual, every = (
            summary(match_scenes(answer, scenes, x, console, control=x is protocols[0]), ()) for x in protocols
        )
        spread = stdev(usual["ap50_by_draw"])
        others = (f"{100 * score:.1f}" for score in (usual["wrong_example_ap50"], every["ap50"]))
        yield [name, f"{100 * usual['ap50']:.1f} ± {100 * spread:.1f}", *others]


@opened()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split")
    parser.add_argument("--image-size", type=int, default=640)
    parser.add_argument("--peer-cache", type=Path, default=default_folder() / "peer")
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    start(given.threads)
    table(["Example", "AP50", "Wrong example", "Every class asked"], rows(given))


if __name__ == "__main__":
    main()
