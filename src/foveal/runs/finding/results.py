"""What a detection run leaves: its threshold, its scores beside the untrained ones, and its report."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from foveal.config import Detect, TrainConfig
from foveal.console import Console
from foveal.data.io.images.decoding import open_image
from foveal.data.layouts.boxes import Scene
from foveal.engine import baseline
from foveal.engine.facts import page_facts
from foveal.engine.run import Run, finish, headline_split
from foveal.engine.state import State
from foveal.models.detector.build import untrained
from foveal.models.detector.iadetr import IADETR
from foveal.report.detection import Search, detection_report
from foveal.runs.finding.data import BoxData
from foveal.runs.finding.scoring import (
    Answer,
    Tallies,
    answers_of,
    best_threshold,
    examples_in,
    summary,
    tally,
    true_boxes,
)
from foveal.runs.finding.search import probabilities
from foveal.runs.finding.sights import ExampleFeatures
from foveal.storage import publishing
from foveal.tasks.detect.average_precision import judge
from foveal.tasks.detect.episodes import Question, questions

_SHOWN = 6  # Of each kind of class.


def asked_of(
    scenes: Sequence[Scene], seen: Sequence[str], settings: Detect, spare: Sequence[Scene] = ()
) -> list[list[Question]]:
    groups = seen, {box.label for scene in scenes for box in scene.boxes}.difference(seen)
    options: Any = {"draws": settings.draws, "absent": settings.absent, "own_examples": settings.own_examples}
    return questions(scenes, groups, spare=spare, **options)


def untrained_like(model: IADETR) -> IADETR | None:
    """The search that the model's backbone can do with no training, if it can and the model is not that already."""
    if not model.on_owl or model.decoder is None:
        return None
    plain = untrained(model.backbone, image_size=model.image_size, example_size=model.example_size).eval()
    plain.classes = model.classes
    return plain


def scored(
    model: IADETR,
    sights: ExampleFeatures,
    scenes: Sequence[Scene],
    asked: list[list[Question]],
    seen: Sequence[str],
    console: Console,
) -> tuple[dict[str, Any], Tallies]:
    """On OWL-ViT, each score has that of the same backbone with no training beside it."""
    sights.prepare("Encoding images to score", scenes, examples_in(asked), console)
    tallies = tally(answers_of(model, sights), scenes, asked, console, control=True)
    scores = {"count": len(scenes), **summary(tallies, seen)}
    if plain := untrained_like(model):
        scores["untrained"] = summary(tally(answers_of(plain, sights), scenes, asked, console, control=True), seen)
    return scores, tallies


def conclude(
    out: Path,
    model: IADETR,
    data: BoxData,
    sights: ExampleFeatures,
    config: TrainConfig,
    console: Console,
    *,
    state: State,
    facts: Mapping[str, str],
) -> Run:
    """Save the better of the model and the untrained search, and score it.

    This is the only use of the test split, and of the unseen classes.
    """
    model.eval().load_own_state(state.best)
    progress, caution, asked = state.progress, None, {}
    for split in data.splits.keys() - {"train"}:
        spare = data.splits["train"] if split == "val" else ()
        asked[split] = asked_of(data.splits[split], model.classes, config.detect, spare)

    def scores_on(split: str) -> tuple[dict[str, Any], Tallies]:
        return scored(model, sights, data.splits[split], asked[split], model.classes, console)

    # Training compared the two on a part of the validation questions. This is on all of them.
    val, tallies = scores_on("val")
    ours, theirs = val["seen_ap50"] or 0.0, val.get("untrained", {}).get("seen_ap50") or 0.0
    if beaten := "baseline" in state.run and theirs > ours:
        caution = baseline.caution("the untrained search", "AP50 on seen classes", f"{theirs:.1%}", f"{ours:.1%}")
        model = untrained_like(model) or model
        val, tallies = scores_on("val")
    model.threshold = best_threshold(tallies, data.seen) or model.threshold
    scores = {split: val if split == "val" else scores_on(split)[0] for split in data.splits if split in asked}
    changes = {"model": model.describe(), baseline.REPLACES: config.model if beaten else None}
    publishing.amend(out, changes)  # Now with its threshold.
    publishing.write_weights(out, model.own_state())

    shown = headline_split(scores)
    page = detection_report(
        **page_facts(config, data.name, progress, {**facts, "Threshold": f"{model.threshold:g}"}, data.notes),
        scores=scores,
        caution=caution,
        baseline_saved=beaten,
        settings=config.detect,
        searches=_searches(answers_of(model, sights), data, data.splits[shown], asked[shown], model.threshold),
    )
    source = {"name": data.name, "fingerprint": data.fingerprint("train", "val", "test")}
    skipped = data.source.skipped + len(data.found.unreadable)
    return finish(
        out, progress, page, data=source, skipped=skipped, scores=scores, caution=caution, baseline_saved=beaten
    )


def _searches(
    answer: Answer, data: BoxData, scenes: Sequence[Scene], asked: list[list[Question]], threshold: float
) -> list[Search]:
    """For classes from across the list, the first images that hold one and one that does not, however they went."""
    searches: list[Search] = []
    for labels in (data.unseen, data.seen):
        for label in labels[:: max(1, math.ceil(len(labels) / _SHOWN))]:
            pairs = [
                (s, x) for s, own in zip(scenes, asked, strict=True) for x in own if (x.label, x.draw) == (label, 0)
            ]
            holding = [pair for pair in pairs if len(true_boxes(pair[0], label))][:3]
            lacking = [pair for pair in pairs if not len(true_boxes(pair[0], label))]
            if not holding:
                continue
            example, results = holding[0][1].example, []
            for scene, _ in holding + lacking[len(searches) * 7 % max(1, len(lacking)) :][:1]:
                found, true = answer(scene, [example])[0], true_boxes(scene, label)
                kept = (chances := probabilities(found.logits)) >= threshold
                right = judge(found.corners[kept], true, true_boxes(scene, label, crowds=True))[0]
                results.append((open_image(scene.path), true, found.corners[kept], chances[kept], right))
            searches.append(
                Search.of(label, label in data.seen, open_image(example.scene.path), example.box.corners, results)
            )
    return searches
