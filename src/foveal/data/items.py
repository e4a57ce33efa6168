"""Point clouds, series and texts: inputs of any length, as the `input` of a record."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foveal.errors import DatasetError

MAX_CLASSES = 10_000
MAX_PARTS = 1000  # Classes of points or time points, whose confusions are counted in a full matrix.


class Item(NamedTuple):
    """One input, with n elements: points, time points, or bytes or symbols.

    If each element has a label, the record's `target` is (n,): indices into `ItemMeta.parts`, and -1 for none.
    """

    name: str  # For people: a file's path, or the file and the place in it.
    values: np.ndarray  # A cloud's (n, 3), (n, 6) with normals; a series' (n, channels) with NaN gaps; a text's (n,).
    times: np.ndarray | None = None  # A series' own, (n,), rising, float64 or int64. None for only an order.
    second: np.ndarray | None = None  # The other text of a pair.
    path: Path | None = None  # A cloud's file, if its labels may be written into a copy.

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class ItemMeta:
    """The `meta` of a data set of items."""

    channels: list[str] = field(default_factory=list)  # A series' names, or the symbols that a text's values index.
    parts: list[str] = field(default_factory=list)  # The names of the labels of elements.
    columns: dict[str, Any] = field(default_factory=dict)  # The arguments that the reader chose.
    dated: bool = False  # Whether a series' times are dates, as seconds since 1970 in UTC.
    day_first: bool | None = None  # As those dates show, if they do.
    length: int | None = None  # After which the texts were cut.


def check_classes(name: str, count: int, *, each: bool = False) -> None:
    if count > (limit := MAX_PARTS if each else MAX_CLASSES):
        raise DatasetError(
            f"{name} is over the limit of {limit:,} classes. Check that its labels are not ids or measurements, "
            "or merge the rare ones."
        )
