"""A detector's model folder."""

from pathlib import Path
from typing import Any

from foveal.errors import ConfigError, ModelError
from foveal.models.classifier import sides
from foveal.models.detector.backbones import reopen_detector_backbone
from foveal.models.detector.build import build_detector
from foveal.models.detector.iadetr import IADETR
from foveal.runs.images.saved import backbone_of
from foveal.storage.restoring import SavedFolder, require_local


def read_detector(path: Path, backbone: Any = None, **options: Any) -> tuple[IADETR, dict[str, Any]]:
    """The model, on the CPU and in evaluation mode, and the folder's config. `options` replace the saved ones."""
    saved = SavedFolder(path)
    if saved.holds != "detect":
        raise ModelError(f"{path} holds a model for {saved.holds!r}, not a detector. Train one on boxes.")
    spec, classes = saved.spec(), saved.names("classes")
    with saved.opening():
        changed, spec["options"] = not options.items() <= spec["options"].items(), spec["options"] | options
        if (eye := spec["backbone"])["kind"] == "foveal":
            backbone = backbone_of(eye["model"], backbone)
        else:
            require_local(eye["name"] if backbone is None else None, "--backbone")
            backbone = reopen_detector_backbone(eye, backbone)
    with saved.building():
        model = build_detector(spec, backbone)
        sides((model.image_size, model.example_size))
        if model.backbone.is_owl != (model.backbone.max_grid_size is not None) or not 0 <= model.threshold <= 1:
            raise ValueError("its backbone is of another kind than it says, or its threshold is not from 0 to 1")
    if changed and _shapes(saved.weights) != _shapes(model.own_state()):
        raise ConfigError(f"The weights in {path} do not fit the model with {options}. Leave out --arch.")
    saved.fill(model)
    model.classes = classes
    return model, saved.config


def _shapes(weights: dict[str, Any]) -> dict[str, Any]:
    return {key: value.shape for key, value in weights.items()}
