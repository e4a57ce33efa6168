"""The evidence in a large image, drawn on it."""

import numpy as np
from PIL import Image

from foveal.data.modalities.images.large import LargeImage
from foveal.data.modalities.tiles.regions import Evidence

_OVERVIEW_HEIGHT, _AROUND = 780, 1.2


def heat_map(image: LargeImage, evidence: Evidence, side: int, regions: int) -> Image.Image:
    """With a box around so many of the regions."""
    from foveal.report.regions import heated  # Slow to import.

    picture = image.picture(side=side)
    scale = picture.width / image.width
    return heated(picture, evidence.heat, [[x * scale for x in region.box] for region in evidence.regions[:regions]])


def draw_evidence(image: LargeImage, evidence: Evidence, label: str, caption: str) -> Image.Image:
    from foveal.report.layout import WIDTH
    from foveal.report.regions import CROP_SIDE, CROPS, evidence_figure

    crops = []
    for (left, top, right, bottom), score in evidence.regions[:CROPS]:
        # A region that is a little larger than a crop is cut, rather than lose its resolution.
        side = max(right - left, bottom - top)
        side = CROP_SIDE if side < 1.5 * CROP_SIDE else round(_AROUND * side)
        width, height = min(side, image.width), min(side, image.height)
        x = min(max(0, (left + right - width) // 2), image.width - width)
        y = min(max(0, (top + bottom - height) // 2), image.height - height)
        crop = image.picture((x, y, x + width, y + height), CROP_SIDE)
        crops.append((crop, score, crop.width / width))
    side = round(max(image.size) * min(WIDTH / image.width, _OVERVIEW_HEIGHT / image.height))
    overview = heat_map(image, evidence, side, CROPS)
    return evidence_figure(overview, crops, label, caption, unread=bool(np.isnan(evidence.heat).any()))
