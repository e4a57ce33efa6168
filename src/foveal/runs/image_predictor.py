"""A saved model of images, ready to use."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from foveal.data.image_set import ImageSet, decode_all, inference_batch_size
from foveal.data.preprocess import ImageSource
from foveal.data.shards import is_shards
from foveal.data.text import printable
from foveal.errors import DatasetError, ModelError
from foveal.models.pretrained.backbones import Source
from foveal.runs.console import Console
from foveal.runs.evaluation import Evaluation
from foveal.runs.predictor import Predictor, from_one
from foveal.runs.restoring import SavedFolder
from foveal.runs.saved import classifier_in
from foveal.runs.sources import Inputs, Unreadable, expand
from foveal.tasks.classify import judge, log_probabilities, score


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
        if backbone is not None and config["model"]["name"] == "finetune":
            warnings.warn(f"{path} holds all its weights, so the backbone that was given is not used.", stacklevel=3)
        if image_size is not None:
            self._tower.set_input_size(image_size)
        _, height, width = self._tower.pretrained_cfg["input_size"]
        self._preprocessing = replace(preprocessing, height=height, width=width)
        super().__init__(path, self._tower, classes)
        self._add_head(saved)
        self.model.to(device)

    def explain(self, image: ImageSource, *, layer: int | None = None) -> dict[int, Image.Image]:
        """Pictures by layer of what the model looks at. -1 is the last layer.

        Those of a De-focus model have their scores in `info["over_focus"]`.
        """
        from foveal.runs.explaining import explain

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


class ClassifyPredictor(ImagePredictor):
    """What `foveal.load` returns for an image classifier. `classes` names the outputs of `model`."""

    task = "classify"

    def predict(self, inputs: Inputs, *, top_k: int = 1, skip_unreadable: bool = False) -> list[dict[str, Any]]:
        """Label files, folders, Pillow images or NumPy arrays.

        Each result has `input` (the path, or the place in `inputs`), `label` and `score`, which is the model's
        probability. With `top_k` above 1, `top` lists that many labels and scores.
        """
        return list(self._predictions(inputs, top_k, skip_unreadable, Console()))

    def _predictions(
        self, inputs: Inputs, top_k: int, skip_unreadable: bool, console: Console
    ) -> Iterator[dict[str, Any]]:
        """Results as they come."""
        self._require_head()
        top_k = from_one(top_k, "top_k")
        for names, batch in self._batches(inputs, skip_unreadable, console):
            yield from self._ranked(names, log_probabilities(self.model, batch).exp(), self.classes, top_k)

    def _scores(self, data: str, evaluation: Evaluation) -> Mapping[str, Any]:
        from foveal.data.captions import has_captions
        from foveal.data.image_folders import read_labelled_images
        from foveal.data.shards.streams import Fetcher, shown
        from foveal.runs.image_evaluation import select
        from foveal.runs.streaming.evaluation import select_shards

        self._require_head()
        if is_shards(data):
            with closing(Fetcher()) as fetcher:
                samples = select_shards(data, self.classes, fetcher, evaluation).samples
                return self._judged(samples, shown(data), evaluation)
        try:
            return self._judged(select(read_labelled_images(data), evaluation).samples, data, evaluation)
        except DatasetError as error:
            if not has_captions(data):
                raise
            raise DatasetError(
                f"{printable(data)} holds captions, and {self._path} is a classifier. Give it labelled images."
            ) from error

    def _judged(self, samples: list[Any], source: str, evaluation: Evaluation) -> Mapping[str, Any]:
        labels = evaluation.labels(self.classes, (sample.label for sample in samples), source)
        images = ImageSet(samples, labels, self._preprocessing)
        return score(judge(self.model, self._counted(images, evaluation.console), images.targets), labels)

    def _require_head(self) -> None:
        if not self.classes or not self.model.global_pool:
            raise ModelError(
                f"{self._path} has no classifier head. Give it one with `foveal train DATA --init {self._path}`."
            )
