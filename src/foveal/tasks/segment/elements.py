"""A label for each point of a cloud, or each time point of a series."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from foveal.console import Console
from foveal.data import splits
from foveal.data.dataset import Dataset
from foveal.data.evaluation import Evaluation
from foveal.data.job import TrainingJob
from foveal.data.modalities import Modality
from foveal.data.modalities.items.item_set import ItemSet, Padded
from foveal.errors import ConfigError
from foveal.parallel import world
from foveal.report.colours import as_rgb, distinct_colours
from foveal.tasks.base import from_one
from foveal.tasks.output import File, Predictions, Result, csv_file, picture_file
from foveal.tasks.probing import evenly
from foveal.tasks.retrieval import retrieval_losses
from foveal.tasks.segment import metrics
from foveal.tasks.segment.base import AUGMENTED, MAX_PROBED, BaseSegmentation, draw_elements
from foveal.text import tabbed


class ElementSegmentation(BaseSegmentation):
    @classmethod
    def split(cls, job: TrainingJob, data: Dataset, modality: Any) -> Dataset:
        splits.require_training(data, modality.noun)
        splits.require_two_classes(data, _counts(data, "train"))
        data = super().split(job, data, modality)
        return data.noting(*splits.notes_on_classes({x: _counts(data, x) for x in data.splits}, modality.unit))

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Self:
        counts, labels = _counts(data, "train"), list({x: None for split in data.splits for x in _counts(data, split)})
        start = modality.create(job, data, list(counts), "segment")
        task = cls(start.model, start.modality, list(counts))
        task.counts, task.unit, task.colours = counts, task.modality.unit, distinct_colours(len(labels))
        return task.bind(job, data, {split: task.modality.load(data, split, labels) for split in data.splits})

    def seen(self) -> dict[str, Any]:
        return self.modality.seen(self.data) | {"untrained": self.splits["train"].labels[len(self.classes) :]}

    def sample_features(self, headless: Any) -> list[tuple[Tensor, Tensor]]:
        train, found = self.splits["train"], {}
        part, count = evenly(len(train), MAX_PROBED)
        drawn = {i: draw_elements(torch.from_numpy(train.targets[i]), count, i) for i in range(len(train))[part]}
        distinct = {index: places.unique() for index, places in drawn.items()}
        for index, features in train.element_logits(headless, part, distinct):
            rows = torch.searchsorted(distinct[index], drawn[index])
            found[index] = features[rows], torch.from_numpy(train.targets[index])[drawn[index]].long()
        return [found[index] for index in sorted(found)]

    def loss(self, model: nn.Module, batch: Padded, progress: float) -> dict[str, Tensor]:
        targets, policy, overlap = batch.targets, self.config.policy, self.config.segment.overlap
        if self.config.segment.head != "tree":
            return metrics.losses(model(*batch.args), targets, overlap)
        answers = model(*batch.args, sampling={"full": policy.full_weight > 0, "gumbel": policy.gumbel})
        terms = retrieval_losses(
            answers,
            lambda out: metrics.cross_entropy(out, targets),
            policy,
            lambda out: out.argmax(2) == targets,
            targets >= 0,
        )
        return terms | ({"overlap": overlap * metrics.soft_iou_loss(answers.out, targets)} if overlap else {})

    def confusion_matrix(self, model: Any, inputs: ItemSet, advance: Callable[[], None]) -> metrics.ConfusionMatrix:
        matrix = metrics.ConfusionMatrix(inputs.labels)
        for index, logits in inputs.element_logits(model, world.current().part(len(inputs))):
            targets, category = torch.from_numpy(inputs.targets[index]), inputs.records[index].label or None
            matrix.add(index, logits.argmax(1), targets, None if inputs.coding.overlap else category)
            matrix.add_loss(logits, targets)
            advance()
        return matrix

    def draw(self, inputs: ItemSet, index: int) -> tuple[Any, Any, Any]:
        ((_, logits),) = inputs.element_logits(self.model, slice(index, index + 1))
        labels = inputs.targets[index], logits.argmax(1).numpy()
        truth, predicted = (self.modality.picture(inputs.coded[index], x, self.colours) for x in labels)
        return None, truth, predicted

    def draw_augmented(self) -> list[Any]:
        owners = self.batches.owners
        examples = owners[np.linspace(0, len(owners) - 1, min(AUGMENTED, len(owners))).astype(int)].tolist()
        return self.modality.draw_augmented(self.batches, examples, self.colours)

    def predict(self, inputs: Any, *, top_k: int = 1, skip_unreadable: bool = False) -> Iterator[dict[str, Any]]:
        """Label the elements of files, folders, or arrays of shape (points, 3 or 6) or (time points, channels).

        Each result has `input`, `mask` (an index into `classes` for each element), `shares`, and a series' `times`.
        """
        if from_one(top_k, "top_k") > 1:
            raise ConfigError("top_k is for one label of the whole input. Leave it out.")
        return (result for _, result in self.labelled(inputs, skip_unreadable))

    def labelled(self, inputs: Any, skip_unreadable: bool) -> Iterator[tuple[Any, dict[str, Any]]]:
        for names, part in self.modality.read_inputs(inputs, skip_unreadable, Console()):
            yield from zip((record.input for record in part.records), self.answers(names, part), strict=True)

    def answers(self, names: Sequence[Any], inputs: ItemSet) -> Iterator[dict[str, Any]]:
        masks = {i: self.finite(x).argmax(1).numpy().astype(np.int16) for i, x in inputs.element_logits(self.model)}
        for index, name in enumerate(names):
            mask, times = inputs.in_file_order(index, masks[index], -1), inputs.records[index].input.times
            if times is not None and inputs.meta.dated:
                times = (times * 1e6).round().astype("datetime64[us]")
            timed = {} if times is None else {"times": times}
            yield {"input": name, "mask": mask, **timed, "shares": metrics.class_fractions(mask, self.classes)}

    def predictions(self, inputs: Any, skip_unreadable: bool = False, **options: Any) -> Predictions:
        if "top_k" in options:
            raise ConfigError("--top-k is for one label of the whole input. Leave it out.")
        labelled = self.labelled(inputs, skip_unreadable)
        if self.modality.name == "clouds":
            return self.mask_files(self._with_cloud(*pair) for pair in labelled)
        return Predictions((self._with_names(result) for _, result in labelled), _stretches, _time_points, "series")

    def _with_cloud(self, item: Any, result: dict[str, Any]) -> dict[str, Any]:
        from foveal.data.io.clouds.scans import with_classes
        from foveal.data.layouts.clouds import write_labelled_ply
        from foveal.report.clouds import cloud_picture
        from foveal.report.masks import with_legend

        points, labels, colours = item.values[:, :3], result["mask"], distinct_colours(len(self.classes))
        path, codes = item.path or Path(), self._codes()
        if path.suffix.lower() in (".las", ".laz") and codes.max() < 256:
            cloud = File(path.suffix.lower(), with_classes(path, codes[labels]))
        else:
            cloud = File(".ply", write_labelled_ply(points, labels, np.asarray(as_rgb([*colours, 0x808080]))[labels]))
        legend = list(result["shares"]), [colours[self.classes.index(name)] for name in result["shares"]]
        picture = with_legend(
            cloud_picture(points, labels, colours, side=640, up=self.modality.preprocessing.up), *legend
        )
        return result | {"mask": cloud, "overlay": File("-overlay.png", picture_file(picture))}

    def _codes(self) -> np.ndarray:
        """The number that each class had in the training files, or else its index."""
        known = {name: code for code, _, name in (x.partition(" ") for x in self.modality.columns.get("codes") or ())}
        codes = [known.get(name, name) for name in self.classes]
        return np.array(codes, int) if all(map(str.isdecimal, codes)) else np.arange(len(codes))

    def _with_names(self, result: dict[str, Any]) -> dict[str, Any]:
        times = result["times"].tolist() if "times" in result else range(len(result["mask"]))
        # A float's repr is exact, and a date has ISO's form.
        shown = [x.isoformat() if isinstance(x, datetime) else int(x) if x % 1 == 0 else x for x in times]
        return result | {"mask": [self.classes[index] for index in result["mask"].tolist()], "times": shown}

    def evaluate(self, evaluation: Evaluation) -> Mapping[str, Any]:
        data = self.select(evaluation)
        inputs = self.modality.load(data, "all", evaluation.labels(self.classes, _counts(data, "all"), data.source))
        return self.score(self.model, inputs, evaluation.job.console).scores


def _counts(data: Dataset, split: str) -> dict[str, int]:
    """Of each class's elements, in the order in which a model keeps its classes."""
    counts = np.zeros(len(data.meta.parts) + 1, int)
    for record in data.splits[split]:
        counts += np.bincount(np.asarray(record.target, int) + 1, minlength=len(counts))
    return {part: int(count) for part, count in zip(data.meta.parts, counts[1:], strict=True) if count}


def _stretches(result: Result) -> str:
    """A line for each stretch of one label, with its first and last times."""
    runs = (list(run) for _, run in groupby(zip(result["times"], result["mask"], strict=True), lambda x: x[1]))
    return "\n".join(tabbed(result["input"], run[0][0], *run[-1]) for run in runs)


def _time_points(results: Sequence[Result]) -> bytes:
    rows = ((x["input"], *pair) for x in results for pair in zip(x["times"], x["mask"], strict=True))
    return csv_file([("input", "time", "label"), *rows])
