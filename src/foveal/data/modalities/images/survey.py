"""Decode every image once before training, to name the unreadable ones and to learn about the rest."""

import hashlib
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from foveal.data.io.images.decoding import UnreadableImage, decode_file, unreadable_error
from foveal.data.io.images.members import Member
from foveal.data.labelled import LabelledImages, in_split_order
from foveal.errors import DatasetError
from foveal.parallel import world
from foveal.text import counted, format_names

THUMBNAIL_SIDE = 16
_DRAFT_SIZE = (128, 128)
_THREADED_BYTES = 16_000  # Smaller files spend their time in Python, where threads only fight over the lock.
_ALONE_BYTES = 32 * 2**20  # A larger one may take a gigabyte to decode, so only one is in hand at a time.
_BATCH = 256


class ImageFacts(NamedTuple):
    height: int
    width: int
    grey: bool
    digest: str
    """16 hex characters from the size and the decoded pixels. A large JPEG's are those of its reduced decoding."""
    thumbnail: bytes = b""
    """`THUMBNAIL_SIDE` squared pixels: one byte each if grey, or else three."""
    scale: str | None = None
    """How pixels of more than 8 bits were read, such as "12-bit"."""


@dataclass(frozen=True)
class Survey:
    data: LabelledImages
    """The readable samples."""
    facts: dict[Path, ImageFacts]
    unreadable: dict[Path, str]
    """The cause for each file."""


def survey(data: LabelledImages, *, skip_unreadable: bool = False, advance: Callable[[], None] | None = None) -> Survey:
    """Decode each file, calling `advance` once per sample. One error names every unreadable file, unless skipped."""
    uses = Counter(sample.path for samples in data.splits.values() for sample in samples)
    facts, unreadable = {}, {}
    # Threads can undo one another's warning filters, so this one outlasts them all.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        for path, result in _examine_together(list(uses)):
            if isinstance(result, str):
                unreadable[path] = result
            else:
                facts[path] = result
            if advance:
                for _ in range(uses[path]):
                    advance()

    notes = list(data.notes)
    if unreadable and not (skip_unreadable and facts):
        raise unreadable_error(unreadable, len(facts), data.layout)
    splits = in_split_order({name: [s for s in samples if s.path in facts] for name, samples in data.splits.items()})
    if unreadable:
        notes.append(f"Skipped {counted(len(unreadable), 'unreadable image')}: {format_names(unreadable, 3)}.")
        if lost := sorted(set(data.classes) - set(replace(data, splits=splits).classes)):
            notes.append(f"No readable image is left of: {format_names(lost)}.")
    if len(scales := Counter(fact.scale for fact in facts.values() if fact.scale)) > 1:
        notes.append(
            "Images of more than 8 bits were read on different scales "
            f"({format_names(f'{n:,} {s}' for s, n in scales.items())}"
            "), so their brightness is not comparable. If that matters, convert them to 8 bits on one scale."
        )
    return Survey(replace(data, splits=splits, notes=notes), facts, unreadable)


def _examine_together(paths: list[Path]) -> Iterator[tuple[Path, ImageFacts | str]]:
    """Each of a run's processes decodes a share."""
    if (everyone := world.current()).size == 1:
        yield from examine_all(paths)
        return
    if len(set(counts := everyone.all_gather(len(paths)))) > 1:
        raise DatasetError(f"The processes find {min(counts):,} to {max(counts):,} images. Give each the same data.")
    for start in range(0, len(paths), 4 * _BATCH * everyone.size):
        batch = paths[start : start + 4 * _BATCH * everyone.size]
        found = (result for _, result in examine_all(batch[everyone.part(len(batch))]))
        own = [x if isinstance(x, str) else x._asdict() | {"thumbnail": x.thumbnail.hex()} for x in found]
        for path, x in zip(batch, chain(*everyone.all_gather(own)), strict=True):
            yield path, x if isinstance(x, str) else ImageFacts(**x | {"thumbnail": bytes.fromhex(x["thumbnail"])})


def examine_all(paths: list[Path]) -> Iterator[tuple[Path, ImageFacts | str]]:
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        for start in range(0, len(paths), _BATCH):
            batch = paths[start : start + _BATCH]
            started = {
                path: pool.submit(_examine, path) for path in batch if _THREADED_BYTES < _size(path) <= _ALONE_BYTES
            }
            for path in batch:
                yield path, started[path].result() if path in started else _examine(path)
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the rest of the batch.


def _size(path: Path | Member) -> int:
    try:
        return len(path.read()) if isinstance(path, Member) else os.path.getsize(path)
    except (OSError, ValueError):
        return 0


def _examine(path: Path) -> ImageFacts | str:
    """The file's facts, or why it cannot be read."""
    try:
        image, height, width, scale = decode_file(path, at_least=_DRAFT_SIZE)
    except UnreadableImage as error:
        return error.cause
    pixels = image.tobytes()
    if image.mode == "RGB" and (red := pixels[0::3]) == pixels[1::3] and red == pixels[2::3]:
        image, pixels = image.getchannel(0), red  # The same picture, whether stored as grey or as RGB.
    digest = hashlib.sha256(f"{height} {width} {image.mode} ".encode())
    digest.update(pixels)
    thumbnail = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    return ImageFacts(height, width, image.mode == "L", digest.hexdigest()[:16], thumbnail.tobytes(), scale)
