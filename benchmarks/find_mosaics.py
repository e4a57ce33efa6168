"""A large mosaic searched in tiles, beside its images searched one by one. Nothing is trained.

python benchmarks/find_mosaics.py GROCERIES25     about 5 minutes for each mosaic, the first time

The images keep their size. Every class is asked of every image, with five examples that come from outside the mosaics.
"""

import argparse
import random
from pathlib import Path

from common import start, table
from find_scenes import mosaic

from foveal.console import Console
from foveal.data.cache import opened
from foveal.data.layouts.boxes import read_boxes
from foveal.models.detector.build import untrained
from foveal.tasks.detect.episodes import Query, clear_instances, in_drawn_order
from foveal.tasks.detect.features import ExampleFeatures, FeatureCache
from foveal.tasks.detect.metrics import examples_in, match_scenes, searcher, summary
from foveal.tasks.detect.preprocessing import DEFAULT_TILE


@opened()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test")
    parser.add_argument("--across", type=int, default=18)
    parser.add_argument("--mosaics", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/mosaics"))
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    start(given.threads)
    model, console, rows = untrained().eval(), Console(), []
    scenes = [record.target for record in read_boxes(given.data).splits[given.split]]
    cache, count = FeatureCache(model.backbone), given.across**2
    for seed in range(given.mosaics):
        order = random.Random(seed).sample(scenes, len(scenes))
        whole, pool = mosaic(order[:count], given.across, given.out / f"{seed}.png"), clear_instances(order[count:])
        asked = [Query(n, label, in_drawn_order(own, n)[0], None) for label, own in pool.items() for n in range(5)]
        rows.append([f"{whole.width:,} px, {len(whole.boxes):,} things"])
        for own, tile in ((order[:count], 0), ([whole], DEFAULT_TILE), ([whole], 0)):
            features = ExampleFeatures(model, tile, cache)
            features.prepare("Encoding", own, examples_in([asked]), console)
            answer, anything = (
                searcher(model, features),
                [x._replace(boxes=tuple(box._replace(label="any") for box in x.boxes)) for x in own],
            )
            alike = [Query(n, "any", x.example, None) for n, x in enumerate(asked[::5])]
            matches = match_scenes(answer, own, [asked] * len(own), console, control=False)
            loose = match_scenes(answer, anything, [alike] * len(own), console, control=False)
            rows[-1].append(" / ".join(f"{100 * summary(x, ())['ap50']:.1f}" for x in (matches, loose)))
    print("AP50 by class / with any product counted as right\n")
    table(["Mosaic", "One by one", "In tiles", "Whole, with no tiles"], rows)


if __name__ == "__main__":
    main()
