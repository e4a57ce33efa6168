"""Which images `eval` scores, so that a figure never quietly includes training images."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from foveal.config import unknown_name
from foveal.data.labelled import SPLITS, LabelledImages, Sample, split_named
from foveal.data.survey import ImageFacts
from foveal.data.text import counted, some
from foveal.errors import ConfigError, DatasetError
from foveal.runs import files, folder
from foveal.runs.console import Console
from foveal.runs.data import check_images


class Selection(NamedTuple):
    samples: list[Sample]
    split: str
    labels: list[str]  # The model's classes, then any that its own data had only outside training.
    skipped: int
    seen_in_training: int
    digests: list[str]  # Of each sample's pixels.
    facts: dict[Path, ImageFacts]


def select(
    data: LabelledImages,
    model: Path,
    classes: list[str],
    split: str | None,
    skip_unreadable: bool,
    console: Console,
) -> Selection:
    """The test split, or else the validation split, or else every image that the model was not trained on."""
    asked, record = split_asked(split), read_record(model)
    trained, held_out = set(record["train"]), set(record["val"])

    name = asked or next((s for s in ("test", "val") if s in data.splits), "all")
    recover_val = name == "val" and "val" not in data.splits and "train" in data.splits
    if name not in (*data.splits, "all") and not recover_val:
        raise DatasetError(f"{data.source} has no {name} split. Choose from: {', '.join(data.splits)}, all.")
    if name != "all":
        own = "train" if recover_val else name
        data = replace(data, splits={own: data.splits[own]})
    found = check_images(data, skip_unreadable, console)
    notes = list(found.data.notes)
    digests = {sample: found.facts[sample.path].digest for part in found.data.splits.values() for sample in part}
    samples = [sample for part in found.data.splits.values() for sample in part]

    if recover_val:
        samples = [sample for sample in samples if digests[sample] in held_out]
        if not samples:
            raise DatasetError(
                f"{data.source} has no val split, nor the images that {model} held out. Use --split all."
            )
    unseen = [sample for sample in samples if digests[sample] not in trained]
    if split is None and name == "all" and unseen and 2 * len(trained.intersection(digests.values())) > len(trained):
        samples, name = unseen, "val" if all(digests[sample] in held_out for sample in unseen) else "unseen"
        notes.append(
            f"The model was trained on this data, so only the {counted(len(unseen), 'image')} that it did not "
            "train on count. --split all scores every image."
        )
    used = [digests[sample] for sample in samples]
    notes += notes_on_use(used, record, "image")
    labels = classes + record["untrained"]
    require_trained((sample.label for sample in samples), labels, classes, data.source)
    for note in notes:
        console.say(f"Note: {note}")
    return Selection(samples, name, labels, len(found.unreadable), sum(x in trained for x in used), used, found.facts)


def split_asked(split: str | None) -> str | None:
    if split is not None and split != "all" and not split_named(split):
        raise ConfigError(unknown_name("split", split, [*SPLITS, "all"]))
    return split and (split_named(split) or "all")


def read_record(model: Path) -> dict[str, Any]:
    """The digests of what a model was trained and validated on, and the classes that it was not trained on."""
    saved = files.read_json(model / folder.SPLITS) if (model / folder.SPLITS).exists() else {}
    return {"train": [], "val": [], "untrained": []} | saved


def notes_on_use(digests: list[str], record: Mapping[str, Any], noun: str) -> list[str]:
    trained, held_out, notes, count = set(record["train"]), set(record["val"]), [], counted(len(digests), noun)
    if chose := sum(digest in held_out and digest not in trained for digest in digests):
        notes.append(f"{chose:,} of the {count} also chose the model, so the score is optimistic.")
    if seen := sum(digest in trained for digest in digests):
        notes.append(f"The model was trained on {seen:,} of the {count}, which flatters it.")
    return notes


def require_trained(present: Iterable[str], labels: list[str], classes: list[str], source: object) -> None:
    if unknown := sorted(set(present) - set(labels)):
        raise DatasetError(
            f"{source} has classes that the model was not trained on: {some(unknown, 10)}. "
            f"Remove them, or rename them to one of: {some(classes, 20)}."
        )
