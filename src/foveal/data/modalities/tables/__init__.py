"""Rows of a table: measurements at places or times."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from foveal.config import TrainConfig, from_dict
from foveal.data.dataset import Dataset
from foveal.data.job import Job, TrainingJob
from foveal.data.modalities import Modality
from foveal.data.modalities.tables.measurements import Measurements, measure
from foveal.data.modalities.tables.points import MAX_AXES, MAX_FEATURES, Column, Columns, Rows, Sphere
from foveal.data.seen import Index
from foveal.errors import ConfigError
from foveal.storage.restoring import SavedFolder
from foveal.text import printable, stem_of

_LARGEST = 1e100  # As in a table, so that squares stay finite.


class Tables(Modality):
    name, noun, subject, file_per_input = "table", "row", "a table", False
    preprocessing: Columns

    @classmethod
    def inherited(cls, init: SavedFolder, config: TrainConfig) -> dict[str, Any]:
        """A run reads the same columns as --init did, unless it names its own."""
        before = {} if config.target or config.coords else init.config.get("training") or {}
        return {key: before[key] for key in ("target", "coords", "features", "missing") if before.get(key)}

    @classmethod
    def configure(cls, job: TrainingJob) -> TrainingJob:
        config = job.config
        if isinstance(job.source, str | os.PathLike) and job.path.is_dir():
            raise ConfigError(
                f"{printable(job.path)} is a folder, but the settings are for a table. Give the table's file, or leave "
                "out whichever asks for one: --target, --coords, --task regress, or the model in --model or --init."
            )
        if not (config.target and config.coords):
            raise ConfigError(
                "For a table, name the column to predict and those that say where or when: --target zinc --coords x,y. "
                "For labelled series add --series.id, and for texts --text.columns. A list of images must be CSV, and "
                "takes no --target: name its columns path and label."
            )
        if len(config.coords) > MAX_AXES or len(config.features or ()) > MAX_FEATURES:
            raise ConfigError(f"Name at most {MAX_AXES} columns in --coords, and {MAX_FEATURES} in --features.")
        return job

    @classmethod
    def inspect(cls, data: Dataset, job: Job) -> Dataset:
        return data

    @classmethod
    def with_groups(cls, data: Dataset, job: Job) -> Dataset:
        """`split` reads their column."""
        return data

    @classmethod
    def index(cls, data: Dataset) -> Index:
        return {}

    @classmethod
    def split(cls, data: Dataset, job: Any) -> Measurements:
        chosen = job.resumed or "val_fraction" in job.asked.get("input", {})
        return measure(data, job, job.config.input.val_fraction if chosen else None)

    def describe(self) -> dict[str, Any]:
        own, unset = asdict(self.preprocessing), {"sphere": None, "bounded": False, "shift": None}
        return {"columns": {key: x for key, x in own.items() if key not in unset or x is not unset[key]}}

    def parse_inputs(self, words: Sequence[str]) -> list[Any]:
        """Files, and the rows that queries such as x=1.5,y=2 stand for. With spaces for its commas, it is one query."""
        pairs = [re.fullmatch(r"([^=,]+)=[^=,]*,?", word) for word in words if not os.path.exists(word)]
        if words and len({pair[1] for pair in pairs if pair}) == len(words):
            words = [",".join(word.removesuffix(",") for word in words)]
        return [_query(word) for word in words]

    @classmethod
    def figure_name(cls, source: Any, row: int) -> str:
        return f"{stem_of(source)[1]}-row{row}" if isinstance(source, str) else "query"


def _query(source: str) -> str | dict[str, list[str]]:
    if os.path.exists(source) or not re.search(r"=|^[-+\d.,]+$", source):
        return source
    parts = [part.partition("=") for part in source.split(",")]
    cells = {name.strip(): [cell] for name, equals, cell in parts if equals}
    if len(cells) < len(parts):
        raise ConfigError(f"{source} is no file. For one query, name each column once, as in x=1500.5,y=2.")
    return cells


def saved_columns(saved: Mapping[str, Any]) -> Columns:
    lists = {key: tuple(from_dict(Column, column) for column in saved[key]) for key in ("coords", "features")}
    sphere = from_dict(Sphere, saved["sphere"]) if saved.get("sphere") else None
    columns = replace(from_dict(Columns, {**saved, **lists, "sphere": None}), sphere=sphere)
    if sphere and len({sphere.longitude, sphere.latitude} & set(range(len(columns.coords)))) < 2:
        raise ValueError("its longitude and latitude are not two of its coordinates")
    every = columns.target, *columns.coords, *columns.features
    if not all(0 < scale <= 2 * _LARGEST for scale in (columns.gap, *(column.scale for column in every))):
        raise ValueError(f"its columns' scales must be above 0 and at most {_LARGEST:g}")
    if any(column.kind == "text" for column in (columns.target, *columns.coords)):
        raise ValueError("its target and coordinates cannot be text")
    return columns


def saved_rows(tensors: dict[str, torch.Tensor], columns: Columns) -> tuple[Rows, int]:
    """The training rows and then the validation rows, and how many are the former."""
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
