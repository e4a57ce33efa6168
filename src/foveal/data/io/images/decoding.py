"""Find and decode images. The result is upright, with the values that were stored, and can give an 8-bit picture."""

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
from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, UnidentifiedImageError

from foveal.data.io.files import HEIC_SUFFIXES, RAW_SUFFIXES, list_folder
from foveal.data.io.images.members import Member
from foveal.data.io.images.pixels import DEEP_MODES, Raster, to_8_bits, to_grey_or_rgb
from foveal.data.io.images.profiles import deep_to_srgb, to_srgb
from foveal.errors import DatasetError
from foveal.text import counted, printable

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray
MAX_JPEG_PIXELS = 300_000_000  # The largest phone and medium-format photos have 200 million.
MAX_PIXELS = 175_000_000  # Pillow's other readers stop just above this, unless its global limit is changed.
MAX_VALUES = 4 * MAX_PIXELS  # In all the bands of an image.
MAX_TIFF_PIXELS = 2**37  # For reading by region. The largest slides have a quarter as many.
MAX_NAMED = 200  # Of the faulty files in one message.

# Pillow knows many more formats, and starts Ghostscript for one of them.
_FORMATS = ("PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", *(["AVIF"] if importlib.util.find_spec("PIL._avif") else []))
_OVERVIEW_SIDE = 1024
_TOO_LARGE = "Shrink it. Classifiers, segmenters and `find` read a larger one by region if it is a tiled TIFF."
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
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
    stored: Image.Image | Raster  # A Pillow image if it is an ordinary 8-bit picture.
    height: int  # Of the upright original, which is larger than `stored` if that was decoded small.
    width: int
    profile: bytes | None = None  # A colour profile that has yet to be applied.

    @property
    def image(self) -> Image.Image:
        """In sRGB, in mode "L" or "RGB". Deep values are on a scale that is guessed from this image alone."""
        image = self.stored.picture() if isinstance(self.stored, Raster) else to_grey_or_rgb(self.stored)
        image = to_srgb(image, self.profile)
        if image is not self.stored:
            image.info = {}
        return image

    def raster(self, wanted: int = 0) -> Raster:
        """Alpha counts as a band if there would otherwise be fewer than are `wanted`."""
        stored = self.stored
        if isinstance(stored, Image.Image):
            if stored.mode not in ("LA", "RGBA") or wanted < len(stored.mode):
                return Raster.of(np.asarray(image := self.image), rgb=image.mode == "RGB")
            stored = Raster.of(np.asarray(stored))
        return stored.with_alpha_as_band() if wanted > stored.values.shape[2] else stored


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

    With `at_least` (height, width), a JPEG or a huge TIFF may be decoded smaller, but never below twice that size.
    """
    return decode(source, at_least=at_least).image


def decode(
    source: ImageSource, *, at_least: tuple[int, int] | None = None, legacy: bool = False, any_array: bool = False
) -> Decoded:
    """As `open_image`, with all that the picture would lose.

    With `legacy`, it is Pillow's first frame in 8 bits, with no profile. With `any_array`, an array may hold any values
    in any number of bands.
    """
    if isinstance(source, str | os.PathLike):
        return decode_file(source, at_least=at_least, legacy=legacy)
    if isinstance(source, np.ndarray):
        if any_array and source.size and source.ndim in (2, 3) and source.dtype.kind in "iuf":
            count = np.atleast_3d(source).shape[2]
            return Decoded(Raster.of(source, alpha=count in (2, 4), rgb=count in (3, 4)), *source.shape[:2])
        source = _from_array(source)
    if not isinstance(source, Image.Image):
        raise DatasetError(f"A {type(source).__name__} is not an image. Give a path, a Pillow image or a NumPy array.")
    with reading(name_of(source)):
        source.load()
        return _from_pillow(source, legacy)


def decode_file(
    path: str | os.PathLike[str], *, at_least: tuple[int, int] | None = None, legacy: bool = False
) -> Decoded:
    packed = io.BytesIO(path.read()) if isinstance(path, Member) else None
    name = (path.name if isinstance(path, Member) else os.fspath(path)).lower()
    with reading(path), packed or open_file(path) as file:
        if not legacy and is_tiff(file, name):
            from foveal.data.io.images.tiff import read_tiff

            if at_least and not packed and (overview := _overview(file, at_least)):
                return overview
            if tiff := read_tiff(file, check_size):
                return from_raster(*tiff)
            file.seek(0)
        image = identify(file, name)
        # A JPEG's or a HEIC's further pictures are previews and depth maps, and a TIFF's have been looked at.
        if not legacy and image.format not in ("TIFF", "HEIF") and getattr(image, "is_animated", False):
            raise DatasetError(f"it is an animation of {getattr(image, 'n_frames', 0):,} frames. Save each as a file.")
        if not legacy and (raster := _deep_colour(image, file)):
            return from_raster(raster, orientation_of(image), image.info.get("icc_profile"))
        width, height = image.size
        if at_least and image.format == "JPEG":
            least = at_least if orientation_of(image) in SIDEWAYS else at_least[::-1]
            image.draft(None, (2 * least[0], 2 * least[1]))
        image.load()
        decoded = _from_pillow(image, legacy)  # Only now: Pillow turns a TIFF itself, and drops the tag.
        if image.format != "JPEG":
            return decoded
        height, width = (width, height) if orientation_of(image) in SIDEWAYS else (height, width)
        return decoded._replace(height=height, width=width)


def _overview(file: BinaryIO, at_least: tuple[int, int]) -> Decoded | None:
    """Of a TIFF that is too large to be read whole."""
    from foveal.data.io.images.tiff_regions import open_regions

    if not (regions := open_regions(file, MAX_PIXELS, MAX_VALUES)):
        return None
    check_size(regions.width, regions.height, regions.bands, limit=MAX_TIFF_PIXELS)
    decoded = from_raster(regions.overview(max(_OVERVIEW_SIDE, 2 * max(at_least))), 1, regions.profile)
    return decoded._replace(height=regions.height, width=regions.width)


def name_of(source: ImageSource) -> object:
    return source if isinstance(source, str | os.PathLike) else getattr(source, "filename", "") or "the image"


def is_tiff(file: BinaryIO, name: str) -> bool:
    start = file.read(4)
    file.seek(0)
    return start in _TIFF_STARTS and not name.endswith(RAW_SUFFIXES)


def is_tiff_file(source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    with reading(source), open_file(source) as file:
        return is_tiff(file, os.fspath(source).lower())


def _deep_colour(image: Image.Image, file: BinaryIO) -> Raster | None:
    """A PNG or PPM of which Pillow would keep only 8 bits."""
    if image.format not in ("PNG", "PPM") or image.mode in DEEP_MODES or not getattr(image, "tile", None):
        return None
    codec, _, offset, layout = image.tile[0]  # type: ignore[attr-defined]
    if image.format == "PNG" and ";16" in layout:
        import imagecodecs

        file.seek(0)
        values = imagecodecs.png_decode(file.read())
        return Raster.of(values, alpha=values.shape[2] in (2, 4), rgb=values.shape[2] > 2)
    if codec == "ppm" and image.mode == "RGB" and layout[-1] > 255:
        file.seek(offset)
        values = np.frombuffer(file.read(6 * image.width * image.height), ">u2").reshape(image.height, image.width, 3)
        # To the full 16 bits, as Pillow reads a grey one.
        return Raster.of(np.rint(values * (65535 / layout[-1])).clip(max=65535).astype(np.uint16), rgb=True)
    return None


def decoder_settings() -> tuple[Any, ...]:
    """Pillow's global settings, which a program may have changed, and which decide whether a file can be read."""
    return ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS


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
            return f"it is over the limit of {MAX_PIXELS:,} pixels. {_TOO_LARGE}"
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
            if start[4:] not in _HEIC_BRANDS and not name.endswith(HEIC_SUFFIXES):
                raise
            image, limit = _open_heic(file), MAX_JPEG_PIXELS
    check_size(*image.size, limit=limit)
    return image


def _open_heic(file: BinaryIO) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise DatasetError(
            "it is a HEIC photo, which needs an extra: pip install 'foveal[heic]'. Or convert it to JPEG."
        ) from None
    file.seek(0)
    return HeifImageFile(file)


def check_size(width: int, height: int, bands: int = 1, *, limit: int = MAX_PIXELS) -> None:
    if not width * height:
        raise DatasetError("it has no pixels. Check the crop that made it.")
    if width * height > limit or width * height * bands > max(limit, MAX_VALUES):
        most = f"{limit:,} pixels" if width * height > limit else f"{MAX_VALUES:,} values, with its {bands:,} bands"
        raise DatasetError(f"at {width}×{height} it is over the limit of {most}. {_TOO_LARGE}")


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Corrupt metadata is no reason to lose a good picture.
        return 1


def _from_pillow(image: Image.Image, legacy: bool) -> Decoded:
    check_size(*image.size, limit=MAX_VALUES)
    orientation, profile = orientation_of(image), None if legacy else image.info.get("icc_profile")
    if image.mode in DEEP_MODES and not legacy:
        return from_raster(Raster.of(np.asarray(image)), orientation, None)
    image = image.copy()  # It leaves behind the reader, its closed file and any further frames.
    if image.mode == "CMYK":
        image, profile = to_srgb(image, profile), None
    if image.has_transparency_data and image.mode not in DEEP_MODES:  # Alpha may be wanted as a band, or as a hole.
        image = image.convert("LA" if image.mode in ("1", "L", "LA", "La") else "RGBA")
    else:
        image = to_grey_or_rgb(image)
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    image.info = {}  # Or a second reader would turn it again.
    return Decoded(image, image.height, image.width, profile if isinstance(profile, bytes) else None)


def from_raster(raster: Raster, orientation: int, profile: bytes | None) -> Decoded:
    def upright(values: Any) -> Any:
        if values is None:
            return None
        values = values.swapaxes(0, 1) if orientation in SIDEWAYS else values
        return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]

    values, missing, alpha = map(upright, raster[:3])
    raster = Raster(deep_to_srgb(values, profile) if raster.rgb else values, missing, alpha, raster.rgb)
    is_picture = not raster.deep and values.shape[2] in (1, 3) and isinstance(profile, bytes)
    return Decoded(raster, values.shape[0], values.shape[1], profile if is_picture else None)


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
    return Image.fromarray(array if array.dtype == np.uint8 else to_8_bits(array))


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
        if is_tiff(file, path.name.lower()):
            from foveal.data.io.images.tiff import read_size

            width, height, orientation = read_size(file)
            check_size(width, height, limit=MAX_TIFF_PIXELS)
        else:
            image = identify(file, path.name.lower())
            width, height = image.size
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
