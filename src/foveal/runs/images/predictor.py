"""A saved model of images, ready to use."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from foveal.console import Console
from foveal.data.modalities.images.image_set import ImageSet, decode_all, inference_batch_size
from foveal.data.modalities.images.preprocess import ImageSource
from foveal.engine.predictor import Predictor, evaluates
from foveal.models.adapters import holds_backbone
from foveal.models.pretrained.backbones import Source
from foveal.runs.images.saved import classifier_in
from foveal.runs.images.sources import Inputs, Unreadable, expand
from foveal.storage.restoring import SavedFolder


class ImagePredictor(Predictor):
    """What the predictors on an image model share: that model, its size, reading the inputs, and `explain`."""

    def __init__(
        self,
        path: Path,
        device: torch.device,
        backbone: Source | None = None,
        image_size: int | tuple[int, int] | None = None,
    ) -> None:
        saved = SavedFolder(path)
        self._tower, preprocessing, classes, config = classifier_in(saved, backbone)
        if backbone is not None and holds_backbone(config["model"]):
            warnings.warn(f"{path} holds all its weights, so the backbone that was given is not used.", stacklevel=3)
        if image_size is not None:
            self._tower.set_input_size(image_size)
        _, height, width = self._tower.pretrained_cfg["input_size"]
        self._preprocessing = replace(preprocessing, height=height, width=width)
        super().__init__(path, self._tower, classes)
        self._add_head(saved)
        self.model.to(device).merge()

    @evaluates
    def explain(self, image: ImageSource, *, layer: int | None = None) -> dict[int, Image.Image]:
        """Pictures by layer of what the model looks at. -1 is the last layer.

        Those of a De-focus model have their scores in `info["over_focus"]`.
        """
        from foveal.runs.images.explaining import explain

        return explain(self._tower, self._preprocessing, image, layer, self._finite)

    def _add_head(self, saved: SavedFolder) -> None:
        """Make `model` the whole, if the tower is only a part of it."""

    def _counted(self, images: ImageSet, console: Console) -> Iterator[Tensor]:
        with console.counting("Scoring", len(images)) as advance:
            for batch in images.inputs():
                yield batch
                advance(len(batch))

    def _batches(self, inputs: Inputs, skip_unreadable: bool, console: Console) -> Iterator[tuple[list[Any], Tensor]]:
        """Names and inputs."""
        sources, frame, unreadable = expand(inputs), self._preprocessing, Unreadable(skip_unreadable, console)
        size = inference_batch_size(frame)

        def decoded() -> Iterator[tuple[Any, Tensor]]:
            # An iterator's images are shrunk one at a time: they may be large, or share one buffer.
            stream, step = iter(sources), size if isinstance(sources, list) else 1
            while some := list(islice(stream, step)):
                outcomes = decode_all(lambda pair: unreadable.attempt(frame.load, pair[1]), some, frame)
                yield from ((name, x) for (name, _), x in zip(some, outcomes, strict=True) if unreadable.passed(x))

        images = decoded()
        while batch := list(islice(images, size)):
            yield [name for name, _ in batch], frame.normalise(torch.stack([pixels for _, pixels in batch]))
        unreadable.report()
