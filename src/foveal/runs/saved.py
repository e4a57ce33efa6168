"""The image classifier in a model folder."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from foveal.config import checked, from_dict
from foveal.data.preprocess import Preprocessing
from foveal.errors import ConfigError, ModelError
from foveal.models.checkpoints import load_weights
from foveal.models.classifier import Classifier
from foveal.models.pretrained.backbones import Source
from foveal.models.registry import build
from foveal.runs import files, folder


class Saved(NamedTuple):
    model: Classifier
    preprocessing: Preprocessing
    classes: list[str]
    config: dict[str, Any]


def read_classifier(path: Path, backbone: Source | None = None) -> Saved:
    """The model comes on the CPU, in evaluation mode. Of a matcher or a segmenter, this is the image tower."""
    config = folder.read_config(path)
    if config["task"] not in ("classify", "match", "segment") or "kind" in config:
        raise ModelError(
            f"{path} holds {config.get('kind', config['task'])!r}, not an image classifier. Give another folder."
        )
    folder.require_weights(path)
    towered = config["task"] != "classify"
    with files.reading(path / folder.CONFIG), torch.random.fork_rng(devices=[]):
        preprocessing = from_dict(Preprocessing, config["preprocessing"], "preprocessing.")
        classes = [] if towered else list(checked(config["classes"], tuple[str, ...], "classes"))
        try:
            model = build(config["model"], backbone)
        except (ConfigError, ModelError) as error:
            raise ModelError(f"Cannot build the model in {path / folder.CONFIG}. {error}") from error
        if (len(classes), preprocessing.channels) != (model.num_classes, model.in_chans):
            raise ValueError("its classes or channels do not match its model")
    weights = folder.under("tower." if towered else "", files.read_tensors(path / folder.WEIGHTS))
    load_weights(model, weights, path / folder.WEIGHTS)
    model.pretrained_cfg.update(preprocessing.for_timm(), label_names=classes)
    return Saved(model.eval(), preprocessing, classes, config)
