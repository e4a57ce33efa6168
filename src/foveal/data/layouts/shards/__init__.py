"""WebDataset shards: tar files of images with labels or captions, read as streams from a disk or a web server.

The training shards are only previewed here. Those for validation and testing are listed in full.
"""

import os
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import cast

from foveal.config import Input, TrainConfig
from foveal.data.dataset import Record, data_name
from foveal.data.job import Job
from foveal.data.layouts import Layout
from foveal.data.layouts.common import add_note
from foveal.data.layouts.shards.dataset import ShardDataset, TrainingStream
from foveal.data.layouts.shards.finding import is_shards, shards_name, split_shards
from foveal.data.layouts.shards.index import index_preview, index_shards, is_unlabelled, with_copies_merged
from foveal.data.layouts.shards.labels import Labels, detect_labels, number_of, require_usable
from foveal.data.layouts.shards.preview import HoldOut, Preview, evenly_spaced, preview_shards, signature
from foveal.data.layouts.shards.selection import select_shards
from foveal.data.layouts.shards.sidecars import class_names_beside, indexed_count, read_class_names
from foveal.data.layouts.shards.streams import redacted
from foveal.data.splits import notes_on_classes
from foveal.errors import ConfigError, DatasetError
from foveal.registry import ADAPTERS
from foveal.text import counted, format_names

__all__ = ["LAYOUT", "is_shards"]

_MAX_HELD_OUT = 50_000  # Unless --input.val-fraction asks for more.
_FALLBACKS = 32


def read_shards(job: Job) -> ShardDataset:
    config, source = job.config, redacted(os.fspath(job.source))
    _check_settings(config)
    shards = split_shards(job.source, val=config.shards.val, test=config.shards.test)
    if not (train := shards.get("train")):
        raise DatasetError(
            f"{source} has no training shards, only {' and '.join(shards)} ones. "
            "Give the training shards too, or rename these."
        )
    job.console.say(f"Looking into {counted(len(train), 'training shard')}.")
    preview = preview_shards(train)
    labels, notes = _labels(job, preview, train[0], source)
    exact = config.shards.samples or (len(preview.samples) if preview.complete else indexed_count(train))
    if not (total := exact or preview.estimate):
        raise DatasetError(
            f"The server of {source} gives no sizes. Say how many samples there are, with --shards.samples."
        )
    if not exact:
        notes.append(
            "No index gives the number of samples, so it is estimated from the sizes. --shards.samples sets it."
        )

    fraction = 0.0 if "val" in shards else config.input.val_fraction
    fraction = min(fraction, _MAX_HELD_OUT / total) if fraction == Input.val_fraction else fraction
    held = HoldOut.of(train, fraction, config.seed)
    subset, seen = index_preview(job, preview, labels, held)
    require_usable(subset.faults, skip_unreadable=config.skip_unreadable)  # Before the long pass over the others.
    val = shards.get("val") or [shard for shard in train if shard in held.shards]
    wanted = None if "val" in shards else held.holds
    parts = {"train": subset, "val": index_shards(job, "Checking val shards", val, labels, wanted)}
    if (test := shards.get("test")) and is_unlabelled(test, labels):
        notes.append("Left out the test shards, which have no labels.")
    elif test:
        parts["test"] = index_shards(job, "Checking test shards", test, labels, None)
    faults = {name: cause for part in parts.values() for name, cause in part.faults.items()}
    require_usable(faults, skip_unreadable=config.skip_unreadable)
    for split, part in parts.items():
        if part.images < (2 if labels.task == "match" else 1):
            cure = "Add samples" + ", raise --input.val-fraction, or give --shards.val" * (split not in shards)
            raise DatasetError(f"{source} has {counted(part.images, 'usable image')} for {split}. {cure}.")
    if fraction:
        where = counted(len(held.shards), "training shard")
        notes.append(f"Held out {counted(parts['val'].images, 'image')} of {where} for validation.")
    add_note(notes, "Skipped", faults, "unreadable sample")

    splits = {split: part.records for split, part in parts.items()}
    notes += _notes_on_leaks(splits)
    all_seen = preview.complete and total == len(preview.samples)
    count = max(2, len(seen) if all_seen else round(total * (1 - fraction)))
    if labels.task == "match":
        splits, counts = {split: with_copies_merged(records) for split, records in splits.items()}, {"": count}
    else:
        counts = _class_counts(source, labels, seen, None if preview.complete else count)
        order = {label: place for place, label in enumerate(counts)}
        splits["train"].sort(key=lambda record: order[record.label])
        notes += _notes_on_classes(seen, counts, splits, preview.complete, total <= config.shards.shuffle)
    if not (in_memory := all_seen and len(preview.kept) == total):
        probe = labels.task == "classify" and (config.backbone or (config.model or "linear").lower() in ADAPTERS)
        also = ", as do a backbone's linear probe and calibration" if probe else ""
        notes.append(f"The plan goes by a sample of {counted(subset.images, 'training image')}{also}.")

    layout = counted(sum(map(len, shards.values())), "WebDataset shard")
    layout += f", with {'captions' if labels.task == 'match' else 'labels'} from {labels}"
    trained = [shard for shard in train if held.fraction < 1 or shard not in held.shards]
    fallbacks = [splits["train"][index] for index in evenly_spaced(len(splits["train"]), _FALLBACKS)]
    return ShardDataset(
        cast(Path, source),
        layout,
        splits,
        notes,
        len(faults),
        task=labels.task,
        given=splits,
        stream=TrainingStream(trained, held, labels, list(counts), count, fallbacks),
        title=data_name(job.path) if job.path.is_dir() else shards_name(job.source),
        train_counts=counts,
        exact=bool(exact),
        in_memory=in_memory,
        signature=signature(train, preview) | {"fraction": fraction, "seed": config.seed, "names": labels.names},
        unreadable=frozenset(faults),
    )


def _check_settings(config: TrainConfig) -> None:
    if config.task not in (None, "classify", "match") or config.input.kind not in (None, "images"):
        flag = "--task" if config.input.kind in (None, "images") else "--input.kind"
        raise ConfigError(f"Shards are read as images with classes or captions. Leave out {flag}, or unpack them.")
    if config.input.balance or config.input.train_on_val:
        raise ConfigError(
            "A stream cannot draw every class equally often, nor take in the validation split. "
            "Leave out --input.balance and --input.train-on-val, or unpack the shards."
        )


def _labels(job: Job, preview: Preview, shard: str, source: str) -> tuple[Labels, list[str]]:
    task = job.config.task or ("match" if job.config.text_encoder or "match" in job.asked else None)
    labels, notes = detect_labels(preview.samples, task, source)
    if file := job.config.shards.classes:
        if labels.task == "match":
            raise ConfigError(
                f"--shards.classes names classes, but this run is on the captions in {source}. Leave it out."
            )
        labels = replace(labels, names=read_class_names(file))
    elif labels.task == "classify" and labels.are_numbers(preview.samples):
        labels = replace(labels, names=class_names_beside(shard))
    return labels, notes


def _class_counts(source: str, labels: Labels, seen: list[str], total: int | None) -> dict[str, int]:
    """Numbers come in their order. With a `total`, some samples went unseen. So may some numbers, and those count."""
    present = Counter(seen)
    numbers = [number for number in map(number_of, present) if number is not None]
    if labels.names:
        classes = [*labels.names, *sorted(present.keys() - set(labels.names))]
    elif len(numbers) == len(present):
        span = range(min(numbers), max(numbers) + 1)
        classes = list(map(str, span if total and len(span) <= 2 * len(numbers) else sorted(numbers)))
    else:
        classes = sorted(present)
    if len(classes) < 2:
        raise DatasetError(
            f"{source} shows only one class to train on ({format_names(classes)}), and a classifier needs two. "
            "Give all the shards, or name the classes with --shards.classes."
        )
    return {label: round(present[label] * total / len(seen)) if total else present[label] for label in classes}


def _notes_on_classes(
    seen: list[str], counts: dict[str, int], splits: dict[str, list[Record]], complete: bool, shuffled: bool
) -> list[str]:
    """`shuffled` says whether the shuffle buffer holds all the samples."""
    present = Counter(seen)
    scored = {split: Counter(x.label for x in records) for split, records in splits.items() if split != "train"}
    notes = notes_on_classes({"train": counts, **scored}, "image")
    if not complete:
        notes.append(f"The classes, and their numbers of training images, go by the first {len(seen):,} labels read.")
    if absent := [label for label in counts if label not in present]:
        notes.append(f"{'There are' if complete else 'Those have'} no training images of: {format_names(absent)}.")
    if max(present.values()) > 3 * min(present.values()) and len(seen) > 100 * len(present):
        notes.append("Some classes are much rarer than others, and a stream draws them as seldom as they come.")
    alike = sum(a == b for a, b in pairwise(seen)) / len(seen)
    by_chance = sum((count / len(seen)) ** 2 for count in present.values())
    if not shuffled and 1 - alike < (1 - by_chance) / 2:
        notes.append(
            "The shards seem sorted by class, so a batch has few of the classes, which harms training. "
            "Write them in a random order, or raise --shards.shuffle."
        )
    return notes


def _notes_on_leaks(splits: dict[str, list[Record]]) -> list[str]:
    """Only a lower bound, since "train" is a subset of the stream."""
    trained = {record.digest for record in splits["train"]}
    return [
        f"The {split} split has at least {counted(len(shared), 'training image')} too, which can flatter its score."
        for split, records in splits.items()
        if split != "train" and (shared := trained.intersection(record.digest for record in records))
    ]


LAYOUT = Layout("shards", is_shards, read_shards, task=None, select=select_shards)
