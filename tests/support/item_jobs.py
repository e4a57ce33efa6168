"""Runs on clouds, series and texts that are long enough to learn."""

from tiny_items import SMALL, write_activity, write_clouds, write_series, write_texts

QUICK = {**SMALL, "batch_size": 8, "epochs": 12}
CASES = {
    "clouds": (write_clouds, {"cloud.points": 32}),
    "parts": (lambda path: write_clouds(path, parts=True), {"cloud.points": 32, "task": "segment", "epochs": 30}),
    "series": (write_series, {"epochs": 20}),
    "activity": (lambda path: write_activity(path.with_suffix(".csv")), {"series.span": 32}),
    "texts": (lambda path: write_texts(path.with_suffix(".csv")), {}),
    "pairs": (lambda path: write_texts(path.with_suffix(".csv"), pairs=True), {"text.unit": "symbols"}),
}
