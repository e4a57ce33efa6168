"""A trained classifier on any modality: its answers, its scores, and how the command line shows them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import torch
from torch import Tensor

from foveal.config import checked, from_dict, unknown_name
from foveal.console import Console
from foveal.data import label_sets
from foveal.data.dataset import NO_LABELS, Dataset, names_in
from foveal.data.evaluation import Evaluation
from foveal.data.modalities import InputSet, Modality
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.last_layer import WithFeatures, last_layer
from foveal.parallel import world
from foveal.registry import LAYOUTS
from foveal.storage.restoring import SavedFolder
from foveal.tasks.base import Metric, Outcome, from_one
from foveal.tasks.classify import metrics
from foveal.tasks.classify.decisions import Rule, threshold_in_words
from foveal.tasks.classify.familiarity import Familiarity
from foveal.tasks.output import ClassTable, Predictions, Result, result_line, results_csv
from foveal.tasks.probing import ProbedTask
from foveal.text import counted, format_names, one_line, percent, printable

MEAN_RECALL, MEAN_AP = Metric("mean_recall", "mean recall", ".1%"), Metric("ap", "mean average precision", ".1%")
_MOST_LOGITS = 2**27  # Of one split. Beyond this they are not kept, and there is no AUC.


class Classifying(ProbedTask):
    name = annotations = head = "classify"
    metric = MEAN_RECALL
    compared = Metric("accuracy", "accuracy", ".1%"), metric
    explains_label = True

    rule = Rule()
    familiarity: Familiarity | None = None

    def follow(self, rule: Rule) -> None:
        self.rule = rule
        vars(self)["metric"] = MEAN_AP if rule.multi_label else MEAN_RECALL

    @property
    def softmax(self) -> bool:  # type: ignore[override]
        return not self.rule.multi_label

    def last_layer(self) -> tuple[str, Any] | None:
        return last_layer(self.model, len(self.classes))

    def describe(self, model: Any) -> dict[str, Any]:
        rule = {"decisions": asdict(self.rule)} if self.rule != Rule() else {}
        return super().describe(model) | rule | ({"familiarity": self.familiarity.packed()} if self.familiarity else {})

    def export_facts(self) -> dict[str, Any]:
        return {"decisions": asdict(self.rule) | {"rule": self.rule.in_words()}} if self.rule != Rule() else {}

    @classmethod
    def restore(cls, saved: SavedFolder, modality: type[Modality], **options: Any) -> Self:
        task = super().restore(saved, modality, **options)
        task.follow(saved_rule(saved, len(task.classes)))
        with saved.reading():
            if packed := checked(saved.config.get("familiarity"), str | None, "familiarity"):
                task.familiarity = Familiarity.unpacked(packed)
        if found := task.last_layer():  # For `foveal.save`. A new head starts without it.
            found[1].decisions = task.rule, task.familiarity, found[1].weight.detach().clone()
        return task

    @classmethod
    def from_model(cls, model: Any, modality: type[Modality], classes: Sequence[str] | None, image_size: Any) -> Self:
        """A loaded model keeps its thresholds and its familiarity, unless it has been trained since."""
        task = super().from_model(model, modality, classes, image_size)
        if (found := task.last_layer()) and hasattr(found[1], "decisions"):
            rule, familiarity, weight = found[1].decisions
            is_same = torch.equal(weight.to(found[1].weight), found[1].weight)
            task.follow(rule if is_same else Rule(rule.multi_label))
            task.familiarity = familiarity if is_same else None
        return task

    def truth(self, inputs: InputSet) -> Tensor:
        """Each input's class, or with several labels a mark for each class."""
        return marks_of(inputs.labels, self.classes)[inputs.targets] if self.rule.multi_label else inputs.targets

    def scored_labels(self, inputs: InputSet) -> Sequence[str]:
        return self.classes if self.rule.multi_label else inputs.labels

    def predictions_on(self, model: Any, inputs: InputSet, console: Console) -> metrics.Predictions:
        part, parts = world.current().part(len(inputs)), []
        whole = len(inputs) * len(self.classes) <= _MOST_LOGITS
        with console.counting("Scoring", len(inputs)) as advance:
            truth = self.truth(inputs)[part]
            for logits in inputs.logits(model, part, advance):
                parts.append(metrics.predictions_of(logits, truth[: len(logits)], self.rule, whole=whole))
                truth = truth[len(logits) :]
        return metrics.gathered(parts)

    def score(self, model: Any, inputs: InputSet, console: Console) -> Outcome:
        found = self.predictions_on(model, inputs, console)
        return Outcome(metrics.score(found, self.scored_labels(inputs), self.rule), found)

    def read(
        self, inputs: Any, part: slice = slice(None), advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[Tensor]:
        """Each input's logits, followed by any features that tell whether it is familiar."""
        found = self.last_layer()
        return inputs.logits(WithFeatures(self.model, found[0]) if found else self.model, part, advance)

    def predict(self, inputs: Any, *, top_k: int = 1, skip_unreadable: bool = False) -> Iterator[dict[str, Any]]:
        """Label files, folders, or inputs in memory: Pillow images, NumPy arrays, or texts and pairs of them.

        Each result has `input` (the path, or the place in `inputs`), `label`, its probability `score`, and whether the
        input is `familiar`. If an input can have several, they are `labels`, with their `scores`. With `top_k` above 1,
        `top` lists that many labels and scores. A text model reads a string as a text, and a `Path` as a file.
        """
        self._require_head()
        top_k = from_one(top_k, "top_k")
        for names, part in self.modality.read_inputs(inputs, skip_unreadable, Console()):
            yield from self.answers(names, part, top_k)

    def answers(self, names: Sequence[Any], inputs: InputSet, top_k: int = 1) -> list[dict[str, Any]]:
        rows = self.read(inputs) if self.familiarity else inputs.logits(self.model)
        logits, features = torch.cat(list(rows)).tensor_split([len(self.classes)], 1)
        return self.answers_from(names, logits, features, top_k)

    def answers_from(self, names: Sequence[Any], logits: Tensor, features: Tensor, top_k: int) -> list[dict[str, Any]]:
        probabilities, decided = self.finite(self.rule.probabilities(logits)), self.rule.decide(logits)
        is_named = decided if self.rule.multi_label else decided[:, None] == torch.arange(len(self.classes))
        most = min(len(self.classes), max(top_k, int(is_named.sum(1).max())))
        order, results = (probabilities.double() + is_named).topk(most).indices, []
        rows = zip(
            names, order.tolist(), probabilities.gather(1, order).tolist(), is_named.sum(1).tolist(), strict=True
        )
        for name, indices, values, count in rows:
            top = [{"label": self.classes[i], "score": round(x, 6)} for i, x in zip(indices, values, strict=True)]
            results.append({"input": name, **top[0], **({"top": top[:top_k]} if top_k > 1 else {})})
            if self.rule.multi_label:
                results[-1] |= {f"{key}s": [x[key] for x in top[:count]] for key in ("label", "score")}
        if self.familiarity and features.shape[1:] == self.familiarity.mean.shape:
            return [x | {"familiar": y} for x, y in zip(results, self.familiarity(features).tolist(), strict=True)]
        return results

    def predictions(self, inputs: Any, **options: Any) -> Predictions:
        def results() -> Iterator[Result]:
            count, strange = 0, []
            for count, result in enumerate(self.predict(inputs, **options), 1):  # noqa: B007
                name = result["input"]
                strange += [f"number {name + 1}" if isinstance(name, int) else one_line(name)] * (
                    result.get("familiar") is False
                )
                yield result
            if strange:
                Console().say(
                    f"Warning: Do not trust the label of what is unlike the training data: {len(strange):,} of "
                    f"{counted(count, self.modality.noun)}, {format_names(strange)}. --json and --out mark each."
                )

        def line(result: Result) -> str:
            return result_line({key: x for key, x in self.flat(result).items() if key != "familiar"})

        return Predictions(results(), line, lambda done: results_csv(list(map(self.flat, done))))

    def flat(self, result: Result) -> dict[str, Any]:
        """For a line or a row. Several labels take the place of the one."""
        if "labels" not in result:
            return dict(result)
        both = {
            "labels": ";".join(result["labels"]) or NO_LABELS,
            "scores": ";".join(f"{x:.3f}" for x in result["scores"]),
        }
        rest = {key: x for key, x in result.items() if key not in ("label", "score", *both)}
        return {"input": result["input"]} | both | rest

    def explain(
        self, *source: Any, label: str | None = None, layer: int | None = None, attention: bool = False, **options: Any
    ) -> Any:
        """One map of the evidence for the predicted class, or for `label`, under the key "evidence".

        With `attention` or a `layer`, pictures by layer of what the model attends to. -1 is the last layer.
        """
        is_usual = layer is None and not checked(attention, bool, "attention") and self.classes and self._pools
        if is_usual and (picture := self.modality.evidence(self, *source, label=label, **options)):
            return {"evidence": picture}
        if label is not None:
            raise ConfigError("A map of attention is the same for every class. Leave out --label.")
        return self.modality.explain(self, *source, **options | ({} if layer is None else {"layer": layer}))

    def to_explain(self, answer: Callable[[int], dict[str, Any]], label: str | None) -> tuple[Any, int, str]:
        """What `predict` gives, the class whose evidence is wanted, and its name and score. `answer` takes `top_k`."""
        if label is not None and checked(label, str, "label") not in self.classes:
            raise ConfigError(f"--label: {unknown_name('class', label, self.classes)}")
        top = (result := answer(max(2, len(self.classes)))).pop("top")
        name, score = next(x.values() for x in top if label in (None, x["label"]))
        is_named = name in result.get("labels", [result["label"]])
        return result, self.classes.index(name), f"{name} ({score:.2f}{'' if is_named else ', not predicted'})"

    def evaluate(self, evaluation: Evaluation) -> Mapping[str, Any]:
        data, labels = self.labelled(evaluation)
        return self.score(self.model, self.modality.load(data, "all", labels), evaluation.job.console).scores

    def labelled(self, evaluation: Evaluation) -> tuple[Dataset, list[str]]:
        """What is to be scored, and all its labels."""
        self._require_head()
        job, several = evaluation.job, self.rule.multi_label
        evaluation.job = job = replace(job, config=replace(job.config, multi_label=several))
        try:
            if not several:
                data = self.select(evaluation)
                return data, evaluation.labels(self.classes, data.classes, data.source)
            known = evaluation.labels(self.classes, (), job.source)
            data = self.select(evaluation, label_sets.as_sets(self.layout(evaluation).read(job), known))
            evaluation.labels(self.classes, data.class_counts("all"), data.source)
            return data, data.classes
        except DatasetError as error:
            if self.modality.name != "images" or not LAYOUTS["captions"].detect(job.source):
                raise
            raise DatasetError(
                f"{printable(job.source)} holds captions, and {self.origin} is a classifier. Give it labelled images."
            ) from error

    @classmethod
    def metric_of(cls, scores: Mapping[str, Any]) -> Metric:
        return MEAN_AP if "f1" in scores else MEAN_RECALL

    @classmethod
    def format_scores(cls, scores: Mapping[str, Any]) -> str:
        low, high = scores["accuracy_interval"]
        accuracy = f"{scores['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}, n = {scores['count']:,})"
        first = f"accuracy: {accuracy}; mean recall {scores['mean_recall']:.1%}"
        if "f1" in scores:
            first = f"mean average precision: {percent(scores['ap'])}; mean F1 {scores['f1']:.1%}; all labels right"
            first = f"{first} in {accuracy}"
        names = {"auc": "AUC", "ap": "average precision", "ece": "calibration error"}
        others = [f"{name} {scores[key]:.3f}" for key, name in names.items() if scores.get(key) is not None]
        thresholds = (threshold_in_words(x, "input") for x in scores.get("thresholds", ()))
        return "\n  ".join(filter(None, [first, "; ".join(others), *thresholds]))

    @classmethod
    def format_baseline(cls, run: Any, split: str) -> str | None:
        if not run.probe or run.baseline_saved:
            return None
        if "f1" in (scores := run.probe[split]):
            return f"Linear probe:  {percent(scores['ap'])} on the same images; mean F1 {scores['f1']:.1%}"
        return f"Linear probe:  {scores['accuracy']:.1%} on the same images; mean recall {scores['mean_recall']:.1%}"

    @classmethod
    def class_table(cls, scores: Mapping[str, Any]) -> ClassTable:
        met = (x for x in scores["classes"] if x["count"] or x["precision"] is not None)
        rows = ((x["label"], f"{x['count']:,}", *map(percent, (x["recall"], x["precision"], x["f1"]))) for x in met)
        return ClassTable(("class", "count", "recall", "precision", "F1"), rows)

    @property
    def _pools(self) -> bool:
        return bool(getattr(self.model, "global_pool", True))

    def _require_head(self) -> None:
        if not self.classes or not self._pools:
            raise ModelError(
                f"{self.origin} has no classifier head. Give it one with `foveal train DATA --init {self.origin}`."
            )


def saved_rule(saved: SavedFolder, num_classes: int) -> Rule:
    with saved.reading():
        (rule := from_dict(Rule, saved.config.get("decisions", {}), "decisions.")).require_classes(num_classes)
    return rule


def marks_of(labels: Sequence[str], classes: Sequence[str]) -> Tensor:
    """Whether each of these sets of labels has each class."""
    index, marks = (
        {name: at for at, name in enumerate(classes)},
        torch.zeros(len(labels), len(classes), dtype=torch.bool),
    )
    pairs = [(row, index[x]) for row, label in enumerate(labels) for x in names_in(label) if x in index]
    marks[*torch.tensor(pairs, dtype=torch.long).view(-1, 2).T] = True
    return marks
