"""The boxes that `find` and `predict` give, as JSON data, text, CSV and COCO."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foveal.tasks.output import Predictions, Result, csv_file
from foveal.text import one_line

if TYPE_CHECKING:
    from foveal.tasks.detect.find import Found


def as_record(found: Found) -> dict[str, Any]:
    record = {
        **{"input": found.input, "width": found.width, "height": found.height},
        **{"count": len(found), "counts": found.counts},
        "boxes": [[round(value, 1) for value in box] for box in found.boxes.tolist()],
        "scores": [round(score, 4) for score in found.scores.tolist()],
        "labels": found.labels,
    }
    if found.category_ids.keys() & found.counts:
        record["category_ids"] = [found.category_ids.get(label) for label in found.labels]
    return record


def as_predictions(results: Iterable[Result], category_ids: Mapping[str, int | str]) -> Predictions:
    return Predictions(results, as_text, _as_csv, coco=partial(_as_coco, category_ids))


def _boxes(result: Result) -> Iterator[tuple[str, float, list[float]]]:
    return zip(result["labels"], result["scores"], result["boxes"], strict=True)


def as_text(result: Result) -> str:
    several = len(result["counts"]) > 1
    counts = ", ".join(f"{number:,} {label}" for label, number in result["counts"].items())
    lines = [f"{result['input']}: " + (counts if several else f"{result['count']:,} found")]
    for label, score, box in _boxes(result):
        lines.append(f"  {score:.2f}  {','.join(f'{value:.0f}' for value in box)}" + f"  {label}" * several)
    return "\n".join(map(one_line, lines))


def _as_csv(results: Sequence[Result]) -> bytes:
    with_ids = "category_ids" in results[0]
    rows: list[list[Any]] = [["input", "label", "count", "score", "x1", "y1", "x2", "y2", *["category_id"] * with_ids]]
    for result in results:
        name, counts = result["input"], result["counts"]
        for index, (label, score, box) in enumerate(_boxes(result)):
            rows.append([name, label, counts[label], score, *box, *result.get("category_ids", [])[index : index + 1]])
        rows += [[name, label, 0, *[""] * (5 + with_ids)] for label, number in counts.items() if not number]
    return csv_file(rows)


def _as_coco(known: Mapping[str, int | str], results: Sequence[Result]) -> dict[str, Any]:
    """A whole data set, which labelling tools open. Its annotations are also COCO's list of results."""
    labels = results[0]["counts"]
    taken = set(known.values()) if known.keys() & labels else set()
    spare = (number for number in count(1) if number not in taken)
    ids = {label: known[label] if label in known else next(spare) for label in labels}
    images, annotations = [], list[dict[str, Any]]()
    for number, result in enumerate(results, 1):
        facts = {key: result[key] for key in ("width", "height", "count")}
        images.append({"id": number, "file_name": Path(result["input"]).as_posix(), **facts})
        for label, score, (x1, y1, x2, y2) in _boxes(result):
            box = {"bbox": [x1, y1, round(x2 - x1, 1), round(y2 - y1, 1)], "area": round((x2 - x1) * (y2 - y1), 1)}
            links = {"id": len(annotations) + 1, "image_id": number, "category_id": ids[label]}
            annotations.append({**links, **box, "iscrowd": 0, "score": score})
    categories = [{"id": number, "name": label} for label, number in ids.items()]
    info = {"description": "Model-labelled by foveal find."}
    return {"info": info, "images": images, "categories": categories, "annotations": annotations}
