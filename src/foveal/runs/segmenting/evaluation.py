"""Scores of a segmenter on images with masks."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from foveal.data.layouts.masks import Legend, MaskedImages, MaskFacts, make_legend, read_masked_images
from foveal.data.modalities.images.masks import MaskSet
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.engine.evaluation import Evaluation
from foveal.errors import DatasetError
from foveal.models.segmenter import Segmenter
from foveal.runs.images.evaluation import select
from foveal.runs.segmenting.data import check_masks, images_of, require_known
from foveal.tasks.pixels import tally
from foveal.text import format_names, printable


def scores_of(
    model: Segmenter, legend: Legend, frame: Preprocessing, data: str, evaluation: Evaluation
) -> Mapping[str, Any]:
    console, listed = evaluation.console, read_masked_images(Path(data).expanduser())
    chosen = select(images_of(listed), evaluation)
    wanted = {sample.path: chosen.facts[sample.path] for sample in chosen.samples}
    pairs = [pair for pairs in listed.splits.values() for pair in pairs if pair.image in wanted]
    part = replace(listed, splits={"train": pairs}, notes=[])
    part, facts = check_masks(part, wanted, evaluation.skip_unreadable, console)
    evaluation.note(*part.notes)
    _require_same_names(part, facts, legend)
    images = MaskSet(part.splits["train"], legend, frame)
    require_known((pair.mask for pair in images.pairs), facts, legend)
    evaluation.skipped += len(pairs) - len(images)
    with console.counting("Scoring", len(images)) as advance:
        return tally(model, images, advance).scores()


def _require_same_names(data: MaskedImages, facts: dict[Path, MaskFacts], legend: Legend) -> None:
    """Masks are read by the model's legend, so the data's own list must not give its classes other values."""
    if data.class_list is None:
        return
    try:
        theirs = make_legend(data, facts, ignore=None)[0]
    except DatasetError:  # One split may hold too few of the classes to say.
        return
    values = dict(zip(legend.classes, legend.values, strict=True))
    pairs = zip(theirs.classes, theirs.values, strict=True)
    if theirs.coloured == legend.coloured and (moved := [name for name, x in pairs if values.get(name, x) != x]):
        raise DatasetError(
            f"{printable(data.class_list.source)} gives other values than the model's training masks had to: "
            f"{format_names(moved)}. Save the masks with the values in the model's config.json."
        )
