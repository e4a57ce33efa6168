"""Which samples of some shards `eval` scores."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foveal.data.dataset import Dataset
from foveal.data.evaluation import Evaluation
from foveal.data.layouts.common import add_note
from foveal.data.layouts.shards.archive import TarSample
from foveal.data.layouts.shards.finding import split_shards
from foveal.data.layouts.shards.index import index_shards, is_unlabelled, with_copies_merged
from foveal.data.layouts.shards.labels import Labels, detect_labels, number_of, require_usable
from foveal.data.layouts.shards.preview import HoldOut, preview_shards, signature
from foveal.data.layouts.shards.sidecars import class_names_beside
from foveal.data.layouts.shards.streams import base_name, redacted
from foveal.errors import DatasetError
from foveal.text import format_names

_PREVIEW_SAMPLES = 32


def select_shards(evaluation: Evaluation, classes: list[str] | None) -> Dataset:
    """As `Evaluation.select`. A matcher has no `classes`, and gets a record for each caption."""
    job = evaluation.job
    asked, splits, source = evaluation.asked, split_shards(job.source), redacted(os.fspath(job.source))
    saved, first = evaluation.record.get("shards", {}), next(iter(splits.values()))
    if not (preview := preview_shards(first[:1], _PREVIEW_SAMPLES)).samples:
        preview = preview_shards(first, _PREVIEW_SAMPLES)
    labels, notes = _labels(preview.samples, first[0], classes, saved, source)
    same = bool(saved) and saved.items() >= signature(splits.get("train", []), preview).items()
    held = HoldOut.of(splits["train"], saved["fraction"], saved["seed"]) if same else HoldOut()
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

    records, faults = index_shards(job, "Checking shards", shards, labels, wanted)
    require_usable(faults, skip_unreadable=job.config.skip_unreadable and bool(records), skippable=bool(records))
    if not records:
        raise DatasetError(f"{source} has no samples for {name}. Give other shards, or another --split.")
    add_note(notes, "Skipped", faults, "unreadable sample")
    if classes is None:
        records = with_copies_merged(records)
    images: dict[Any, str] = {record.input: record.digest for record in records}
    evaluation.recognise(records)
    evaluation.trained |= {digest for image, digest in images.items() if (image.archive, image.offset) in trained}
    evaluation.skipped = len(faults)
    evaluation.note(*notes)
    evaluation.account(list(images.values()), "image")
    if evaluation.seen and not same and set(saved.get("train", ())) & set(map(base_name, shards)):
        evaluation.note("The model remembers only a sample of its training images, so there may be more.")
    return Dataset(job.source, "shards", {"all": records})


def _labels(
    samples: list[TarSample], shard: str, classes: list[str] | None, saved: Mapping[str, Any], source: str
) -> tuple[Labels, list[str]]:
    """Numbers are named by the shards' own file, or as in training, or else by the order of the model's classes."""
    labels, _ = detect_labels(samples, "match" if classes is None else "classify", source)
    if classes is None or not labels.are_numbers(samples):
        return labels, []
    if not set(own := class_names_beside(shard)).isdisjoint(classes):
        return replace(labels, names=own), []
    if saved.get("names") or all(number_of(label) is not None for label in classes):
        return replace(labels, names=tuple(saved.get("names", ()))), []
    note = f"The shards' classes are numbers, which count through the model's own from 0: {format_names(classes, 3)}."
    return replace(labels, names=tuple(classes)), [note]
