"""The ways in which people arrange their files. A layout knows nothing of models or tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foveal.data.dataset import Dataset
from foveal.data.job import Job


@dataclass(frozen=True)
class Layout:
    """
    Args:
        holds: In words, such as "boxes".
        detect: Whether a path has this layout, by a quick check. None for what is read when nothing else fits.
        read: Lists the records of `job.path`, without decoding more than it must.
        modality: Of the inputs.
        task: What the annotations are for. None if only reading them shows it.
        tentative: Whether `detect` gives only a hint, which is weighed with the settings and the other layouts.
        select: For a stream, which is too large to list: the records that an `Evaluation` asks for.
    """

    holds: str
    detect: Callable[[Path], Any] | None
    read: Callable[[Job], Dataset]
    modality: str = "images"
    task: str | None = "classify"
    tentative: bool = False
    select: Callable[..., Dataset] | None = None
