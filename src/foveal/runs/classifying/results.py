"""What a classifier's run leaves: its scores and its report."""

from collections.abc import Mapping
from pathlib import Path

import torch

from foveal.config import TrainConfig
from foveal.data.batches import TrainingBatches
from foveal.data.modalities.images.image_set import ImageSet
from foveal.data.modalities.images.preprocess import to_image
from foveal.engine import baseline
from foveal.engine.facts import page_facts
from foveal.engine.run import Run, finish, headline_split
from foveal.engine.state import State
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.report.classification import Sample, classification_report
from foveal.runs.images import adapting
from foveal.runs.images.data import RunData
from foveal.storage import files, folder
from foveal.tasks.classify import judge, one_of_each, score, worst_mistakes

_MISTAKES, _EXAMPLES = 24, 12


def conclude(
    out: Path,
    verdict: adapting.Verdict,
    data: RunData,
    sets: Mapping[str, ImageSet],
    batches: TrainingBatches,
    config: TrainConfig,
    *,
    state: State,
    facts: Mapping[str, str],
) -> Run:
    """Score the model as it was saved, so that `eval` gives the same figures. This is the test split's only use."""
    model, refitted, beaten = verdict
    model.eval().load_own_state(files.read_tensors(out / folder.WEIGHTS))
    labels, progress, adaptation = data.classes + data.untrained, state.progress, None
    if isinstance(model, AdaptedModel):
        adaptation = adapting.account(model, sets["val"], state.run["probe"], refitted=refitted)
    outcomes = {split: judge(model, sets[split].inputs(), sets[split].targets) for split in sets if split != "train"}
    scores = {split: score(outcome, labels) for split, outcome in outcomes.items()}

    shown, outcome = sets[headline_split(scores)], outcomes[headline_split(scores)]
    mistakes = [
        Sample(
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

    def pictures(pixels: torch.Tensor) -> list[Sample]:
        samples = [train.samples[index] for index in examples.tolist()]
        return [Sample(to_image(x), data.relative(s), s.label) for x, s in zip(pixels, samples, strict=True)]

    caution = None
    if beaten:
        recalls = state.run["baseline"]["scores"]["mean_recall"], beaten["mean_recall"]
        caution = baseline.caution("the linear probe", "mean recall", *(f"{x:.1%}" for x in recalls))
    page = classification_report(
        **page_facts(config, data.name, progress, facts, data.images.notes),
        scores=scores,
        train_counts=data.counts,
        mistakes=mistakes,
        inputs=pictures(train.pixels(examples)),
        augmented=pictures(batches.augmented(examples)) if progress.step else [],
        adaptation=adaptation,
        caution=caution,
        baseline_saved=bool(beaten),
    )
    record = {
        "data": {"name": data.name, "fingerprint": data.fingerprint("train", "val", "test")},
        "skipped": len(data.found.unreadable),
        "scores": scores,
        "adaptation": adaptation,
        "caution": caution,
        "baseline_saved": bool(beaten),
    }
    return finish(out, progress, page, **record)
