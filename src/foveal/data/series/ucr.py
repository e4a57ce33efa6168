"""The UCR archive's text files: no header, and on each line a label and then the values of one channel."""

from collections.abc import Iterator
from pathlib import Path

from foveal.data.items import Item, Items
from foveal.data.series.values import is_fraction, label_of, reading, single, without_padding
from foveal.data.tables.cutting import stated_delimiter
from foveal.data.tables.grid import quoted
from foveal.data.tables.numbers import parse_numbers, proven_mark, two_way_cell, undecided
from foveal.data.text import printable, read_text
from foveal.errors import DatasetError


def rows_of(text: str) -> Iterator[tuple[int, list[str]]]:
    """The number and cells of each line that has any."""
    text, delimiter = stated_delimiter(text)
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip(" \t,;") and not line.lstrip().startswith("#"):
            delimiter = delimiter or _delimiter(line.strip())
            cells = line.split() if delimiter == " " else line.split(delimiter)
            yield number, [cell.strip().strip('"') for cell in cells]


def _delimiter(line: str) -> str:
    """Commas come late, since they may be decimal ones, as in "1 0,5 0,7"."""
    if mark := next((mark for mark in "\t;|" if mark in line), None):
        return mark
    words = line.split()
    spaced = len(words) > 2 and all(word.count(",") <= 1 and word.strip(",") == word for word in words)
    return "," if "," in line and not spaced else " "


def read_ucr(path: Path, *, labelled: bool) -> Items:
    name, text = printable(path), read_text(path)
    mark = proven_mark(cell for _, row in rows_of(text[: 2**20]) for cell in row)
    fraction = next(((number, row[0]) for number, row in rows_of(text) if is_fraction(row[0])), None)
    if fraction and labelled:
        raise DatasetError(
            f"{name}, line {fraction[0]} starts with {quoted(fraction[1])}, which is not a class. "
            "Start each line with its label, a name or a whole number."
        )
    items: list[Item] = []
    for number, row in rows_of(text):
        place = f"{name}, line {number}"
        label = None if fraction else label_of(row.pop(0))
        if labelled and label is None:
            raise DatasetError(f"{place} has no label. Start the line with its class.")
        with reading(place):
            if mark is None and (doubtful := two_way_cell(row, ",")):
                raise undecided(doubtful)
            values = single(parse_numbers(row, mark or "."), place)
        items.append(Item(f"{printable(path.name)}#{len(items) + 1}", without_padding(values[:, None], place), label))
    notes = [] if labelled else [f"The first column of {name} is taken for {'values' if fraction else 'labels'}."]
    return Items(path, "series", "UCR text", {"train": items}, notes, ["0"])
