"""What a run on masks leaves: its scores and its report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

from foveal.config import TrainConfig
from foveal.console import Console
from foveal.data.io.images.decoding import open_image
from foveal.data.modalities.images.masks import MaskBatches, MaskSet
from foveal.data.modalities.images.preprocess import to_image
from foveal.engine import baseline
from foveal.engine.facts import page_facts
from foveal.engine.run import Run, finish, headline_split
from foveal.engine.state import State
from foveal.models.segmenter import Segmenter
from foveal.report.masks import overlay
from foveal.report.segmentation import Comparison, segmentation_report
from foveal.runs.segmenting.data import MaskData
from foveal.storage import files, folder
from foveal.tasks.pixels import each_coarse, mask_of, tally

_TRIPLES, _EXAMPLES, _SIDE = 4, 8, 480


def conclude(
    out: Path,
    model: Segmenter,
    data: MaskData,
    sets: Mapping[str, MaskSet],
    batches: MaskBatches,
    config: TrainConfig,
    *,
    state: State,
    beaten: bool,
    facts: Mapping[str, str],
    console: Console,
) -> Run:
    """Score the model as it was saved, so that `eval` gives the same figures. This is the test split's only use."""
    model.eval().load_own_state(files.read_tensors(out / folder.WEIGHTS))
    held = {split: images for split, images in sets.items() if split != "train"}
    with console.counting("Scoring", sum(map(len, held.values()))) as advance:
        tallies = {split: tally(model, images, advance) for split, images in held.items()}
    scores = {split: found.scores() for split, found in tallies.items()}
    shown, found, colours = sets[headline_split(scores)], tallies[headline_split(scores)], data.legend.colours

    def triple(index: int) -> Comparison:
        image = open_image(shown.pairs[index].image, at_least=(_SIDE, _SIDE))
        image = ImageOps.contain(image, (_SIDE, _SIDE)) if max(image.size) > _SIDE else image
        truth = Image.fromarray(shown.mask(index).astype(np.int32)).resize(image.size, Image.Resampling.NEAREST)
        ((_, coarse),) = each_coarse(model, shown, torch.tensor([index]))
        masks = np.asarray(truth), mask_of(model, coarse, shown.preprocessing, image.size[::-1])
        name = data.run.relative(shown.samples[index])
        return Comparison(
            name, image, overlay(image, masks[0], colours), overlay(image, masks[1], colours), found.accuracies[index]
        )

    worst, typical = ([triple(index) for index in indices] for indices in found.worst_and_typical(_TRIPLES))
    caution, probed = None, state.run.get("baseline", {}).get("scores")
    if beaten:
        overlaps = (f"{x['miou']:.3f}" for x in (probed, state.progress.best_scores()))
        caution = baseline.caution("the linear probe", "mIoU", *overlaps)
    facts = {**facts, **({"Linear probe": f"validation mIoU {probed['miou']:.3f}"} if probed else {})}
    verdict: Any = {"caution": caution, "baseline_saved": beaten}
    page = segmentation_report(
        **verdict,
        **page_facts(config, data.run.name, state.progress, facts, data.run.images.notes),
        scores=scores,
        colours=colours,
        train_counts=data.counts,
        worst=worst,
        typical=typical,
        augmented=[_augmented(batches, index) for index in range(min(_EXAMPLES, len(batches.images)))],
        noun="image",
        unit="pixel",
    )
    described = {"name": data.run.name, "fingerprint": data.fingerprint("train", "val", "test")}
    skipped = len(data.run.found.unreadable)
    return finish(out, state.progress, page, data=described, skipped=skipped, scores=scores, **verdict)


def _augmented(batches: MaskBatches, index: int) -> Image.Image:
    height, width = (max(1, round(side * min(1, _SIDE / max(batches.size)))) for side in batches.size)
    places = F.affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], align_corners=False).flatten(1, 2)
    pixels, targets = batches.augmented(torch.tensor([index]), places)
    return overlay(
        to_image(pixels[0]).resize((width, height)), targets.view(height, width).numpy(), batches.images.legend.colours
    )
