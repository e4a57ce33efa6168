"""Point clouds and meshes: their files, the folders that hold them, and the labels of their points."""

from foveal.data.layouts.clouds.finding import find_clouds, has_clouds
from foveal.data.layouts.clouds.load import CLOUD_SUFFIXES, load_cloud
from foveal.data.layouts.clouds.ply import write_labelled_ply
from foveal.data.layouts.clouds.read import read_clouds

__all__ = ["CLOUD_SUFFIXES", "find_clouds", "has_clouds", "load_cloud", "read_clouds", "write_labelled_ply"]
