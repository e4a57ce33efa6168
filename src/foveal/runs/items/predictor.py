"""A saved model of clouds, series or texts, ready to use."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from foveal.config import TrainConfig, checked, from_dict, overlay
from foveal.console import Console
from foveal.data.items import Item, Items
from foveal.data.modalities.items.item_set import ItemSet
from foveal.engine.evaluation import Evaluation
from foveal.engine.predictor import Predictor, evaluates, from_one
from foveal.errors import ConfigError
from foveal.runs.items import saved
from foveal.runs.items.inputs import Named, read_inputs
from foveal.tasks.items import log_probabilities
from foveal.tasks.segment import shares_of
from foveal.text import printable

_COLUMN_FLAGS = {
    "target": "target",
    "series_id": "series.id",
    "series_time": "series.time",
    "text_columns": "text.columns",
}


class ItemPredictor(Predictor):
    """What `foveal.load` returns for clouds, series or texts. `kind` says which, and `task` is classify or segment."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._saved = saved.read(path)
        super().__init__(path, self._saved.model.to(device), self._saved.classes)
        self.kind, self.task = self.model.kind, self.model.task

    @evaluates
    def predict(self, inputs: Any, *, top_k: int = 1, skip_unreadable: bool = False) -> list[dict[str, Any]]:
        """Label files and folders; arrays of shape (points, 3 or 6) or (time points, channels); or texts and pairs.

        A text model reads a string as a text, and a `Path` as a file. Each result has `input`, and then `label`,
        `score` and with `top_k` above 1 `top`; or `mask`, with an index into `classes` for each element, and `shares`.
        """
        return [result for _, result in self._predictions(inputs, top_k, skip_unreadable, Console())]

    @evaluates
    def explain(self, source: Any, *, row: int = 1, layer: int | None = None) -> dict[int, Image.Image]:
        """Pictures by layer of what the model looks at, in the `row`-th series or text of `source`.

        -1 is the last layer, and a tree head counts as one. `info["result"]` holds what `predict` gives.
        """
        from foveal.runs.items.explaining import explain

        data, name, item = self._at(source, checked(row, int, "row"))
        items = self._set(data, [item])
        (result,) = self._results(items, [name], 1, dated=data.dated)
        pictures = explain(self.model, items, layer, self._finite)
        for picture in pictures.values():
            picture.info["result"] = result
        return pictures

    def _at(self, source: Any, row: int) -> tuple[Items, Any, Item]:
        count = 0
        for data, named in self._read(source, False, Console()):
            if 0 < row - count <= len(named):
                return data, *named[row - count - 1]
            count += len(named)
        raise ConfigError(f"row must be from 1 to {count:,}, the number of inputs there; got {row}.")

    def _scores(self, data: str, evaluation: Evaluation) -> Mapping[str, Any]:
        from foveal.runs.items.evaluation import scores_of

        return scores_of(self._saved, data, evaluation)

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
        top_k = from_one(top_k, "top_k")
        if top_k > 1 and self.task == "segment":
            raise ConfigError("top_k is for one label of the whole input. Leave it out.")
        for data, named in self._read(inputs, skip_unreadable, console):
            names, items = zip(*named, strict=True)
            yield from zip(
                items, self._results(self._set(data, list(items)), list(names), top_k, dated=data.dated), strict=True
            )

    def _read(self, inputs: Any, skip_unreadable: bool, console: Console) -> Iterator[tuple[Items, Named]]:
        settings = replace(self._saved.settings, skip_unreadable=skip_unreadable)
        return read_inputs(inputs, self._saved._replace(settings=settings), console)

    def _set(self, data: Items, items: list[Item]) -> ItemSet:
        return ItemSet(items, data, self._saved.coding, None, each=self.task == "segment")

    def _results(self, items: ItemSet, names: list[Any], top_k: int, *, dated: bool) -> Iterator[dict[str, Any]]:
        names = [printable(name) if isinstance(name, str) else name for name in names]
        if not items.each:
            logs = dict(log_probabilities(self.model, items))
            yield from self._ranked(names, torch.stack([logs[i] for i in range(len(items))]).exp(), self.classes, top_k)
            return
        masks = {
            index: self._finite(logs).argmax(1).numpy().astype(np.int16)
            for index, logs in log_probabilities(self.model, items)
        }
        for index, name in enumerate(names):
            mask, times = items.in_file_order(index, masks[index], -1), items.items[index].times
            if times is not None and dated:
                times = (times * 1e6).round().astype("datetime64[us]")
            timed = {} if times is None else {"times": times}
            yield {"input": name, "mask": mask, **timed, "shares": shares_of(mask, self.classes)}
