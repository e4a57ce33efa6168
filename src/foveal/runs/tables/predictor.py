"""A saved model of a table, ready to use."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from foveal.config import checked
from foveal.data.io.tables import Table, read_table
from foveal.data.modalities.tables.measurements import left_out, named_splits
from foveal.data.modalities.tables.points import Columns, Rows
from foveal.engine.evaluation import Evaluation
from foveal.engine.predictor import Predictor, evaluates
from foveal.errors import ConfigError, DatasetError
from foveal.nn.fingerprints import fingerprint
from foveal.runs.tables import saved
from foveal.tasks.regress import Estimates, Estimator, score
from foveal.text import counted, format_names

_MARGIN = 0.1  # Of the measurements' extent along an axis.


class TablePredictor(Predictor):
    """What `foveal.load` returns for a table's model. A table is a path, a pandas DataFrame or a dict of columns.

    Each method takes `context`, a table of measurements to answer from in place of the saved ones, and `day_first`,
    for dates such as 01/02/2024.
    """

    task, kind = "regress", "table"

    def __init__(self, path: Path, device: torch.device) -> None:
        found = saved.read(path)
        super().__init__(path, found.model.to(device))
        self._columns, self._context, self._trained = found.columns, found.context, found.trained
        self._built: tuple[str | None, Estimator] | None = None

    @evaluates
    def predict(self, inputs: Any, *, context: Any = None, day_first: bool | None = None) -> list[dict[str, Any]]:
        """For each row, `input` (its file and line, or its index), and the `mean` and `std` of the target there.

        Both are None for a row with an empty coordinate.
        """
        paths = inputs if isinstance(inputs, list | tuple) else [inputs]
        if all(isinstance(path, str | os.PathLike) for path in paths):
            return [result for _, results in self._answered(paths, context, day_first) for result in results]
        inputs = _as_columns(inputs)
        table, estimates = self._estimates(inputs, self._estimator(context, day_first), day_first)
        # The reader leaves out empty rows, but the caller will line the results up with its own.
        both = np.full((2, len(next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs)), np.nan)
        both[:, np.array(table.lines) - 1] = estimates
        return [_answer(index, *pair) for index, pair in enumerate(both.T.tolist())]

    @evaluates
    def evaluate(  # type: ignore[override]
        self,
        data: Any,
        *,
        split: str | None = None,
        context: Any = None,
        day_first: bool | None = None,
        quiet: bool = False,
    ) -> dict[str, Any]:
        """Score rows whose target is known: by default the test split, or else those that were not trained on."""
        evaluation = Evaluation(self._path, split, quiet=quiet)
        split = evaluation.asked
        table, rows = self._measurements(data, day_first, quiet)
        known = self._context if context is None else self._usable(context, day_first)
        place = self._columns.find(rows, known)
        seen, named = place >= 0, named_splits(table)
        held_out = place >= (self._trained if context is None else len(known.values))
        members = {"all": rows.complete, "train": seen & ~held_out, "val": held_out}
        members["test"] = rows.complete & (~seen if named is None else named == "test")
        if split is None:
            own = 10 * seen.sum() > rows.complete.sum() or named is not None  # A few may match by chance.
            split = next((name for name in ("test", "val") if own and members[name].any()), "all")
        if not (chosen := members[split]).any():
            raise DatasetError(f"{table.name} has no rows in the split {split!r}. Choose another --split.")

        if split == "val":
            estimator = Estimator(self.model, self._columns, known.take(np.arange(self._trained)))
        else:
            estimator = self._own if context is None else Estimator(self.model, self._columns, known)
        if (leaked := int((seen & chosen).sum()) if split != "val" else 0) and not quiet:
            _note(f"{counted(leaked, 'row')} of those scored are in the context too, and see their own target.")
        evaluation.split, evaluation.skipped, evaluation.seen = split, int((~rows.complete).sum()), leaked
        return self._result(evaluation, score(estimator(rows.take(chosen)), rows.values[chosen]))

    @evaluates
    def explain(self, query: Any, *, row: int = 1, context: Any = None, day_first: bool | None = None) -> Image.Image:
        """A picture of the path that one row of a table takes down the first tree, and of what it reads. From 1."""
        from foveal.report.scatter import draw_tree_path
        from foveal.runs.tables.views import walk_of

        table, row = read_table(_as_columns(query), self._columns.inputs), checked(row, int, "row")
        if not 1 <= row <= len(table):
            raise ConfigError(f"{table.name} has {counted(len(table), 'row')} of data, and no row {row}. Count from 1.")
        chosen = self._reading(day_first).read(table, target=False).take(np.array([row - 1]))
        if not chosen.placed[0]:
            raise DatasetError(
                f"{table.name}, line {table.lines[row - 1]} has an empty coordinate. Choose another --row."
            )
        estimator = self._estimator(context, day_first)
        for note in [*table.notes, *self._outside(table.name, table.lines[row - 1 :], chosen, estimator)]:
            _note(note)
        self._finite(np.stack(estimator(chosen)))
        return draw_tree_path(walk_of(estimator, chosen))

    def _answered(
        self, sources: Sequence[Any], context: Any = None, day_first: bool | None = None
    ) -> list[tuple[Table, list[dict[str, Any]]]]:
        """Each table with the results for its rows."""
        estimator, answered = self._estimator(context, day_first), []
        for table, estimates in (self._estimates(source, estimator, day_first) for source in sources):
            rows = zip(table.lines, *(x.tolist() for x in estimates), strict=True)
            answered.append((table, [_answer(f"{table.name}:{line}", mean, std) for line, mean, std in rows]))
        return answered

    @property
    def _own(self) -> Estimator:
        """On the saved context. It is built once for each state of the weights."""
        weights, built = fingerprint(self.model), self._built
        if built is None or built[0] != weights or built[1].model is not self.model:
            built = self._built = weights, Estimator(self.model, self._columns, self._context)
        return built[1]

    def _estimator(self, context: Any, day_first: bool | None) -> Estimator:
        return self._own if context is None else Estimator(self.model, self._columns, self._usable(context, day_first))

    def _reading(self, day_first: bool | None) -> Columns:
        return (
            self._columns
            if day_first is None
            else replace(self._columns, day_first=checked(day_first, bool, "day_first"))
        )

    def _measurements(self, source: Any, day_first: bool | None, quiet: bool = False) -> tuple[Table, Rows]:
        table = read_table(source, [self._columns.target.name, *self._columns.inputs])
        rows = self._reading(day_first).read(table)
        if not rows.complete.any():
            raise DatasetError(
                f"No row of {table.name} has every coordinate and {self._columns.target.name!r}. Fill some in."
            )
        for note in [] if quiet else [*table.notes, *left_out(table, rows, self._columns), *self._strangers(table)]:
            _note(note)
        return table, rows

    def _usable(self, source: Any, day_first: bool | None) -> Rows:
        rows = self._measurements(source, day_first)[1]
        return rows.take(rows.complete)

    def _estimates(self, source: Any, estimator: Estimator, day_first: bool | None) -> tuple[Table, Estimates]:
        table = read_table(source, self._columns.inputs)
        rows, notes = self._reading(day_first).read(table, target=False), [*table.notes, *self._strangers(table)]
        if lines := [table.lines[index] for index in np.flatnonzero(~rows.placed)]:
            notes.append(
                f"No prediction for {counted(len(lines), 'row')} of {table.name} with an empty coordinate: "
                f"line {format_names(lines)}."
            )
        notes += self._outside(table.name, table.lines, rows, estimator)
        for note in notes:
            _note(note)
        estimates = estimator(rows)
        self._finite(np.stack(estimates)[:, rows.placed])
        return table, estimates

    def _outside(self, name: str, lines: Sequence[int], rows: Rows, estimator: Estimator) -> list[str]:
        outside = [lines[index] for index in np.flatnonzero(estimator.beyond(rows) > _MARGIN).tolist()]
        advice = "well outside the measurements, where the mean and the deviation are guesses. Check the units."
        return [f"{name}, line {format_names(outside)}: {advice}"] if outside else []

    def _strangers(self, table: Table) -> list[str]:
        notes = []
        for column in self._columns.features:
            if column.kind == "text" and (new := sorted(set(table.texts(column.name)) - {"", *column.categories})):
                notes.append(
                    f"{table.name}, column {column.name!r}: the model does not know {format_names(map(repr, new))}, "
                    "which count as empty."
                )
        return notes


def _as_columns(source: Any) -> Any:
    """A dict of single values is one row, and a list of such dicts is several."""
    if isinstance(source, list | tuple) and source and all(isinstance(row, Mapping) for row in source):
        return {name: [row.get(name) for row in source] for name in {name: None for row in source for name in row}}
    if isinstance(source, Mapping) and all(isinstance(x, str) or not isinstance(x, Iterable) for x in source.values()):
        return {name: [cell] for name, cell in source.items()}
    return source


def _answer(name: object, mean: float, std: float) -> dict[str, Any]:
    return {"input": name, **({"mean": mean, "std": std} if mean == mean else {"mean": None, "std": None})}


def _note(text: str) -> None:
    warnings.warn(text, stacklevel=5)
