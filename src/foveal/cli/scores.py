"""Each task's scores, in words and in tables."""

from collections.abc import Callable, Mapping
from typing import Any

from foveal.cli.output import percent, print_table, to_stdout
from foveal.text import counted, figure

Scores = Mapping[str, Any]

_SPLITS = {"test": "Test", "val": "Validation", "train": "Training"}
_FEW_BOXES = 5


def summary(split: str, scores: Scores) -> str:
    """The task shows in which scores there are."""
    name, words = next(way for key, way in _SUMMARIES.items() if key in scores)
    title = f"{_SPLITS[split]} {name}" if split in _SPLITS else name.capitalize() if name.islower() else name
    return title + words(scores)


def _accuracy(scores: Scores) -> str:
    low, high = scores["accuracy_interval"]
    return (
        f": {scores['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}, n = {scores['count']:,}); "
        f"mean recall {scores['mean_recall']:.1%}"
    )


def _miou(scores: Scores) -> str:
    line = f": {scores['miou']:.3f} (n = {scores['count']:,}); accuracy {scores['accuracy']:.1%}"
    if scores["instance_miou"] is None:
        return line
    return f"{line}; mean over shapes {scores['instance_miou']:.3f}, over categories {scores['category_miou']:.3f}"


def _recall(scores: Scores) -> str:
    lines = [f" at 1, 5 and 10, among {counted(scores['count'], 'image')} and {counted(scores['texts'], 'caption')}:"]
    for way in ("image_to_text", "text_to_image"):
        keys = [f"{way}_recall_at_{k}" for k in (1, 5, 10)]
        own, chance = (", ".join(f"{part[key]:.1%}" for key in keys) for part in (scores, scores["chance"]))
        lines.append(f"  {way.replace('_', ' ')}: {own} (by chance {chance})")
    return "\n".join(lines)


def _average_precision(scores: Scores) -> str:
    lines = [f", on {counted(scores['count'], 'image')}:"]
    for kind in ("seen", "unseen"):
        if (own := scores[f"{kind}_ap50"]) is not None:
            others = {
                "with no training": scores.get("untrained", {}).get(f"{kind}_ap50"),
                "with a wrong example": scores[f"{kind}_wrong_example_ap50"],
            }
            beside = "; ".join(f"{value:.1%} {words}" for words, value in others.items() if value is not None)
            lines.append(f"  {kind} classes: {own:.1%}" + f" ({beside})" * bool(beside))
    if few := sum(row["boxes"] < _FEW_BOXES for row in scores["classes"]):
        count = len(scores["classes"])
        lines.append(f"  Of the classes, {few} of {count} have under {_FEW_BOXES} boxes, so this is rough.")
    return "\n".join(lines)


def _error(scores: Scores) -> str:
    share = "" if scores["r2"] is None else f", R² {scores['r2']:.2f}"
    return (
        f": {figure(scores['rmse'])} (mean absolute error {figure(scores['mae'])}{share}, "
        f"n = {scores['count']:,}); 90% intervals hold {scores['coverage_90']:.1%}"
    )


def _likelihood(scores: Scores) -> str:
    lines = (
        f": {scores['log_likelihood']:.3f} a pixel (n = {scores['count']:,}); "
        f"RMSE {scores['rmse']:.3f}; 90% intervals hold {scores['coverage_90']:.1%}\n"
        f"  the given pixels' mean and deviation: {scores['baseline_log_likelihood']:.3f}"
    )
    if scores["unseen_count"]:
        lines += f"\n  on unseen classes: {scores['unseen_log_likelihood']:.3f} (n = {scores['unseen_count']:,})"
    return lines


_SUMMARIES: dict[str, tuple[str, Callable[[Scores], str]]] = {
    "baseline_log_likelihood": ("log-likelihood", _likelihood),
    "rmse": ("RMSE", _error),
    "chance": ("recall", _recall),
    "ap50": ("AP50", _average_precision),
    "miou": ("mIoU", _miou),
    "accuracy": ("accuracy", _accuracy),
}


def print_classes(task: str, scores: Scores) -> None:
    """A row for each class, if the task has classes."""
    if task == "classify":
        header = "class", "count", "recall", "precision", "F1"
        rows = [
            (row["label"], f"{row['count']:,}", *_shares(row, "recall", "precision", "f1"))
            for row in scores["classes"]
            if row["count"] or row["precision"] is not None
        ]
    elif task == "segment":
        header, total = ("class", "share", "recall", "precision", "IoU"), max(1, scores["elements"])
        rows = [
            (row["label"], percent(row["count"] / total), *_shares(row, "recall", "precision", "iou"))
            for row in scores["classes"]
            if row["iou"] is not None
        ]
    elif task == "detect":
        header, seen = ("class", "", "boxes", "AP50", "wrong example"), {True: "seen", False: "unseen"}
        rows = [
            (row["label"], seen[row["seen"]], f"{row['boxes']:,}", *_shares(row, "ap50", "wrong_example_ap50"))
            for row in scores["classes"]
        ]
    else:
        return
    print_table(header, rows, text_columns=2 if task == "detect" else 1)
    to_stdout("")


def _shares(row: Scores, *keys: str) -> list[str]:
    return [percent(row[key]) for key in keys]
