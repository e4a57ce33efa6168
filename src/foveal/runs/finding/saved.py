"""A detector's model folder."""

from pathlib import Path
from typing import Any

import torch

from foveal.config import checked
from foveal.errors import ConfigError, ModelError
from foveal.models.checkpoints import load_weights
from foveal.models.finder.build import build_detector
from foveal.models.finder.detector import IADETR
from foveal.runs import files, folder


def read_detector(path: Path, backbone: Any = None, **options: Any) -> tuple[IADETR, dict[str, Any]]:
    """The model, on the CPU and in evaluation mode, and the folder's config. `options` replace the saved ones."""
    config = folder.read_config(path)
    if config["task"] != "detect":
        raise ModelError(f"{path} holds a model for {config['task']!r}, not a detector. Train one on boxes.")
    folder.require_weights(path)
    with files.reading(path / folder.CONFIG), torch.random.fork_rng(devices=[]):
        classes = list(checked(config["classes"], tuple[str, ...], "classes"))
        spec = {**config["model"], "options": {**config["model"]["options"], **options}}
        try:
            model = build_detector(spec, backbone)
        except (ConfigError, ModelError) as error:
            raise ModelError(f"Cannot build the model in {path / folder.CONFIG}. {error}") from error
    weights, changed = files.read_tensors(path / folder.WEIGHTS), spec["options"] != config["model"]["options"]
    if changed and {key: x.shape for key, x in weights.items()} != {k: x.shape for k, x in model.own_state().items()}:
        raise ConfigError(f"The weights in {path} do not fit the model with {options}. Leave out --arch.")
    load_weights(model, weights, path / folder.WEIGHTS)
    model.classes = classes
    return model.eval(), config
