"""Several labels for one input: telling them from the names of single classes, and splitting such data."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from foveal.data.dataset import NO_LABELS, Dataset, Record, count_names, joined, names_in

_LIST = re.compile(r"\[(.*)\]|\{(.*)\}|\((.*,.*)\)")  # As JSON, Python and PostgreSQL write them.
_REPEATED = 0.05  # Of a list's inputs. Fewer with two labels are slips.


def are_sets(cells: Collection[str]) -> bool:
    """Whether these labels, as they were written, are lists of classes. "tench, Tinca tinca" and "sea lion" are not."""
    cells = set(cells) - {""}
    if NO_LABELS in cells:
        return True
    separator = _separator(cells)
    sets = {frozenset(_parts(cell, separator)) for cell in cells}
    uses, alone = Counter(name for own in sets for name in own), {name for own in sets if len(own) == 1 for name in own}
    if cells and all(map(_LIST.fullmatch, cells)):
        return len(set(map(len, sets))) > 1  # Of one length they may be intervals, such as [0, 10].
    shared = {name for name, count in uses.items() if count > 1}
    # Levels of a hierarchy, as in fruit;apple, have one length, and fewer combinations than names.
    if separator in ";|":
        return bool(shared) and (len(set(map(len, sets))) > 1 or len(sets) >= len(uses))
    mixes = any(len(own & alone) > 1 for own in sets)
    if separator == ",":
        return (mixes or (len(sets) > len(uses) and bool(alone))) and 2 * len(shared) >= len(uses)
    mixes = mixes and 2 * (len(sets) - len(alone)) >= len(uses)
    return len(sets) > len(uses) and (mixes or (len(sets) >= 2 * len(uses) and len(set(map(len, sets))) > 1))


def has_sets(data: Dataset) -> bool:
    """Also where a list gives an input one row for each of its labels."""
    return is_repeated(_named(data.splits.get("train", ()))) or are_sets(data.classes)


def is_repeated(rows: Iterable[tuple[str, str]]) -> bool:
    """Whether many of these names of inputs come with different labels."""
    labels = _by_name(rows)
    return sum(len(own) > 1 for own in labels.values()) >= max(3, _REPEATED * len(labels))


def as_sets(data: Dataset, known: Collection[str] = ()) -> Dataset:
    """With one record for each input. A label among the `known` classes is one name, whatever is in it."""
    cells = set(data.classes) - {NO_LABELS, *known}
    separator = _separator(cells)
    words = [word for cell in cells for word in cell.split()]
    if separator == " " and (len(set(words)) == len(words) or is_repeated(_named(data.records))):
        separator = ";"  # The spaces are within names.
    names = {cell: _parts(cell, separator) for cell in cells} | {name: [name] for name in known}
    names[NO_LABELS] = []

    def merged(records: Sequence[Record]) -> list[Record]:
        labels, first = _by_name(_named(records)), {record.name: record for record in records}
        return [x._replace(label=joined(n for cell in labels[key] for n in names[cell])) for key, x in first.items()]

    return replace(data, splits={split: merged(records) for split, records in data.splits.items()}, multi_label=True)


def by_rarest(records: Sequence[Record]) -> Callable[[Record], Record]:
    """Labels a record by its rarest class. Most combinations are too rare to be spread over splits."""
    counts = Counter(count_names(records))
    return lambda x: x._replace(label=min(names_in(x.label), key=counts.__getitem__, default=NO_LABELS))


def split_by_rarest(data: Dataset, split: Callable[[Dataset], Dataset]) -> Dataset:
    labels = {(x.name, x.digest): x.label for part in reversed(data.splits.values()) for x in part}
    found = split(data.mapped(by_rarest(data.splits["train"])))
    return replace(found.mapped(lambda x: x._replace(label=labels[x.name, x.digest])), given=data.splits)


def _named(records: Iterable[Record]) -> Iterable[tuple[str, str]]:
    return ((record.name, record.label) for record in records)


def _by_name(rows: Iterable[tuple[str, str]]) -> dict[str, set[str]]:
    labels = defaultdict(set)
    for name, label in rows:
        labels[name].add(label)
    return labels


def _separator(cells: Collection[str]) -> str:
    counts = {sign: sum(sign in cell for cell in cells) for sign in ";|"}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    return "," if any("," in cell or _LIST.fullmatch(cell) for cell in cells) else " "


def _parts(cell: str, separator: str) -> list[str]:
    if listed := _LIST.fullmatch(cell):
        cell = "".join(filter(None, listed.groups()))
        if quoted := re.findall(r"""'([^']*)'|"([^"]*)\"""", cell):
            return [name for pair in quoted if (name := "".join(pair).strip())]
        separator = separator if separator in cell or not cell.replace(" ", "").isdecimal() else " "  # NumPy's [1 4].
    return [name for part in cell.split(separator) if (name := part.strip())]
