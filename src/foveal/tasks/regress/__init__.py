"""A value and its uncertainty at any place or time, from a table of the measurements around it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from foveal.console import Console
from foveal.data import seen
from foveal.data.dataset import digest_of
from foveal.data.job import TrainingJob
from foveal.data.modalities import Modality
from foveal.data.modalities.tables import saved_columns
from foveal.data.modalities.tables.batches import PointBatches
from foveal.data.modalities.tables.gaps import sample_of
from foveal.data.modalities.tables.measurements import Measurements
from foveal.data.modalities.tables.points import Rows
from foveal.data.modalities.tables.repeats import distinct_rows
from foveal.models.base import count_parameters
from foveal.models.kriging import KRIGING, Kriging
from foveal.models.neighbours import NEIGHBOURS, TableNeighbours
from foveal.tasks.base import Baseline, Metric, Outcome, Scores, headline_split
from foveal.tasks.regress import kriging, starting
from foveal.tasks.regress.answering import Answering, model_of
from foveal.tasks.regress.estimates import HALF_LOG_TAU, calibration, score
from foveal.tasks.regress.estimator import Estimator
from foveal.tasks.retrieval import retrieval_losses
from foveal.text import counted, figure, format_names
from foveal.types import Batch, Points

_MAX_WATCHED, _MAX_TUNED, _MAX_COMPARED = (
    4096,
    20_000,
    100_000,
)  # Held-out rows: each epoch, to choose by, and for peers.
_CLOSE = 0.03  # In log-likelihood.
_MAX_REMEMBERED = 250_000  # Rows of --init.


class Regression(Answering):
    name = annotations = "regress"
    exporter, has_context = "exporters.tables:graphs", True
    modalities = ("table",)
    metric = Metric("rmse", "RMSE")
    compared = metric, Metric("coverage_90", "within 90%", ".1%")
    loss_starts_high = False
    data: Measurements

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
            config, model = job.config, model_of(job.state["model"])
            data = data.with_columns(saved_columns(job.state["columns"]))
        else:
            config, model, data = starting.start(*cls.initial(job, modality), data)
        # Validation rows are answered from the training rows, and test rows from both.
        contexts = {"val": data.split("train"), "test": data.split("train", "val")}
        task = cls(model, modality(data.columns, config), contexts["test"], len(data.splits["train"]))
        return task.bind(job, data, {x: (contexts[x], data.split(x)) for x in data.splits if x != "train"})

    def fingerprint(self, *splits: str) -> str:
        """Runs with other features are comparable, so those count only for resuming."""
        data = self.data
        rows = data.rows._replace(features=data.rows.features[:, :0]) if "test" in splits else data.rows
        return digest_of(b"/".join(rows.take(data.splits[x]).keys().tobytes() for x in splits if x in data.splits))

    def facts(self) -> dict[str, str]:
        config, columns, model = self.config, self.columns, self.model
        coords, features = (
            format_names((c.name + ("" if c.kind == "number" else f" ({c.kind})") for c in part), 12)
            for part in (columns.coords, columns.features)
        )
        if isinstance(model, Kriging):
            trees, samples = f", {model.most_read} nodes of a tree for each query", None
        else:
            branching = model.describe()["options"].get("branching")
            trees = f", {counted(len(model.turns), 'tree')} of branching {branching}" if model.uses_tree else ""
            samples = f"{counted(config.batch_size or 1, 'sample')} of {min(config.table.rows, self.trained):,} rows"
        return {
            "Data": f"{Path(self.data.meta.name).name}; rows: {self.data.sizes()}",
            "Task": f"{columns.target.name}{', by its logarithm,' * (columns.shift is not None)} at {coords}"
            + " on the sphere" * bool(columns.sphere)
            + f", also from {features}" * bool(features),
            "Model": f"{config.model}, {count_parameters(model):,} parameters{trees}",
            "Training": self.schedule_in_words(batches=samples),
        }

    def _sampled(self, split: str, count: int) -> tuple[Rows, Rows]:
        context, rows = self.splits[split]
        return context, rows.take(sample_of(np.arange(len(rows.values)), count))

    def _encoded(self, rows: Rows) -> Points:
        return self.columns.encode(rows, self.columns.scaling(self.splits["val"][0]))

    @cached_property
    def _trees(self) -> dict[Any, Any]:
        """Kriging's depend on its metric and not on its weights, so they serve every epoch, and the baseline too."""
        return {}

    def _estimator(self, model: Any, context: Rows) -> Estimator:
        if not isinstance(model, Kriging):
            return Estimator(model, self.columns, context)
        among = None if context is self.rows else self._estimator(model, self.rows)
        key = context is self.rows, model.most_read, model.metric.device, *model.metric.tolist()
        estimator = Estimator(model, self.columns, context, among=among, memories=self._trees.get(key))
        self._trees[key] = estimator.memories
        return estimator

    def _aim(self, batches: kriging.HoleBatches, model: Kriging) -> None:
        context, asked = self._sampled("val", _MAX_WATCHED)
        batches.aim(self._estimator(model, context), asked)

    def setup(self) -> None:
        config, columns, train = self.config, self.columns, self.splits["val"][0]
        options: Any = {"batch_size": config.batch_size, "seed": config.seed}
        if isinstance(self.model, Kriging):
            self.batches = kriging.HoleBatches(train, **options)
            if self.job.resumed or self.job.init:
                self._aim(self.batches, self.model)
            return
        sites = columns.sites(train)
        if sites is None and not self.job.legacy:  # Validation asks at new places, so training must too.
            places = columns.place_numbers(train)
            sites = places if 2 <= places.max() < len(places) / 2 else None
        self.batches = PointBatches(
            self._encoded(train), rows=min(config.table.rows, self.trained), sites=sites, **options
        )

    @cached_property
    def local(self) -> Kriging:
        """Stationary local kriging. Every run reports it, even if it may not be saved."""
        options = {"width": 0, **({"nodes": self.model.most_read} if isinstance(self.model, Kriging) else {})}
        model = Kriging(KRIGING, options, axes=self.model.axes, features=self.model.features)
        batches = kriging.HoleBatches(self.splits["val"][0], kriging.FIT_BATCH, self.config.seed)
        kriging.fit_local(model, batches, lambda: self._aim(batches, model))
        return model.eval()

    @cached_property
    def neighbours(self) -> TableNeighbours:
        """Tuned on the validation rows, for comparison."""
        model, (known, asked) = TableNeighbours(), map(self._encoded, self._sampled("val", _MAX_TUNED))
        assert asked.values is not None
        model.fit(model.nearest(asked, *model.build(known)), asked.values[..., None])
        return model.eval()

    def initialize(self) -> Baseline:
        if isinstance(self.model, Kriging) and not self.job.init:
            self.model.load_state_dict(self.local.state_dict(), strict=False)
            self._aim(self.batches, self.model)
        return Baseline(self.local, self.validate(self.local))

    def _rival(self) -> dict[str, Any]:
        return self.job.state["baseline"]["descriptions"].get("model", self.job.state["model"])

    def baseline_model(self) -> Any:
        return model_of(self._rival())

    @property
    def baseline_name(self) -> str:  # type: ignore[override]
        return "tuned nearest neighbours" if self._rival()["name"] == NEIGHBOURS else "stationary local kriging"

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
        """A few passes of the rows, at a third of a step's cost, and then the report's pictures."""
        if isinstance(self.model, Kriging):
            held = len(self.data.meta) - self.trained
            return (held + 4 * min(held, _MAX_TUNED) + 15_000) / (3 * self.batches.batch_size)
        return 4 * len(self.model.turns) * len(self.data.meta) / (3 * self.batches.batch_size * self.batches.size) + 40

    def loss(self, model: nn.Module, batch: Batch, progress: float) -> dict[str, Tensor]:
        if isinstance(self.model, Kriging):
            own, std = kriging.losses(model, *self.batches.read(batch))
            # The gradient counts unsure rows more, as the RMSE does (Seitzer and co-authors, 2022).
            return {"task": (own.detach() + std * (own - own.detach())).mean()}
        context, asked = (Points.unpacked(rows, len(self.columns.axes)) for rows in batch)
        policy = self.config.policy

        def negative_log_likelihood(out: Tensor) -> Tensor:
            mean, std = out.unbind(2)
            return ((batch.targets[..., -1].float() - mean) / std).square() / 2 + std.log() + HALF_LOG_TAU

        answers = model(context, asked._replace(values=None), full=policy.full_weight > 0, gumbel=policy.gumbel)
        return retrieval_losses(answers, negative_log_likelihood, policy)

    def score(self, model: Any, inputs: tuple[Rows, Rows], console: Console) -> Outcome:
        estimates = (estimator := self._estimator(model, inputs[0]))(inputs[1])
        return Outcome(estimator.scores(inputs[1], estimates), estimates)

    def validate(self, model: Any, count: int = _MAX_WATCHED, split: str = "val") -> dict[str, float]:
        context, rows = self._sampled(split, count)
        scores = score(estimates := self._estimator(model, context)(rows), rows.values)
        loss = float(estimates.losses(rows.values).mean())
        return {"loss": loss, "rmse": scores["rmse"], "crps": scores["crps"], "coverage_90": scores["coverage_90"]}

    def rank(self, scores: Scores) -> tuple[float, ...]:
        return (-scores["loss"],)

    def replaces(self, latest: Scores, best: Scores) -> bool:
        """A few holes cannot tell close epochs apart, and kriging's later ones are usually better."""
        return latest["loss"] < best["loss"] + _CLOSE * isinstance(self.model, Kriging)

    @property
    def deciding(self) -> Metric:
        """In a few large gaps the RMSE is mostly luck. A run keeps to the score that it began with."""
        return Metric("crps", "CRPS") if "crps" in self.job.state["baseline"]["scores"] else self.metric

    def rank_against_baseline(self, scores: Scores) -> tuple[float, ...]:
        return (-scores[self.deciding.key],)

    def finalize(self, scores: Scores, baseline: Scores | None) -> tuple[Scores, Scores | None]:
        if not baseline or len(self.splits["val"][1].values) <= _MAX_WATCHED:
            return scores, baseline
        rival = self.neighbours if self._rival()["name"] == NEIGHBOURS else self.local
        return self.validate(self.model, _MAX_COMPARED), self.validate(rival, _MAX_COMPARED)

    def calibrate(self) -> None:
        (context, rows), model = self._sampled("val", _MAX_TUNED), self.model
        z = (estimator := self._estimator(model, context))(rows).z(rows.values)
        if isinstance(model, Kriging):
            kriging.calibrate(
                model,
                estimator.encode(rows),
                estimator.memories[0],
                z,
                len(distinct_rows(sample_of(context.coords))[0]),
            )
        else:
            model.calibration.fill_(calibration(z))

    def results(self, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
        peers = {"neighbours": self.neighbours, "kriging": self.local}
        found: dict[str, Any] = {
            name: {split: self.validate(peer, _MAX_COMPARED, split)["rmse"] for split in outcomes}
            for name, peer in peers.items()
        }
        own, best = outcomes["val"].scores, min(peers, key=lambda name: found[name]["val"])
        is_itself = best == "kriging" and self.model.describe() == self.local.describe()
        if found[best]["val"] < own["rmse"] and own["count"] <= _MAX_COMPARED and not is_itself:
            who = "Tuned nearest neighbours win" if best == "neighbours" else "Stationary local kriging wins"
            errors = f"RMSE {figure(found[best]['val'])} against {figure(own['rmse'])}"
            found["outdone"] = f"{who} on validation data: {errors}, on {counted(own['count'], 'row')}."
        return found

    @classmethod
    def format_baseline(cls, run: Any, split: str) -> str | None:
        peers = {"Local kriging": None if run.baseline_saved else run.kriging, "Nearest neighbours": run.neighbours}
        return "\n".join(f"{name}: {figure(x[split])} on the same rows" for name, x in peers.items() if x) or None

    def report(self, header: Any, outcomes: Mapping[str, Outcome], results: Mapping[str, Any]) -> str:
        from foveal.report.regression import regression_report
        from foveal.tasks.regress.figures import prediction_grid

        data, split, factors = self.data, headline_split(outcomes), self.model.calibration
        header["title"] = f"{self.columns.target.name} in {data.name}"
        scaled = dict.fromkeys(f"{float(x):.2f}" for x in (factors.min(), factors.max()))
        header["facts"] |= {"Standard deviations scaled by": " to ".join(scaled)}
        lines = np.array(data.meta.lines)[data.splits[split]]
        view = prediction_grid(
            self._estimator(self.model, self.rows), data.split(split), outcomes[split].details, lines
        )
        return regression_report(**header, neighbours=results["neighbours"], kriging=results["kriging"], view=view)
