"""Decode a mask into the values that it stores, with no scaling and no blending."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from foveal.data.io.images.decoding import MAX_PIXELS, identify, open_file, orientation_of, reading
from foveal.data.io.images.regions import DrawnMask
from foveal.errors import DatasetError

MAX_MASK_VALUE = 65535

_JPEG_TINT = 24  # The most by which compression pulls the channels of a grey pixel apart.
DARK, LIGHT = 32, 224  # Compression leaves black below the first, and white from the second up.

_WIDEST_EDGE = 4


class StoredMask(NamedTuple):
    values: np.ndarray
    """(height, width) integers, upright."""
    form: Literal["index", "palette", "colour", "jpeg"]
    """Colours are 0xRRGGBB. A JPEG's values are 0 and 255."""
    palette: tuple[int, ...] = ()


def decode_mask(path: Path | DrawnMask) -> StoredMask:
    if isinstance(path, DrawnMask):
        return StoredMask(path.draw(), path.form, path.palette)
    with reading(path), open_file(path) as file:
        if path.suffix.lower() == ".npy":
            return from_array(_load_array(path))
        return _from_image(identify(file, path.name.lower()))


def run_lengths(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and length of each run of equal pixels. A mask has far fewer runs than pixels."""
    flat = values.ravel()
    starts = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    return flat[starts].astype(np.int32), np.diff(starts, append=flat.size)


def _from_image(image: Image.Image) -> StoredMask:
    is_jpeg, packing = image.format == "JPEG", getattr(image, "tile", None)
    if not is_jpeg and getattr(image, "n_frames", 1) > 1:
        raise DatasetError("it has several pages or frames. Save one mask for each image.")
    if packing and len(image.getbands()) > 1 and ";16" in str(packing[0][3]):  # Pillow keeps only the high byte.
        raise DatasetError("it has several channels of 16 bits. Save it with one channel, or with 8 bits.")
    if packing and image.format == "PPM" and image.mode != "1" and packing[0][0] != "raw":
        top = packing[0][3][-1]
        if top not in (255, MAX_MASK_VALUE):  # Pillow would stretch the values to fill their bits.
            raise DatasetError(f"its values run up to a stated {top}, not 255. Save it as PNG.")
    image.load()
    if orientation_of(image) != 1:
        image = ImageOps.exif_transpose(image)
    if is_jpeg:
        return _from_jpeg(image)
    if image.mode in ("P", "PA"):
        return _from_palette(image)
    if image.mode == "1":
        image = image.convert("L")
    elif image.mode in ("LA", "RGBA"):
        return from_array(_without_alpha(np.asarray(image)))
    elif len(image.getbands()) > 1 and image.mode != "RGB":
        image = image.convert("RGB")
    return from_array(np.asarray(image))


def _from_jpeg(image: Image.Image) -> StoredMask:
    tinted = image.mode != "L" and np.ptp(np.asarray(image.convert("RGB")), axis=2).max() > _JPEG_TINT
    grey = np.asarray(image.convert("L"))
    if tinted or 0 < grey.max() < 128 or not is_two_toned(grey):
        raise DatasetError(
            "it is a JPEG that is not plain black and white, and JPEG blurs classes into one another. "
            "Export the masks again as PNG, from the tool that made them."
        )
    return StoredMask(threshold(grey), "jpeg")


def _from_palette(image: Image.Image) -> StoredMask:
    indices = np.asarray(image.getchannel(0) if image.mode == "PA" else image)
    return from_indices(indices, np.array(image.getpalette() or [], np.uint8).reshape(-1, 3))


def from_indices(indices: np.ndarray, channels: np.ndarray) -> StoredMask:
    """`channels` has the red, green and blue of each index."""
    # A ramp of greys says nothing, and nor does a palette that is too short for its pixels.
    if indices.max() >= len(channels) or (channels == np.arange(len(channels))[:, None]).all():
        return StoredMask(indices, "index")
    return StoredMask(indices, "palette", tuple(_packed(channels).tolist()))


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    """What is transparent is 0, whatever colour lies hidden there."""
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() > 0:
        return colour
    if (colour == colour[0, 0]).all() and not alpha.any():
        return alpha
    if not alpha.any():  # Some writers leave an unused alpha channel at zero.
        return colour
    shown = colour[alpha[..., 0] > 0]
    # Paint that is all black or all white marks its pixels by opacity alone.
    return alpha if shown.max() == 0 or shown.min() == 255 else np.where(alpha > 0, colour, 0)


def _load_array(path: Path) -> np.ndarray:
    try:
        mapped = np.lib.format.open_memmap(path, mode="r")  # It refuses pickles, and reads no pixel yet.
    except ValueError as error:
        raise DatasetError(f"it is not a whole NumPy array of numbers ({error}). Save it with numpy.save.") from error
    if mapped.size > MAX_PIXELS:
        raise DatasetError(f"it is over the limit of {MAX_PIXELS:,} values. Shrink it, or cut it into tiles.")
    array = np.array(mapped[0] if mapped.ndim == 3 and len(mapped) == 1 else mapped)
    return array.astype(np.uint8) if array.dtype.kind == "b" else array


def from_array(array: np.ndarray) -> StoredMask:
    if array.ndim == 3 and array.shape[2] in (1, 3) and array.size:
        if all(np.array_equal(array[..., 0], array[..., channel]) for channel in range(1, array.shape[2])):
            array = array[..., 0]
        elif array.dtype == np.uint8:
            return StoredMask(_packed(array), "colour")
    if array.ndim != 2 or not array.size or array.dtype.kind not in "uif":
        raise DatasetError(
            f"it holds {array.dtype} of shape {array.shape}. Save whole numbers of shape (height, width), "
            "taking the argmax if there is a channel for each class."
        )
    if array.dtype == np.uint8:
        return StoredMask(array, "index")
    if array.dtype.kind == "f" and not (array == np.rint(array)).all():
        raise DatasetError("it holds fractions or NaN. Save the number of each pixel's class.")
    if max(-float(array.min()), float(array.max())) > MAX_MASK_VALUE:
        raise DatasetError(f"it holds values beyond the limit of {MAX_MASK_VALUE:,}. Number the classes from 0.")
    return StoredMask(array.astype(np.int32), "index")


def _packed(channels: np.ndarray) -> np.ndarray:
    packed = channels[..., 0].astype(np.int32)
    for channel in (1, 2):
        packed <<= 8
        packed |= channels[..., channel]
    return packed


def is_two_toned(grey: np.ndarray) -> bool:
    """Whether the middle greys occur only in thin bands, between black and white."""
    middle = (grey >= DARK) & (grey < LIGHT)
    if grey.min() < 0 or grey.max() > 255 or 3 * np.count_nonzero(middle) > middle.size:
        return False
    for _ in range(_WIDEST_EDGE):
        middle = middle[1:, 1:] & middle[:-1, 1:] & middle[1:, :-1] & middle[:-1, :-1]
    return not middle.any()


def is_blurred_binary(grey: np.ndarray) -> bool:
    """Small values alone prove nothing: 0, 1, 2 and 255 are three classes and a void."""
    return bool(((grey >= DARK) & (grey < 255)).any()) and is_two_toned(grey)


def threshold(grey: np.ndarray) -> np.ndarray:
    return (grey >= 128).astype(np.uint8) * np.uint8(255)


def solid_values(values: np.ndarray) -> set[int]:
    """Those that fill a square of 3×3 somewhere, as a blend along an edge does not."""
    across = (values[:, :-2] == values[:, 1:-1]) & (values[:, 1:-1] == values[:, 2:])
    centre = values[1:-1, 1:-1]
    solid = across[:-2] & across[1:-1] & across[2:] & (values[:-2, 1:-1] == centre) & (values[2:, 1:-1] == centre)
    solid[:, 1:] &= ~solid[:, :-1]  # The first of each run is enough.
    return set(np.unique(centre[solid]).tolist())
