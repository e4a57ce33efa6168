"""From a stored mask to the index of each pixel's class, and back."""

import io
import os
from pathlib import Path

import numpy as np
from PIL import Image

from foveal.data.io.images.masks import (
    MAX_MASK_VALUE,
    StoredMask,
    decode_mask,
    is_blurred_binary,
    run_lengths,
    threshold,
)
from foveal.data.io.images.regions import UNLABELLED, DrawnMask
from foveal.data.layouts.masks.records import (
    GREY,
    IGNORED,
    VOC_VOID,
    Legend,
    format_value,
    other_colours,
)
from foveal.errors import ConfigError, DatasetError
from foveal.text import format_names


def load_mask(path: str | os.PathLike[str] | DrawnMask, legend: Legend) -> np.ndarray:
    """The (height, width) int16 index of each pixel's class, or `IGNORED`. It is upright, at the mask's own size."""
    source = path if isinstance(path, DrawnMask) else Path(path)
    return class_indices(decode_mask(source), legend, source)


def class_indices(stored: StoredMask, legend: Legend, path: Path | DrawnMask) -> np.ndarray:
    """Of the mask at `path`, or of a region of it."""
    values, form, palette = stored
    if legend.instances:
        values = np.array(palette)[values] if legend.coloured and palette else values
        return np.where(np.isin(values, legend.ignored) | (values < 0), IGNORED, values != 0).astype(np.int16)
    indices = dict.fromkeys(legend.ignored, IGNORED) | {value: index for index, value in enumerate(legend.values)}
    if isinstance(path, DrawnMask):
        indices[UNLABELLED] = IGNORED
    run_values, lengths = run_lengths(values)
    used = np.unique(run_values)
    found = used.tolist()
    is_binary = form == "index" and set(legend.values) == {0, 255} and not legend.coloured
    if is_binary and not indices.keys() >= set(found) and is_blurred_binary(values):
        return np.where(threshold(values), indices[255], indices[0]).astype(np.int16)

    by_colour = legend.coloured or form == "colour" or (form == "palette" and _is_reordered(found, palette, legend))
    if by_colour and form != "colour":
        found = [palette[value] if palette else value * GREY for value in found]
    if by_colour and not legend.coloured:
        indices = {VOC_VOID: IGNORED} if 255 in legend.ignored else {}
        indices |= {colour: index for index, colour in enumerate(legend.colours)}
    if unknown := [format_value(value, by_colour) for value in found if value not in indices]:
        cure = "Correct the mask, or add what is not a class to --segment.ignore."
        if by_colour and not legend.coloured:
            cure = "The classes are known by index, as are the values of --segment.ignore: save it like the others."
        known = format_names(
            format_value(value, by_colour) for value in (legend.colours if by_colour else legend.values)
        )
        raise DatasetError(f"{path} holds {format_names(unknown)}, but the classes are {known}. {cure}")
    table = np.array([indices[value] for value in found], np.int16)
    return np.repeat(table[np.searchsorted(used, run_values)], lengths).reshape(values.shape)


def _is_reordered(found: list[int], palette: tuple[int, ...], legend: Legend) -> bool:
    """Whether an index has the colour of another class, as after an editor or an optimiser has saved the file."""
    owners = dict(zip(legend.colours, legend.values, strict=True))
    return any(owners.get(palette[value], value) != value for value in found)


def tiff_values(legend: Legend) -> tuple[list[int], list[int]]:
    """The value and the colour of each class in a mask of one band, and last those of nodata.

    Classes that are known by colour are numbered in order, since a GIS wants one band, and the palette identifies them.
    """
    values = list(range(len(legend.classes)) if legend.coloured else legend.values)
    colours = list(legend.values if legend.coloured else legend.colours)
    ignored = [] if legend.coloured else sorted((x for x in legend.ignored if x >= 0), key=lambda x: (x != 255, x))
    nodata = next(x for x in (*ignored, *range(255, -1, -1), MAX_MASK_VALUE, -1) if x not in values)
    void = [x for x in (*legend.ignored * legend.coloured, VOC_VOID) if x >= 0 and x not in colours]
    return [*values, nodata], [*colours, void[0] if void else next(other_colours(colours))]


def encode_mask(indices: np.ndarray, legend: Legend) -> bytes:
    """A PNG in the form of the data's own masks, from which `load_mask` gives `indices` back."""
    if indices.ndim != 2 or not indices.size or indices.dtype.kind not in "iu":
        raise ConfigError(f"A mask holds integers of shape (height, width); got {indices.dtype} of {indices.shape}.")
    low, high = int(indices.min()), int(indices.max())
    # The least that PNG can store, but 255 where there is a choice, since other tools expect it.
    void = 255 if 255 in legend.ignored else min((value for value in legend.ignored if value >= 0), default=None)
    least = 0 if void is None else IGNORED
    if low < least or high >= len(legend.classes):
        raise ConfigError(f"This legend has indices from {least} to {len(legend.classes) - 1}; got {low} to {high}.")
    table = np.array([*legend.values, (void or 0) if low == IGNORED else 0], np.int32)  # IGNORED picks the last.
    stored = table[indices]
    if legend.coloured:
        image = Image.fromarray(np.stack([stored >> 16, stored >> 8, stored], axis=-1).astype(np.uint8))
    elif table.max() > 255:
        image = Image.fromarray(stored.astype(np.uint16))
    else:
        spare = next(other_colours(legend.colours)) if VOC_VOID in legend.colours else VOC_VOID
        colours = dict(zip(legend.values, legend.colours, strict=True))
        image = Image.fromarray(stored.astype(np.uint8))
        image.putpalette(b"".join(colours.get(value, spare).to_bytes(3) for value in range(256)))
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
