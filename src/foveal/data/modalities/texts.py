"""Texts, and pairs of them."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, Literal

import numpy as np
from PIL import Image

from foveal.config import TrainConfig, from_dict
from foveal.data import seen
from foveal.data.dataset import Dataset, Record
from foveal.data.items import Item, ItemMeta
from foveal.data.job import Job, TrainingJob
from foveal.data.layouts.texts import MIN_FITTED_LENGTH, decoded, text_items
from foveal.data.modalities.items import ItemModality, NamedItems, hashed
from foveal.data.modalities.items.item_set import Coded
from foveal.data.modalities.text_copies import find_copies, with_signatures, wording
from foveal.data.splits import Duplicates
from foveal.errors import ConfigError, DatasetError
from foveal.text import format_names, printable

_MOST_SYMBOLS, _EXCERPT = 30_000, 500
_BATCH_UNITS = 2**19  # In the longest default batch, unless one text has more.
_FILE_ENDINGS = ".txt", ".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".xls", ".ods", ".parquet"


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
    def fit(cls, items: Sequence[Item], meta: ItemMeta, config: TrainConfig) -> "TextCoding":
        symbols = []
        unit: Any = meta.columns["unit"]
        if unit == "symbols":
            counts = np.zeros(len(meta.channels), np.int64)
            for start in range(0, len(items), 1024):
                texts = [x for item in items[start : start + 1024] for x in (item.values, item.second) if x is not None]
                counts += np.bincount(np.concatenate(texts), minlength=len(counts))
            # Symbols met once are left out, so that the vector for unknown ones is trained too.
            ranked = sorted((-int(n), symbol) for n, symbol in zip(counts, meta.channels, strict=True) if n > 1)
            symbols = [symbol for _, symbol in ranked[:_MOST_SYMBOLS]]
        return cls(unit, tuple(symbols), _length(meta, config), items[0].second is not None)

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


def _length(meta: ItemMeta, config: TrainConfig) -> int:
    return config.text.length or meta.length or MIN_FITTED_LENGTH


class Texts(ItemModality):
    name = tokenizer = noun = "text"
    unit, coding, tokens = "length", TextCoding, 64
    heads = ("classify",)
    recipes: ClassVar = {"classify": {"batch_size": 32, "optim.smoothing": 0.0}}
    roles: ClassVar = {"target": "target", "columns": "text.columns"}
    reader_settings, file_per_input = tuple(roles.values()), False

    @classmethod
    def configure(cls, job: TrainingJob) -> TrainingJob:
        """Texts are coded as those of --init were. Its length stays too, unless that was fitted or one is given."""
        job = super().configure(job)
        if not job.init:
            return job
        with job.init.reading():
            coding = from_dict(TextCoding, job.init.config["preprocessing"], "preprocessing.")
            fitted = from_dict(TrainConfig, job.init.config["training"], "training.").text.length is None
            learned = job.init.spec()["options"].get("position") == "learned"  # It has a weight for each position.
        length = coding.length if learned else job.config.text.length or (None if fitted else coding.length)
        text = replace(job.config.text, unit=coding.unit, length=length)
        return replace(job, config=replace(job.config, text=text))

    @classmethod
    def carried_over(cls, coding: TextCoding, meta: ItemMeta, config: TrainConfig) -> TextCoding:
        return replace(coding, length=_length(meta, config))

    @classmethod
    def schedule(cls, items: Sequence[Item], head: str, batch_size: int) -> tuple[int, float]:
        """Long texts come in smaller batches, which bounds the memory, and in fewer steps, which bounds the time."""
        lengths = [max(len(item.values), 0 if item.second is None else len(item.second)) for item in items]
        usual_size, steps = super().schedule(items, head, batch_size)
        size = max(1, min(usual_size, _BATCH_UNITS // max(1, *lengths)))
        return size, steps * min(1, usual_size * MIN_FITTED_LENGTH / (size * max(1, fmean(lengths))))

    @classmethod
    def contents(cls, meta: ItemMeta) -> Callable[[np.ndarray], np.ndarray]:
        return hashed(meta.channels).__getitem__ if meta.channels else super().contents(meta)

    @classmethod
    def duplicates(cls, records: Sequence[Record], *, related: bool = True) -> Duplicates:
        return find_copies(records)

    @classmethod
    def index(cls, data: Dataset) -> seen.Index:
        """Symbols need none, since their digests ignore white space and their case has meaning."""
        return {} if data.meta.channels else {f"{side}_texts": wording(data.splits[side]) for side in ("train", "val")}

    @classmethod
    def recognise(cls, records: Sequence[Record], run: seen.Run) -> seen.Sides:
        found, index = super().recognise(records, run), seen.unpack(run)
        rest = [record for record in records if index and record.digest not in found]
        hashes = wording(rest)
        for side in ("val", "train"):
            found |= {x.digest: side for x in compress(rest, np.isin(hashes, index.get(f"{side}_texts", ())))}
        return found

    @classmethod
    def split(cls, data: Dataset, job: Job) -> Dataset:
        """The runs of earlier releases knew only exact copies."""
        return super().split(data if job.legacy else with_signatures(data), job)

    @classmethod
    def plain(cls, options: Mapping[str, Any]) -> TextCoding:
        return TextCoding("bytes", (), options["length"], options["pair"])

    def reading(self, changes: Mapping[str, Any] = {}) -> TrainConfig:
        return super().reading(
            {**changes, "text.unit": self.preprocessing.unit, "text.length": self.preprocessing.length}
        )

    def is_one(self, inputs: Any) -> bool:
        pair = isinstance(inputs, tuple) and len(inputs) == 2 and isinstance(inputs[0], str)
        return (self.preprocessing.pair and pair) or (isinstance(inputs, np.ndarray) and not inputs.ndim)

    def is_path(self, source: Any) -> bool:
        """A string is the text itself."""
        return isinstance(source, os.PathLike)

    def parse_inputs(self, words: Sequence[str], text: Sequence[str] = ()) -> list[Any]:
        """A text itself comes with --text, and two in a row make a pair."""
        if word := next((word for word in words if not os.path.exists(word)), None):
            raise ConfigError(f"{word[:80]} is not a file. Give a file or a folder, or the text itself with --text.")
        if self.preprocessing.pair and len(text) % 2:
            raise ConfigError("The model reads pairs of texts. Give --text twice for each pair.")
        return [*map(Path, words), *(zip(text[::2], text[1::2], strict=True) if self.preprocessing.pair else text)]

    @classmethod
    def figure_name(cls, source: Any, row: int) -> str:
        return super().figure_name(source, row) if isinstance(source, Path) else "text"

    def read_file(self, job: Job) -> NamedItems:
        found = super().read_file(job)
        if job.path.suffix.lower() == ".txt" and len(found.named) == 1:
            note = f"{printable(job.path)} is read as one text. For several, give a .csv table."
            return found._replace(notes=[*found.notes, note])
        return found

    def checked_input(self, place: int, source: Any) -> Any:
        parts = source if isinstance(source, tuple | list) and len(source) == 2 else [source]
        if not all(isinstance(part, str) for part in parts):
            raise DatasetError(f"Text {place} is {source!r:.60}. Give only strings, or only pairs of strings.")
        if isinstance(source, str) and source.lower().endswith(_FILE_ENDINGS) and os.path.isfile(source):
            warnings.warn(f"{source!r} is read as a text. To read the file of that name, give a Path.", stacklevel=2)
        return source

    def from_memory(self, inputs: list[tuple[int, Any]]) -> NamedItems:
        found = text_items([text for _, text in inputs], unit=self.preprocessing.unit, length=self.preprocessing.length)
        named = [
            (place, x.input._replace(name=str(place))) for (place, _), x in zip(inputs, found.records, strict=True)
        ]
        return NamedItems(named, found.meta, found.notes)

    def prediction_steps(self) -> list[str]:
        coding = self.preprocessing
        steps = [
            "Drop U+FEFF, normalise to NFC, turn CR LF and CR into LF, and strip white space from both ends.",
            "If it is a ListOps expression that starts with a round bracket, drop those brackets and leave "
            "single spaces.",
        ]
        if coding.unit == "bytes":
            return [*steps, "The ids are the first `length` bytes in UTF-8."]
        return [
            *steps,
            "Split at white space, and keep the first `length` symbols. A symbol's id is its place in `symbols`, "
            "counted from 1, or 0 if it is not there.",
        ]

    def picture(self, sample: Coded, labels: np.ndarray | None = None, colours: Sequence[int] = ()) -> str:
        """The start of each text."""
        if sample.second is None:
            return "".join(self._pieces(sample.values[:_EXCERPT]))
        pair = sample.values, sample.second
        return "\n\n".join("".join(self._pieces(text[:_EXCERPT]))[:180] + "…" * (len(text) > 180) for text in pair)

    def draw_augmented(self, *_: Any, **__: Any) -> list[Any]:
        return []

    def attention_picture(self, sample: Coded, weights: np.ndarray, caption: str, rows: str) -> Image.Image:
        from foveal.report.texts import text_attention

        texts = zip((text for text in (sample.values, sample.second) if text is not None), weights, strict=True)
        parts = [(self._pieces(text) or [""], own[:, : max(1, len(text))]) for text, own in texts]
        return text_attention(parts, caption=caption, rows=rows)

    def _pieces(self, text: np.ndarray) -> list[str]:
        coding = self.preprocessing
        return decoded(
            text, [f"{symbol} " for symbol in ("\ufffd", *coding.symbols)] if coding.unit == "symbols" else []
        )
