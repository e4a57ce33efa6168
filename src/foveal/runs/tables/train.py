"""Training a model of a table: a value at any place or time, from the measurements around it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from foveal.bench.costs import count_parameters
from foveal.config import TrainConfig, from_dict, overlay, unknown_name
from foveal.data.modalities.tables.batches import PointBatches
from foveal.data.modalities.tables.measurements import Measurements, survey
from foveal.data.modalities.tables.points import Columns
from foveal.engine.facts import schedule
from foveal.engine.job import Job
from foveal.engine.run import Run
from foveal.errors import ConfigError
from foveal.models.regressor import SpatialRegressor
from foveal.models.retreever import QUERY_MODELS
from foveal.runs.images.start import init_folder
from foveal.runs.tables import saved
from foveal.runs.tables.results import conclude
from foveal.tasks.regress import Regression
from foveal.text import counted, format_names

_NEARBY = {"embed_dim": 32, "encoder": "none", "depth": 2, "distance_bias": True}
_ARCH: dict[str, dict[str, Any]] = {
    "retreever": {**_NEARBY, "branching": 8, "aggregation": "mean"},
    "cross_attention": _NEARBY,
    "perceiver_io": {"embed_dim": 32, "depth": 2, "num_latents": 32},
}
_RATE = 3e-3
_ROWS_A_STEP = 4096


def train_regressor(job: Job) -> Run:
    state = job.state
    init = saved.read(init_folder(job.config)) if job.config.init and not state else None
    config = job.config if state else _with_defaults(job, init)
    assert config.target
    assert config.model
    data = survey(
        job.data,
        config.target,
        tuple(config.coords or ()),
        tuple(config.features or ()),
        day_first=config.table.day_first,
        val_fraction=config.input.val_fraction if state or "val_fraction" in job.asked.get("input", {}) else None,
        seed=config.seed,
    )
    if state:
        data, model = (
            replace(data, columns=saved.columns_from(state.run["columns"])),
            SpatialRegressor(**state.run["model"]),
        )
        data = replace(data, rows=data.columns.read(data.table))
        job.require_same("rows", data.table.name, data.fingerprint("train", "val"))
    else:
        data, model = _new_model(data, config, init)

    train, columns = data.split("train"), data.columns
    size = min(config.table.rows, len(train.values))
    batch_size = config.batch_size or min(16, max(1, _ROWS_A_STEP // size))
    epochs = None if config.minutes else config.epochs or (16 if len(train.values) < 1000 else 60)
    inputs = replace(config.input, val_fraction=data.val_fraction)
    config = replace(config, epochs=epochs, batch_size=batch_size, input=inputs)
    points = columns.encode(train, columns.frame(train))
    batches = PointBatches(points, rows=size, batch_size=batch_size, seed=config.seed, sites=columns.sites(train))
    facts = _facts(data, model, batches, config, job.hardware)
    job.announce(facts, data.notes)

    if not state:
        run = {"model": model.describe(), "columns": asdict(columns)}
        state = job.begin({**run, "data": data.fingerprint("train", "val")}, model, config)
    # Test rows stay out of the context, so that `eval` can score them.
    context = {name: torch.from_numpy(part) for name, part in data.split("train", "val")._asdict().items()}
    context["trained"] = torch.tensor(len(train.values))
    job.describe("regress", model, config, {"columns": asdict(columns)}, context=context)
    task = Regression(config.policy, columns, train, data.split("val"))
    # Four passes of the rows through every tree, at a third of a step's cost, and then the report's pictures.
    closing = 4 * len(model.turns) * len(data.table) / (3 * batch_size * size) + 40
    job.loop(model, task, batches, config, state, closing_steps=closing)
    return job.conclude(conclude, job, model, data, config, state=state, facts=facts)


def _with_defaults(job: Job, init: saved.SavedField | None) -> TrainConfig:
    name = (job.config.model or (init.config["model"]["name"] if init else "retreever")).lower()
    if name not in QUERY_MODELS:
        raise ConfigError(unknown_name("model for a table", name, QUERY_MODELS))
    if init and (name != init.config["model"]["name"] or job.config.arch):
        raise ConfigError(f"--init decides the model, {init.config['model']['name']}. Leave out --model and --arch.")
    arch = init.config["model"]["options"] if init else _ARCH[name]
    return from_dict(
        TrainConfig, overlay(overlay({"lr": _RATE, "arch": arch}, job.asked), {"model": name, "task": "regress"})
    )


def _new_model(
    data: Measurements, config: TrainConfig, init: saved.SavedField | None
) -> tuple[Measurements, SpatialRegressor]:
    assert config.model
    # An encoder would be blind without the coordinates, and so would attention that knows no distances.
    absolute = not config.arch.get("distance_bias") or config.arch.get("encoder") != "none"
    columns = replace(data.columns, absolute=absolute)
    if init:
        if _roles(columns) != _roles(init.columns):
            raise ConfigError(
                f"--init reads {format_names(init.columns.inputs, 20)}. Name those in --coords and --features."
            )
        columns = replace(init.columns, target=columns.target, day_first=columns.day_first)
        data = replace(data, rows=columns.read(data.table))
    model = SpatialRegressor(
        config.model, config.arch, axes=len(columns.coords), features=columns.num_features, trees=config.table.trees
    )
    if init:
        model.load_own_state(init.model.own_state() | {"turns": model.turns, "calibration": model.calibration})
    return replace(data, columns=columns), model


def _roles(columns: Columns) -> list[list[tuple[str, str]]]:
    return [[(column.name.lower(), column.kind) for column in part] for part in (columns.coords, columns.features)]


def _facts(
    data: Measurements, model: SpatialRegressor, batches: PointBatches, config: TrainConfig, hardware: str
) -> dict[str, str]:
    columns, arch = data.columns, model.describe()["options"]
    named = [
        format_names((c.name + ("" if c.kind == "number" else f" ({c.kind})") for c in part), 12)
        for part in (columns.coords, columns.features)
    ]
    trees = f", {counted(len(model.turns), 'tree')} of branching {arch['branching']}" if model.uses_tree else ""
    samples = f"{counted(batches.batch_size, 'sample')} of {batches.size:,} rows"
    return {
        "Data": f"{Path(data.table.name).name}; rows: "
        + ", ".join(f"{len(rows):,} {split}" for split, rows in data.splits.items()),
        "Task": f"{columns.target.name} at {named[0]}" + (f", also from {named[1]}" if named[1] else ""),
        "Model": f"{config.model}, {count_parameters(model):,} parameters{trees}",
        "Training": schedule(config, hardware, batches=samples),
    }
