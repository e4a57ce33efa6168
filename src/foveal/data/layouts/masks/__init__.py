"""Images with a class for every pixel, from index, palette and colour masks."""

from foveal.data.layouts.masks.coding import encode_mask, load_mask
from foveal.data.layouts.masks.layouts import has_masks, read_masked_images
from foveal.data.layouts.masks.legend import make_legend
from foveal.data.layouts.masks.records import IGNORED, Legend, MaskedImages, MaskFacts, Pair
from foveal.data.layouts.masks.survey import survey_masks

__all__ = [
    "IGNORED",
    "Legend",
    "MaskFacts",
    "MaskedImages",
    "Pair",
    "encode_mask",
    "has_masks",
    "load_mask",
    "make_legend",
    "read_masked_images",
    "survey_masks",
]
