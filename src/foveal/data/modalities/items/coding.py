"""How an item becomes a model's input. A model folder records it, so prediction repeats it exactly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from foveal.config import TrainConfig
from foveal.data.items import Item, Items
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable

_MOST_SYMBOLS = 30_000
_MOST_STEPS = 1e30  # A wild time is merely far away: it must stay finite in float32.
_UNEVEN = 0.05  # Steps of time that differ by less than this share are taken as even.


class Coded(NamedTuple):
    values: np.ndarray
    times: np.ndarray | None = None  # In typical steps, from 0.
    second: np.ndarray | None = None
    places: np.ndarray | None = None  # Which of the item's elements these are, unless all in their order.

    @property
    def length(self) -> int:
        return max(len(self.values), 0 if self.second is None else len(self.second))

    def part(self, chosen: slice | np.ndarray) -> "Coded":
        return Coded(self.values[chosen], None if self.times is None else self.times[chosen], self.second)


@dataclass(frozen=True)
class CloudCoding:
    """Centred on its mean, scaled into the unit ball, and shuffled in a way that the file's order has no part in."""

    normals: bool
    span: int | None = None  # Grouping depends on the density, so such a model reads as many points as it trained on.
    overlap: ClassVar[bool] = False

    @classmethod
    def fit(cls, data: Items, config: TrainConfig) -> "CloudCoding":
        wanted = config.cloud.normals
        return cls(all(item.values.shape[1] == 6 for item in data.splits["train"]) if wanted is None else wanted)

    @property
    def model_options(self) -> dict[str, Any]:
        return {"in_chans": 6 if self.normals else 3}

    def describe(self) -> str:
        return f"points {'with' if self.normals else 'without'} normals, centred and scaled to the unit ball"

    def code(self, items: Sequence[Item], channels: Sequence[str]) -> list[Coded]:
        return [self._code(item) for item in items]

    def doubts(self, items: Sequence[Item], channels: Sequence[str]) -> list[str]:
        """Notes on items that can be read, but are unlike those of training."""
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
        values[:, :3] -= values[:, :3].mean(0)
        values[:, :3] /= np.linalg.norm(values[:, :3], axis=1).max() or 1
        return Coded(values.astype(np.float32), places=places)


def _hashed(points: np.ndarray) -> np.ndarray:
    mixed = np.zeros(len(points), np.uint64)
    for bits in np.ascontiguousarray(points + 0.0).view(np.uint64).T:  # The sum makes -0 plain 0.
        mixed = (mixed ^ bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(29)
    return mixed * np.uint64(0xBF58476D1CE4E5B9)


@dataclass(frozen=True)
class SeriesCoding:
    """The scaled channels with their gaps filled; then, if training had them, the gaps and the steps of time."""

    channels: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    each: bool  # Scale each series by its own mean and deviation first.
    fill: Literal["linear", "previous", "zero"]
    gaps: bool
    step: float | None  # The typical one, if the series have times.
    uneven: bool
    span: int | None = None
    overlap: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not len(self.channels) == len(self.mean) == len(self.std) or min(*self.std, self.step or 1) <= 0:
            raise ValueError("each channel needs a mean, and a deviation above 0")

    @classmethod
    def fit(cls, data: Items, config: TrainConfig) -> "SeriesCoding":
        items, settings, count = data.splits["train"], config.series, len(data.channels)
        values = np.concatenate([item.values for item in items])
        mean, std = _moments(values) if settings.normalise == "data" else (np.zeros(count), np.ones(count))
        steps = np.concatenate([np.diff(item.times) for item in items if item.times is not None] or [np.zeros(0)])
        step = float(np.median(steps)) if len(steps) else 0.0
        return cls(
            tuple(data.channels),
            tuple(mean.tolist()),
            tuple(std.tolist()),
            each=settings.normalise == "each",
            fill=settings.fill or ("previous" if config.model == "bixt_causal" else "linear"),
            gaps=bool(np.isnan(values).any()),
            step=step or None,
            uneven=bool(step and np.abs(steps - step).max() > _UNEVEN * step),
            span=settings.span if config.task == "segment" else None,
        )

    @property
    def model_options(self) -> dict[str, Any]:
        return {"in_chans": len(self.channels) * (1 + self.gaps) + self.uneven}

    def describe(self) -> str:
        more = [f"gaps marked and filled ({self.fill})"] * self.gaps + ["uneven times"] * self.uneven
        return ", ".join([f"{counted(len(self.channels), 'channel')} ({format_names(self.channels, 8)})", *more])

    def code(self, items: Sequence[Item], channels: Sequence[str]) -> list[Coded]:
        named = sorted(channels) == sorted(self.channels)
        places = {name: place for place, name in enumerate(channels)}
        order = np.array([places[name] for name in self.channels]) if named else slice(None)
        return [self._code(item, order) for item in items]

    def doubts(self, items: Sequence[Item], channels: Sequence[str]) -> list[str]:
        notes = []
        if blank := [item.name for item in items if not np.isfinite(item.values).any(0).all()]:
            notes.append(
                f"A channel has no value at all in: {format_names((name.removesuffix(',') for name in blank), 3)}."
            )
        steps = [np.median(np.diff(item.times)) for item in items if item.times is not None and len(item.times) > 1]
        if self.step and steps and not 0.5 < (step := np.median(steps)) / self.step < 2:
            notes.append(
                f"Time points are typically {step:g} apart, and were {self.step:g} in training. "
                "Check the unit and the rate."
            )
        elif self.uneven and all(item.times is None for item in items):
            notes.append(f"The model reads times, and these series have none. A step is taken to be {self.step:g}.")
        return notes

    def _code(self, item: Item, order: Any) -> Coded:
        if (count := item.values.shape[1]) != len(self.channels):
            raise DatasetError(
                f"The series {printable(item.name)} has {counted(count, 'channel')}, and the model reads "
                f"{len(self.channels)}: {format_names(self.channels, 12)}. Give series like those that it was "
                "trained on."
            )
        values = item.values[:, order].astype(np.float64)
        mean, std = _moments(values) if self.each else (np.array(self.mean), np.array(self.std))
        values, seen = (values - mean) / std, np.isfinite(values)
        times = np.arange(len(values), dtype=np.float64)
        if item.times is not None and self.step and self.uneven:
            times = np.minimum(item.times - item.times[0], _MOST_STEPS * self.step) / self.step
        for channel in np.flatnonzero(~seen.all(0)):
            values[:, channel] = self._filled(values[:, channel], seen[:, channel], times)
        columns = [values, *[~seen] * self.gaps]
        if self.uneven:
            columns.append(np.log1p(np.diff(times, prepend=-1))[:, None] - np.log(2))
        return Coded(np.concatenate(columns, 1).astype(np.float32), times)

    def _filled(self, values: np.ndarray, seen: np.ndarray, times: np.ndarray) -> np.ndarray:
        if self.fill == "linear" and seen.any():
            return np.interp(times, times[seen], values[seen])
        values = np.where(seen, values, 0)
        return values if self.fill == "zero" else values[np.maximum.accumulate(np.arange(len(seen)) * seen)]


def _moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each channel, gaps aside. One that never changes keeps its scale."""
    masked = np.ma.masked_invalid(values.astype(np.float64))
    mean, std = masked.mean(0).filled(0), masked.std(0).filled(0)
    return mean, np.where(std > 1e-9 * np.abs(mean), std, 1)


@dataclass(frozen=True)
class TextCoding:
    """Bytes as they are, or symbols by their place in `symbols` counted from 1, with 0 for any other."""

    unit: Literal["bytes", "symbols"]
    symbols: tuple[str, ...]
    length: int
    pair: bool
    span: ClassVar[None] = None
    overlap: ClassVar[bool] = False

    @classmethod
    def fit(cls, data: Items, config: TrainConfig) -> "TextCoding":
        items, symbols = data.splits["train"], []
        unit: Any = data.columns["unit"]
        if unit == "symbols":
            counts = np.zeros(len(data.channels), np.int64)
            for start in range(0, len(items), 1024):
                texts = [x for item in items[start : start + 1024] for x in (item.values, item.second) if x is not None]
                counts += np.bincount(np.concatenate(texts), minlength=len(counts))
            # Symbols met once are left out, so that the vector for unknown ones is trained too.
            ranked = sorted((-int(n), symbol) for n, symbol in zip(counts, data.channels, strict=True) if n > 1)
            symbols = [symbol for _, symbol in ranked[:_MOST_SYMBOLS]]
        return cls(unit, tuple(symbols), config.text.length, items[0].second is not None)

    @property
    def model_options(self) -> dict[str, Any]:
        count = 256 if self.unit == "bytes" else len(self.symbols) + 1
        return {"vocab_size": count, "length": self.length, "pair": self.pair}

    def describe(self) -> str:
        kinds = "" if self.unit == "bytes" else f" of {len(self.symbols):,} kinds"
        return f"{'pairs of texts' if self.pair else 'texts'} of up to {self.length:,} {self.unit}{kinds}"

    def doubts(self, items: Sequence[Item], channels: Sequence[str]) -> list[str]:
        notes = []
        if empty := [item.name for item in items if not len(item.values)]:
            notes.append(f"These texts are empty, so their labels mean nothing: {format_names(empty, 3)}.")
        if unknown := sorted(set(channels) - set(self.symbols)):
            notes.append(f"The model does not know these symbols, and reads them all alike: {format_names(unknown)}.")
        return notes

    def code(self, items: Sequence[Item], channels: Sequence[str]) -> list[Coded]:
        known = {symbol: index for index, symbol in enumerate(self.symbols, 1)}
        table = np.array([known.get(symbol, 0) for symbol in channels], np.uint8 if len(known) < 256 else np.int16)

        def coded(text: Any) -> Any:
            return text if self.unit == "bytes" or text is None else table[text]

        for item in items:
            if (item.second is not None) != self.pair:
                given, wanted = ("one text", "pairs") if self.pair else ("a pair", "single texts")
                raise DatasetError(f"{printable(item.name)} is {given}, and the model reads {wanted}. Give it those.")
        return [Coded(coded(item.values), second=coded(item.second)) for item in items]


Coding = CloudCoding | SeriesCoding | TextCoding
CODINGS: dict[str, type[Coding]] = {"clouds": CloudCoding, "series": SeriesCoding, "text": TextCoding}
