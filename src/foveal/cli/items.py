"""What the commands ask of a model of clouds, series or texts."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foveal.errors import ConfigError


def sources(predictor: Any, files: Sequence[str], texts: Sequence[str]) -> list[Any]:
    """Arguments are files. A text itself comes with --text, and two in a row make a pair."""
    if predictor.kind != "text":
        return list(files)
    for name in files:
        if len(name) > 255 or not Path(name).expanduser().exists():
            raise ConfigError(f"{name[:80]} is not a file. Give a file or a folder, or the text itself with --text.")
    if not predictor.model.pair:
        return [*map(Path, files), *texts]
    if len(texts) % 2:
        raise ConfigError("The model reads pairs of texts. Give --text twice for each pair.")
    return [*map(Path, files), *zip(texts[::2], texts[1::2], strict=True)]
