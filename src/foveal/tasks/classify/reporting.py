"""Gathers what a classifier's report shows."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from foveal.data.dataset import joined
from foveal.report.classification import Sample, classification_report
from foveal.report.decisions import calibration_chart, coverage_chart, threshold_chart
from foveal.report.verdict import verdict
from foveal.tasks.base import Outcome
from foveal.tasks.classify import metrics
from foveal.tasks.classify.decisions import threshold_in_words

if TYPE_CHECKING:
    from foveal.tasks.classify.base import BaseClassification

_MISTAKES, _EXAMPLES, _CURVES, _SURE = 24, 12, 3, 0.9


def report(task: "BaseClassification", header: Any, outcome: Outcome, split: str, results: Mapping[str, Any]) -> str:
    shown, train, found, noun = task.splits[split], task.splits["train"], outcome.details, task.modality.noun
    several, labels = task.rule.multi_label, task.scored_labels(shown)

    def card(picture: Any, inputs: Any, index: int, *prediction: Any) -> Sample:
        return Sample(picture, task.data.relative(inputs.records[index]), inputs.records[index].label, *prediction)

    def mistake(index: int) -> Sample:
        said = found.predicted[index]
        if several:
            return card(task.draw_mistake(shown, index), shown, index, joined(labels[i] for i in said.nonzero()))
        return card(task.draw_mistake(shown, index), shown, index, labels[said], float(found.confidence[index]))

    examples = metrics.one_of_each(train.targets, _EXAMPLES).tolist()
    augmented = task.modality.draw_augmented(task.batches, examples) if task.trains else []
    stated, true = found.claims()
    sure = None if several else (int((stated >= _SURE).sum()), int(true[stated >= _SURE].sum()))
    facts: Any = {"counts": task.data.class_counts("train"), "noun": noun, "sure": sure, "doubted": len(task.doubts)}
    judged = verdict(header, results, baseline=_baseline(task, results, split), **facts)
    if not task.trains and "backbones" in task.job.state:  # The small backbone was then its rival.
        judged.summary.append(f"{task.job.state['backbones']}, which this model uses.")
    return classification_report(
        **header,
        noun=noun,
        verdict=judged,
        train_counts=facts["counts"],
        adaptation=results["adaptation"],
        wrong=int(found.is_wrong.sum()),
        mistakes=list(map(mistake, metrics.worst_mistakes(found, _MISTAKES))),
        thresholds=[
            (where, threshold_in_words(x, noun))
            for where, own in _threshold_scores(task, outcome, split).items()
            for x in own
        ],
        curves=[*_threshold_charts(task, found), *([] if several else [coverage_chart(stated.numpy(), true.numpy())])],
        calibration=calibration_chart(metrics.reliability(found, 10)),
        folds=results.get("folds"),
        doubted=len(task.doubts),
        doubts=[card(task.draw_mistake(own, i), own, i, *said) for own, i, *said in _doubts(task)],
        inputs=[card(task.modality.draw(train, i), train, i) for i in examples],
        augmented=[card(picture, train, i) for picture, i in zip(augmented, examples, strict=False)],
        **task.sections(outcome, split),
    )


def _baseline(task: "BaseClassification", results: Mapping[str, Any], split: str) -> Any:
    """Its name, its scores and the split that they are from, unless it is the model itself."""
    if results["baseline_saved"] or not task.trains:
        return None
    if task.adapting:
        return task.baseline_name, task.job.state["probe"][split], split
    rival = task.job.state.get("baseline")
    return rival and (task.baseline_name, rival["scores"], "val")


def _threshold_scores(task: "BaseClassification", outcome: Outcome, split: str) -> dict[str, Any]:
    source = "Over all folds" if task.held_out_rows else "On the validation split"
    tested = {"On the test split, which had no say": outcome.scores.get("thresholds", ())} if split == "test" else {}
    return {f"{source}, which set it": task.chosen_on} | tested


def _threshold_charts(task: "BaseClassification", found: metrics.Predictions) -> list[Any]:
    """For each class with a threshold. Otherwise for the rarer of two, or the commonest of several labels."""
    rule, order = task.rule, task.shares().argsort(stable=True).tolist()
    wanted = rule.thresholded or (order[::-1] if rule.multi_label else order[:1] * (len(order) == 2))
    charts = []
    for index in wanted[:_CURVES] if found.logs.shape[1] else ():
        if 0 < (truth := found.marks([index])[0][:, 0]).sum() < len(truth):
            scores, saved = rule.probabilities(found.logs)[:, index], rule.thresholds[index] if rule.thresholds else 0
            charts.append(threshold_chart(task.classes[index], scores.numpy(), truth.numpy(), saved))
    return charts


def _doubts(task: "BaseClassification") -> list[tuple[Any, ...]]:
    """Each one's split and place in it, and what a model that had not seen it said."""
    rows = [task.held_out_rows[index] for index in list(task.doubts)[:_MISTAKES]]
    sets = [task.splits[split] for split in ("train", "val") if rows]
    places = {id(record): (own, index) for own in sets for index, record in enumerate(own.records)}
    if task.rule.multi_label:
        return [(*places[id(row.record)], joined(row.predicted)) for row in rows]
    return [(*places[id(row.record)], *max(row.scores.items(), key=lambda pair: pair[1])) for row in rows]
