"""A finished run."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from foveal.engine.state import Progress
from foveal.parallel import world
from foveal.storage import files, folder


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand wherever its folder's path can, as in `foveal.load(run)`."""

    folder: Path
    scores: dict[str, Any]  # Of the kept model, on "val" and, if the data has one, on "test".
    probe: dict[str, Any] | None = None  # The linear probe's, beside a method that adapts a backbone.
    caution: str | None = None  # In words, if a baseline does as well on validation data.
    neighbours: dict[str, Any] | None = None  # The RMSE of tuned nearest neighbours by split, of a table.
    baseline_saved: bool = False  # Whether the folder holds the baseline, which validated better.
    folds: list[dict[str, Any]] | None = None  # With `folds`, each one's validation scores.
    kriging: dict[str, Any] | None = None  # The RMSE of stationary local kriging by split, of a table.

    @property
    def report(self) -> Path:
        return self.folder / folder.REPORT

    def __fspath__(self) -> str:
        return str(self.folder)


def on_main_process(out: Path, work: Callable[[], Run]) -> Run:
    """It alone does the work, and every process gets the result."""
    return Run(**world.current().on_main_process(lambda: asdict(work()) | {"folder": None}) | {"folder": out})


def finish(out: Path, progress: Progress, page: str, **record: Any) -> Run:
    """Write the report and the scores. `record` has "scores", "data", "skipped" and what else the task keeps."""
    files.write_bytes(out / folder.REPORT, page.encode())
    record = {name: getattr(progress, name) for name in ("epochs", "seconds", "waited", "best_step")} | record
    record["back_offs"] = progress.back_offs
    files.write_json(out / folder.SCORES, record)
    with files.writing(out / folder.RESUME):
        (out / folder.RESUME).unlink()  # Last, since its absence marks the run as finished.
    return _as_run(out, record)


def read_run(out: Path) -> Run:
    with files.reading(out / folder.SCORES):
        return _as_run(out, files.read_json(out / folder.SCORES))


def _as_run(out: Path, record: Mapping[str, Any]) -> Run:
    adaptation = record.get("adaptation")
    probe = adaptation["probe"] if adaptation and record["epochs"] else None
    return Run(
        out,
        record["scores"],
        probe,
        record.get("caution"),
        record.get("neighbours"),
        record.get("baseline_saved", False),
        record.get("folds"),
        record.get("kriging"),
    )
