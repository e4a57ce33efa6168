"""The model and the settings that a new run on a table starts with."""

from dataclasses import replace
from typing import Any

from foveal.config import TrainConfig, from_dict, overlay, unknown_name
from foveal.config.training import flatten
from foveal.data.job import TrainingJob
from foveal.data.modalities.tables.measurements import Measurements
from foveal.data.modalities.tables.points import Columns
from foveal.errors import ConfigError
from foveal.models.kriging import KRIGING, OPTIONS, Kriging
from foveal.models.regressor import SpatialRegressor
from foveal.models.retreever import QUERY_MODELS
from foveal.tasks.regress.answering import Answering
from foveal.text import format_names

_NEARBY = {"embed_dim": 32, "encoder": "none", "depth": 2, "distance_bias": True}
_ARCH: dict[str, dict[str, Any]] = {
    KRIGING: OPTIONS,
    "retreever": {**_NEARBY, "branching": 8, "aggregation": "mean"},
    "cross_attention": _NEARBY,
    "perceiver_io": {"embed_dim": 32, "depth": 2, "num_latents": 32},
}
_ROWS_A_STEP, _QUERIES_A_STEP = 4096, 128


def start(job: TrainingJob, init: Answering | None, data: Measurements) -> tuple[TrainConfig, Any, Measurements]:
    spec = init.model.describe() if init else {}
    name = _name(job, spec.get("name"))
    if init and (name != spec["name"] or job.config.arch):
        raise ConfigError(f"--init decides the model, {spec['name']}. Leave out --model and --arch.")
    defaults = {"lr": 0.01 if name == KRIGING else 0.003, "arch": spec["options"] if init else _ARCH[name]}
    config = from_dict(TrainConfig, overlay(overlay(defaults, job.asked), {"model": name}))
    # An encoder would be blind without the coordinates, and so would attention that knows no distances.
    absolute = name != KRIGING and (not config.arch.get("distance_bias") or config.arch.get("encoder") != "none")
    data = replace(data, columns=(columns := replace(data.columns, absolute=absolute)))
    if init:
        if _roles(columns) != _roles(init.columns):
            names = format_names(init.columns.inputs, 20)
            raise ConfigError(f"--init reads {names}. Name those in --coords and --features.")
        own: Any = {key: getattr(columns, key) for key in ("target", "day_first", "bounded", "shift")}
        columns = (data := data.with_columns(replace(init.columns, **own))).columns
    model: Any
    count, sizes = len(data.splits["train"]), {"axes": len(columns.axes), "features": columns.num_features}
    if name == KRIGING:
        model, epochs, batch = Kriging(name, config.arch, **sizes), 16, _QUERIES_A_STEP
    else:
        model, epochs = (
            SpatialRegressor(name, config.arch, **sizes, trees=config.table.trees),
            16 if count < 1000 else 60,
        )
        batch = min(16, max(1, _ROWS_A_STEP // min(config.table.rows, count)))
    if init:
        kept = {key: x for key, x in model.own_state().items() if key in ("turns", "calibration")}
        model.load_own_state(init.model.own_state() | kept)
    config = replace(
        config,
        epochs=None if config.minutes else config.epochs or epochs,
        batch_size=config.batch_size or batch,
        input=replace(config.input, val_fraction=data.val_fraction),
    )
    return config, model, data


def _name(job: TrainingJob, inherited: str | None) -> str:
    """A setting that only ReTreever and its baselines have asks for ReTreever."""
    ours = {"table.day_first", "table.queries", "table.log", *(f"arch.{key}" for key in OPTIONS)}
    asked = (key for key, value in flatten(job.asked) if value is not None and key not in ours)
    theirs = [key for key in asked if key.startswith(("table.", "policy.", "arch."))]
    name = (job.config.model or inherited or ("retreever" if theirs else KRIGING)).lower()
    if name not in _ARCH:
        raise ConfigError(unknown_name("model for a table", name, [KRIGING, *QUERY_MODELS]))
    if name == KRIGING and theirs:
        raise ConfigError(f"kriging has no {theirs[0]}. Leave it out, or use --model retreever.")
    return name


def _roles(columns: Columns) -> list[list[tuple[str, str]]]:
    return [[(column.name.lower(), column.kind) for column in part] for part in (columns.coords, columns.features)]
