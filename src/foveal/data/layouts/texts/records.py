"""Texts in JSON: an object on each line, or one list of objects."""

import json
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from foveal.data.io.syntax.jsons import first_entries, parse_json, parse_json_lines
from foveal.data.io.tables.grid import check_size, read_rows_text
from foveal.data.io.text import decode_start, read_text
from foveal.data.layouts.texts.columns import Wanted
from foveal.data.layouts.texts.sheet import NESTED, PROBE_BYTES, PROBE_ROWS, Sheet
from foveal.errors import DatasetError
from foveal.text import printable

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_EXAMPLE = '{"text": "A fine film.", "label": "pos"}'


def json_sheet(path: Path, start: bytes, wanted: Wanted, probe: bool) -> Sheet | None:
    name, top = printable(path), decode_start(start)
    if path.suffix.lower() not in JSON_SUFFIXES and not top.lstrip().startswith('{"'):
        return None
    if top.lstrip().startswith("["):
        entries = first_entries(top, PROBE_ROWS) if probe else parse_json(name, read_text(path), f"[{_EXAMPLE}]")
        check_size(name, rows=len(entries))
        return _sheet(Sheet(name, "JSON", [], [], unit="entry"), enumerate(entries, 1))
    text = read_rows_text(path) if not probe else top if len(start) < PROBE_BYTES else top.rpartition("\n")[0]
    records = islice(parse_json_lines(name, text, _EXAMPLE), PROBE_ROWS if probe else None)
    return _sheet(Sheet(name, "JSON Lines", [], []), records)


def _sheet(sheet: Sheet, numbered: Iterable[tuple[int, Any]]) -> Sheet:
    records: dict[int, dict[str, Any]] = {}
    fields: dict[str, Any] = {}
    for number, record in numbered:
        if not isinstance(record, dict):
            raise DatasetError(f"{sheet.name}, entry {number}: This is not an object. Write each like {_EXAMPLE}")
        records[number] = record
        fields |= record
        if len(records) % 256 == 0:
            check_size(sheet.name, rows=len(records), columns=len(fields))
    if not fields:
        raise DatasetError(f"{sheet.name} is empty. Write one object on each line, like {_EXAMPLE}")
    check_size(sheet.name, rows=len(records), columns=len(fields))
    sheet.header = list(map(printable, fields))
    sheet.rows = ((number, [_cell(record.get(field)) for field in fields]) for number, record in records.items())
    return sheet


def _cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return NESTED
    return json.dumps(value) if isinstance(value, bool) else (value or "").strip()
