"""Point clouds."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from foveal.config import Cloud, TrainConfig
from foveal.data.dataset import Dataset, Record
from foveal.data.items import Item, ItemMeta
from foveal.data.job import Job
from foveal.data.layouts.clouds import find_clouds, load_cloud
from foveal.data.modalities import scans
from foveal.data.modalities.items import ItemModality, Named, NamedItems
from foveal.data.modalities.items.item_set import MAX_VIEWS, Coded, from_zero
from foveal.data.modalities.unreadable import Unreadable
from foveal.data.seen import Sketches
from foveal.errors import ConfigError, DatasetError
from foveal.models.items.model import ItemModel
from foveal.text import format_names, printable

_DIRECTIONS = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, -1], [0, 1, 1], [1, -1, 1], [1, 1, -1]])
_QUANTILES = np.arange(0.5, 8) / 8
_COPY_TOLERANCE = 0.15  # Over all of those, in mean radii.
_ODD_SPACING, _POINTS_AT_ONCE = 3, 2**20
_SCAN_STEPS = (
    "Subtract each coordinate's least value, and divide by `spacing`.",
    "For square cells of side 2, 4, 8, 16, 32 and 64 in turn, add four columns, asinh(4 (z - s)) / 3. In the first, s "
    "is the lowest z in the point's cell. In the second, it is the lowest in the 3 x 3 cells around it. In the third, "
    "it is on the plane through those cells' lowest points that has the least sum of squared errors and squared "
    "slopes. In the fourth, it is the highest z in those cells.",
    f"Divide the coordinates by {scans.BLOCK_RADIUS}. Cut the scan into compact blocks of `span` points, and centre "
    "each block's coordinates on their mean. foveal's blocks overlap by half along a Hilbert curve, and a point's "
    "logits are averaged, weighted by its distance along the curve from the block's nearer end.",
)


@dataclass(frozen=True)
class CloudCoding:
    """Centred on its mean, scaled into the unit ball, and shuffled in a way that the file's order has no part in.

    With a `spacing`, the clouds are scans: they keep their scale, and are sorted into blocks.
    """

    normals: bool
    span: int | None = None  # Grouping depends on the density, so such a model reads as many points as it trained on.
    spacing: float | None = None  # Between the points of the training scans, in their own unit.

    def __post_init__(self) -> None:
        if self.spacing is not None and not (0 < self.spacing < math.inf and self.span):
            raise ValueError("preprocessing.spacing must be above 0, and needs a span")

    @property
    def overlap(self) -> bool:
        return self.spacing is not None

    @property
    def up(self) -> Literal["y", "z"]:
        return "z" if self.overlap else "y"

    @classmethod
    def fit(cls, items: Sequence[Item], meta: ItemMeta, config: TrainConfig) -> "CloudCoding":
        own, each = config.cloud, config.task == "segment"
        normals = all(item.values.shape[1] == 6 for item in items) if own.normals is None else own.normals
        if own.scans and not each:
            raise ConfigError("--cloud.scans is for a label on each point. Leave it out.")
        if each and (scans.are_scans(items) if own.scans is None else own.scans):
            return cls(normals, own.points, scans.typical_spacing(items))
        return cls(normals)

    @property
    def model_options(self) -> dict[str, Any]:
        return {"in_chans": (6 if self.normals else 3) + self.overlap * scans.LEVELS * scans.HEIGHTS}

    def describe(self) -> str:
        how = (
            f"about {self.spacing} apart, in blocks of {self.span:,}"
            if self.overlap
            else "centred and scaled to the unit ball"
        )
        return f"points {'with' if self.normals else 'without'} normals, {how}"

    def code(self, items: Sequence[Item], channels: Sequence[str]) -> list[Coded]:
        return [self._code(item) for item in items]

    def doubts(self, items: Sequence[Item], channels: Sequence[str]) -> list[str]:
        """Notes on items that can be read, but are unlike those of training."""
        if self.spacing:
            ratios = ((item.name, scans.typical_spacing([item]) / self.spacing) for item in items)
            odd = format_names([name for name, ratio in ratios if not 1 / _ODD_SPACING < ratio < _ODD_SPACING], 3)
            return [f"The model trained on points about {self.spacing} apart. Check the unit of {odd}."] * bool(odd)
        few = [item.name for item in items if len(item.values) < (self.span or 0) / 2]
        if not few:
            return []
        return [
            f"The model trained on {self.span:,} points of a cloud, and these have far fewer: {format_names(few, 3)}."
        ]

    def check(self, item: Item) -> None:
        if self.normals and item.values.shape[1] < 6:
            raise DatasetError(
                f"{printable(item.name)} has no normals, and the model reads them. Add them, or train with "
                "--cloud.normals false."
            )

    def _code(self, item: Item) -> Coded:
        self.check(item)
        values = item.values[:, : 6 if self.normals else 3].astype(np.float64)
        places = np.flatnonzero(np.isfinite(values[:, :3]).all(1))
        places = places[_hashed(values[places, :3]).argsort(kind="stable")]
        values = np.nan_to_num(values[places], posinf=0, neginf=0)
        if self.spacing:
            return self._code_scan(values, places, self.spacing)
        values[:, :3] -= values[:, :3].mean(0)
        values[:, :3] /= np.linalg.norm(values[:, :3], axis=1).max() or 1
        return Coded(values.astype(np.float32), places=places)

    def _code_scan(self, values: np.ndarray, places: np.ndarray, spacing: float) -> Coded:
        values[:, :3] = (values[:, :3] - values[:, :3].min(0)) / spacing
        values, places = values[order := scans.hilbert_order(values)], places[order]
        coded = np.empty((len(values), self.model_options["in_chans"]), np.float32)
        scans.heights(values[:, :3], coded[:, values.shape[1] :])
        coded[:, : values.shape[1]] = values
        coded[:, :3] /= scans.BLOCK_RADIUS
        return Coded(coded, places=places, movable=True)


def _hashed(points: np.ndarray) -> np.ndarray:
    mixed = np.zeros(len(points), np.uint64)
    for bits in np.ascontiguousarray(points + 0.0).view(np.uint64).T:  # The sum makes -0 plain 0.
        mixed = (mixed ^ bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return mixed * np.uint64(0xBF58476D1CE4E5B9)


class Clouds(ItemModality):
    name = tokenizer = "clouds"
    subject = "point clouds"
    noun, unit, coding, at_once = "shape", "point", CloudCoding, 64
    recipes: ClassVar = {
        "classify": {"batch_size": 16, "cloud.points": 256},
        "segment": {"batch_size": 8, "cloud.points": 1024},
    }

    @classmethod
    def sketches(cls, records: Sequence[Record]) -> Sketches:
        """Quantiles along some directions, which neither the order of the points nor their origin changes."""
        vectors = []
        for record in records:
            points = record.input.values[:, :3].astype(np.float64)
            points = points[np.isfinite(points).all(1)]
            points -= points.mean(0)
            along = np.sort(_DIRECTIONS @ points.T / (np.linalg.norm(points, axis=1).mean() or 1))
            vectors.append(along[:, (_QUANTILES * len(points)).astype(int)].ravel().astype(np.float16))
        tolerances = np.full(len(records), _COPY_TOLERANCE)
        return Sketches([record.digest for record in records], np.array(vectors), tolerances)

    @classmethod
    def plain(cls, options: Mapping[str, Any]) -> CloudCoding:
        return CloudCoding(options["in_chans"] == 6)

    def fit(self, data: Dataset, model: ItemModel) -> None:
        if model.describe()["options"]["grouping"] != "none":
            self.preprocessing = replace(self.preprocessing, span=self.config.cloud.points)

    @property
    def most_elements(self) -> int | None:
        return self.config.cloud.points

    def sample(self, coded: Coded, target: Any) -> tuple[Coded, Any]:
        if self.preprocessing.overlap:
            count = min(coded.length, self.preprocessing.span)
            start = int(torch.randint(coded.length - count + 1, ()))
            return from_zero(coded.part(block := slice(start, start + count))), target[block]
        chosen = torch.randperm(coded.length)[: self.most_elements].numpy()
        return coded.part(chosen), target[chosen] if self.each else target

    def augment(self, values: Tensor) -> Tensor:
        settings, own = self.config.cloud, 6 if self.preprocessing.normals else 3
        if self.preprocessing.overlap:  # Up stays up, and the heights are the same whichever way a scan faces.
            settings = replace(settings, rotate="z", noise=0.0)
        return torch.cat([_moved(values[..., :own], settings), values[..., own:]], 2)

    def read_sources(self, sources: Iterator[tuple[int, Any]], job: Job) -> Iterator[NamedItems]:
        """A cloud that cannot be read is named at the end."""

        def read(name: Any, source: Any) -> Item:
            words = name if isinstance(name, str) else f"Input {name}"
            item = load_cloud(source, mesh_points=job.config.cloud.mesh_points, name=words)
            self.preprocessing.check(item)
            return item

        unreadable = Unreadable(job.config.skip_unreadable, job.console, "cloud")
        clouds = unreadable.each((pair for source in sources for pair in _files(*source)), read)
        named: Named = []
        for name, _, item in clouds:
            named.append((name, item))
            if len(named) == self.at_once or sum(len(x.values) for _, x in named) > _POINTS_AT_ONCE:
                yield NamedItems(named)
                named = []
        if named:
            yield NamedItems(named)
        unreadable.report()

    def prediction_steps(self) -> list[str]:
        coding = self.preprocessing
        steps = [
            f"Take x, y and z{', then the normal,' * coding.normals} of each point whose coordinates are finite.",
            "Subtract their mean from the coordinates, and divide those by the greatest distance from that mean.",
        ]
        if coding.overlap:
            return [steps[0], *_SCAN_STEPS]
        if coding.span is None:
            return steps
        merging = (
            "A point in two parts gets the mean of its logits."
            if self.each
            else f"Take the mean of the logits of the first {MAX_VIEWS} parts."
        )
        return [
            *steps,
            "Shuffle a cloud of more than `span` points, and cut it into parts of `span`, of which the last ends at "
            f"the last point. {merging}",
            "Any shuffle will do. foveal's sorts the points by a 64-bit unsigned h. It starts at 0; for the float64 "
            "bits b of the original x, y and z in turn, h = (h ^ b ^ (b >> 32)) * 0x9E3779B97F4A7C15 and then "
            "h ^= h >> 29; at last h *= 0xBF58476D1CE4E5B9.",
        ]

    def picture(self, sample: Coded, labels: np.ndarray | None = None, colours: Sequence[int] = ()) -> Image.Image:
        from foveal.report.clouds import cloud_picture

        return cloud_picture(sample.values[:, :3], labels, colours, up=self.preprocessing.up)

    def attention_picture(self, sample: Coded, weights: np.ndarray, caption: str, rows: str) -> Image.Image:
        from foveal.report.clouds import cloud_attention

        return cloud_attention(sample.values[:, :3], weights[0], caption=caption, up=self.preprocessing.up, rows=rows)


def _files(place: int, source: Any) -> list[tuple[Any, Any]]:
    if not isinstance(source, str | os.PathLike):
        return [(place, source)]
    path = Path(os.path.expanduser(source))
    return [(printable(file), file) for file in (find_clouds(path) if os.path.isdir(path) else [path])]


def _moved(points: Tensor, settings: Cloud) -> Tensor:
    scales = (1 + settings.stretch) ** (2 * torch.rand(len(points), 1, 3) - 1)
    turns = _rotations(len(points), settings.rotate)
    places = (points[..., :3] * scales + settings.noise * torch.randn_like(points[..., :3])) @ turns
    if points.shape[2] == 3:
        return places
    return torch.cat([places, F.normalize(points[..., 3:] / scales, dim=2) @ turns], 2)


def _rotations(count: int, kind: str) -> Tensor:
    if kind in ("right", "any"):
        if kind == "any":
            turns = torch.linalg.qr(torch.randn(count, 3, 3)).Q
        else:
            turns = torch.eye(3)[torch.rand(count, 3).argsort(1)]
        turns = turns * (2 * torch.randint(2, (count, 1, 3)) - 1)
        return turns * torch.linalg.det(turns).sign()[:, None, None]  # A mirror image could be of another class.
    generator = torch.zeros(count, 3, 3)
    if kind != "none":
        a, b = (axis for axis in range(3) if axis != "xyz".index(kind))
        generator[:, a, b] = 2 * math.pi * torch.rand(count)
    return torch.linalg.matrix_exp(generator - generator.mT)
