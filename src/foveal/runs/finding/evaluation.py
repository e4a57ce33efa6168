"""Scores of a saved detector on annotated images."""

from collections.abc import Iterable
from typing import Any

from foveal.config import Detect
from foveal.engine.evaluation import Evaluation
from foveal.errors import DatasetError
from foveal.models.detector.iadetr import IADETR
from foveal.runs.finding.cache import FeatureCache
from foveal.runs.finding.data import as_images, named, read_scenes
from foveal.runs.finding.results import asked_of, scored
from foveal.runs.finding.sights import ExampleFeatures
from foveal.runs.images.evaluation import select
from foveal.text import printable


def scores_of(
    model: IADETR, settings: Detect, data: str, unseen: Iterable[str], evaluation: Evaluation
) -> dict[str, Any]:
    source = read_scenes(data, evaluation.skip_unreadable, settings.drop_hard)
    if known := sorted(set(named(unseen, source.classes, "--unseen")) & set(model.classes)):
        raise DatasetError(f"{evaluation.model} was trained on {', '.join(known)}. Leave that out of --unseen.")
    evaluation.skipped = source.skipped
    paths = {sample.path for sample in select(as_images(source), evaluation).samples}
    own = source.splits.get(evaluation.split) or [scene for scenes in source.splits.values() for scene in scenes]
    scenes = list({scene.path: scene for scene in own if scene.path in paths}.values())
    others = [scene for scene in source.splits.get("train", ()) if scene.path not in paths]
    asked = asked_of(scenes, model.classes, settings, others if evaluation.split != "test" else ())
    sights = ExampleFeatures(model, settings.tile, FeatureCache(model.backbone))
    scores = scored(model, sights, scenes, asked, model.classes, evaluation.console)[0]
    if scores["ap50"] is None:
        raise DatasetError(
            f"No class is in two of these images of {printable(data)}, so none can be scored: its example must "
            "come from another image. Give more images."
        )
    return scores
