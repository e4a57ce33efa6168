"""The folders in format_1, and how each is asked for the answers that are stored beside it."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file

import foveal

ROOT = Path(__file__).parents[1] / "format_1"
DATA = ROOT / "data"
TEXTS = ["a red square", "a blue square", "green"]


class Case(NamedTuple):
    data: str | None  # What it is scored on.
    inputs: str  # A pattern, under data/.
    needs: tuple[str, str] | None = None  # A keyword of `load`, and the folder for it under backbones/.

    @property
    def sources(self):
        return sorted(DATA.glob(self.inputs))

    @property
    def options(self):
        return {"device": "cpu"} | ({self.needs[0]: ROOT / "backbones" / self.needs[1]} if self.needs else {})


_PHOTOS = "photos", "photos/test/*/*.png"
CASES = {
    "bixt": Case(*_PHOTOS),
    "defocus": Case(*_PHOTOS),
    "prompts": Case(*_PHOTOS, ("backbone", "vit")),
    "finetuned": Case(*_PHOTOS),
    "saved": Case(*_PHOTOS),
    "segment": Case("masks", "masks/test/images/*.png"),
    "match": Case("captions.csv", _PHOTOS[1], ("text_encoder", "bert")),
    "detect": Case("scenes", "scenes/JPEGImages/[01].png", ("backbone", "owl")),
    "detect_bixt": Case("scenes", "scenes/JPEGImages/[01].png"),
    "regress": Case("table.csv", "sites.csv"),
    "complete": Case("photos", "torn.png"),
    "regress_neighbours": Case("table.csv", "sites.csv"),
    "complete_neighbours": Case("photos", "torn.png"),
    "clouds": Case("clouds", "clouds/test/*/*.xyz"),
    "parts": Case("parts", "parts/test/*/*.xyz"),
    "series": Case("waves", "waves/waves_TEST.ts"),
    "activity": Case("activity.csv", "activity.csv"),
    "text": Case("texts.csv", "texts.csv"),
    "query": Case(None, "tensors.safetensors"),
}


def answers(name, predictor):
    """As plain data."""
    sources = CASES[name].sources
    if predictor.task == "query":
        given = load_file(sources[0])
        with torch.no_grad():
            return predictor.model(given["context"], given["queries"]).out.tolist()
    if predictor.task == "detect":
        found = foveal.find(foveal.Example(sources[0], (2, 3, 14, 16)), sources, predictor, threshold=0)
        return [{"boxes": own.boxes[:2].tolist(), "scores": own.scores[:2].tolist()} for own in found]
    options = {"classify": {"top_k": 2}, "match": {"texts": TEXTS}}.get(predictor.task, {})
    return [_plain(result) for result in predictor.predict(sources, **options)]


def _plain(result):
    plain = {key: value for key, value in result.items() if key not in ("input", "shares", "times", "given")}
    if "mask" in plain:
        plain["mask"] = "".join(map(str, plain["mask"].flatten()))
    if "image" in plain:
        plain |= {"image": np.asarray(plain["image"]).tobytes().hex(), "std": plain["std"].flatten().tolist()}
    return plain
