"""How the names of files, folders and columns give clouds, series and texts their splits and classes."""

from collections import Counter
from collections.abc import Collection

from foveal.data.labelled import split_named
from foveal.errors import DatasetError
from foveal.text import quoted

SPLIT_COLUMNS = ("split", "subset", "set", "partition")

Folders = tuple[str, ...]  # The names from a data set's top down to a file.


def split_of(name: str) -> str | None:
    return "val" if name.strip().lower() in ("dev", "eval") else split_named(name)


def not_a_split(place: str, cell: str) -> DatasetError:
    return DatasetError(f"{place}: {quoted(cell)} is not a split. Write train, val or test, or rename the column.")


def split_depth(files: Collection[Folders]) -> int | None:
    """Which of each file's folders names its split, counted from the top. None if the data has no split folders."""
    votes: Counter[int] = Counter()
    for names, count in (places := Counter(files)).items():
        votes.update({at: count for at, name in enumerate(names) if split_of(name)})
    if not votes:
        return None
    depth = max(sorted(votes), key=votes.__getitem__)
    tops = {names[0] for names in places if names}
    splits = set(filter(split_of, tops))
    # A train may be a vehicle: one such folder, among others, with no classes of its own.
    flat = all(len(names) == 1 for names in places if names and names[0] in splits)
    return None if depth == 0 and len(splits) == 1 < len(tops) and flat else depth


def split_and_class(names: Folders, depth: int | None) -> tuple[str | None, str | None]:
    """The class is the highest folder that is not the split."""
    split = split_of(names[depth]) if depth is not None and depth < len(names) else None
    return split, next((name for at, name in enumerate(names) if not (split and at == depth)), None)


def class_layout(depth: int | None) -> str:
    return "class folders" if depth is None else "class/split folders" if depth else "split/class folders"
