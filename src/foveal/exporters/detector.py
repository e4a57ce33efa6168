"""The graph of a detector: from a target and an example to boxes and scores, before any is suppressed."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from foveal.data.modalities.images.bands import scaling_in_words
from foveal.exporters.graph import Graph
from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.owl_proposals import cxcywh_to_xyxy
from foveal.tasks.detect.preprocessing import Framing

_SIZE = "The height and width that each {} fills, in pixels. Both are multiples of `framing.stride`."
_NOTES = {
    "target": "The RGB images to search, resized as `steps` says, each in the top left corner.",
    "target_size": _SIZE.format("target"),
    "example": "For each target, the picture of what to find, likewise.",
    "example_size": _SIZE.format("example"),
    "box": "The thing in its example: x1, y1, x2, y2, as fractions of `example_size`.",
    "page": "0 for the best proposals, 1 for the next best, and so on.",
    "boxes": "x1, y1, x2, y2, as fractions of the target. Multiply them by the original's width and height.",
    "scores": "For each box, from 0 to 1. A row with 0 holds no box.",
    "logits": "The scores before the sigmoid. Rank by these, since scores tie near 1.",
}
_CHECKED_PATCHES = 9  # Along a side.


class _Search(nn.Module):
    def __init__(self, model: IADETR) -> None:
        super().__init__()
        self.model = model
        self.paged = model.decoder is not None and (model.on_owl or model.proposal_network.anchors)

    def forward(
        self, target: Tensor, target_size: Tensor, example: Tensor, example_size: Tensor, *more: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`more` is the box on OWL-ViT, and then the page if there are any. Other backbones read no box."""
        model, stride = self.model, self.model.backbone.stride
        box: Any = more[0] if model.on_owl else None
        embedding = model.embed_examples(PaddedImages(example, example_size // stride), box)
        patches = model.encode_images(PaddedImages(target, target_size // stride))
        found = model.search(patches, embedding, more[-1] if self.paged else 0).layers[-1]
        return cxcywh_to_xyxy(found.boxes), found.logits[..., 0].sigmoid(), found.logits[..., 0]


def graphs(task: Any, length: int | None) -> dict[str, Graph]:
    model: IADETR = task.model
    module, framing, notes = _Search(model), Framing.of(model), dict(_NOTES)
    if model.on_owl:
        most = min(framing.largest or _CHECKED_PATCHES, _CHECKED_PATCHES)
        traced, checked = [(most - 3, most - 2), (3, 2)], [(most, most - 1), (2, min(5, most))]
        traced = [(max(2, rows), max(2, columns)) for rows, columns in traced]
        notes["target"] += " No side may exceed `framing.largest` strides."
    else:  # Its backbone reads a fixed square in any case.
        traced = checked = [(max(1, round(model.min_side(x) / framing.stride)),) * 2 for x in (False, True)]
    inputs, checks = _inputs(module, 2, traced), _inputs(module, 3, checked)
    axes = {name: {0: "batch"} for name in inputs}
    for name in ("target", "example") if model.on_owl else ():
        axes[name] |= {1: f"{name}_height", 2: f"{name}_width"}
    facts: dict[str, Any] = {
        "task": "detect",
        "framing": asdict(framing),
        "threshold": model.threshold,
        "nms": model.nms,
    }
    facts |= {"classes": list(model.classes), "steps": _steps(framing, paged=module.paged)}
    if model.decoding and (scaling := scaling_in_words(model.decoding)):
        facts["decoding"] = model.decoding
        facts["steps"].insert(0, f"By `decoding`: {scaling} Then round and clip to 0 to 255.")
    outputs = "boxes", "scores", "logits"
    return {
        "": Graph(module=module, inputs=inputs, checks=checks, axes=axes, outputs=outputs, facts=facts, notes=notes)
    }


def _inputs(module: _Search, batch: int, grids: list[Any]) -> dict[str, Tensor]:
    """The second sample's images are smaller, and it reads the second page."""
    inputs, stride, second = {}, module.model.backbone.stride, torch.arange(batch) == 1
    for name, (rows, columns) in zip(("target", "example"), grids, strict=True):
        patches = torch.tensor([rows, columns]) - second[:, None] * torch.tensor([rows // 2, columns // 4])
        inputs[name] = torch.randint(256, (batch, rows * stride, columns * stride, 3), dtype=torch.uint8)
        inputs[f"{name}_size"] = patches * stride
    if module.model.on_owl:
        inputs["box"] = 0.4 * torch.rand(batch, 4) + torch.tensor([0, 0, 0.6, 0.6])
    return inputs | ({"page": second.long()} if module.paged else {})


def _steps(framing: Framing, *, paged: bool) -> list[str]:
    """What `foveal find --tile 0` does with one example. Names in backticks are keys of `framing` or lie beside it."""
    resizing = (
        "Resize by a factor f with Pillow's bicubic filter and reducing_gap=3: a side s becomes "
        "max(1, round(s f / `stride`)) × `stride`."
    )
    if framing.context:
        before = [
            "For the upright target, of w × h pixels with r = sqrt(w h), f is the least of `side` / r, "
            "max(2, 8 `stride` / r) and `largest` × `stride` / max(w, h).",
            "Let the reach be the greater of `side` and 4 times the longer side of the example's box. Along an axis "
            "that is longer than 1.25 reaches, crop the example to one reach, about the box as far as the image "
            "allows. Then resize it as a target.",
        ]
    else:
        before = [
            "For the upright target, f is `side` over its longer side.",
            "Crop the example to its box. Its f is `example_side` over its longer side.",
        ]
    paging = "Start with page 0. While the last quarter of a page has a box that reaches `threshold`, add the next."
    return [
        resizing,
        *before,
        *[paging] * paged,
        "Keep the boxes that have an area and whose scores reach `threshold`.",
        "From the highest score down, drop each box whose intersection over union with a kept one is above `nms`.",
    ]
