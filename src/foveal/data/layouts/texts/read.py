"""Read texts and their labels, from any of the layouts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from foveal.data.io.bulk import without_collection
from foveal.data.io.syntax.rows import Row
from foveal.data.io.tables.grid import is_missing
from foveal.data.io.tables.header import key
from foveal.data.io.tables.numbers import as_label
from foveal.data.io.text import read_text
from foveal.data.items import Item, Items, check_classes
from foveal.data.labelled import SPLITS
from foveal.data.layouts.item_layouts import SPLIT_COLUMNS, not_a_split, split_of
from foveal.data.layouts.texts.columns import Wanted, label_column, text_columns
from foveal.data.layouts.texts.encoding import Encoder, Unit, is_expression, is_listops
from foveal.data.layouts.texts.folders import TextFile, is_plain, split_tables, text_files, unwrapped
from foveal.data.layouts.texts.formats import open_sheet
from foveal.data.layouts.texts.sheet import NESTED, PROBE_ROWS, Sheet
from foveal.errors import DatasetError
from foveal.text import counted, format_names, normalise, printable, quoted


@without_collection()
def read_texts(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    columns: Sequence[str] | None = None,
    unit: Unit | None = None,
    length: int = 4096,
    labelled: bool = True,
) -> Items:
    """Read a table, JSON Lines, a folder of such files by split, or folders of .txt files by class.

    Args:
        target: The column of labels. Guessed from usual names if None, as `columns` is.
        columns: The column of texts, or the two columns of pairs.
        unit: By default symbols for ListOps, and bytes for all else.
        length: Each text is cut after so many units.
        labelled: If False, labels may be absent and nothing is left out, a table's rows stay in one split and in
            their order, and a plain .txt file is one text.
    """
    path = Path(path)
    wanted = Wanted(target, [columns] if isinstance(columns, str) else columns or None)
    reader = _Reader(wanted, Encoder(unit, length), labelled)
    if os.path.isdir(path):
        layout = reader.read_folder(unwrapped(path))
    elif not labelled and is_plain(path, wanted):
        layout = "text file"
        reader.read_files(path.parent, [TextFile(path, "train", None)])
    else:
        layout = reader.read_table(path, None)

    splits, notes = {split: reader.splits[split] for split in SPLITS if split in reader.splits}, reader.notes
    for reason, names in reader.left_out.items():
        notes.append(f"Left out {counted(len(names), 'item')} with {reason}: {format_names(names, 3)}.")
    if not splits:
        raise DatasetError(" ".join([f"{printable(path)} has no usable texts.", *notes[-1:], "Add some."]))
    symbols = reader.encoder.finish(splits, notes)
    used = reader.wanted
    chosen = {"target": used.target, "columns": list(used.columns or []) or None, "unit": reader.encoder.unit}
    return Items(path, "text", layout, splits, notes, symbols, columns=chosen, skipped=reader.skipped)


@dataclass
class _Reader:
    wanted: Wanted  # The first table settles it for the others.
    encoder: Encoder
    labelled: bool
    splits: dict[str, list[Item]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # Names, by the reason.
    skipped: int = 0

    def read_folder(self, folder: Path) -> str:
        tables = split_tables(folder, self.wanted)
        if not tables:
            layout, files = text_files(folder, self.notes, labelled=self.labelled)
            self.read_files(folder, files)
            return layout
        for split, paths in tables.items():
            if len(paths) > 1:
                raise DatasetError(
                    f"{printable(folder)} has more than one file for the {split} split: "
                    f"{format_names(path.name for path in paths)}. Join them, or move all but one away."
                )
        layouts = [self.read_table(path, split) for split, [path] in tables.items()]
        return f"{layouts[0]} files by split"

    def read_files(self, folder: Path, files: list[TextFile]) -> None:
        if len(self.wanted.columns or ()) == 2:
            raise DatasetError(
                f"{printable(files[0].path)} is one text, but --text.columns asks for pairs. "
                f"Give a table with the columns {format_names(self.wanted.names)}."
            )
        if self.labelled and self.wanted.names:
            self.notes.append("Text files have no columns, so --target and --text.columns have no effect.")
        for file in files:
            name = normalise(file.path.relative_to(folder).as_posix())
            try:
                text = read_text(file.path)
            except DatasetError:
                if not self.labelled:
                    raise
                self.left_out.setdefault("a file that cannot be read as text", []).append(name)
                self.skipped += 1
                continue
            if text.strip():
                self.encoder.choose_unit([text])
            self._add(file.split, name, [text], file.label)
        self.encoder.choose_unit([])

    def read_table(self, path: Path, split: str | None) -> str:
        sheet = open_sheet(path, self.wanted)
        rows = iter(sheet.rows)
        top = list(islice(rows, PROBE_ROWS))
        listops = any(is_listops(cell) for _, cells in top for cell in cells)
        texts = text_columns(sheet.name, sheet.header, self.wanted, listops=listops)
        # Competitions publish their test texts without labels.
        optional = not self.labelled or (split == "test" and bool(self.splits))
        target = label_column(sheet.name, sheet.header, self.wanted, texts, needed=not optional)
        if self.labelled and target is None:
            self.notes.append(f"Left out {sheet.name}, which has no column {self.wanted.target!r} of labels.")
            return sheet.layout
        self._settle(sheet, texts, target)
        self.encoder.choose_unit(cells[texts[0]] for _, cells in top)
        used = [*texts, *([] if target is None else [target])]
        by = _split_column(sheet, top, used) if self.labelled and split is None else None
        file, classes = normalise(path.name), set()
        for line, cells in chain(top, rows):
            for column in used:
                if cells[column] == NESTED or (line, column) in sheet.uncalculated:
                    raise _unusable(sheet, line, column, cells[column])
            if self.labelled and sheet.layout == "ListOps" and cells[0] and not is_expression(cells[0]):
                raise DatasetError(
                    f"{sheet.name}, line {line}: {quoted(cells[0])} is not a whole ListOps expression, such as "
                    "[MAX 2 9 ]. Correct the line, or remove it."
                )
            label = None if target is None else _label(cells[target])
            if self.labelled and label is not None and label not in classes:
                classes.add(label)
                check_classes(sheet.name, len(classes))
            own = split if by is None else split_of(cells[by])
            if by is not None and own is None and label and all(cells[column] for column in texts):
                raise not_a_split(f"{sheet.name}, {sheet.unit} {line}, column {quoted(sheet.header[by])}", cells[by])
            self._add(own or "train", f"{file}:{line}", [cells[column] for column in texts], label)
        self.notes += sheet.notes
        if not top:
            self.notes.append(f"{sheet.name} has no rows under its header.")
        return sheet.layout

    def _settle(self, sheet: Sheet, texts: list[int], target: int | None) -> None:
        columns = [sheet.header[column] for column in texts]
        label = self.wanted.target if target is None else sheet.header[target]
        guesses = [] if self.wanted.columns else [f"texts from {' and '.join(map(repr, columns))} (--text.columns)"]
        if self.wanted.target is None and label is not None:
            guesses.append(f"labels from {label!r} (--target)")
        if guesses and sheet.layout not in ("ListOps", "LRA retrieval"):
            self.notes.append(f"Took the {' and the '.join(guesses)}.")
        if not self.splits:
            self.wanted = Wanted(label, columns)

    def _add(self, split: str, name: str, texts: list[str], label: str | None) -> None:
        if self.labelled and not all(map(str.strip, texts)):
            self.left_out.setdefault("an empty text", []).append(name)
        elif self.labelled and label is None:
            self.left_out.setdefault("no label, or one such as NA", []).append(name)
        else:
            self.splits.setdefault(split, []).append(self.encoder.item(name, texts, label))


def _label(cell: str) -> str | None:
    """A sign alone, such as "-", is a class."""
    if not cell or (is_missing(cell) and any(map(str.isalpha, cell))):
        return None
    return normalise(cell) if "," in cell else as_label(cell)  # A comma may join two classes.


def _split_column(sheet: Sheet, top: list[Row], used: list[int]) -> int | None:
    """A column named "split" always counts. One named "set" or the like counts if it is seen to name splits."""
    keys = {key(cell): column for column, cell in enumerate(sheet.header) if column not in used}
    for name in SPLIT_COLUMNS:
        if name in keys and (name == "split" or any(split_of(cells[keys[name]]) for _, cells in top)):
            return keys[name]
    return None


def _unusable(sheet: Sheet, line: int, column: int, cell: str) -> DatasetError:
    problem = (
        "a list or an object. Give one string or number, or choose another field with --text.columns or --target"
        if cell == NESTED
        else "a formula with no saved result. Open the workbook in a spreadsheet program, and save it"
    )
    return DatasetError(f"{sheet.name}, {sheet.unit} {line}: {quoted(sheet.header[column])} holds {problem}.")
