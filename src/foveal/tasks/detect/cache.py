"""A frozen backbone's features on disk, named by the pixels that made them, so that no image is encoded twice."""

import hashlib
import math
import os
import shutil
import time
import uuid
import warnings
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from foveal.errors import ConfigError
from foveal.models.detector.backbones import DetectorBackbone

DEFAULT_GB = 20.0
_LEFT_FREE = 2**30  # Of the disk, so that the cache never takes the room of a run's own files.
_SCANS = 16  # Of the folder, in filling the cache once. Between them, what other processes write goes unseen.
_CLOCK_SLACK = 2  # Seconds, to which some file systems round.


def default_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.join("~", ".cache")
    return Path(os.path.expanduser(os.environ.get("FOVEAL_CACHE") or os.path.join(home, "foveal")))


def _limit() -> float:
    given = os.environ.get("FOVEAL_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return float(given) * 2**30
    raise ConfigError(f"FOVEAL_CACHE_GB must be a number of gigabytes, from 0; got {given!r}.")


class FeatureCache:
    """In float16. A file that is damaged or gone is made again, so the folder can be deleted at any time.

    Past its limit, the files that have been unused for longest are removed, but none that this run has used: a run
    that evicted its own would find none in its next epoch. When nothing more can be written, it goes on without.
    """

    def __init__(self, backbone: DetectorBackbone, memory_gb: float = 2.0) -> None:
        self.backbone, self.folder = backbone, default_folder() / "cells" / backbone.cache_key()
        self.room, self._writable = memory_gb * 2**30, True
        self._held: dict[str, Tensor] = {}
        self._latest: dict[str, Tensor] = {}
        self._limit, self._credit, self._began = _limit(), 0.0, time.time() - _CLOCK_SLACK

    @torch.no_grad()
    def add(self, images: Sequence[Tensor], sides: Sequence[int]) -> list[str]:
        """Encode those that are new. The names that come back are for `get`, which has them until the next `add`."""
        names = [
            hashlib.sha256(f"{x.shape!r}{side or ''}".encode() + x.numpy().tobytes()).hexdigest()[:32]
            for x, side in zip(images, sides, strict=True)
        ]
        self._latest = {name: features for name in names if (features := self.get(name)) is not None}
        new = {name: index for index, name in enumerate(names) if name not in self._latest}
        encoded = self.backbone([images[index] for index in new.values()], [sides[index] for index in new.values()])
        for name, features in zip(new, encoded, strict=True):
            self._latest[name] = self._hold(name, features.clamp(-6e4, 6e4).to("cpu", torch.float16).contiguous())
            self._write(name, self._latest[name])
        return names

    def get(self, name: str) -> Tensor | None:
        features = self._held.get(name, self._latest.get(name))
        return self._read(name) if features is None else features

    @property
    def full(self) -> bool:
        """Whether features like the latest could be kept neither on disk nor in memory."""
        return not self._writable and any(features.nbytes > self.room for features in self._latest.values())

    def _hold(self, name: str, features: Tensor) -> Tensor:
        if features.nbytes <= self.room:
            self._held[name], self.room = features, self.room - features.nbytes
        return features

    def _path(self, name: str) -> Path:
        return self.folder / name[:2] / f"{name}.safetensors"

    def _read(self, name: str) -> Tensor | None:
        path = self._path(name)
        try:
            saved = safetensors.torch.load(path.read_bytes())
            if saved["cells"].dtype != torch.float16 or saved["checksum"].tolist() != _checksum(name, saved["cells"]):
                return None
        except (OSError, KeyError, safetensors.SafetensorError):
            return None
        with suppress(OSError):
            os.utime(path)
        return self._hold(name, saved["cells"])

    def _write(self, name: str, features: Tensor) -> None:
        if not self._writable:
            return
        content = safetensors.torch.save({"cells": features, "checksum": torch.tensor(_checksum(name, features))})
        path = self._path(name)
        aside = path.with_suffix(f".{uuid.uuid4().hex}.partial")  # Several runs, on several machines, may share it.
        try:
            if path.parts[0].startswith("~"):
                raise OSError(0, "there is no home folder")
            path.parent.mkdir(parents=True, exist_ok=True)
            if self._credit < len(content):
                self._credit = self._make_room(len(content))
            self._credit -= len(content)
            aside.write_bytes(content)
            with suppress(PermissionError, FileNotFoundError):  # On Windows a reader has it open; or it was pruned.
                os.replace(aside, path)
        except OSError as error:
            self._writable = False
            warnings.warn(
                f"No more of the backbone's features can be kept in {self.folder}: {error.strerror}. They are "
                "computed again when needed, which is slower. FOVEAL_CACHE names another folder.",
                stacklevel=2,
            )
        finally:
            with suppress(OSError):
                aside.unlink()

    def _make_room(self, needed: int) -> float:
        """How many bytes may be written before the next scan of the folder."""
        entries, step = [], max(needed, self._limit / _SCANS)
        for path in self.folder.parent.glob(f"{'?' * 16}/??/{'?' * 32}.*"):  # Of every backbone.
            with suppress(OSError):
                found = path.lstat()
                entries.append((found.st_mtime, found.st_size, path))
        room = self._limit - sum(size for _, size, _ in entries)
        for used, size, path in sorted(entries):
            if room >= step or used >= self._began:
                break
            with suppress(OSError):
                path.unlink(missing_ok=True)
                room += size
        if room < needed:
            raise OSError(0, f"it has reached its limit of {self._limit / 2**30:g} GB, which FOVEAL_CACHE_GB raises")
        if (free := shutil.disk_usage(self.folder).free - _LEFT_FREE) < needed:
            raise OSError(0, "its disk is nearly full")
        return min(room, step, free)


def _checksum(name: str, features: Tensor) -> int:
    return zlib.crc32(features.numpy().data, zlib.crc32(f"{name}{tuple(features.shape)}".encode()))
