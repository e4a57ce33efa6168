"""Find and decode images. Whatever was stored, the result is upright 8-bit grey or RGB."""

import errno
import importlib.util
import io
import os
import stat
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, TiffImagePlugin, UnidentifiedImageError

from foveal.data.io.files import HEIC_SUFFIXES, RAW_SUFFIXES, list_folder
from foveal.data.io.images.members import Member
from foveal.data.io.images.pixels import to_8_bits, to_grey_or_rgb
from foveal.errors import DatasetError
from foveal.text import counted, printable

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray
MAX_JPEG_PIXELS = 300_000_000  # The largest phone and medium-format photos have 200 million.
MAX_PIXELS = 175_000_000  # Pillow's other readers stop just above this, unless its global limit is changed.
MAX_NAMED = 200  # Of the faulty files in one message.

# Pillow knows many more formats, and starts Ghostscript for one of them.
_FORMATS = ("PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", *(["AVIF"] if importlib.util.find_spec("PIL._avif") else []))
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
SIDEWAYS = (5, 6, 7, 8)


class UnreadableImage(DatasetError):
    """An image that cannot be decoded. `cause` is the message without the name."""

    cause: str


class Decoded(NamedTuple):
    image: Image.Image
    height: int  # Of the upright original, which is larger than `image` if a JPEG was decoded small.
    width: int
    scale: str | None  # How pixels of more than 8 bits were read.


def listed_faults(faults: Mapping[Any, str]) -> str:
    """An indented line for each file and its cause."""
    lines = [f"{str(name)[:500]}: {cause}" for name, cause in islice(faults.items(), MAX_NAMED)]
    if len(faults) > MAX_NAMED:
        lines.append(f"and {len(faults) - MAX_NAMED:,} more")
    return printable("".join(f"\n  {line}" for line in lines))


def unreadable_error(
    faults: Mapping[Any, str], readable: int, where: object, noun: str = "image", verb: str = "read"
) -> DatasetError:
    cure = (
        ", or pass --skip-unreadable to go on without them" if readable else ": --skip-unreadable would leave nothing"
    )
    return DatasetError(
        f"{len(faults):,} of {counted(len(faults) + readable, noun)} cannot be {verb}, in {where}:"
        f"{listed_faults(faults)}\nRepair or replace them{cure}."
    )


def find_images(path: Path) -> list[Path]:
    """The file itself, or every image under the folder, in a stable order."""
    if not os.path.exists(path):
        raise DatasetError(f"{path} does not exist. Give an image or a folder of images.")
    return list_folder(path).images if path.is_dir() else [path]


def open_image(
    source: str | os.PathLike[str] | Image.Image | np.ndarray, *, at_least: tuple[int, int] | None = None
) -> Image.Image:
    """Decode a file, Pillow image or HW / HWC array into a new upright image of mode "L" or "RGB".

    With `at_least` (height, width), a JPEG file may be decoded smaller, but never below twice that size.
    """
    if isinstance(source, str | os.PathLike):
        return decode_file(source, at_least=at_least).image
    if isinstance(source, np.ndarray):
        source = _from_array(source)
    if not isinstance(source, Image.Image):
        raise DatasetError(f"A {type(source).__name__} is not an image. Give a path, a Pillow image or a NumPy array.")
    with reading(getattr(source, "filename", "") or "the image"):
        source.load()
        return _finish(source.copy(), orientation_of(source))[0]


def decode_file(path: str | os.PathLike[str], *, at_least: tuple[int, int] | None = None) -> Decoded:
    """As `open_image`, with the size and scale that decoding would otherwise lose."""
    packed = io.BytesIO(path.read()) if isinstance(path, Member) else None
    with reading(path):
        with packed or open_file(path) as file:
            image = identify(file, (path.name if isinstance(path, Member) else os.fspath(path)).lower())
            stored = image.size
            if at_least and image.format == "JPEG":
                height, width = at_least[::-1] if orientation_of(image) in SIDEWAYS else at_least
                image.draft(None, (2 * width, 2 * height))
            image.load()
            orientation = orientation_of(image)  # Only now: Pillow turns a TIFF itself, and drops the tag.
        width, height = stored if image.format == "JPEG" else image.size
        if orientation in SIDEWAYS:
            width, height = height, width
        # The copy leaves behind the reader, its closed file and any further frames.
        upright, scale = _finish(image.copy(), orientation)
        return Decoded(upright, height, width, scale)


def open_file(path: str | os.PathLike[str]) -> BinaryIO:
    """For use within `reading`."""
    if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
        raise DatasetError("it is not a file. Give the path of an image.")
    return open(path, "rb")


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn any failure into one that names the image. Pillow's warnings about metadata are dropped."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    except Exception as error:  # Decoders meet damaged data with almost every type of exception.
        cause = printable(_cause(error))
        failure = UnreadableImage(f"Cannot read {name}: {cause}")
        failure.cause = cause
        raise failure from error


def _cause(error: Exception) -> str:
    match error:
        case DatasetError():
            return str(error)
        case FileNotFoundError() | NotADirectoryError() | OSError(errno=errno.ENAMETOOLONG):
            return "there is no such file. Check the path."
        case PermissionError():
            return "permission is denied. Make the file readable."
        case UnidentifiedImageError():
            return "it is not a JPEG, PNG, WebP, BMP, TIFF or GIF that can be decoded. Convert it to PNG, or remove it."
        case Image.DecompressionBombError():
            return f"it is over the limit of {MAX_PIXELS:,} pixels. Shrink it, or cut it into tiles."
        case MemoryError():
            return "it does not fit in memory. Shrink it, or cut it into tiles."
    return f"it is damaged or cut short ({str(error)[:200]}). Copy or export it again."


def identify(file: BinaryIO, name: str) -> Image.Image:
    """Read the header alone. The contents decide the format, whatever the name says."""
    start = file.read(12)
    file.seek(0)
    image: Image.Image
    if not start:
        raise DatasetError("the file is empty. Copy it again, or remove it.")
    if start.startswith(b"\xff\xd8\xff"):
        # Directly, since Image.open refuses a 200-megapixel photo. This reads an MPO's main picture too.
        image, limit = JpegImagePlugin.JpegImageFile(file), MAX_JPEG_PIXELS
    elif name.endswith(RAW_SUFFIXES):  # Many are TIFFs, of which Pillow would return the small preview.
        raise DatasetError("it is a camera raw file. Export it as JPEG or TIFF.")
    else:
        try:
            image, limit = Image.open(file, formats=_FORMATS), MAX_PIXELS
        except UnidentifiedImageError:
            if start[4:] in _HEIC_BRANDS or name.endswith(HEIC_SUFFIXES):
                raise DatasetError(
                    "it is a HEIC photo. Convert it to JPEG (with heif-convert, or by exporting it from Photos)."
                ) from None
            raise
    if image.width * image.height > limit:
        raise DatasetError(
            f"at {image.width}×{image.height} it is over the limit of {limit:,} pixels. "
            "Shrink it, or cut it into tiles."
        )
    return image


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Corrupt metadata is no reason to lose a good picture.
        return 1


def _finish(image: Image.Image, orientation: int) -> tuple[Image.Image, str | None]:
    if 0 in image.size:
        raise DatasetError("it has no pixels. Check the crop that made it.")
    image, scale = to_grey_or_rgb(image)
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    image.info = {}  # Or a second reader would turn it again.
    return image, scale


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] <= 4)):
        raise DatasetError(
            f"An image array has shape (height, width) or (height, width, 1 to 4 channels), not {array.shape}. "
            "If the channels come first, pass array.transpose(1, 2, 0)."
        )
    if array.dtype.kind == "b":
        array = array.astype(np.float32)
    if array.dtype.kind == "f":
        if not (array.min() >= 0 and array.max() <= 1):
            raise DatasetError(
                f"A float image holds values from 0 to 1, not {array.min():g} to {array.max():g}. "
                "Scale it, or convert it to uint8."
            )
    elif array.dtype.kind != "u" or array.itemsize > 2:
        raise DatasetError(f"An image array is uint8, uint16 or float, not {array.dtype}. Convert it with astype.")
    return Image.fromarray(array if array.dtype == np.uint8 else to_8_bits(array)[0])


class ImageHeader(NamedTuple):
    width: int  # Of the upright image.
    height: int
    orientation: int  # EXIF's, from 1 (stored upright) to 8.

    @property
    def sideways(self) -> bool:
        return self.orientation in SIDEWAYS


def read_header(path: Path) -> ImageHeader:
    """Raises `UnreadableImage`. Damage that lies past the header goes unseen."""
    with reading(path), open_file(path) as file:
        image = identify(file, path.name.lower())
        width, height = image.size
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # Pillow reports a TIFF's size already turned.
            width, height = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        # Asked for a PNG's orientation, Pillow decodes all of it in case the answer lies after the pixels.
        orientation = 1 if image.format == "PNG" and not _png_has_exif(file) else orientation_of(image)
    if orientation in SIDEWAYS:
        width, height = height, width
    return ImageHeader(width, height, orientation if 1 <= orientation <= 8 else 1)


def _png_has_exif(file: BinaryIO) -> bool:
    file.seek(8)
    while len(start := file.read(32)) == 32 and start[4:8].isalpha():
        if start[4:8] == b"eXIf" or start[8:].startswith((b"exif\0", b"Raw profile type exif", b"XML:com.adobe.xmp")):
            return True
        file.seek(int.from_bytes(start[:4]) + 12 - len(start), os.SEEK_CUR)
    return False
