"""Long texts with a label each, and the ListOps task."""

from foveal.data.texts.listops import write_listops

__all__ = ["write_listops"]
