"""What more examples, and negative ones, do to an untrained search.

python benchmarks/find_examples.py ANNOTATIONS [--split test] [--classes a,b]     about 3 minutes for 100 images

Each class is searched for in every image that lends it no example. The negative examples are the single example's
highest-scoring boxes that touch nothing of its class, each from another image.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
from common import start, table

import foveal
from foveal.data.cache import opened
from foveal.data.layouts.boxes import read_boxes
from foveal.models.detector.build import untrained
from foveal.nn.packing import Packing
from foveal.tasks.detect.counting import matched, parts_of
from foveal.tasks.detect.episodes import clear_instances, in_drawn_order
from foveal.tasks.detect.examples import sought_by
from foveal.tasks.detect.features import ExampleFeatures, FeatureCache
from foveal.tasks.detect.find import encoder
from foveal.tasks.detect.metrics import average_precision, true_boxes
from foveal.tasks.detect.overlaps import box_iou
from foveal.tasks.detect.search import logit_of

COUNTS, NEGATIVES, FLOOR = (1, 2, 3, 5), (1, 3), 0.002


@opened()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split")
    parser.add_argument("--classes")
    parser.add_argument("--draws", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    start(given.threads)
    splits, model, scores = read_boxes(given.data).splits, untrained().eval(), defaultdict(list)
    scenes = [record.target for record in splits[given.split or next(iter(splits))]]
    with Packing(model, "int16").running(), model.searching():
        features, encode = ExampleFeatures(model, 0, FeatureCache(model.backbone)), encoder(model, exact=False)

        def search(examples):
            sought = sought_by(examples, model, encode, FLOOR)
            return [sought.answer(parts_of(model, features, sought, scene))[0] for scene in scenes]

        for label, pool, draw in ((*x, draw) for x in clear_instances(scenes).items() for draw in range(given.draws)):
            lenders = list({x.scene.path: x for x in in_drawn_order(pool, draw)}.values())
            if len(lenders) < max(COUNTS) + 2 or (given.classes and label not in given.classes.split(",")):
                continue
            examples = [foveal.Example(x.scene.path, x.box.corners) for x in lenders[: max(COUNTS)]]
            found = {f"{count}": search(examples[:count]) for count in COUNTS}
            wrong = []
            for scene, (boxes, logits) in zip(scenes, found["1"], strict=True):
                is_wrong = box_iou(boxes, true_boxes(scene, label)).max(1, initial=0) < 0.05
                wrong += [(x, scene.path, box) for x, box in zip(logits[is_wrong][:1], boxes[is_wrong], strict=False)]
            unwanted = [foveal.Example(*x[1:], negative=True) for x in sorted(wrong, reverse=True)[: max(NEGATIVES)]]
            found |= {f"1, and {count} negative": search(examples[:1] + unwanted[:count]) for count in NEGATIVES}
            lent = {x.image for x in examples + unwanted}
            for name, own in found.items():
                matches = [
                    matched(x, scene, label) for x, scene in zip(own, scenes, strict=True) if scene.path not in lent
                ]
                taken = np.concatenate([x.correct[x.scores >= logit_of(model.threshold)] for x in matches])
                if true := sum(x.true for x in matches):
                    scores[name].append((average_precision(matches), 2 * taken.sum() / (len(taken) + true)))
    rows = (
        [name, len(own), *(f"{100 * fmean(x):.1f}" for x in zip(*own, strict=True))] for name, own in scores.items()
    )
    table(["Examples", "Searches", "AP50", "F1 at the default threshold"], rows)


if __name__ == "__main__":
    main()
