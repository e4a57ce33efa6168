"""What a classifier's run leaves: its scores and its report."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from foveal.config import TrainConfig
from foveal.data.batches import TrainingBatches
from foveal.data.image_set import ImageSet
from foveal.data.preprocess import to_image
from foveal.data.text import counted
from foveal.models.classifier import Classifier
from foveal.models.pretrained.adapted import AdaptedViT
from foveal.report.classification import Picture, classification_report
from foveal.runs import adapting, files, folder
from foveal.runs.console import clock
from foveal.runs.data import RunData
from foveal.runs.run import Run, headline_split
from foveal.runs.state import Progress, State
from foveal.tasks.classify import judge, one_of_each, score, worst_mistakes

_MISTAKES, _EXAMPLES = 24, 12


def probe_verdict(run: Run) -> str | None:
    """A caution if the linear probe does as well on the validation split, by the score that chooses models."""
    if run.probe is None or (probe := run.probe["val"]["mean_recall"]) < (own := run.scores["val"]["mean_recall"]):
        return None
    return (
        f"The linear probe {'wins' if probe > own else 'does as well'} on validation data: mean recall {probe:.1%} "
        f"against {own:.1%}. --model linear gives that model, in less time. But validation images that were taken "
        "together with the training images can hide a difference that new ones would show."
    )


def conclude(
    out: Path,
    model: Classifier,
    data: RunData,
    sets: Mapping[str, ImageSet],
    batches: TrainingBatches,
    config: TrainConfig,
    *,
    state: State,
    refitted: bool,
    facts: Mapping[str, str],
) -> Run:
    """Score the model as it was saved, so that `eval` gives the same figures. This is the test split's only use."""
    model.eval().load_own_state(files.read_tensors(out / folder.WEIGHTS))
    labels, progress, adaptation = data.classes + data.untrained, state.progress, None
    if isinstance(model, AdaptedViT):
        adaptation = adapting.account(model, sets["val"], state.run["probe"], refitted=refitted)
    outcomes = {split: judge(model, sets[split].inputs(), sets[split].targets) for split in sets if split != "train"}
    scores = {split: score(outcome, labels) for split, outcome in outcomes.items()}

    shown, outcome = sets[headline_split(scores)], outcomes[headline_split(scores)]
    mistakes = [
        Picture(
            shown.preprocessing.enlarged(shown.samples[index].path, 320),
            data.relative(shown.samples[index]),
            shown.samples[index].label,
            labels[outcome.predicted[index]],
            float(outcome.confidence[index]),
        )
        for index in worst_mistakes(outcome, _MISTAKES)
    ]

    train = sets["train"]
    examples = one_of_each(train.targets, _EXAMPLES)

    def pictures(pixels: torch.Tensor) -> list[Picture]:
        samples = [train.samples[index] for index in examples.tolist()]
        return [Picture(to_image(x), data.relative(s), s.label) for x, s in zip(pixels, samples, strict=True)]

    epochs = progress.step / batches.steps_per_epoch
    run = Run(out, scores, state.run.get("probe") if epochs else None)
    if not config.input.train_on_val:
        run = replace(run, caution=probe_verdict(run))
    page = classification_report(
        **page_facts(config, data.name, progress, epochs, facts, data.images.notes),
        scores=scores,
        train_counts=data.counts,
        mistakes=mistakes,
        inputs=pictures(train.pixels(examples)),
        augmented=pictures(batches.augmented(examples)) if epochs else [],
        adaptation=adaptation,
        caution=run.caution,
    )
    files.write_bytes(out / folder.REPORT, page.encode(errors="backslashreplace"))
    record = {
        "data": {"name": data.name, "fingerprint": data.fingerprint("train", "val", "test")},
        "skipped": len(data.found.unreadable),
        "scores": scores,
        "adaptation": adaptation,
        "caution": run.caution,
    }
    folder.finish(out, progress, epochs, **record)
    return run


def page_facts(
    config: TrainConfig, name: str, progress: Progress, epochs: float, facts: Mapping[str, str], notes: Sequence[str]
) -> dict[str, Any]:
    """What the reports of labels have in common. Warns of a run that went badly."""
    length = f"{epochs:,.1f} epochs, {counted(progress.step, 'step')}, in {clock(progress.seconds)}"
    warned = []
    if (losses := [row["train_loss"] for row in progress.history]) and losses[-1] > 2 * losses[0] > 0:
        warned.append(
            f"The training loss rose from {losses[0]:.2f} to {losses[-1]:.2f}. Train again with a lower --lr."
        )
    if 0 < epochs < 1:
        warned.append(f"The time ran out after {epochs:.0%} of one pass over the data. Give more --minutes.")
    for warning in warned:
        warnings.warn(warning, stacklevel=4)
    return {
        "title": f"{config.model} on {name}",
        "facts": {**facts, **({"Trained for": length} if epochs else {}), "Seed": str(config.seed)},
        "notes": [*notes, *warned],
        "history": progress.history,
        "best_step": progress.best_step,
        "trained_on_val": config.input.train_on_val,
    }
