"""Images with labelled boxes, from COCO, Pascal VOC and YOLO annotations."""

from foveal.data.layouts.boxes.layouts import has_boxes, read_boxes
from foveal.data.layouts.boxes.records import Box, Scene, Scenes

__all__ = ["Box", "Scene", "Scenes", "has_boxes", "read_boxes"]
