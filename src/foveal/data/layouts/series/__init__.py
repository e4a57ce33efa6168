"""Time series as people save them: the UEA and UCR archives' files, and tables with a row per time point."""

from foveal.data.layouts.series.layouts import has_series
from foveal.data.layouts.series.probe import series_columns
from foveal.data.layouts.series.read import read_series

__all__ = ["has_series", "read_series", "series_columns"]
