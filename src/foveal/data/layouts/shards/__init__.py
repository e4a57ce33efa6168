"""WebDataset shards: tar files of images with labels or captions, read as streams from a disk or a web server."""

from foveal.data.layouts.shards.finding import is_shards

__all__ = ["is_shards"]
