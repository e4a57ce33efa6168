"""Long texts with a label each, from tables, JSON Lines, folders and Long Range Arena's files; and the ListOps task."""

from foveal.data.layouts.texts.detect import has_texts
from foveal.data.layouts.texts.encoding import Unit, decoded, text_items
from foveal.data.layouts.texts.listops import write_listops
from foveal.data.layouts.texts.read import read_texts

__all__ = ["Unit", "decoded", "has_texts", "read_texts", "text_items", "write_listops"]
