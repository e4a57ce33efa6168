"""Ways to damage a model folder behind its checksum, and what may come of using it afterwards."""

import copy
import json
import math
import shutil
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from huggingface_hub import constants
from interruptions import prepare
from safetensors.torch import load, save
from saved_folders import CASES, DATA, ROOT, answers

import foveal
from foveal.errors import ModelError
from foveal.registry import TASKS

GONE = object()
# Every folder has all the settings. Each kind is tried with the sections that opening it reads, and one with all.
_SETTINGS = {"series": None, "clouds": {"cloud"}, "text": {"text", "target"}, "detect": {"detect"}}
_ALWAYS = {"model", "task", "seed"}
# What a folder has in common with another, which the same code reads, is tried on that one alone.
_LIKE = {"defocus": "bixt", "saved": "bixt", "segment": "bixt", "match": "bixt", "detect_bixt": "detect"}
_LIKE |= {"prompts": "bixt", "finetuned": "bixt", "parts": "clouds", "activity": "series"}
_UNREAD = "adaptation", "neighbours", "caution", "seconds", "waited", "best_step"  # Of scores.json, by `compare`.


class Damage(NamedTuple):
    file: str
    place: tuple
    change: object  # A value for JSON, or the name of a change to a tensor.


def copy_of(name, target):
    """With no checksum, and naming its backbone by the folder."""
    shutil.copytree(ROOT / "models" / name, target)
    text = (target / "config.json").read_text(encoding="utf-8")
    for backbone in (ROOT / "backbones").iterdir():
        text = text.replace(f'"example/tiny-{backbone.name}"', json.dumps(str(backbone)))
    config = json.loads(text)
    del config["checksum"]
    (target / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return target


def _places(value, place=()):
    """Every branch and leaf. A list is stood for by its first item."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value[:1])):
            yield (*place, key), value[key]
            yield from _places(value[key], (*place, key))


def _others(value):
    if isinstance(value, bool):
        return [not value, "yes"]
    if isinstance(value, int | float):
        return ["text", -1, 0, 10**9 if isinstance(value, int) else 1e300, math.nan]
    if isinstance(value, str):
        return [7, "../../elsewhere"]
    if isinstance(value, list):
        return [7, value[1:], value + value[:1] if value else ["x"]]
    return [[], value | {"unknown": 1}] if isinstance(value, dict) else [10**9, "../x"]


_OF_TENSORS = {
    "missing": None,
    "extra": None,
    "shape": lambda x: x.new_zeros(2, *x.shape),
    "empty": lambda x: x.new_zeros(0),
    "type": lambda x: x.long() if x.is_floating_point() else x.float(),
    "half": lambda x: x.bfloat16() if x.is_floating_point() else x.int(),
    "nan": lambda x: x * math.nan,
    "infinite": lambda x: x + math.inf,
    "huge": lambda x: torch.full_like(x, 3e38 if x.is_floating_point() else 2**40),
    "negative": lambda x: -x.abs() - 1,
}


def _is_read(name, file, place):
    if file == "config.json" and place[0] == "training" and len(place) > 1:
        sections = _SETTINGS.get(name, set())
        return sections is None or place[1] in sections | _ALWAYS
    if file == "scores.json":
        task = TASKS[_task(name)]
        return place[0] not in _UNREAD and (
            len(place) < 3 or place[-1] in [x.key for x in task.compared or [task.metric]]
        )
    return True


def _task(name):
    return json.loads((ROOT / "models" / name / "config.json").read_bytes())["task"]


def _shared(name, file):
    other = ROOT / "models" / _LIKE.get(name, "none") / file
    places = {place for place, _ in _places(json.loads(other.read_bytes()))} if other.exists() else set()
    own = ("scores", "preprocessing") if _task(name) == "segment" else ("scores",) * (name == "match")
    return {place for place in places if place[0] not in own and (name != "defocus" or place[0] != "model")}


def damages(name):
    found = []
    for path in sorted((ROOT / "models" / name).iterdir()):
        if path.suffix == ".json":
            skipped = {("checksum",), *_shared(name, path.name)}
            for place, value in _places(json.loads(path.read_bytes())):
                if place not in skipped and _is_read(name, path.name, place):
                    changes = [GONE, *[None] * (value is not None), *_others(value)]
                    found += [Damage(path.name, place, change) for change in changes]
            continue
        keys = sorted(load(path.read_bytes()))
        # All parameters are checked alike, so the last stands for them. Each buffer has its own meaning.
        special = [key for key in keys if key.endswith(("running_var", "turns", "calibration", "scale", "scales"))]
        chosen = keys if path.name == "context.safetensors" else dict.fromkeys([keys[-1], *special[:2]])
        found += [Damage(path.name, (key,), change) for key in chosen for change in _OF_TENSORS]
    return found


@contextmanager
def damaged(folder, damage):
    path, (*above, key) = folder / damage.file, damage.place
    whole = path.read_bytes()
    content = branch = json.loads(whole) if path.suffix == ".json" else load(whole)
    for step in above:
        branch = branch[step]
    if damage.change is GONE or (path.suffix != ".json" and damage.change == "missing"):
        del branch[key]
    elif path.suffix == ".json":
        branch[key] = copy.deepcopy(damage.change)
    elif damage.change == "extra":
        branch[f"{key}.more"] = branch[key].clone()
    else:
        branch[key] = _OF_TENSORS[damage.change](branch[key])
    path.write_bytes(json.dumps(content).encode() if path.suffix == ".json" else save(content))
    try:
        yield
    finally:
        path.write_bytes(whole)


def _init(name, folder):
    settings = json.loads((ROOT / "models" / name / "config.json").read_bytes()).get("training", {})
    roles = {key: settings[key] for key in ("task", "target", "coords", "features") if settings.get(key)}
    roles |= {f"series.{key}": x for key, x in settings.get("series", {}).items() if key in ("id", "time") and x}
    prepare(DATA / CASES[name].data, init=folder, device="cpu", quiet=True, **roles)


def _explain(name, predictor):
    if predictor.task not in ("detect", "complete", "query"):
        predictor.explain(CASES[name].sources[0], **({} if predictor.task == "regress" else {"layer": -1}))


def outcomes(name, folder, file="config.json", *, settings=False):
    """By use: "works", "refused", or what went wrong. A use that does not read `file` is left out.

    `settings` says that the damage is in one of the old run's, which neither `explain` nor a new run depends on.
    """
    found, case = {}, CASES[name]

    def attempt(use, call):
        try:
            result = call()
        except foveal.FovealError as error:
            named = isinstance(error, ModelError) and str(folder) in str(error)
            # A model that opens may still not suit the data, as when a class or a column has another name.
            fair = named or (use not in ("load", "compare") and found.get("load") == "works")
            fair |= use == "init" and any(words in str(error) for words in ("--init", "text encoder"))
            found[use] = "refused" if fair else f"does not name the folder: {error!r}"
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            found[use] = f"{error!r:.200} at {Path(frame.filename).name}:{frame.lineno}"
        else:
            raw = use == "load" or name == "query"  # A bare model is called by its owner, with nothing between.
            found[use] = "gives NaN" if not raw and "NaN" in json.dumps(result) else "works"
            return result

    with (
        mock.patch.object(constants, "HF_HUB_OFFLINE", True),
        mock.patch("foveal.bench.compare.median_seconds", return_value={"use": 1.0}),
    ):
        predictor = file != "scores.json" and attempt("load", partial(foveal.load, folder, device="cpu"))
        if predictor and file != "splits.json":
            attempt("predict", partial(answers, name, predictor))
            if not settings:
                attempt("explain", partial(_explain, name, predictor))
        if predictor and case.data:
            attempt("evaluate", partial(predictor.evaluate, DATA / case.data, quiet=True))
        if file != "splits.json" and (folder / "scores.json").exists():
            attempt("compare", partial(foveal.compare, folder))
        if file != "scores.json" and case.data and not settings:
            attempt("init", partial(_init, name, folder))
    return found


def after(name, folder, damage):
    with damaged(folder, damage):
        return outcomes(name, folder, damage.file, settings=damage.place[0] == "training" and len(damage.place) > 1)
