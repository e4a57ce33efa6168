"""The images that `predict` and `find` are given."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from foveal.data.io.images.decoding import ImageSource, find_images
from foveal.data.layouts.shards import is_shards
from foveal.errors import DatasetError
from foveal.text import printable

Inputs = ImageSource | Iterable[ImageSource]
Named = tuple[Any, ImageSource]  # A file goes by its path, and anything else by its place in the inputs.


def expand(inputs: Inputs) -> Iterable[Named]:
    """Each image with its name. A folder stands for the images in it, and a 4-dimensional array for a batch.

    An iterator or a data set is drawn from only as its images are needed. Anything else gives a list, checked whole.
    """
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):
        raise DatasetError(f"Give images, their paths or a list of them, not a {type(inputs).__name__}.")
    pixels = isinstance(inputs, np.ndarray) and inputs.ndim < 4 and (inputs.dtype.kind not in "OU" or not inputs.ndim)
    single = isinstance(inputs, str | bytes | os.PathLike | Image.Image | Tensor) or not isinstance(inputs, Iterable)
    items: Any = [inputs] if single or pixels else inputs
    named = (pair for index, item in enumerate(items) for pair in _named(index, item))
    return list(named) if isinstance(items, list | tuple | set | np.ndarray) else named


def _named(index: int, item: Any) -> list[Named]:
    if isinstance(item, Tensor):
        raise DatasetError(
            "Give files, Pillow images or NumPy arrays. Only a classifier's predictor.model takes tensors."
        )
    if not isinstance(item, str | os.PathLike):
        return [(index, item)]
    if not os.path.lexists(os.path.expanduser(item)):  # Named at the end, with the unreadable ones.
        return [(printable(item), item)]
    if is_shards(item):
        raise DatasetError(f"{printable(item)} holds shards. Give images, or score the shards with `foveal eval`.")
    if Path(item).suffix.lower() in (".csv", ".tsv", ".txt"):
        raise DatasetError(f"{printable(item)} is a list. Give images or their folder, or score it with `foveal eval`.")
    if found := find_images(Path(item).expanduser()):
        return [(printable(path), path) for path in found]
    raise DatasetError(f"{printable(item)} has no images. Give image files, or a folder that holds some.")
