"""Estimates on a grid, as a GeoTIFF that is written a tile at a time."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import numpy as np

from foveal.data.io.tables import read_table
from foveal.data.modalities.tables.gaps import search_tree
from foveal.data.modalities.tables.points import Columns, Rows, degrees, named_pair, unwrapped
from foveal.errors import ConfigError, DatasetError
from foveal.tasks.regress.estimator import Estimator
from foveal.tasks.regress.queries import warn
from foveal.text import format_names, printable

MAX_CELLS = 10**9
_TILE = 256
_WGS84, _WEB_MERCATOR, _PROJECTED = 4326, 3857, 20_100  # The codes from the last, such as UTM's, are of projections.
_EAST, _NORTH = {"x", "east", "easting"}, {"y", "north", "northing"}


def plane(columns: Columns, coords: np.ndarray) -> list[int]:
    """Which coordinates run east and north: by their names, or else the first two that are numbers."""
    sphere, numbers = degrees(columns.coords, coords), [at for at, c in enumerate(columns.coords) if c.kind == "number"]
    return [sphere.longitude, sphere.latitude] if sphere else named_pair(columns.coords, _EAST, _NORTH) or numbers[:2]


class Map:
    """Its cells' centres start at the west and the north edge of the rows, so it lines up with a grid of those."""

    def __init__(self, estimator: Estimator, columns: Columns, step: Any, source: Any, crs: str | None) -> None:
        """`source` is None or a table. It gives the extent if it has places, and every other column."""
        context = estimator.context
        self.estimator, self.axes = estimator, plane(columns, context.coords)
        if len(self.axes) < 2:
            raise ConfigError("A map needs two coordinates that are numbers. Give a table of queries, not --grid.")
        self.step, self.sphere = _step(step), degrees(columns.coords, context.coords)
        self.epsg = _epsg(crs) or (_WGS84 if self.sphere else None)
        self.is_geographic = bool(self.sphere) or self.epsg == _WGS84
        if self.epsg == _WGS84 and (np.abs(context.coords[:, self.axes]) > [360, 90]).any():
            raise ConfigError(f"{crs} is in degrees, and the coordinates are not. Give --crs their own system.")
        if self.sphere and self.epsg and (self.epsg == _WEB_MERCATOR or self.epsg >= _PROJECTED):
            raise ConfigError(f"{crs} is a projection, but the coordinates are degrees. A map is not reprojected.")
        self.rows = self._nearest_of(columns, source)
        placed = self.rows if self.rows.placed.all() else context
        self.places = unwrapped(placed.coords, self.sphere)[:, self.axes]
        (self.west, south), (east, self.north) = self.places.min(0), self.places.max(0)
        height, width = (span / self.step + 1.5 for span in (self.north - south, east - self.west))
        if height * width > MAX_CELLS:
            raise ConfigError(
                f"--grid {step} gives {width:,.0f} × {height:,.0f} cells, over the limit of {MAX_CELLS:,}. Give a "
                "larger step, in the units of the coordinates."
            )
        self.shape = int(height), int(width)
        if min(self.shape) < 2:
            raise ConfigError(
                f"--grid {step} leaves a single row or column of cells, for the places span {east - self.west:g} × "
                f"{self.north - south:g}. Give a smaller step, in the units of the coordinates."
            )

    def _nearest_of(self, columns: Columns, source: Any) -> Rows:
        """The rows from the nearest of which a cell takes its other columns."""
        others = [c for at, c in enumerate(columns.coords) if at not in self.axes]
        if source is None:
            if others:
                names, example = format_names(c.name for c in others), ",".join(f"{c.name}=..." for c in others)
                raise ConfigError(f"A map is for one value of {names}. Give it after the model, as {example}.")
            warn(*["Each cell has the features of its nearest measurement."] * bool(columns.features))
            return self.estimator.context
        table = read_table(source, [c.name for c in (*others, *columns.features)])
        if len(table) > 1 or any(table.has(columns.coords[at].name) for at in self.axes):
            rows = columns.read(table, target=False)
            if not rows.placed.any():
                raise DatasetError(f"No row of {table.name} has every coordinate. Fill some in.")
            return rows.take(rows.placed)
        row, coords = (
            replace(columns, coords=tuple(others)).read(table, target=False),
            np.full((1, len(columns.coords)), np.nan),
        )
        if not row.placed[0]:
            raise DatasetError(f"{table.name} has an empty coordinate. Fill it in.")
        coords[:, [at for at in range(len(columns.coords)) if at not in self.axes]] = row.coords
        return row._replace(coords=coords)

    def tiles(self) -> Iterator[np.ndarray]:
        """Row by row, each with the mean and the standard deviation on its last axis."""
        varies = len(self.rows.values) > 1 and self.rows.coords.shape[1] + self.rows.features.shape[1] > 2
        search = search_tree(self.places) if varies else None
        for top in range(0, self.shape[0], _TILE):
            for left in range(0, self.shape[1], _TILE):
                down, across = (
                    np.arange(at, min(at + _TILE, n)) for at, n in zip((top, left), self.shape, strict=True)
                )
                places = np.stack(np.meshgrid(self.west + self.step * across, self.north - self.step * down), 2)
                places = places.reshape(-1, 2)
                cells = self.rows.take(search.query(places)[1] if search else np.zeros(len(places), int))
                cells.coords[:, self.axes] = places
                yield self.estimator(cells).figures()[:2].T.reshape(len(down), -1, 2).astype(np.float32)

    def write(self, path: Path, tiles: Iterator[np.ndarray]) -> None:
        """The tags are those of the OGC's GeoTIFF 1.1, and GDAL's for the bands' names."""
        import tifffile

        keys = {1025: 1}  # A pixel is an area.
        if self.epsg:
            keys |= {1024: 2, 2048: self.epsg} if self.is_geographic else {1024: 1, 3072: self.epsg}
        directory = [1, 1, 0, len(keys), *(x for key in sorted(keys) for x in (key, 0, 1, keys[key]))]
        corner = self.west - self.step / 2, self.north + self.step / 2
        target = escape(escape(printable(self.estimator.columns.target.name)))  # GDAL unescapes it twice.
        bands = "".join(
            f'<Item name="DESCRIPTION" sample="{at}" role="description">{name} of {target}</Item>'
            for at, name in enumerate(("mean", "std"))
        )
        tags: Any = [
            (33550, "d", 3, (self.step, self.step, 0)),
            (33922, "d", 6, (0, 0, 0, *corner, 0)),
            *[(34735, "H", len(directory), directory)] * bool(self.epsg),
            (42112, "s", 0, f"<GDALMetadata>{bands}</GDALMetadata>".encode()),
        ]
        tifffile.imwrite(
            path,
            tiles,
            shape=(*self.shape, 2),
            dtype="float32",
            tile=(_TILE, _TILE),
            photometric="minisblack",
            planarconfig="contig",
            compression="zlib",
            bigtiff=math.prod(self.shape) > 2**28,
            extratags=tags,
            metadata=None,
            maxworkers=1,
            buffersize=2**22,
        )


def _step(given: Any) -> float:
    try:
        step = float(given)
    except (TypeError, ValueError):
        step = math.nan
    if not 0 < step < math.inf:
        raise ConfigError(f"--grid takes a cell's side, above 0 and in the units of the coordinates; got {given}.")
    return step


def _epsg(crs: str | None) -> int | None:
    if crs is None:
        return None
    if not (found := re.fullmatch(r"(?i)(?:epsg:)?(\d{4,5})", str(crs).strip())) or not 1024 <= int(found[1]) < 32767:
        raise ConfigError(f"--crs takes an EPSG code, as in EPSG:28992; got {crs}.")
    return int(found[1])
