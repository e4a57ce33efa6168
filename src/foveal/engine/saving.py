"""A model from Python as a model folder."""

from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path

import torch

from foveal.errors import ConfigError
from foveal.models.defocus.dense import DenseBackbone
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.storage import publishing
from foveal.storage.folder import RESUME, shapes
from foveal.storage.lock import locked
from foveal.tasks.opening import task_around


def save(
    model: torch.nn.Module,
    folder: str | PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    image_size: int | tuple[int, int] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a model as a folder that `foveal.load` and the command line open.

    A model that came from `foveal.load` keeps its classes and preprocessing. Any other gets the classes "0", "1" ...
    and the preprocessing in its `pretrained_cfg`, which is the paper's or the backbone's. A frozen backbone is
    only named.
    """
    model, path = getattr(model, "_orig_mod", model), Path(folder).expanduser()  # What torch.compile wraps.
    if isinstance(model, DenseBackbone):
        raise ConfigError("A detector's backbone is no model by itself. Use it in Python, and save its state_dict.")
    if (task := task_around(model, classes, image_size)) is None:
        raise ConfigError(f"foveal.save takes a model that foveal made, not a {type(model).__name__}.")
    if shapes(task.outline()) != shapes(task.model):
        raise ConfigError("The model's layers were replaced, so it could not be loaded again. Save its state_dict.")
    if isinstance(encoder := getattr(model, "tower", model), AdaptedModel):
        encoder.require_backbone_unchanged()
    config = {"task": task.name, **task.describe(model)}
    if task.modality.saves_settings:
        config["training"] = asdict(task.config)

    with locked(path):
        publishing.recover(path)
        publishing.require_room(path, overwrite=overwrite)
        publishing.stage(path, config, outdated=(RESUME, *publishing.RUN_FILES))
        publishing.write_weights(path, task.model.own_state())
    return path
