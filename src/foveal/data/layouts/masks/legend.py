"""Decide which stored values are classes, what they are called, and which are ignored."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from foveal.data.layouts.masks.known import VOC, VOC_PALETTE, VOC_VOID, other_colours
from foveal.data.layouts.masks.layouts import VOC_LAYOUT
from foveal.data.layouts.masks.naming import is_void, named_colours, named_indices
from foveal.data.layouts.masks.records import (
    GREY,
    MAX_CLASSES,
    ClassList,
    Entry,
    Legend,
    MaskedImages,
    MaskFacts,
    spelt,
)
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, normalise, printable

Counts = dict[Path, dict[int, int]]

_NUMBER, _COLOUR = re.compile(r"-?\d{1,9}"), re.compile(r"#[0-9a-f]{6}")


def make_legend(
    data: MaskedImages, facts: Mapping[Path, MaskFacts], *, ignore: Sequence[str] | None
) -> tuple[Legend, list[str]]:
    """The legend and new notes, from the list of classes and the train and val masks of surveyed data.

    Args:
        ignore: Values, colours such as "#ff00ff", or names of classes, in place of those that are ignored by
            default. ("none",) ignores nothing.
    """
    masks = {pair.mask: facts[pair.mask].counts for name in ("train", "val") for pair in data.splits.get(name, [])}
    if not masks:
        raise DatasetError(f"{printable(data.source)} has only a test split. Add training images with masks.")
    notes: list[str] = []
    class_list, palette = _conventions(data, {value for counts in masks.values() for value in counts}, notes)
    indices = {colour: index for index, colour in palette.items()}
    by_colour = data.coloured
    # Masks that lost their palette get their indices back, so that they give the legend that they gave before.
    has_colours = class_list is not None and class_list.entries[0].colour is not None
    if by_colour and not has_colours and all(counts.keys() <= indices.keys() for counts in masks.values()):
        masks = {path: {indices[value]: n for value, n in counts.items()} for path, counts in masks.items()}
        by_colour = False
    totals: Counter[int] = Counter()
    for counts in masks.values():
        totals.update(counts)

    words = (
        None
        if ignore is None
        else [normalise(str(word).strip()) for word in ([ignore] if isinstance(ignore, str) else ignore)]
    )
    unwanted = {value for word in words or () if (value := _value_of(word, by_colour, palette)) is not None}
    named = _names(class_list, totals, unwanted, by_colour, palette, notes)
    usual = _usually_ignored(totals, named, by_colour, palette)
    if words is None:
        _check_not_two_binaries(masks, usual, named)
        ignored = usual
    else:
        ignored = _asked(words, named, by_colour, palette) | {value for value in usual if value < 0}
    if class_list and named:
        named = _with_unlisted(class_list, named, masks, ignored | usual, by_colour, notes)

    rest = {value: Entry(spelt(value, by_colour)) for value in sorted(totals) if value not in named}
    classes = {value: entry for value, entry in (named | rest).items() if value not in ignored}
    if data.coloured and not by_colour:  # A class with no colour cannot occur.
        classes = {value: entry for value, entry in classes.items() if value in palette}
    _check_count(data, classes, totals, ignored, by_colour)
    notes += _notes(classes, named, totals, ignored, usual, by_colour, asked=words is not None)

    drawn = [value if by_colour else palette.get(value, entry.colour) for value, entry in classes.items()]
    values, void = list(classes), sorted(ignored)
    if data.coloured and not by_colour:
        values, void = [palette[value] for value in values], [palette[value] for value in void if value in palette]
    if not by_colour and not palette and set(values) == {0, 255} and None in drawn:
        drawn = [value * GREY for value in values]
    colours = _distinct(drawn, taken=palette.values())
    return Legend(_distinct_names(classes, by_colour), tuple(values), colours, tuple(void), data.coloured), notes


def _conventions(data: MaskedImages, seen: set[int], notes: list[str]) -> tuple[ClassList | None, dict[int, int]]:
    """The data's list and palette, or Pascal VOC's if its layout and its colours say so."""
    class_list, palette = data.class_list, data.palette
    if data.layout != VOC_LAYOUT:
        return class_list, palette
    if data.coloured and not palette and seen <= set(VOC_PALETTE.values()):
        palette = VOC_PALETTE
    colours = seen if data.coloured else {palette.get(value) for value in seen}
    used = {value: colour for value, colour in palette.items() if colour in colours}
    is_voc = all((value < len(VOC.entries) or value == 255) and VOC_PALETTE[value] == c for value, c in used.items())
    if class_list is None and is_voc and len(used) == len(seen):
        notes.append(
            "The classes have Pascal VOC's names, since the masks have its palette. For others, add a classes.txt."
        )
        return VOC, VOC_PALETTE
    return class_list, palette


def _names(
    class_list: ClassList | None,
    totals: Counter[int],
    unwanted: set[int],
    by_colour: bool,
    palette: dict[int, int],
    notes: list[str],
) -> dict[int, Entry]:
    if class_list is None:
        return {}
    if not by_colour:
        return named_indices(class_list, set(totals), unwanted, palette, notes)
    if not (named := named_colours(class_list)):
        notes.append(
            f"{class_list.source} does not say which colour each class has, so the classes are called by their "
            "colours. To name them, add a class_dict.csv with the columns name, r, g and b."
        )
    return named


def _usually_ignored(
    totals: Counter[int], named: dict[int, Entry], by_colour: bool, palette: dict[int, int]
) -> set[int]:
    ignored = {value for value, entry in named.items() if is_void(entry)}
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


def _check_not_two_binaries(masks: Counts, usual: set[int], named: dict[int, Entry]) -> None:
    ones = [path for path, counts in masks.items() if 1 in counts]
    whites = [path for path, counts in masks.items() if 255 in counts]
    is_binary = all(counts.keys() <= {0, 1} or counts.keys() <= {0, 255} for counts in masks.values())
    if is_binary and ones and whites and 255 in usual and 255 not in named:
        raise DatasetError(
            f"{printable(ones[0])} holds 0 and 1, but {printable(whites[0])} holds 0 and 255. If both mean the "
            "foreground, save all the masks in one way. If 255 means unlabelled, pass --segment.ignore 255."
        )


def _value_of(word: str, by_colour: bool, palette: dict[int, int]) -> int | None:
    if _NUMBER.fullmatch(word):
        return palette.get(int(word)) if by_colour else int(word)
    if not _COLOUR.fullmatch(word.lower()):
        return None
    colour = int(word[1:], 16)
    if by_colour:
        return colour
    if not palette and colour % GREY == 0:
        return colour // GREY
    return next((index for index, own in palette.items() if own == colour), None)


def _asked(words: list[str], named: dict[int, Entry], by_colour: bool, palette: dict[int, int]) -> set[int]:
    if [word.lower() for word in words] == ["none"]:
        return set()
    values = set()
    for word in words:
        if (value := _value_of(word, by_colour, palette)) is not None:
            values.add(value)
            continue
        found = {value for value, entry in named.items() if entry.name == word} or {
            value
            for value, entry in named.items()
            if word.lower() in (entry.name.lower(), entry.colour is not None and spelt(entry.colour, True))
        }
        if not found:
            forms = "colours such as #ff00ff" if by_colour else "values such as 255"
            names = (
                f", names of classes ({format_names((entry.name for entry in named.values()), 30)})" if named else ""
            )
            raise ConfigError(
                f"--segment.ignore has {word!r}, which these masks lack. Give {forms}{names}, or only none."
            )
        values |= found
    return values


def _with_unlisted(
    class_list: ClassList, named: dict[int, Entry], masks: Counts, excused: set[int], by_colour: bool, notes: list[str]
) -> dict[int, Entry]:
    """Lists often leave out the background. Any other value that they lack is a mistake."""
    first: dict[int, Path] = {}
    for path, counts in masks.items():
        first |= dict.fromkeys(counts.keys() - named.keys() - excused - first.keys(), path)
    if first.pop(0, None):
        notes.append(f"{class_list.source} has no class for {spelt(0, by_colour)}, so it is called background.")
        named = {0: Entry("background"), **named}
    if first:
        raise DatasetError(
            f"The masks hold {format_names(spelt(value, by_colour) for value in sorted(first))}, which "
            f"{class_list.source} "
            f"does not list: see {printable(first[min(first)])}. Add what is a class to the list, and give the rest to "
            "--segment.ignore. If anti-aliasing or smooth resizing has blended the classes, export the masks again."
        )
    return named


def _check_count(
    data: MaskedImages, classes: dict[int, Entry], totals: Counter[int], ignored: set[int], by_colour: bool
) -> None:
    if len(classes) > MAX_CLASSES:
        raise DatasetError(
            f"The masks in {printable(data.source)} have {len(classes):,} different values, over the limit of "
            f"{MAX_CLASSES:,} classes. They may number objects instead of classes, or have been blurred by JPEG or "
            "by resizing. Export them with one value for each class."
        )
    if len(present := classes.keys() & totals.keys()) < 2:
        held = f"only the class {classes[min(present)].name}" if present else "no class"
        void = format_names(spelt(value, by_colour) for value in sorted(ignored & totals.keys()))
        cure = (
            f"If the ignored {void} is a class, change --segment.ignore: none ignores nothing."
            if void
            else "Check how they were exported."
        )
        raise DatasetError(f"The training masks in {printable(data.source)} hold {held}, and two are needed. {cure}")


def _notes(
    classes: dict[int, Entry],
    named: dict[int, Entry],
    totals: Counter[int],
    ignored: set[int],
    usual: set[int],
    by_colour: bool,
    *,
    asked: bool,
) -> list[str]:
    def listed(values: set[int]) -> str:
        return format_names(spelt(v, by_colour) + (f" ({named[v].name})" if v in named else "") for v in sorted(values))

    notes = []
    if void := {value for value in ignored if value in totals or value in named}:
        share = sum(totals[value] for value in void) / totals.total()
        cure = "" if asked else " To keep every value as a class, pass --segment.ignore none."
        notes.append(f"Ignoring {listed(void)}: {share:.1%} of the pixels.{cure}")
    if asked and (idle := ignored - void):
        notes.append(f"No training mask holds {listed(idle)}, which --segment.ignore names.")
    if kept := usual & classes.keys():
        notes.append(f"Kept {listed(kept)} among the classes, since --segment.ignore replaces the default.")
    if not by_colour and totals.keys() == classes.keys() == {0, 255}:
        notes.append("The masks hold only 0 and 255, so 255 is the foreground and is not ignored.")
    if absent := [entry.name for value, entry in classes.items() if value not in totals]:
        notes.append(f"The training masks have no pixel of {counted(len(absent), 'class')}: {format_names(absent)}.")
    return notes


def _distinct(colours: list[int | None], taken: Iterable[int]) -> tuple[int, ...]:
    spare = other_colours({*taken, *filter(None, colours)})
    return tuple(next(spare) if c is None or c in colours[:index] else c for index, c in enumerate(colours))


def _distinct_names(classes: dict[int, Entry], by_colour: bool) -> tuple[str, ...]:
    uses = Counter(entry.name for entry in classes.values())
    return tuple(
        e.name if uses[e.name] == 1 else f"{e.name} ({spelt(value, by_colour)})" for value, e in classes.items()
    )
