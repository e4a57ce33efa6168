"""Out-of-fold predictions, and the labels that they cast doubt on (confident learning; Northcutt et al., 2021)."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from torch import Tensor

from foveal.data.dataset import Record, joined, names_in
from foveal.tasks.classify.decisions import Rule
from foveal.tasks.classify.metrics import Predictions

_LIKELIEST = 10  # Classes whose probabilities a fold hands on, beside the labelled and the predicted ones.


class HeldOut(NamedTuple):
    """What a model that was not trained on an input made of it."""

    record: Record
    fold: int
    predicted: list[str]
    scores: Mapping[str, float]  # A class that is absent has next to none.


def to_json(
    records: Sequence[Record], found: Predictions, classes: Sequence[str], rule: Rule, wanted: list[int]
) -> Any:
    """By the input's digest: its predicted classes, and the scores that matter, among them the `wanted` classes'."""
    truth, named = found.marks(range(found.logs.shape[1]))
    probabilities, rows = rule.probabilities(found.logs), {}
    kept = (truth | named).scatter_(1, found.logs.topk(min(_LIKELIEST, found.logs.shape[1])).indices, True)
    kept[:, wanted] = True
    for record, said, known, own in zip(records, named, kept, probabilities, strict=True):
        rows[record.digest] = [classes[i] for i in _where(said)], {classes[i]: float(own[i]) for i in _where(known)}
    return rows


def gathered(records: Iterable[Record], folds: Sequence[Mapping[str, Any]]) -> list[HeldOut]:
    """Without the inputs that no fold could spare."""
    found: Any = {digest: (number, *row) for number, fold in enumerate(folds, 1) for digest, row in fold.items()}
    return [HeldOut(record, *found[record.digest]) for record in records if record.digest in found]


def doubted(rows: Sequence[HeldOut], *, multi_label: bool) -> dict[int, float]:
    """The rows whose label is probably wrong, each with the lead of its best rival, the greatest first.

    A rival counts if it is likelier than not, and about as likely as it is for the inputs that do have its label. With
    several labels, a class may also be wrongly present.
    """
    labels = [names_in(row.record.label) if multi_label else [row.record.label] for row in rows]
    known = defaultdict(list)
    for row, own in zip(rows, labels, strict=True):
        for name in own:
            known[name].append(row.scores.get(name, 0.0))
    usual = {name: max(0.5, 0.9 * fmean(scores)) for name, scores in known.items()}

    def lead(scores: Mapping[str, float], own: Collection[str]) -> float:
        rivals = [x for name, x in scores.items() if name not in own and x >= usual.get(name, 1)]
        stated = [scores.get(name, 0.0) for name in own]
        if multi_label:
            absent = [1 - x for name, x in zip(own, stated, strict=True) if x < 0.1 and usual[name] > 0.5]
            return max((2 * x - 1 for x in (*rivals, *absent) if x > 0.8), default=0)
        return max(rivals, default=0) - stated[0]

    leads = {index: lead(row.scores, own) for index, (row, own) in enumerate(zip(rows, labels, strict=True))}
    return dict(sorted(((index, x) for index, x in leads.items() if x > 0), key=lambda pair: -pair[1]))


def as_table(rows: Sequence[HeldOut], names: Sequence[str], doubts: Collection[int], multi_label: bool) -> list[Any]:
    """With a header, and the doubted rows first. Of several labels, a score is the least."""

    def cells(index: int) -> tuple[Any, ...]:
        record, fold, predicted, scores = rows[index]
        own = names_in(record.label) if multi_label else [record.label]
        least = (round(min(scores.get(name, 0.0) for name in x), 6) if x else "" for x in (predicted, own))
        said = joined(predicted) if multi_label else predicted[0]
        likelier = _likelier(scores, multi_label) if index in doubts else ""
        return names[index], record.label, said, *least, index in doubts, likelier, fold

    header = "input", "label", "predicted", "score", "label_score", "probably_wrong", "likelier", "fold"
    return [header, *map(cells, dict.fromkeys([*doubts, *sorted(range(len(rows)), key=names.__getitem__)]))]


def _likelier(scores: Mapping[str, float], multi_label: bool) -> str:
    return joined(name for name, x in scores.items() if x > 0.5) if multi_label else max(scores, key=scores.__getitem__)


def _where(marks: Tensor) -> list[int]:
    return marks.nonzero()[:, 0].tolist()
