"""Long texts with a label each, from tables, JSON Lines, folders and Long Range Arena's files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from foveal.data.dataset import Dataset, Record, in_split_order
from foveal.data.io.bulk import without_collection
from foveal.data.io.tables.body import data_rows
from foveal.data.io.tables.grid import UNUSABLE, Grid, is_missing
from foveal.data.io.tables.numbers import as_label
from foveal.data.io.text import read_text
from foveal.data.items import ItemMeta, check_classes
from foveal.data.job import Job
from foveal.data.layouts import Layout
from foveal.data.layouts.common import add_note
from foveal.data.layouts.splits import find_split_column, one_file_per_split
from foveal.data.layouts.texts.encoding import (
    MIN_FITTED_LENGTH,
    TextEncoder,
    Unit,
    decoded,
    is_expression,
    is_listops,
    text_items,
)
from foveal.data.layouts.texts.files import TextFile, has_texts, is_plain, split_tables, text_files, unwrapped
from foveal.data.layouts.texts.listops import write_listops
from foveal.data.layouts.texts.tables import (
    SAMPLE_ROWS,
    TextColumns,
    label_column,
    open_texts,
    text_columns,
    with_one_hot_labels,
)
from foveal.data.split_names import not_a_split, split_of
from foveal.errors import DatasetError
from foveal.text import format_names, normalise, quoted

__all__ = ["MIN_FITTED_LENGTH", "Unit", "decoded", "has_texts", "read_texts", "text_items", "write_listops"]


@without_collection()
def read_texts(
    path: str | os.PathLike[str],
    *,
    target: str | None = None,
    columns: Sequence[str] | None = None,
    unit: Unit | None = None,
    length: int | None = None,
    labelled: bool = True,
) -> Dataset:
    """Read a table, JSON Lines, a folder of such files by split, or folders of .txt files by class.

    Args:
        target: The column of labels. Guessed from usual names if None, as `columns` is.
        columns: The column of texts, or the two columns of pairs.
        unit: By default symbols for ListOps, and bytes for all else.
        length: Each text is cut after so many units. By default it is fitted to the texts.
        labelled: If False, labels may be absent and nothing is left out, a table's rows stay in one split and in
            their order, and a plain .txt file is one text.
    """
    path = Path(path)
    wanted = TextColumns(target, [columns] if isinstance(columns, str) else columns or None)
    reader = _Reader(wanted, TextEncoder(unit, length), labelled)
    if os.path.isdir(path):
        layout = reader.read_folder(unwrapped(path))
    elif not labelled and is_plain(path, wanted):
        layout = "text file"
        reader.read_files(path.parent, [TextFile(path, "train", None)])
    else:
        layout = reader.read_table(path, None)

    reader.drop_hidden_labels()
    splits, notes = in_split_order(reader.splits), reader.notes
    for reason, names in reader.left_out.items():
        add_note(notes, "Left out", names, "item", f"with {reason}")
    if not splits:
        raise DatasetError(" ".join([f"{path} has no usable texts.", *notes[-1:], "Add some."]))
    symbols = reader.encoder.finish(splits, notes)
    used = reader.wanted
    chosen = {"target": used.target, "columns": list(used.columns or []) or None, "unit": reader.encoder.unit}
    return Dataset(
        path, layout, splits, notes, reader.skipped, ItemMeta(symbols, columns=chosen, length=reader.encoder.length)
    )


@dataclass
class _Reader:
    wanted: TextColumns  # The first table fixes it for the others.
    encoder: TextEncoder
    labelled: bool
    splits: dict[str, list[Record]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # Names, by the reason.
    skipped: int = 0

    def read_folder(self, folder: Path) -> str:
        tables = split_tables(folder, self.wanted)
        if not tables:
            layout, files = text_files(folder, self.notes, labelled=self.labelled)
            self.read_files(folder, files)
            return layout
        named = ((split, path) for split, paths in tables.items() for path in paths)
        files_by_split = one_file_per_split(folder, named, "files", self.notes)
        layouts = [self.read_table(path, split) for split, path in files_by_split.items()]
        return f"{layouts[0]} files by split"

    def read_files(self, folder: Path, files: list[TextFile]) -> None:
        if len(self.wanted.columns or ()) == 2:
            raise DatasetError(
                f"{files[0].path} is one text, but --text.columns asks for pairs. "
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
        layout, table = open_texts(path, self.wanted)
        if layout == "LRA retrieval" and self.encoder.fits_length:  # The benchmark's rule. Whole, they take 8 GB.
            self.encoder.length, self.encoder.fits_length = 4096, False
        rows = data_rows(table, [], literal=True)
        rows = with_one_hot_labels(table, rows, self.wanted) if self.labelled else rows
        top = list(islice(rows, SAMPLE_ROWS))
        listops = any(is_listops(cell) for _, cells in top for cell in cells)
        texts = text_columns(table.name, table.header, self.wanted, listops=listops)
        # Competitions publish their test texts without labels.
        optional = not self.labelled or (split == "test" and bool(self.splits))
        target = label_column(table.name, table.header, self.wanted, texts, needed=not optional)
        if self.labelled and target is None:
            self.notes.append(f"Left out {table.name}, which has no column {self.wanted.target!r} of labels.")
            return layout
        self._adopt_columns(layout, table, texts, target)
        self.encoder.choose_unit(cells[texts[0]] for _, cells in top)
        used = [*texts, *([] if target is None else [target])]
        others = {column: name for column, name in enumerate(table.header) if column not in used}
        by = find_split_column(others if self.labelled and not split else {}, lambda c: (cells[c] for _, cells in top))
        file, classes = normalise(path.name), set()
        for line, cells in chain(top, rows):
            for column in used:
                if cells[column][:1] == "\0" and (problem := UNUSABLE.get(cells[column])):
                    raise DatasetError(f"{table.place(line)}: {quoted(table.header[column])} holds {problem}.")
            if self.labelled and layout == "ListOps" and cells[0] and not is_expression(cells[0]):
                raise DatasetError(
                    f"{table.place(line)}: {quoted(cells[0])} is not a whole ListOps expression, such as "
                    "[MAX 2 9 ]. Correct the line, or remove it."
                )
            label = None if target is None else _label(cells[target])
            if self.labelled and label is not None and label not in classes:
                classes.add(label)
                check_classes(table.name, len(classes))
            own = split if by is None else split_of(cells[by])
            if by is not None and own is None and label and all(cells[column] for column in texts):
                raise not_a_split(f"{table.place(line)}, column {quoted(table.header[by])}", cells[by])
            self._add(own or "train", f"{file}:{line}", [cells[column] for column in texts], label)
        self.notes += table.notes
        if not top:
            self.notes.append(f"{table.name} has no rows under its header.")
        return layout

    def drop_hidden_labels(self) -> None:
        """Hugging Face's data sets, such as GLUE, give -1 to the test texts whose labels are kept secret."""
        labels = {split: {record.label for record in records} for split, records in self.splits.items()}
        if self.labelled and labels.get("test") == {"-1"} and "-1" not in labels.get("train", {"-1"}):
            self.left_out["the label -1, which hides the class"] = [record.name for record in self.splits.pop("test")]

    def _adopt_columns(self, layout: str, table: Grid, texts: list[int], target: int | None) -> None:
        columns = [table.header[column] for column in texts]
        label = self.wanted.target if target is None else table.header[target]
        guesses = [] if self.wanted.columns else [f"texts from {' and '.join(map(repr, columns))} (--text.columns)"]
        if self.wanted.target is None and label is not None:
            guesses.append(f"labels from {label!r} (--target)")
        if guesses and layout not in ("ListOps", "LRA retrieval"):
            self.notes.append(f"Took the {' and the '.join(guesses)}.")
        if not self.splits:
            self.wanted = TextColumns(label, columns)

    def _add(self, split: str, name: str, texts: list[str], label: str | None) -> None:
        if self.labelled and not all(map(str.strip, texts)):
            self.left_out.setdefault("an empty text", []).append(name)
        elif self.labelled and label is None:
            self.left_out.setdefault("no label, or one such as NA", []).append(name)
        else:
            self.splits.setdefault(split, []).append(self.encoder.record(name, texts, label))


def _label(cell: str) -> str | None:
    """A sign alone, such as "-", is a class."""
    if not cell or (is_missing(cell) and any(map(str.isalpha, cell))):
        return None
    return normalise(cell) if "," in cell else as_label(cell)  # A comma may join two classes.


def _read(job: Job) -> Dataset:
    target, own = job.config.target, job.config.text
    return read_texts(
        job.path, target=target, columns=own.columns, unit=own.unit, length=own.length, labelled=job.labelled
    )


LAYOUT = Layout("texts", has_texts, _read, "text", task=None, tentative=True)
