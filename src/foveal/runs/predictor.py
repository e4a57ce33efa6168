"""A saved model of images, ready to use."""

import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal.data.captions import has_captions
from foveal.data.image_folders import read_labelled_images
from foveal.data.image_set import ImageSet, decode_all, inference_batch_size
from foveal.data.images import find_images
from foveal.data.preprocess import ImageSource
from foveal.data.shards import is_shards
from foveal.data.shards.streams import Fetcher
from foveal.data.text import counted, printable
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.pretrained.backbones import Source
from foveal.runs.console import Console
from foveal.runs.evaluation import Selection, select
from foveal.runs.explaining import explain
from foveal.runs.saved import read_classifier
from foveal.runs.streaming.evaluation import select_shards
from foveal.tasks.classify import judge, log_probabilities, score

Inputs = ImageSource | Iterable[ImageSource]


class ImagePredictor:
    """What the predictors of images share: the image model, its size, reading the inputs, and `explain`."""

    def __init__(
        self, path: Path, device: torch.device, backbone: Source | None, image_size: int | tuple[int, int] | None
    ) -> None:
        saved = read_classifier(path, backbone)
        if backbone is not None and saved.config["model"]["name"] == "finetune":
            warnings.warn(f"{path} holds all its weights, so the backbone that was given is not used.", stacklevel=4)
        self._path, self._config, self._tower = path, saved.config, saved.model.to(device)
        if image_size is not None:
            self._tower.set_input_size(image_size)
        _, height, width = self._tower.pretrained_cfg["input_size"]
        self._preprocessing = replace(saved.preprocessing, height=height, width=width)

    def explain(self, image: ImageSource, *, layer: int | None = None) -> dict[int, Image.Image]:
        """Pictures by layer of what the model looks at. -1 is the last layer.

        Those of a De-focus model have their scores in `info["over_focus"]`.
        """
        return explain(self._tower, self._preprocessing, image, layer)

    def _counted(self, images: ImageSet, console: Console) -> Iterator[Tensor]:
        with console.counting("Scoring", len(images)) as advance:
            for batch in images.inputs():
                yield batch
                advance(len(batch))

    def _batches(self, inputs: Inputs, skip_unreadable: bool, console: Console) -> Iterator[tuple[list[Any], Tensor]]:
        """Names and inputs. Unreadable ones are named at the end, so that one does not cost all the others."""
        sources, preprocessing, failures = expand(inputs), self._preprocessing, []

        def attempt(source: ImageSource) -> Tensor | DatasetError:
            try:
                return preprocessing.load(source)
            except DatasetError as error:
                return error

        size = inference_batch_size(preprocessing)
        for start in range(0, len(sources), size):
            names, images = zip(*sources[start : start + size], strict=True)
            decoded = decode_all(attempt, images, preprocessing)
            failures += [str(result) for result in decoded if isinstance(result, DatasetError)]
            if good := [pair for pair in zip(names, decoded, strict=True) if isinstance(pair[1], Tensor)]:
                yield [name for name, _ in good], preprocessing.normalise(torch.stack([pixels for _, pixels in good]))
        report_unreadable(failures, len(sources), skip_unreadable, console)


def report_unreadable(
    failures: list[str], count: int, skip_unreadable: bool, console: Console, noun: str = "image"
) -> None:
    if failures:
        summary = f"{counted(len(failures), noun)} of {count:,}:\n  " + "\n  ".join(failures)
        if not skip_unreadable:
            raise DatasetError(f"No prediction for {summary}\nRepair or remove them, or pass --skip-unreadable.")
        console.say(f"Note: Skipped {summary}")


class Predictor(ImagePredictor):
    """What `foveal.load` returns. `model` is the torch module, in evaluation mode, and `classes` names its outputs."""

    task = "classify"

    def __init__(
        self,
        path: Path,
        device: torch.device,
        backbone: Source | None = None,
        image_size: int | tuple[int, int] | None = None,
    ) -> None:
        super().__init__(path, device, backbone, image_size)
        self.model, self.classes = self._tower, list(self._config["classes"])

    def predict(self, inputs: Inputs, *, top_k: int = 1, skip_unreadable: bool = False) -> list[dict[str, Any]]:
        """Label files, folders, Pillow images or NumPy arrays.

        Each result has `input` (the path, or the place in `inputs`), `label` and `score`, which is the model's
        probability. With `top_k` above 1, `top` lists that many labels and scores.
        """
        return list(self._predictions(inputs, top_k, skip_unreadable, Console()))

    def evaluate(
        self,
        data: str | os.PathLike[str],
        *,
        split: str | None = None,
        skip_unreadable: bool = False,
        quiet: bool = False,
    ) -> dict[str, Any]:
        """Score labelled images: by default their test split, or else those that the model was not trained on."""
        self._require_head()
        console = Console(quiet)
        if is_shards(data):
            with closing(Fetcher()) as fetcher:
                asked = split, skip_unreadable, console
                return self._scores(select_shards(data, self._path, self.classes, fetcher, *asked), console)
        try:
            chosen = select(read_labelled_images(data), self._path, self.classes, split, skip_unreadable, console)
        except DatasetError as error:
            if not has_captions(data):
                raise
            raise DatasetError(
                f"{printable(data)} holds captions, and {self._path} is a classifier. Give it labelled images."
            ) from error
        return self._scores(chosen, console)

    def _scores(self, chosen: Selection, console: Console) -> dict[str, Any]:
        images = ImageSet(chosen.samples, chosen.labels, self._preprocessing)
        scores = score(judge(self.model, self._counted(images, console), images.targets), chosen.labels)
        return {"split": chosen.split, "skipped": chosen.skipped, "seen_in_training": chosen.seen_in_training, **scores}

    def _require_head(self) -> None:
        if not self.classes or not self.model.global_pool:
            raise ModelError(
                f"{self._path} has no classifier head. Give it one with `foveal train DATA --init {self._path}`."
            )

    def _predictions(
        self, inputs: Inputs, top_k: int, skip_unreadable: bool, console: Console
    ) -> Iterator[dict[str, Any]]:
        """Results as they come."""
        self._require_head()
        require_top_k(top_k)
        for names, batch in self._batches(inputs, skip_unreadable, console):
            yield from ranked(names, log_probabilities(self.model, batch).exp(), self.classes, top_k)


def require_top_k(top_k: int) -> None:
    if top_k < 1:
        raise ConfigError(f"top_k must be at least 1; got {top_k}.")


def ranked(names: list[Any], scores: Tensor, labels: list[str], top_k: int) -> Iterator[dict[str, Any]]:
    best = scores.topk(min(top_k, len(labels)))
    for name, values, indices in zip(names, best.values.tolist(), best.indices.tolist(), strict=True):
        top = [{"label": labels[i], "score": round(value, 6)} for i, value in zip(indices, values, strict=True)]
        yield {"input": name, **top[0], **({"top": top} if top_k > 1 else {})}


def expand(inputs: Inputs) -> list[tuple[Any, ImageSource]]:
    """Each image with its name. A folder stands for the images in it, and a 4-dimensional array for a batch."""
    single = isinstance(inputs, str | os.PathLike | Image.Image | Tensor) or not isinstance(inputs, Iterable)
    items: Any = [inputs] if single or (isinstance(inputs, np.ndarray) and inputs.ndim < 4) else inputs
    sources: list[tuple[Any, ImageSource]] = []
    for index, item in enumerate(items):
        if isinstance(item, Tensor):
            raise DatasetError(
                "Give files, Pillow images or NumPy arrays. Only a classifier's predictor.model takes tensors."
            )
        if not isinstance(item, str | os.PathLike):
            sources.append((index, item))
        elif not os.path.lexists(os.path.expanduser(item)):  # Named at the end, with the unreadable ones.
            sources.append((printable(item), item))
        elif is_shards(item):
            raise DatasetError(f"{printable(item)} holds shards. Give images, or score the shards with `foveal eval`.")
        elif Path(item).suffix.lower() in (".csv", ".tsv", ".txt"):
            raise DatasetError(
                f"{printable(item)} is a list. Give images or their folder, or score it with `foveal eval`."
            )
        elif found := find_images(Path(item).expanduser()):
            sources += [(printable(path), path) for path in found]
        else:
            raise DatasetError(f"{printable(item)} has no images. Give image files, or a folder that holds some.")
    return sources
