"""What the commands print and write for a model that labels each pixel, point or time point."""

import csv
import io
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

from foveal.cli.output import inert, json_line, percent, print_table, results_json, to_stderr, to_stdout
from foveal.data.text import counted
from foveal.errors import ConfigError

RESULT_SUFFIXES = ".csv", ".json", ".jsonl"


def miou_line(split: str, scores: Mapping[str, Any]) -> str:
    name = {"test": "Test mIoU", "val": "Validation mIoU", "train": "Training mIoU"}.get(split, "mIoU")
    line = f"{name}: {scores['miou']:.3f} (n = {scores['count']:,}); accuracy {scores['accuracy']:.1%}"
    if scores["instance_miou"] is None:
        return line
    return f"{line}; mean over shapes {scores['instance_miou']:.3f}, over categories {scores['category_miou']:.3f}"


def print_classes(scores: Mapping[str, Any]) -> None:
    rows = [
        (
            row["label"],
            percent(row["count"] / max(1, scores["elements"])),
            *(percent(row[key]) for key in ("recall", "precision", "iou")),
        )
        for row in scores["classes"]
        if row["iou"] is not None
    ]
    print_table(("class", "share", "recall", "precision", "IoU"), rows)
    to_stdout("")


def predict(
    predictor: Any, inputs: Sequence[str], out: str | None, as_json: bool, *, overwrite: bool, skip: bool
) -> None:
    """Masks of images and clouds are files, in the folder `out`, or in one named after the file `out`."""
    from foveal.runs.console import Console
    from foveal.runs.files import write_bytes

    listing = out if out is not None and Path(out).suffix.lower() in RESULT_SUFFIXES else None
    folder = Path(listing).with_suffix("") if listing else Path(out or "masks")
    if predictor.kind == "series":
        results = _series(predictor, predictor._predictions(inputs, 1, skip, Console()))
    else:
        if folder.exists() and not overwrite and (not folder.is_dir() or any(folder.iterdir())):
            raise ConfigError(
                f"{folder} is not an empty folder. Choose another --out, or pass --overwrite to write into it."
            )
        write = _images if predictor.kind == "images" else _clouds
        results = write(predictor, inputs, skip, _Names(folder, inputs))
    done = []
    try:
        for result in results:
            done.append(result)
            if as_json and not listing:
                sys.stdout.write(json_line(result))
            elif not listing:
                to_stdout(_runs(result) if predictor.kind == "series" else _summary(result))
    finally:  # An unreadable file, or Ctrl-C, does not cost the results so far.
        if done and listing:
            table = listing.lower().endswith(".csv")
            write_bytes(Path(listing), _csv(done, predictor) if table else results_json(done, listing, as_json))
            to_stderr(
                f"Wrote {counted(len(done), 'series' if predictor.kind == 'series' else 'prediction')} to {listing}."
            )
        if done and predictor.kind != "series":
            to_stderr(f"Wrote {counted(len(done), 'mask')} to {folder}, each with a picture.")


class _Names:
    """Where an input's files go: under its own name, and its place in the folder that was given."""

    def __init__(self, folder: Path, inputs: Sequence[str]) -> None:
        self._folder, self._roots = folder, [path for name in inputs if (path := Path(name).expanduser()).is_dir()]
        self._taken: set[str] = set()
        for path in (Path(name).expanduser().resolve() for name in inputs):
            if folder.resolve().is_relative_to(path) or folder.resolve() == path.parent:
                raise ConfigError(
                    f"The results in {folder} would be mixed up with the inputs in {path}. Choose another --out."
                )

    def __call__(self, source: str, *endings: str) -> list[Path]:
        path = Path(source)
        inside = next((path.relative_to(root) for root in self._roots if path.is_relative_to(root)), Path(path.name))
        stem, number = str(inside.with_suffix("")), 1
        while self._taken.intersection(
            names := [f"{stem}{f'-{number}' * (number > 1)}{end}".casefold() for end in endings]
        ):
            number += 1
        self._taken.update(names)
        return [self._folder / f"{stem}{f'-{number}' * (number > 1)}{end}" for end in endings]


def _encoded(picture: Any, kind: str) -> bytes:
    content = io.BytesIO()
    picture.save(content, kind, quality=90)
    return content.getvalue()


def _images(predictor: Any, inputs: Sequence[str], skip: bool, names: _Names) -> Iterator[dict[str, Any]]:
    from foveal.runs.console import Console
    from foveal.runs.files import write_bytes

    for source, result in predictor._predictions(inputs, skip, Console()):
        mask, shown = names(result["input"], ".png", "-overlay.jpg")
        write_bytes(mask, predictor._encoded(result["mask"]))
        write_bytes(shown, _encoded(predictor.overlay(source, result["mask"]), "JPEG"))
        yield {**result, "mask": str(mask), "overlay": str(shown)}


def _clouds(predictor: Any, inputs: Sequence[str], skip: bool, names: _Names) -> Iterator[dict[str, Any]]:
    import numpy as np

    from foveal.data.clouds import write_labelled_ply
    from foveal.report.clouds import cloud_picture
    from foveal.report.colours import as_rgb, distinct_colours
    from foveal.report.masks import with_legend
    from foveal.runs.console import Console
    from foveal.runs.files import write_bytes

    colours = distinct_colours(len(predictor.classes))
    for item, result in predictor._predictions(inputs, 1, skip, Console()):
        (mask, shown), points, labels = (
            names(result["input"], ".ply", "-overlay.png"),
            item.values[:, :3],
            result["mask"],
        )
        write_bytes(mask, write_labelled_ply(points, labels, np.asarray(as_rgb([*colours, 0x808080]))[labels]))
        key = list(result["shares"]), [colours[predictor.classes.index(name)] for name in result["shares"]]
        write_bytes(shown, _encoded(with_legend(cloud_picture(points, labels, colours, side=640), *key), "PNG"))
        yield {**result, "mask": str(mask), "overlay": str(shown)}


def _series(predictor: Any, predictions: Iterable[tuple[Any, dict[str, Any]]]) -> Iterator[dict[str, Any]]:
    for _, result in predictions:
        times = result["times"].tolist() if "times" in result else list(range(len(result["mask"])))
        # A float's repr is exact, and a date has ISO's form.
        times = [
            time.isoformat() if isinstance(time, datetime) else int(time) if time % 1 == 0 else time for time in times
        ]
        yield {**result, "mask": [predictor.classes[index] for index in result["mask"].tolist()], "times": times}


def _summary(result: Mapping[str, Any]) -> str:
    largest = ", ".join(f"{name} {share:.0%}" for name, share in list(result["shares"].items())[:3])
    return f"{result['input']}\t{result['mask']}\t{largest}"


def _runs(result: Mapping[str, Any]) -> str:
    """A line for each stretch of one label, with its first and last times."""
    stretches = (
        (label, [time for time, _ in run])
        for label, run in groupby(zip(result["times"], result["mask"], strict=True), lambda pair: pair[1])
    )
    return "\n".join(f"{result['input']}\t{times[0]}\t{times[-1]}\t{label}" for label, times in stretches)


def _csv(results: Sequence[Mapping[str, Any]], predictor: Any) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    if predictor.kind == "series":
        writer.writerow(["input", "time", "label"])
        for result in results:
            name = inert(result["input"])
            writer.writerows(
                (name, time, inert(label)) for time, label in zip(result["times"], result["mask"], strict=True)
            )
    else:
        writer.writerow(["input", "mask", *map(inert, predictor.classes)])
        for result in results:
            shares = (result["shares"].get(name, 0) for name in predictor.classes)
            writer.writerow([inert(result["input"]), inert(result["mask"]), *shares])
    return text.getvalue().encode("utf-8-sig")
