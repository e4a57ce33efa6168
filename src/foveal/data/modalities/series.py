"""Time series."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from foveal.config import TrainConfig
from foveal.data import groups, seen, splits
from foveal.data.dataset import Dataset, Record, by_content, digest_of
from foveal.data.evaluation import Evaluation
from foveal.data.items import Item, ItemMeta
from foveal.data.job import Job
from foveal.data.layouts.series.values import narrowed
from foveal.data.missing import bounds_of, find_codes, given_codes, is_code, note_on_codes, without_codes
from foveal.data.modalities import overlaps
from foveal.data.modalities.items import ItemModality, Named, NamedItems
from foveal.data.modalities.items.item_set import Coded, from_zero
from foveal.errors import ConfigError, DatasetError
from foveal.models.items.model import ItemModel
from foveal.text import counted, format_names, printable

_MOST_STEPS = 1e30  # A wild time is merely far away: it must stay finite in float32.
_UNEVEN = 0.05  # Steps of time that differ by less than this fraction are taken as even.
_SHIFT, _FEW_RECORDINGS = 0.5, 5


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
    missing: tuple[tuple[float, ...], ...] = ()  # For each channel, the numbers that stand for a gap.
    bounds: tuple[tuple[float, ...], ...] = ()  # Of each one's measurements, by which to recognise other such numbers.
    overlap: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not len(self.channels) == len(self.mean) == len(self.std) or min(*self.std, self.step or 1) <= 0:
            raise ValueError("each channel needs a mean, and a deviation above 0")
        if {len(self.missing), len(self.bounds)} - {0, len(self.channels)} or set(map(len, self.bounds)) - {0, 2}:
            raise ValueError("each channel needs its own missing values and bounds")

    @classmethod
    def fit(cls, items: Sequence[Item], meta: ItemMeta, config: TrainConfig) -> "SeriesCoding":
        settings, count = config.series, len(meta.channels)
        values = np.concatenate([item.values for item in items])
        codes = _open_gaps(values, config)
        mean, std = _moments(values) if settings.normalise == "data" else (np.zeros(count), np.ones(count))
        steps = np.concatenate([np.diff(item.times) for item in items if item.times is not None] or [np.zeros(0)])
        step = float(np.median(steps)) if len(steps) else 0.0
        return cls(
            tuple(meta.channels),
            tuple(mean.tolist()),
            tuple(std.tolist()),
            each=settings.normalise == "each",
            fill=settings.fill or ("previous" if config.model == "bixt_causal" else "linear"),
            gaps=bool(np.isnan(values).any()),
            step=step or None,
            uneven=bool(step and np.abs(steps - step).max() > _UNEVEN * step),
            span=settings.span if config.task == "segment" else None,
            **codes,
        )

    def adapted(self, items: Sequence[Item], channels: Sequence[str], config: TrainConfig) -> "SeriesCoding":
        """For a run that starts from this model, on data with codes of its own for gaps."""
        if len(channels) != len(self.channels):
            return self
        return replace(self, **_open_gaps(np.concatenate([x.values[:, self._order(channels)] for x in items]), config))

    def note_on_codes(self, items: Sequence[Item], channels: Sequence[str]) -> list[str]:
        found = {}
        for name, place, codes in zip(self.channels, self._order(channels), self.missing, strict=False):
            if codes and place < len(channels):
                found[name] = codes, sum(int(is_code(item.values[:, place], codes).sum()) for item in items)
        return note_on_codes(found)

    @property
    def model_options(self) -> dict[str, Any]:
        return {"in_chans": len(self.channels) * (1 + self.gaps) + self.uneven}

    def describe(self) -> str:
        more = [f"gaps marked and filled ({self.fill})"] * self.gaps + ["uneven times"] * self.uneven
        return ", ".join([f"{counted(len(self.channels), 'channel')} ({format_names(self.channels, 8)})", *more])

    def code(self, items: Sequence[Item], channels: Sequence[str]) -> list[Coded]:
        order = self._order(channels)
        return [self._code(item, order) for item in items]

    def _order(self, channels: Sequence[str]) -> np.ndarray:
        if sorted(channels) != sorted(self.channels):
            return np.arange(len(self.channels))
        places = {name: place for place, name in enumerate(channels)}
        return np.array([places[name] for name in self.channels])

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
        lows, highs = np.fmin.reduce(values), np.fmax.reduce(values)
        for at, (codes, bounds) in enumerate(zip(self.missing, self.bounds, strict=False)):
            if codes or (bounds and not bounds[0] <= lows[at] <= highs[at] <= bounds[1]):
                values[:, at] = without_codes(values[:, at], codes, bounds)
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


def _open_gaps(values: np.ndarray, config: TrainConfig) -> dict[str, Any]:
    """Put NaN for each channel's codes, in place. Returns `missing` and `bounds`."""
    given, missing, bounds = given_codes(config.missing), [], []
    for channel in values.T:
        missing.append(find_codes(channel) if given is None else given)
        channel[is_code(channel, missing[-1])] = np.nan
        bounds.append((bounds_of(channel) if given is None else None) or ())
    return {"missing": tuple(missing), "bounds": tuple(bounds)}


def _moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each channel, gaps aside. One that never changes keeps its scale."""
    masked = np.ma.masked_invalid(values.astype(np.float64))
    mean, std = masked.mean(0).filled(0), masked.std(0).filled(0)
    return mean, np.where(std > 1e-9 * np.abs(mean), std, 1)


class Series(ItemModality):
    name = tokenizer = noun = "series"
    unit, coding, tokens = "time point", SeriesCoding, 32
    recipes: ClassVar = {
        "classify": {"batch_size": 16, "augment.window": 0.75},
        "segment": {"batch_size": 16, "policy.full_weight": 1.0},
    }
    steps: ClassVar = {"classify": 400}  # A few hundred series are soon learnt by heart.
    roles: ClassVar = {
        "target": "target",
        "features": "features",
        **{x: f"series.{x}" for x in ("id", "time", "group")},
    }
    reader_settings, file_per_input = (*roles.values(), "table.day_first"), False

    @classmethod
    def on_both_labels(cls, data: Dataset) -> str:
        return "The label never changes within a series, so each gets one. --task segment labels each time point."

    @classmethod
    def contents(cls, meta: ItemMeta) -> Callable[[np.ndarray], np.ndarray]:
        return lambda values: values.astype(np.float32)

    @classmethod
    def inspect(cls, data: Dataset, job: Job) -> Dataset:
        """A series that needs float64 keeps it in its digest, and has the digest in float32 as its `stats`."""

        def exact(record: Record) -> Record:
            values = record.input.values
            if job.legacy or values.dtype != np.float64 or narrowed(values).dtype != np.float64:
                return record
            return record._replace(digest=digest_of(values.tobytes()), stats=record.digest)

        return super().inspect(data, job).mapped(exact)

    @classmethod
    def with_groups(cls, data: Dataset, job: Job) -> Dataset:
        rule = job.config.group
        if rule and job.config.series.group:
            raise ConfigError("Give --group or --series.group, not both.")
        is_read = rule and rule != groups.FOLDER and not groups.is_pattern(rule) and data.meta.columns.get("group")
        return data if is_read else super().with_groups(data, job)

    @classmethod
    def duplicates(cls, records: Sequence[Record], *, related: bool = True) -> splits.Duplicates:
        return overlaps.find_overlaps(records) if related else splits.Duplicates({})

    @classmethod
    def sketches(cls, records: Sequence[Record]) -> seen.Sketches:
        return overlaps.sketch_series(records)

    @classmethod
    def index(cls, data: Dataset) -> seen.Index:
        return super().index(data) | overlaps.block_index(data.splits["train"])

    @classmethod
    def recognise(cls, records: Sequence[Record], run: seen.Run) -> seen.Sides:
        """Also those that share time points with the training data, and those that the run had in float32."""
        known = dict.fromkeys(run["val"], "val") | dict.fromkeys(run["train"], "train")
        found = {x.digest: known[x.stats] for x in records if x.stats in known} | super().recognise(records, run)
        if rest := [record for record in records if record.digest not in found]:
            points = overlaps.trained_points(rest, seen.unpack(run))
            found |= {record.digest: "train" for record, own in zip(rest, points, strict=True) if own.any()}
        return found

    def untrained_parts(self, data: Dataset, evaluation: Evaluation) -> Dataset | None:
        """The model still reads the trained time points, but they lose their labels."""
        if not self.each or data.splits.keys() != {"train"}:
            return None
        records = data.records
        found = [overlaps.trained_points(records, seen.unpack(run)) for run in seen.runs_of(evaluation.record)]
        trained = [np.any(own, axis=0) for own in zip(*found, strict=True)]
        if not any(own.any() and (x.target[~own] >= 0).any() for x, own in zip(records, trained, strict=True)):
            return None
        evaluation.recognise(records)
        rest = [
            record._replace(target=np.where(own, -1, record.target))
            for record, own in zip(records, trained, strict=True)
            if (record.target[~own] >= 0).any() and (own.any() or record.digest not in evaluation.trained)
        ]
        evaluation.split, count = "unseen", counted(sum(int((x.target >= 0).sum()) for x in rest), self.unit)
        evaluation.note(
            f"The model was trained on a part of these series, so only the {count} that it did not train on count. "
            "--split all scores them all.",
            *self.preprocessing.doubts([record.input for record in rest], data.meta.channels),
        )
        return replace(data, splits={"all": rest}, notes=[])

    @classmethod
    def split(cls, data: Dataset, job: Job) -> Dataset:
        """With a label for each time point, a few long recordings are cut."""
        config, fraction = job.config, job.config.input.val_fraction
        if config.task != "segment":
            return super().split(data, job)
        splits.require_training(data, cls.noun)
        unlabelled = replace(data.mapped(lambda record: record._replace(label="")), given=data.splits)
        train = by_content(data.splits["train"])
        if config.series.random_spans:
            parts = _random_spans([*train, *(x for name in ("val", "test") for x in data.splits.get(name, ()))], config)
            note = "Overlapping spans were split at random, so test spans share time points with training ones."
        elif (
            "val" not in data.splits
            and not config.folds
            and len({x.group or x.digest for x in train}) < _FEW_RECORDINGS
        ):
            cuts = [(x, max(1, round(len(x.target) * (1 - fraction)))) for x in train]
            ends = [_part(x, cut, len(x.target)) for x, cut in cuts if cut < len(x.target)]
            if not ends:
                raise DatasetError(
                    f"No validation data can be held out of {printable(data.source)}. Add longer series."
                )
            parts = data.splits | {"train": [_part(x, 0, cut) for x, cut in cuts], "val": ends}
            note = f"Held out the last {fraction:.0%} of each series for validation."
        else:
            return super().split(unlabelled, job)
        leaks = splits.notes_on_leaks(data, cls.noun, cls.grouping(job))
        return splits.as_run(
            unlabelled.noting(*leaks, note), cls.inspect(replace(data, splits=parts), job).splits, config
        )

    @classmethod
    def plain(cls, options: Mapping[str, Any]) -> SeriesCoding:
        names = tuple(map(str, range(count := options["in_chans"])))
        return SeriesCoding(names, (0.0,) * count, (1.0,) * count, False, "previous", False, None, False)

    def fit(self, data: Dataset, model: ItemModel) -> None:
        config, items = self.config, [record.input for record in data.splits["train"]]
        if config.init:
            self.preprocessing = self.preprocessing.adapted(items, data.meta.channels, config)
        data.notes.extend(self.preprocessing.note_on_codes(items, data.meta.channels))
        shift = self._shift(data) if config.series.shift is None else config.series.shift
        table = replace(config.table, day_first=data.meta.day_first) if data.meta.dated else config.table
        self.config = replace(config, series=replace(config.series, shift=shift), table=table)

    def _shift(self, data: Dataset) -> float:
        """Levels are what a model most easily learns by heart. Centred series have none, and shifts only hurt."""
        if self.each or self.config.series.normalise != "data":
            return 0.0
        train, coding = data.splits["train"], self.preprocessing
        coded = coding.code([record.input for record in train[:: max(1, len(train) // 200)]], data.meta.channels)
        levels = np.array([series.values[:, : len(coding.channels)].mean(0) for series in coded])
        return _SHIFT if levels.std(0).max() > _SHIFT / 5 else 0.0

    def sample(self, coded: Coded, target: Any) -> tuple[Coded, Any]:
        count = max(min(coded.length, 32), round(coded.length * self.config.augment.window))
        count = min(count, self.most_elements or count)
        start = int(torch.randint(coded.length - count + 1, ()))
        if self.each:
            return from_zero(coded.part(slice(start, start + count))), target[start : start + count]
        warp = self.config.series.warp
        return _warped(coded, count, warp) if warp else coded.part(slice(start, start + count)), target

    def augment(self, values: Tensor) -> Tensor:
        """Changes the measured channels, and not those that mark gaps and steps."""
        channels, settings = len(self.preprocessing.channels), self.config.series
        values[..., :channels] *= 1 + settings.gain * (2 * torch.rand(len(values), 1, channels) - 1)
        values[..., :channels] += (settings.shift or 0) * torch.randn(len(values), 1, channels)
        return values

    def checked_input(self, place: int, source: Any) -> Item:
        is_array = isinstance(source, np.ndarray)
        if not is_array or source.dtype.kind not in "fiub" or source.ndim not in (1, 2) or not source.size:
            found = f"{source.dtype} of shape {source.shape}" if is_array else f"a {type(source).__name__}"
            raise DatasetError(
                f"Input {place} is {found}. Give a file, or a NumPy array of numbers of shape (time points, channels)."
            )
        return Item(f"{place}, of shape {source.shape},", narrowed(source.reshape(len(source), -1)))

    def from_memory(self, inputs: Named) -> NamedItems:
        return NamedItems(inputs, ItemMeta(list(self.preprocessing.channels)))

    def prediction_steps(self) -> list[str]:
        coding = self.preprocessing
        moments = "its own mean, and divide by its own deviation" if coding.each else "`mean`, and divide by `std`"
        filling = {
            "linear": "by linear interpolation in time, and at the ends with the nearest value",
            "previous": "with the previous value, and at the start with 0",
            "zero": "with 0",
        }
        steps = [
            f"Take a column for each of `channels`, in that order. From each subtract {moments}.",
            *["A cell that held one of its channel's values in `missing` counts as empty."] * any(coding.missing),
            *["Times are (t - the first t) / `step`, with dates in seconds."] * coding.uneven,
            f"Fill empty cells {filling[coding.fill]}.",
            *["Add a column for each channel, with 1 where its cell was empty and 0 elsewhere."] * coding.gaps,
            *["Add a last column, log((1 + d) / 2), where d is the time since the row before, or at first 1."]
            * coding.uneven,
        ]
        if coding.span is not None:
            steps.append(
                "Cut a series of more than `span` rows into parts of `span` that start every ceil(`span` / 2) rows, "
                "and one more that ends at the last row. A row's logits are the mean over its parts, in which row i, "
                "from 0, has the weight min(i + 1, `span` - i)."
            )
        return steps

    def picture(self, sample: Coded, labels: np.ndarray | None = None, colours: Sequence[int] = ()) -> Image.Image:
        from foveal.report.series import series_picture

        return series_picture(self._measured(sample), sample.times, labels, colours)

    def attention_picture(self, sample: Coded, weights: np.ndarray, caption: str, rows: str) -> Image.Image:
        from foveal.report.series import series_attention

        shown = self._measured(sample), sample.times, self.preprocessing.channels
        return series_attention(*shown, weights[0], caption=f"{caption}; channels as scaled for the model", rows=rows)

    def _measured(self, sample: Coded) -> np.ndarray:
        """The scaled channels, with their gaps open again."""
        count = len(self.preprocessing.channels)
        values = sample.values[:, :count]
        return (
            np.where(sample.values[:, count : 2 * count] > 0.5, np.nan, values) if self.preprocessing.gaps else values
        )


def _part(record: Record, start: int, stop: int) -> Record:
    item = record.input
    times = None if item.times is None else item.times[start:stop]
    item = item._replace(name=f"{item.name} [{start + 1}-{stop}]", values=item.values[start:stop], times=times)
    return record._replace(input=item, label="", stats=None, target=record.target[start:stop])


def _random_spans(records: list[Record], config: TrainConfig) -> dict[str, list[Record]]:
    span = config.series.span
    spans = [_part(x, at, at + span) for x in records for at in range(0, len(x.target) - span + 1, span // 2)]
    if len(spans) < 5:
        raise DatasetError(
            f"The series hold only {counted(len(spans), 'span')} of {span} time points. Lower --series.span."
        )
    spans = [spans[int(name)] for name in splits.shuffled(map(str, range(len(spans))), config.seed)]
    train, val = round(0.64 * len(spans)), round(0.8 * len(spans))
    return {"train": spans[:train], "val": spans[train:val], "test": spans[val:]}


def _warped(series: Coded, count: int, most: float) -> Coded:
    """`count` points, read faster or slower."""
    pace = min((1 + most) ** float(2 * torch.rand(()) - 1), (series.length - 1) / max(1, count - 1))
    places = float(torch.rand(())) * (series.length - 1 - pace * (count - 1)) + pace * np.arange(count)
    before = places.astype(int).clip(0, series.length - 1)
    after, share = np.minimum(before + 1, series.length - 1), (places - before).astype(np.float32)[:, None]
    times = None if series.times is None else series.times[before]
    return Coded(series.values[before] * (1 - share) + series.values[after] * share, times)
