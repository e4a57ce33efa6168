"""Which images `eval` scores, so that a figure never quietly includes training images."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from foveal.config import unknown_name
from foveal.data.labelled import SPLITS, LabelledImages, Sample, split_named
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


def select(
    data: LabelledImages,
    model: Path,
    classes: list[str],
    split: str | None,
    skip_unreadable: bool,
    console: Console,
) -> Selection:
    """The test split, or else the validation split, or else every image that the model was not trained on."""
    if split is not None and split != "all" and not split_named(split):
        raise ConfigError(unknown_name("split", split, [*SPLITS, "all"]))
    record: dict[str, Any] = {"train": [], "val": [], "untrained": []}
    if (model / folder.SPLITS).exists():
        record |= files.read_json(model / folder.SPLITS)
    trained, held_out = set(record["train"]), set(record["val"])

    name = (split_named(split) or "all") if split else next((s for s in ("test", "val") if s in data.splits), "all")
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
    if chose := sum(digests[sample] in held_out for sample in unseen):
        notes.append(
            f"{chose:,} of the {counted(len(samples), 'image')} also chose the model, so the score is optimistic."
        )
    if seen := sum(digests[sample] in trained for sample in samples):
        notes.append(f"The model was trained on {seen:,} of the {counted(len(samples), 'image')}, which flatters it.")

    labels = classes + record["untrained"]
    if unknown := sorted({sample.label for sample in samples} - set(labels)):
        raise DatasetError(
            f"{data.source} has classes that the model was not trained on: {some(unknown, 10)}. "
            f"Remove them, or rename them to one of: {some(classes, 20)}."
        )
    for note in notes:
        console.say(f"Note: {note}")
    return Selection(samples, name, labels, len(found.unreadable), seen, [digests[sample] for sample in samples])
