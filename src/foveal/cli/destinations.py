"""Where results go. Each place is checked before the work, and no name steers a file out of its folder.

Only an earlier result is ever replaced, so no mistake in `--out` costs an input or a label.
"""

import os
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from foveal.errors import ConfigError
from foveal.storage import provenance
from foveal.text import name_part

LISTINGS = ".csv", ".jsonl", ".json"
_OF_A_MODEL = "config.json", "scores.json", "splits.json", "metrics.jsonl"
_LABELLED_POINTS = ".ply", ".las", ".laz", ".pcd", ".xyz", ".pts", ".seg", ".labels", ".npy", ".npz"


def _write(path: Path, content: bytes | Path) -> None:
    from foveal.storage.files import copy_file, write_bytes  # It loads torch.

    write_bytes(path, content) if isinstance(content, bytes) else copy_file(path, content)


def write_listing(path: Path, content: bytes) -> None:
    """The receipt comes first and covers both versions, so that a kill leaves a file that it knows."""
    require_replaceable(path)  # Again, since the work may have taken hours.
    _write(provenance.receipt_of(path), provenance.receipt(content, *[path] * path.exists()))
    _write(path, content)


def fill_listing(path: Path, fill: Callable[[Path], int]) -> int:
    """Likewise, for one that is too large to hold."""
    from foveal.storage.files import replacing

    with replacing(path) as partial:
        count = fill(partial)
        require_replaceable(path)
        _write(provenance.receipt_of(path), provenance.receipt(partial, *[path] * path.exists()))
    return count


def write_receipt(path: Path) -> None:
    """For a result that is written already."""
    _write(provenance.receipt_of(path), provenance.receipt(path))


def write_picture(path: Path, content: bytes) -> None:
    _write(path, provenance.signed(content))


def write_with_preview(path: Path, content: bytes | Path, preview: Path, picture: bytes) -> None:
    """In this order, a kill never leaves a file without the preview that vouches for it."""
    path.unlink(missing_ok=True)
    _write(preview, provenance.signed(picture, content))
    _write(path, content)


def require_replaceable(path: Path, flag: str = "--out") -> None:
    if not provenance.is_replaceable(path):
        raise ConfigError(
            f"{path} is not an earlier result of foveal's, or has been changed or trained on since, and would "
            f"be lost. Choose another {flag}."
        )


def is_among(path: Path, inputs: Iterable[str | os.PathLike[str]]) -> bool:
    return path.exists() and any(os.path.exists(source) and path.samefile(source) for source in inputs)


def check_file(out: str, endings: Sequence[str], inputs: Iterable[str]) -> None:
    path = Path(out)
    if path.suffix.lower() not in endings:
        raise ConfigError(f"--out must end in {', '.join(endings[:-1])} or {endings[-1]}; got {out}.")
    if path.is_dir():
        raise ConfigError(f"{out} is a folder. Give --out a file's name.")
    if is_among(path, inputs):
        raise ConfigError(f"{out} is also an input, and would be lost. Choose another --out.")
    if path.name.lower() in _OF_A_MODEL and (path.parent / "model.safetensors").exists():
        raise ConfigError(f"{out} is a part of the model in {path.parent}. Choose another --out.")
    require_replaceable(path)
    check_folder(path.parent)


def require_new(out: str, *, overwrite: bool) -> None:
    """The last check, so that its advice is sure to work."""
    if os.path.lexists(out) and not overwrite:
        raise ConfigError(f"{out} already exists. Choose another --out, or pass --overwrite to replace it.")


def check_folder(folder: Path, flag: str = "--out") -> None:
    """It need not exist yet."""
    nearest = next((path for path in (folder, *folder.parents) if os.path.lexists(path)), folder)
    if not nearest.is_dir():
        raise ConfigError(f"{nearest} is not a folder, so nothing can be written in it. Choose another {flag}.")
    if not os.access(nearest, os.W_OK):
        raise ConfigError(f"Cannot write in {nearest.absolute()}. Check its permissions, or choose another {flag}.")


class Names:
    """Hands out each name in a folder once, even where the file system ignores case and the form of accents."""

    def __init__(self, folder: Path, *, keep: Callable[[Path], bool] | None = None) -> None:
        """`keep` says which of the files there hold on to their names."""
        self.folder = folder
        self._taken = {_key(path.name) for path in folder.glob("*") if keep(path)} if keep else set()
        self._numbers: dict[str, Iterator[int]] = {}

    def take(self, stems: Sequence[str], *endings: str) -> list[Path]:
        """With the first of `stems` that is free for every ending, or else the last and a number."""
        numbered = (f"{stems[-1]}-{number}" for number in self._numbers.setdefault(_key(stems[-1]), count(2)))
        free = (x for x in chain(stems, numbered) if self._taken.isdisjoint(_key(x + end) for end in endings))
        stem = next(free)
        self._taken.update(_key(stem + end) for end in endings)
        return [self.folder / (stem + end) for end in endings]


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class Mirror:
    """Where an input's masks or images go: under its own name, and its place in the folder that was given.

    Results never go among other images or labelled points, where they would replace ground truth or pass for it.
    """

    def __init__(
        self,
        folder: Path,
        inputs: Sequence[str],
        *,
        overwrite: bool,
        is_truth: Callable[[Path], bool] = lambda _: False,
    ) -> None:
        """`is_truth` knows the earlier results that have been trained on since."""
        check_folder(folder)
        self.folder, self._names, self._is_truth = folder, Names(folder), is_truth
        self._roots = {path for name in inputs if (path := Path(name)).is_dir()}
        self._inputs, real = {Path(os.path.realpath(name)) for name in inputs}, folder.resolve()
        for path in self._inputs:
            if real.is_relative_to(path) or real == path.parent:
                raise self._mixed_up(path)
        if foreign := next(self._foreign(folder, self._roots), None):
            raise ConfigError(
                f"{foreign} is not an earlier result of foveal's, or has been changed or trained on since. It would "
                "be lost, or mixed up with predictions. Choose another --out."
            )
        if not overwrite and folder.exists() and any(folder.iterdir()):
            raise ConfigError(
                f"{folder} is not an empty folder. Choose another --out, or pass --overwrite to write into it."
            )

    def take(self, source: str, *endings: str) -> list[Path]:
        path = Path(source)
        inside = (path.parent.relative_to(root).parts for root in reversed(path.parents) if root in self._roots)
        parts = next((parts for parts in inside if ".." not in parts), ())
        stem = "/".join(map(name_part, (*parts, path.stem)))
        paths = self._names.take([stem], *endings)
        for real in (path.resolve() for path in paths if path.exists()):
            if not self._inputs.isdisjoint((real, *real.parents)):
                raise self._mixed_up(real)
        for path in paths:
            require_replaceable(path)
        return paths

    def _foreign(self, folder: Path, mirrored: Iterable[Path]) -> Iterator[Path]:
        """In this folder, and in those below it that results can go to."""
        from foveal.data.io.files import is_hidden, is_image_name

        for path in sorted(folder.glob("*")):
            if is_hidden(path.name):
                continue
            if path.is_dir():
                if below := [inside for root in mirrored if (inside := root / path.name).is_dir()]:
                    yield from self._foreign(path, below)
            elif is_image_name(path.name) or path.suffix.lower() in _LABELLED_POINTS:
                yield from [path] * (not provenance.is_replaceable(path) or self._is_truth(path))

    def _mixed_up(self, path: Path) -> ConfigError:
        return ConfigError(
            f"The results in {self.folder} would be mixed up with the inputs in {path}. Choose another --out."
        )
