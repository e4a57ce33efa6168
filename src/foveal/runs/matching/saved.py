"""What a matcher's folder holds beside its image tower."""

from foveal.models.classifier import Classifier
from foveal.models.matcher import Matcher
from foveal.runs.predictor import from_one
from foveal.runs.restoring import SavedFolder


def matcher_on(tower: Classifier, saved: SavedFolder) -> Matcher:
    with saved.building():
        sizes = {key: from_one(saved.config["matcher"][key], f"matcher.{key}") for key in ("text_width", "dim")}
        model = Matcher(tower, **sizes)
    saved.fill(model)
    return model
