"""A table model's folder: the model, what it reads of a table, and the rows that it answers from."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from foveal.config import from_dict
from foveal.data.modalities.tables.points import Column, Columns, Rows
from foveal.errors import ModelError
from foveal.models.regressor import SpatialRegressor
from foveal.storage import files, folder
from foveal.storage.restoring import SavedFolder

_LARGEST = 1e100  # As in a table, so that squares stay finite.


class SavedField(NamedTuple):
    model: SpatialRegressor
    columns: Columns
    context: Rows  # The training rows, and then the validation rows.
    trained: int  # How many are training rows.
    config: dict[str, Any]


def columns_from(saved: dict[str, Any]) -> Columns:
    lists = {key: tuple(from_dict(Column, column) for column in saved[key]) for key in ("coords", "features")}
    return from_dict(Columns, saved | lists)


def read(path: Path) -> SavedField:
    """The model comes on the CPU, in evaluation mode."""
    saved = SavedFolder(path)
    if saved.holds != "regress":
        raise ModelError(f"{path} does not hold a table's model. Give a folder that was trained with --target.")
    spec = saved.spec()
    with saved.building():
        model = SpatialRegressor(**spec)
    with saved.reading():
        columns = columns_from(saved.config["columns"])
        if (len(columns.coords), columns.num_features) != (model.axes, model.features):
            raise ValueError("its columns do not match its model")
        _check_columns(columns)
    saved.fill(model)
    tensors = files.read_tensors(file := folder.current(path, folder.CONTEXT))
    with files.reading(file):
        return SavedField(model, columns, *_context(tensors, columns), saved.config)


def _check_columns(columns: Columns) -> None:
    every = columns.target, *columns.coords, *columns.features
    if not all(0 < scale <= 2 * _LARGEST for scale in (columns.gap, *(column.scale for column in every))):
        raise ValueError(f"its columns' scales must be above 0 and at most {_LARGEST:g}")
    if any(column.kind == "text" for column in (columns.target, *columns.coords)):
        raise ValueError("its target and coordinates cannot be text")


def _context(tensors: dict[str, torch.Tensor], columns: Columns) -> tuple[Rows, int]:
    if not all(tensors[name].is_floating_point() for name in Rows._fields) or tensors["trained"].dtype != torch.int64:
        raise ValueError("its tensors are of the wrong types")
    context = Rows(*(tensors[name].double().numpy() for name in Rows._fields))
    count, trained = context.values.size, int(tensors["trained"].sum())
    shapes = [(count, len(columns.coords)), (count, len(columns.features)), (count,)]
    if [part.shape for part in context] != shapes or not 0 < trained <= count:
        raise ValueError("its rows do not match the model's columns")
    if not context.complete.all() or any((np.abs(part) > _LARGEST).any() for part in context):
        raise ValueError("it holds numbers that are not finite")
    return context, trained
