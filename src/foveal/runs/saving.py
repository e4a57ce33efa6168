"""A model from Python as a model folder."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from foveal.data.preprocess import Preprocessing
from foveal.errors import ConfigError
from foveal.models.base import Model
from foveal.models.classifier import Classifier
from foveal.models.defocus.dense import DenseBackbone
from foveal.models.field import Field
from foveal.models.finder.build import build_detector
from foveal.models.finder.detector import IADETR
from foveal.models.matcher import Matcher
from foveal.models.pretrained.adapted import AdaptedViT
from foveal.models.registry import outline
from foveal.models.retreever import QueryModel, create_query_model
from foveal.runs.folder import CONFIG, WEIGHTS, clear, describe, require_vacant, shapes, write_weights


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
    blank: Model
    if isinstance(model, Classifier):
        task, more, blank = "classify", _image_facts(model, classes, image_size), outline(model.describe())
    elif isinstance(model, QueryModel | IADETR) and (classes is not None or image_size is not None):
        raise ConfigError("classes and image_size are for an image classifier. Leave them out.")
    elif isinstance(model, IADETR):
        task, more, blank = "detect", {"classes": model.classes}, build_detector(model.describe(), model.eye)
        if model.eye.fingerprint() != model.eye.spec["fingerprint"]:
            model.eye.spec["tuned"] = True  # So the folder holds the backbone too.
    elif isinstance(model, QueryModel):
        with torch.device("meta"):
            task, more, blank = "query", {}, create_query_model(**model.describe())
    elif isinstance(model, Matcher):
        raise ConfigError("A matcher needs its text encoder too. Copy its folder instead, or save model.tower.")
    elif isinstance(model, DenseBackbone):
        raise ConfigError("A detector's backbone is no model by itself. Use it in Python, and save its state_dict.")
    elif isinstance(model, Field):
        raise ConfigError("A table's model needs its columns and its context too. Copy its folder instead.")
    else:
        raise ConfigError(f"foveal.save takes a model that foveal made, not a {type(model).__name__}.")
    if shapes(blank) != shapes(model):
        raise ConfigError("The model's layers were replaced, so it could not be loaded again. Save its state_dict.")
    if isinstance(model, AdaptedViT):
        model.require_backbone_unchanged()

    if not overwrite:
        require_vacant(path, "--overwrite (overwrite=True in Python) to replace it")
    clear(path, keep=(CONFIG, WEIGHTS))
    write_weights(path, model.own_state())
    describe(path, task, model, **more)
    return path


def _image_facts(
    model: Classifier, classes: Sequence[str] | None, image_size: int | tuple[int, int] | None
) -> dict[str, Any]:
    cfg = model.pretrained_cfg
    classes = [str(name) for name in (cfg.get("label_names", range(model.num_classes)) if classes is None else classes)]
    if len(set(classes)) != len(classes) or len(classes) != model.num_classes:
        raise ConfigError(f"The model needs {model.num_classes} different class names; got {len(set(classes))}.")
    preprocessing = Preprocessing.from_timm(cfg)
    if image_size is not None:
        height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
        preprocessing = replace(preprocessing, height=height, width=width)
    return {"preprocessing": asdict(preprocessing), "classes": classes}
