"""What clouds, series and texts share: inputs of any length, coded as arrays and read by a tokenizer and a trunk."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import cycle, groupby, islice
from statistics import median
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal.config import TrainConfig, checked, from_dict, overlay
from foveal.console import Console
from foveal.data.dataset import Dataset, Record, by_content, digest_of, in_split_order
from foveal.data.evaluation import Evaluation
from foveal.data.items import Item, ItemMeta, check_classes
from foveal.data.job import Job, TrainingJob
from foveal.data.modalities import Modality, Start
from foveal.data.modalities.items import start
from foveal.data.modalities.items.batches import ItemBatches
from foveal.data.modalities.items.item_set import Coded, ItemSet, padded
from foveal.data.modalities.layers import captions_of
from foveal.errors import ConfigError, DatasetError
from foveal.models.items.build import build_item_model
from foveal.models.items.heads import TreeHead
from foveal.models.items.model import ItemModel
from foveal.registry import LAYOUTS
from foveal.storage.restoring import SavedFolder
from foveal.text import counted, printable

Named = list[tuple[Any, Item]]  # A file's item goes by its own name, and one in memory by its place in the inputs.
_LONGEST, _USUAL_STEPS = 2**16, 1500
_QUERIES = 32  # Of a tree head, spread over the input.


class NamedItems(NamedTuple):
    """Inputs to predict on that were read alike."""

    named: Named
    meta: ItemMeta = ItemMeta()
    notes: Sequence[str] = ()


class ItemModality(Modality):
    """A record's input is an `Item`, and a data set's `meta` is `ItemMeta`. The layout of its `name` reads files."""

    min_steps = 50  # An epoch of a hundred series has four.
    heads: ClassVar[tuple[str, ...]] = "classify", "segment"
    exporter, saves_settings, variable_length = "exporters.items:graphs", True, True
    unit: ClassVar[str] = "element"
    tokenizer: ClassVar[str]  # clouds, series or text.
    coding: ClassVar[Any]  # The class of the preprocessing.
    recipes: ClassVar[Mapping[str, Mapping[str, Any]]]  # The default settings, for each head that it can have.
    steps: ClassVar[Mapping[str, int]] = {}  # Of a run whose length is left open, if not 1,500.
    tokens: ClassVar[int | None] = None  # A small model's stride brings a typical input to at most about this many.
    roles: ClassVar[Mapping[str, str]] = {}  # The setting that names each of a table's columns.
    at_once: ClassVar[int] = 1024  # Inputs that are coded together, which bounds the memory.

    def __init__(self, preprocessing: Any, config: TrainConfig, columns: Mapping[str, Any]) -> None:
        """`columns` are those that the training data's reader chose. The settings come before them."""
        super().__init__(preprocessing, config)
        self.columns, self.each = dict(columns), config.task == "segment"

    @classmethod
    def configure(cls, job: TrainingJob) -> TrainingJob:
        start.check_names(job, cls.name, cls.tokenizer)
        return job

    @classmethod
    def labelled(cls, data: Dataset, task: str | None, *, fixed: bool = False) -> tuple[Dataset, str]:
        records = data.records
        whole, each = any(x.label for x in records), any(x.target is not None for x in records)
        if task is None and whole and each:
            data = data.noting(cls.on_both_labels(data))
        task = task or ("classify" if whole or not each else "segment")
        if not (each if task == "segment" else whole):
            wanted, other = (cls.unit, "classify") if task == "segment" else (f"whole {cls.noun}", "segment")
            cure = f"Use --task {other}." if whole or each else "Put the files in a folder for each class."
            cure = "The model is scored on those. Give data like its own." if fixed else cure
            raise DatasetError(f"{printable(data.source)} has no label for each {wanted}. {cure}")
        if task == "segment" and not fixed:
            check_classes(printable(data.source), len(data.meta.parts), each=True)

        def usable(record: Record) -> bool:
            return record.target is not None and (record.target >= 0).any() if task == "segment" else bool(record.label)

        if lacking := [record for record in records if not usable(record)]:
            data = data.noting(f"Left out {counted(len(lacking), cls.noun)} with no label, such as {lacking[0].name}.")
        return data.mapped(lambda record: record if usable(record) else None), task

    @classmethod
    def on_both_labels(cls, data: Dataset) -> str:
        """A note on data that has a label for each input and for each element. It is then classified."""
        raise ConfigError(
            f"{printable(data.source)} has a class for each {cls.noun} and a part for each {cls.unit}. "
            "Choose with --task classify or --task segment."
        )

    @classmethod
    def inspect(cls, data: Dataset, job: Job) -> Dataset:
        contents = cls.contents(data.meta)

        def digested(record: Record) -> Record:
            item = cls.decode(record.input)
            arrays = (contents(x) for x in (item.values, item.second) if x is not None)
            return record._replace(input=item, digest=digest_of(b"\xff\0".join(x.tobytes() for x in arrays)))

        return data.mapped(digested)

    @classmethod
    def decode(cls, source: Any) -> Item:
        """A record's input, as its layout gave it. foveal's own layouts must read a file to list it, and give items."""
        return source

    @classmethod
    def contents(cls, meta: ItemMeta) -> Callable[[np.ndarray], np.ndarray]:
        """Brings an item's values to a form that does not depend on the rest of its file."""
        return lambda values: values

    @classmethod
    def fingerprint(cls, data: Dataset, names: Sequence[str]) -> str:
        parts = hashed([*data.meta.parts, ""])

        def row(record: Record) -> tuple[str, ...]:
            each = "" if record.target is None else digest_of(parts[record.target].tobytes())
            return record.digest, record.label or "None", each

        return data.fingerprint(names, row)

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, classes: Sequence[str], head: str) -> Start:
        config, coding, model = start.resume(job, cls) if job.resumed else start.begin(job, cls, data, classes, head)
        modality = cls(coding, config, data.meta.columns)
        if not job.resumed:
            modality.fit(data, model)
        if job.init:
            data.notes.extend(coding.doubts([record.input for record in data.splits["train"]], data.meta.channels))
        return Start(modality, model)

    @classmethod
    def carried_over(cls, coding: Any, meta: ItemMeta, config: TrainConfig) -> Any:
        """The preprocessing of a run that starts from a model with this one."""
        return coding

    @classmethod
    def schedule(cls, items: Sequence[Item], head: str, batch_size: int) -> tuple[int, float]:
        """The default batch size and number of steps for these training items, from the recipe's batch size."""
        return batch_size, cls.steps.get(head, _USUAL_STEPS)

    def fit(self, data: Dataset, model: ItemModel) -> None:
        """Settle what else depends on the training data or on the model."""

    @classmethod
    def restore(cls, saved: SavedFolder, **options: Any) -> tuple[Self, Any]:
        coding, config, columns, model = start.restore(saved, cls)
        modality = cls(coding, config, columns)
        model.origin = modality, saved.names("classes")
        return modality, model

    @classmethod
    def plain(cls, options: Mapping[str, Any]) -> Any:
        """The preprocessing with which inputs reach a model of these options as they are."""
        raise NotImplementedError

    @classmethod
    def from_model(cls, model: ItemModel, image_size: Any) -> tuple[Self, Sequence[str] | None]:
        """With what the model was loaded with, or else with inputs that reach it as they are."""
        if image_size is not None:
            raise ConfigError("image_size is for a model of images. Leave it out.")
        if model.origin:
            return model.origin
        coding = cls.plain(options := model.describe()["options"])
        if any(options[key] != value for key, value in coding.model_options.items()):
            raise ConfigError(
                f"Files would give this model {coding.model_options}, which it does not take. Save its state_dict."
            )
        given = {"task": model.task, "input": {"kind": cls.name}, "text": {"length": options.get("length", 4096)}}
        return cls(coding, from_dict(TrainConfig, given), {"unit": "bytes"} if "vocab_size" in options else {}), None

    def outline(self, model: ItemModel) -> ItemModel:
        with torch.device("meta"):
            return build_item_model(model.describe())

    def prediction_steps(self) -> list[str]:
        """For an export: what `predict` does before and after the model. Backticks mark keys of `preprocessing`."""
        return []

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"columns": self.columns}

    def facts(self, model: Any, train: ItemSet) -> dict[str, str]:
        lengths, options = [coded.length for coded in train.coded], model.describe()["options"]
        least, most = min(lengths), max(lengths)
        span = f"{least:,} to {most:,}, typically {median(lengths):,.0f}" if least < most else f"{most:,}"
        parts = [f"a token for every {model.stride}"] * (model.stride > 1) + [f"{options['head']} head"] * self.each
        parts += [f"{options['grouping']} grouping"] if options.get("grouping", "none") != "none" else []
        thinned = self.most_elements and not self.preprocessing.overlap and most > self.most_elements
        return {
            "Input": f"{self.preprocessing.describe()}; {self.unit}s: {span}",
            "Model": ", ".join(parts),
            "Training": f"{self.most_elements:,} {self.unit}s of each" if thinned else "",
        }

    def results(self, train: ItemSet) -> dict[str, Any]:
        return {"length": int(np.median([coded.length for coded in train.coded]))}

    def reading(self, changes: Mapping[str, Any] = {}) -> TrainConfig:
        """The settings with which files are read as the training data was."""
        settings = asdict(self.config)
        chosen = {key: self.columns.get(role) for role, key in self.roles.items() if not _setting(settings, key)}
        return from_dict(TrainConfig, overlay(overlay(settings, chosen), changes))

    def load(self, data: Dataset, split: str, labels: Sequence[str] | None) -> ItemSet:
        return ItemSet(data.splits[split], data.meta, self.preprocessing, labels, each=self.each)

    def seen(self, data: Dataset) -> dict[str, Any]:
        return data.seen() | {"data": self.fingerprint(data, ("train", "val"))}

    def select(self, data: Dataset, evaluation: Evaluation, task: str | None) -> Dataset:
        data = self.inspect(self.labelled(data, task, fixed=True)[0], evaluation.job)
        evaluation.note(*data.notes)
        same = self.fingerprint(data, ("train", "val")) == evaluation.record.get("data")
        if same and evaluation.asked != "all":
            data = self._split_again(data, evaluation)
        elif evaluation.asked is None and (rest := self.untrained_parts(data, evaluation)):
            return rest
        data = evaluation.select(replace(data, notes=[]), lambda inspected, _: inspected, self.noun)
        if same and evaluation.split == "all" and not evaluation.seen:  # An early record, and series that were cut.
            evaluation.note("The model was trained on most of this data, which flatters it.")
        evaluation.note(*self.preprocessing.doubts([record.input for record in data.records], data.meta.channels))
        return data

    def _split_again(self, data: Dataset, evaluation: Evaluation) -> Dataset:
        """As in training. The record has the split, unless that cut the inputs."""
        job, record = evaluation.job, evaluation.record
        inputs = defaultdict(list)
        for own in by_content(data.splits.get("train", ())):
            inputs[own.digest].append(own)
        if job.legacy or "val" in data.splits or not inputs.keys() >= {*record["train"], *record["val"]}:
            return self.split(data, job)
        unused = {digest: cycle(copies) for digest, copies in inputs.items()}
        parts = {split: [next(unused[digest]) for digest in record[split]] for split in ("train", "val")}
        return replace(data, splits=in_split_order(data.splits | parts))

    def untrained_parts(self, data: Dataset, evaluation: Evaluation) -> Dataset | None:
        """What to score of unsplit data, if the model was trained on only some of an input's elements."""
        return None

    def batches(self, job: TrainingJob, data: Dataset, train: ItemSet, model: Any) -> ItemBatches:
        return ItemBatches(train, self)

    @property
    def most_elements(self) -> int | None:
        """Of one input in a training batch."""
        return self.preprocessing.span

    def sample(self, coded: Coded, target: Any) -> tuple[Coded, Any]:
        """What a training batch holds of one input."""
        return coded, target

    def augment(self, values: Tensor) -> Tensor:
        return values

    def scoring_steps(self, inputs: ItemSet, batches: ItemBatches) -> float:
        """Scoring an element takes about a third as long as training on it."""
        elements = sum(x.part.stop - x.part.start for index in range(len(inputs)) for x in inputs.views(index))
        return elements / 3 / (batches.batch_size * max(1, batches.lengths.mean() * self.config.augment.window))

    def read_inputs(self, inputs: Any, skip_unreadable: bool, console: Console) -> Iterator[tuple[list[Any], Any]]:
        if hasattr(inputs, "columns") or isinstance(inputs, Tensor | dict):
            raise DatasetError(
                f"Give files, NumPy arrays or texts, not a {type(inputs).__name__}. Only predictor.model takes tensors."
            )
        single = (
            isinstance(inputs, str | bytes | os.PathLike) or not isinstance(inputs, Iterable) or self.is_one(inputs)
        )
        job, said = Job(None, self.reading({"skip_unreadable": skip_unreadable}), console, labelled=False), set()
        for named, meta, notes in self.read_sources(enumerate([inputs] if single else inputs), job):
            for note in [*notes, *self.preprocessing.doubts([item for _, item in named], meta.channels)]:
                if note not in said:
                    said.add(note)
                    console.say(f"Note: {note}")
            for at in range(0, len(named), self.at_once):
                names, items = zip(*named[at : at + self.at_once], strict=True)
                found = ItemSet(list(map(Record, items)), meta, self.preprocessing, None, each=self.each)
                yield [printable(name) if isinstance(name, str) else name for name in names], found

    def is_one(self, inputs: Any) -> bool:
        """Whether something iterable is one input, and not several."""
        return isinstance(inputs, np.ndarray) and (
            not inputs.ndim or (inputs.ndim < 3 and inputs.dtype.kind not in "OU")
        )

    def is_path(self, source: Any) -> bool:
        return isinstance(source, str | os.PathLike)

    def read_sources(self, sources: Iterator[tuple[int, Any]], job: Job) -> Iterator[NamedItems]:
        """Runs of items that were read alike, in their order."""
        for is_path, run in groupby(sources, key=lambda pair: self.is_path(pair[1])):
            if is_path:
                yield from (self.read_file(replace(job, source=path)) for _, path in run)
                continue
            # Each is checked and copied as it comes, since an iterator may fill one array again and again.
            taken = ((place, self.checked_input(place, source)) for place, source in run)
            while part := list(islice(taken, self.at_once)):
                yield self.from_memory(part)

    def read_file(self, job: Job) -> NamedItems:
        data = LAYOUTS[self.name].read(job)
        return NamedItems([(record.name, self.decode(record.input)) for record in data.records], data.meta, data.notes)

    def checked_input(self, place: int, source: Any) -> Any:
        raise NotImplementedError

    def from_memory(self, inputs: list[tuple[int, Any]]) -> NamedItems:
        raise NotImplementedError

    def example(self, model: Any, length: int) -> Tensor:
        """As much of one as the model reads at once."""
        options = self.preprocessing.model_options
        length = max(1, min(length, self.preprocessing.span or length, options.get("length", length)))
        if length > _LONGEST:  # Counting keeps every activation.
            warnings.warn(f"The costs are for {_LONGEST:,} elements, not the typical {length:,}.", stacklevel=2)
            length = _LONGEST
        if "vocab_size" in options:
            return torch.zeros(1, *[2] * model.pair, length, dtype=torch.long)
        return torch.rand(1, length, options["in_chans"], generator=torch.Generator())

    def draw(self, inputs: ItemSet, index: int, *, enlarged: bool = False) -> Any:
        return self.picture(inputs.coded[index])

    def draw_augmented(self, batches: ItemBatches, indices: Sequence[int], colours: Sequence[int] = ()) -> list[Any]:
        pictures = []
        for batch in (batches.augmented([index]) for index in indices):
            sample = Coded(batch.values[0].numpy(), batch.times[0].numpy() if batch.times.numel() else None)
            pictures.append(self.picture(sample, batch.targets[0].numpy() if colours else None, colours))
        return pictures

    def picture(self, sample: Coded, labels: np.ndarray | None = None, colours: Sequence[int] = ()) -> Any:
        raise NotImplementedError

    def attention_picture(self, sample: Coded, weights: np.ndarray, caption: str, rows: str) -> Image.Image:
        raise NotImplementedError

    def evidence(self, task: Any, source: Any, *, label: str | None = None, row: int = 1) -> Image.Image:
        """By how strongly each element sways the class."""
        sample, inputs, answer, part = self._explained(task, source, row)
        result, index, words = task.to_explain(answer, label)
        weights = task.finite(task.model.influence(*inputs, label=index)).float().cpu().numpy()
        picture = self.attention_picture(sample, weights, f"What sways the answer {words}{part}", "gradient")
        picture.info["result"] = result
        return picture

    def _explained(self, task: Any, source: Any, row: int) -> tuple[Coded, Any, Any, str]:
        """As much as the model reads at once, its tensors, what gives its result, and its length in words."""
        name, items = self._row(source, checked(row, int, "row"))
        sample, length = items.sample(items.views(0)[0]), items.coded[0].length
        inputs = [x if x is None else x.to(next(task.model.parameters()).device) for x in padded([sample]).args]
        part = f", {sample.length:,} of {length:,} points" if sample.length < length else ""
        return sample, inputs, lambda *top_k: next(iter(task.answers([name], items, *top_k))), part

    @torch.no_grad()
    def explain(self, task: Any, source: Any, *, row: int = 1, layer: int | None = None) -> dict[int, Image.Image]:
        """Pictures by layer of what the model looks at, in the `row`-th input of `source`, as far as it reads at once.

        -1 is the last layer, and a tree head counts as one. `info["result"]` holds what `predict` gives.
        """
        sample, inputs, answer, part = self._explained(task, source, row)
        model, result = task.model, answer()
        if hasattr(model.trunk, "attention_maps"):
            maps = [(weights, "latent") for weights in model.attention_maps(*inputs)]
            if isinstance(model.head, TreeHead):
                chosen = torch.linspace(0, sample.length - 1, min(_QUERIES, sample.length)).long().to(inputs[0].device)
                maps.append((model.head.attention_map(model.trunk(model.tokens(*inputs)).tokens, chosen), "query"))
            captions = {
                i: x + ": the tree head" * (maps[i][1] == "query") for i, x in captions_of(len(maps), layer).items()
            }
        else:
            maps = [(model.influence(*inputs), "gradient")]
            captions = dict.fromkeys(captions_of(1, layer), "the gradient of the answer")
        pictures = {}
        for index, caption in captions.items():
            weights = task.finite(maps[index][0]).float().cpu().numpy()
            pictures[index] = self.attention_picture(sample, weights, caption + part, maps[index][1])
            pictures[index].info["result"] = result
        return pictures

    @classmethod
    def figure_name(cls, source: Any, row: int) -> str:
        return super().figure_name(source, row) + (
            "" if cls.file_per_input and os.path.isfile(source) else f"-row{row}"
        )

    def _row(self, source: Any, row: int) -> tuple[Any, ItemSet]:
        count = 0
        for names, items in self.read_inputs(source, False, Console()):
            if 0 <= (at := row - count - 1) < len(names):
                return names[at], ItemSet(
                    items.records[at : at + 1], items.meta, self.preprocessing, None, each=self.each
                )
            count += len(names)
        raise ConfigError(f"row must be from 1 to {count:,}, the number of inputs there; got {row}.")


def hashed(names: Sequence[str]) -> np.ndarray:
    """A number for each, so that the order in which a reader met them has no part in a digest."""
    return np.array([int(digest_of(printable(name).encode())[:8], 16) for name in names], np.uint32)


def _setting(settings: Mapping[str, Any], key: str) -> Any:
    section, _, name = key.rpartition(".")
    return (settings[section] if section else settings)[name]
