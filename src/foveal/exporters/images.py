"""The graphs of image classifiers, segmenters, matchers and dense backbones."""

import copy
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.data.modalities.images.bands import scaling_in_words
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.exporters.graph import Graph, logits_note
from foveal.models.defocus.dense import DenseBackbone
from foveal.models.matcher import Matcher, Projections
from foveal.models.pretrained.text import TextEncoder
from foveal.models.pretrained.wrapped import Wrapped
from foveal.tasks.base import Task

_NOTES = {
    "pixels": "Images, fitted to the size in `preprocessing`, divided by 255, less `mean`, and divided by `std`.",
    "features": "What a head would read.",
    "embedding": "A unit vector. Its product with one from the other file is the score of an image and a text.",
    "input_ids": "From the tokenizer in `text_encoder`, cut to its `max_length`, and padded on the right.",
    "attention_mask": "1 for a real token, and 0 for padding.",
    "text_features": "The text encoder's pooled output, as a unit vector.",
}
_TILES = (
    "Tiles of the size in `preprocessing`, from the image resized by `tiling.scale` (bicubic). Along each axis, as few "
    "as overlap by at least `tiling.overlap` of a tile are spread evenly from end to end. A smaller image is padded "
    "with 128 at the right and bottom. Each is"
)
_BLEND = (
    "Where tiles overlap, take the weighted mean. Along each axis a pixel's weight is its distance from the tile's "
    "nearer edge, divided by `tiling.overlap` of a tile, and at most 1; multiply the two. Then resize to the image."
)


class _ImageEmbedding(nn.Module):
    def __init__(self, matcher: Matcher) -> None:
        super().__init__()
        self.tower, self.projection = matcher.tower, matcher.head.image

    def forward(self, pixels: Tensor) -> Tensor:
        return F.normalize(self.projection(self.tower(pixels)))


class _TextProjection(nn.Module):
    def __init__(self, head: Projections) -> None:
        super().__init__()
        self.head = head

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(self.head.text(features - self.head.text_mean))


class _TextEmbedding(nn.Module):
    def __init__(self, encoder: nn.Module, pooling: nn.Module, head: Projections) -> None:
        super().__init__()
        self.encoder, self.pooling, self.projection = encoder, pooling, _TextProjection(head)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return self.projection(self.pooling(tokens, attention_mask))


class _FeatureMaps(nn.Module):
    def __init__(self, backbone: DenseBackbone) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.backbone(pixels).values())


def graphs(task: Task, length: int | None = None, **facts: Any) -> dict[str, Graph]:
    """Of any task whose model takes pixels alone."""
    preprocessing, output = task.modality.preprocessing, "logits" if task.classes else "features"
    facts = {"task": task.name, "preprocessing": asdict(preprocessing), "classes": task.classes, **facts}
    size = preprocessing.channels, preprocessing.height, preprocessing.width
    graph = _of_pixels(task.model, size, task.model.stride, (output,), facts)
    return {"": replace(graph, notes=graph.notes | {"logits": logits_note("axis 1", task.softmax)})}


def segmenter_graphs(task: Task, length: int | None) -> dict[str, Graph]:
    facts = {"legend": task.model.legend, "tiling": task.model.tiling}
    (graph,) = graphs(task, **{key: value for key, value in facts.items() if value}).values()
    if not task.model.tiling:
        return {"": graph}
    pixels = graph.notes["pixels"].replace("Images, fitted to the size in `preprocessing`,", _TILES)
    return {"": replace(graph, notes=graph.notes | {"pixels": pixels, "logits": f"{graph.notes['logits']} {_BLEND}"})}


def matcher_graphs(task: Any, length: int | None) -> dict[str, Graph]:
    return {
        "image": _image_graph(task.model, task.modality.preprocessing),
        "text": _text_graph(task.model, task.encoder),
    }


def graphs_of_matcher(model: Matcher, length: int | None) -> dict[str, Graph]:
    """Without its text encoder."""
    traced, checked = ({"text_features": torch.randn(count, len(model.head.text_mean))} for count in (2, 3))
    axes, module = {"text_features": {0: "batch"}}, _TextProjection(model.head)
    text = Graph(module=module, inputs=traced, checks=checked, axes=axes, outputs=("embedding",), notes=_NOTES)
    return {"image": _image_graph(model, Preprocessing.from_timm(model.tower.pretrained_cfg)), "text": text}


def _image_graph(model: Matcher, preprocessing: Preprocessing) -> Graph:
    size, facts = (
        (preprocessing.channels, preprocessing.height, preprocessing.width),
        {"task": "match", "preprocessing": asdict(preprocessing)},
    )
    return _of_pixels(_ImageEmbedding(model), size, model.tower.stride, ("embedding",), facts)


def graphs_of_backbone(model: DenseBackbone, length: int | None) -> dict[str, Graph]:
    stride = model.tokenizer.size
    size = model.tokenizer.in_chans, 4 * stride, 6 * stride
    if isinstance(model.pyramid, nn.Identity):
        return {"": _of_pixels(model, size, stride, ("features",), {})}
    return {"": _of_pixels(_FeatureMaps(model), size, stride, ("level_0", "level_1", "level_2", "level_3", "pool"), {})}


def _of_pixels(
    module: nn.Module, size: tuple[int, int, int], stride: int, outputs: tuple[str, ...], facts: dict[str, Any]
) -> Graph:
    """It is traced at a size that needs padding, and checked at the model's own.

    Another library's code branches on the size, so a graph of that takes the model's own size only.
    """
    channels, height, width = size
    traced, axes = (height + 2 * stride + 1, width + 3 * stride + 2), {0: "batch", 2: "height", 3: "width"}
    if any(isinstance(part, Wrapped) for part in module.modules()):
        traced, axes = (height, width), {0: "batch"}
    return Graph(
        module=module,
        inputs={"pixels": torch.randn(2, channels, *traced)},
        checks={"pixels": torch.randn(3, *size)},
        axes={"pixels": axes},
        outputs=outputs,
        facts=facts,
        notes=_NOTES | pixel_notes(facts["preprocessing"]["decoding"]) if facts else {},
    )


def pixel_notes(decoding: dict[str, Any]) -> dict[str, str]:
    steps = scaling_in_words(decoding)
    return {
        "pixels": f"{_NOTES['pixels']} Before that, by `preprocessing.decoding`: {steps}" if steps else _NOTES["pixels"]
    }


def _text_graph(model: Matcher, encoder: TextEncoder) -> Graph:
    def tokens(count: int, length: int) -> dict[str, Tensor]:
        real = torch.arange(length) < length - torch.arange(count)[:, None]
        ids = torch.randint(encoder.tokenizer.vocab_size, (count, length)).where(real, encoder.tokenizer.pad_token_id)
        return {"input_ids": ids, "attention_mask": real.long()}

    body = encoder.model if encoder.model.device.type == "cpu" else copy.deepcopy(encoder.model).cpu()
    reading = {"prompt": encoder.pipeline.prompt, "lower_case": encoder.pipeline.lower_case}
    reading = {key: x for key, x in (reading | {"revision": encoder.revision}).items() if x}
    return Graph(
        module=_TextEmbedding(body, copy.deepcopy(encoder.head).cpu(), model.head),
        inputs=tokens(2, 5),
        checks=tokens(3, min(12, encoder.max_length)),
        axes={name: {0: "batch", 1: "tokens"} for name in ("input_ids", "attention_mask")},
        outputs=("embedding",),
        facts={"task": "match", "text_encoder": {"name": encoder.name, "max_length": encoder.max_length} | reading},
        notes=_NOTES,
    )
