"""Images with a class for every pixel, from index, palette and colour masks."""

from foveal.data.masks.coding import encode_mask, load_mask
from foveal.data.masks.layouts import has_masks, read_masked_images
from foveal.data.masks.legend import make_legend
from foveal.data.masks.records import IGNORED, Legend, MaskedImages, MaskFacts, Pair
from foveal.data.masks.survey import survey_masks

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
