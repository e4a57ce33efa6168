"""The task in a model folder, or around a model from Python."""

import os
import warnings
from typing import Any

from foveal.config import TrainConfig, checked, from_dict
from foveal.config.training import codec_name
from foveal.data.io.encodings import Conventions
from foveal.data.missing import given_words
from foveal.devices import choose_device
from foveal.errors import ConfigError
from foveal.models.base import Model
from foveal.models.precision import checked_precision, packing_for
from foveal.registry import MODALITIES, TASKS
from foveal.storage import folder
from foveal.storage.hub import model_folder
from foveal.storage.restoring import SavedFolder
from foveal.tasks.base import Task


def open_task(
    source: str | os.PathLike[str],
    device: str = "auto",
    *,
    encoding: str | None = None,
    precision: str = "auto",
    **options: Any,
) -> Task:
    """Ready to predict. `options` are those of `foveal.load`."""
    asked, path, place = checked_precision(precision), model_folder(source), choose_device(str(device))
    saved = SavedFolder(path)
    modality = MODALITIES[saved.modality]
    kind = TASKS[saved.task].on(modality)
    options = {key: value for key, value in options.items() if value is not None}
    for key in options.keys() - set(modality.load_options if kind.load_options is None else kind.load_options):
        raise ConfigError(f"The model in {path} has no {key.replace('_', ' ')}. Leave out --{key.replace('_', '-')}.")
    identity = folder.identity(path)
    task = kind.restore(saved, modality, device=place, **options)
    task.origin, task.identity, task.options = path, identity, options
    with saved.reading():
        training = checked(saved.config.get("training") or {}, dict[str, Any], "training")
        trained = from_dict(TrainConfig, {key: training.get(key) for key in ("encoding", "missing")}, "training.")
        agreeing = checked(saved.config.get(folder.PRECISIONS, ()), tuple[str, ...], folder.PRECISIONS)
    task.conventions = Conventions(codec_name(encoding), None, given_words(trained.missing)).expecting(trained.encoding)
    task.model.merge()
    task.model.to(place)
    # The evidence is of the size that the model was validated at.
    task.packing = packing_for(task.model, asked, () if "image_size" in options else agreeing)
    if (path / folder.RESUME).exists():
        warnings.warn(f"A run in {path} has not finished. This is the best model saved there so far.", stacklevel=3)
    return task


def task_around(model: object, classes: Any = None, image_size: Any = None) -> Task | None:
    """None unless the model names its task."""
    if not isinstance(model, Model) or model.task is None:
        return None
    modality = MODALITIES[getattr(model, "kind", None) or TASKS[model.task].modalities[0]]
    task: Task = TASKS[model.task].on(modality).from_model(model, modality, classes, image_size)
    return task
