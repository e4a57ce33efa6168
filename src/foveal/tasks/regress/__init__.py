"""A value and its uncertainty at any place or time, from a table of the measurements around it."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from foveal.config import TrainConfig, checked, from_dict, overlay, unknown_name
from foveal.console import Console
from foveal.data import seen
from foveal.data.dataset import digest_of
from foveal.data.evaluation import Evaluation
from foveal.data.io.tables import Table, read_table
from foveal.data.job import TrainingJob
from foveal.data.modalities import Modality
from foveal.data.modalities.tables import saved_columns, saved_rows
from foveal.data.modalities.tables.batches import PointBatches
from foveal.data.modalities.tables.measurements import Measurements, named_splits, trained_earlier
from foveal.data.modalities.tables.points import Columns, Rows
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.base import count_parameters
from foveal.models.neighbours import NEIGHBOURS, TableNeighbours
from foveal.models.regressor import SpatialRegressor
from foveal.models.retreever import QUERY_MODELS
from foveal.nn.fingerprints import fingerprint
from foveal.storage import files, folder
from foveal.storage.restoring import SavedFolder
from foveal.tasks.base import Baseline, Metric, Outcome, Scores, Task, headline_split
from foveal.tasks.output import Predictions, Result
from foveal.tasks.regress import queries
from foveal.tasks.regress.estimator import HALF_LOG_TAU, Estimates, Estimator, calibration, score
from foveal.tasks.retrieval import retrieval_losses
from foveal.text import counted, figure, format_names, tabbed
from foveal.types import Batch, Points

_NEARBY = {"embed_dim": 32, "encoder": "none", "depth": 2, "distance_bias": True}
_ARCH: dict[str, dict[str, Any]] = {
    "retreever": {**_NEARBY, "branching": 8, "aggregation": "mean"},
    "cross_attention": _NEARBY,
    "perceiver_io": {"embed_dim": 32, "depth": 2, "num_latents": 32},
}
_LEARNING_RATE, _ROWS_A_STEP = 3e-3, 4096
_MAX_TUNED = 20_000  # Validation rows, for the baseline.
_MAX_REMEMBERED = 250_000  # Rows of --init.


class Regression(Task):
    """A table is a path, a pandas DataFrame or a dict of columns.

    `predict`, `evaluate` and `explain` take `context`, a table of measurements to answer from in place of the saved
    ones, and `day_first`, for dates such as 01/02/2024.
    """

    name = annotations = "regress"
    exporter, has_context = "exporters.tables:graphs", True
    modalities = ("table",)
    metric = Metric("rmse", "RMSE")
    compared = metric, Metric("coverage_90", "within 90%", ".1%")
    baseline_name = "tuned nearest neighbours"
    loss_starts_high = False
    data: Measurements

    def __init__(self, model: SpatialRegressor | TableNeighbours, modality: Any, rows: Rows, trained: int) -> None:
        """`rows` are the context: so many training rows, and then the validation rows."""
        super().__init__(model, modality)
        self.columns, self.rows, self.trained = modality.preprocessing, rows, trained
        self._built: tuple[str | None, Estimator] | None = None

    @classmethod
    def configure(cls, job: TrainingJob, modality: type[Modality]) -> TrainingJob:
        """The rows that --init was trained on are in its context. A saved baseline passes nothing on."""
        job = super().configure(job, modality)
        if not job.init or not (init := cls.initial(job, modality)[1]):
            return replace(job, earlier=()) if job.init else job
        rows = init.rows.measured[: init.trained : -(-init.trained // _MAX_REMEMBERED)]
        run = {"train": [], "val": [], "index": seen.pack({"rows": rows})}
        return replace(job, earlier=seen.bounded([run, *job.earlier]))

    @classmethod
    def create(cls, job: TrainingJob, data: Any, modality: type[Modality]) -> Self:
        if job.resumed:
            config, model = job.config, SpatialRegressor(**job.state["model"])
            data = data.with_columns(saved_columns(job.state["columns"]))
        else:
            config, model, data = _start(*cls.initial(job, modality), data)
        count = len(data.splits["train"])
        config = replace(
            config,
            epochs=None if config.minutes else config.epochs or (16 if count < 1000 else 60),
            batch_size=config.batch_size or min(16, max(1, _ROWS_A_STEP // min(config.table.rows, count))),
            input=replace(config.input, val_fraction=data.val_fraction),
        )
        # Validation rows are answered from the training rows, and test rows from both.
        contexts = {"val": data.split("train"), "test": data.split("train", "val")}
        task = cls(model, modality(data.columns, config), contexts["test"], count)
        return task.bind(job, data, {x: (contexts[x], data.split(x)) for x in data.splits if x != "train"})

    def fingerprint(self, *splits: str) -> str:
        """Runs with other features are comparable, so those count only for resuming."""
        data = self.data
        rows = data.rows._replace(features=data.rows.features[:, :0]) if "test" in splits else data.rows
        return digest_of(b"/".join(b"".join(rows.take(data.splits[x]).keys()) for x in splits if x in data.splits))

    def facts(self) -> dict[str, str]:
        config, columns, model = self.config, self.columns, self.model
        coords, features = (
            format_names((c.name + ("" if c.kind == "number" else f" ({c.kind})") for c in part), 12)
            for part in (columns.coords, columns.features)
        )
        branching = model.describe()["options"].get("branching")
        trees = f", {counted(len(model.turns), 'tree')} of branching {branching}" if model.uses_tree else ""
        samples = f"{counted(config.batch_size or 1, 'sample')} of {min(config.table.rows, self.trained):,} rows"
        return {
            "Data": f"{Path(self.data.meta.name).name}; rows: {self.data.sizes()}",
            "Task": f"{columns.target.name} at {coords}"
            + " on the sphere" * bool(columns.sphere)
            + f", also from {features}" * bool(features),
            "Model": f"{config.model}, {count_parameters(model):,} parameters{trees}",
            "Training": self.schedule_in_words(batches=samples),
        }

    def setup(self) -> None:
        config, columns, train = self.config, self.columns, self.data.split("train")
        options: Any = {"rows": min(config.table.rows, self.trained), "batch_size": config.batch_size}
        points = columns.encode(train, columns.scaling(train))
        sites = columns.sites(train)
        if sites is None and not self.job.legacy:  # Validation asks at new places, so training must too.
            places = columns.place_numbers(train)
            sites = places if 2 <= places.max() < len(places) / 2 else None
        self.batches = PointBatches(points, seed=config.seed, sites=sites, **options)

    @cached_property
    def neighbours(self) -> TableNeighbours:
        """Tuned on the validation rows. Every run reports them, even if they may not be saved."""
        model, (context, rows) = TableNeighbours(), self.splits["val"]
        scaling, step = self.columns.scaling(context), -(-len(rows.values) // _MAX_TUNED)
        known, asked = (self.columns.encode(x, scaling) for x in (context, rows.take(np.s_[::step])))
        model.fit(model.nearest(asked, *model.build(known)), asked.values[..., None])
        return model.eval()

    def initialize(self) -> Baseline:
        return Baseline(self.neighbours, self.validate(self.neighbours))

    def baseline_model(self) -> TableNeighbours:
        return TableNeighbours()

    def describe(self, model: Any) -> dict[str, Any]:
        return {"model": model.describe(), **self.modality.describe()}

    def seen(self) -> dict[str, Any] | None:
        """The context is its own record, but not of the runs behind --init."""
        return {"train": [], "val": []} if self.job.earlier else None

    def trained_earlier(self) -> dict[str, tuple[int, int]]:
        data = self.data
        return {
            split: (int(data.earlier[own].sum()), len(own)) for split, own in data.splits.items() if split != "train"
        }

    def context(self) -> dict[str, Tensor]:
        """Test rows stay out, so that `eval` can score them."""
        tensors = {name: torch.from_numpy(part) for name, part in self.rows._asdict().items()}
        return tensors | {"trained": torch.tensor(self.trained)}

    def closing_steps(self) -> float:
        """Four passes of the rows through every tree, at a third of a step's cost, and then the report's pictures."""
        return 4 * len(self.model.turns) * len(self.data.meta) / (3 * self.batches.batch_size * self.batches.size) + 40

    def loss(self, model: nn.Module, batch: Batch, progress: float) -> dict[str, Tensor]:
        context, asked = (Points.unpacked(rows, len(self.columns.axes)) for rows in batch)
        policy = self.config.policy

        def negative_log_likelihood(out: Tensor) -> Tensor:
            mean, std = out.unbind(2)
            return ((batch.targets[..., -1].float() - mean) / std).square() / 2 + std.log() + HALF_LOG_TAU

        answers = model(context, asked._replace(values=None), full=policy.full_weight > 0, gumbel=policy.gumbel)
        return retrieval_losses(answers, negative_log_likelihood, policy)

    def score(self, model: Any, inputs: tuple[Rows, Rows], console: Console) -> Outcome:
        estimates = Estimator(model, self.columns, inputs[0])(inputs[1])
        return Outcome(score(estimates, inputs[1].values), estimates)

    def summary(self, scores: Mapping[str, Any]) -> dict[str, float]:
        scale = self.columns.scaling(self.splits["val"][0]).scale  # To the units of the training loss.
        loss = -scores["log_likelihood"] - math.log(scale)
        return {"loss": loss, "rmse": scores["rmse"], "coverage_90": scores["coverage_90"]}

    def rank(self, scores: Scores) -> tuple[float, ...]:
        return (-scores["loss"],)

    def rank_against_baseline(self, scores: Scores) -> tuple[float, ...]:
        """By the score that the user is shown. The winner's intervals are calibrated afterwards."""
        return (-scores["rmse"],)

    def calibrate(self) -> None:
        estimates = self.score(self.model, validation := self.splits["val"], self.job.console).details
        self.model.calibration.fill_(calibration(estimates, validation[1].values))

    def results(self, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
        errors = {x: self.score(self.neighbours, self.splits[x], self.job.console).scores["rmse"] for x in outcomes}
        own = outcomes["val"].scores
        caution = (
            f"Tuned nearest neighbours win on validation data: RMSE {figure(errors['val'])} against "
            f"{figure(own['rmse'])}, on {counted(own['count'], 'row')}."
        )
        beaten = isinstance(self.model, SpatialRegressor) and errors["val"] < own["rmse"]
        return {"neighbours": errors} | ({"caution": caution} if beaten else {})

    def report(self, header: Any, outcomes: Mapping[str, Outcome], results: Mapping[str, Any]) -> str:
        from foveal.report.regression import regression_report
        from foveal.tasks.regress.figures import prediction_grid

        data, split = self.data, headline_split(outcomes)
        header["title"] = f"{self.columns.target.name} in {data.name}"
        header["facts"] |= {"Standard deviations scaled by": f"{float(self.model.calibration):.2f}"}
        lines = [data.meta.lines[index] for index in data.splits[split]]
        view = prediction_grid(self.estimator(), data.split(split), outcomes[split].details, lines)
        return regression_report(**header, neighbours=results["neighbours"], view=view)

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
            model = (TableNeighbours if spec["name"] == NEIGHBOURS else SpatialRegressor)(**spec)
        with saved.reading():
            columns = saved_columns(saved.config["columns"])
            sizes = len(columns.axes), columns.num_features
            if isinstance(model, SpatialRegressor) and sizes != (model.axes, model.features):
                raise ValueError("its columns do not match its model")
        saved.fill(model)
        tensors = files.read_tensors(file := folder.current(saved.path, folder.CONTEXT))
        with files.reading(file):
            return cls(model, modality(columns, TrainConfig()), *saved_rows(tensors, columns))

    def estimator(self, context: Any = None, day_first: bool | None = None) -> Estimator:
        """On the saved context, it is built once for each state of the weights."""
        if context is not None:
            rows = queries.read_measurements(context, queries.with_day_order(self.columns, day_first))[1]
            return Estimator(self.model, self.columns, rows.take(rows.complete))
        weights, built = fingerprint(self.model), self._built
        if built is None or built[0] != weights or built[1].model is not self.model:
            built = self._built = weights, Estimator(self.model, self.columns, self.rows)
        return built[1]

    def inference(self, length: int) -> Callable[[], object]:
        """Of one row, once the context is built."""
        return partial(self.estimator(), self.rows.take(np.arange(1)))

    def predict(self, inputs: Any, *, context: Any = None, day_first: bool | None = None) -> list[dict[str, Any]]:
        """For each row, `input` (its file and line, or its index), and the `mean` and `std` of the target there.

        Both are None for a row with an empty coordinate.
        """
        paths = inputs if isinstance(inputs, list | tuple) else [inputs]
        if all(isinstance(path, str | os.PathLike) for path in paths):
            return [result for _, results in self.by_table(paths, context, day_first) for result in results]
        inputs = queries.as_columns(inputs)
        table, estimates = self._estimates(inputs, self.estimator(context, day_first), day_first)
        # The reader leaves out empty rows, but the caller will line the results up with its own.
        both = np.full((2, len(next(iter(inputs.values())) if isinstance(inputs, Mapping) else inputs)), np.nan)
        both[:, np.array(table.lines) - 1] = estimates
        return [_answer(index, *pair) for index, pair in enumerate(both.T.tolist())]

    def by_table(
        self, sources: Sequence[Any], context: Any = None, day_first: bool | None = None
    ) -> list[tuple[Table, list[dict[str, Any]]]]:
        """Each table with the results for its rows."""
        estimator, answered = self.estimator(context, day_first), []
        for table, estimates in (self._estimates(source, estimator, day_first) for source in sources):
            rows = zip(table.lines, *(x.tolist() for x in estimates), strict=True)
            answered.append((table, [_answer(f"{table.name}:{line}", mean, std) for line, mean, std in rows]))
        return answered

    def predictions(self, inputs: Any, **options: Any) -> Predictions:
        answered = cache(partial(self.by_table, inputs, **options))

        def results() -> Iterator[Result]:
            for _, own in answered():
                yield from own

        return Predictions(
            results(),
            lambda x: tabbed(x["input"], *queries.mean_and_std(x)),
            lambda _: queries.answered_csv(answered()),
        )

    def _estimates(self, source: Any, estimator: Estimator, day_first: bool | None) -> tuple[Table, Estimates]:
        table, rows = queries.read_queries(source, queries.with_day_order(self.columns, day_first), estimator)
        estimates = estimator(rows)
        self.finite(np.stack(estimates)[:, rows.placed])
        return table, estimates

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
        members["test"] = rows.complete & (~is_seen if named is None else named == "test")
        if split is None:
            own = 10 * is_seen.sum() > rows.complete.sum() or named is not None  # A few may match by chance.
            split = next((name for name in ("test", "val") if own and members[name].any()), "all")
        if not (chosen := members[split]).any():
            raise DatasetError(f"{table.name} has no rows in the split {split!r}. Choose another --split.")
        if split == "val":
            estimator = Estimator(self.model, self.columns, known.take(np.arange(self.trained)))
            evaluation.note("These rows also chose the model and calibrated its intervals, so the score is optimistic.")
        if (leaked := int((in_context & chosen).sum()) if split != "val" else 0) and not quiet:
            queries.warn(
                f"{counted(leaked, 'row')} of those scored are among the measurements, and see their own target."
            )
        if learnt := int((earlier & chosen & (~in_context | (split == "val"))).sum()):
            evaluation.note(f"The model that it started from was trained on {counted(learnt, 'row')} of those scored.")
        evaluation.split, evaluation.skipped, evaluation.seen = split, int((~rows.complete).sum()), leaked + learnt
        return score(estimator(rows.take(chosen)), rows.values[chosen])

    @classmethod
    def format_scores(cls, scores: Mapping[str, Any]) -> str:
        r2 = "" if scores["r2"] is None else f", R² {scores['r2']:.2f}"
        return (
            f"RMSE: {figure(scores['rmse'])} (mean absolute error {figure(scores['mae'])}{r2}, "
            f"n = {scores['count']:,}); 90% intervals hold {scores['coverage_90']:.1%}"
        )

    @classmethod
    def format_baseline(cls, run: Any, split: str) -> str | None:
        if not run.neighbours or run.baseline_saved:
            return None
        return f"Nearest neighbours: {figure(run.neighbours[split])} on the same rows"

    def explain(self, query: Any, *, row: int = 1, context: Any = None, day_first: bool | None = None) -> Image.Image:
        """A picture of the path that one row of a table takes down the first tree, and of what it reads. From 1.

        Of saved nearest neighbours, it shows the rows that are averaged.
        """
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
        self.finite(np.stack(estimator(chosen)))
        return draw_tree_path(tree_path(estimator, chosen))


def _start(
    job: TrainingJob, init: Regression | None, data: Measurements
) -> tuple[TrainConfig, SpatialRegressor, Measurements]:
    spec = init.model.describe() if init else {}
    if (name := (job.config.model or spec.get("name", "retreever")).lower()) not in QUERY_MODELS:
        raise ConfigError(unknown_name("model for a table", name, QUERY_MODELS))
    if init and (name != spec["name"] or job.config.arch):
        raise ConfigError(f"--init decides the model, {spec['name']}. Leave out --model and --arch.")
    defaults = {"lr": _LEARNING_RATE, "arch": spec["options"] if init else _ARCH[name]}
    config = from_dict(TrainConfig, overlay(overlay(defaults, job.asked), {"model": name}))
    # An encoder would be blind without the coordinates, and so would attention that knows no distances.
    absolute = not config.arch.get("distance_bias") or config.arch.get("encoder") != "none"
    data = replace(data, columns=(columns := replace(data.columns, absolute=absolute)))
    if init:
        if _roles(columns) != _roles(init.columns):
            names = format_names(init.columns.inputs, 20)
            raise ConfigError(f"--init reads {names}. Name those in --coords and --features.")
        data = data.with_columns(replace(init.columns, target=columns.target, day_first=columns.day_first))
        columns = data.columns
    model = SpatialRegressor(
        name, config.arch, axes=len(columns.axes), features=columns.num_features, trees=config.table.trees
    )
    if init:
        model.load_own_state(init.model.own_state() | {"turns": model.turns, "calibration": model.calibration})
    return config, model, data


def _roles(columns: Columns) -> list[list[tuple[str, str]]]:
    return [[(column.name.lower(), column.kind) for column in part] for part in (columns.coords, columns.features)]


def _answer(name: object, mean: float, std: float) -> dict[str, Any]:
    return {"input": name, **({"mean": mean, "std": std} if mean == mean else {"mean": None, "std": None})}
