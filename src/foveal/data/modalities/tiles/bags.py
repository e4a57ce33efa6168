"""The patch features of whole images. "Bag" is the word of multiple-instance learning."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from foveal.data.batches import ShuffledBatches
from foveal.data.dataset import Record
from foveal.data.io.images.decoding import ImageSource
from foveal.data.modalities import InputSet
from foveal.data.modalities.frozen import FrozenEncoder
from foveal.data.modalities.images.large import LargeImage
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.data.modalities.tiles.grid import Grid
from foveal.models.tiles.classifier import CONTEXT, TileClassifier
from foveal.models.tiles.selector import COARSE, Glimpse
from foveal.parallel import world

MAX_PATCHES = 2**16  # In a bag. Of a larger image each tile gives its share, so memory does not grow with it.

_BATCH_PATCHES, _GPU_BATCH_PATCHES = 2**11, 2**15

Saliency = Callable[[Tensor], Tensor]
Encoded = tuple[int, int, Tensor]  # A tile's row and column, and its own patches: (rows, columns, d).


class Bag(NamedTuple):
    features: Float[Tensor, "n d"]  # In float16.
    places: Int[Tensor, "n 2"]  # The row and column of each patch.
    mean: Float[Tensor, " d"]  # Of every patch that was read, kept or not.
    grid: Grid
    tiles_read: int

    @property
    def coords(self) -> Float[Tensor, "n 2"]:
        return (self.places + 0.5) / self.grid.sides


class TileReader:
    """From images to bags, through the model's backbone and the cache."""

    def __init__(self, model: TileClassifier, frame: Preprocessing) -> None:
        self.model, self.frame = model, frame

    def open(self, source: ImageSource, scale: float | None = None) -> LargeImage:
        return LargeImage(source, self.frame.decoding, self.frame.channels, scale or self.model.scale)

    def grid(self, size: tuple[int, int], shrinking: int = 1) -> Grid:
        return Grid(size, self.model.scale / shrinking, self.frame, self.model.stride)

    def coarse_view(self, image: LargeImage, saliency: Saliency) -> Bag:
        grid = self.grid(image.size, COARSE)
        return _gathered(grid, self._encoded(image, grid, None, self.model.blank), saliency)

    def bag(self, image: LargeImage, budget: float = 1.0) -> Bag:
        """For a fitted model. With a `budget`, of the fraction of the tiles that its selector ranks highest."""
        grid, probe, chosen = self.grid(image.size), self.model.head.probe, None
        if (count := max(1, math.floor(budget * grid.tiles + 1e-9))) < grid.tiles:
            chosen = np.zeros(grid.shape, bool)
            chosen.flat[self.ranking(image, grid)[:count]] = True
        saliency = None if probe.top is None else lambda x: probe.evidence(probe(x.to(probe.weight))).cpu()
        return self.read(image, grid, saliency, chosen)

    @torch.no_grad()
    def ranking(self, image: LargeImage, grid: Grid) -> np.ndarray:
        """Tiles by their indices, the most promising first. Where all patches count alike, in a fixed random order."""
        selector = self.model.head.selector
        scores = torch.rand(grid.tiles, generator=torch.Generator().manual_seed(0))
        if self.model.head.probe.top is not None:
            glimpse = self.glimpse(self.coarse_view(image, self._coarse_saliency), grid)
            found = selector(Glimpse(glimpse.features.to(selector.saliency.weight), glimpse.places.to(self._device)))
            scores = (scores - 1e4).index_put((_indices(glimpse, grid),), found[0].float().cpu())
        return scores.argsort(descending=True, stable=True).numpy()

    def glimpse(self, coarse: Bag, grid: Grid) -> Glimpse:
        """A coarse patch speaks for every tile that it reaches into."""
        corners = torch.tensor([[-1, -1], [-1, 1], [1, -1], [1, 1]]) * 0.4 / coarse.grid.sides
        order = self._coarse_saliency(coarse.features).argsort(descending=True, stable=True)
        tiles = grid.tile_at((coarse.coords[order, None] + corners).flatten(0, 1))
        shown, first = map(torch.from_numpy, np.unique(tiles.numpy(), return_index=True))
        places = torch.stack([shown // grid.shape[1], shown % grid.shape[1]], 1)
        return Glimpse(coarse.features[order[first // len(corners)]].float(), places)

    def read(self, image: LargeImage, grid: Grid, saliency: Saliency | None, chosen: np.ndarray | None = None) -> Bag:
        return _gathered(grid, self._in_context(image, grid, chosen), saliency)

    def _in_context(self, image: LargeImage, grid: Grid, chosen: np.ndarray | None) -> Iterator[Encoded]:
        """Each patch is averaged with the one over it in a smaller view. Only the current rows of that are kept."""
        wider, held = self.grid(image.size, CONTEXT), dict[tuple[int, int], Tensor]()
        for row, group in groupby(self._encoded(image, grid, chosen, self.model.blank), lambda tile: tile[0]):
            tiles, down = list(group), wider.rows.over(grid.rows, row)
            across = {column: wider.columns.over(grid.columns, column) for _, column, _ in tiles}
            held, lacking = {key: x for key, x in held.items() if key[0] in down}, np.zeros(wider.shape, bool)
            for key in {(y, x) for y in down for own in across.values() for x in own} - held.keys():
                lacking[key] = True
            held |= {(y, x): patches for y, x, patches in self._encoded(image, wider, lacking, -1)}
            for _, column, patches in tiles:
                parts = ([held[y, x][ys][:, xs] for x, xs in across[column].items()] for y, ys in down.items())
                yield row, column, patches / 2 + torch.cat([torch.cat(part, 1) for part in parts]) / 2

    def _encoded(self, image: LargeImage, grid: Grid, chosen: np.ndarray | None, blank: float) -> Iterator[Encoded]:
        """If all tiles are blank, the first is read after all, so that there is an answer."""
        most = _BATCH_PATCHES if self._device.type == "cpu" else _GPU_BATCH_PATCHES
        size, tiles = max(1, most // (grid.rows.tile * grid.columns.tile)), grid.read(image, blank, chosen)
        batch = list(islice(tiles, size)) or list(islice(grid.read(image, -1, chosen), 1))
        while batch:
            features = self._encode(torch.stack([pixels for *_, pixels in batch]), torch.float16)
            for (row, column, _), own in zip(batch, features.unflatten(1, (grid.rows.tile, -1)), strict=True):
                rows, columns = grid.rows.own(row), grid.columns.own(column)
                yield row, column, own[rows - grid.rows.starts[row]][:, columns - grid.columns.starts[column]]
            batch = list(islice(tiles, size))

    def encode(self, pixels: Tensor) -> Float[Tensor, "tiles patches d"]:
        like = self.model.head.probe.weight
        return self.model.encode(self.frame.normalise(pixels.to(like.device)).to(like.dtype))

    @cached_property
    def _encode(self) -> FrozenEncoder:
        shape = 1, self.frame.channels, self.frame.height, self.frame.width
        example = 255 * torch.rand(shape, generator=torch.Generator().manual_seed(0))
        return FrozenEncoder(self.model.tower.trunk, self.encode, example)

    @property
    def _device(self) -> torch.device:
        return self.model.head.probe.weight.device

    def _coarse_saliency(self, features: Tensor) -> Tensor:
        layer = self.model.head.selector.saliency
        return layer(features.to(layer.weight))[:, 0].cpu()


@torch.no_grad()
def _gathered(grid: Grid, tiles: Iterable[Encoded], saliency: Saliency | None) -> Bag:
    """If not all patches can be kept, half are each tile's most salient and the rest are drawn at random."""
    share = max(1, MAX_PATCHES // grid.tiles) if grid.patches > MAX_PATCHES else grid.patches
    features, places, total, count = [], [], torch.zeros((), dtype=torch.float64), 0
    for row, column, patches in tiles:
        own = patches.flatten(0, 1)
        total, count, kept = total + own.sum(0, dtype=torch.float64), count + len(own), torch.arange(len(own))
        if len(own) > share:
            draws = torch.rand(len(own), generator=torch.Generator().manual_seed(row * grid.shape[1] + column))
            if saliency:
                draws[saliency(own).topk(-(-share // 2)).indices] = 2
            kept = draws.topk(share).indices
        features.append(own[kept])
        places.append(torch.cartesian_prod(grid.rows.own(row), grid.columns.own(column))[kept])
    return Bag(torch.cat(features), torch.cat(places), (total / count).float(), grid, len(features))


def _indices(glimpse: Glimpse, grid: Grid) -> Tensor:
    return glimpse.places[:, 0] * grid.shape[1] + glimpse.places[:, 1]


def unusualness(features: Tensor) -> Tensor:
    """A tile's saliency before there is a probe."""
    return (features.float() - features.float().mean(0)).square().sum(1)


class Shelf:
    """Where a run keeps its bags: in memory up to `room` bytes, and then in temporary files that are mapped."""

    def __init__(self, room: float) -> None:
        self.room, self._count = room, 0
        self._folder: TemporaryDirectory[str] | None = None

    def put(self, bag: Bag) -> Bag:
        if bag.features.nbytes <= self.room:
            self.room -= bag.features.nbytes
            return bag
        self._folder = self._folder or TemporaryDirectory(prefix="foveal-", ignore_cleanup_errors=True)
        self._count += 1
        (path := Path(self._folder.name, str(self._count))).write_bytes(bag.features.numpy().data)
        mapped = torch.from_file(str(path), False, bag.features.numel(), dtype=torch.float16)
        return bag._replace(features=mapped.view_as(bag.features))

    def close(self) -> None:
        if self._folder:
            self._folder.cleanup()


class TileSet(InputSet):
    """With a `shelf` each bag is read once. Those for `fitting` the probe cannot depend on it."""

    def __init__(
        self,
        records: Sequence[Record],
        labels: Sequence[str],
        reader: TileReader,
        shelf: Shelf | None = None,
        *,
        fitting: bool = False,
        budget: float = 1.0,
    ) -> None:
        self.records, self.labels, self.reader = records, labels, reader
        index = {label: position for position, label in enumerate(labels)}
        self.targets = torch.tensor([index[record.label] for record in records])
        self.shelf, self.fitting, self.budget = shelf, fitting, budget
        self.held: dict[int, Bag] = {}

    def bag(self, index: int) -> Bag:
        if index in self.held:
            return self.held[index]
        with (reader := self.reader).open(self.records[index].input) as image:
            bag = (
                reader.read(image, reader.grid(image.size), unusualness)
                if self.fitting
                else reader.bag(image, self.budget)
            )
        if self.shelf:
            self.held[index] = bag = self.shelf.put(bag)
        return bag

    def middle_tile(self, index: int) -> Tensor:
        with self.reader.open(self.records[index].input) as image:
            grid = self.reader.grid(image.size)
            middle = np.zeros(grid.shape, bool)
            middle[grid.shape[0] // 2, grid.shape[1] // 2] = True
            return next(grid.read(image, -1, middle))[2]

    def bags(self, indices: Sequence[int], advance: Callable[[], None]) -> list[Bag]:
        """Each process begins at another place, and finds the others' work in the cache."""
        first = world.current().part(len(indices)).start
        for index in [*indices[first:], *indices[:first]]:
            self.bag(index)
            advance()
        return list(map(self.bag, indices))

    def logits(
        self,
        model: nn.Module,
        part: slice = slice(None),
        advance: Callable[[int], None] = lambda _: None,
        names: Sequence[str] | None = None,
    ) -> Iterator[Tensor]:
        for index in range(len(self))[part]:
            yield logits_of(model, self.bag(index), names)
            advance(1)


@torch.no_grad()
def logits_of(model: nn.Module, bag: Bag, names: Sequence[str] | None = None) -> Tensor:
    like = next(model.parameters())
    return model(bag.features[None].to(like), bag.coords[None].to(like), None, names).float().cpu()


class BagBatch(NamedTuple):
    features: Float[Tensor, "b n d"]
    coords: Float[Tensor, "b n 2"]
    mask: Bool[Tensor, "b n"]
    targets: Int[Tensor, " b"]


class BagBatches(ShuffledBatches):
    def __init__(self, train: TileSet, *, batch_size: int, balance: bool, seed: int) -> None:
        super().__init__(train.targets.numpy(), batch_size=batch_size, balance=balance, seed=seed)
        self.train = train

    def make(self, step: int) -> BagBatch:
        bags = list(map(self.train.bag, (indices := self.indices(step)).tolist()))
        parts = zip(*((x.features, x.coords, torch.ones(len(x.places), dtype=torch.bool)) for x in bags), strict=True)
        features, coords, mask = (pad_sequence(list(part), batch_first=True) for part in parts)
        return BagBatch(features, coords, mask, self.train.targets[indices])
