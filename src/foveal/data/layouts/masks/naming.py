"""Match a list of classes to the values that the masks store."""

import re
from collections.abc import Mapping, Set

from foveal.data.layouts.masks.records import GREYS, ClassList, Entry
from foveal.errors import DatasetError
from foveal.text import counted, format_names

_VOID_NAMES = {"void", "unlabelled", "unlabeled", "ignore", "ignored", "ignoreindex", "ignorelabel"}


def is_void(entry: Entry) -> bool:
    return entry.void or _key(entry.name) in _VOID_NAMES


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def named_colours(class_list: ClassList) -> dict[int, Entry]:
    named: dict[int, Entry] = {}
    for entry in class_list.entries:
        if entry.colour is not None:
            first = named.setdefault(entry.colour, entry)
            if first.name != entry.name and not (is_void(first) and is_void(entry)):
                raise DatasetError(
                    f"{class_list.source} gives {first.name} and {entry.name} the same colour, #{entry.colour:06x}, "
                    "so the masks cannot tell them apart. Remove one, or change its colour."
                )
    return named


def named_indices(
    class_list: ClassList, seen: Set[int], unwanted: Set[int], palette: Mapping[int, int], notes: list[str]
) -> dict[int, Entry]:
    """The class of each index, in the list's order. `unwanted` are the values that the user has asked to ignore."""
    entries = class_list.entries
    wanted = {value for value in seen - unwanted if value >= 0}
    if entries[0].colour is not None and entries[0].value is None:
        # An order is only implied, so colours have the say wherever they fit.
        listed = {entry.colour for entry in entries}
        for colours, values in ((palette, wanted - {255}), (GREYS, wanted)):
            if values and all(colours.get(value) in listed for value in values):
                indices = {colour: value for value, colour in colours.items()}
                named = named_colours(class_list)
                return {indices[colour]: entry for colour, entry in named.items() if colour in indices}
    if seen == {0, 255} and not unwanted & seen and len(entries) <= 2 and 255 not in (entry.value for entry in entries):
        ordered = sorted(entries, key=lambda entry: entry.value or 0)
        return dict(zip((0, 255), [Entry("background"), *ordered][-2:], strict=True))
    if entries[0].value is not None:
        return {entry.value or 0: entry for entry in entries}
    return _in_order(class_list, seen, wanted, notes)


def _in_order(class_list: ClassList, seen: Set[int], wanted: Set[int], notes: list[str]) -> dict[int, Entry]:
    """For a list that states no values. They count from 0, unless the masks show otherwise."""
    source, entries = class_list
    count = len(entries)
    beyond = {value for value in wanted if value >= count and value != 255}
    if beyond == {count}:
        if 0 not in wanted:
            notes.append(f"The masks' classes run from 1 to {count}, so the first name in {source} is that of 1.")
            return dict(enumerate(entries, 1))
        if _key(entries[0].name) != "background" and not is_void(entries[0]):
            raise DatasetError(
                f"{source} names {counted(count, 'class')}, but the masks hold both 0 and {count}. If 0 is a "
                f"background with no name, add one as the first line. If 0 or {count} means unlabelled, say which "
                "with --segment.ignore."
            )
    elif beyond:  # Greys that were spread out to be seen, such as 0, 128 and 255.
        for values in (seen - {255}, seen, wanted - {255}, wanted):
            if len(values) == count:
                notes.append(
                    f"The names in {source} were given in order to the masks' values {format_names(sorted(values))}."
                )
                return dict(zip(sorted(values), entries, strict=True))
    return dict(enumerate(entries))
