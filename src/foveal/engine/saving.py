"""A model from Python as a model folder."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from foveal.config import TrainConfig, from_dict
from foveal.data.layouts.masks import Legend
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.errors import ConfigError
from foveal.models.base import Model
from foveal.models.build import outline
from foveal.models.classifier import Classifier
from foveal.models.defocus.dense import DenseBackbone
from foveal.models.detector.build import build_detector
from foveal.models.detector.iadetr import IADETR
from foveal.models.items.build import build_item_model
from foveal.models.items.model import ItemModel
from foveal.models.matcher import Matcher
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.models.regressor import SpatialRegressor
from foveal.models.retreever import QueryModel, create_query_model
from foveal.models.segmenter import Segmenter, build_segmenter
from foveal.registry import MODALITIES
from foveal.report.colours import distinct_colours
from foveal.storage import publishing
from foveal.storage.folder import RESUME, shapes
from foveal.storage.lock import locked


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
        task, more, blank = "classify", _image_facts(model, classes, image_size), outline(model)
    elif isinstance(model, Segmenter):
        task, more = "segment", _mask_facts(model, classes, image_size)
        blank = build_segmenter(outline(model.tower), model.describe())
    elif isinstance(model, ItemModel):
        if image_size is not None:
            raise ConfigError("image_size is for a model of images. Leave it out.")
        task, more = model.task, _item_facts(model, classes)
        with torch.device("meta"):
            blank = build_item_model(model.describe())
    elif isinstance(model, QueryModel | IADETR) and (classes is not None or image_size is not None):
        raise ConfigError("classes and image_size are for an image classifier. Leave them out.")
    elif isinstance(model, IADETR):
        task, more, blank = "detect", {"classes": model.classes}, build_detector(model.describe(), model.backbone)
        if model.backbone.has_changed():
            model.backbone.spec["tuned"] = True  # So the folder holds the backbone too.
    elif isinstance(model, QueryModel):
        with torch.device("meta"):
            task, more, blank = "query", {}, create_query_model(**model.describe())
    elif isinstance(model, Matcher):
        raise ConfigError("A matcher needs its text encoder too. Copy its folder instead, or save model.tower.")
    elif isinstance(model, DenseBackbone):
        raise ConfigError("A detector's backbone is no model by itself. Use it in Python, and save its state_dict.")
    elif isinstance(model, SpatialRegressor):
        raise ConfigError("A table's model needs its columns and its context too. Copy its folder instead.")
    else:
        raise ConfigError(f"foveal.save takes a model that foveal made, not a {type(model).__name__}.")
    if shapes(blank) != shapes(model):
        raise ConfigError("The model's layers were replaced, so it could not be loaded again. Save its state_dict.")
    described: Any = model.tower if isinstance(model, Segmenter) else model
    if isinstance(described, AdaptedModel):
        described.require_backbone_unchanged()

    with locked(path):
        publishing.tidy(path)
        publishing.require_room(path, overwrite=overwrite)
        publishing.stage(
            path, {"task": task, "model": described.describe(), **more}, outdated=(RESUME, *publishing.OF_A_RUN)
        )
        publishing.write_weights(path, model.own_state())
    return path


def _names(classes: Sequence[str] | None, count: int) -> list[str]:
    names = [str(name) for name in (range(count) if classes is None else classes)]
    if len(set(names)) != len(names) or len(names) != count:
        raise ConfigError(f"The model needs {count} different class names; got {len(set(names))}.")
    return names


def _item_facts(model: ItemModel, classes: Sequence[str] | None) -> dict[str, Any]:
    """With what the model was loaded with, or else with inputs that reach it as they are."""
    if model.origin:
        modality, names = model.origin
    else:
        kind, options, names = MODALITIES[model.kind], model.describe()["options"], None
        coding = kind.plain(options)
        if any(options[key] != value for key, value in coding.model_options.items()):
            raise ConfigError(
                f"Files would give this model {coding.model_options}, which it does not take. Save its state_dict."
            )
        given = {"task": model.task, "input": {"kind": model.kind}, "text": {"length": options.get("length", 4096)}}
        modality = kind(coding, from_dict(TrainConfig, given), {"unit": "bytes"} if model.kind == "text" else {})
    names = _names(classes or names, model.num_classes)
    return modality.describe() | {"classes": names, "training": asdict(modality.config)}


def _mask_facts(
    model: Segmenter, classes: Sequence[str] | None, image_size: int | tuple[int, int] | None
) -> dict[str, Any]:
    count, facts = model.num_classes, _image_facts(model.tower, [], image_size)
    ignored = (255,) if count < 256 else ()
    legend = model.legend or asdict(
        Legend(tuple(_names(None, count)), tuple(range(count)), tuple(distinct_colours(count)), ignored, False)
    )
    names = _names(legend["classes"] if classes is None else classes, count)
    if facts["preprocessing"]["fit"] == "crop":  # Every pixel needs a class.
        facts["preprocessing"]["fit"] = "pad"
    return facts | {"classes": names, "legend": legend | {"classes": names}, "segmenter": model.describe()}


def _image_facts(
    model: Classifier, classes: Sequence[str] | None, image_size: int | tuple[int, int] | None
) -> dict[str, Any]:
    cfg = model.pretrained_cfg
    classes = _names(cfg.get("label_names") if classes is None else classes, model.num_classes)
    preprocessing = Preprocessing.from_timm(cfg)
    if image_size is not None:
        height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
        preprocessing = replace(preprocessing, height=height, width=width)
    return {"preprocessing": asdict(preprocessing), "classes": classes}
