"""What a matcher's folder holds beside its image tower."""

from typing import Literal

from foveal.config import checked
from foveal.models.classifier import Classifier
from foveal.models.matcher import Matcher
from foveal.runs.predictor import from_one
from foveal.runs.storage.restoring import SavedFolder

_OF_THE_ENCODER = {"name": str, "fingerprint": str, "pooling": Literal["cls", "mean"]}


def encoder_in(saved: SavedFolder) -> dict[str, str]:
    """What `TextEncoder.describe` gave."""
    with saved.reading():
        known = saved.config["text_encoder"]
        return {key: checked(known[key], hint, f"text_encoder.{key}") for key, hint in _OF_THE_ENCODER.items()}


def matcher_on(tower: Classifier, saved: SavedFolder) -> Matcher:
    with saved.building():
        sizes = {key: from_one(saved.config["matcher"][key], f"matcher.{key}") for key in ("text_width", "dim")}
        model = Matcher(tower, **sizes)
    saved.fill(model)
    return model
