"""Putting a model into its folder, so that the folder always holds a whole one: the old, or the new.

The files that describe a model are staged under hidden names. Renaming its weights into place is the one step that
replaces the old model, and the staged files follow. If a kill comes between, `folder.current` finds them.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from foveal.errors import ModelError
from foveal.parallel import world
from foveal.storage import exports, files, folder
from foveal.storage.folder import CONFIG, CONTEXT, METRICS, REPORT, RESUME, SCORES, SPLITS, WEIGHTS, staged, steps_saved

RUN_FILES = SCORES, REPORT, METRICS, SPLITS, CONTEXT, folder.OUT_OF_FOLD
_STAGED = (RESUME, *RUN_FILES, CONFIG)  # The description moves last, since it shows that others may still wait.
_EARLIER = f".{RESUME}.earlier"  # A stopped run's state, while the run that overwrites it has no model yet.
_DIGEST = re.compile("[0-9a-f]{16,}")


def require_room(out: Path, *, overwrite: bool, resumable: bool = False) -> None:
    """Only a model of foveal's is ever replaced. A run that never took a step, perhaps for want of memory, is none."""
    present = {name: _is_ours(out / name) for name in (*_STAGED, WEIGHTS) if (out / name).exists()}
    ours = any(present.values())
    if lost := [name for name, is_ours in present.items() if not ours or is_ours is False]:
        raise ModelError(
            f"{out} is not a model folder of foveal's alone, and its {', '.join(lost)} would be lost. "
            "Choose another --out."
        )
    if present and not overwrite and (list(present) != [RESUME] or steps_saved(out / RESUME) != 0):
        cure = "--resume to go on with it, or " * (resumable and RESUME in present) + "--overwrite to replace it"
        raise ModelError(
            f"{out} already holds a model. Choose another --out, or pass {cure} (overwrite=True in Python)."
        )


def _is_ours(path: Path) -> bool | None:
    """None if the file does not say. A damaged one does not, nor tensors that someone has edited."""
    with suppress(ModelError):
        if path.suffix == ".safetensors":
            return True if files.read_stamp(path) else None
        if path.suffix == ".json" and (content := files.read_json(path)):
            if path.name != SPLITS:
                return ("format_version" if path.name == CONFIG else "best_step") in content
            names = content.get("train")  # A data set may have such a file too, with its files' names.
            return None if isinstance(names, list) and all(_DIGEST.fullmatch(str(x)) for x in names) else False
    return None


def recover(out: Path) -> None:
    """Finish or undo what a killed writer left. Only for the holder of the folder's lock."""
    if folder.is_half_replaced(out):
        _commit_staged(out)
    exports.settle(out)
    if (out / _EARLIER).is_file() and not (out / RESUME).exists():
        with files.writing(out / RESUME):
            files.rename(out / _EARLIER, out / RESUME)
    for path in (out / name for name in (*reversed(_STAGED), WEIGHTS)):
        with files.writing(path):
            staged(path).unlink(missing_ok=True)
            files.remove_temporary(staged(path))
            files.remove_temporary(path)


def set_state_aside(out: Path) -> None:
    """For a new run's state."""
    if (out / RESUME).is_file() and steps_saved(out / RESUME):
        with files.writing(out / RESUME):
            files.rename(out / RESUME, out / _EARLIER)


def withdraw(out: Path) -> None:
    """A new run that fails before it has a step or a model to show leaves the folder as it found it."""
    with suppress(ModelError, OSError):
        earlier = any(path.exists() for path in (staged(out / CONFIG), out / SCORES, out / _EARLIER))
        published = (out / WEIGHTS).exists() and not earlier
        if steps_saved(out / RESUME) == 0 and not published and not folder.is_half_replaced(out):
            (out / RESUME).unlink()
        if not (out / RESUME).exists():
            recover(out)


def stage(
    out: Path,
    config: dict[str, Any],
    *,
    splits: Mapping[str, Any] | None = None,
    context: Mapping[str, Tensor] | None = None,
    outdated: Sequence[str] = (),
) -> None:
    """Describe the model whose weights come next. The files in `outdated` go when those arrive."""
    config = {"format_version": folder.FORMAT_VERSION, **config}
    if splits is not None:
        config["splits"] = folder.checksum(splits)
        files.write_json(staged(out / SPLITS), splits)
    if context is not None:
        files.write_tensors(staged(out / CONTEXT), context, folder.description_checksum(config))
    for name in outdated if world.current().is_main else ():
        if (out / name).exists() and not staged(out / name).exists():
            files.write_bytes(staged(out / name), b"")  # An empty one stands for none.
    files.write_json(staged(out / CONFIG), {"checksum": folder.checksum(config), **config})


def amend(out: Path, changes: Mapping[str, Any]) -> None:
    """Replace entries of the description, for the weights that come next. None removes one. The backbone stays."""
    if world.current().is_main:
        old = {key: value for key, value in _next_config(out).items() if key != "checksum"}
        new = {key: value for key, value in {**old, **changes}.items() if value is not None}
        if "backbone" in old["model"]:
            new["model"] = {**new["model"], "backbone": old["model"]["backbone"]}
        if folder.checksum(new) != folder.checksum(old):
            context = _next(out / CONTEXT)  # It records its description too.
            stage(
                out, new, context=files.read_tensors(context) if context.exists() and context.stat().st_size else None
            )


def _next(path: Path) -> Path:
    return staged(path) if staged(path).exists() else path


def _next_config(out: Path) -> dict[str, Any]:
    return files.read_json(_next(out / CONFIG))


def write_weights(out: Path, weights: Mapping[str, Tensor]) -> None:
    if world.current().is_main:
        checksum = folder.description_checksum(_next_config(out))
        files.write_tensors(out / WEIGHTS, weights, checksum, renaming=exports.retiring(out))
        _commit_staged(out)


def _commit_staged(out: Path) -> None:
    with files.writing(out / RESUME):
        (out / _EARLIER).unlink(missing_ok=True)
    for path in (out / name for name in _STAGED if staged(out / name).exists()):
        with files.writing(path):
            if staged(path).stat().st_size:
                files.rename(staged(path), path)
            else:
                path.unlink(missing_ok=True)
                staged(path).unlink()
