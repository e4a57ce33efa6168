"""A classifier's results in plain words: how good it is, against what, and what to do next."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from foveal.report.page import Header, percent, shown_split
from foveal.text import counted, format_names, plural

_WIDE, _MISCALIBRATED, _WEAK = 0.15, 0.05, 0.8


class Verdict(NamedTuple):
    summary: list[str]
    steps: list[str]  # The most pressing first.


def verdict(
    header: Header,
    results: Mapping[str, Any],
    *,
    baseline: tuple[str, Mapping[str, Any], str] | None,
    counts: Mapping[str, int],
    noun: str,
    sure: tuple[int, int] | None,
    doubted: int,
) -> Verdict:
    """`baseline` has its name, scores and split. `sure` counts the answers that score 0.9, and the right ones."""
    split, nouns = shown_split(header), plural(noun)
    scores, where = header["scores"][split], "test" if split == "test" else "validation"
    (low, high), present = scores["accuracy_interval"], [x for x in scores["classes"] if x["count"]]
    if several := "f1" in scores:
        guess = sum(x["count"] for x in present) / max(1, len(present)) / scores["count"]
        is_useless = (scores["ap"] or 0) < guess + 0.05
        summary = [
            f"On {counted(scores['count'], f'{where} {noun}')} its mean average precision is {percent(scores['ap'])}, "
            f"where guessing gets {percent(guess)}. It gives {percent(scores['accuracy'])} of them just their labels."
        ]
    else:
        commonest = max(counts, key=counts.__getitem__)
        guess = sum(x["count"] for x in present if x["label"] == commonest) / scores["count"]
        is_useless = low <= guess and scores["mean_recall"] < 1 / len(counts) + max(0.1, (high - low) / 2)
        summary = [
            f"It is right on {percent(scores['accuracy'])} of {counted(scores['count'], f'{where} {noun}')}, so on "
            f"others like them expect {percent(low)} to {percent(high)}. Always saying the commonest class gets "
            f"{percent(guess)}."
        ]
    for own in scores.get("thresholds", ()):
        summary.append(
            f"It catches {own['label']} {own['caught']:,} times out of {own['cases']:,}, with "
            f"{counted(own['false_alarms'], 'false alarm')}."
        )
    if baseline:
        summary.append(_against(baseline, header["scores"], "ap" if several else "mean_recall"))
    steps = list(_doubts(header, results, noun, doubted))
    if is_useless:
        cure = (
            f"Check the labels, and under “What the model sees” that the classes can be told apart. Then add {nouns}."
        )
        return Verdict(summary, [f"Do not use it yet: it is not clearly better than guessing. {cure}", *steps])
    return Verdict(summary, [*steps, *_improvements(scores, counts, nouns), *_uses(scores, counts, nouns, sure)])


def _against(baseline: tuple[str, Mapping[str, Any], str], scores: Mapping[str, Any], key: str) -> str:
    name, theirs, split = baseline
    (low, high), lead = scores[split]["accuracy_interval"], (scores[split][key] or 0) - (theirs[key] or 0)
    judged = "Training clearly helped" if lead > 0 else "Training did harm here, though validation favoured it"
    if abs(lead) <= (high - low) / 2:
        judged = "So small a difference may be chance" if lead else "They are level"
    return (
        f"The baseline, {name}, has a {'validation ' * (split == 'val')}"
        f"{'mean average precision' if key == 'ap' else 'mean recall'} of {percent(theirs[key])}, and this model "
        f"{percent(scores[split][key])}. {judged}."
    )


def _doubts(header: Header, results: Mapping[str, Any], noun: str, doubted: int) -> Iterator[str]:
    """What the figures themselves cannot show."""
    val, test, nouns = header["scores"]["val"], header["scores"].get("test"), plural(noun)
    if doubted:
        yield (
            f"Check the {counted(doubted, 'label')} under “Labels to check”, correct the wrong ones, and train again."
            + " One wrong label can drag a threshold far down." * ("thresholds" in results)
        )
    if not test:
        yield f"Try it on {nouns} from another day or place, with foveal eval."
    elif not header.get("trained_on_val") and val["accuracy_interval"][0] > test["accuracy_interval"][1]:
        yield (
            f"Validation scores clearly higher than test. Its {nouns} probably resemble the training {nouns} more than "
            f"new ones do, so go by the test score, and add training {nouns} from more days and places."
        )
    low, high = (test or val)["accuracy_interval"]
    if high - low > _WIDE and "folds" not in results:
        yield f"So few {nouns} leave the score uncertain. --folds 5 scores on every training {noun} in turn."
    for own in (test or {}).get("thresholds", ()):
        if own["caught"] < own["target"] * own["cases"]:
            yield (
                f"On the test split the threshold for {own['label']} catches only {own['caught']:,} of "
                f"{own['cases']:,}, which is short of {100 * own['target']:g}%. Add cases like the missed ones."
            )
    for own in results.get("thresholds", ()):
        if own["least_recall"] < own["target"]:
            yield (
                f"Do not yet promise a recall of {100 * own['target']:g}% for {own['label']}: the "
                f"{counted(own['cases'], 'case')} that set its threshold can show only {percent(own['least_recall'])}."
            )


def _improvements(scores: Mapping[str, Any], counts: Mapping[str, int], nouns: str) -> Iterator[str]:
    if costly := [x for x in scores.get("thresholds", ()) if x["false_alarms"] > x["others"] / 10]:
        for own in costly:  # Most mistakes are then the threshold's, and say nothing of the classes.
            yield (
                f"The threshold for {own['label']} raises a false alarm on {own['false_alarms']:,} of the "
                f"{own['others']:,} other {nouns}. If that is too many, ask for a lower recall, or add hard cases."
            )
        return
    weak = sorted((x for x in scores["classes"] if x["count"] > 2 and x["recall"] < _WEAK), key=lambda x: x["recall"])
    if weak:
        names = format_names((f"{x['label']} ({round(x['recall'] * x['count'])} of {x['count']})" for x in weak), 3)
        yield f"Add {nouns} of the classes that it finds least often: {names}."
    if len(counts) > 2 and (worst := next(iter(scores["confusions"]), None)) and worst["count"] > 2:
        yield (
            f"It took {worst['label']} for {worst['predicted']} {counted(worst['count'], 'time')}. If you need not "
            "tell those apart, make them one class."
        )


def _uses(scores: Mapping[str, Any], counts: Mapping[str, int], nouns: str, sure: Any) -> Iterator[str]:
    if scores["ece"] > _MISCALIBRATED:
        yield f"Take its scores loosely: here they are {100 * scores['ece']:.0f} points from the truth on average."
    if sure and 0 < sure[0] < scores["count"] and sure[1] / sure[0] > scores["accuracy"]:
        yield (
            f"To make fewer mistakes, accept answers with a score of 0.9 or more, and check the rest by hand. Here "
            f"that accepts {percent(sure[0] / scores['count'])} of the {nouns}, and {percent(sure[1] / sure[0])} of "
            "those are right."
        )
    if len(counts) == 2 and "thresholds" not in scores and "f1" not in scores:
        rarer = min(counts, key=counts.__getitem__)
        yield f"If missing {rarer} costs more than a false alarm, train with --recall {rarer}=0.99."
    yield f"Set aside the {nouns} that foveal predict marks as not familiar: they get a label all the same."
