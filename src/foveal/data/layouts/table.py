"""A table of measurements, in a file or in memory."""

from os import PathLike
from pathlib import Path

from foveal.data.dataset import Dataset
from foveal.data.io.tables import read_table
from foveal.data.job import Job
from foveal.data.layouts import Layout


def _read(job: Job) -> Dataset:
    """Its rows are too many to be records, so `meta` is the table."""
    config = job.config
    table = read_table(job.source, [str(config.target), *(config.coords or ()), *(config.features or ())])
    return Dataset(Path(job.source if isinstance(job.source, str | PathLike) else "table"), "a table", {}, meta=table)


LAYOUT = Layout("a table", None, _read, "table", "regress", tentative=True)
