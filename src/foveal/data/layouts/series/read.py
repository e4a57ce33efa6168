"""Choose the reader for each file of series, and join the splits."""

import os
from collections.abc import Sequence
from pathlib import Path

from foveal.data.io.bulk import without_collection
from foveal.data.items import Items
from foveal.data.layouts.series.forms import Form, form_of
from foveal.data.layouts.series.layouts import find_files
from foveal.data.layouts.series.long_form import read_long_form
from foveal.data.layouts.series.roles import FLAGS, Request
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, printable


@without_collection()
def read_series(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    id: str | None = None,
    time: str | None = None,
    features: Sequence[str] | None = None,
    group: str | None = None,
    day_first: bool | None = None,
    labelled: bool = True,
) -> Items:
    """Read a file of series, or a folder with a file for each split.

    Args:
        target: A table's column of labels. This and the other columns are guessed from their names if not given.
        id: The column that tells series apart, or "none" if a file is one series.
        time: The column of times, or "none" if the rows are in order and evenly spaced.
        features: The channels to read, in this order.
        group: The column of what several series share, such as a person, or "none".
        day_first: Whether 01/02/2024 is in February, where no other date shows it.
        labelled: If False, labels may be absent, and so may the columns `id` and `group`.
    """
    path = Path(path)
    if features is not None:
        features = [features] if isinstance(features, str) else list(features)
        if not features or len(set(features)) < len(features):
            raise ConfigError(f"--features must name at least one channel, and each once, but is {features}.")
    files, notes = find_files(path)
    forms = {split: form_of(file) for split, file in files.items()}
    given = {"target": target, "id": id, "time": time, "group": group}
    named = {role: column for role, column in given.items() if column is not None}
    request = Request(named, features, day_first, labelled)
    if not any(forms.values()):
        return read_long_form(path, files, request, notes)
    parts = {split: _read_file(file, forms[split], request) for split, file in files.items()}
    if labelled and (unused := [FLAGS[role] for role in named]):
        notes.append(f"{printable(path)} has no named columns, so {format_names(unused)} had no effect.")
    return _join(path, parts, features, notes)


def _read_file(path: Path, form: Form | None, request: Request) -> Items:
    if form is None:
        raise DatasetError(
            f"{printable(path)} does not start with a series, as the other splits do. Save all the splits in one form."
        )
    return form.read(path, request)


def _join(path: Path, parts: dict[str, Items], features: list[str] | None, notes: list[str]) -> Items:
    first, *others = parts.values()
    for other in others:
        if _contents(other) != _contents(first):
            raise DatasetError(
                f"{printable(first.source)} has {_contents(first)}, but {printable(other.source)} has "
                f"{_contents(other)}. Give splits of one data set."
            )
    splits = {split: part.splits["train"] for split, part in parts.items()}
    if features is not None:
        places = {name: place for place, name in enumerate(first.channels)}
        if absent := [name for name in features if name not in places]:
            raise DatasetError(
                f"{printable(path)} has no channel named {format_names(absent)}. "
                f"Its channels, for --features, are {format_names(first.channels, 12)}."
            )
        kept = [places[name] for name in features]
        splits = {split: [it._replace(values=it.values[:, kept]) for it in items] for split, items in splits.items()}
    return Items(
        path,
        "series",
        first.layout + (" files" if others else " file"),
        splits,
        list(dict.fromkeys(notes + [note for part in parts.values() for note in part.notes])),
        features or first.channels,
        first.parts,
        # Features stay None unless given, or else another file's extra channels would be dropped unseen.
        {"target": None, "id": None, "time": None, "features": features, "group": None},
    )


def _contents(part: Items) -> str:
    timed = part.splits["train"][0].times is not None
    return counted(len(part.channels), "channel") + (" with times" if timed else "")
