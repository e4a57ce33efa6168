"""Pictures of what a model looks at in a cloud, a series or a text."""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from foveal.data.modalities.items.coding import CloudCoding, Coded, Coding, SeriesCoding
from foveal.data.modalities.items.item_set import ItemSet, padded
from foveal.models.items.heads import TreeHead
from foveal.models.items.model import ItemModel
from foveal.report.clouds import cloud_attention
from foveal.report.series import series_attention
from foveal.report.texts import text_attention
from foveal.runs.images.explaining import captions_of
from foveal.runs.items.pictures import measured, pieces

_QUERIES = 32  # Of a tree head, spread over the series.


@torch.no_grad()
def explain(
    model: ItemModel, items: ItemSet, layer: int | None, finite: Callable[[Tensor], Tensor]
) -> dict[int, Image.Image]:
    """Of the set's first item, as far as the model reads it at once."""
    sample, device = items.sample(items.views(0)[0]), next(model.parameters()).device
    inputs: Any = [x if x is None else x.to(device) for x in padded([sample]).inputs]
    part = f", {sample.length:,} of {items.coded[0].length:,} points" if sample.length < items.coded[0].length else ""
    if not hasattr(model.trunk, "attention_maps"):
        captions_of(1, layer)
        sizes = finite(model.influence(*inputs))
        return {0: _sheet(sample, items.coding, sizes, f"the gradient of the answer{part}", "gradient")}
    maps = model.attention_maps(*inputs)
    rows = ["latent"] * len(maps)
    if isinstance(model.head, TreeHead):
        chosen = torch.linspace(0, sample.length - 1, min(_QUERIES, sample.length)).long().to(device)
        maps.append(model.head.attention_map(model.trunk(model.tokens(*inputs)).tokens, chosen))
        rows.append("query")
    maps, captions = list(map(finite, maps)), captions_of(len(maps), layer)
    return {
        i: _sheet(sample, items.coding, maps[i], caption + ": the tree head" * (rows[i] == "query") + part, rows[i])
        for i, caption in captions.items()
    }


def _sheet(sample: Coded, coding: Coding, maps: Tensor, caption: str, rows: str) -> Image.Image:
    weights = maps.float().cpu().numpy()
    if isinstance(coding, CloudCoding):
        return cloud_attention(sample.values[:, :3], weights[0], caption=caption)
    if isinstance(coding, SeriesCoding):
        caption += "; channels as scaled for the model"
        return series_attention(
            measured(sample, coding), sample.times, coding.channels, weights[0], caption=caption, rows=rows
        )
    texts = [text for text in (sample.values, sample.second) if text is not None]
    parts = [
        (pieces(text, coding) or [""], own[:, : max(1, len(text))]) for text, own in zip(texts, weights, strict=True)
    ]
    return text_attention(parts, caption=caption)
