"""A model folder of any task, ready to use."""

import os
import warnings
from importlib import import_module
from typing import Any

from foveal.devices import choose_device
from foveal.errors import ConfigError
from foveal.models.pretrained.backbones import Source
from foveal.storage import folder
from foveal.storage.hub import model_folder
from foveal.storage.restoring import SavedFolder

_OF_IMAGES = "backbone", "image_size"
# By what a folder holds: the module, which is imported only then, its predictor, and the options that this takes.
_PREDICTORS: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "classify": ("classifying.predictor", "ClassifyPredictor", _OF_IMAGES),
    "segment": ("segmenting.predictor", "SegmentPredictor", _OF_IMAGES),
    "match": ("matching.predictor", "MatchPredictor", (*_OF_IMAGES, "text_encoder")),
    "detect": ("finding.predictor", "DetectPredictor", _OF_IMAGES),
    "regress": ("tables.predictor", "TablePredictor", ()),
    "complete": ("completing.predictor", "CompletePredictor", ()),
    "query": ("bare", "BareModel", ()),
    **dict.fromkeys(("clouds", "series", "text"), ("items.predictor", "ItemPredictor", ())),
}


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
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"foveal.load takes a model folder, a run or a name on the hub, not a {type(path).__name__}.")
    path, place = model_folder(path), choose_device(str(device))
    module, name, taken = _PREDICTORS[SavedFolder(path).holds]
    given = {"backbone": backbone, "image_size": image_size, "text_encoder": text_encoder}
    for key, value in given.items():
        if value is not None and key not in taken:
            raise ConfigError(
                f"The model in {path} has no {key.replace('_', ' ')}. Leave out --{key.replace('_', '-')}."
            )
    identity = folder.identity(path)
    loaded = getattr(import_module(f"foveal.runs.{module}"), name)(path, place, *(given[key] for key in taken))
    loaded._identity, loaded._opened_with = identity, given  # For `export`.
    if (path / folder.RESUME).exists():
        warnings.warn(f"A run in {path} has not finished. This is the best model saved there so far.", stacklevel=2)
    return loaded
