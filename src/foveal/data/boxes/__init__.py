"""Images with labelled boxes, from COCO, Pascal VOC and YOLO annotations."""

from foveal.data.boxes.layouts import has_boxes, read_boxes
from foveal.data.boxes.records import Box, Scene, Scenes

__all__ = ["Box", "Scene", "Scenes", "has_boxes", "read_boxes"]
