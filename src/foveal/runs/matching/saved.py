"""What a matcher's folder holds beside its image tower."""

from typing import Any

from foveal.config import checked
from foveal.engine.predictor import from_one
from foveal.models.classifier import Classifier
from foveal.models.matcher import Matcher
from foveal.models.pretrained.text import saved_pipeline
from foveal.storage.restoring import SavedFolder


def encoder_in(saved: SavedFolder) -> dict[str, Any]:
    """What `TextEncoder.describe` gave."""
    with saved.reading():
        known = saved.config["text_encoder"]
        for key in ("name", "fingerprint", "pooling"):
            checked(known[key], str, f"text_encoder.{key}")
        saved_pipeline(known)
        return known


def matcher_on(tower: Classifier, saved: SavedFolder) -> Matcher:
    with saved.building():
        sizes = {key: from_one(saved.config["matcher"][key], f"matcher.{key}") for key in ("text_width", "dim")}
        model = Matcher(tower, **sizes)
    saved.fill(model)
    return model
