"""`foveal find`: its examples, and its files of results."""

from __future__ import annotations

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import foveal
from foveal.cli import values
from foveal.cli.destinations import (
    LISTINGS,
    Names,
    check_file,
    check_folder,
    require_new,
    write_listing,
    write_picture,
)
from foveal.cli.inference import is_model
from foveal.cli.output import json_file, json_line, print_json, to_stderr, to_stdout
from foveal.errors import ConfigError
from foveal.storage import provenance
from foveal.tasks.output import csv_file, picture_file
from foveal.text import counted, one_line, printable, stem_of

if TYPE_CHECKING:
    from foveal.tasks.detect.find import Example, Found


def example_from(text: str) -> Example:
    """[LABEL=]FILE[:X1,Y1,X2,Y2]. A file whose own name has = or : is taken as it is."""

    def exists(path: str) -> bool:
        return os.path.lexists(os.path.expanduser(path))

    rest, box = text, None
    start, colon, end = text.rpartition(":")
    if colon and not exists(text) and (exists(start) or not re.search(r"[/\\]|\.[A-Za-z]", end)):
        rest, numbers = start, re.split(r"[,;\s]+", end.strip(" []()"))
        if len(numbers) != 4 or not all(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", number) for number in numbers):
            raise ConfigError(f"--example {text} needs four numbers after its colon: FILE:X1,Y1,X2,Y2, in pixels.")
        box = [float(number) for number in numbers]
    label, equals, path = rest.partition("=")
    try:
        if equals and label.strip() and not exists(rest):
            return foveal.Example(values.path(path), box, label=printable(label.strip()))
        return foveal.Example(values.path(rest), box)
    except ArgumentTypeError:
        raise ConfigError(f"--example {text} names no file. Give [LABEL=]FILE[:X1,Y1,X2,Y2].") from None


def find(
    images: list[str],
    example: list[str],
    as_json: bool = False,
    out: str | None = None,
    draw: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    if model := next(filter(is_model, images), None):
        raise ConfigError(f"{model} is a model, and find takes the images first. Give it as --model {model}.")
    if out is not None:
        check_file(out, LISTINGS, images)
        require_new(out, overwrite=overwrite)
    examples = [example_from(text) for text in example]
    names = None if draw is None else _picture_names(Path(draw), images, examples, overwrite)
    from foveal.tasks.detect.find import finds

    done: list[Found] = []
    try:
        for found in finds(examples, images, **options):
            done.append(found)
            print_json(_record(found)) if as_json else to_stdout(_words(found))
            if names:
                folder, stem = stem_of(found.input)
                (path,) = names.take([stem, f"{folder}-{stem}"], "-found.jpg")
                write_picture(path, picture_file(found.draw(), "JPEG", subsampling=0))
    finally:  # An unreadable image, or Ctrl-C, does not cost the results so far.
        if done and out is not None:
            write_listing(Path(out), _file(done, Path(out).name.lower()))
        if done:
            saved = [f" Wrote {out}."] * (out is not None) + [f" The pictures are in {draw}."] * (draw is not None)
            holding = sum(len(found) > 0 for found in done)
            saved += [" A lower --threshold finds more."] * ("threshold" not in options)
            to_stderr(f"Found {sum(map(len, done)):,} in {holding:,} of {counted(len(done), 'image')}.{''.join(saved)}")


def _picture_names(folder: Path, images: Sequence[str], examples: Sequence[Example], overwrite: bool) -> Names:
    check_folder(folder, "--draw")
    real = folder.resolve()
    if any(real.is_relative_to(os.path.realpath(source)) for source in images):
        raise ConfigError(
            f"--draw {folder} lies among the images to search, where a later search would find it. Choose another."
        )
    read = {Path(os.path.realpath(source)) for source in (*images, *(str(example.image) for example in examples))}

    def keep(path: Path) -> bool:
        return not overwrite or not provenance.is_replaceable(path) or not read.isdisjoint((real, path.resolve()))

    return Names(folder, keep=keep)


def _rows(found: Found) -> list[tuple[str, float, list[float]]]:
    parts = zip(found.labels, found.scores.tolist(), found.boxes.tolist(), strict=True)
    return [(label, round(score, 4), [round(value, 1) for value in box]) for label, score, box in parts]


def _words(found: Found) -> str:
    counts = ", ".join(f"{count:,} {label}" for label, count in found.counts.items())
    lines = [f"{found.input}: {counts if len(found.counts) > 1 else f'{len(found):,} found'}"]
    for label, score, box in _rows(found):
        lines.append(
            f"  {score:.2f}  {','.join(f'{value:.0f}' for value in box)}" + f"  {label}" * (len(found.counts) > 1)
        )
    return "\n".join(map(one_line, lines))


def _record(found: Found) -> dict[str, Any]:
    rows = _rows(found)
    size = {"input": found.input, "width": found.width, "height": found.height}
    lists = {key: [row[index] for row in rows] for index, key in ((2, "boxes"), (1, "scores"), (0, "labels"))}
    return size | {"count": len(found), "counts": found.counts} | lists


def _file(results: Sequence[Found], name: str) -> bytes:
    if name.endswith("coco.json"):
        return json_line(_coco(results)).encode()
    if not name.endswith(".csv"):
        return json_file([_record(found) for found in results], lines=name.endswith(".jsonl"))
    rows: list[list[Any]] = [["input", "label", "count", "score", "x1", "y1", "x2", "y2"]]
    for found in results:
        rows += [[found.input, label, found.counts[label], score, *box] for label, score, box in _rows(found)]
        rows += [[found.input, label, 0, *[""] * 5] for label, count in found.counts.items() if not count]
    return csv_file(rows)


def _coco(results: Sequence[Found]) -> dict[str, Any]:
    """A whole data set, which labelling tools open. Its annotations are also COCO's list of results."""
    ids = {label: number for number, label in enumerate(results[0].counts, 1)}
    images, annotations = [], list[dict[str, Any]]()
    for number, found in enumerate(results, 1):
        size = {"width": found.width, "height": found.height}
        images.append({"id": number, "file_name": Path(found.input).as_posix(), **size, "count": len(found)})
        for label, score, (x1, y1, x2, y2) in _rows(found):
            box = {"bbox": [x1, y1, round(x2 - x1, 1), round(y2 - y1, 1)], "area": round((x2 - x1) * (y2 - y1), 1)}
            links = {"id": len(annotations) + 1, "image_id": number, "category_id": ids[label]}
            annotations.append({**links, **box, "iscrowd": 0, "score": score})
    categories = [{"id": number, "name": label} for label, number in ids.items()]
    info = {"description": "Model-labelled by foveal find."}
    return {"info": info, "images": images, "categories": categories, "annotations": annotations}
