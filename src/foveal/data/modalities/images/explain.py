"""Pictures of what an image model looks at."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from foveal.data.io.images.decoding import ImageSource
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.data.modalities.layers import captions_of
from foveal.models.classifier import Classifier
from foveal.models.defocus.classifier import DefocusClassifier
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.report.attention import attention_figure, focus_figure, prompt_figure


def explain(
    model: Classifier,
    preprocessing: Preprocessing,
    image: ImageSource,
    layer: int | None,
    finite: Callable[[Tensor], Tensor],
) -> dict[int, Image.Image]:
    """`finite` refuses an answer with NaN, which has no picture."""
    pixels, shown = preprocessing.load(image), preprocessing.enlarged(image, 512)
    return explain_pixels(model, preprocessing, pixels, shown, layer, finite)


@torch.no_grad()
def explain_pixels(
    model: Classifier,
    preprocessing: Preprocessing,
    pixels: Tensor,
    shown: Image.Image,
    layer: int | None,
    finite: Callable[[Tensor], Tensor],
) -> dict[int, Image.Image]:
    """`pixels` are the model's input before it is normalised, and `shown` is their picture."""
    inputs = preprocessing.normalise(pixels[None]).to(next(model.parameters()))
    if isinstance(model, DefocusClassifier):
        finite(model(inputs))
        captions = captions_of(len(model.trunk.blocks), layer)
        pictures = {}
        for index, focus in model.focus_maps(inputs, layers=list(captions)).items():
            maps = {name: getattr(focus, name)[0].cpu().numpy() for name in focus.over_focus}
            scores = {name: float(score) for name, score in focus.over_focus.items()}
            patches = _whole_patches(shown, preprocessing, focus.receptive_field.shape[1:], model.stride)
            pictures[index] = focus_figure(patches, maps, scores, caption=captions[index])
            pictures[index].info["over_focus"] = scores
        return pictures

    weights = model.attention_maps(inputs)
    draw: Any = attention_figure
    if isinstance(model, AdaptedModel):
        shown, trunk = _whole_patches(shown, preprocessing, weights[0].shape[2:], model.stride), model.trunk
        first = "class token" if trunk.vit.shape.class_token else "mean patch"
        draw = partial(prompt_figure, first=first, discarded=bool(trunk.prompts and not trunk.prompts.reads_output))
    captions = captions_of(len(weights), layer)
    return {
        i: draw(shown, finite(weights[i][0]).float().cpu().numpy(), caption=caption) for i, caption in captions.items()
    }


def _whole_patches(shown: Image.Image, preprocessing: Preprocessing, grid: Any, stride: int) -> Image.Image:
    """Cut or extended to what the grid covers."""
    rows, columns = grid[0] * stride / preprocessing.height, grid[1] * stride / preprocessing.width
    return shown.crop((0, 0, round(shown.width * columns), round(shown.height * rows)))
