"""From shards to a run's data: a look at the training shards, and a list of the samples to score."""

import os
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from foveal.config import Input, TrainConfig
from foveal.console import Console
from foveal.data.dataset import Record, data_name
from foveal.data.job import Job
from foveal.data.layouts import Layout
from foveal.data.layouts.shards.dataset import ShardDataset, Source
from foveal.data.layouts.shards.finding import is_shards, shards_name, split_shards
from foveal.data.layouts.shards.indexes import class_names_beside, indexed_count, read_class_names
from foveal.data.layouts.shards.labels import Labels, Unusable, number_of, recognise, require_usable
from foveal.data.layouts.shards.listing import Listing, checked, list_shards, with_copies_merged
from foveal.data.layouts.shards.preview import HoldOut, Preview, preview_shards, spread
from foveal.data.layouts.shards.selection import identity, is_unlabelled, select_shards
from foveal.data.layouts.shards.streams import Fetcher, shown
from foveal.data.splits import notes_on_labels
from foveal.errors import ConfigError, DatasetError
from foveal.registry import ADAPTERS
from foveal.text import counted, format_names

_MOST_HELD = 50_000  # Unless --input.val-fraction asks for more.
_SPARES = 32


@dataclass(frozen=True)
class Look:
    source: str
    splits: dict[str, list[str]]
    glance: Preview
    labels: Labels
    total: int  # Of the samples in the training shards.
    exact: bool
    notes: list[str]

    @property
    def whole(self) -> bool:
        return self.glance.complete and len(self.glance.kept) == len(self.glance.seen) == self.total


def read(job: Job) -> ShardDataset:
    config = job.config
    if config.task not in (None, "classify", "match") or config.input.kind not in (None, "images"):
        flag = "--task" if config.input.kind in (None, "images") else "--input.kind"
        raise ConfigError(f"Shards are read as images with classes or captions. Leave out {flag}, or unpack them.")
    if config.input.balance:
        raise ConfigError(
            "A stream cannot draw every class equally often. Leave out --input.balance, or unpack the shards."
        )
    if config.input.train_on_val:
        raise ConfigError("Validation shards cannot be trained on. Leave out --input.train-on-val.")
    task = config.task or ("match" if config.text_encoder or "match" in job.asked else None)
    look = _inspect(job.source, config, task, job.console)
    return _listed(look, config, job.resources.enter_context(closing(Fetcher())), job.console)


SHARDS = Layout("shards", is_shards, read, task=None, select=select_shards)


def _inspect(data: str | os.PathLike[str], config: TrainConfig, task: str | None, console: Console) -> Look:
    source, splits = shown(os.fspath(data)), split_shards(data, val=config.shards.val, test=config.shards.test)
    if not (shards := splits.get("train")):
        raise DatasetError(
            f"{source} has no training shards, only {' and '.join(splits)} ones. "
            "Give the training shards too, or rename these."
        )
    console.say(f"Looking into {counted(len(shards), 'training shard')}.")
    glance = preview_shards(shards)
    labels, notes = recognise(glance.seen, task, source)
    if labels.task == "match" and config.shards.classes:
        raise ConfigError(f"--shards.classes names classes, but this run is on the captions in {source}. Leave it out.")
    if config.shards.classes:
        labels = replace(labels, names=read_class_names(config.shards.classes))
    elif labels.task == "classify" and labels.are_numbers(glance.seen):
        labels = replace(labels, names=class_names_beside(shards[0]))
    exact = config.shards.samples or (len(glance.seen) if glance.complete else indexed_count(shards))
    if not (total := exact or glance.estimate):
        raise DatasetError(
            f"The server of {source} gives no sizes. Say how many samples there are, with --shards.samples."
        )
    if not exact:
        notes.append(
            "No index gives the number of samples, so it is estimated from the sizes. --shards.samples sets it."
        )
    return Look(os.fspath(data), splits, glance, labels, total, bool(exact), notes)


def _listed(look: Look, config: TrainConfig, fetcher: Fetcher, console: Console) -> ShardDataset:
    shards, labels, notes, held = look.splits["train"], look.labels, list(look.notes), HoldOut()
    fraction = 0.0 if "val" in look.splits else config.input.val_fraction
    if fraction:
        fraction = min(fraction, _MOST_HELD / look.total) if fraction == Input.val_fraction else fraction
        held = HoldOut.of(shards, fraction, config.seed)
    sample, seen = _sample(look, held, console)
    require_usable(sample.faults, skip_unreadable=config.skip_unreadable)
    parts = {"train": sample, **_scored(look, held, fetcher, notes, console)}
    faults: Any = {name: cause for part in parts.values() for name, cause in part.faults.items()}
    require_usable(faults, skip_unreadable=config.skip_unreadable)
    _require_enough(parts, look)

    splits = {split: part.samples for split, part in parts.items()}
    seen_all = look.glance.complete and look.total == len(look.glance.seen)
    count = max(2, len(seen) if seen_all else round(look.total * (1 - fraction)))
    if fraction:
        where = counted(len(held.shards), "training shard")
        notes.append(f"Held out {counted(len(parts['val'].facts), 'image')} of {where} for validation.")
    if faults:
        notes.append(f"Skipped {counted(len(faults), 'unreadable sample')}: {format_names(faults, 3)}.")
    notes += _notes_on_leaks(parts)
    if labels.task == "match":
        splits, counts = {split: with_copies_merged(x) for split, x in splits.items()}, {"": count}
    else:
        counts = _class_counts(look, seen, count)
        order = {label: place for place, label in enumerate(counts)}
        splits["train"].sort(key=lambda sample: order[sample.label])
        notes += _notes_on_classes(look, seen, counts, splits, config)
    if not look.whole:
        probe = labels.task == "classify" and (config.backbone or (config.model or "linear").lower() in ADAPTERS)
        also = ", as do a backbone's linear probe and calibration" if probe else ""
        notes.append(f"The plan goes by a sample of {counted(len(sample.facts), 'training image')}{also}.")

    total = counted(sum(map(len, look.splits.values())), "WebDataset shard")
    layout = f"{total}, with {'captions' if labels.task == 'match' else 'labels'} from {labels}"
    source: Any = shown(look.source)
    trained = [shard for shard in shards if held.share < 1 or shard not in held.shards]
    spares = [splits["train"][index] for index in spread(len(splits["train"]), _SPARES)]
    known_by = {**identity(shards, look.glance.seen), "fraction": fraction, "seed": config.seed, "names": labels.names}
    folder = Path(look.source).expanduser()
    return ShardDataset(
        source,
        layout,
        splits,
        notes,
        len(faults),
        task=labels.task,
        given=splits,
        stream=Source(trained, held, labels, list(counts), count, spares),
        title=data_name(folder) if folder.is_dir() else shards_name(look.source),
        train_counts=counts,
        exact=look.exact,
        in_memory=look.whole,
        identity=known_by,
        unreadable=frozenset(faults),
    )


def _sample(look: Look, held: HoldOut, console: Console) -> tuple[Listing, list[str]]:
    """The training samples that are in memory, and the first label of every one that was seen."""
    sample, seen = Listing([], {}, {}), []
    own = {index: record for index, record in enumerate(look.glance.seen) if not held.holds(record)}
    kept = [record for index, record in own.items() if index in look.glance.kept]
    with console.counting("Checking images", len(kept)) as advance:
        for record, labels, facts in checked(kept, look.labels):
            if isinstance(facts, str):
                sample.faults[record.name] = facts
            elif record.image:
                sample.add(record.image.as_path(), labels, facts)
            advance()
    for record in own.values():
        try:
            seen.append(look.labels.of(record)[0])
        except Unusable as error:
            sample.faults[record.name] = str(error)
    return sample, seen


def _scored(look: Look, held: HoldOut, fetcher: Fetcher, notes: list[str], console: Console) -> dict[str, Listing]:
    splits = {"val": look.splits.get("val") or [shard for shard in look.splits["train"] if shard in held.shards]}
    if (test := look.splits.get("test")) and is_unlabelled(test, look.labels):
        notes.append("Left out the test shards, which have no labels.")
    elif test:
        splits["test"] = test
    parts = {}
    for split, shards in splits.items():
        with console.counting(f"Checking {split} shards", len(shards)) as advance:
            chosen = [held.holds] if split not in look.splits else []
            parts[split] = list_shards(shards, look.labels, fetcher, advance, *chosen)
    return parts


def _require_enough(parts: dict[str, Listing], look: Look) -> None:
    least = 2 if look.labels.task == "match" else 1
    for split, part in parts.items():
        if len(part.facts) < least:
            cure = (
                "Add samples"
                if split in look.splits
                else "Add samples, raise --input.val-fraction, or give --shards.val"
            )
            raise DatasetError(
                f"{shown(look.source)} has {counted(len(part.facts), 'usable image')} for {split}. {cure}."
            )


def _class_counts(look: Look, seen: list[str], count: int) -> dict[str, int]:
    """Numbers come in their order. If some samples went unseen, so may some numbers, and those are classes too."""
    present, names = Counter(seen), look.labels.names
    numbers = [number for number in map(number_of, present) if number is not None]
    if names:
        classes = [*names, *sorted(present.keys() - set(names))]
    elif len(numbers) == len(present):
        span = range(min(numbers), max(numbers) + 1)
        classes = list(
            map(str, span if not look.glance.complete and len(span) <= 2 * len(numbers) else sorted(numbers))
        )
    else:
        classes = sorted(present)
    if len(classes) < 2:
        raise DatasetError(
            f"{shown(look.source)} shows only one class to train on ({format_names(classes)}), and a "
            "classifier needs two. "
            "Give all the shards, or name the classes with --shards.classes."
        )
    return {
        label: present[label] if look.glance.complete else round(present[label] * count / len(seen))
        for label in classes
    }


def _notes_on_classes(
    look: Look, seen: list[str], counts: dict[str, int], splits: dict[str, list[Record]], config: TrainConfig
) -> list[str]:
    notes, present = notes_on_labels(list(counts)), Counter(seen)
    if not look.glance.complete:
        notes.append(f"The classes, and their numbers of training images, go by the first {len(seen):,} labels read.")
    if absent := [label for label in counts if label not in present]:
        notes.append(
            f"{'There are' if look.glance.complete else 'Those have'} no training images of: {format_names(absent)}."
        )
    if max(present.values()) > 3 * min(present.values()) and len(seen) > 100 * len(present):
        notes.append("Some classes are much rarer than others, and a stream draws them as seldom as they come.")
    alike = sum(a == b for a, b in pairwise(seen)) / len(seen)
    by_chance = sum((count / len(seen)) ** 2 for count in present.values())
    if look.total > config.shards.shuffle and 1 - alike < (1 - by_chance) / 2:
        notes.append(
            "The shards seem sorted by class, so a batch has few of the classes, which harms training. "
            "Write them in a random order, or raise --shards.shuffle."
        )
    for split, samples in splits.items():
        if unknown := sorted({sample.label for sample in samples} - counts.keys()):
            notes.append(
                f"The {split} split has classes that training lacks, which will count as mistakes: "
                f"{format_names(unknown)}."
            )
    return notes


def _notes_on_leaks(parts: dict[str, Listing]) -> list[str]:
    digests = {split: {fact.digest for fact in part.facts.values()} for split, part in parts.items()}
    return [
        f"The {split} split has at least {counted(len(shared), 'training image')} too, which can flatter its score."
        for split in parts
        if split != "train" and (shared := digests[split] & digests["train"])
    ]
