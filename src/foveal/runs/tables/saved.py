"""A table model's folder: the model, what it reads of a table, and the rows that it answers from."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from foveal.config import TrainConfig, from_dict
from foveal.data.point_survey import Measurements
from foveal.data.points import Column, Columns, Rows
from foveal.errors import ModelError
from foveal.models.checkpoints import load_weights
from foveal.models.field import Field
from foveal.runs import files, folder


class SavedField(NamedTuple):
    model: Field
    columns: Columns
    context: Rows  # The training rows, and then the validation rows.
    trained: int  # How many are training rows.
    config: dict[str, Any]


def write(out: Path, model: Field, data: Measurements, config: TrainConfig) -> None:
    """All but the weights. Test rows stay out of the context, so that `eval` can score them."""
    rows = {name: torch.from_numpy(part) for name, part in data.split("train", "val")._asdict().items()}
    files.write_tensors(out / folder.CONTEXT, rows | {"trained": torch.tensor(len(data.splits["train"]))})
    folder.describe(out, "regress", model, columns=asdict(data.columns), training=asdict(config))


def columns_from(saved: dict[str, Any]) -> Columns:
    lists = {key: tuple(from_dict(Column, column) for column in saved[key]) for key in ("coords", "features")}
    return from_dict(Columns, saved | lists)


def read(path: Path) -> SavedField:
    """The model comes on the CPU, in evaluation mode."""
    config = folder.read_config(path)
    if config["task"] != "regress":
        raise ModelError(f"{path} does not hold a table's model. Give a folder that was trained with --target.")
    folder.require_weights(path)
    with files.reading(path / folder.CONFIG), torch.random.fork_rng(devices=[]):
        model, columns = Field(**config["model"]), columns_from(config["columns"])
        if (len(columns.coords), columns.num_features) != (model.axes, model.features):
            raise ValueError("its columns do not match its model")
    load_weights(model, files.read_tensors(path / folder.WEIGHTS), path / folder.WEIGHTS)
    tensors = files.read_tensors(path / folder.CONTEXT)
    with files.reading(path / folder.CONTEXT):
        context, trained = (
            Rows(*(tensors[name].double().numpy() for name in Rows._fields)),
            int(tensors["trained"].sum()),
        )
        count = len(context.values)
        shapes = [(count, len(columns.coords)), (count, len(columns.features)), (count,)]
        if [part.shape for part in context] != shapes or not 0 < trained <= count:
            raise ValueError("its rows do not match the model's columns")
        if not (np.isfinite(context.coords).all() and np.isfinite(context.values).all()):
            raise ValueError("it holds numbers that are not finite")
    return SavedField(model.eval(), columns, context, trained, config)
