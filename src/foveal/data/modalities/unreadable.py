"""Inputs to predict on that cannot be read."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from foveal.console import Console
from foveal.errors import DatasetError
from foveal.text import counted

Opened = TypeVar("Opened")


class Unreadable:
    """Inputs that fail are named at the end, so that one does not cost all the others."""

    def __init__(self, skip: bool, console: Console, noun: str = "image") -> None:
        self.skip, self.console, self.noun = skip, console, noun
        self.failures: list[str] = []
        self.count = 0

    def attempt(self, read: Callable[..., Opened], *arguments: Any) -> Opened | DatasetError:
        """Safe in any thread. Pass the outcome to `passed`."""
        try:
            return read(*arguments)
        except DatasetError as error:
            return error

    def passed(self, outcome: object) -> bool:
        self.count += 1
        if isinstance(outcome, DatasetError):
            self.failures.append(str(outcome))
        return not isinstance(outcome, DatasetError)

    def each(self, sources: Iterable[Any], read: Callable[[Any, Any], Opened]) -> Iterator[tuple[Any, Any, Opened]]:
        """The name, the source and `read(name, source)` of each one that can be read."""
        for name, source in sources:
            outcome: Any = self.attempt(read, name, source)
            if self.passed(outcome):
                yield name, source, outcome

    def report(self) -> None:
        if self.failures:
            summary = f"{counted(len(self.failures), self.noun)} of {self.count:,}:\n  " + "\n  ".join(self.failures)
            if not self.skip:
                raise DatasetError(f"No prediction for {summary}\nRepair or remove them, or pass --skip-unreadable.")
            self.console.say(f"Note: Skipped {summary}")
