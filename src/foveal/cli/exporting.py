"""The export command."""

from typing import Any

import foveal
from foveal.cli.output import to_stderr, to_stdout
from foveal.errors import ConfigError

_TAKEN = "format", "out", "overwrite", "length", "backbone", "image_size", "text_encoder"
_SECTIONS = {"day_first": "table.day-first", "series_id": "series.id", "series_time": "series.time"}
_SECTIONS |= {"text_columns": "text.columns"}


def export(model: str, device: str = "cpu", **arguments: Any) -> None:
    if device not in ("auto", "cpu"):
        raise ConfigError("Export runs on the CPU, and its file on any device. Leave out --device.")
    for key in sorted(arguments.keys() - _TAKEN):
        raise ConfigError(f"Export reads no data, so --{_SECTIONS.get(key, key)} does not apply. Leave it out.")
    to_stderr("Tracing the model, and checking the result. A deep model takes a few minutes.")
    for path, description, error in foveal.export(model, **arguments):
        size = path.stat().st_size / 1e6
        to_stdout(f"Wrote {path} ({size:,.1f} MB) and {description.name}. Relative error: {error:.1e}")
