"""A detection run's images: split, and parted into seen and unseen classes."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from foveal.config import unknown_name
from foveal.data import splits
from foveal.data.dataset import Dataset, Record, in_split_order
from foveal.data.job import Job
from foveal.data.layouts.boxes import Scene
from foveal.data.modalities import Modality
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, normalise, printable


class Classes(NamedTuple):
    """The `meta` of split data, whose training scenes have the seen classes' boxes alone."""

    seen: list[str]
    unseen: list[str]
    selection: list[Scene]  # The validation scenes that may steer training, likewise.
    category_ids: dict[str, int | str]  # Of the classes that the data gives one.


def scenes_of(records: Iterable[Record]) -> list[Scene]:
    return [record.target for record in records]


def classes_of(records: Iterable[Record]) -> list[str]:
    return sorted({box.label for scene in scenes_of(records) for box in scene.boxes})


def without_hard(data: Dataset) -> Dataset:
    return data.mapped(lambda x: _with_boxes(x, (box for box in x.target.boxes if not (box.crowd or box.difficult))))


def _with_boxes(record: Record, boxes: Iterable[object]) -> Record:
    return record._replace(target=record.target._replace(boxes=tuple(boxes)))


def named(asked: Iterable[str], classes: list[str], flag: str) -> list[str]:
    """The classes that a user means, in any case of letters."""
    folded, chosen = {label.casefold(): label for label in classes}, set()
    for name in map(normalise, asked):
        if name not in classes and name.casefold() not in folded:
            raise ConfigError(f"{flag}: {unknown_name('class', name, classes)}")
        chosen.add(name if name in classes else folded[name.casefold()])
    return sorted(chosen)


def split_scenes(data: Dataset, job: Job, images: type[Modality]) -> Dataset:
    config, source = job.config, printable(data.source)
    data = without_hard(data) if config.detect.drop_hard else data
    splits.require_training(data, images.noun)
    unseen = named(config.unseen or (), classes := classes_of(data.records), "--unseen")
    boxes = (box for scene in scenes_of(data.splits["train"]) for box in scene.boxes)
    frequency = Counter(box.label for box in boxes if not box.crowd and box.label not in unseen)

    def seen_only(records: Iterable[Record]) -> list[Record]:
        """An image of unseen things alone is left out, or it would teach that they are background."""
        kept = ((x, [box for box in x.target.boxes if box.label in frequency]) for x in records)
        return [_with_boxes(x, own) for x, own in kept if own or not x.target.boxes]

    data = images.inspect(data, job)
    grouping = images.grouping(job)
    parts, notes = {"train": [], **data.splits}, splits.notes_on_leaks(data, images.noun, grouping)
    if "val" not in parts:
        # Validation takes its fraction of each class, and an image counts for its rarest.
        usable = [
            x._replace(label=min((box.label for box in x.target.boxes), key=frequency.__getitem__, default=""))
            for x in seen_only(parts["train"])
        ]
        groups = grouping.of(usable)[0]
        names = splits.fold_of(groups, config)
        names = names or splits.stratified(groups, config.input.val_fraction, config.seed, top_up=grouping.related)
        held = {x.input for name in names for x in groups[name]}
        notes.append(f"Held out {len(held):,} of {counted(len(usable), 'training image')} for validation.")
        # With no test split, the images that training cannot use are where the unseen classes get their score.
        parts["val"] = [x for x in parts["train"] if x.input in held or not ("test" in parts or seen_only([x]))]
        if more := len(parts["val"]) - len(held):
            notes.append(f"The validation split also has {counted(more, 'image')} of unseen classes alone.")
        parts["train"] = [x for x in parts["train"] if x.input not in held]
    if config.input.train_on_val:
        if "test" not in parts:
            raise ConfigError(f"--input.train-on-val needs a test split, and {source} has none.")
        parts["train"] = parts["train"] + parts["val"]
        notes.append("The validation images are trained on too, so their scores say nothing of new images.")
    parts["train"], selection = seen_only(parts["train"]), scenes_of(seen_only(parts["val"]))
    seen = sorted({box.label for scene in scenes_of(parts["train"]) for box in scene.boxes if not box.crowd})
    if not any(box.label in seen and not box.crowd for scene in selection for box in scene.boxes):
        raise DatasetError(
            f"{source} has too few boxes{' outside --unseen' if unseen else ''} to train and validate on. "
            "A class must be in two images that are not copies of each other. `foveal find` needs no training."
        )
    meta = Classes(seen, [label for label in classes if label not in seen], selection, data.meta or {})
    return replace(data.noting(*notes), splits=in_split_order(parts), meta=meta)
