"""Hold validation data out of clouds, series or texts, and say what could mislead in the data's own splits."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from foveal.config import TrainConfig
from foveal.data.items import NOUNS, Item, Items, check_classes
from foveal.data.labelled import SPLITS
from foveal.data.splits import hold_out, notes_on_labels, shuffled, with_val_trained
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, printable

_FEW_RECORDINGS = 5


class Digests:
    """Of an item's contents, whatever its file is called, and in whichever order the reader met the symbols."""

    def __init__(self, data: Items) -> None:
        symbols = data.channels if data.kind == "text" else []
        self._symbols = np.array([int(_digest(printable(s).encode())[:8], 16) for s in symbols], np.uint32)
        self._parts = np.array([int(_digest(printable(s).encode())[:8], 16) for s in [*data.parts, ""]], np.uint32)
        self._series = data.kind == "series"
        self._known: dict[int, tuple[Item, str]] = {}

    def __call__(self, item: Item) -> str:
        if id(item) not in self._known:
            arrays = [x for x in (item.values, item.second) if x is not None]
            if len(self._symbols):
                arrays = [self._symbols[x] for x in arrays]
            elif self._series:  # Whichever type the rest of its file needed.
                arrays = [x.astype(np.float32) for x in arrays]
            self._known[id(item)] = item, _digest(b"\xff\0".join(x.tobytes() for x in arrays))
        return self._known[id(item)][1]

    def fingerprint(self, data: Items, *splits: str) -> str:
        """With the labels."""
        rows = (
            (
                split,
                self(item),
                str(item.label),
                "" if item.labels is None else _digest(self._parts[item.labels].tobytes()),
            )
            for split in splits
            for item in data.splits.get(split, ())
        )
        return _digest(repr(sorted(rows)).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def label_counts(data: Items, split: str, *, each: bool) -> dict[str, int]:
    """Of items or of `each` element, in the order in which a model keeps its classes."""
    if not each:
        return dict(sorted(Counter(str(item.label) for item in data.splits[split]).items()))
    counts = np.zeros(len(data.parts) + 1, int)
    for item in data.splits[split]:
        counts += np.bincount(np.asarray(item.labels, int) + 1, minlength=len(counts))
    return {part: int(count) for part, count in zip(data.parts, counts[1:], strict=True) if count}


def make_splits(data: Items, config: TrainConfig, digests: Digests) -> Items:
    """The data with a "val" split, and with "train" in an order that depends on the contents alone."""
    noun, each, source = NOUNS[data.kind], config.task == "segment", printable(data.source)
    if "train" not in data.splits:
        raise DatasetError(f"{source} has no training data, only {' and '.join(data.splits)}. Add a train split.")
    trained = label_counts(data, "train", each=each)
    check_classes(source, len(data.parts if each else trained), each=each)
    if len(trained) < 2:
        raise DatasetError(
            f"{source} has only one class to train on ({format_names(trained)}), and a model needs two. Add more."
        )
    splits, notes = dict(data.splits), [*data.notes, *notes_on_labels(list(trained)), *_leaks(data, digests)]
    splits["train"] = sorted(splits["train"], key=lambda item: (str(item.label), digests(item)))
    if config.series.random_spans:
        if not each:
            raise ConfigError("series.random_spans is for a label at each time point. Leave it out.")
        splits = _random_spans([item for items in splits.values() for item in items], config)
        notes.append("Overlapping spans were split at random, so test spans share time points with training ones.")
    elif "val" not in splits:
        splits["train"], splits["val"], note = _held_out(splits["train"], data, config, digests)
        notes.append(note)
    if not (splits["train"] and splits.get("val")):
        raise DatasetError(
            f"No validation data can be held out of {source}: each class has only one {noun}, or one group or copies "
            "of one. Add more, or give a val split of your own."
        )
    data = replace(data, splits={split: splits[split] for split in SPLITS if splits.get(split)}, notes=notes)
    known = label_counts(data, "train", each=each)
    for split in list(data.splits)[1:]:
        if unknown := [label for label in label_counts(data, split, each=each) if label not in known]:
            notes.append(
                f"The {split} split has classes that training lacks, which will count as mistakes: "
                f"{format_names(unknown)}."
            )
    return with_val_trained(data, config)


def _held_out(
    items: list[Item], data: Items, config: TrainConfig, digests: Digests
) -> tuple[list[Item], list[Item], str]:
    fraction, each = config.input.val_fraction, config.task == "segment"
    groups = defaultdict(list)
    for item in items:
        groups[item.group or digests(item)].append(item)
    if data.kind == "series" and each and len(groups) < _FEW_RECORDINGS:
        cuts = [(item, max(1, round(len(item.values) * (1 - fraction)))) for item in items]
        ends = [_part(item, cut, len(item.values)) for item, cut in cuts if cut < len(item.values)]
        return (
            [_part(item, 0, cut) for item, cut in cuts],
            ends,
            f"Held out the last {fraction:.0%} of each series for validation.",
        )
    named = any(item.group for item in items)
    if named and any(len({item.label for item in group}) > 1 for group in groups.values()):
        held = set(shuffled(groups, config.seed)[: min(len(groups) - 1, max(1, round(len(groups) * fraction)))])
    else:
        labelled = {name: [item._replace(label=item.label or "") for item in group] for name, group in groups.items()}
        if each and data.kind == "series":
            labelled = {name: [item._replace(label="") for item in group] for name, group in groups.items()}
        held = hold_out(labelled, fraction, config.seed)
    train, val = (
        [x for name, group in groups.items() if (name in held) == side for x in group] for side in (False, True)
    )
    whole = f", as whole groups: {format_names(sorted(held))}" if named else ""
    return train, val, f"Held out {len(val):,} of {counted(len(items), NOUNS[data.kind])} for validation{whole}."


def _part(item: Item, start: int, stop: int) -> Item:
    arrays: dict[str, Any] = {key: getattr(item, key) for key in ("values", "labels", "times")}
    cut: dict[str, Any] = {key: array[start:stop] for key, array in arrays.items() if array is not None}
    return item._replace(name=f"{item.name} [{start + 1}-{stop}]", **cut)


def _random_spans(items: list[Item], config: TrainConfig) -> dict[str, list[Item]]:
    span = config.series.span
    spans = [_part(item, at, at + span) for item in items for at in range(0, len(item.values) - span + 1, span // 2)]
    if len(spans) < 5:
        raise DatasetError(
            f"The series hold only {counted(len(spans), 'span')} of {span} time points. Lower --series.span."
        )
    spans = [spans[int(name)] for name in shuffled(map(str, range(len(spans))), config.seed)]
    train, val = round(0.64 * len(spans)), round(0.8 * len(spans))
    return {"train": spans[:train], "val": spans[train:val], "test": spans[val:]}


def _leaks(data: Items, digests: Digests) -> Iterator[str]:
    for earlier, later in combinations([split for split in SPLITS if split in data.splits], 2):
        known = {digests(item): item for item in data.splits[earlier]}
        if shared := [item for item in data.splits[later] if digests(item) in known]:
            pair = f"{printable(shared[0].name)} and {printable(known[digests(shared[0])].name)}"
            yield (
                f"The {later} split has {counted(len(shared), 'duplicate')} of the {earlier} split, which can flatter "
                f"its score. One pair is {pair}."
            )
