"""The two graphs of a classifier of large images: the encoder of tiles, and the aggregator of their patches."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from foveal.exporters.graph import Graph, logits_note
from foveal.exporters.images import pixel_notes
from foveal.models.tiles.classifier import CONTEXT, TileClassifier

_STEPS = [
    "Along a side of s pixels, the upright image has n = max(1, round(s × `scale` / `stride`)) patches. Resize it to "
    "n × `stride` pixels with a bicubic filter.",
    "A tile is `preprocessing.height` by `preprocessing.width` pixels, or t patches along a side. There are "
    "ceil(n / t) "
    "of them, whose first patches are evenly spaced from 0 to n - t, and rounded. Pad a smaller image with level 128.",
    "Leave out each tile in which no channel's levels, from 0 to 255, span more than `blank`. Encode the others.",
    "Where two tiles overlap, the first has the patches before the middle of the overlap, rounded down, and the second "
    "the rest. Keep every patch once, and none of the padding.",
    f"Encode the image in the same way at `scale` / {CONTEXT}, leaving out no tile. The features that the aggregator "
    "takes are the mean of each patch's own and those of the patch there that holds its centre.",
]
_NOTES = {
    "features": "The features of patches. A tile's come row by row.",
    "coords": "The y and x of each patch's centre, as fractions of the image's height and width.",
    "patch_logits": "The top-k probe's logits for each patch, from which the heat map and the regions are made.",
}


class _Encoder(nn.Module):
    def __init__(self, model: TileClassifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.encode(pixels)


class _Aggregator(nn.Module):
    def __init__(self, model: TileClassifier) -> None:
        super().__init__()
        self.head, self.name = model.head, model.aggregator

    def forward(self, features: Tensor, coords: Tensor) -> tuple[Tensor, Tensor]:
        return self.head(features, coords, None, [self.name])[:, 0], self.head.probe(features)


def graphs(task: Any, length: int | None) -> dict[str, Graph]:
    model, frame = task.model, task.modality.preprocessing
    facts = {"task": task.name, "preprocessing": asdict(frame), "classes": task.classes, "steps": _STEPS}
    facts |= {"scale": model.scale, "stride": model.stride, "blank": model.blank, "aggregator": model.aggregator}
    pixels = [{"pixels": torch.randn(count, frame.channels, frame.height, frame.width)} for count in (2, 3)]
    patches = [
        {"features": torch.randn(batch, count, model.tower.num_features), "coords": torch.rand(batch, count, 2)}
        for batch, count in ((2, 37), (3, 50))
    ]
    shared: Any = {
        "facts": facts,
        "notes": _NOTES
        | {"logits": logits_note("axis 1", task.softmax)}
        | {"pixels": pixel_notes(facts["preprocessing"]["decoding"])["pixels"]},
    }
    return {
        "tiles": Graph(
            module=_Encoder(model),
            inputs=pixels[0],
            checks=pixels[1],
            axes={"pixels": {0: "batch"}},
            outputs=("features",),
            **shared,
        ),
        "aggregator": Graph(
            module=_Aggregator(model),
            inputs=patches[0],
            checks=patches[1],
            axes={name: {0: "batch", 1: "patches"} for name in patches[0]},
            outputs=("logits", "patch_logits"),
            **shared,
        ),
    }
