"""foveal's own layouts."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from foveal.config import Shards
from foveal.data.dataset import Dataset, Record
from foveal.data.io.tables import read_table
from foveal.data.items import Items
from foveal.data.job import Job
from foveal.data.layouts import Layout, boxes, clouds, masks, series, texts
from foveal.data.layouts.captions.read import has_captions, read_captions
from foveal.data.layouts.galleries.folders import list_images
from foveal.data.layouts.galleries.idx import idx_sets, read_idx
from foveal.data.layouts.labels.folders import read_labelled_images
from foveal.errors import ConfigError
from foveal.text import printable


def _unsharded(job: Job) -> Any:
    if job.config.shards != Shards():
        raise ConfigError(
            f"The shards settings are for WebDataset shards, and {printable(job.source)} is not. Leave them out."
        )
    return job.source


def _read_masks(job: Job) -> Dataset:
    found = masks.read_masked_images(job.path)
    splits = {split: [Record(x.image, target=x.mask) for x in pairs] for split, pairs in found.splits.items()}
    return Dataset(found.source, found.layout, splits, found.notes, meta=found)


def _read_boxes(job: Job) -> Dataset:
    found = boxes.read_boxes(job.source, skip_unreadable=job.config.skip_unreadable)
    splits = {split: [Record(x.path, target=x) for x in scenes] for split, scenes in found.splits.items()}
    return Dataset(found.source, found.layout, splits, found.notes, found.skipped)


def _read_unlabelled(job: Job) -> Dataset:
    return read_idx(job.path, sets) if (sets := idx_sets(job.path)) else list_images(job.path)


def as_dataset(found: Items) -> Dataset:
    splits = {split: [Record(x, x.label or "", x.labels, x.group) for x in own] for split, own in found.splits.items()}
    return Dataset(found.source, found.layout, splits, found.notes, found.skipped, replace(found, splits={}))


def _read_clouds(job: Job) -> Dataset:
    with ExitStack() as stack:
        bars: list[Any] = []

        def advance(done: int, total: int) -> None:
            if not bars:
                bars.append(stack.enter_context(job.console.counting("Reading clouds", total)))
            bars[0]()

        points, skip = job.config.cloud.mesh_points, job.config.skip_unreadable
        return as_dataset(clouds.read_clouds(job.path, mesh_points=points, skip_unreadable=skip, advance=advance))


def _read_series(job: Job) -> Dataset:
    config, own = job.config, job.config.series
    roles: Any = {"target": config.target, "id": own.id, "time": own.time, "group": own.group}
    roles |= {"features": config.features, "day_first": config.table.day_first}
    return as_dataset(series.read_series(job.path, **roles, labelled=job.labelled))


def _read_texts(job: Job) -> Dataset:
    own = job.config.text
    roles: Any = {"target": job.config.target, "columns": own.columns, "unit": own.unit, "length": own.length}
    return as_dataset(texts.read_texts(job.path, **roles, labelled=job.labelled))


def _read_table(job: Job) -> Dataset:
    """Its rows are too many to be records, so `meta` is the table."""
    config = job.config
    table = read_table(job.source, [str(config.target), *(config.coords or ()), *(config.features or ())])
    return Dataset(Path(job.source if isinstance(job.source, str | PathLike) else "table"), "a table", {}, meta=table)


_layout = partial(Layout, tentative=True)
CLASSES = _layout("classes", None, lambda job: read_labelled_images(_unsharded(job)))
BOXES = _layout("boxes", boxes.has_boxes, _read_boxes, task="detect")
CAPTIONS = _layout("captions", has_captions, lambda job: read_captions(_unsharded(job)), task="match")
MASKS = _layout("masks", masks.has_masks, _read_masks, task="segment")
UNLABELLED = _layout("images", None, _read_unlabelled, task="complete")
CLOUDS = _layout("point clouds", clouds.has_clouds, _read_clouds, "clouds", None)
SERIES = _layout("series", lambda x: series.has_series(x) or series.series_columns(x), _read_series, "series", None)
TEXTS = _layout("texts", texts.has_texts, _read_texts, "text", None)
TABLE = _layout("a table", None, _read_table, "table", "regress")
