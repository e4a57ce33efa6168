"""How the time to read tables, series, texts and clouds grows with ten times the data. About a minute.

    python benchmarks/scale_texts.py [--scale 1] [WORD ...]

"In all" is what a run does before its first step: reading, splitting, coding and fingerprints.
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from common import prepared, table
from openpyxl import Workbook

from foveal.data.io.tables import read_table
from foveal.data.layouts.clouds import read_clouds
from foveal.data.layouts.series import read_series
from foveal.data.layouts.texts import read_texts, write_listops

RANDOM = np.random.default_rng(0)


def numbers(count: int, between: str = ",") -> str:
    return between.join(map(str, RANDOM.normal(size=count).round(4).tolist()))


def words(count: int) -> str:
    return " ".join(f"w{word}" for word in RANDOM.zipf(1.5, count).tolist())


def lines(path: Path, head: str, body: Iterable[str]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(head + "".join(f"{line}\n" for line in body), encoding="utf-8")
    return path


def measurements(folder: Path, count: int) -> Path:
    rows = (f"{numbers(2)},{n % 28 + 1}/3/{1900 + n % 120},site {n % 50}" for n in range(count))
    return lines(folder / "a.csv", "zinc,x,day,site\n", rows)


def workbook(folder: Path, count: int) -> Path:
    sheet = (book := Workbook(write_only=True)).create_sheet()
    with open(measurements(folder, count), encoding="utf-8", newline="") as file:
        for row in csv.reader(file):
            sheet.append(row)
    book.save(folder / "a.xlsx")
    return folder / "a.xlsx"


def ts(folder: Path, count: int, length: int = 100) -> Path:
    rows = (f"{numbers(length)}:{numbers(length)}:{n % 4}" for n in range(count))
    return lines(folder / "a.ts", "@classLabel true 0 1 2 3\n@data\n", rows)


def ucr(folder: Path, count: int) -> Path:
    return lines(folder / "a_TRAIN.tsv", "", (f"{n % 4}\t" + numbers(100, "\t") for n in range(count)))


def long_form(folder: Path, count: int, channels: int = 3) -> Path:
    head = ",".join(["id", "time", "label", *(f"c{n}" for n in range(channels))]) + "\n"
    return lines(
        folder / "a.csv", head, (f"{n // 10},{n % 10},{n // 10 % 2},{numbers(channels)}" for n in range(count))
    )


def texts(folder: Path, count: int, length: int = 40) -> Path:
    return lines(folder / "a.csv", "text,label\n", (f'"{words(length)}, {n}",{n % 4}' for n in range(count)))


def records(folder: Path, count: int) -> Path:
    return lines(folder / "a.jsonl", "", (f'{{"text": "{words(40)}", "label": {n % 4}}}' for n in range(count)))


def files(folder: Path, count: int, suffix: str, content: Callable[[], str]) -> Path:
    for n in range(count):
        lines(folder / f"class{n % 4}" / f"{n}{suffix}", content(), [])
    return folder


def cloud(count: int, head: str = "", before: str = "") -> str:
    return head + "".join(f"{before}{x} {y} {z}\n" for x, y, z in RANDOM.normal(size=(count, 3)).round(4).tolist())


def mesh(count: int, suffix: str) -> str:
    if suffix == ".obj":
        return cloud(count, before="v ") + "".join(f"f {n} {n + 1} {n + 2}\n" for n in range(1, count - 1))
    ply = "ply\nformat ascii 1.0\nelement vertex {}\nproperty float x\nproperty float y\nproperty float z\n"
    ply += "element face {}\nproperty list uchar int vertex_indices\nend_header\n"
    head = (ply if suffix == ".ply" else "OFF\n{} {} 0\n").format(count, count - 2)
    return cloud(count, head) + "".join(f"3 {n} {n + 1} {n + 2}\n" for n in range(count - 2))


def meshes(suffix: str, folder: Path, count: int) -> Path:
    return files(folder, 8, suffix, lambda: mesh(count, suffix))


def pcd(count: int) -> str:
    return cloud(count, f"FIELDS x y z\nPOINTS {count}\nDATA ascii\n")


measured = partial(read_table, wanted=["zinc", "x", "day", "site"])
CASES: list[tuple[str, int, Callable[[Path, int], Path], Callable[[Path], Any]]] = [
    ("Table, rows", 20_000, measurements, measured),
    ("Workbook, rows", 2000, workbook, measured),
    (".ts, series", 1000, ts, read_series),
    (".ts, time points", 5000, lambda folder, n: ts(folder, 20, n), read_series),
    ("UCR text, series", 1000, ucr, read_series),
    ("Long-form table, rows", 20_000, long_form, read_series),
    ("Long-form table, channels", 500, lambda folder, n: long_form(folder, 80, n), read_series),
    ("CSV, texts", 10_000, texts, read_texts),
    ("CSV, words in a text", 5000, lambda folder, n: texts(folder, 20, n), partial(read_texts, unit="symbols")),
    ("JSON Lines, texts", 10_000, records, read_texts),
    ("Class folders, texts", 1000, lambda folder, n: files(folder, n, ".txt", lambda: words(200)), read_texts),
    ("ListOps, trees", 500, lambda folder, n: write_listops(folder, train=n, val=0, test=0), read_texts),
    ("XYZ, clouds", 200, lambda folder, n: files(folder, n, ".xyz", lambda: cloud(256)), read_clouds),
    ("XYZ, points", 10_000, lambda folder, n: files(folder, 8, ".xyz", lambda: cloud(n, "x y z\n")), read_clouds),
    ("PCD, points", 10_000, lambda folder, n: files(folder, 8, ".pcd", lambda: pcd(n)), read_clouds),
    *((f"{x[1:].upper()}, faces", 3000, partial(meshes, x), read_clouds) for x in (".off", ".obj", ".ply")),
]


def seconds(read: Callable[[Path], Any], path: Path) -> tuple[float, float]:
    began = time.process_time()
    read(path)
    middle = time.process_time()
    kind = {"input.kind": {read_series: "series", read_clouds: "clouds"}.get(read, "text")}
    roles = {"target": "zinc", "coords": "x,day", "features": "site"} if read is measured else kind
    symbols = {"text.unit": "symbols"} if "unit" in getattr(read, "keywords", ()) else {}
    prepared(path, **roles, **symbols).fingerprint("train")
    return middle - began, time.process_time() - middle


def rows(scale: float, chosen: list[str]) -> Iterator[list[str]]:
    for name, size, write, read in CASES:
        if chosen and not any(word in name for word in chosen):
            continue
        count, times = max(40, round(size * scale)), []
        for factor, repeats in ((1, 2), (10, 1)):
            with tempfile.TemporaryDirectory() as folder:
                path = write(Path(folder), factor * count)
                times.append(np.min([seconds(read, path) for _ in range(repeats)], axis=0))
        steps = (f"{small:.2f} → {large:.2f} s ({large / small:.0f}×)" for small, large in zip(*times, strict=True))
        yield [name, f"{count:,} → {10 * count:,}", *steps]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("words", nargs="*")
    arguments = parser.parse_args()
    table(["Data", "Size", "Reading, processor time", "In all"], rows(arguments.scale, arguments.words))
