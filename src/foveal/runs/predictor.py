"""A saved image classifier, ready to use."""

import os
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal.data.image_set import ImageSet, decode_all, inference_batch_size
from foveal.data.images import find_images
from foveal.data.preprocess import ImageSource
from foveal.data.text import counted, printable
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.pretrained.adapted import AdaptedViT
from foveal.models.pretrained.backbones import Source
from foveal.report.attention import attention_sheet, prompt_sheet
from foveal.runs import folder
from foveal.runs.console import Console
from foveal.runs.evaluation import select
from foveal.tasks.classify import judge, log_probabilities, score

Inputs = ImageSource | Iterable[ImageSource]


class Predictor:
    """What `foveal.load` returns. `model` is the torch module, in evaluation mode, and `classes` names its outputs."""

    def __init__(self, path: Path, device: torch.device, backbone: Source | None = None) -> None:
        saved = folder.read(path, backbone)
        if backbone is not None and saved.config["model"]["name"] == "finetune":
            warnings.warn(f"{path} holds all its weights, so the backbone that was given is not used.", stacklevel=3)
        self.model, self.classes = saved.model.to(device), saved.classes
        self._path, self._preprocessing = path, saved.preprocessing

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
        chosen = select(data, self._path, self.classes, split, skip_unreadable, console)
        images = ImageSet(chosen.samples, chosen.labels, self._preprocessing)
        with console.counting("Scoring", len(images)) as advance:

            def batches() -> Iterator[Tensor]:
                for batch in images.inputs():
                    yield batch
                    advance(len(batch))

            scores = score(judge(self.model, batches(), images.targets), chosen.labels)
        return {"split": chosen.split, "skipped": chosen.skipped, "seen_in_training": chosen.seen_in_training, **scores}

    def explain(self, image: ImageSource, *, layer: int | None = None) -> dict[int, Image.Image]:
        """Pictures by layer of what the latents, or the class token and prompts, look at. -1 is the last layer."""
        inputs = self._preprocessing.normalise(self._preprocessing.load(image)[None])
        with torch.inference_mode():
            maps = self.model.attention_maps(inputs.to(next(self.model.parameters())))
        depth = len(maps)
        if layer is not None and not -depth <= layer < depth:
            raise ConfigError(f"The model has layers 0 to {depth - 1}, and no layer {layer}.")
        shown = self._preprocessing.enlarged(image, 512)
        draw: Any = attention_sheet
        if isinstance(self.model, AdaptedViT):
            trunk, size = self.model.trunk, inputs.shape[2:]
            rows, columns = (
                cells * self.model.stride / side for cells, side in zip(maps[0].shape[2:], size, strict=True)
            )
            shown = shown.crop((0, 0, round(shown.width * columns), round(shown.height * rows)))  # The whole patches.
            first = "class token" if trunk.vit.shape.class_token else "mean patch"
            draw = partial(prompt_sheet, first=first, discarded=bool(trunk.prompts and not trunk.prompts.reads_output))
        return {
            index: draw(shown, maps[index][0].float().cpu().numpy(), caption=f"layer {index} (0 to {depth - 1})")
            for index in (range(depth) if layer is None else [layer % depth])
        }

    def _require_head(self) -> None:
        if not self.classes or not self.model.global_pool:
            raise ModelError(
                f"{self._path} has no classifier head. Give it one with `foveal train DATA --init {self._path}`."
            )

    def _predictions(
        self, inputs: Inputs, top_k: int, skip_unreadable: bool, console: Console
    ) -> Iterator[dict[str, Any]]:
        """Results as they come. Unreadable inputs are named at the end, so that one does not cost all the others."""
        self._require_head()
        if top_k < 1:
            raise ConfigError(f"top_k must be at least 1; got {top_k}.")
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
                logs = log_probabilities(
                    self.model, preprocessing.normalise(torch.stack([pixels for _, pixels in good]))
                )
                best = logs.exp().topk(min(top_k, len(self.classes)))
                for (name, _), scores, indices in zip(good, best.values.tolist(), best.indices.tolist(), strict=True):
                    top = [
                        {"label": self.classes[i], "score": round(p, 6)} for i, p in zip(indices, scores, strict=True)
                    ]
                    yield {"input": name, **top[0], **({"top": top} if top_k > 1 else {})}
        if failures:
            summary = f"{counted(len(failures), 'image')} of {len(sources):,}:\n  " + "\n  ".join(failures)
            if not skip_unreadable:
                raise DatasetError(f"No prediction for {summary}\nRepair or remove them, or pass --skip-unreadable.")
            console.say(f"Note: Skipped {summary}")


def expand(inputs: Inputs) -> list[tuple[Any, ImageSource]]:
    """Each image with its name. A folder stands for the images in it, and a 4-dimensional array for a batch."""
    single = isinstance(inputs, str | os.PathLike | Image.Image | Tensor) or not isinstance(inputs, Iterable)
    items: Any = [inputs] if single or (isinstance(inputs, np.ndarray) and inputs.ndim < 4) else inputs
    sources: list[tuple[Any, ImageSource]] = []
    for index, item in enumerate(items):
        if isinstance(item, Tensor):
            raise DatasetError("predict takes files, Pillow images or NumPy arrays. Give tensors to predictor.model.")
        if not isinstance(item, str | os.PathLike):
            sources.append((index, item))
        elif not os.path.lexists(os.path.expanduser(item)):  # Named at the end, with the unreadable ones.
            sources.append((printable(item), item))
        elif Path(item).suffix.lower() in (".csv", ".tsv", ".txt"):
            raise DatasetError(
                f"{printable(item)} is a list. Give images or their folder, or score it with `foveal eval`."
            )
        elif found := find_images(Path(item).expanduser()):
            sources += [(printable(path), path) for path in found]
        else:
            raise DatasetError(f"{printable(item)} has no images. Give image files, or a folder that holds some.")
    return sources
