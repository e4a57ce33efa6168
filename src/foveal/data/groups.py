"""The groups that --group names: each record's folder, its cell in a column, or a part of its name."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from foveal.data.dataset import Dataset, Record
from foveal.data.io.tables import TABLE_SUFFIXES, Table, read_table
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, printable

FOLDER, NONE = "folder", "none"
_PATTERN = re.compile(r"[\\^$.*+?\[(|]")
_MAX_LISTS = 16

GroupOf = Callable[[Record], str | None]


def is_pattern(rule: str) -> bool:
    return bool(_PATTERN.search(rule))


def with_groups(data: Dataset, rule: str | None) -> Dataset:
    """A record that the rule says nothing of is grouped by its contents alone."""
    if rule is None:
        return data
    if data.given:
        raise ConfigError(f"--group does not apply to {data.layout}. Give a val split of your own.")
    if rule == NONE:
        return data.mapped(lambda record: record._replace(group=None))
    group_of = _by_folder(data) if rule == FOLDER else _by_column(data, rule) or _by_pattern(data, rule)
    data = data.mapped(lambda record: record._replace(group=group_of(record) or None))
    if len(lacking := [record for record in data.records if not record.group]) == len(data.records):
        raise ConfigError(
            f"--group {rule} gives no input a group. It must match a part of names such as {_name(data, lacking[0])}, "
            "or be a column of a table that lists them."
        )
    if lacking:
        count = counted(len(lacking), "input")
        data = data.noting(f"--group {rule} gives no group to {count}, such as {_name(data, lacking[0])}.")
    return data.noting(*notes_on_shared({split: (x.group for x in own) for split, own in data.splits.items()}))


def notes_on_shared(groups: Mapping[str, Iterable[str | None]]) -> list[str]:
    """From the groups in each of the data's own splits, which foveal leaves as they are."""
    trained = set(filter(None, groups.get("train", ())))
    shared = {split: sorted(trained.intersection(own)) for split, own in groups.items() if split != "train"}
    return [
        f"The {split} split shares groups with training, which can flatter its score: {format_names(names)}."
        for split, names in shared.items()
        if names
    ]


def _name(data: Dataset, record: Record) -> str:
    """Its path within the data, or else its whole name."""
    root = Path(printable(data.source if data.source.is_dir() else data.source.parent))
    path = Path(record.name)
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def _by_folder(data: Dataset) -> GroupOf:
    return lambda record: str(PurePosixPath(_name(data, record)).parent)


def _by_pattern(data: Dataset, rule: str) -> GroupOf:
    if not is_pattern(rule):
        raise ConfigError(
            f"--group: no table in {printable(data.source)} has a column {rule!r}. Give a column, folder, or a regular "
            r"expression for the part of a name that a group shares, such as 'clip\d+'."
        )
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise ConfigError(f"--group {rule} is no column, nor a regular expression: {error}.") from error

    def group_of(record: Record) -> str | None:
        match = pattern.search(_name(data, record))
        return match and "/".join(filter(None, match.groups() or [match[0]]))

    return group_of


def _by_column(data: Dataset, column: str) -> GroupOf | None:
    """A row is a record, or names its file. The tables are the data itself, or lie at the top of its folder."""
    paths = [data.source] if data.source.is_file() else sorted(data.source.glob("*"))
    tables = []
    for path in [path for path in paths if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()][:_MAX_LISTS]:
        with suppress(DatasetError):  # It is another table, or has no such column.
            tables.append((path, read_table(path, [column])))
    if not tables:
        return None
    keys = {record.name: _keys(_name(data, record)) for record in data.records}
    wanted = {key for own in keys.values() for key in own}
    cells: dict[str, str] = {}
    for path, table in tables:
        rows = [f"{printable(path.name)}:{line}" for line in table.lines]
        names = max([rows, *_columns(table)], key=lambda names: len(wanted.intersection(names)))
        cells |= dict(zip(names, table.texts(column), strict=True))
    return lambda record: next((cells[key] for key in keys[record.name] if key in cells), None)


def _keys(name: str) -> list[str]:
    """How a list may name a file, the most exact first."""
    parts = name.split("/")
    tails = ["/".join(parts[start:]) for start in range(len(parts))]
    return [*tails, *(tail.rpartition(".")[0] for tail in tails if "." in parts[-1] and ":" not in parts[-1])]


def _columns(table: Table) -> list[list[str]]:
    columns = []
    for name in table.header:
        with suppress(DatasetError):  # It has no name of its own.
            cells = [cell.replace("\\", "/").removeprefix("./") for cell in table.texts(name)]
            columns.append([cell.rpartition("/")[2] if Path(cell).is_absolute() else cell for cell in cells])
    return columns
