"""Tables of measurements as people save them: delimited text, workbooks, Parquet, and columns in memory."""

from foveal.data.io.tables.read import TABLE_SUFFIXES, read_table
from foveal.data.io.tables.table import Kind, Table

__all__ = ["TABLE_SUFFIXES", "Kind", "Table", "read_table"]
