"""Damaged tables, series, texts and clouds give sound input for a model, or one of our own errors."""

import csv
import io
import zipfile
from contextlib import suppress
from functools import cache

import openpyxl
import pytest
from cloud_files import CLOUDS, MESHES, WITH_NORMALS
from fuzzing import fuzz
from interruptions import calls_of, first_batches
from saved_folders import ROOT

import foveal
from foveal.data.layouts.clouds import has_clouds, read_clouds
from foveal.data.layouts.series import has_series, read_series, series_columns
from foveal.data.layouts.texts import has_texts, read_texts
from foveal.errors import DatasetError

TABLE = "x,day,zinc,use,split\n" + "".join(f'{i}.5,2024-01-{10 + i},{i * i},"a, {i % 2}",train\n' for i in range(13))
EUROPEAN = "# Soil\nx;day;zinc;use\nm;-;ppm;-\n" + "".join(
    f"{i},5;{10 + i}.1.24 2:30 PM;1.{i:03},5;é\n" for i in range(13)
)
LONG = "subject,trial,time,ax,label,split\n" + "".join(f"p,{i // 3},{i % 3},{i}.5,{i // 6},train\n" for i in range(9))
TEXTS = 'text,label,split\n"Fine, ""really""\nfine",pos,train\nDull é,1.0,train\nSo so,pos,test\n'
FILES = {
    "table": {
        "a.csv": TABLE,
        "b.csv": EUROPEAN + "Total;;3;\n",
        "c.txt": "# x day zinc use\n" + "".join(f'{i} 202401{10 + i}  {i * i} "a b"\n' for i in range(13)),
    },
    "series": {
        "a.ts": "@dimensions 2\n@equalLength true\n@classLabel true a b\n@data\n1.5,2,3:4,?,6:a\n1,2,3:4,5,6:b\n"
        "7,8,9:1,2,3:a\n",
        "b.ts": "@timeStamps true\n@classLabel true 1 2\n@data\n(0,1.5),(2,1.7),(7,1):(1,0.3),(2,?):1\n(0,1):(3,2):2\n"
        "(1,4):(2,5):2\n",
        "c.ts": "@timeStamps true\n@data\n(2024-01-31 10:00:00,1.5),(2024-01-31 10:00:02,2):a\n"
        "(2024-02-01 09:00:00,3):b\n(2024-02-02 09:00:00,4):b\n",
        "a_TRAIN.tsv": "1\t0.5\t0.25\t-1\n2\t0.1\t3e-2\tNaN\n1\t4\t5\t6\n",
        "b_TRAIN.txt": " 1.0e+00  0,5  0,25 1\n 2.0e+00  0,1  3 4\n 2.0e+00  5,5  6,5 7\n",
        "long.csv": LONG,
        "tidy.csv": "id;date;time;sensor;value;label\n1;31.1.2024;10:00;a;1,5;x\n1;31.1.2024;10:01;b;2;y\n"
        "1;1.2.2024;9:00;a;3;y\n",
        "ConfLong.txt": "".join(
            f"A01,010-000-024-033,63379022605{i}280329,27.05.2009 14:03:25:127,4.06,1.8,0.5,{x}\n"
            for i, x in enumerate(["walking", "lying", "walking"])
        ),
    },
    "text": {
        "a.csv": TEXTS,
        "b.tsv": 'sentence1\tsentence2\tlabel\n"Open quote\tsecond\t0\nplain\tshut"\t1\nthird\tone\t1\n',
        "a.jsonl": '{"text": "Fine\\n", "label": 1, "tags": [1]}\n{"text": "Dull", "label": false}\n',
        "a.json": '[{"text": "Fine", "label": 1}, {"text": "Dull", "label": "b"}]',
        "basic.tsv": "Source\tTarget\n( ( ( [MAX 2 ) 9 ) ] )\t9\n[SM 2 [MIN 4 7 ] ]\t6\n[MIN 6 7 ]\t6\n",
        "pairs.tsv": "1.0\tA\tB\tb'caf\\xc3\\xa9'\tb\"it's\"\n0.0\tC\tD\tb'a\\n'\tb'b'\n0.0\tE\tF\tb'c'\tb'd'\n",
    },
    "clouds": CLOUDS | WITH_NORMALS | MESHES,
}
POINTS = "0.5 1 2\n3 4.5 6\n7 8 9.5\n"
FOLDER = {
    **{f"{name}.xyz": POINTS for name in ("01/a", "01/b", "02/c")},
    **{f"{name}.seg": "0\n1\n1\n" for name in ("01/a", "01/b", "02/c")},
    "parts.txt": "0 wing\n1 tail\n",
    "train.json": '["01/a", "02/c"]',
    "test.txt": "01\\b.xyz\n",
    "synsetoffset2category.txt": "Plane\t01\nBag\t02\n",
}


@cache
def predictor_of(kind):
    return foveal.load(ROOT / "models" / kind, device="cpu")


def model_inputs(kind, path):
    """From a run, if the coding is fitted to the data: tables, series, pairs of texts and symbols."""
    quick = {"device": "cpu", "quiet": True, "batch_size": 2, "arch.embed_dim": 8}
    if kind == "table":
        return first_batches(1, path, target="zinc", coords="x,day", features="use", **quick)
    if kind == "series" or path.suffix == ".tsv":
        task = "segment" if path.suffix in (".csv", ".xlsx") or path.stem == "ConfLong" else "classify"
        return first_batches(
            1, path, task=task, input={"kind": kind, "val_fraction": 0.4}, **quick, **{"arch.depth": 1}
        )
    with calls_of(predictor_of(kind).model) as calls, suppress(foveal.FovealError):
        predictor_of(kind).predict(path)
    return calls


def read(kind, path):
    """As a run does: recognise the data, read it and code it."""
    has_clouds(path), has_series(path), series_columns(path), has_texts(path)
    if kind != "table":
        data = (
            read_clouds(path, mesh_points=8)
            if kind == "clouds"
            else (read_series if kind == "series" else read_texts)(path)
        )
        " ".join(data.notes).encode()
    with suppress(*() if kind == "table" else (DatasetError,)):  # Damage may leave too little to train on.
        assert all(x.isfinite().all() for batch in model_inputs(kind, path) for x in batch if x is not None)


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in FILES for name in FILES[kind]])
def test_a_damaged_file(tmp_path, record_property, kind, name):
    path = write(tmp_path / name, FILES[kind][name])
    assert model_inputs(kind, path)
    record_property("outcomes", dict(fuzz(path, lambda: read(kind, path), 5 if kind == "clouds" else 15, seed=name)))


@pytest.mark.parametrize("name", ["01/a.seg", "parts.txt", "train.json", "test.txt", "synsetoffset2category.txt"])
def test_a_damaged_file_beside_clouds(tmp_path, record_property, name):
    for file, content in FOLDER.items():
        write(tmp_path / file, content)
    record_property("outcomes", dict(fuzz(tmp_path / name, lambda: read("clouds", tmp_path), 5)))


@pytest.mark.parametrize(("kind", "text"), [("table", TABLE), ("series", LONG), ("text", TEXTS)], ids=range(3))
def test_a_damaged_workbook(tmp_path, record_property, kind, text):
    book, path, sheet = openpyxl.Workbook(), tmp_path / "a.xlsx", "xl/worksheets/sheet1.xml"
    for row in csv.reader(io.StringIO(text)):
        book.active.append([int(cell) if cell.isdigit() else cell for cell in row])
    book.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def pack(xml):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in (members | {sheet: xml}).items():
                archive.writestr(name, content)
        return buffer.getvalue()

    outcomes = fuzz(path, lambda: read(kind, path), 1)
    record_property(
        "outcomes", dict(outcomes + fuzz(path, lambda: read(kind, path), 3, pack=pack, content=members[sheet]))
    )
