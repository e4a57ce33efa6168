"""A run's settings, from a config file and the arguments that override it."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from foveal.config import TrainConfig, from_dict, overlay
from foveal.engine.config_files import read_settings
from foveal.errors import ConfigError
from foveal.registry import ADAPTERS

# These change how a run is carried out, and not what it learns, so they may differ when it resumes.
_FREE = {"device", "save_every", "skip_unreadable", "input.workers", "input.cache_gb", "optim.checkpointing"}
_FREE |= {"optim.accumulate", "shard", "trackers"}
_MOVABLE = "backbone", "text_encoder"  # Their fingerprints show whether they are the same.
SUBJECTS = {
    "classify": "labelled images",
    "segment": "images with masks",
    "match": "images and captions",
    "detect": "images with boxes",
    "complete": "images to complete",
    "regress": "a table (--target and --coords)",
    "clouds": "point clouds",
    "series": "series",
    "text": "texts",
}
_LABELS = {"classify": " with one label each", "segment": " labelled point by point"}
_WHOLES = "classify", "clouds classify", "series classify", "text classify"
# The subjects that read a setting, by the start of its name. The first match wins, and all read the others.
_READERS = {
    ("input.val_fraction", "input.kind"): tuple(SUBJECTS),
    ("optim.accumulate",): tuple(SUBJECTS.keys() - {"match"}),
    ("input.train_on_val",): ("classify", "segment", "detect", "complete", "clouds", "series", "text"),
    ("optim.loss", "optim.smoothing", "input.balance"): _WHOLES,
    ("augment.mixup", "augment.cutmix", "adapt.refit"): ("classify",),
    ("adapt.start_from_probe",): ("classify", "segment"),
    ("adapt.fallback", "adapt.back_off"): ("classify", "segment", "match", "detect"),
    ("augment.mix_share", "augment.repeat"): ("classify",),
    ("augment.crop", "augment.offset_crop", "augment.shrink", "augment.rand_augment", "augment.erase"): (
        "classify",
        "match",
    ),
    ("augment.window",): ("classify", "segment", "match", "series"),
    ("skip_unreadable",): ("classify", "segment", "match", "detect", "complete", "clouds"),
    ("input.workers",): tuple(SUBJECTS.keys() - {"regress"}),
    ("backbone",): ("classify", "segment", "match", "detect"),
    ("image_size", "input.cache_gb"): ("classify", "segment", "match", "detect", "complete"),
    ("input.channels",): ("classify", "segment", "match", "complete"),
    ("optim.checkpointing",): ("classify", "segment", "match", "clouds", "series", "text"),
    ("adapt.", "augment.", "input."): ("classify", "segment", "match"),
    ("shards.",): ("classify", "match"),
    ("text_encoder", "match."): ("match",),
    ("unseen",): ("detect", "complete"),
    ("detect.",): ("detect",),
    ("complete.",): ("complete",),
    ("segment.ignore", "segment.zoom", "segment.width", "segment.detail"): ("segment",),
    ("segment.",): ("segment", "clouds segment", "series segment"),
    ("cloud.",): ("clouds",),
    ("series.span", "series.random_spans"): ("series segment",),
    ("series.warp",): ("series classify",),
    ("series.",): ("series",),
    ("text.",): ("text",),
    ("target",): ("regress", "series", "text"),
    ("features", "table.day_first"): ("regress", "series"),
    ("policy.",): ("regress", "complete", "series segment"),
    ("coords", "table."): ("regress",),
}


def requested(config: str | PathLike[str] | None, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Only what was asked for, checked, and without the defaults."""
    given = {key: value for key, value in arguments.items() if value is not None}
    base = {} if config is None else read_settings(config)
    name = str(given.get("model")).lower()
    if "num_prompts" in base.get("arch", {}) and name in ADAPTERS and not ADAPTERS[name].uses_prompts:
        del base["arch"]["num_prompts"]  # So that a protocol can run its baselines.
    asked = overlay(base, given)
    from_dict(TrainConfig, asked)
    return asked


def resumed(saved: Mapping[str, Any], asked: Mapping[str, Any], out: Path) -> TrainConfig:
    """The saved settings. Asking for others is an error, since the schedule would no longer be one whole."""
    before, after = from_dict(TrainConfig, saved), from_dict(TrainConfig, overlay(saved, asked))
    old, new = dict(flatten(asdict(before))), dict(flatten(asdict(after)))
    for key, _ in flatten(asked):
        if (
            key not in _FREE
            and key not in _MOVABLE
            and new[key] is not None
            and _pair(key, new[key]) != _pair(key, old.get(key))
        ):
            was = f"without {key}" if old.get(key) is None else f"with {key} {old[key]}"
            raise ConfigError(
                f"{out} was started {was}, so it cannot resume with {key} {new[key]}. Leave that out, "
                f"or start a new run from its model with --init {out} and another --out."
            )
    changes = {key: value for key, value in flatten(asked) if key in _FREE or key in _MOVABLE}
    return from_dict(TrainConfig, overlay(saved, changes))


def with_columns_of(init: Path, asked: Mapping[str, Any]) -> dict[str, Any]:
    """A run that starts from a table's model reads the same columns."""
    from foveal.storage import folder  # It loads torch, which a wrong setting need not wait for.

    config = folder.read_config(init)
    saved = config.get("training") or {}
    if "kind" in config:
        return dict(asked)
    return {**{key: saved[key] for key in ("target", "coords", "features") if saved.get(key)}, **asked}


def require_read(asked: Mapping[str, Any], subject: str) -> None:
    """A setting that would have no effect is an error. A kind of item is followed by its task, once that is known."""

    def words(name: str) -> str:
        kind, _, task = name.partition(" ")
        return SUBJECTS[kind] + _LABELS.get(task, "")

    for key, value in flatten(asked):
        readers = next((names for keys, names in _READERS.items() if key.startswith(keys)), SUBJECTS)
        if value is not None and not any(x.startswith(subject) or subject.startswith(x) for x in readers):
            first = sorted(readers, key=lambda name: list(SUBJECTS).index(name.split()[0]))
            kinds = "images" if subject == "regress" and "classify" in readers else " or ".join(map(words, first))
            raise ConfigError(f"{key} is a setting for {kinds}, but this run is on {words(subject)}. Leave it out.")


def what_is_learnt(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in flatten(settings) if key not in _FREE}


def flatten(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{name}", inner) for name, inner in value.items())
        else:
            yield key, value


def _pair(key: str, value: Any) -> Any:
    return (value, value) if key == "image_size" and isinstance(value, int) else value
