"""What a saved model of a table does: predict, map, score and explain."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from foveal.config import TrainConfig, checked
from foveal.console import Console
from foveal.data.evaluation import Evaluation
from foveal.data.io.tables import read_table
from foveal.data.modalities import Modality
from foveal.data.modalities.tables import saved_columns, saved_rows
from foveal.data.modalities.tables.measurements import trained_earlier
from foveal.data.modalities.tables.points import Rows
from foveal.data.modalities.tables.splitting import named_splits
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.kriging import KRIGING, Kriging
from foveal.models.neighbours import NEIGHBOURS, TableNeighbours
from foveal.models.regressor import SpatialRegressor
from foveal.nn.fingerprints import fingerprint
from foveal.storage import files, folder
from foveal.storage.restoring import SavedFolder
from foveal.tasks.base import Task
from foveal.tasks.output import ClassTable, Predictions
from foveal.tasks.regress import outputs, queries
from foveal.tasks.regress.estimator import Estimator
from foveal.tasks.regress.maps import Map
from foveal.text import counted, figure, tabbed


def model_of(spec: Mapping[str, Any]) -> Any:
    return {KRIGING: Kriging, NEIGHBOURS: TableNeighbours}.get(spec["name"], SpatialRegressor)(**spec)


class Answering(Task):
    """A table is a path, a pandas DataFrame or a dict of columns.

    `predict`, `evaluate` and `explain` take `context`, a table of measurements to answer from in place of the saved
    ones, and `day_first`, for dates such as 01/02/2024.
    """

    def __init__(self, model: Any, modality: Any, rows: Rows, trained: int) -> None:
        """`rows` are the context: so many training rows, and then the validation rows."""
        super().__init__(model, modality)
        self.columns, self.rows, self.trained = modality.preprocessing, rows, trained
        self._built: tuple[str | None, Estimator] | None = None

    @classmethod
    def from_model(cls, model: Any, modality: type[Modality], classes: Any, image_size: Any) -> Self:
        raise ConfigError("A table's model needs its columns and its context too. Copy its folder instead.")

    @classmethod
    def restore(cls, saved: SavedFolder, modality: type[Modality], **options: Any) -> Self:
        if saved.task != cls.name:
            raise ModelError(
                f"{saved.path} does not hold a table's model. Give a folder that was trained with --target."
            )
        spec = saved.spec()
        with saved.building():
            model = model_of(spec)
        with saved.reading():
            columns = saved_columns(saved.config["columns"])
            sizes = len(columns.axes), columns.num_features
            if not isinstance(model, TableNeighbours) and sizes != (model.axes, model.features):
                raise ValueError("its columns do not match its model")
        saved.fill(model)
        tensors = files.read_tensors(file := folder.current(saved.path, folder.CONTEXT))
        with files.reading(file):
            return cls(model, modality(columns, TrainConfig()), *saved_rows(tensors, columns))

    def estimator(self, context: Any = None, day_first: bool | None = None) -> Estimator:
        """On the saved context, it is built once for each state of the weights."""
        if context is not None:
            rows = queries.read_measurements(context, queries.with_day_order(self.columns, day_first))[1]
            queries.warn_if_unlike(rows := rows.take(rows.complete), self.columns)
            return Estimator(self.model, self.columns, rows)
        weights, built = fingerprint(self.model), self._built
        if built is None or built[0] != weights or built[1].model is not self.model:
            built = self._built = weights, Estimator(self.model, self.columns, self.rows)
        return built[1]

    def inference(self, length: int) -> Callable[[], object]:
        """Of one row, once the context is built."""
        return partial(self.estimator(), self.rows.take(np.arange(1)))

    def predict(self, inputs: Any, *, context: Any = None, day_first: bool | None = None) -> list[dict[str, Any]]:
        """For each row, `input` (its file and line, or its index), and the `mean` and `std` of the target there.

        `lower` and `upper` are the ends of its 90% interval. All four are None for a row with an empty coordinate.
        """
        paths = inputs if isinstance(inputs, list | tuple) else [inputs]
        if all(isinstance(path, str | os.PathLike) for path in paths):
            return [result for own in self._answered(paths, context, day_first) for result in own.results()]
        ((table, figures),) = self._answered([inputs := queries.as_columns(inputs)], context, day_first)
        # The reader leaves out empty rows, but the caller will line the results up with its own.
        every = np.full((len(next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs), 4), np.nan)
        every[np.array(table.lines) - 1] = figures.T
        return [outputs.result(*pair) for pair in enumerate(every.tolist())]

    def _answered(self, sources: Sequence[Any], context: Any, day_first: bool | None) -> list[outputs.Answered]:
        estimator, answered = self.estimator(context, day_first), []
        for source in sources:
            table, rows = queries.read_queries(source, queries.with_day_order(self.columns, day_first), estimator)
            self.finite((figures := estimator(rows).figures())[:, rows.placed])
            answered.append(outputs.Answered(table, figures))
        return answered

    def predictions(  # type: ignore[override]
        self, inputs: Any, *, context: Any = None, day_first: bool | None = None, grid: Any = None, crs: Any = None
    ) -> Predictions:
        columns = queries.with_day_order(self.columns, day_first)
        if grid is not None:
            if len(inputs) > 1:
                raise ConfigError("With --grid, give at most one table or query after the model.")
            drawn = Map(self.estimator(context, day_first), columns, grid, next(iter(inputs), None), crs)
            writers = dict.fromkeys((".tif", ".tiff"), partial(self._write_map, drawn))
            return Predictions((), noun="cell", writers=writers, only_written=True)
        if crs is not None:
            raise ConfigError("--crs is for a map. Add --grid STEP, or leave it out.")
        answered = cache(partial(self._answered, inputs, context, day_first))

        def results() -> Iterator[dict[str, Any]]:
            for own in answered():
                yield from own.results()

        def fill(write: Any, path: Path) -> int:
            write(answered(), path)
            return sum(len(own.table) for own in answered())

        kinds = {".csv": outputs.write_csv, ".parquet": partial(outputs.write_parquet, columns)}
        return Predictions(
            results(),
            lambda x: tabbed(x["input"], *outputs.cells(x)[:2]),
            writers={ending: partial(fill, write) for ending, write in kinds.items()},
        )

    def _write_map(self, drawn: Map, path: Path) -> int:
        def tiles(advance: Callable[[int], None]) -> Iterator[np.ndarray]:
            for tile in drawn.tiles():
                advance(tile[..., 0].size)
                yield self.finite(tile)

        with Console().counting("Cells", cells := math.prod(drawn.shape)) as advance:
            drawn.write(path, tiles(advance))
        return cells

    def evaluate(
        self, evaluation: Evaluation, *, context: Any = None, day_first: bool | None = None
    ) -> Mapping[str, Any]:
        """Score rows whose target is known: by default the test split, or else those that were not trained on."""
        split, quiet = evaluation.asked, evaluation.job.console.quiet
        columns = queries.with_day_order(self.columns, day_first)
        table, rows = queries.read_measurements(evaluation.job.source, columns, quiet=quiet)
        estimator = self.estimator(context, day_first)
        place = columns.find(rows, known := estimator.context)
        earlier, named = trained_earlier(columns, rows, evaluation.record["earlier"]), named_splits(table)
        in_context, held_out = place >= 0, place >= (self.trained if context is None else len(known.values))
        is_seen = in_context | earlier
        members = {"all": rows.complete, "train": is_seen & ~held_out, "val": held_out}
        members["test"] = rows.complete & (~is_seen if named is None else named["test"])
        if split is None:
            own = 10 * is_seen.sum() > rows.complete.sum() or named is not None  # A few may match by chance.
            split = next((name for name in ("test", "val") if own and members[name].any()), "all")
        if not (chosen := members[split]).any():
            raise DatasetError(f"{table.name} has no rows in the split {split!r}. Choose another --split.")
        if split == "val":
            estimator = Estimator(self.model, self.columns, known.take(np.arange(self.trained)), among=estimator)
            evaluation.note("These rows also chose the model and calibrated its intervals, so the score is optimistic.")
        if (leaked := int((in_context & chosen).sum()) if split != "val" else 0) and not quiet:
            queries.warn(
                f"{counted(leaked, 'row')} of those scored are among the measurements, and see their own target."
            )
        if learnt := int((earlier & chosen & (~in_context | (split == "val"))).sum()):
            evaluation.note(f"The model that it started from was trained on {counted(learnt, 'row')} of those scored.")
        evaluation.split, evaluation.skipped, evaluation.seen = split, int((~rows.complete).sum()), leaked + learnt
        return estimator.scores(rows := rows.take(chosen), estimator(rows))

    @classmethod
    def format_scores(cls, scores: Mapping[str, Any]) -> str:
        r2 = "" if scores["r2"] is None else f", R² {scores['r2']:.2f}"
        crps = f", CRPS {figure(scores['crps'])}" if "crps" in scores else ""
        return (
            f"RMSE: {figure(scores['rmse'])} (mean absolute error {figure(scores['mae'])}{crps}{r2}, "
            f"n = {scores['count']:,}); 90% intervals hold {scores['coverage_90']:.1%}"
        )

    @classmethod
    def class_table(cls, scores: Mapping[str, Any]) -> ClassTable | None:
        rows = [
            [
                f"{x['nearest']:.3g} to {x['farthest']:.3g}",
                f"{x['count']:,}",
                figure(x["rmse"]),
                f"{x['coverage_90']:.1%}",
            ]
            for x in scores["by_distance"]
        ]
        return (
            ClassTable([f"Distance to the data, in {scores['distances_in']}", "Rows", "RMSE", "Within 90%"], rows)
            if rows[1:]
            else None
        )

    def explain(self, query: Any, *, row: int = 1, context: Any = None, day_first: bool | None = None) -> Image.Image:
        """A picture of the rows that one row of a table reads, and of their weights. `row` counts from 1."""
        from foveal.report.scatter import draw_tree_path
        from foveal.tasks.regress.figures import tree_path

        table, row = read_table(queries.as_columns(query), self.columns.inputs), checked(row, int, "row")
        if not 1 <= row <= len(table):
            raise ConfigError(f"{table.name} has {counted(len(table), 'row')} of data, and no row {row}. Count from 1.")
        chosen = queries.with_day_order(self.columns, day_first).read(table, target=False).take(np.array([row - 1]))
        if not chosen.placed[0]:
            raise DatasetError(
                f"{table.name}, line {table.lines[row - 1]} has an empty coordinate. Choose another --row."
            )
        estimator = self.estimator(context, day_first)
        queries.warn(*table.notes)
        queries.warn_if_outside(table.name, table.lines[row - 1 :], chosen, estimator)
        self.finite(estimator(chosen).gaussians)
        return draw_tree_path(tree_path(estimator, chosen))
