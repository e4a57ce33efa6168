"""A saved model of clouds, series or texts, ready to use."""

import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from foveal.config import TrainConfig, from_dict, overlay
from foveal.data.items import Item, Items
from foveal.data.sets.item_set import ItemSet
from foveal.data.text import printable
from foveal.errors import ConfigError
from foveal.runs.console import Console
from foveal.runs.items import saved
from foveal.runs.items.evaluation import select
from foveal.runs.items.explaining import explain
from foveal.runs.items.inputs import read_inputs
from foveal.runs.predictor import ranked, report_unreadable, require_top_k
from foveal.tasks import classify
from foveal.tasks.items import judge, log_probabilities, tally
from foveal.tasks.segment import shares_of

_COLUMN_FLAGS = {
    "target": "target",
    "series_id": "series.id",
    "series_time": "series.time",
    "text_columns": "text.columns",
}


class ItemPredictor:
    """What `foveal.load` returns for clouds, series or texts. `kind` says which, and `task` is classify or segment."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._path, self._saved = path, saved.read(path)
        self.model, self.classes = self._saved.model.to(device), self._saved.classes
        self.kind, self.task = self.model.kind, self.model.task

    def predict(self, inputs: Any, *, top_k: int = 1, skip_unreadable: bool = False) -> list[dict[str, Any]]:
        """Label files and folders; arrays of shape (points, 3 or 6) or (time points, channels); or texts and pairs.

        A text model reads a string as a text, and a `Path` as a file. Each result has `input`, and then `label`,
        `score` and with `top_k` above 1 `top`; or `mask`, with an index into `classes` for each element, and `shares`.
        """
        return [result for _, result in self._predictions(inputs, top_k, skip_unreadable, Console())]

    def evaluate(
        self,
        data: str | os.PathLike[str],
        *,
        split: str | None = None,
        skip_unreadable: bool = False,
        quiet: bool = False,
    ) -> dict[str, Any]:
        """Score labelled data: by default its test split, or else what the model was not trained on."""
        console, each = Console(quiet), self.task == "segment"
        chosen = select(data, self._path, self._saved, split, skip_unreadable, console)
        items = ItemSet(chosen.items, chosen.data, self._saved.coding, chosen.labels, each=each)
        with console.counting("Scoring", len(items)) as advance:
            if each:
                scores: Any = tally(self.model, items, chosen.labels, advance).scores()
            else:
                scores = classify.score(judge(self.model, items, advance), chosen.labels)
        return {"split": chosen.split, "skipped": chosen.data.skipped, "seen_in_training": chosen.seen, **scores}

    def explain(self, source: Any, *, row: int = 1, layer: int | None = None) -> dict[int, Image.Image]:
        """Pictures by layer of what the model looks at, in the `row`-th series or text of `source`.

        -1 is the last layer, and a tree head counts as one. `info["result"]` holds what `predict` gives.
        """
        found = [(data, name, item) for data, names in self._read(source, False, Console()) for name, item in names]
        if not 1 <= row <= len(found):
            raise ConfigError(f"row must be from 1 to {len(found):,}, the number of inputs there; got {row}.")
        data, name, item = found[row - 1]
        items = self._set(data, [item])
        pictures, (result,) = explain(self.model, items, layer), self._results(items, [name], 1, dated=data.dated)
        for picture in pictures.values():
            picture.info["result"] = result
        return pictures

    def _read_with(self, *, day_first: bool | None = None, **columns: Any) -> None:
        """For files whose columns or dates differ from those of training."""
        given = {"table.day_first": day_first} | {_COLUMN_FLAGS[role]: name for role, name in columns.items()}
        changes = {key: value for key, value in given.items() if value is not None}
        self._saved = self._saved._replace(
            settings=from_dict(TrainConfig, overlay(asdict(self._saved.settings), changes))
        )

    def _predictions(
        self, inputs: Any, top_k: int, skip_unreadable: bool, console: Console
    ) -> Iterator[tuple[Item, dict[str, Any]]]:
        """Results as they come, in the order of the inputs."""
        require_top_k(top_k)
        if top_k > 1 and self.task == "segment":
            raise ConfigError("top_k is for one label of the whole input. Leave it out.")
        for data, named in self._read(inputs, skip_unreadable, console):
            names, items = zip(*named, strict=True)
            yield from zip(
                items, self._results(self._set(data, list(items)), list(names), top_k, dated=data.dated), strict=True
            )

    def _read(
        self, inputs: Any, skip_unreadable: bool, console: Console
    ) -> Iterator[tuple[Items, list[tuple[Any, Item]]]]:
        failures: list[str] = []
        count, settings = 0, replace(self._saved.settings, skip_unreadable=skip_unreadable)
        for data, named in read_inputs(inputs, self._saved._replace(settings=settings), console, failures):
            count += len(named)
            for note in self._saved.coding.doubts([item for _, item in named], data.channels):
                console.say(f"Note: {note}")
            yield data, named
        report_unreadable(failures, count + len(failures), skip_unreadable, console, "cloud")

    def _set(self, data: Items, items: list[Item]) -> ItemSet:
        return ItemSet(items, data, self._saved.coding, None, each=self.task == "segment")

    def _results(self, items: ItemSet, names: list[Any], top_k: int, *, dated: bool) -> Iterator[dict[str, Any]]:
        names = [printable(name) if isinstance(name, str) else name for name in names]
        if not items.each:
            logs = dict(log_probabilities(self.model, items))
            yield from ranked(names, torch.stack([logs[i] for i in range(len(items))]).exp(), self.classes, top_k)
            return
        masks = {index: logs.argmax(1).numpy().astype(np.int16) for index, logs in log_probabilities(self.model, items)}
        for index, name in enumerate(names):
            mask, times = items.in_file_order(index, masks[index], -1), items.items[index].times
            if times is not None and dated:
                times = (times * 1e6).round().astype("datetime64[us]")
            timed = {} if times is None else {"times": times}
            yield {"input": name, "mask": mask, **timed, "shares": shares_of(mask, self.classes)}
