"""The IDX files of MNIST, Fashion-MNIST and EMNIST, gzipped or not."""

import gzip
import hashlib
import math
import re
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np

from foveal.data.dataset import Dataset, Record
from foveal.data.io.files import is_hidden
from foveal.data.io.images.decoding import MAX_PIXELS
from foveal.data.io.images.inspection import ImageStats
from foveal.errors import DatasetError
from foveal.text import format_names, printable

MAX_BYTES = 2 * 2**30
MAX_IMAGES = 5_000_000  # EMNIST's largest set has 700,000.

_NAME = re.compile(r"(?P<set>.*?)[-_]?(?P<split>train|test|t10k)-images[-.]idx3-ubyte(\.gz)?", re.IGNORECASE)
_PAPERS_SET = "emnist-balanced"
_PLACES = "", "gzip", "raw"  # As NIST's archive and torchvision leave them.


def idx_sets(source: Path) -> dict[str, dict[str, Path]]:
    """The files of images, by their set and split. A file stands for its own set."""
    if source.is_file():
        own = _NAME.fullmatch(source.name)
        return {name: x for name, x in _sets_in(source.parent).items() if name == own["set"].lower()} if own else {}
    return next(filter(None, (_sets_in(source / place) for place in _PLACES)), {})


def _sets_in(folder: Path) -> dict[str, dict[str, Path]]:
    sets: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in sorted(folder.glob("*ubyte*")):
        if (found := _NAME.fullmatch(path.name)) and path.is_file() and not is_hidden(path.name):
            sets[found["set"].lower()].setdefault("train" if found["split"].lower() == "train" else "test", path)
    return sets


def read_idx(source: Path, sets: dict[str, dict[str, Path]]) -> Dataset:
    if len(sets) > 1 and _PAPERS_SET not in sets:
        raise DatasetError(f"{source} holds the sets {format_names(sets)}. Give the file of one set's images.")
    name = _PAPERS_SET if len(sets) > 1 else next(iter(sets))
    notes = [f"Read {name}, of {len(sets)} sets. For another, give the file of its images."] * (len(sets) > 1)
    splits = {}
    for split, path in sorted(sets[name].items(), reverse=True):
        images = _array(path, axes=3)
        if name.startswith("emnist"):  # It stores each image column by column.
            images = np.ascontiguousarray(images.transpose(0, 2, 1))
        digests = [hashlib.sha256(image.data).hexdigest()[:16] for image in images]
        splits[split] = [
            Record(image, label, digest=digest, stats=ImageStats(image.shape[0], image.shape[1], True, digest))
            for image, label, digest in zip(images, _labels(path, len(images)), digests, strict=True)
        ]
    return Dataset(source, f"IDX files of {name}" if name else "IDX files", splits, notes)


def _labels(images: Path, count: int) -> list[str]:
    name = re.sub(r"images([-.])idx3-ubyte(\.gz)?$", r"labels\1idx1-ubyte", images.name)
    path = next((path for end in ("", ".gz") if (path := images.with_name(name + end)).is_file()), images)
    if path == images:
        return [""] * count
    if len(labels := _array(path, axes=1)) != count:
        raise DatasetError(
            f"{path} has {len(labels):,} labels for the {count:,} images of {images.name}. Fetch both again."
        )
    return list(map(str, labels.tolist()))


def _array(path: Path, *, axes: int) -> np.ndarray:
    """The contents decide whether it is gzipped, since browsers unpack a file and keep its name."""
    try:
        with open(path, "rb") as raw, gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw as file:
            header = file.read(4 + 4 * axes)
            if len(header) < 4 + 4 * axes or header[:4] != bytes([0, 0, 8, axes]):
                raise ValueError(f"it is not an IDX file of {'images' if axes > 1 else 'labels'}")
            shape = np.frombuffer(header, ">u4", offset=4).tolist()
            if not 0 < (size := math.prod(shape)) <= MAX_BYTES or shape[0] > MAX_IMAGES or size / shape[0] > MAX_PIXELS:
                raise ValueError(
                    f"it says that it holds {' × '.join(map(str, shape))} bytes, which is none, or over the limit of "
                    f"{MAX_BYTES >> 30} GiB, {MAX_IMAGES:,} images or {MAX_PIXELS:,} pixels in one"
                )
            if len(content := file.read(size + 1)) != size:
                raise ValueError(f"it is {'shorter' if len(content) < size else 'longer'} than it says")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DatasetError(f"Cannot read {printable(path)}: {cause}. Fetch it again.") from error
    return np.frombuffer(content, np.uint8).reshape(shape)
