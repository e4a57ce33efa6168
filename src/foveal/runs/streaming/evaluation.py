"""Which samples of some shards `eval` scores."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from foveal.data.shards.archive import Record
from foveal.data.shards.finding import split_shards
from foveal.data.shards.glance import HoldOut, glance_at
from foveal.data.shards.indexes import class_names_beside
from foveal.data.shards.labels import Labels, number_of, recognise, require_usable
from foveal.data.shards.listing import list_shards, with_copies_merged
from foveal.data.shards.streams import Fetcher, base_name, shown
from foveal.data.text import counted, some
from foveal.errors import DatasetError
from foveal.runs.console import Console
from foveal.runs.evaluation import Selection, notes_on_use, read_record, require_trained, split_asked
from foveal.runs.streaming.reading import identity, is_unlabelled

_PEEK = 32


def select_shards(
    data: str | os.PathLike[str],
    model: Path,
    classes: list[str] | None,
    fetcher: Fetcher,
    split: str | None,
    skip_unreadable: bool,
    console: Console,
) -> Selection:
    """As `select`. A matcher has no `classes`, and gets a sample for each caption."""
    asked, record, splits, source = split_asked(split), read_record(model), split_shards(data), shown(os.fspath(data))
    known, first = record.get("shards", {}), next(iter(splits.values()))
    seen = glance_at(first[:1], _PEEK).seen or glance_at(first, _PEEK).seen
    labels, notes = _labels(seen, first[0], classes, known, source)
    same = bool(known) and known.items() >= identity(splits.get("train", []), seen).items()
    held = HoldOut.of(splits["train"], known["fraction"], known["seed"]) if same and known["fraction"] else HoldOut()
    if not asked and len(splits) > 1 and "test" in splits and is_unlabelled(splits["test"], labels):
        del splits["test"]
    if recovered := "val" not in splits and bool(held.shards):
        splits["val"] = [shard for shard in splits["train"] if shard in held.shards]

    name = asked or next((x for x in ("test", "val") if x in splits), "all")
    if name not in (*splits, "all"):
        raise DatasetError(f"{source} has no {name} split. Choose from: {', '.join(splits)}, all.")
    shards = splits.get(name) or list(dict.fromkeys(shard for part in splits.values() for shard in part))
    if recovered and not asked and name == "val":
        notes.append("The model was trained on these shards, so only what it held out counts. --split all scores all.")
    training, trained = set(splits["train"] if same else ()), set()

    def wanted(sample: Record) -> bool:
        if sample.image and sample.shard in training and not held.holds(sample):
            trained.add((sample.image.archive, sample.image.offset))
        return not (recovered and name == "val") or held.holds(sample)

    with console.counting("Checking shards", len(shards)) as advance:
        samples, facts, faults = list_shards(shards, labels, fetcher, advance, wanted)
    require_usable(faults, skip_unreadable=skip_unreadable and bool(samples), skippable=bool(samples))
    if not samples:
        raise DatasetError(f"{source} has no samples for {name}. Give other shards, or another --split.")
    if faults:
        notes.append(f"Skipped {counted(len(faults), 'unreadable sample')}: {some(faults, 3)}.")
    names = [*(classes or [""]), *record["untrained"]]
    if classes is None:
        samples = with_copies_merged(samples, facts)
    else:
        require_trained((sample.label for sample in samples), names, classes, source)
    images: dict[Any, str] = {sample.path: facts[sample.path].digest for sample in samples}
    record["train"] = {*record["train"], *(x for path, x in images.items() if (path.archive, path.offset) in trained)}
    digests = list(images.values())
    notes += notes_on_use(digests, record, "image")
    count = sum(digest in record["train"] for digest in digests)
    if count and not same and set(known.get("train", ())) & set(map(base_name, shards)):
        notes.append("The model remembers only a sample of its training images, so there may be more.")
    for note in notes:
        console.say(f"Note: {note}")
    return Selection(samples, name, names, len(faults), count, digests, facts)


def _labels(
    seen: list[Record], shard: str, classes: list[str] | None, known: Mapping[str, Any], source: str
) -> tuple[Labels, list[str]]:
    """Numbers are named by the shards' own file, or as in training, or else by the order of the model's classes."""
    labels, _ = recognise(seen, "match" if classes is None else "classify", source)
    if classes is None or not labels.are_numbers(seen):
        return labels, []
    if not set(own := class_names_beside(shard)).isdisjoint(classes):
        return replace(labels, names=own), []
    if known.get("names") or all(number_of(label) is not None for label in classes):
        return replace(labels, names=tuple(known.get("names", ()))), []
    note = f"The shards' classes are numbers, which count through the model's own from 0: {some(classes, 3)}."
    return replace(labels, names=tuple(classes)), [note]
