"""An image file inside an archive. It can stand wherever the path of an image can."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast


@dataclass(frozen=True, order=True, slots=True)
class Member:
    archive: str  # As it is shown to the user.
    offset: int
    name: str
    content: bytes | Callable[[], bytes] = field(compare=False, repr=False)  # Or how to fetch it.

    def __fspath__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        return f"{self.name} in {self.archive}"

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content()

    def as_path(self) -> Path:
        return cast(Path, self)


def fetched(source: Any) -> Any:
    """A member with its bytes in memory, or any other source as it is. Archives are read in order, by one thread."""
    return replace(source, content=source.read()) if isinstance(source, Member) else source
