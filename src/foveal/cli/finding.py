"""`foveal find`: its examples, its files of results, and a detector's scores in words."""

from __future__ import annotations

import csv
import io
import os
import re
import sys
from collections.abc import Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import foveal
from foveal.cli.output import inert, json_line, percent, print_table, results_json, to_stderr, to_stdout
from foveal.data.text import counted
from foveal.errors import ConfigError

if TYPE_CHECKING:
    from foveal.runs.finding.find import Example, Found

_FEW = 5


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
    if equals and label.strip() and not exists(rest):
        return foveal.Example(path, box, label=label.strip())
    return foveal.Example(rest, box)


def find(
    images: list[str],
    example: list[str],
    as_json: bool = False,
    out: str | None = None,
    draw: str | None = None,
    overwrite: bool = False,
    **arguments: Any,
) -> None:
    from foveal.runs.files import write_bytes
    from foveal.runs.finding.find import finds

    name = (out or "").lower()
    if out is not None and not name.endswith((".csv", ".json", ".jsonl")):
        raise ConfigError(f"--out must end in .csv, .jsonl, .json or .coco.json; got {out}.")
    if out is not None and os.path.lexists(out) and not overwrite:
        raise ConfigError(f"{out} already exists. Choose another --out, or pass --overwrite to replace it.")
    if draw is not None and any(Path(draw).resolve().is_relative_to(Path(x).resolve()) for x in images):
        raise ConfigError(
            f"--draw {draw} lies among the images to search, where a later search would find it. Choose another."
        )
    pictures = _Pictures(Path(draw).expanduser(), overwrite) if draw is not None else None
    done: list[Found] = []
    try:
        for found in finds([example_from(text) for text in example], images, **arguments):
            done.append(found)
            sys.stdout.write(json_line(_record(found))) if as_json else to_stdout(_words(found))
            sys.stdout.flush()
            if pictures:
                write_bytes(*pictures.of(found))
    finally:  # An unreadable image, or Ctrl-C, does not cost the results so far.
        if done and out is not None:
            write_bytes(Path(out), _file(done, name))
        if done:
            saved = [f" Wrote {out}."] * (out is not None) + [f" The pictures are in {draw}."] * (draw is not None)
            holding = sum(len(found) > 0 for found in done)
            saved += [" A lower --threshold finds more."] * ("threshold" not in arguments)
            to_stderr(f"Found {sum(map(len, done)):,} in {holding:,} of {counted(len(done), 'image')}.{''.join(saved)}")


class _Pictures:
    """Never replaces a file unasked. Like names get the name of their folder, and then a number."""

    def __init__(self, folder: Path, overwrite: bool) -> None:
        if folder.exists() and not folder.is_dir():
            raise ConfigError(f"{folder} is a file. Give --draw a folder.")
        self.folder, self.used = folder, {path.name.casefold() for path in folder.glob("*") if not overwrite}

    def of(self, found: Found) -> tuple[Path, bytes]:
        source = Path(found.input.replace("\\x", "%") if os.sep == "/" else found.input).absolute()
        longer = f"{source.parent.name[:40]}-{source.stem[:60]}"
        stems = chain([source.stem[:60], longer], (f"{longer}-{number}" for number in count(2)))
        name = next(name for name in map("{}-found.jpg".format, stems) if name.casefold() not in self.used)
        self.used.add(name.casefold())
        found.draw().save(content := io.BytesIO(), "JPEG", quality=90, subsampling=0)
        return self.folder / name, content.getvalue()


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
    return "\n".join(lines)


def _record(found: Found) -> dict[str, Any]:
    rows = _rows(found)
    size = {"input": found.input, "width": found.width, "height": found.height}
    lists = {key: [row[index] for row in rows] for index, key in ((2, "boxes"), (1, "scores"), (0, "labels"))}
    return size | {"count": len(found), "counts": found.counts} | lists


def _file(results: Sequence[Found], name: str) -> bytes:
    if name.endswith("coco.json"):
        return json_line(_coco(results)).encode()
    if not name.endswith(".csv"):
        return results_json([_record(found) for found in results], name, False)
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["input", "label", "count", "score", "x1", "y1", "x2", "y2"])
    for found in results:
        start = {label: [inert(found.input), inert(label), count] for label, count in found.counts.items()}
        writer.writerows([*start[label], score, *box] for label, score, box in _rows(found))
        writer.writerows([*start[label], *[""] * 5] for label, count in found.counts.items() if not count)
    return text.getvalue().encode("utf-8-sig")  # Without the mark, Excel garbles other scripts.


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


def ap_lines(split: str, scores: Mapping[str, Any]) -> str:
    name = {"test": "Test AP50", "val": "Validation AP50", "train": "Training AP50"}.get(split, "AP50")
    lines = [f"{name}, on {counted(scores['count'], 'image')}:"]
    for kind in ("seen", "unseen"):
        if (own := scores[f"{kind}_ap50"]) is not None:
            others = {
                "with no training": scores.get("untrained", {}).get(f"{kind}_ap50"),
                "with a wrong example": scores[f"{kind}_wrong_example_ap50"],
            }
            beside = "; ".join(f"{value:.1%} {words}" for words, value in others.items() if value is not None)
            lines.append(f"  {kind} classes: {own:.1%}" + f" ({beside})" * bool(beside))
    if few := sum(row["boxes"] < _FEW for row in scores["classes"]):
        lines.append(f"  Of the classes, {few} of {len(scores['classes'])} have under {_FEW} boxes, so this is rough.")
    return "\n".join(lines)


def print_classes(scores: Mapping[str, Any]) -> None:
    rows = [
        (
            row["label"],
            "seen" if row["seen"] else "unseen",
            f"{row['boxes']:,}",
            percent(row["ap50"]),
            percent(row["wrong_example_ap50"]),
        )
        for row in scores["classes"]
    ]
    print_table(("class", "", "boxes", "AP50", "wrong example"), rows, text_columns=2)
    to_stdout("")
