"""Where results go. Each place is checked before the work, and no name steers a file out of its folder."""

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from foveal.errors import ConfigError

LISTINGS = ".csv", ".jsonl", ".json"
_OF_A_MODEL = "config.json", "scores.json", "splits.json", "metrics.jsonl"
_LONGEST_STEM = 180  # Bytes. A name may have 255, and gets a number, an ending and a mark while it is written.


def write(path: Path, content: bytes) -> None:
    from foveal.runs.storage.files import write_bytes  # It loads torch.

    write_bytes(path, content)


def check_file(out: str, endings: Sequence[str], inputs: Iterable[str], *, overwrite: bool) -> None:
    path = Path(out)
    if path.suffix.lower() not in endings:
        raise ConfigError(f"--out must end in {', '.join(endings[:-1])} or {endings[-1]}; got {out}.")
    if path.is_dir():
        raise ConfigError(f"{out} is a folder. Give --out a file's name.")
    if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in inputs):
        raise ConfigError(f"{out} is also an input, and would be lost. Choose another --out.")
    if path.name.lower() in _OF_A_MODEL and (path.parent / "model.safetensors").exists():
        raise ConfigError(f"{out} is a part of the model in {path.parent}. Choose another --out.")
    if os.path.lexists(path) and not overwrite:
        raise ConfigError(f"{out} already exists. Choose another --out, or pass --overwrite to replace it.")
    check_folder(path.parent)


def check_folder(folder: Path, flag: str = "--out") -> None:
    """It need not exist yet."""
    nearest = next((path for path in (folder, *folder.parents) if os.path.lexists(path)), folder)
    if not nearest.is_dir():
        raise ConfigError(f"{nearest} is not a folder, so nothing can be written in it. Choose another {flag}.")
    if not os.access(nearest, os.W_OK):
        raise ConfigError(f"Cannot write in {nearest.absolute()}. Check its permissions, or choose another {flag}.")


def stem_of(source: str) -> tuple[str, str]:
    """The names of a file's folder and of the file, as they may stand in another file's name."""
    path = Path(os.path.abspath(source))
    return _cut(path.parent.name, _LONGEST_STEM // 3), _cut(path.stem, _LONGEST_STEM * 2 // 3)


def _cut(name: str, size: int) -> str:
    """A byte that is no text has been spelt out with a backslash, which Windows would take for a folder's end."""
    return name.encode(errors="backslashreplace").replace(b"\\", b"%")[:size].decode(errors="ignore")


class Names:
    """Hands out each name in a folder once, even where the file system ignores case and the form of accents."""

    def __init__(self, folder: Path, *, keep_existing: bool = False) -> None:
        self.folder = folder
        self._taken = {_key(path.name) for path in folder.glob("*")} if keep_existing else set()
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

    Each comes with a picture. Unless the user `named` the folder, a file with no such picture is never replaced: a data
    set's own masks are often in a folder called masks too.
    """

    def __init__(self, folder: Path, inputs: Sequence[str], *, overwrite: bool, named: bool = True) -> None:
        check_folder(folder)
        self.folder, self._names, self._named = folder, Names(folder), named
        self._roots = {path for name in inputs if (path := Path(name)).is_dir()}
        self._inputs, real = {Path(os.path.realpath(name)) for name in inputs}, folder.resolve()
        for path in self._inputs:
            if real.is_relative_to(path) or real == path.parent:
                raise self._mixed_up(path)
        if not overwrite and folder.exists() and any(folder.iterdir()):
            raise ConfigError(
                f"{folder} is not an empty folder. Choose another --out, or pass --overwrite to write into it."
            )

    def take(self, source: str, *endings: str) -> list[Path]:
        path = Path(source)
        inside = (path.parent.relative_to(root).parts for root in reversed(path.parents) if root in self._roots)
        parts = next((parts for parts in inside if ".." not in parts), ())
        stem = "/".join(_cut(name, _LONGEST_STEM) for name in (*parts, path.stem))
        paths = self._names.take([stem], *endings)
        for real in (path.resolve() for path in paths if path.exists()):
            if not self._inputs.isdisjoint((real, *real.parents)):
                raise self._mixed_up(real)
        if not self._named and paths[0].exists() and not paths[-1].exists():
            raise ConfigError(f"{paths[0]} is no earlier prediction, and would be lost. Give --out another folder.")
        return paths

    def _mixed_up(self, path: Path) -> ConfigError:
        return ConfigError(
            f"The results in {self.folder} would be mixed up with the inputs in {path}. Choose another --out."
        )
