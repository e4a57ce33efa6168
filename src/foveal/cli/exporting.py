"""The export command."""

from typing import Any


def export(**arguments: Any) -> None:
    raise NotImplementedError
