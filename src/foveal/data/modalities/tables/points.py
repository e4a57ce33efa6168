"""Measurements at places or times: from a table's columns to numbers, and from those to a model's units."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree

from foveal.data.io.tables import Table
from foveal.data.missing import without_codes
from foveal.errors import DatasetError
from foveal.types import Points

MAX_AXES, MAX_FEATURES, MAX_CATEGORIES = 8, 256, 32
_LARGEST = 1e100  # So that squares stay finite.
OCTAVES = 5
_ROUNDING = 0.005  # Of the gap between neighbours, and of the target's standard deviation.
_MIN_ROWS_FOR_SCALE = 10
_MAX_FLOAT32_GAPS = 2**22


@dataclass(frozen=True)
class Column:
    name: str
    kind: Literal["number", "date", "text"] = "number"
    centre: float = 0.0
    scale: float = 1.0
    gaps: bool = False  # Whether training saw empty cells, which then get an input of their own.
    categories: tuple[str, ...] = ()  # Of text, the commonest.
    missing: tuple[float, ...] = ()  # The numbers that stand for an empty cell.
    bounds: tuple[float, float] | None = None  # Of its measurements, by which to recognise other such numbers.


class Rows(NamedTuple):
    """In the user's units, with NaN for an empty cell. A date is in seconds, and a text is its category's number."""

    coords: np.ndarray  # (n, axes)
    features: np.ndarray  # (n, columns)
    values: np.ndarray  # (n,)

    def take(self, which: np.ndarray) -> "Rows":
        return Rows(*(part[which] for part in self))

    @property
    def placed(self) -> np.ndarray:
        return ~np.isnan(self.coords).any(1)

    @property
    def complete(self) -> np.ndarray:
        return self.placed & ~np.isnan(self.values)

    def keys(self) -> list[bytes]:
        """Equal for equal rows."""
        return [row.tobytes() for row in np.nan_to_num(np.column_stack(self), nan=np.inf) + 0.0]


class Scaling(NamedTuple):
    """The origin and the unit of value that a context gives to itself and to its queries."""

    origin: np.ndarray
    centre: float
    scale: float
    far: bool = False  # Whether its places lie so far apart that float32 would blur neighbours.


@dataclass(frozen=True)
class Columns:
    """What a model reads of a table. Distances are in units of the usual gap between neighbouring places."""

    target: Column
    coords: tuple[Column, ...]
    features: tuple[Column, ...] = ()
    gap: float = 1.0
    absolute: bool = False  # Whether the coordinates are features too, for models that know no distances.
    day_first: bool | None = None

    @property
    def inputs(self) -> list[str]:
        return [column.name for column in (*self.coords, *self.features)]

    @property
    def num_features(self) -> int:
        own = sum(len(c.categories) if c.kind == "text" else 1 + c.gaps for c in self.features)
        return own + self.absolute * len(self.coords) * (1 + 2 * OCTAVES)

    def sites(self, rows: Rows) -> np.ndarray | None:
        """Each row's site, if the table has a few sites that are measured again and again."""
        plain = [column.kind == "number" for column in self.coords]
        if all(plain) or not any(plain):
            return None
        places, sites = np.unique(rows.coords[:, plain], axis=0, return_inverse=True)
        return sites.ravel() if 2 < len(places) <= len(sites) / 2 else None

    def read(self, table: Table, *, target: bool = True) -> Rows:
        def stacked(columns: tuple[Column, ...]) -> np.ndarray:
            return np.array([self._cells(table, c) for c in columns]).reshape(len(columns), len(table)).T

        values = self._cells(table, self.target) if target else np.full(len(table), np.nan)
        return Rows(stacked(self.coords), stacked(self.features), values)

    def _cells(self, table: Table, column: Column) -> np.ndarray:
        if column.kind == "text":
            codes = {text: code for code, text in enumerate(column.categories)}
            return np.array([codes.get(text, np.nan) for text in table.texts(column.name)], dtype=float)
        if column.kind == "date":
            with suppress(DatasetError):  # A file that shows its own order of day and month is believed.
                return table.dates(column.name)
            return table.dates(column.name, day_first=self.day_first)
        numbers = without_codes(table.numbers(column.name), column.missing, column.bounds)
        if (huge := np.abs(numbers) > _LARGEST).any():
            raise DatasetError(
                f"{table.place(int(huge.argmax()), column.name)}: {numbers[huge][0]:g} is "
                f"over the limit of {_LARGEST:g}. If it stands for a missing value, name it in --missing."
            )
        return numbers

    def find(self, rows: Rows, among: Rows) -> np.ndarray:
        """Where each row is among the others, or -1. A copy that was rounded on its way through a file counts too."""
        exact = {key: index for index, key in enumerate(among.keys())}
        found = np.array([exact.get(key, -1) for key in rows.keys()])  # noqa: SIM118
        slack = np.array([c.scale * self.gap for c in self.coords] + [self.target.scale]) * _ROUNDING
        own, others = (np.column_stack([x.coords, x.values]) / slack for x in (rows, among))
        others, firsts = np.unique(others, axis=0, return_index=True)
        rest = (found < 0) & rows.complete
        found[rest] = np.append(firsts, -1)[KDTree(others).query(own[rest], p=np.inf, distance_upper_bound=1)[1]]
        return found

    def scaling(self, context: Rows) -> Scaling:
        """A context brings its own mean and standard deviation, so new measurements need not resemble the old."""
        centre, std = float(context.values.mean()), float(context.values.std())
        scale = max(std, 1e-12 * (abs(centre) or self.target.scale))
        scale = scale if len(context.values) >= _MIN_ROWS_FOR_SCALE else self.target.scale
        gaps = np.ptp(context.coords, axis=0) / [column.scale * self.gap for column in self.coords]
        return Scaling(context.coords.mean(0), centre, scale, bool(gaps.max() > _MAX_FLOAT32_GAPS))

    def encode(self, rows: Rows, scaling: Scaling) -> Points:
        """One sample. The rows must all be placed."""
        scales, parts = np.array([c.scale for c in self.coords]), [np.empty((len(rows.values), 0))]
        for column, cells in zip(self.features, rows.features.T[..., None], strict=True):
            if column.kind == "text":
                parts.append(cells == np.arange(len(column.categories)))
            else:  # The arcsinh tames long tails, and an empty cell counts as a usual one.
                parts.append(np.nan_to_num(np.arcsinh((cells - column.centre) / column.scale)))
                parts += [np.isnan(cells)] * column.gaps
        if self.absolute:
            place = (rows.coords - [c.centre for c in self.coords]) / scales
            angles = np.concatenate([place * 2**octave for octave in range(OCTAVES)], 1)
            parts += [np.arcsinh(place), np.sin(angles), np.cos(angles)]
        # A wild coordinate is merely far away: its square must stay finite in float32.
        coords = ((rows.coords - scaling.origin) / (scales * self.gap)).clip(-1e12, 1e12)
        arrays = coords, np.concatenate(parts, 1), (rows.values - scaling.centre) / scaling.scale
        types = np.float64 if scaling.far else np.float32, np.float32, np.float32
        return Points(*(torch.from_numpy(x.astype(dtype))[None] for x, dtype in zip(arrays, types, strict=True)))


def median_spacing(places: np.ndarray) -> float:
    """The median distance from a place to the nearest other one."""
    places = np.unique(places, axis=0)
    if len(places) < 2:
        return 1.0
    distances = KDTree(places).query(places[:: max(1, len(places) // 2000)], [2])[0]
    return max(float(np.median(distances)), 1e-9)
