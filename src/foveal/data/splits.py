"""Hold a validation split out of training, and say what could mislead in the data's own splits."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from foveal.config import TrainConfig
from foveal.data.dataset import Dataset, Record, by_content, in_split_order
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, plural, printable

_MISSING_LABELS = {"na", "n/a", "#n/a", "<na>", "nan", "null", "?", "unlabelled", "unlabeled"}


class Duplicates(NamedTuple):
    group: Mapping[str, str]  # For a digest, the smallest among those of its near-copies. One with none may be absent.
    lookalikes: int = 0  # How many inputs resemble too many others to be told from copies.


Groups = dict[str, list[Record]]
FindDuplicates = Callable[[Sequence[Record]], Duplicates]


def with_validation(
    data: Dataset, config: TrainConfig, noun: str, find: FindDuplicates, *, stratify: bool = True
) -> Dataset:
    """The splits of a run. Without a "val" of its own, one is held out with groups and copies kept together."""
    require_training(data, noun)
    splits, notes, train = dict(data.splits), notes_on_leaks(data, noun, find), data.splits["train"]
    # From the training inputs alone: a test input could otherwise link two groups, and so steer the split.
    duplicates = find(train)
    groups, named = grouped(train, duplicates), any(record.group for record in train)
    mixed = [group for group in groups.values() if len({record.label for record in group}) > 1]
    if mixed and not named:
        example = format_names(f"{name} ({label})" for label, name in {x.label: x.name for x in mixed[0]}.items())
        count = counted(len(mixed), f"training {noun}")
        notes.append(f"Found copies or near-copies of {count} under another label, as in {example}.")
    if "val" not in splits:
        draw = stratified if stratify and not (named and mixed) else at_random
        if not (held := draw(groups, config.input.val_fraction, config.seed)):
            which = "each class has" if train[0].label else "it has"
            raise DatasetError(
                f"No validation {plural(noun)} can be held out of {printable(data.source)}: {which} only one {noun}, "
                "or one group or copies of one. Add more, or give a val split of your own."
                + " For captions, add --task match."
                * bool(train[0].label and noun == "image")
            )
        splits["train"] = [record for name, group in groups.items() if name not in held for record in group]
        splits["val"] = [record for name, group in groups.items() if name in held for record in group]
        whole = f", as whole groups: {format_names(sorted(held))}" if named else ""
        notes.append(
            f"Held out {len(splits['val']):,} of {counted(len(train), f'training {noun}')} for validation{whole}."
        )
        notes += _notes_on_holding_out(splits, noun, len(train) if named else len(groups), duplicates.lookalikes)
    return as_run(data.noting(*notes), splits, config)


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


def at_random(groups: Groups, fraction: float, seed: int) -> set[str]:
    """The names of a fraction of the groups, whatever their classes."""
    return set(shuffled(groups, seed)[: min(len(groups) - 1, max(1, round(len(groups) * fraction)))])


def stratified(groups: Groups, fraction: float, seed: int) -> set[str]:
    """The names of groups that hold a fraction of each class."""
    order = shuffled(groups, seed)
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
        lacking = any(not taken[label] for label in sizes[name])
        if lacking and all(taken[label] + n < total[label] for label, n in sizes[name].items()):
            held.add(name)
            taken.update(sizes[name])
    return held


def _notes_on_holding_out(splits: Mapping[str, list[Record]], noun: str, distinct: int, lookalikes: int) -> list[str]:
    notes = []
    if copies := len(splits["train"]) + len(splits["val"]) - distinct:
        count = counted(copies, "duplicate")
        notes.append(f"Kept {count} (the same or nearly the same {noun}) on the original's side of that split.")
    if lookalikes > distinct / 10:  # Any large dataset has a few.
        notes.append(
            f"{lookalikes:,} {plural(noun)} look much alike, as frames from a fixed camera do, and may be on both "
            "sides of that split. If they show the same objects, give a val split of your own."
        )
    if kept := sorted({x.label for x in splits["train"]} - {x.label for x in splits["val"]} - {""}):
        notes.append(
            f"Too few distinct {plural(noun)} to hold one out, so trained on but not validated: {format_names(kept)}."
        )
    return notes


def notes_on_leaks(data: Dataset, noun: str, find: FindDuplicates) -> list[str]:
    if len(data.splits) < 2:
        return []
    duplicates, notes = find(data.records), []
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
