"""Reading the pages of a report, and scores to draw on them."""

from html.parser import HTMLParser

import numpy as np
from PIL import Image

from foveal.report.classification import classification_report
from foveal.report.verdict import Verdict


class Page(HTMLParser):
    """A page's tags, its visible text, and the cells of its tables by section."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.rows = [], "", {}
        self.section, self.in_cell = None, False
        self.feed(html)
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "section":
            self.section = self.rows.setdefault(dict(attrs)["id"], [])
        elif tag == "tr":
            self.section.append([])
        elif tag in ("td", "th"):
            self.section[-1].append("")
            self.in_cell = True

    def handle_endtag(self, tag):
        self.in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        if self.lasttag != "style":
            self.text += data
        if self.in_cell:
            self.section[-1][-1] += data


def make_scores(labels, matrix):
    matrix = np.array(matrix)
    right, counts, predicted = matrix.diagonal().tolist(), matrix.sum(1).tolist(), matrix.sum(0).tolist()
    classes = [
        {
            "label": label,
            "count": count,
            "precision": hits / calls if calls else None,
            "recall": hits / count if count else None,
            "f1": 2 * hits / (count + calls) if count + calls else None,
        }
        for label, hits, count, calls in zip(labels, right, counts, predicted, strict=True)
    ]
    confusions = [
        {"label": labels[i], "predicted": labels[j], "count": int(matrix[i, j])}
        for i, j in np.argwhere(matrix)
        if i != j
    ]
    return {
        "count": sum(counts),
        "accuracy": sum(right) / sum(counts),
        "accuracy_interval": [0.512, 0.934],
        "mean_recall": float(np.mean([entry["recall"] for entry in classes if entry["count"]])),
        "loss": 0.5,
        "classes": classes,
        "confusions": sorted(confusions, key=lambda confusion: -confusion["count"]),
    }


PETS = make_scores(["cat", "dog", "eel", "fox"], [[8, 2, 0, 0], [1, 3, 1, 0], [0] * 4, [0] * 4])
HISTORY = [
    {"step": 10, "epoch": 0.5, "lr": 1e-3, "train_loss": 2.0, "val_loss": None, "val_accuracy": 0.5},
    {"step": 20, "epoch": 1.0, "lr": 1e-3, "train_loss": float("nan"), "val_loss": 1.5, "val_accuracy": 0.8},
    {"step": 30, "epoch": 1.5, "lr": 0.0, "train_loss": 1.0, "val_loss": float("inf"), "val_accuracy": 0.7},
]


def report(**changes):
    empty = {name: [] for name in ("notes", "history", "mistakes", "inputs", "augmented")}
    defaults = {"title": "pets", "facts": {}, "best_step": 20, "scores": {"val": PETS}, "train_counts": {}}
    scores = (given := empty | defaults | changes)["scores"]
    wrong = sum(confusion["count"] for confusion in scores.get("test", scores["val"])["confusions"])
    return classification_report(verdict=Verdict([], []), wrong=wrong, **given)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


AWKWARD = '"><script>$x$ {{ 7 }} &amp; 傷 خدش'
ROADS = {
    "count": 2,
    "elements": 2000,
    "miou": 0.625,
    "accuracy": 0.8,
    "mean_recall": 0.867,
    "loss": 0.5,
    "instance_miou": None,
    "category_miou": None,
    "classes": [
        {"label": "road", "count": 1500, "precision": 1.0, "recall": 0.733, "iou": 0.733},
        {"label": "sky", "count": 0, "precision": None, "recall": None, "iou": None},
        {"label": AWKWARD, "count": 500, "precision": 0.556, "recall": 1.0, "iou": 0.556},
    ],
    "confusions": [{"label": "road", "predicted": AWKWARD, "count": 400}],
}
