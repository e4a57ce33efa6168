"""A frozen backbone's cells on disk, named by the pixels that made them, so that no image is encoded twice."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from foveal.errors import ConfigError
from foveal.models.finder.backbones import Eye


def default_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("FOVEAL_CACHE") or Path(home, "foveal")).expanduser()


class CellCache:
    """In float16. A file that is damaged or gone is made again, so the folder can be deleted at any time."""

    def __init__(self, eye: Eye, memory_gb: float = 2.0) -> None:
        self.eye, self.folder = eye, default_folder() / "cells" / eye.fingerprint()
        self.room, self.encoded = memory_gb * 2**30, 0
        self._held: dict[str, Tensor] = {}

    @torch.no_grad()
    def add(self, images: Sequence[Tensor], canvases: Sequence[int]) -> list[str]:
        """Encode those that are new. The names that come back are for `get`."""
        names = [
            hashlib.sha256(f"{x.shape!r}{canvas or ''}".encode() + x.numpy().tobytes()).hexdigest()[:32]
            for x, canvas in zip(images, canvases, strict=True)
        ]
        new = {name: place for place, name in enumerate(names) if self.get(name) is None}
        encoded = self.eye([images[place] for place in new.values()], [canvases[place] for place in new.values()])
        for name, cells in zip(new, encoded, strict=True):
            cells = cells.clamp(-6e4, 6e4).to("cpu", torch.float16).contiguous()
            self._write(name, cells)
            self._hold(name, cells)
        self.encoded += len(new)
        return names

    def get(self, name: str) -> Tensor | None:
        if name not in self._held:
            with suppress(OSError, KeyError, safetensors.SafetensorError):
                return self._hold(name, safetensors.torch.load(self._path(name).read_bytes())["cells"])
        return self._held.get(name)

    def _hold(self, name: str, cells: Tensor) -> Tensor:
        if cells.nbytes <= self.room:
            self._held[name], self.room = cells, self.room - cells.nbytes
        return cells

    def _path(self, name: str) -> Path:
        return self.folder / name[:2] / f"{name}.safetensors"

    def _write(self, name: str, cells: Tensor) -> None:
        path = self._path(name)
        aside = path.with_suffix(f".{os.getpid()}.partial")  # Several runs may share the folder.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            aside.write_bytes(safetensors.torch.save({"cells": cells}))
            os.replace(aside, path)
        except OSError as error:
            with suppress(OSError):
                aside.unlink()
            raise ConfigError(
                f"Cannot keep the backbone's features in {self.folder}: {error.strerror}. Make room there, or set "
                "FOVEAL_CACHE to another folder."
            ) from error
