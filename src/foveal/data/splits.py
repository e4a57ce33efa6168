"""Hold a validation split out of training, and say what could mislead in the data's own splits."""

import hashlib
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, combinations
from typing import NamedTuple

import numpy as np

from foveal.config import TrainConfig
from foveal.data import seen
from foveal.data.dataset import Dataset, Record, by_content, in_split_order
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, plural, printable

_MISSING_LABELS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "?", "unlabelled", "unlabeled"}


class Span(NamedTuple):
    recording: str
    start: int
    stop: int


class Duplicates(NamedTuple):
    group: Mapping[str, str]  # For a digest, one among those of its near-copies. One with none may be absent.
    lookalikes: int = 0  # How many inputs resemble too many others to be told from copies.
    spans: Mapping[str, Span] = {}  # Of the windows of a recording that had to be cut into several groups.


Groups = dict[str, list[Record]]


class Grouping(NamedTuple):
    """How a run tells which records belong together, and which of them its --init has seen."""

    duplicates: Callable[[Sequence[Record]], Duplicates]
    related: bool  # Otherwise only copies are found, and they join no named groups.
    recognise: seen.Recognise
    earlier: Sequence[seen.Run]

    def marked(self, records: Sequence[Record]) -> list[Record]:
        sides = seen.merged([self.recognise(records, run) for run in self.earlier])
        return [record._replace(seen=sides[record.digest]) if record.digest in sides else record for record in records]

    def of(self, records: Sequence[Record]) -> tuple[Groups, Duplicates]:
        duplicates, records = self.duplicates(records), self.marked(records)
        if self.related and any(record.group for record in records):
            records = _joined(records, duplicates)
        return grouped(records, duplicates), duplicates


def _joined(records: list[Record], duplicates: Duplicates) -> list[Record]:
    """Named groups that share a copy become one, unless that would leave little to hold out."""
    names, found = [x.group or x.digest for x in records], [duplicates.group.get(x.digest, x.digest) for x in records]
    nodes, ends = np.unique([names, found], return_inverse=True)
    ends = ends.reshape(2, -1)
    component = components(ends.T, len(nodes))[ends[0]]
    if np.bincount(component).max() > max(len(records) / 2, *Counter(names).values()):
        return records
    named = sorted(((x.group, own) for x, own in zip(records, component, strict=True) if x.group), reverse=True)
    first = {own: name for name, own in named}
    return [record._replace(group=first.get(own)) for record, own in zip(records, component, strict=True)]


def components(pairs: np.ndarray, count: int) -> np.ndarray:
    """A number for each of `count` nodes, equal for those that a chain of `pairs` connects."""
    from scipy.sparse import coo_array  # Slow to import.
    from scipy.sparse.csgraph import connected_components

    ends = tuple(pairs.T.astype(np.int32))  # SciPy 1.11 gives nonsense for wider ones.
    return connected_components(coo_array((np.ones(len(pairs)), ends), shape=(count, count)), directed=False)[1]


def too_large(component: np.ndarray, labels: Sequence[str]) -> np.ndarray:
    """Whether each input's component is so much of the data, or of its class, that it cannot be held out whole.

    That is a fixed camera, or the only recording. Each of several clips of a class can be held out, however long it is.
    """
    names, label = np.unique(labels, return_inverse=True)
    size, total = np.bincount(component)[component], np.bincount(label)[label]
    _, pair, counts = np.unique(
        component.astype(np.int64) * len(names) + label, return_inverse=True, return_counts=True
    )
    is_pure, is_most = (counts[pair] == size) & (names[label] != ""), 2 * counts[pair] > total
    others = np.bincount(label, is_pure & ~is_most & (size > 1) & (8 * size >= total), len(names))[label]
    return (size > 1) & np.where(is_pure, is_most & (others == 0), 4 * size > len(component))


def with_validation(
    data: Dataset, config: TrainConfig, noun: str, grouping: Grouping, *, stratify: bool = True
) -> Dataset:
    """The splits of a run. Without a "val" of its own, one is held out with groups and copies kept together."""
    require_training(data, noun)
    splits, notes, train = dict(data.splits), notes_on_leaks(data, noun, grouping), data.splits["train"]
    # From the training inputs alone: a test input could otherwise link two groups, and so steer the split.
    (groups, duplicates), named = grouping.of(train), any(record.group for record in train)
    mixed = [group for group in groups.values() if len({record.label for record in group}) > 1]
    if mixed and not named:
        example = format_names(f"{name} ({label})" for label, name in {x.label: x.name for x in mixed[0]}.items())
        count = counted(len(mixed), f"training {noun}")
        notes.append(f"Found copies or near-copies of {count} under another label, as in {example}.")
    if "val" not in splits:
        draw = partial(stratified, top_up=grouping.related) if stratify and not (named and mixed) else at_random
        if not (held := fold_of(groups, config) or draw(groups, config.input.val_fraction, config.seed)):
            which = "each class has" if train[0].label else "it has"
            raise DatasetError(
                f"No validation {plural(noun)} can be held out of {printable(data.source)}: {which} only one {noun}, "
                "or one group or copies of one. Add more, or give a val split of your own."
                + " For captions, add --task match."
                * bool(train[0].label and noun == "image" and not named)
            )
        splits["train"] = [record for name, group in groups.items() if name not in held for record in group]
        splits["val"] = [record for name, group in groups.items() if name in held for record in group]
        whole = f", as whole groups: {format_names(sorted(held))}" if named else ""
        notes.append(
            f"Held out {len(splits['val']):,} of {counted(len(train), f'training {noun}')} for validation{whole}."
        )
        notes += _notes_on_holding_out(splits, noun, len(train) if named else len(groups), duplicates.lookalikes)
        notes += _purge(splits, duplicates.spans, noun)
    return as_run(data.noting(*notes), splits, config)


def _purge(splits: dict[str, list[Record]], spans: Mapping[str, Span], noun: str) -> list[str]:
    """Remove from training the windows that overlap a validation window, if each class can spare them."""
    held = sorted(spans[record.digest] for record in splits["val"] if record.digest in spans)
    reach = list(accumulate(((span.recording, span.stop) for span in held), max))

    def overlaps(record: Record) -> bool:
        if not (own := spans.get(record.digest)) or not (before := bisect_left(held, (own.recording, own.stop))):
            return False
        return reach[before - 1] > (own.recording, own.start)

    kept = [record for record in splits["train"] if not overlaps(record)]
    if not (lost := len(splits["train"]) - len(kept)):
        return []
    left = Counter(record.label for record in kept)
    if any(3 * left[label] < count for label, count in Counter(x.label for x in splits["train"]).items()):
        return [
            f"{counted(lost, f'training {noun}')} overlap the validation split, which flatters its score, and too few "
            "others are left to do without them. Add recordings."
        ]
    splits["train"] = kept
    return [f"Left out {counted(lost, f'training {noun}')} with time points that are in the validation split too."]


def as_run(data: Dataset, splits: Mapping[str, list[Record]], config: TrainConfig) -> Dataset:
    """With these splits, of which "train" takes in "val" under --input.train-on-val."""
    train = splits["train"]
    if config.input.train_on_val:
        if not splits.get("test"):
            raise ConfigError(
                f"With --input.train-on-val only a test split can score the model, and {printable(data.source)} has "
                "none. Add one, or leave out the flag."
            )
        train = train + splits["val"]
        data = data.noting("The validation split is trained on too, so its scores say nothing of new data.")
    return replace(data, splits=in_split_order({**splits, "train": by_content(train)}), given=data.given or data.splits)


def require_training(data: Dataset, noun: str) -> None:
    if "train" not in data.splits:
        raise DatasetError(
            f"{printable(data.source)} has no training {plural(noun)}, only {' and '.join(data.splits)}. "
            "Add a train split."
        )


def grouped(records: Iterable[Record], duplicates: Duplicates) -> Groups:
    groups = defaultdict(list)
    for record in by_content(records):
        groups[record.group or duplicates.group.get(record.digest, record.digest)].append(record)
    return groups


def shuffled(names: Iterable[str], seed: int) -> list[str]:
    # A hash is the same shuffle in every version of Python and NumPy, and new inputs barely disturb it.
    return sorted(names, key=lambda name: hashlib.sha256(f"{seed} {name}".encode()).digest())


def candidates(groups: Groups, seed: int, least: int = 1) -> list[str]:
    """Those that may be held out, shuffled. Of a class with `least` others, none that --init was trained on.

    What it held out comes first, then new groups. Half of the new ones stay, since they are the reason to train again.
    """
    order = shuffled(groups, seed)
    sides = {name: {record.seen for record in groups[name]} for name in order}
    by_class: dict[str, list[str]] = defaultdict(list)
    for name in order:
        by_class[groups[name][0].label].append(name)
    allowed = set()
    for names in by_class.values():
        clean = [name for name in names if "train" not in sides[name]]
        new = [name for name in clean if "val" not in sides[name]]
        spared = new[max(least, len(new) // 2) :] if len(clean) < len(names) else []
        allowed |= set(clean if len(clean) >= least else names) - set(spared)
    kept = (name for name in order if name in allowed)
    return sorted(kept, key=lambda name: ("train" in sides[name], "val" not in sides[name]))


def refuse_folds(config: TrainConfig) -> None:
    if config.folds:
        raise ConfigError("This data decides its own validation split, so it has no folds. Leave out --folds.")


def require_folds(config: TrainConfig, groups: int) -> None:
    if config.folds and groups < config.folds:
        raise DatasetError(f"Only {counted(groups, 'group')} of inputs can be held out. Lower --folds, or add data.")


def fold_of(groups: Groups, config: TrainConfig) -> set[str]:
    """The groups in the run's fold, or none without --folds. Each class is spread evenly over the folds."""
    if not config.folds:
        return set()
    total = Counter(record.label for group in groups.values() for record in group)
    sizes = {name: Counter(record.label for record in groups[name]) for name in shuffled(groups, config.seed)}
    # The only group of a class is always trained on.
    order = [name for name, own in sizes.items() if all(n < total[label] for label, n in own.items())]
    require_folds(config, len(order))
    folds: list[tuple[set[str], Counter[str]]] = [(set(), Counter()) for _ in range(config.folds)]
    for name in sorted(order, key=lambda name: -len(groups[name])):
        loads = [(sum(taken[x] / total[x] for x in sizes[name]), len(names)) for names, taken in folds]
        names, taken = folds[loads.index(min(loads))]
        names.add(name)
        taken.update(sizes[name])
    return folds[(config.input.fold or 1) - 1][0]


def at_random(groups: Groups, fraction: float, seed: int) -> set[str]:
    """The names of a fraction of the groups, whatever their classes."""
    unlabelled = {name: [record._replace(label="") for record in group] for name, group in groups.items()}
    return set(candidates(unlabelled, seed)[: min(len(groups) - 1, max(1, round(len(groups) * fraction)))])


def stratified(groups: Groups, fraction: float, seed: int, *, top_up: bool) -> set[str]:
    """The names of groups that hold a fraction of each class. With `top_up`, a few strays among clips are too few."""
    order = candidates(groups, seed)
    sizes = {name: Counter(record.label for record in groups[name]) for name in order}
    total = Counter(record.label for group in groups.values() for record in group)
    # Recall over one or two inputs is mostly noise, so a small class gives up to a fifth, until it has given five.
    wanted = {label: min(n - 1, max(1, round(n * fraction), min(5, n // 5))) for label, n in total.items()}
    held: set[str] = set()
    taken: Counter[str] = Counter()
    for name in order:
        if all(taken[label] + n <= wanted[label] for label, n in sizes[name].items()):
            held.add(name)
            taken.update(sizes[name])
    # Where every group is larger than a class's fraction, take the smallest that leaves each class an input.
    for name in sorted(order, key=lambda name: len(groups[name])):
        lacking = any(not taken[label] or (top_up and 2 * taken[label] < wanted[label]) for label in sizes[name])
        if lacking and name not in held and all(taken[label] + n < total[label] for label, n in sizes[name].items()):
            held.add(name)
            taken.update(sizes[name])
    return held


def _notes_on_holding_out(splits: Mapping[str, list[Record]], noun: str, distinct: int, lookalikes: int) -> list[str]:
    notes = []
    if copies := len(splits["train"]) + len(splits["val"]) - distinct:
        count = counted(copies, "duplicate")
        notes.append(
            f"Kept {count} (the same or nearly the same {noun}, or a part of one recording) on the original's "
            "side of that split."
        )
    if lookalikes > distinct / 10:  # Any large dataset has a few.
        notes.append(
            f"{lookalikes:,} {plural(noun)} look much alike, as frames from a fixed camera do, and may be on both "
            "sides of that split. If they show the same objects, name those with --group."
        )
    if kept := sorted({x.label for x in splits["train"]} - {x.label for x in splits["val"]} - {""}):
        notes.append(
            f"Too few distinct {plural(noun)} to hold one out, so trained on but not validated: {format_names(kept)}."
        )
    return notes


def notes_on_leaks(data: Dataset, noun: str, grouping: Grouping) -> list[str]:
    if len(data.splits) < 2:
        return []
    duplicates, notes = grouping.duplicates(data.records), []
    groups = {split: grouped((x._replace(group=None) for x in own), duplicates) for split, own in data.splits.items()}
    for earlier, later in combinations(in_split_order(data.splits), 2):
        if shared := [name for name in groups[later] if name in groups[earlier]]:
            count = counted(sum(len(groups[later][name]) for name in shared), "duplicate")
            example = " and ".join(groups[split][shared[0]][0].name for split in (later, earlier))
            notes.append(
                f"The {later} split has {count} of {earlier} {plural(noun)} (the same or nearly the same {noun}), "
                f"which can flatter its score. One pair is {example}."
            )
    return notes


def require_two_classes(data: Dataset, classes: Iterable[str]) -> None:
    if len(classes := list(classes)) < 2:
        raise DatasetError(
            f"{printable(data.source)} has only one class to train on ({format_names(classes)}), and a model "
            "needs two. "
            "Add another, or give the folder that holds one folder per class."
        )


def notes_on_labels(classes: Sequence[str]) -> list[str]:
    """Only notes, since "a" beside "A", or "NA" for a region, can be meant."""
    spellings, notes = defaultdict(list), []
    for label in classes:
        spellings[re.sub(r"[\s_-]+", " ", label).strip().casefold()].append(label)
    if alike := [" / ".join(group) for group in spellings.values() if len(group) > 1]:
        notes.append(f"These count as different classes; if they are one, spell them alike: {format_names(alike)}.")
    if blank := [label for label in classes if label.casefold() in _MISSING_LABELS]:
        notes.append(
            f"These count as classes; if they mean that there is no label, remove them: {format_names(blank)}."
        )
    return notes


def notes_on_classes(counts: Mapping[str, Mapping[str, int]], noun: str) -> list[str]:
    """From each split's counts."""
    notes = notes_on_labels(sorted(set().union(*counts.values())))
    for split, present in counts.items():
        if missing := sorted(counts["train"].keys() - present.keys()):
            notes.append(f"The {split} split has no {plural(noun)} of: {format_names(missing)}.")
        if unknown := sorted(present.keys() - counts["train"].keys()):
            notes.append(
                f"The {split} split has {counted(sum(present[label] for label in unknown), noun)} of classes with no "
                f"training {plural(noun)}, which will count as mistakes: {format_names(unknown)}."
            )
    return notes
