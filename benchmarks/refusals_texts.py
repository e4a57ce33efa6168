"""Cases for refusals.py: tables, series, texts and clouds past their limits."""

import io
import struct
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
from openpyxl import Workbook
from refusals_syntax import sparse, written

from foveal.data.io.tables import read_table
from foveal.data.layouts.clouds import read_clouds
from foveal.data.layouts.series import read_series
from foveal.data.layouts.texts import read_texts

TS = b"@classLabel true a\n@data\n"
PLY = b"ply\nformat %b 1.0\nelement vertex %d\nproperty float x\nproperty float y\nproperty float z\n%bend_header\n"


def _table(path: Path) -> partial:
    return partial(read_table, path, ["x", "y"])


def _workbook(folder: Path, rows: bytes, before: bytes = b"") -> partial:
    book = Workbook()
    book.active.append(["x", "y"])
    book.save(good := io.BytesIO())
    with zipfile.ZipFile(good) as source, zipfile.ZipFile(folder / "a.xlsx", "w", zipfile.ZIP_DEFLATED, True, 1) as out:
        for name in source.namelist():
            xml = source.read(name)
            out.writestr(
                name, before + xml.replace(b"</sheetData>", rows + b"</sheetData>") if "sheet1" in name else xml
            )
    return _table(folder / "a.xlsx")


def case_table_of_60_million_rows(folder: Path) -> partial:
    return _table(written(folder / "a.csv", b"x,y\n", b"1,2\n", 60_000_000))


def case_table_of_100_million_cells(folder: Path) -> partial:
    return _table(written(folder / "a.csv", b"x,y" + b",z" * 98 + b"\n", b"1," * 99 + b"1\n", 10**6))


def case_table_of_100_million_cells_between_spaces(folder: Path) -> partial:
    return _table(written(folder / "a.txt", b"x y" + b" z" * 98 + b"\n", b"1 " * 99 + b"1\n", 10**6))


def case_table_of_10_million_columns(folder: Path) -> partial:
    return _table(written(folder / "a.csv", b"x,y\n1,2\n", b'"1",', 10**7))


def case_workbook_that_unpacks_to_300_MB(folder: Path) -> partial:
    return _workbook(folder, b" " * 300_000_000)


def case_workbook_of_50_million_cells(folder: Path) -> partial:
    return _workbook(folder, b"<row>" + b"<c/>" * 50_000_000 + b"</row>")


def case_workbook_with_a_billionth_row(folder: Path) -> partial:
    return _workbook(folder, b'<row r="1000000000"><c><v>1</v></c></row>')


def case_workbook_with_rows_to_the_last_column(folder: Path) -> partial:
    return _workbook(folder, b"".join(b'<row r="%d"><c r="XFD%d"><v>1</v></c></row>' % (n, n) for n in range(2, 9000)))


def case_workbook_of_a_billion_entities(folder: Path) -> partial:
    entities = b"".join(b'<!ENTITY e%d "%b">' % (n, b"&e%d;" % (n - 1) * 10 if n else b"a") for n in range(10))
    return _workbook(folder, b'<row><c t="str"><v>&e9;</v></c></row>', b"<!DOCTYPE worksheet [%b]>" % entities)


def case_series_on_a_line_of_250_MB(folder: Path) -> partial:
    return partial(read_series, written(folder / "a.ts", TS, b"1.5,", 62_000_000, b"1:a\n"))


def case_series_of_5_million_channels(folder: Path) -> partial:
    return partial(read_series, written(folder / "a.ts", TS, b"1:", 5_000_000, b"a\n"))


def case_series_padded_to_a_billion_values(folder: Path) -> partial:
    return partial(read_series, written(folder / "a.ts", TS + b"1:" * 10_000, b"1,", 100_000, b"1:a\n"))


def case_series_by_the_40_million(folder: Path) -> partial:
    return partial(read_series, written(folder / "a_TRAIN.tsv", b"", b"1\t2\t3\n", 40_000_000))


def case_texts_by_the_10_million_with_emoji(folder: Path) -> partial:
    return partial(read_texts, written(folder / "a.csv", b"text,label\n", '"Fine, really 😀",pos\n'.encode(), 10**7))


def case_texts_by_the_10_million_in_JSON_Lines(folder: Path) -> partial:
    return partial(read_texts, written(folder / "a.jsonl", b"", b'{"text":"a","label":1}\n', 10**7))


def case_texts_with_a_million_classes(folder: Path) -> partial:
    rows = b"".join(b"Fine,%d\n" % n for n in range(10**6))
    return partial(read_texts, written(folder / "a.csv", b"text,label\n" + rows))


def case_texts_with_a_million_fields(folder: Path) -> partial:
    return partial(read_texts, written(folder / "a.jsonl", b"".join(b'{"f%d":1}\n' % n for n in range(10**6))))


def case_ListOps_of_20_GB(folder: Path) -> partial:
    return partial(read_texts, sparse(folder / "a.tsv", b"Source\tTarget\n[MAX 2 9 ]\t9\n" * 200, 2 * 10**10))


def case_ListOps_on_a_line_of_1_GB(folder: Path) -> partial:
    return partial(read_texts, sparse(folder / "a.tsv", b"Source\tTarget\n" + b"[MAX 2 9 ]\t9\n" * 200, 10**9))


def case_PLY_of_10_GB(folder: Path) -> partial:
    return partial(read_clouds, sparse(folder / "a.ply", PLY % (b"binary_little_endian", 10, b""), 10**10))


def case_PLY_of_80_million_points(folder: Path) -> partial:
    return partial(read_clouds, sparse(folder / "a.ply", PLY % (b"binary_little_endian", 8 * 10**7, b""), 96 * 10**7))


def case_PLY_of_250_million_triangles(folder: Path) -> partial:
    head = PLY % (b"binary_little_endian", 1, b"element face 1000000\nproperty list uchar uchar vertex_indices\n")
    return partial(read_clouds, written(folder / "a.ply", head + bytes(12), b"\xff" + bytes(255), 10**6))


def case_OFF_that_claims_a_billion_points(folder: Path) -> partial:
    return partial(read_clouds, written(folder / "a.off", b"OFF\n1000000000 0 0\n", b"1 2 3\n", 10**7))


def case_PCD_that_unpacks_to_4_GB(folder: Path) -> partial:
    head = b"FIELDS x y z\nPOINTS 4\nDATA binary_compressed\n"
    return partial(read_clouds, written(folder / "a.pcd", head + struct.pack("<II", 1, 2**32 - 1)))


def case_NPY_of_150_million_points(folder: Path) -> partial:
    header = {"descr": "<f2", "fortran_order": False, "shape": (150_000_000, 3)}
    np.lib.format.write_array_header_1_0(head := io.BytesIO(), header)
    return partial(read_clouds, sparse(folder / "a.npy", head.getvalue(), 9 * 10**8 + 128))


def case_XYZ_of_40_million_lines(folder: Path) -> partial:
    return partial(read_clouds, written(folder / "a.xyz", b"", b"1 2 3\n", 40_000_000))


def case_XYZ_on_a_line_of_250_MB(folder: Path) -> partial:
    return partial(read_clouds, written(folder / "a.xyz", b"", b"1 ", 125_000_000))


def case_XYZ_of_100_million_numbers_in_long_rows(folder: Path) -> partial:
    return partial(read_clouds, written(folder / "a.xyz", b"", b"1 " * 10_000 + b"\n", 10_000))


def case_cloud_of_a_million_parts(folder: Path) -> partial:
    points = np.zeros(10**6, [(field, "f4") for field in ("x", "y", "z", "label")])
    points["x"] = points["label"] = np.arange(10**6)
    np.save(folder / "a.npy", points)
    return partial(read_clouds, folder / "a.npy")
