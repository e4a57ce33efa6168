"""Which clouds, series or texts `eval` scores, so that a figure never quietly includes training data."""

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from foveal.data.items import NOUNS, Item, Items
from foveal.data.sets.splits import Digests, label_counts, make_splits
from foveal.data.text import counted, printable
from foveal.errors import DatasetError
from foveal.runs.console import Console
from foveal.runs.evaluation import notes_on_use, read_record, require_trained, split_asked
from foveal.runs.items.data import labelled_for, read_items
from foveal.runs.items.saved import Saved


class Selection(NamedTuple):
    data: Items
    items: list[Item]
    split: str
    labels: list[str]  # The model's classes, then any that its own data had only outside training.
    seen: int


def select(
    source: str | PathLike[str], model: Path, saved: Saved, split: str | None, skip_unreadable: bool, console: Console
) -> Selection:
    """The test split, or else the validation split, or else all that the model was not trained on."""
    name, record = split_asked(split), read_record(model)
    settings = replace(saved.settings, skip_unreadable=skip_unreadable)
    data, _ = labelled_for(read_items(source, settings, console, saved.columns), saved.model.task, fixed=True)
    digests, notes, noun = Digests(data), list(data.notes), NOUNS[data.kind]
    same = digests.fingerprint(data, "train", "val") == record.get("data")
    if same and name != "all":
        data = make_splits(data, settings, digests)  # As in training, which may have cut series.
    name = name or next((own for own in ("test", "val") if own in data.splits), "all")
    if name not in (*data.splits, "all"):
        raise DatasetError(f"{printable(source)} has no {name} split. Choose from: {', '.join(data.splits)}, all.")
    items = [item for own, members in data.splits.items() if name in (own, "all") for item in members]

    trained = set(record["train"])
    unseen = [item for item in items if digests(item) not in trained]
    if split is None and name == "all" and unseen and 2 * (len(items) - len(unseen)) > len(trained):
        items, name = unseen, "unseen"
        notes.append(
            f"The model was trained on this data, so only the {counted(len(unseen), noun)} that it did not train on "
            "count. --split all scores them all."
        )
    notes += notes_on_use([digests(item) for item in items], record, noun)
    if same and name == "all" and len(unseen) == len(items):  # Training cut its series, so no digest shows it.
        notes.append("The model was trained on most of this data, which flatters it.")
    notes += saved.coding.doubts(items, data.channels)
    labels = saved.classes + record["untrained"]
    present = label_counts(replace(data, splits={"all": items}), "all", each=saved.model.task == "segment")
    require_trained(present, labels, saved.classes, source)
    for note in notes:
        console.say(f"Note: {note}")
    return Selection(data, items, name, labels, sum(digests(item) in trained for item in items))
