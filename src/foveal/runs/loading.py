"""A model folder of any task, ready to use."""

import os
import warnings
from pathlib import Path
from typing import Any

import torch

from foveal.errors import ConfigError, ModelError
from foveal.models.checkpoints import load_weights
from foveal.models.pretrained.backbones import Source
from foveal.models.retreever import create_query_model
from foveal.runs import files, folder
from foveal.runs.completing.predictor import CompletePredictor
from foveal.runs.devices import choose_device
from foveal.runs.finding.predictor import DetectPredictor
from foveal.runs.hub import model_folder
from foveal.runs.items.predictor import ItemPredictor
from foveal.runs.matching.predictor import MatchPredictor
from foveal.runs.predictor import Predictor
from foveal.runs.segmenting.predictor import SegmentPredictor
from foveal.runs.tables.predictor import TablePredictor


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "auto",
    backbone: Source | None = None,
    image_size: int | tuple[int, int] | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
) -> Any:
    """Open a model folder, or one on the Hugging Face hub by its name, such as "owner/model".

    `backbone` and `text_encoder` say where those are, if not where the folder names them. With `image_size`, images
    are read at that size in place of the trained one, and a De-focus model follows its transfer rule.
    """
    path, place = model_folder(path), choose_device(str(device))
    config = folder.read_config(path)
    kind, taken = (ItemPredictor, ()) if "kind" in config else _KINDS[config["task"]]
    given = {"backbone": backbone, "image_size": image_size, "text_encoder": text_encoder}
    for key, value in given.items():
        if value is not None and key not in taken:
            raise ConfigError(
                f"The model in {path} has no {key.replace('_', ' ')}. Leave out --{key.replace('_', '-')}."
            )
    loaded = kind(path, place, *(given[key] for key in taken))
    if (path / folder.RESUME).exists():
        warnings.warn(f"The run in {path} has not finished. This is its best model so far.", stacklevel=2)
    return loaded


class BareModel:
    """A query model that `foveal.save` wrote. Only its owner knows what its inputs mean, so it has `model` alone."""

    task = "query"

    def __init__(self, path: Path, device: torch.device) -> None:
        with files.reading(path / folder.CONFIG), torch.random.fork_rng(devices=[]):
            model = create_query_model(**folder.read_config(path)["model"])
        load_weights(model, files.read_tensors(path / folder.WEIGHTS), path / folder.WEIGHTS)
        self.model, self._path = model.to(device).eval(), path

    def predict(self, *_: Any, **__: Any) -> None:
        raise ModelError(f"{self._path} holds a model of tensors, with no columns. Call foveal.load(...).model.")

    evaluate = explain = predict


_KINDS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "classify": (Predictor, ("backbone", "image_size")),
    "segment": (SegmentPredictor, ("backbone", "image_size")),
    "match": (MatchPredictor, ("backbone", "image_size", "text_encoder")),
    "detect": (DetectPredictor, ("backbone", "image_size")),
    "regress": (TablePredictor, ()),
    "complete": (CompletePredictor, ()),
    "query": (BareModel, ()),
}
