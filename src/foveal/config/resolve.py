"""A run's settings, from a config file, the arguments that override it, and the saved run that it resumes."""

from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from foveal.config import jobs
from foveal.config.checking import from_dict
from foveal.config.files import read_settings
from foveal.config.training import SCOPES, SETTINGS, TrainConfig, flatten, overlay
from foveal.errors import ConfigError
from foveal.registry import ADAPTERS

__all__ = ["flatten", "requested", "require_applicable", "resumed", "shown", "what_is_learnt"]

_RUNTIME = {key for key, field in SETTINGS.items() if field.metadata.get("runtime")}
_MOVABLE = {"backbone", "text_encoder"}  # Their fingerprints show whether they are the same.


def requested(config: str | PathLike[str] | None, options: Mapping[str, Any]) -> dict[str, Any]:
    """Only what was asked for, checked, and without the defaults."""
    given = {key: value for key, value in options.items() if value is not None}
    base = {} if config is None else read_settings(config)
    name = str(given.get("model")).lower()
    if "num_prompts" in base.get("arch", {}) and name in ADAPTERS and not ADAPTERS[name].uses_prompts:
        del base["arch"]["num_prompts"]  # So that a protocol can run its baselines.
    asked = overlay(base, given)
    recall = from_dict(TrainConfig, asked).recall
    return asked | ({"recall": recall} if "recall" in asked else {})  # As a dict it would pass for a section.


def resumed(saved: Mapping[str, Any], asked: Mapping[str, Any], out: Path) -> TrainConfig:
    """The saved settings. Asking for others is an error, since the schedule would no longer be one whole."""
    before, after = from_dict(TrainConfig, saved), from_dict(TrainConfig, overlay(saved, asked))
    old, new = dict(flatten(asdict(before))), dict(flatten(asdict(after)))
    changes = {}
    for key, value in flatten(asked):
        if key in _RUNTIME or key in _MOVABLE:
            changes[key] = value
        elif new[key] is not None and _comparable(key, new[key]) != _comparable(key, old.get(key)):
            was = f"without {key}" if old.get(key) is None else f"with {key} {shown(old[key])}"
            raise ConfigError(
                f"{out} was started {was}, so it cannot resume with {key} {shown(new[key])}. Leave that out, "
                f"or start a new run from its model with --init {out} and another --out."
            )
    return from_dict(TrainConfig, overlay(saved, changes))


def require_applicable(asked: Mapping[str, Any], task: str | None, modality: str) -> None:
    """Refuse a setting that would have no effect. With no `task` yet, one that no task on the modality uses.

    A job that is not built in may use any setting, so nothing is refused for it.
    """
    possible = jobs.modalities(modality) & (jobs.JOBS if task is None else jobs.tasks(task))
    for key, value in flatten(asked):
        if possible and value is not None and not possible & (scope := SCOPES.get(key, jobs.JOBS)):
            raise ConfigError(
                f"{key} is a setting for {jobs.describe(scope, beside=modality)}, "
                f"but this run is on {jobs.describe(possible)}. Leave it out."
            )


def what_is_learnt(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted name, without the settings that only change how the run is carried out."""
    return {key: value for key, value in flatten(settings) if key not in _RUNTIME}


def _comparable(key: str, value: Any) -> Any:
    return (value, value) if key == "image_size" and isinstance(value, int) else value


def shown(value: Any) -> str:
    """A setting's value, as its flag takes it."""
    if isinstance(value, tuple | list) and all(isinstance(x, str) for x in value):
        return ",".join(value)
    return f"{value:.10g}" if isinstance(value, float) and not value.is_integer() else str(value)
