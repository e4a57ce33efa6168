"""Measurements at places or times: from a table's columns to numbers, and from those to a model's units."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch

from foveal.data.io.tables import Table
from foveal.data.missing import without_codes
from foveal.data.modalities.tables.gaps import search_tree
from foveal.data.modalities.tables.repeats import distinct_rows, find_rounded, same_places
from foveal.errors import DatasetError
from foveal.types import Points

MAX_AXES, MAX_FEATURES, MAX_CATEGORIES = 8, 256, 32
_LARGEST = 1e100  # So that squares stay finite.
OCTAVES = 5
RADIUS = 180 / np.pi
_ROUNDING = 0.005  # Of the gap between neighbours, and of the target's standard deviation.
_MIN_ROWS_FOR_SCALE, _WILD = 10, 10.5
_LONGITUDES, _LATITUDES = {"lon", "lng", "long", "longitude", "longitudes"}, {"lat", "latitude", "latitudes"}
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


@dataclass(frozen=True)
class Sphere:
    """Which coordinates are a longitude and a latitude. They become x and y in space, and z is one more axis."""

    longitude: int
    latitude: int
    centre: float = 0.0  # Of z, which has the scale of the other two.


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

    @property
    def measured(self) -> np.ndarray:
        """The coordinates, and then the value."""
        return np.column_stack([self.coords, self.values])

    def keys(self) -> np.ndarray:
        """Every column. They are equal, also in their bytes, for equal rows."""
        return np.nan_to_num(np.column_stack(self), copy=False, nan=np.inf) + 0.0


class Scaling(NamedTuple):
    """The origin and the unit of value that a context gives to itself and to its queries."""

    origin: np.ndarray
    centre: float
    scale: float
    far: bool = False  # Whether its places lie so far apart that float32 would blur neighbours.
    shift: float | None = None  # With one, the centre and the scale are those of log(value + shift).
    floor: float = -np.inf  # No estimate is lower,
    ceiling: float = np.inf  # or higher.
    usual: tuple[float, float] = -np.inf, np.inf  # The context's values count as no lower or higher than these.

    def standardised(self, values: np.ndarray) -> np.ndarray:
        if self.shift is not None:  # A new value may be one that has no logarithm.
            values = np.log(np.maximum(values + self.shift, (self.floor + self.shift) * 1e-3))
        return (values - self.centre) / self.scale


@dataclass(frozen=True)
class Columns:
    """What a model reads of a table. Distances are in units of the usual gap between neighbouring places."""

    target: Column
    coords: tuple[Column, ...]
    features: tuple[Column, ...] = ()
    gap: float = 1.0
    absolute: bool = False  # Whether the coordinates are features too, for models that know no distances.
    day_first: bool | None = None
    sphere: Sphere | None = None
    bounded: bool = False  # Whether estimates keep to the context's natural bounds, and its wild values are cut.
    shift: float | None = None  # If the target is skewed, so that the model reads log(value + shift).

    @property
    def axes(self) -> tuple[Column, ...]:
        """Those of `places`."""
        if not self.sphere:
            return self.coords
        return *self.coords, replace(self.coords[self.sphere.latitude], centre=self.sphere.centre)

    @property
    def scales(self) -> np.ndarray:
        return np.array([column.scale for column in self.axes])

    @property
    def spacing(self) -> tuple[float, str]:
        """The median distance from a place to its nearest neighbour, and the unit in which users see distances."""
        if len({(column.scale, column.kind) for column in self.axes}) > 1:
            return 1.0, "usual gaps between neighbours"
        size = self.gap * self.axes[0].scale
        return (size / 86_400, "days") if self.axes[0].kind == "date" else (size, "the coordinates' unit")

    def in_gaps(self, coords: np.ndarray) -> np.ndarray:
        return ((self.places(coords) - [column.centre for column in self.axes]) / (self.scales * self.gap)).clip(
            -1e12, 1e12
        )

    def places(self, coords: np.ndarray) -> np.ndarray:
        """Where the rows are, in a space whose distances are Euclidean. On the sphere a unit is a degree of arc."""
        if not self.sphere:
            return coords
        longitude, latitude = np.radians(coords[:, [self.sphere.longitude, self.sphere.latitude]]).T
        places = np.column_stack([coords, RADIUS * np.sin(latitude)])
        places[:, self.sphere.longitude] = RADIUS * np.cos(latitude) * np.cos(longitude)
        places[:, self.sphere.latitude] = RADIUS * np.cos(latitude) * np.sin(longitude)
        return places

    @property
    def inputs(self) -> list[str]:
        return [column.name for column in (*self.coords, *self.features)]

    @property
    def num_features(self) -> int:
        own = sum(len(c.categories) if c.kind == "text" else 1 + c.gaps for c in self.features)
        return own + self.absolute * len(self.axes) * (1 + 2 * OCTAVES)

    def sites(self, rows: Rows) -> np.ndarray | None:
        """Each row's site, if the table has a few sites that are measured again and again."""
        plain = [column.kind == "number" for column in self.coords]
        if all(plain) or not any(plain):
            return None
        places, sites = distinct_rows(rows.coords[:, plain])
        return sites if 2 < len(places) <= len(sites) / 2 else None

    def place_numbers(self, rows: Rows) -> np.ndarray:
        """Equal for rows at one place and time, and in no way set by the order of the rows."""
        return same_places(self.places(rows.coords) / self.scales)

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
        count, numbers = len(among.values), distinct_rows(np.concatenate([among.keys(), rows.keys()]))[1]
        last = np.full(numbers.max() + 1, -1)
        np.maximum.at(last, numbers[:count], np.arange(count))
        found = last[numbers[count:]]
        if (rest := (found < 0) & rows.complete).any():
            found[rest] = self.find_measured(rows.take(rest), among.measured)
        return found

    def find_measured(self, rows: Rows, among: np.ndarray) -> np.ndarray:
        """Likewise for complete rows, among the `measured` of others."""
        slack = np.array([c.scale * self.gap for c in self.coords] + [self.target.scale]) * _ROUNDING
        return find_rounded(rows.measured, among, slack)

    def scaling(self, context: Rows) -> Scaling:
        """A context brings its own mean and standard deviation, so new measurements need not resemble the old."""
        values, floor, ceiling = context.values, -np.inf, np.inf
        if self.bounded and (least := float(values.min())) >= 0:
            floor, ceiling = least / 2, next((top for top in (1, 100) if 0.995 * top <= values.max() <= top), np.inf)
        shift = self.shift if self.shift is not None and floor + self.shift > 0 else None
        usual = _without_wild(values, shift) if self.bounded else (-np.inf, np.inf)
        values = values.clip(*usual)
        values, unit = (values, self.target.scale) if shift is None else (np.log(values + shift), 1.0)
        centre, std = float(values.mean()), float(values.std())
        scale = max(std, 1e-12 * (abs(centre) or unit)) if len(values) >= _MIN_ROWS_FOR_SCALE else unit
        places = self.places(context.coords)
        gaps = np.ptp(places, axis=0) / (self.scales * self.gap)
        return Scaling(
            places.mean(0), centre, scale, bool(gaps.max() > _MAX_FLOAT32_GAPS), shift, floor, ceiling, usual
        )

    def encode(self, rows: Rows, scaling: Scaling) -> Points:
        """One sample. The rows must all be placed."""
        places, scales, parts = self.places(rows.coords), self.scales, [np.empty((len(rows.values), 0))]
        for column, cells in zip(self.features, rows.features.T[..., None], strict=True):
            if column.kind == "text":
                parts.append(cells == np.arange(len(column.categories)))
            else:  # The arcsinh tames long tails, and an empty cell counts as a usual one.
                parts.append(np.nan_to_num(np.arcsinh((cells - column.centre) / column.scale)))
                parts += [np.isnan(cells)] * column.gaps
        if self.absolute:
            place = (places - [c.centre for c in self.axes]) / scales
            angles = np.concatenate([place * 2**octave for octave in range(OCTAVES)], 1)
            parts += [np.arcsinh(place), np.sin(angles), np.cos(angles)]
        # A wild coordinate is merely far away: its square must stay finite in float32.
        coords = ((places - scaling.origin) / (scales * self.gap)).clip(-1e12, 1e12)
        arrays = coords, np.concatenate(parts, 1), scaling.standardised(rows.values.clip(*scaling.usual))
        types = np.float64 if scaling.far else np.float32, np.float32, np.float32
        return Points(*(torch.from_numpy(x.astype(dtype))[None] for x, dtype in zip(arrays, types, strict=True)))


def _without_wild(values: np.ndarray, shift: float | None) -> tuple[float, float]:
    """The least and the greatest, but for any that lie ten times the range of the rest beyond it."""
    even, few = values if shift is None else np.log(values + shift), 1 + len(values) // 200
    if len(values) < 2 * _MIN_ROWS_FOR_SCALE:
        return float(values.min()), float(values.max())
    low, high = np.partition(even, [few, -1 - few])[[few, -1 - few]]
    tame = values[np.abs(even - (low + high) / 2) <= (_WILD * (high - low) or np.inf)]
    return float(tame.min()), float(tame.max())


def named_pair(columns: Sequence[Column], *names: set[str]) -> list[int]:
    """The columns of numbers that have a word of each set in their names, if there is one for each."""
    words = [set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", c.name).lower())) for c in columns]
    found = [[at for at, own in enumerate(words) if own & x and columns[at].kind == "number"] for x in names]
    return [*found[0], *found[1]] if list(map(len, found)) == [1, 1] and found[0] != found[1] else []


def degrees(columns: Sequence[Column], coords: np.ndarray) -> Sphere | None:
    """If the names and the values of two coordinates are those of a longitude and a latitude."""
    pair = named_pair(columns, _LONGITUDES, _LATITUDES)
    return Sphere(*pair) if pair and (np.abs(coords[:, pair]) <= [360, 90]).all() else None


def unwrapped(coords: np.ndarray, sphere: Sphere | None) -> np.ndarray:
    """With longitudes in one piece, if the rows lie on both sides of the date line, or of 0° on a scale up to 360."""
    if not sphere:
        return coords
    given, coords = coords[:, sphere.longitude], coords.copy()
    # The margin keeps rows from all round the world as they are.
    options = given, (given + 180) % 360 - 180, given % 360
    coords[:, sphere.longitude] = min(options, key=lambda x: np.ptp(x) + 30 * (x is not given))
    return coords


def median_spacing(places: np.ndarray) -> float:
    """The median distance from a place to the nearest other one."""
    places = places[distinct_rows(places)[0]]
    if len(places) < 2:
        return 1.0
    distances = search_tree(places).query(places[:: max(1, len(places) // 2000)], [2])[0]
    return max(float(np.median(distances)), 1e-9)
