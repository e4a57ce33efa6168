"""Where a sample has its class or its captions, and which of the two the shards hold."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import median
from typing import Any

from foveal.data.io.images.decoding import listed_faults
from foveal.data.io.structured import parse_json
from foveal.data.io.text import decode
from foveal.data.layouts.common import MAX_CAPTION_CHARACTERS, clean
from foveal.data.layouts.shards.archive import CLASS_FIELDS, TEXT_FIELDS, TarSample
from foveal.errors import DatasetError
from foveal.text import counted

_CLASS_KEYS = "label", "class", "cls", "class_name", "category", "class_id", "target"
_CAPTION_KEYS = "caption", "captions", "text", "txt"
_MAX_CLASS_WORDS = 3  # In the typical name of a class.
_IF_UNSORTED = "A sample's files must follow one another, as `tar --sort=name` puts them."


class Unusable(DatasetError):
    """One sample cannot be used. The message has the cause and the cure, without the name."""


@dataclass(frozen=True)
class Labels:
    task: str  # classify or match.
    suffix: str
    key: str | None = None  # In a JSON file.
    names: tuple[str, ...] = ()  # Of classes that are stored as numbers.

    def __str__(self) -> str:
        return f'"{self.key}" in .json' if self.key else f".{self.suffix}"

    def of(self, sample: TarSample) -> list[str]:
        """One class, or one or more captions."""
        if sample.fault:
            raise Unusable(sample.fault)
        if sample.image is None:
            raise Unusable(f"it has no image. {_IF_UNSORTED}")
        if self.suffix not in sample.fields:
            raise Unusable(f"it has no .{self.suffix} file. {_IF_UNSORTED}")
        texts = self.texts(sample)
        if self.task == "match" or len(texts) == 1:
            return texts if self.task == "match" else [self._named(texts[0])]
        raise Unusable(f"its {self} has {len(texts)} labels. Give it one, or for captions add --task match.")

    def texts(self, sample: TarSample) -> list[str]:
        if self.suffix == "json":
            value = _parsed(sample).get(self.key)
        else:
            value = _decoded(sample.fields[self.suffix], self.suffix).split("\n")
        values = [x for x in (value if isinstance(value, list) else [value]) if x is not None]
        if any(isinstance(x, list | dict) for x in values):
            raise Unusable(f"its {self} is neither text nor a number. Write it as one.")
        if not (texts := list(dict.fromkeys(filter(None, (clean(str(x)) for x in values))))):
            raise Unusable(
                f"its {self} is missing or empty. Give it a {'caption' if self.task == 'match' else 'label'}."
            )
        if max(map(len, texts)) > MAX_CAPTION_CHARACTERS:
            raise Unusable(f"its {self} is over the limit of {MAX_CAPTION_CHARACTERS:,} characters. Shorten it.")
        return texts

    def readable(self, samples: Iterable[TarSample]) -> Iterator[list[str]]:
        """The texts of each sample that has any."""
        for sample in samples:
            with suppress(Unusable, KeyError):
                yield self.texts(sample)

    def are_numbers(self, samples: Iterable[TarSample]) -> bool:
        """Whether the first that can be read is one."""
        return number_of(next(self.readable(samples), [""])[0]) is not None

    def _named(self, label: str) -> str:
        if (number := number_of(label)) is None or not self.names:
            return label if number is None else str(number)
        if not 0 <= number < len(self.names):
            raise Unusable(f"its class is {number}, but the names go from 0 to {len(self.names) - 1}. Add its name.")
        return self.names[number]


def number_of(label: str) -> int | None:
    return int(found[1]) if (found := re.fullmatch(r"(-?[0-9]{1,18})(\.0*)?", label)) else None


def _decoded(content: bytes, suffix: str) -> str:
    try:
        return decode(content, suffix)
    except DatasetError:
        raise Unusable(f"its .{suffix} is not text. Write it as UTF-8.") from None


def _parsed(sample: TarSample) -> dict[str | None, Any]:
    """With its keys in lower case. A bare value has the key None."""
    text = _decoded(sample.fields["json"], "json")
    try:
        value = parse_json("its .json is not valid", text, '{"label": "cat"}', objects=dict, numbers=True)
    except DatasetError as error:
        raise Unusable(str(error)) from None
    return {key.lower(): x for key, x in value.items()} if isinstance(value, dict) else {None: value}


def detect_labels(samples: Sequence[TarSample], task: str | None, source: str) -> tuple[Labels, list[str]]:
    """With notes. A class file or key comes first, then a caption's key. A bare text may be either."""
    present = Counter(place for sample in samples if sample.image for place in _places(sample))
    common = {place for place, count in present.items() if 2 * count >= sum(bool(sample.image) for sample in samples)}

    def first(task: str, suffixes: Sequence[str], keys: Sequence[str | None]) -> Labels | None:
        places = [*((suffix, None) for suffix in suffixes), *(("json", key) for key in keys)]
        return next((Labels(task, *place) for place in places if place in common), None)

    classes = first("classify", CLASS_FIELDS, _CLASS_KEYS)
    captions = first("match", TEXT_FIELDS, (*_CAPTION_KEYS, None))
    as_classes = first("classify", TEXT_FIELDS, [None])
    texts = list(map(" ".join, as_classes.readable(samples))) if as_classes else []
    words, repeats = median([len(text.split()) for text in texts] or [0]), 2 * len(set(texts)) <= len(texts)
    if words > 2 * _MAX_CLASS_WORDS and not repeats:
        as_classes = None
    if task is None and classes and captions:
        return classes, [f"The shards have captions too ({captions}). --task match trains on those."]
    named = first("match", ["caption"], _CAPTION_KEYS)
    if task is None and as_classes and not named and repeats and words <= _MAX_CLASS_WORDS:
        return as_classes, [
            f"The texts in {as_classes} are short and repeat, so they count as classes, not --task match."
        ]
    if found := {None: classes or captions, "classify": classes or as_classes, "match": captions}[task]:
        return found, []
    wanted = {None: "a label or a caption", "classify": "a label", "match": "a caption"}[task]
    if classes or captions:
        held = f"classes ({classes})" if classes else f"captions ({captions})"
        raise DatasetError(f"The images in {source} have {held}, and this needs {wanted} for each. Check the task.")
    if faults := {sample.name: sample.fault for sample in samples if sample.fault}:
        require_usable(faults, skip_unreadable=False, skippable=False)
    raise DatasetError(
        f"{source} is not WebDataset shards: few or none of its samples are an image with {wanted}, as in 7.jpg and "
        f"7.cls, 7.txt or 7.json. {_IF_UNSORTED} If it is an ordinary archive, unpack it and give the folder."
    )


def _places(sample: TarSample) -> Iterable[tuple[str, str | None]]:
    yield from ((suffix, None) for suffix in sample.fields if suffix != "json")
    if "json" in sample.fields:
        with suppress(Unusable):
            known = (*_CLASS_KEYS, *_CAPTION_KEYS, None)
            yield from (("json", key) for key, x in _parsed(sample).items() if key in known and x is not None)


def require_usable(faults: Mapping[str, str], *, skip_unreadable: bool, skippable: bool = True) -> None:
    """`faults` has the cause for each name."""
    if faults and not skip_unreadable:
        cure = "\nRepair the shards, or pass --skip-unreadable to go on without them." * skippable
        raise DatasetError(f"Cannot read {counted(len(faults), 'sample')}:{listed_faults(faults)}{cure}")
