"""What training adds on unseen classes, and indirect attention beside its two baselines.

python benchmarks/find_training.py untrained GROCERIES25  the search that it starts from; about 3 minutes
python benchmarks/find_training.py default GROCERIES25    `foveal train` with no flags; about 10 minutes the first time
python benchmarks/find_training.py fusion GROCERIES25     six short runs of equal steps; about 15 minutes more
python benchmarks/find_training.py costs                  their parameters, MACs and time

Six of the 25 classes are unseen, and all six are asked of all 500 test images. Each holds one class, so they are also
asked of mixed shelves: the same images in mosaics of four. For the peer, give --backbone google/owlvit-base-patch32
--mosaics 0. Settings were chosen with six other classes held out, on training images. Longer training does not move the
unseen score. A metric trained by gradient, SigLIP's earlier layers, and hiding the tokens' classes from the decoder by
random signs gained little or lost.
"""

import argparse
import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from common import start, table
from find_scenes import UNSEEN, mosaic, scenes_in

import foveal
from foveal.bench.costs import count_parameters, macs_of
from foveal.bench.timing import median_seconds
from foveal.console import Console
from foveal.data.cache import opened
from foveal.models.detector.backbones import DetectorBackbone
from foveal.models.detector.build import untrained
from foveal.models.detector.catalogue import CHANNELS, DEFAULT_OWL, DEFAULT_PAIR, SECOND_CHANNELS
from foveal.tasks.detect.episodes import draw_queries
from foveal.tasks.detect.features import ExampleFeatures, FeatureCache
from foveal.tasks.detect.metrics import match_scenes, searcher, summary
from foveal.tasks.detect.search import one_search

FUSIONS = "indirect", "double", "misaligned"
KEYS = [f"{kind}_{score}" for kind in ("unseen", "seen") for score in ("ap50", "wrong_example_ap50")]
COLUMNS = "Unseen", "Wrong example", "Seen", "Wrong example"


def cells(scores: dict[str, Any]) -> list[str]:
    return [f"{100 * scores[key]:.1f}" for key in KEYS]


def trained(given: argparse.Namespace, name: str, **settings: Any) -> tuple[dict[str, Any], str]:
    began = time.perf_counter()
    run = foveal.train(given.data, unseen=UNSEEN, out=given.out / name, device="cpu", overwrite=True, **settings)
    return run.scores["test"], f"{(time.perf_counter() - began) / 60:.1f}"


def shelves(given: argparse.Namespace) -> tuple[list[Any], list[Any]]:
    test = scenes_in(given.data, "test")
    order = random.Random(0).sample(test, len(test))
    return test, [mosaic(order[at : at + 4], 2, given.out / "mixed" / f"{at}.png") for at in range(0, len(test) - 3, 4)]


def ap50_of(features: ExampleFeatures, model: Any, scenes: list[Any], labels: Any = UNSEEN) -> str:
    asked = draw_queries(scenes, [labels], draws=5, absent=8)
    matches = match_scenes(searcher(model, features), scenes, asked, Console(quiet=True), control=False)
    return f"{100 * summary(matches, ())['ap50']:.1f}"


def without_training(given: argparse.Namespace) -> Iterator[list[str]]:
    for name in (DEFAULT_PAIR, DEFAULT_OWL):
        model = untrained(name).eval()
        features = ExampleFeatures(model, 0, FeatureCache(model.backbone))
        yield [name, *(ap50_of(features, model, scenes) for scenes in shelves(given))]


def default(given: argparse.Namespace) -> Iterator[list[str]]:
    """The last row is the same model without the decoder's logit: its boxes, scored by the fitted similarities."""
    options = {"backbone": given.backbone, "minutes": given.minutes, "seed": given.seed}
    scores, minutes = trained(given, "default", detect={"mosaics": given.mosaics}, **options)
    model = foveal.load(given.out / "default", device="cpu").model
    test, mixed = shelves(given)
    ap50 = partial(ap50_of, ExampleFeatures(model, 0, FeatureCache(model.backbone)))
    predicted = f"{scores['map50']:.3f} / {scores['count_error']:.3f}"
    yield ["Trained", *cells(scores), ap50(model, mixed), predicted, minutes]
    for weight in model.decoder.layers[-1].head_score.parameters():
        weight.data[0] = 0
    unseen, seen = ap50(model, test), ap50(model, test, model.classes)
    yield ["Plain similarity", unseen, "-", seen, "-", ap50(model, mixed), "-", "-"]


def fusion(given: argparse.Namespace) -> Iterator[list[str]]:
    """The runs' own scoring is cut short, and the unseen classes are then scored as in the default suite."""
    scenes, console = scenes_in(given.data, "test"), Console()
    asked = draw_queries(scenes, [UNSEEN], draws=5, absent=len(UNSEEN))
    for similarity, kind in product((False, True), FUSIONS):
        name, arch = f"{kind}-{similarity}", {"fusion": kind, "similarity": similarity}
        trained(given, name, arch=arch, epochs=1, detect={"episodes": 8, "draws": 1, "absent": 0})
        model = foveal.load(given.out / name, device="cpu").model
        answer = searcher(model, ExampleFeatures(model, 0, FeatureCache(model.backbone)))
        scores = summary(match_scenes(answer, scenes, asked, console, control=True), ())
        yield [kind, "yes" if similarity else "no", *(f"{100 * scores[key]:.1f}" for key in KEYS[:2])]


def kept_bytes(call: Callable[[], object]) -> int:
    """What autograd keeps for the backward pass."""
    kept = {}

    def keep(x: torch.Tensor) -> torch.Tensor:
        if not isinstance(x, torch.nn.Parameter) and not isinstance(x._base, torch.nn.Parameter):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        call()
    return sum(x.nbytes() for x in kept.values())


class Blank(DetectorBackbone):
    """The backbone is the same under every fusion, so it is left out of the costs."""

    def patch_features(self, images: torch.Tensor) -> torch.Tensor:
        return torch.rand(len(images), images.shape[2] // 32, images.shape[3] // 32, self.channels)


def costs() -> Iterator[list[str]]:
    for name, kind, sides in (("iadetr", "owl", (448, 768)), ("iadetr_swin_s", "pretrained", (512, 1024))):
        spec = {"kind": kind} | ({"second": {"channels": SECOND_CHANNELS}} if kind == "owl" else {})
        eye = Blank(torch.nn.Identity(), spec, 32, CHANNELS[name], {"mean": [0], "std": [1]})
        models = {x: foveal.create_model(name, backbone=eye, fusion=x).eval() for x in FUSIONS}
        searches = {f"{x} {n}": one_search(model, n, backbone=False) for x, model in models.items() for n in sides}
        with torch.no_grad():
            seconds = median_seconds(searches)
        for x, model in models.items():
            macs = (f"{macs_of(searches[f'{x} {side}']) / 1e6:,.0f}" for side in sides)
            times = (f"{seconds[f'{x} {side}'] * 1e3:.1f}" for side in sides)
            size = f"{count_parameters(model, trained=True):,}"
            memory = (f"{kept_bytes(searches[f'{x} {side}']) / 1e6:.0f}" for side in sides)
            yield [f"{name}, {x}", " / ".join(map(str, sides)), size, *map(" / ".join, (macs, times, memory))]


@opened()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=("untrained", "default", "fusion", "costs"))
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--backbone", help="For the default suite.")
    parser.add_argument("--minutes", type=float, help="Likewise.")
    parser.add_argument("--mosaics", type=int, help="Likewise.")
    parser.add_argument("--seed", type=int, default=0, help="Likewise.")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/finding"))
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    start(given.threads)
    if given.suite == "costs":
        table(["Model", "Pixels", "Parameters", "MMACs", "ms", "Kept for training, MB"], costs())
    elif given.suite == "untrained":
        table(["Backbone", "Unseen", "Mixed shelves"], without_training(given))
    elif given.suite == "fusion":
        table(["Fusion", "Similarities", *COLUMNS[:2]], fusion(given))
    else:
        table(["Model", *COLUMNS, "Unseen, mixed shelves", "predict: mAP50 / count error", "Minutes"], default(given))


if __name__ == "__main__":
    main()
