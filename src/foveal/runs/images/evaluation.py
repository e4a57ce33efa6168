"""Which images `eval` scores."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from foveal.data.labelled import LabelledImages, Sample
from foveal.data.modalities.images.survey import ImageFacts
from foveal.engine.evaluation import Evaluation
from foveal.runs.images.data import check_images


class Selection(NamedTuple):
    samples: list[Sample]
    facts: dict[Path, ImageFacts]


def select(data: LabelledImages, evaluation: Evaluation) -> Selection:
    """Only the splits that are needed are decoded."""
    wanted = {name: data.splits[name] for name in evaluation.choose_split(data.splits, data.source)}
    found = check_images(replace(data, splits=wanted), evaluation.skip_unreadable, evaluation.console)
    evaluation.skipped += len(found.unreadable)
    evaluation.note(*found.data.notes)
    samples = evaluation.choose(found.data.splits, lambda x: found.facts[x.path].digest, data.source, "image")
    return Selection(samples, found.facts)
