"""The answers of `foveal predict` that are files: masks, labelled clouds and completed images, each with a picture."""

from collections.abc import Iterator, Sequence
from typing import Any

from foveal.cli.answers import Answers, Result
from foveal.cli.destinations import Mirror, write_with_preview
from foveal.cli.output import csv_file, picture_file, tabbed
from foveal.text import counted

_PANEL = 256  # The longer side of each part of a completion's overview.


def of(
    predictor: Any, inputs: Sequence[str], names: Mirror, skip_unreadable: bool = False, share: float | None = None
) -> Answers:

    if predictor.task == "complete":
        results = _completed(predictor._task.predict(inputs, share=share, skip_unreadable=skip_unreadable), names)
        return Answers(results, _completion_line, lambda x: csv_file([x[0], *(row.values() for row in x)]), "image")

    def csv(done: Sequence[Result]) -> bytes:
        rows = ([x["input"], x["mask"], *(x["shares"].get(name, 0) for name in predictor.classes)] for x in done)
        return csv_file([["input", "mask", *predictor.classes], *rows])

    if predictor.kind == "clouds":
        results = _clouds(predictor, predictor._task.labelled(inputs, skip_unreadable), names)
    else:
        results = _masks(predictor, predictor._task.masks(inputs, skip_unreadable), names)
    return Answers(results, _mask_line, csv, "mask")


def _masks(predictor: Any, predictions: Iterator[tuple[Any, Result]], names: Mirror) -> Iterator[Result]:
    from foveal.data.layouts.masks import encode_mask

    for source, result in predictions:
        mask, shown = names.take(result["input"], ".png", "-overlay.jpg")
        picture = picture_file(predictor.overlay(source, result["mask"]), "JPEG")
        write_with_preview(mask, encode_mask(result["mask"], predictor._task.legend), shown, picture)
        yield {**result, "mask": str(mask), "overlay": str(shown)}


def _clouds(predictor: Any, predictions: Iterator[tuple[Any, Result]], names: Mirror) -> Iterator[Result]:
    import numpy as np

    from foveal.data.layouts.clouds import write_labelled_ply
    from foveal.report.clouds import cloud_picture
    from foveal.report.colours import as_rgb, distinct_colours
    from foveal.report.masks import with_legend

    colours = distinct_colours(len(predictor.classes))
    for item, result in predictions:
        mask, shown = names.take(result["input"], ".ply", "-overlay.png")
        points, labels = item.values[:, :3], result["mask"]
        cloud = write_labelled_ply(points, labels, np.asarray(as_rgb([*colours, 0x808080]))[labels])
        key = list(result["shares"]), [colours[predictor.classes.index(name)] for name in result["shares"]]
        picture = picture_file(with_legend(cloud_picture(points, labels, colours, side=640), *key))
        write_with_preview(mask, cloud, shown, picture)
        yield {**result, "mask": str(mask), "overlay": str(shown)}


def _mask_line(result: Result) -> str:
    largest = ", ".join(f"{name} {share:.0%}" for name, share in list(result["shares"].items())[:3])
    return tabbed(result["input"], result["mask"], largest)


def _completed(predictions: Iterator[Result], names: Mirror) -> Iterator[Result]:
    for result in predictions:
        image, overview = names.take(result["input"], ".png", "-overview.png")
        write_with_preview(image, picture_file(result["image"]), overview, picture_file(_overview(result)))
        files = {"input": result["input"], "image": str(image), "overview": str(overview)}
        yield files | {"given": int(result["given"].sum()), "rmse": result["rmse"]}


def _overview(result: Result) -> Any:
    """The pixels given, the completion and its deviation, side by side."""
    from PIL import Image

    from foveal.report.completion import context_picture, std_picture

    small = result["given"].shape[::-1]
    width, height = (side * max(1, _PANEL // max(small)) for side in small)
    given = context_picture(result["image"].resize(small, Image.Resampling.BILINEAR), result["given"])
    sheet = Image.new("RGB", (3 * width + 16, height), "white")
    for index, part in enumerate((given, result["image"], std_picture(result["std"]))):
        method = Image.Resampling.NEAREST if part.width <= width else Image.Resampling.BILINEAR
        sheet.paste(part.resize((width, height), method), (index * (width + 8), 0))
    return sheet


def _completion_line(result: Result) -> str:
    error = "" if result["rmse"] is None else f", RMSE {result['rmse']:.3f}"
    return tabbed(result["input"], result["image"], f"from {counted(result['given'], 'pixel')}{error}")
