"""Decode every image once before training, to name the unreadable ones and to learn about the rest."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from foveal.data.dataset import Dataset, Record
from foveal.data.io.images.decoding import unreadable_error
from foveal.data.io.images.inspection import ImageStats, examine_all
from foveal.data.job import Job
from foveal.errors import DatasetError
from foveal.parallel import world
from foveal.text import counted, format_names

_AT_ONCE = 1024


def inspect_images(data: Dataset, job: Job) -> Dataset:
    """One error names every unreadable file, unless those are to be skipped."""
    if not (paths := list(dict.fromkeys(record.input for record in data.records if not record.digest))):
        return data
    stats, unreadable, notes = {}, {}, []
    # Threads can undo one another's warning filters, so this one outlasts them all.
    with warnings.catch_warnings(), job.console.counting("Checking images", len(paths)) as advance:
        warnings.filterwarnings("ignore", module=r"PIL\.")
        for path, result in _examine_together(paths):
            if isinstance(result, str):
                unreadable[path] = result
            else:
                stats[path] = result
            advance()
    if unreadable and not (job.config.skip_unreadable and stats):
        raise unreadable_error(unreadable, len(stats), data.layout)

    def inspected(record: Record) -> Record | None:
        own = stats.get(record.input)
        return record._replace(digest=own.digest, stats=own) if own else None

    readable = data.mapped(inspected)
    if unreadable:
        notes.append(f"Skipped {counted(len(unreadable), 'unreadable image')}: {format_names(unreadable, 3)}.")
        if lost := sorted(set(data.classes) - set(readable.classes)):
            notes.append(f"No readable image is left of: {format_names(lost)}.")
    return replace(readable.noting(*notes), skipped=data.skipped + len(unreadable))


def _examine_together(paths: list[Path]) -> Iterator[tuple[Path, ImageStats | str]]:
    """Each of a run's processes decodes a part."""
    if (everyone := world.current()).size == 1:
        yield from examine_all(paths)
        return
    if len(set(counts := everyone.all_gather(len(paths)))) > 1:
        raise DatasetError(f"The processes find {min(counts):,} to {max(counts):,} images. Give each the same data.")
    for start in range(0, len(paths), _AT_ONCE * everyone.size):
        batch = paths[start : start + _AT_ONCE * everyone.size]
        found = (result for _, result in examine_all(batch[everyone.part(len(batch))]))
        own = [x if isinstance(x, str) else x._asdict() | {"thumbnail": x.thumbnail.hex()} for x in found]
        for path, x in zip(batch, chain(*everyone.all_gather(own)), strict=True):
            yield path, x if isinstance(x, str) else ImageStats(**x | {"thumbnail": bytes.fromhex(x["thumbnail"])})
