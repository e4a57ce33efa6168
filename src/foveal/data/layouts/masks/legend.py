"""Decide which stored values are classes or are ignored."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from foveal.data.dataset import Dataset
from foveal.data.io.delimited import alphanumeric
from foveal.data.layouts.masks.instances import numbers_instances
from foveal.data.layouts.masks.records import (
    GREY,
    GREYS,
    MAX_MASK_CLASSES,
    VOC,
    VOC_LAYOUT,
    VOC_PALETTE,
    VOC_VOID,
    WHITE,
    ClassList,
    Legend,
    ListedClass,
    MaskStats,
    format_value,
    other_colours,
    sum_counts,
)
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, normalise

Counts = dict[Path, dict[int, int]]

_VOID_NAMES = {"void", "unlabelled", "unlabeled", "ignore", "ignored", "ignoreindex", "ignorelabel"}


class _Values(NamedTuple):
    """What the training masks store."""

    totals: Counter[int]  # Pixels, by value.
    by_colour: bool
    palette: dict[int, int]

    def format(self, value: int) -> str:
        return format_value(value, self.by_colour)

    def parse(self, word: str) -> int | None:
        if re.fullmatch(r"-?\d{1,9}", word):
            return self.palette.get(int(word)) if self.by_colour else int(word)
        if not re.fullmatch(r"#[0-9a-f]{6}", word.lower()):
            return None
        colour = int(word[1:], 16)
        if self.by_colour:
            return colour
        if not self.palette and colour % GREY == 0:
            return colour // GREY
        return next((index for index, own in self.palette.items() if own == colour), None)


def make_legend(
    data: Dataset, stats: Mapping[Path, MaskStats], *, ignore: Sequence[str] | None, instances: bool | None = None
) -> tuple[Legend, list[str]]:
    """The legend and new notes, from the list of classes and the train and val masks of inspected data.

    Args:
        ignore: Values, colours such as "#ff00ff", or names of classes, in place of those that are ignored by
            default. ("none",) ignores nothing.
        instances: Whether the values number objects of one class. By default the masks decide.
    """
    masks = {x.target: stats[x.target].counts for name in ("train", "val") for x in data.splits.get(name, [])}
    if not masks:
        raise DatasetError(f"{data.source} has only a test split. Add training images with masks.")
    if instances is None and data.layout != VOC_LAYOUT:
        instances = numbers_instances(data, masks)
    words = [normalise(str(word).strip()) for word in ([ignore] if isinstance(ignore, str) else ignore or ())]
    if instances:
        return _of_instances(data, sum_counts(masks.values()), None if ignore is None else words)
    notes: list[str] = []
    class_list, palette = _conventions(data, {value for counts in masks.values() for value in counts}, notes)
    indices = {colour: index for index, colour in palette.items()}
    by_colour = data.meta.coloured
    # Masks that lost their palette get their indices back, so that they give the legend that they gave before.
    has_colours = class_list is not None and class_list.entries[0].colour is not None
    if by_colour and not has_colours and all(counts.keys() <= indices.keys() for counts in masks.values()):
        masks = {path: {indices[value]: n for value, n in counts.items()} for path, counts in masks.items()}
        by_colour = False
    totals = sum_counts(masks.values())
    stored = _Values(totals, by_colour, palette)

    named: dict[int, ListedClass] = {}
    if class_list and by_colour and not (named := _named_colours(class_list)):
        notes.append(
            f"{class_list.source} does not say which colour each class has, so the classes are called by their "
            "colours. To name them, add a class_dict.csv with the columns name, r, g and b."
        )
    elif class_list and not by_colour:
        unwanted = {value for word in words if (value := stored.parse(word)) is not None}
        named = _named_indices(class_list, set(totals), unwanted, palette, notes)
    ignored = usual = _usually_ignored(stored, named)
    if ignore is None:
        _check_not_two_binaries(masks, usual, named)
    else:
        ignored = _requested(words, named, stored) | {value for value in usual if value < 0}
    if class_list and named:
        named = _with_unlisted(class_list, named, masks, ignored | usual, stored, notes)
    rest = {value: ListedClass(stored.format(value)) for value in sorted(totals) if value not in named}
    classes = {value: entry for value, entry in (named | rest).items() if value not in ignored}
    if data.meta.coloured and not by_colour:  # A class with no colour cannot occur.
        classes = {value: entry for value, entry in classes.items() if value in palette}
    _check_count(data.source, classes, ignored, stored)

    def listed(values: set[int]) -> str:
        return format_names(stored.format(v) + (f" ({named[v].name})" if v in named else "") for v in sorted(values))

    if occurring := {value for value in ignored if value in totals or value in named}:
        cure = " To keep every value as a class, pass --segment.ignore none." if ignore is None else ""
        fraction = sum(totals[value] for value in occurring) / totals.total()
        notes.append(f"Ignoring {listed(occurring)}: {fraction:.1%} of the pixels.{cure}")
    if ignore is not None and (unused := ignored - occurring):
        notes.append(f"No training mask holds {listed(unused)}, which --segment.ignore names.")
    if kept := usual & classes.keys():
        notes.append(f"Kept {listed(kept)} among the classes, since --segment.ignore replaces the default.")
    if not by_colour and totals.keys() == classes.keys() == {0, 255}:
        notes.append("The masks hold only 0 and 255, so 255 is the foreground and is not ignored.")
    if absent := [entry.name for value, entry in classes.items() if value not in totals]:
        notes.append(f"The training masks have no pixel of {counted(len(absent), 'class')}: {format_names(absent)}.")
    return _legend(classes, ignored, stored, data.meta.coloured), notes


def _of_instances(data: Dataset, totals: Counter[int], ignore: list[str] | None) -> tuple[Legend, list[str]]:
    stored, listed = _Values(totals, data.meta.coloured, data.meta.palette), data.meta.class_list
    names = ["background", "object"]
    if listed and len(listed.entries) <= 2:
        names[2 - len(listed.entries) :] = [entry.name for entry in listed.entries]
    ignored = _usually_ignored(stored, {}) & totals.keys() if ignore is None else _requested(ignore, {}, stored)
    values, count = (0, WHITE if stored.by_colour else 1), len(totals.keys() - ignored - {0})
    note = (
        f"The masks' {counted(count, 'value')} number instances, so all are the class {names[1]}. "
        "If they are classes, pass --segment.instances false."
    )
    return Legend(tuple(names), values, (0, WHITE), tuple(sorted(ignored - {*values})), stored.by_colour, True), [note]


def _legend(classes: dict[int, ListedClass], ignored: set[int], stored: _Values, coloured: bool) -> Legend:
    """With no name or colour twice."""
    _, by_colour, palette = stored
    uses = Counter(entry.name for entry in classes.values())
    names = tuple(e.name if uses[e.name] == 1 else f"{e.name} ({stored.format(v)})" for v, e in classes.items())
    drawn = [value if by_colour else palette.get(value, entry.colour) for value, entry in classes.items()]
    values, void = list(classes), sorted(ignored)
    if coloured and not by_colour:
        values, void = [palette[value] for value in values], [palette[value] for value in void if value in palette]
    if not by_colour and not palette and set(values) == {0, 255} and None in drawn:
        drawn = [value * GREY for value in values]
    spare = other_colours({*palette.values(), *filter(None, drawn)})
    colours = tuple(next(spare) if c is None or c in drawn[:index] else c for index, c in enumerate(drawn))
    return Legend(names, tuple(values), colours, tuple(void), coloured)


def _check_count(source: Path, classes: dict[int, ListedClass], ignored: set[int], stored: _Values) -> None:
    if len(classes) > MAX_MASK_CLASSES:
        raise DatasetError(
            f"The masks in {source} have {len(classes):,} different values, over the limit of "
            f"{MAX_MASK_CLASSES:,} classes. "
            "They may number objects instead of classes, or have been blurred by JPEG or by resizing. "
            "Export them with one value for each class."
        )
    if len(present := classes.keys() & stored.totals.keys()) < 2:
        held = f"only the class {classes[min(present)].name}" if present else "no class"
        cure = "Check how they were exported."
        if void := format_names(map(stored.format, sorted(ignored & stored.totals.keys()))):
            cure = f"If the ignored {void} is a class, change --segment.ignore: none ignores nothing."
        raise DatasetError(f"The training masks in {source} hold {held}, and two are needed. {cure}")


def _requested(words: list[str], named: dict[int, ListedClass], stored: _Values) -> set[int]:
    """The values that --segment.ignore stands for."""
    if [word.lower() for word in words] == ["none"]:
        return set()
    values = set()
    for word in words:
        exact = {value for value, entry in named.items() if entry.name == word}
        alike = {
            value
            for value, entry in named.items()
            if word.lower() in (entry.name.lower(), entry.colour is not None and format_value(entry.colour, True))
        }
        if not (found := exact or alike if (value := stored.parse(word)) is None else {value}):
            forms = "colours such as #ff00ff" if stored.by_colour else "values such as 255"
            if named:
                forms += f", names of classes ({format_names((entry.name for entry in named.values()), 30)})"
            raise ConfigError(f"--segment.ignore has {word!r}, which these masks lack. Give {forms}, or only none.")
        values |= found
    return values


def _conventions(data: Dataset, seen: set[int], notes: list[str]) -> tuple[ClassList | None, dict[int, int]]:
    """The data's list and palette, or Pascal VOC's if its layout and its colours say so."""
    class_list, palette = data.meta.class_list, data.meta.palette
    if data.layout != VOC_LAYOUT:
        return class_list, palette
    if data.meta.coloured and not palette and seen <= set(VOC_PALETTE.values()):
        palette = VOC_PALETTE
    colours = seen if data.meta.coloured else {palette.get(value) for value in seen}
    used = {value: colour for value, colour in palette.items() if colour in colours}
    is_voc = all((value < len(VOC.entries) or value == 255) and VOC_PALETTE[value] == c for value, c in used.items())
    if class_list is None and is_voc and len(used) == len(seen):
        notes.append(
            "The classes have Pascal VOC's names, since the masks have its palette. For others, add a classes.txt."
        )
        return VOC, VOC_PALETTE
    return class_list, palette


def _usually_ignored(stored: _Values, named: dict[int, ListedClass]) -> set[int]:
    totals, by_colour, palette = stored
    ignored = {value for value, entry in named.items() if _is_void(entry)}
    if by_colour:
        return ignored | ({VOC_VOID} & totals.keys() - named.keys())
    others = (totals.keys() | named.keys()) - ignored - {255}
    ignored |= {value for value in totals.keys() | named.keys() if value < 0}
    ignored |= {value for value in totals if palette.get(value) == VOC_VOID and value not in named}
    if 255 in named or 254 in others:  # It has a name, or is one of a long row of classes.
        return ignored
    if len(others) == 1 and not ignored:  # Black and white.
        return ignored
    # Where two classes never meet 255, one that turns up later may well be the foreground, so it is left to be refused.
    return ignored | {255} if 255 in totals or len(others) > 2 or min(ignored, default=0) < 0 else ignored


def _check_not_two_binaries(masks: Counts, usual: set[int], named: dict[int, ListedClass]) -> None:
    ones = [path for path, counts in masks.items() if 1 in counts]
    whites = [path for path, counts in masks.items() if 255 in counts]
    is_binary = all(counts.keys() <= {0, 1} or counts.keys() <= {0, 255} for counts in masks.values())
    if is_binary and ones and whites and 255 in usual and 255 not in named:
        raise DatasetError(
            f"{ones[0]} holds 0 and 1, but {whites[0]} holds 0 and 255. If both mean the "
            "foreground, save all the masks in one way. If 255 means unlabelled, pass --segment.ignore 255."
        )


def _with_unlisted(
    class_list: ClassList,
    named: dict[int, ListedClass],
    masks: Counts,
    excused: set[int],
    stored: _Values,
    notes: list[str],
) -> dict[int, ListedClass]:
    """Lists often leave out the background. Any other value that they lack is a mistake."""
    first: dict[int, Path] = {}
    for path, counts in masks.items():
        first |= dict.fromkeys(counts.keys() - named.keys() - excused - first.keys(), path)
    if first.pop(0, None):
        notes.append(f"{class_list.source} has no class for {stored.format(0)}, so it is called background.")
        named = {0: ListedClass("background"), **named}
    if first:
        raise DatasetError(
            f"The masks hold {format_names(map(stored.format, sorted(first)))}, which {class_list.source} "
            "does not list: "
            f"see {first[min(first)]}. Add what is a class to the list, and give the rest to --segment.ignore. "
            "If anti-aliasing or smooth resizing has blended the classes, export the masks again."
        )
    return named


def _is_void(entry: ListedClass) -> bool:
    return entry.void or alphanumeric(entry.name) in _VOID_NAMES


def _named_colours(class_list: ClassList) -> dict[int, ListedClass]:
    named: dict[int, ListedClass] = {}
    for entry in class_list.entries:
        if entry.colour is not None:
            first = named.setdefault(entry.colour, entry)
            if first.name != entry.name and not (_is_void(first) and _is_void(entry)):
                raise DatasetError(
                    f"{class_list.source} gives {first.name} and {entry.name} the same colour, #{entry.colour:06x}, "
                    "so the masks cannot tell them apart. Remove one, or change its colour."
                )
    return named


def _named_indices(
    class_list: ClassList, seen: Set[int], unwanted: Set[int], palette: Mapping[int, int], notes: list[str]
) -> dict[int, ListedClass]:
    """The class of each index, in the list's order. `unwanted` are the values that the user has asked to ignore."""
    entries = class_list.entries
    wanted = {value for value in seen - unwanted if value >= 0}
    if entries[0].colour is not None and entries[0].value is None:
        # An order is only implied, so colours decide wherever they fit.
        listed = {entry.colour for entry in entries}
        for colours, values in ((palette, wanted - {255}), (GREYS, wanted)):
            if values and all(colours.get(value) in listed for value in values):
                indices = {colour: value for value, colour in colours.items()}
                named = _named_colours(class_list)
                return {indices[colour]: entry for colour, entry in named.items() if colour in indices}
    if seen == {0, 255} and not unwanted & seen and len(entries) <= 2 and 255 not in (entry.value for entry in entries):
        ordered = sorted(entries, key=lambda entry: entry.value or 0)
        return dict(zip((0, 255), [ListedClass("background"), *ordered][-2:], strict=True))
    if entries[0].value is not None:
        return {entry.value or 0: entry for entry in entries}
    return _in_order(class_list, seen, wanted, notes)


def _in_order(class_list: ClassList, seen: Set[int], wanted: Set[int], notes: list[str]) -> dict[int, ListedClass]:
    """For a list that states no values. They count from 0, unless the masks show otherwise."""
    source, entries = class_list
    count = len(entries)
    beyond = {value for value in wanted if value >= count and value != 255}
    if beyond == {count}:
        if 0 not in wanted:
            notes.append(f"The masks' classes run from 1 to {count}, so the first name in {source} is that of 1.")
            return dict(enumerate(entries, 1))
        if alphanumeric(entries[0].name) != "background" and not _is_void(entries[0]):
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
