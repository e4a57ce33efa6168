"""Turn texts into bytes or symbols, and back."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.items import Item, ItemMeta
from foveal.data.layouts.texts.listops import OPERATORS
from foveal.errors import ConfigError, DatasetError
from foveal.text import composed, counted

Unit = Literal["bytes", "symbols"]

MIN_FITTED_LENGTH, MAX_FITTED_LENGTH = 2**12, 2**20
_AFFORDABLE_LENGTH = 2**14  # No text this short is an outlier.

_LISTOPS = (*OPERATORS, "]", *"0123456789")
_LISTOPS_START = re.compile(r"(\([(\s]*+)?\[[A-Z]++\s")
_OPERATOR_BYTES = b"\x80\x81\x82\x83"  # For the operators. No ASCII text has them.
_LISTOPS_CODES = bytes(
    (_OPERATOR_BYTES + b"]0123456789").find(byte) % 256 for byte in range(256)
)  # 255 for any other byte.


class TextEncoder:
    """Gives symbols a number as they are met. `finish` then sorts them, so the order of the texts does not matter."""

    def __init__(self, unit: Unit | None, length: int | None) -> None:
        """With no `length`, `finish` fits one to the texts."""
        if unit not in (None, "bytes", "symbols"):
            raise ConfigError(f"--text.unit must be bytes or symbols, not {unit!r}.")
        if length is not None and not (isinstance(length, int | np.integer) and 0 < length < 2**31):
            raise ConfigError(f"--text.length must be a whole number from 1 to 2 billion, not {length!r}.")
        self.unit, self.length, self.fits_length = unit, int(length or MAX_FITTED_LENGTH), length is None
        self._codes = {symbol: code for code, symbol in enumerate(_LISTOPS)}
        self._sizes: list[int] = []  # Before any cut.

    def choose_unit(self, samples: Iterable[str]) -> None:
        self.unit = self.unit or ("symbols" if any(map(is_listops, samples)) else "bytes")

    def record(self, name: str, texts: Sequence[str], label: str | None = None) -> Record:
        first, *others = map(self._encode, texts)
        return Record(Item(name, first, second=others[0] if others else None), label or "")

    def finish(self, splits: dict[str, list[Record]], notes: list[str]) -> list[str]:
        """Number the items' symbols anew, add a note on the texts that were cut, and return the symbols."""
        sizes = np.array(self._sizes)
        if self.fits_length:
            self.length = _fitted_length(sizes)
            if sizes.max() > self.length:
                _change_texts(splits, lambda text: text[: self.length].copy())
        if cut := int((sizes > self.length).sum()):
            notes.append(
                f"Cut {cut:,} of {counted(len(sizes), 'text')} to the first {self.length:,} {self.unit}. "
                f"The longest has {sizes.max():,}. To keep more, train with a larger --text.length."
            )
        if self.unit != "symbols":
            return []
        used = np.zeros(len(self._codes), bool)
        for item in (record.input for records in splits.values() for record in records):
            used.put(item.values, True)
            if item.second is not None:
                used.put(item.second, True)
        symbols = sorted(symbol for symbol, code in self._codes.items() if used[code])
        table = np.zeros(len(used), np.min_scalar_type(max(len(symbols) - 1, 0)))
        table[[self._codes[symbol] for symbol in symbols]] = np.arange(len(symbols))
        _change_texts(splits, table.take)
        return symbols

    def _encode(self, text: str) -> np.ndarray:
        text = _clean(text)
        start = _LISTOPS_START.match(text)
        data = _listops_codes(text) if start and self.unit == "symbols" else None
        if data is None:
            if start and start[1]:
                text = " ".join(text.replace("(", " ").replace(")", " ").split())
            if self.unit == "symbols":
                words, codes = text.split(None, self.length), self._codes
                rest = words.pop() if len(words) > self.length else ""
                self._sizes.append(len(words) + sum(1 for _ in re.finditer(r"\S+", rest)))
                return np.array([codes.setdefault(word, len(codes)) for word in words], np.uint32)
            data = text.encode()
        self._sizes.append(len(data))
        return np.frombuffer(data, np.uint8)[: self.length].copy()  # A view would keep the whole text alive.


def _fitted_length(sizes: np.ndarray) -> int:
    """A power of two that holds every text, except a rare one so long that padding its batch would fill the memory."""
    usual = int(np.quantile(sizes, 0.99, method="lower"))
    longest = min(int(sizes.max()), max(4 * usual, _AFFORDABLE_LENGTH), MAX_FITTED_LENGTH)
    return max(MIN_FITTED_LENGTH, 1 << (longest - 1).bit_length())


def _change_texts(splits: dict[str, list[Record]], change: Callable[[np.ndarray], np.ndarray]) -> None:
    """In place, so that the texts are never in memory twice."""
    for records in splits.values():
        for index, record in enumerate(records):
            name, values, second = record.input.name, record.input.values, record.input.second
            item = Item(name, change(values), second=None if second is None else change(second))
            records[index] = record._replace(input=item)


def is_listops(text: str) -> bool:
    start = _LISTOPS_START.match(text := text.strip())
    return start is not None and (bool(start[1]) or _listops_codes(text) is not None)


def is_expression(text: str) -> bool:
    """Whether a text starts and ends as one of ListOps does. It is quick enough to ask of every row."""
    return (bool(_LISTOPS_START.match(text)) and text[-1] in "])") or (len(text) == 1 and text.isdigit())


def _listops_codes(text: str) -> bytes | None:
    """A byte for each symbol but round brackets, with no loop over them. None if there are symbols of other kinds."""
    if not text.isascii():
        return None
    raw = text.encode()
    packed = short = raw.translate(None, b"() ")
    for operator, mark in zip(OPERATORS, _OPERATOR_BYTES, strict=True):
        short = short.replace(operator.encode(), bytes([mark]))
    codes = short.translate(_LISTOPS_CODES)
    # With the spaces gone, 12 looks like 1 and 2. Only the letters of operators may have stood side by side.
    filled = np.frombuffer(raw, np.uint8) > ord(")")
    apart = np.count_nonzero(filled[1:] & filled[:-1]) == len(packed) - len(short)
    return codes if apart and 255 not in codes else None


def _clean(text: str) -> str:
    if not text.isascii():
        # JSON and Python strings can hold half of a surrogate pair, which UTF-8 cannot.
        text = composed(re.sub("[\ud800-\udfff]", "\ufffd", text.replace("\ufeff", "")))
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.strip()


def text_items(texts: Sequence[str | tuple[str, str]], *, unit: Unit | None, length: int) -> Dataset:
    """Encode strings, or pairs of them, as `read_texts` would. Each is named by its index, from "0"."""
    encoder = TextEncoder(unit, length)
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise ConfigError(f"Give a list of texts, not one {type(texts).__name__}.")
    rows = [tuple(text) if isinstance(text, tuple | list) and len(text) == 2 else (text,) for text in texts]
    if not rows:
        raise DatasetError("The list of texts is empty. Give at least one.")
    for index, row in enumerate(rows):
        if len(row) != len(rows[0]) or not all(isinstance(text, str) for text in row):
            raise DatasetError(f"Text {index} is {row!r:.60}. Give only strings, or only pairs of strings.")
    encoder.choose_unit(str(row[0]) for row in rows[:100])
    splits = {"train": [encoder.record(str(index), list(map(str, row))) for index, row in enumerate(rows)]}
    notes: list[str] = []
    symbols = encoder.finish(splits, notes)
    return Dataset(Path("texts"), "texts in memory", splits, notes, meta=ItemMeta(symbols))


def decoded(values: np.ndarray, symbols: Sequence[str]) -> list[str]:
    """Text to show for each element: its symbol, or with no symbols, the character that starts at its byte.

    A character's later bytes give "". A byte of no whole character, as where a text was cut, gives U+FFFD.
    """
    if len(symbols):
        return [symbols[value] for value in values.tolist()]
    pieces = []
    for character in values.astype(np.uint8).tobytes().decode(errors="surrogateescape"):
        if "\udc80" <= character <= "\udcff":
            pieces.append("\ufffd")
        else:
            pieces += [character, *[""] * (len(character.encode()) - 1)]
    return pieces
