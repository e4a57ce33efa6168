"""A sliding window over an image of any size, with the overlaps blended."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from foveal.data.io.images.mask_regions import TIFF_TILE
from foveal.data.layouts.masks import IGNORED
from foveal.data.modalities.images.large import LargeImage, blank_colour
from foveal.data.modalities.images.preprocess import Preprocessing, to_pixels
from foveal.data.modalities.images.windows import Box, Tiling, padded_to, size_of
from foveal.models.image_tokens import rounded_up
from foveal.models.segmenter import Segmenter
from foveal.tasks.segment.decoding import coarse_logits

_BATCH_PIXELS = 2**19
_RUN, _STRIPED_RUN = 8, 32  # Tiles or chunks that are read at once. A strip is decoded whole for each read.
_MAX_BLANKS = 256


class Chunk(NamedTuple):
    """A square of the result, at the original's resolution."""

    rows: slice
    columns: slice
    classes: np.ndarray  # int16, and `IGNORED` for nodata.
    logits: Float[Tensor, "classes h w"] | None  # None if it is all nodata.


class _Tile(NamedTuple):
    coarse: Float[Tensor, "classes h w"] | None  # None if it is all nodata.
    has_nodata: bool


class _Axis:
    """The tiles along one axis. Their weights rise linearly from each edge, over the overlap, and add up to 1."""

    def __init__(self, start: int, length: int, scaled: int, tile: int, stride: int, tiling: Tiling) -> None:
        self.starts, self.tile = tiling.starts(scaled, tile), min(tile, scaled)
        self._start, self._length, self._ratio = start, length, scaled / length
        self._covered, self._ramp = rounded_up(tile, stride), max(tiling.overlap * tile, 1e-3)
        self.chunks = [slice(x, min(x + TIFF_TILE, length)) for x in range(0, length, TIFF_TILE)]

    def original(self, scaled: int) -> float:
        return self._start + min(scaled / self._ratio, self._length)

    def weights(self, chunk: slice) -> dict[int, tuple[slice, Tensor, Tensor]]:
        """By tile: its part of the chunk, where in the tile those pixels lie, from 0 to 1, and their weights."""
        places = (torch.arange(chunk.start, chunk.stop, dtype=torch.float64) + 0.5) * self._ratio
        first, last = np.searchsorted(self.starts, [float(places[0]) - self.tile, float(places[-1])], "right").tolist()
        inside = places - torch.tensor(self.starts[first:last])[:, None]
        weights = (
            (inside.minimum(self.tile - inside) / self._ramp).clamp(1e-6, 1) * (inside >= 0) * (inside < self.tile)
        )
        weights, found = weights / weights.sum(0), {}
        for index, (own, weight) in enumerate(zip(inside, weights, strict=True), first):
            if len(used := weight.nonzero()):
                part = slice(int(used[0]), int(used[-1]) + 1)
                found[index] = part, (own[part] / self._covered).float(), weight[part].float()
        return found


def _interpolation(places: Tensor, weights: Tensor, cells: int) -> Float[Tensor, "pixels cells"]:
    """The matrix of linear interpolation between the centres of `cells`, times the weights."""
    distances = (places * cells - 0.5).clamp(0, cells - 1)[:, None] - torch.arange(cells)
    return (1 - distances.abs()).clamp_(min=0) * weights[:, None]


class SlidingWindow:
    """Iterating gives the chunks of a box, row by row.

    Only the head's coarse logits are kept, for the rows of tiles under the current chunks. Enlarging and blending are
    both separable, so a tile's part of a chunk is two matrix multiplications.
    """

    def __init__(
        self,
        model: Segmenter,
        frame: Preprocessing,
        tiling: Tiling,
        image: LargeImage,
        box: Box,
        finite: Callable[[Tensor], Tensor] = lambda logits: logits,
        advance: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`advance` is told of the tiles that are done."""
        self._model, self._frame, self._image, self._box = model, frame, image, box
        self._finite, self._advance = finite, advance
        size, tile = size_of(box), (frame.width, frame.height)
        self._across, self._down = (
            _Axis(box[i], size[i], tiling.scaled(size)[i], tile[i], model.stride, tiling) for i in (0, 1)
        )
        self._run = _STRIPED_RUN if image.is_striped else _RUN
        self._blanks: dict[tuple[int, ...], Tensor] = {}  # The first blank tile of a colour answers for the rest.
        self._missing: tuple[Box, np.ndarray | None] | None = None

    def __iter__(self) -> Iterator[Chunk]:
        columns, tiles = [(x, self._across.weights(x)) for x in self._across.chunks], dict[int, list[_Tile]]()
        for rows in self._down.chunks:
            down = self._down.weights(rows)
            tiles = {row: tiles[row] for row in down if row in tiles}
            tiles |= {row: self._row(row) for row in down if row not in tiles}
            for chunk, across in columns:
                parts = [(tiles[row][column], y, x) for row, y in down.items() for column, x in across.items()]
                yield self._blended(rows, chunk, parts)

    def _blended(self, rows: slice, columns: slice, parts: list[tuple[_Tile, tuple, tuple]]) -> Chunk:
        shape, logits = (rows.stop - rows.start, columns.stop - columns.start), None
        for (coarse, _), (ys, *down), (xs, *across) in parts:
            if coarse is not None:
                logits = coarse.new_zeros(len(coarse), *shape) if logits is None else logits
                left = _interpolation(down[0], down[1], coarse.shape[1]).to(coarse)
                right = _interpolation(across[0], across[1], coarse.shape[2]).to(coarse)
                logits[:, ys, xs] += left @ coarse @ right.T
        if logits is None:
            return Chunk(rows, columns, np.full(shape, IGNORED, np.int16), None)
        classes = logits.max(0).indices.short().cpu().numpy()
        if any(tile.has_nodata for tile, _, _ in parts) and (missing := self._nodata(rows, columns)) is not None:
            classes[missing] = IGNORED
        return Chunk(rows, columns, classes, logits)

    def _nodata(self, rows: slice, columns: slice) -> np.ndarray | None:
        """At the original's resolution, which the tiles may not have."""
        left, top, right, _ = self._box
        start = columns.start - columns.start % (run := self._run * TIFF_TILE)
        box = left + start, top + rows.start, min(left + start + run, right), top + rows.stop
        if self._missing is None or self._missing[0] != box:
            self._missing = box, self._image.read(box, size_of(box)).missing
        missing = self._missing[1]
        return None if missing is None else missing[:, columns.start - start : columns.stop - start]

    def _row(self, row: int) -> list[_Tile]:
        across, down, tiles = self._across, self._down, []
        top, bottom = (down.original(down.starts[row] + y) for y in (0, down.tile))
        for first in range(0, len(across.starts), self._run):
            starts = across.starts[first : first + self._run]
            box = across.original(starts[0]), top, across.original(starts[-1] + across.tile), bottom
            image, missing = self._image.read(box, (starts[-1] + across.tile - starts[0], down.tile))
            pixels, spans = to_pixels(image), [slice(x - starts[0], x - starts[0] + across.tile) for x in starts]
            holes = [np.False_ if missing is None else missing[:, span] for span in spans]
            present = [pixels[..., span] for span, own in zip(spans, holes, strict=True) if not own.all()]
            logits = iter(self._logits(present))
            tiles += [_Tile(None if own.all() else next(logits), bool(own.any())) for own in holes]
            self._advance(len(starts))
        return tiles

    def _logits(self, tiles: list[Tensor]) -> list[Tensor]:
        frame, colours = self._frame, list(map(blank_colour, tiles))
        keys = [index if colour is None else colour for index, colour in enumerate(colours)]
        new = [key for key in dict.fromkeys(keys) if key not in self._blanks]
        found: dict[object, Tensor] = {key: self._blanks[key] for key in self._blanks.keys() & keys}
        step = max(1, _BATCH_PIXELS // (frame.height * frame.width))
        for batch in (new[start : start + step] for start in range(0, len(new), step)):
            inputs = frame.normalise(torch.stack([padded_to(tiles[keys.index(key)], frame) for key in batch]))
            found |= zip(batch, self._finite(coarse_logits(self._model, inputs)).float().contiguous(), strict=True)
        for key in new:
            if isinstance(key, tuple) and len(self._blanks) < _MAX_BLANKS:
                self._blanks[key] = found[key].clone()
        return [found[key] for key in keys]
