"""Progress and warnings, on standard error. Users' text is never read as markup or as terminal codes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console as RichConsole

from foveal.text import for_terminal

_LOG_SECONDS = 15  # Between lines of progress, when they go to a file.


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class _Stderr(RichConsole):
    def on_broken_pipe(self) -> None:
        """rich would exit. But Ctrl-C ends a `tee` first, and the run must still save."""
        self.quiet = True


class Console:
    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._rich = _Stderr(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)

    def say(self, text: str) -> None:
        try:
            self._rich.print(for_terminal(text))
        except OSError:  # A full log or a lost terminal must not cost the run.
            self._rich.quiet = True

    @contextmanager
    def counting(self, title: str, total: int) -> Iterator[Callable[..., None]]:
        """A bar for a known number of items. Call the result for each, or with how many are done."""
        with self._bar(title, progress.MofNCompleteColumn(), progress.TimeRemainingColumn()) as bar:
            task = bar.add_task("", total=total)
            logged, done = time.monotonic(), 0.0

            def advance(count: float = 1) -> None:
                nonlocal logged, done
                bar.advance(task, count)
                done += count
                if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
                    logged = time.monotonic()
                    self.say(f"{title}  {round(done, 2):,.10g}/{total:,}")

            yield advance

    @contextmanager
    def training(self) -> Iterator[Callable[[float, str], None]]:
        """A bar to call with the share that is done and a status. In a log it is a line now and then."""
        logged = time.monotonic()
        status = progress.TextColumn("{task.description}", markup=False)
        with self._bar("Training", progress.TaskProgressColumn(), status) as bar:
            task = bar.add_task("", total=1)

            def show(done: float, text: str) -> None:
                nonlocal logged
                bar.update(task, completed=done, description=for_terminal(text))
                if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
                    logged = time.monotonic()
                    self.say(f"Training {done:4.0%}  {text}")

            yield show

    def _bar(self, title: str, *columns: progress.ProgressColumn) -> progress.Progress:
        return progress.Progress(
            progress.TextColumn(for_terminal(title).replace("{", "{{").replace("}", "}}"), markup=False),
            progress.BarColumn(16),
            *columns,
            console=self._rich,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=self._rich.quiet or not (self._rich.is_terminal or self._rich.is_jupyter),
        )
