"""The layout, the modality and the task of a run, from its settings and a quick look at its data."""

from os import PathLike
from pathlib import Path

from foveal.data.dataset import data_name
from foveal.data.io.files import holds_images
from foveal.data.io.tables.read import BINARY_SUFFIXES
from foveal.data.job import TrainingJob
from foveal.data.layouts import Layout
from foveal.data.layouts.shards.finding import is_shards, shards_name
from foveal.data.layouts.unlabelled.idx import idx_sets
from foveal.errors import ConfigError
from foveal.models.detector.catalogue import DETECTORS
from foveal.models.items.catalogue import ITEM_MODELS
from foveal.models.kriging import KRIGING
from foveal.models.retreever import QUERY_MODELS
from foveal.registry import LAYOUTS, MODALITIES, TASKS
from foveal.tasks.contents import layouts_in, require_data
from foveal.text import printable

_ONLY_SAVED = "query", "tensors", "tiles"  # A folder may name these, but no flag.
_SECTIONS = {"cloud": "clouds", "series": "series", "text": "text"}


def choose(job: TrainingJob) -> tuple[Layout, str | None]:
    """The layout, and the task unless only reading the data shows it."""
    config, path = job.config, job.path if isinstance(job.source, str | PathLike) else None
    tasks, modalities = [x for x in TASKS if x not in _ONLY_SAVED], [x for x in MODALITIES if x not in _ONLY_SAVED]
    for setting, name, known in (("task", config.task, tasks), ("input.kind", config.input.kind, modalities)):
        if name and name not in known:
            raise ConfigError(f"{setting} must be one of {', '.join(known)}; got {name!r:.60}.")
    if path and (layout := _certain(path)):
        return layout, config.task or layout.task
    if path:
        require_data(path)
    task = config.task or ("complete" if _completes(job, path) else None)
    tabular = config.coords or task == "regress" or (config.model or "").lower() in (KRIGING, *QUERY_MODELS)
    modality = config.input.kind or (None if tabular else _modality(job, path, task))
    if modality in (None, "images"):
        if config.target and task in ("classify", "segment") and not modality:
            raise ConfigError(
                "For labels in a table, name the series' column with --series.id, or the texts' with --text.columns."
            )
        if not path or tabular or (not modality and (config.target or path.suffix.lower() in BINARY_SUFFIXES)):
            task = task or "regress"
        else:
            task = task or _task_of_images(job, path)
        modality = TASKS[task].modalities[0]
    if task:
        require_task(task, modality)
    layout = layout_for(None, modality, TASKS[task].annotations if task else None)
    if modality != "table" and not path:
        raise ConfigError(
            f"For {layout.holds}, give the path of a folder or a file, not a {type(job.source).__name__}."
        )
    return layout, task or layout.task


def run_name(data: object) -> str:
    """That of the model folder, unless --out gives one."""
    if not isinstance(data, str | PathLike):
        return "table"
    return shards_name(data) if is_shards(data) and not Path(data).expanduser().is_dir() else data_name(Path(data))


def require_task(task: str, modality: str) -> None:
    heads = MODALITIES[modality].heads
    if modality not in TASKS[task].modalities and TASKS[task].head not in heads:
        holds = layout_for(None, modality, None).holds
        raise ConfigError(f"The task on {holds} is {' or '.join(heads) or 'another'}, not {task}. Leave out --task.")


def layout_for(path: Path | None, modality: str, task: str | None) -> Layout:
    """One that knows the path for certain, or else the usual one, whose reader then says what is amiss."""

    def fits(layout: Layout) -> bool:
        return layout.modality == modality and (task is None or layout.task in (task, None))

    if path and (layout := _certain(path)) and fits(layout) and (not layout.select or task in ("classify", "match")):
        return layout
    usual = sorted(filter(fits, LAYOUTS.values()), key=lambda layout: not layout.tentative)
    if not (usual := [layout for layout in usual if not layout.select]):
        raise ConfigError(f"No data is read for the task {task} on {modality}. Choose another --task.")
    return usual[0]


def _certain(path: Path) -> Layout | None:
    return next((x for x in LAYOUTS.values() if not x.tentative and x.detect and x.detect(path)), None)


def _completes(job: TrainingJob, path: Path | None) -> bool:
    config = job.config
    if config.target or config.coords or not path:
        return False
    if "complete" in job.asked:
        return True
    if (config.model or "").lower() in QUERY_MODELS:
        return bool(idx_sets(path)) or holds_images(path)
    return job.init is not None and job.init.task == "complete"


def _modality(job: TrainingJob, path: Path | None, task: str | None) -> str | None:
    """None for images and for a table of measurements."""
    config = job.config
    if (task and not TASKS[task].head) or config.unseen or config.text_encoder:
        return None
    found = {layout.modality: layout.holds for layout in (layouts_in(path, images=False) if path else ())}
    named = [x for section, x in _SECTIONS.items() if any(y is not None for y in job.asked.get(section, {}).values())]
    if job.init and job.init.config.get("kind", "tiles") != "tiles" and not found:
        named.append(job.init.modality)
    if model := ITEM_MODELS.get((config.model or "").lower()):
        named += model.kinds
    agreed = [modality for modality in found if modality in named]
    if path and path.is_dir() and holds_images(path) and not agreed:
        for modality, holds in found.items():
            raise ConfigError(
                f"{printable(path)} holds both images and {holds}. "
                f"Choose with --input.kind images or --input.kind {modality}."
            )
        return None
    if agreed:
        return agreed[0]
    if len(found) > 1:
        flags = " or ".join(f"--input.kind {modality}" for modality in found)
        raise ConfigError(f"{printable(path)} could hold {' or '.join(found.values())}. Choose with {flags}.")
    if (
        config.series.id or config.series.time or config.text.columns
    ):  # They say how to read a table, whatever it seems.
        return named[0]
    return next(iter([*found, *named]), None)


def _task_of_images(job: TrainingJob, path: Path) -> str:
    config = job.config
    if idx_sets(path) and not holds_images(path):
        raise ConfigError(
            f"{printable(path)} holds IDX files, which are read for completion alone. Add --task complete."
        )
    if config.unseen or "detect" in job.asked or (config.model or "").lower() in DETECTORS:
        return "detect"
    found = {str(layout.task): layout.holds for layout in layouts_in(path, images=True)}
    if config.text_encoder or "match" in job.asked:
        return "match" if "match" in found else "classify"
    if "segment" in job.asked and "segment" in found:
        return "segment"
    if len(found) > 1:
        raise ConfigError(
            f"{printable(path)} holds {'both ' * (len(found) == 2)}{' and '.join(found.values())}. "
            f"Choose with {' or '.join(f'--task {task}' for task in found)}."
        )
    return next(iter(found), "classify")
