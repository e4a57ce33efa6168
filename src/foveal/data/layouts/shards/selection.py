"""Which samples of some shards `eval` scores."""

import os
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from foveal.data.dataset import Dataset
from foveal.data.evaluation import Evaluation
from foveal.data.layouts.shards.archive import TarSample
from foveal.data.layouts.shards.finding import split_shards
from foveal.data.layouts.shards.indexes import class_names_beside
from foveal.data.layouts.shards.labels import Labels, Unusable, number_of, recognise, require_usable
from foveal.data.layouts.shards.listing import list_shards, with_copies_merged
from foveal.data.layouts.shards.preview import HoldOut, preview_shards
from foveal.data.layouts.shards.streams import Fetcher, base_name, shown
from foveal.errors import DatasetError
from foveal.text import counted, format_names

_PEEK = 32


def select_shards(evaluation: Evaluation, classes: list[str] | None) -> Dataset:
    """As `Evaluation.select`. A matcher has no `classes`, and gets a record for each caption."""
    job = evaluation.job
    data, fetcher = job.source, job.resources.enter_context(closing(Fetcher()))
    asked, splits, source = evaluation.asked, split_shards(data), shown(os.fspath(data))
    known, first = evaluation.record.get("shards", {}), next(iter(splits.values()))
    seen = preview_shards(first[:1], _PEEK).seen or preview_shards(first, _PEEK).seen
    labels, notes = _labels(seen, first[0], classes, known, source)
    same = bool(known) and known.items() >= identity(splits.get("train", []), seen).items()
    held = HoldOut.of(splits["train"], known["fraction"], known["seed"]) if same and known["fraction"] else HoldOut()
    if not asked and len(splits) > 1 and "test" in splits and is_unlabelled(splits["test"], labels):
        del splits["test"]
    if recovered := "val" not in splits and bool(held.shards):
        splits["val"] = [shard for shard in splits["train"] if shard in held.shards]

    wanted_splits, name = evaluation.choose_split(splits, source, recover=False), evaluation.split
    shards = list(dict.fromkeys(shard for own in wanted_splits for shard in splits[own]))
    if recovered and not asked and name == "val":
        notes.append("The model was trained on these shards, so only what it held out counts. --split all scores all.")
    training, trained = set(splits["train"] if same else ()), set()

    def wanted(sample: TarSample) -> bool:
        if sample.image and sample.shard in training and not held.holds(sample):
            trained.add((sample.image.archive, sample.image.offset))
        return not (recovered and name == "val") or held.holds(sample)

    with job.console.counting("Checking shards", len(shards)) as advance:
        samples, _, faults = list_shards(shards, labels, fetcher, advance, wanted)
    require_usable(faults, skip_unreadable=job.config.skip_unreadable and bool(samples), skippable=bool(samples))
    if not samples:
        raise DatasetError(f"{source} has no samples for {name}. Give other shards, or another --split.")
    if faults:
        notes.append(f"Skipped {counted(len(faults), 'unreadable sample')}: {format_names(faults, 3)}.")
    if classes is None:
        samples = with_copies_merged(samples)
    images: dict[Any, str] = {sample.input: sample.digest for sample in samples}
    evaluation.trained |= {digest for path, digest in images.items() if (path.archive, path.offset) in trained}
    evaluation.skipped = len(faults)
    evaluation.note(*notes)
    evaluation.account(list(images.values()), "image")
    if evaluation.seen and not same and set(known.get("train", ())) & set(map(base_name, shards)):
        evaluation.note("The model remembers only a sample of its training images, so there may be more.")
    return Dataset(data, "shards", {"all": samples})


def _labels(
    seen: list[TarSample], shard: str, classes: list[str] | None, known: Mapping[str, Any], source: str
) -> tuple[Labels, list[str]]:
    """Numbers are named by the shards' own file, or as in training, or else by the order of the model's classes."""
    labels, _ = recognise(seen, "match" if classes is None else "classify", source)
    if classes is None or not labels.are_numbers(seen):
        return labels, []
    if not set(own := class_names_beside(shard)).isdisjoint(classes):
        return replace(labels, names=own), []
    if known.get("names") or all(number_of(label) is not None for label in classes):
        return replace(labels, names=tuple(known.get("names", ()))), []
    note = f"The shards' classes are numbers, which count through the model's own from 0: {format_names(classes, 3)}."
    return replace(labels, names=tuple(classes)), [note]


def identity(shards: list[str], seen: list[TarSample]) -> dict[str, Any]:
    """Names such as 00000.tar say little, so the first image goes with them."""
    return {"train": list(map(base_name, shards)), "first": seen[0].checksum if seen else 0}


def is_unlabelled(shards: list[str], labels: Labels) -> bool:
    """Published test sets often have no label, or -1 for each."""
    seen, found = preview_shards(shards, 20).seen, set()
    for record in seen:
        with suppress(Unusable, KeyError):
            found.update(labels.texts(record))
    return bool(seen) and found <= {"-1"} and not any(record.fault for record in seen)
