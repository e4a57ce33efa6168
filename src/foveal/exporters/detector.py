"""The graph of a detector: from a target and an example to boxes and scores, before any is suppressed."""

import math
import re
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from foveal.data.modalities.images.bands import scaling_in_words
from foveal.exporters.graph import Graph
from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.boxes import cxcywh_to_xyxy
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.likeness import enlarged
from foveal.models.detector.proposals import ABSENT_LOGIT
from foveal.models.detector.prototypes import box_features, probed, resized
from foveal.tasks.detect.preprocessing import Framing
from foveal.tasks.detect.sought import CANDIDATE, SAME_OBJECT, reading_on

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
    "more": "How likely the next page is to hold anything.",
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
        shown = [(PaddedImages(example, example_size // stride), box)]
        if Framing.of(model).copies:
            shown.append((enlarged(*shown[0], stride, model.backbone.max_grid_size), box))
        embedding = model.embed_shown(shown)
        patches = model.encode_images(PaddedImages(target, target_size // stride))
        found = model.search(patches, embedding, more[-1] if self.paged else 0).layers[-1]
        return cxcywh_to_xyxy(found.boxes), found.logits[..., 0].sigmoid(), found.logits[..., 0]


class _Predict(_Search):
    def forward(self, target: Tensor, target_size: Tensor, *page: Any) -> tuple[Tensor, ...]:  # type: ignore[override]
        model, own = self.model, self.model.prototypes
        assert own
        patches = model.encode_images(PaddedImages(target, target_size // model.backbone.stride))
        found = model.search(patches, own.embeddings, *page).layers[-1]
        boxes, logits = cxcywh_to_xyxy(found.boxes), found.logits[..., 0]
        more = logits[:, logits.shape[1] * 3 // 4 :].flatten().amax(0, keepdim=True).sigmoid()
        if own.probes is not None:
            distinct = boxes if model.decoder else boxes[:1]
            features = box_features(model.backbone, patches, distinct.flatten(0, 1)[None])[0]
            logits = logits.where(logits >= math.log(CANDIDATE / (1 - CANDIDATE)), ABSENT_LOGIT)
            features = features.unflatten(0, distinct.shape[:2])
            boxes, logits = resized(own.sizes, boxes, features), probed(own.probes, logits, features)
        return boxes, logits.sigmoid(), logits, *[more] * self.paged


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
    search = Graph(module=module, inputs=inputs, checks=checks, axes=axes, outputs=outputs, facts=facts, notes=notes)
    return {"": search} | ({"predict": _predicting(search, model)} if model.prototypes else {})


def _predicting(search: Graph, model: IADETR) -> Graph:
    """For one image at a time, since its batch is the classes."""
    assert model.prototypes
    module, names = _Predict(model), [name for name in search.inputs if name.startswith(("target", "page"))]
    inputs, checks = ({name: own[name][:1] for name in names} for own in (search.inputs, search.checks))
    rules = model.prototypes.rule_of_each(model.nms)
    steps = [step for step in search.facts["steps"] if not re.search("example|`threshold`|drop each", step)]
    steps += [f"Start with page 0. While `more` reaches {reading_on(model)}, add the next."] * module.paged
    steps += [
        "Row c of an output is for class c of `classes`. Keep its boxes that have an area and whose scores reach its "
        "entry in `thresholds`.",
        "From the highest score down, drop each box whose intersection over union with a kept one of its class is "
        f"above its entry in `overlaps`. Then do the same among all the classes, above {SAME_OBJECT}.",
    ]
    facts = {key: x for key, x in search.facts.items() if key not in ("threshold", "nms")} | {
        "classes": list(rules),
        "category_ids": [model.category_ids.get(label) for label in rules],
        "thresholds": [rule.threshold for rule in rules.values()],
        "overlaps": [rule.overlap for rule in rules.values()],
        "steps": steps,
    }
    outputs = *search.outputs, *["more"] * module.paged
    axes = {"target": sizes} if (sizes := {at: x for at, x in search.axes["target"].items() if at}) else {}
    notes = search.notes | {"target": search.notes["target"].replace("images to search", "image, in a batch of one")}
    return Graph(module=module, inputs=inputs, checks=checks, axes=axes, outputs=outputs, facts=facts, notes=notes)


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
    grouping = "Then drop each box that holds the centres of three better ones, each under a quarter of its area."
    paging = "Start with page 0. While the last quarter of a page has a box that reaches `threshold`, add the next."
    return [
        resizing,
        *before,
        *[paging] * paged,
        "Keep the boxes that have an area and whose scores reach `threshold`.",
        "From the highest score down, drop each box whose intersection over union with a kept one is above `nms`.",
        *[grouping] * framing.copies,
    ]
