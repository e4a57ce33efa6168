"""An image whose transparent or nodata pixels are to be filled."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from foveal.data.io.images.decoding import ImageSource
from foveal.data.modalities.images.bands import Bands
from foveal.data.modalities.images.preprocess import Preprocessing


class MaskedImage(NamedTuple):
    image: Image.Image | Bands  # Upright. A Pillow image is grey or RGB.
    visible: Image.Image | None  # 255 where it is at least half opaque, and 0 elsewhere. None if it has no hole.


def open_masked(source: ImageSource, preprocessing: Preprocessing) -> MaskedImage:
    """As everywhere, an alpha channel that is zero throughout counts as unused."""
    decoding, channels = preprocessing.decoding, preprocessing.channels
    decoded, hidden = decoding.decode(source, channels), None
    image, stored = decoding.convert(decoded, channels, source), decoded.stored
    if not isinstance(stored, Image.Image):
        hidden = np.isnan(decoding.select(decoded, channels).floats()).any(2)
        decoded = decoded._replace(stored=stored._replace(alpha=None)) if isinstance(image, Image.Image) else decoded
    elif stored.mode in ("LA", "RGBA") and decoding.wanted(channels) < len(stored.mode):
        hidden = np.asarray(stored.getchannel("A")) < 128
        decoded = decoded._replace(stored=stored.convert(stored.mode[:-1]))
    if isinstance(image, Image.Image):
        image = decoded.image  # In its own colours, and not laid on a background.
    has_hole = hidden is not None and hidden.any() and not hidden.all()
    return MaskedImage(image, Image.fromarray(np.uint8(255) * ~hidden) if hidden is not None and has_hole else None)
