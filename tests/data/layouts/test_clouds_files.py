import struct
from itertools import pairwise

import laspy
import numpy as np
import pytest
from cloud_files import (
    BOTH,
    CLOUDS,
    FACES,
    MESHES,
    POINTS,
    STL,
    VERTICES,
    WITH_NORMALS,
    binary_mesh,
    npy,
    pcd,
    ply,
    rows,
)

from foveal.data.io.clouds import read_shape
from foveal.data.layouts.clouds import load_cloud, read_clouds, write_labelled_ply
from foveal.errors import DatasetError

LABELS = np.array([10, 2, 2, 10])
UTM = np.array([512_743.613, 5_403_547.331, 308.68])


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", [*CLOUDS, *WITH_NORMALS])
def test_every_format_gives_the_points_in_order(write, name):
    item = load_cloud(write(name, (CLOUDS | WITH_NORMALS)[name]))
    assert item.values.dtype == np.float32
    np.testing.assert_allclose(item.values, POINTS if name in CLOUDS else BOTH, atol=1e-6)


def test_a_mesh_is_sampled_by_area_with_its_faces_normals(write):
    values = load_cloud(write("a.off", MESHES["fused.off"]), mesh_points=8000).values
    square, triangle = values[values[:, 2] == 0], values[values[:, 2] == 1]
    assert (len(values), len(square) + len(triangle)) == (8000, 8000)
    assert len(square) == pytest.approx(2000, rel=0.06)
    np.testing.assert_allclose(square.mean(0), [0.5, 0.5, 0, 0, 0, 1], atol=0.03)
    np.testing.assert_allclose(triangle.mean(0), [1, 2 / 3, 1, 0, 0, -1], atol=0.03)
    assert (triangle[:, 0] / 3 + triangle[:, 1] / 2).max() <= 1 + 1e-6


@pytest.mark.parametrize("name", MESHES)
def test_a_mesh_gives_the_same_points_in_every_format(write, name):
    expected = load_cloud(write("a.off", MESHES["fused.off"])).values
    np.testing.assert_array_equal(load_cloud(write(name, MESHES[name])).values, expected)


def test_compressed_pcd_with_literal_short_and_overlapping_runs(write):
    x = np.float32([1, 2, 3, 4]).tobytes()
    # x as it is; y as two copies of its halves; z as one value, and a copy that overlaps itself.
    packed = b"\x0f" + x + b"\xc0\x07" + b"\xc0\x17" + b"\x03" + struct.pack("<f", 7) + b"\xe0\x03\x03"
    path = write("a.pcd", pcd("binary_compressed") + struct.pack("<II", len(packed), 48) + packed)
    assert load_cloud(path).values.tolist() == [[1, 3, 7], [2, 4, 7], [3, 1, 7], [4, 2, 7]]


def test_points_that_are_not_finite_keep_their_rows(write):
    body = b"1 2 3 0 0 2 5\nnan 1 inf 0 0 1 5\n4 5 6 nan nan nan 7\n"
    (item,) = read_clouds(write("a.pcd", pcd("ascii", 3, "x y z normal_x normal_y normal_z label") + body)).splits[
        "train"
    ]
    np.testing.assert_array_equal(item.input.values, [[1, 2, 3, 0, 0, 1], [np.nan] * 6, [4, 5, 6, 0, 0, 0]])
    assert item.target.tolist() == [0, -1, 1]


def test_a_spreadsheet_error_is_a_gap_and_not_a_comment(write):
    values = load_cloud(write("a.csv", "x,y,z\n#DIV/0!,2,3\n4,5,6\n")).values
    np.testing.assert_array_equal(values, [[np.nan] * 3, [4, 5, 6]])


@pytest.mark.parametrize("offset", [0, 5_400_000.01])
def test_written_labels_and_survey_coordinates_come_back(write, offset):
    points = POINTS.astype(np.float64) + offset
    data = read_clouds(write("a.ply", write_labelled_ply(points, np.array([10, 2, -1, 10]), np.full((4, 3), 200))))
    (item,) = data.splits["train"]
    assert item.input.values.dtype == (np.float64 if offset else np.float32)
    np.testing.assert_array_equal(item.input.values, points)
    assert (data.meta.parts, item.target.tolist()) == (["2", "10"], [1, 0, -1, 1])


@pytest.mark.parametrize("field", ["label", "class", "part", "scalar_Classification", "scalar_Scalar_field"])
def test_a_property_labels_the_points(write, field):
    path = write("a.ply", ply("ascii", 4, f"x y z {field}") + rows(np.c_[POINTS, LABELS]).encode())
    assert read_clouds(path).splits["train"][0].target.tolist() == [1, 0, 0, 1]


def test_a_mesh_with_labelled_vertices_gives_those_vertices(write):
    path = write("a.ply", ply("ascii", 7, "x y z label", 2) + (rows(VERTICES, after=" 1") + FACES).encode())
    np.testing.assert_array_equal(load_cloud(path).values, VERTICES)


@pytest.mark.parametrize("sizes", [[4, 3, 5, 4, 3], [4, 4], [5], [3, 5, 4]], ids=str)
def test_polygons_are_fans_in_the_files_order(write, sizes):
    """Saved models were trained on the points that this order gives."""
    polygons = [np.random.default_rng(seed).permutation(7)[:size].tolist() for seed, size in enumerate(sizes)]
    fans = [[first, *pair] for first, *rest in polygons for pair in pairwise(rest)]
    counted = rows(VERTICES) + rows([len(corners), *corners] for corners in polygons)
    materials = (f"usemtl m{at % 2}\n" + rows([np.add(x, 1)], before="f ") for at, x in enumerate(polygons))
    files = {
        "a.off": f"OFF 7 {len(sizes)} 0\n{counted}",
        "a.obj": rows(VERTICES, before="v ") + "".join(materials),
        "a.ply": ply("ascii", 7, faces=len(sizes)) + counted.encode(),
        "b.ply": binary_mesh("<", polygons),
    }
    for name, content in files.items():
        assert read_shape(write(name, content)).triangles.tolist() == fans


def test_a_mesh_opens_no_other_file(write, monkeypatch):
    write("a.mtl", "newmtl m\nmap_Kd a.png\n"), write("a.png", "")
    textured = MESHES["text.ply"].replace(b"comment", b"comment TextureFile a.png\ncomment")
    paths = write("a.obj", "mtllib a.mtl\nusemtl m\n" + MESHES["relative.obj"]), write("a.ply", textured)
    before, opened, real = list(map(load_cloud, paths)), [], open
    monkeypatch.setattr("builtins.open", lambda path, *a, **k: opened.append(str(path)) or real(path, *a, **k))
    for path, item in zip(paths, before, strict=True):
        np.testing.assert_array_equal(load_cloud(path).values, item.values)
    assert set(opened) <= set(map(str, paths))


@pytest.mark.parametrize("head", [ply("ascii", 1), pcd("ascii", 1)], ids=["ply", "pcd"])
def test_text_keeps_more_digits_than_its_declared_type(write, head):
    path = write("a." + ("ply" if head.startswith(b"ply") else "pcd"), head + b"512743.61  5403547.33\t308.68\n")
    assert read_shape(path).points.tolist() == [[512743.61, 5403547.33, 308.68]]


def write_las(path, classes, point_format=1):
    scan = laspy.create(point_format=point_format)
    scan.header.offsets, scan.header.scales = UTM, [0.001] * 3
    scan.x, scan.y, scan.z = (POINTS + UTM).T
    scan.classification = classes
    path.parent.mkdir(exist_ok=True)
    scan.write(path, laz_backend=laspy.LazBackend.Lazrs)
    return path


@pytest.mark.parametrize(("name", "point_format"), [("a.las", 1), ("a.laz", 3), ("a.LAZ", 6)])
def test_lidar_keeps_its_classes_and_its_millimetres(tmp_path, name, point_format):
    data = read_clouds(path := write_las(tmp_path / name, [2, 0, 6, 2], point_format))
    np.testing.assert_allclose(data.records[0].input.values, POINTS + UTM, rtol=0, atol=1e-6)
    assert (data.meta.parts, data.records[0].target.tolist()) == (["0", "2", "6"], [1, 0, 2, 1])
    path.write_bytes(path.read_bytes()[:-28])
    with pytest.raises(DatasetError, match=f"{name} cannot be read"):
        load_cloud(path)


@pytest.mark.parametrize("only", [0, 1])
def test_unclassified_lidar_in_class_folders_has_no_labels_of_points(tmp_path, only):
    for tree in ("oak", "pine"):
        write_las(tmp_path / tree / "a.las", [only] * 4)
    assert [(x.label, x.target) for x in read_clouds(tmp_path).records] == [("oak", None), ("pine", None)]


BAD = {
    "empty.xyz": ("", "no rows"),
    "word.xyz": ("1 2 3\n\n4 five 6\n7 8 9\n", "'five'"),
    "first.xyz": ("1 2\n4 5 6\n", "'1 2' is not a row"),
    "ragged.xyz": ("1 2 3\n4 5 6 7\n", "only 3 of 4 values"),
    "thousands.txt": ("1,234\t5.678\t2\n", "could be 1234"),
    "unnamed.csv": ("a,b,c\n1,2,3\n", "Name the coordinates"),
    "short.pts": ("5\n" + rows(POINTS), "4 points where its header calls for 5"),
    "gaps.xyz": ("nan nan nan\n", "no point whose"),
    "turned.npy": (npy(np.ones((3, 100))), "Transpose"),
    "stack.npy": (npy(np.ones((5, 100, 3))), "stack"),
    "pickle.npy": (npy(np.array([{}])), "never loaded"),
    "short.npy": (npy(POINTS)[:-4], "44 bytes where"),
    "huge.npy": (npy(POINTS).replace(b"(4, 3), }" + b" " * 10, b"(40000000000, 3), }"), "over the limit"),
    "huge.ply": (ply("binary_little_endian", 10**12), "over the limit"),
    "large.ply": (ply("binary_little_endian", 49_000_000), "ends before"),
    "short.ply": (ply("ascii", 9) + rows(POINTS).encode(), "4 lines of data where"),
    "corner.ply": (binary_mesh("<", [[0, 1, -1]]), "outside its 7 vertices"),
    "huge.off": ("OFF\n99999999999 1 0\n", "over the limit"),
    "short.off": (MESHES["fused.off"].removesuffix("3 4 5 6\n"), "8 lines of vertices and faces where"),
    "flat.off": ("OFF\n7 1 0\n" + rows(VERTICES) + "3 0 0 1\n", "none with an area"),
    "zero.obj": (rows(VERTICES, before="v ") + "f 0 1 2\n", "outside its 7 vertices"),
    "short.stl": (MESHES["binary.stl"][:-10], "224 bytes where"),
    "open.stl": ("solid a\n" + STL, "endsolid"),
    "short.pcd": (pcd("binary", 49_000_000) + bytes(12), "12 bytes of points where"),
    "huge.pcd": (pcd("binary_compressed") + struct.pack("<II", 1, 2**31), "over the limit"),
    "beyond.obj": (rows(VERTICES, before="v ") + "f 1 2 8\n", "outside its 7 vertices"),
    "two.obj": ("v 1 2\nv 3 4\n", "column"),
    "scan.e57": ("ASTM-E57", "Convert it"),
    "stub.las": ("LASF", "valid LAS"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_by_name_and_cause(write, name):
    content, cause = BAD[name]
    with pytest.raises(DatasetError, match=f"{name}.*{cause}"):
        load_cloud(write(name, content))


def test_arrays_are_copied():
    item = load_cloud(BOTH, name="mine")
    assert item.name == "mine"
    assert not np.shares_memory(item.values, BOTH)


@pytest.mark.parametrize(
    ("header", "end"),
    [
        ("id,x,y,z", "Total,9,9,9\n"),
        ("id,x,y,z", 'Sum,9,9,9\n"Mean",1,1,1\n\n'),
        ("id,x,y,z", "# 7,9,9,9\n"),
        (",0E+00,1,2", ""),
        (",0.0,1.0,2.0", ""),
        (",０,１,２", ""),
    ],
)
def test_totals_and_headers_are_no_points(write, header, end):
    body = "".join(f"{at},{x},{y},{z}\n" for at, (x, y, z) in enumerate(POINTS))
    np.testing.assert_allclose(load_cloud(write("a.csv", f"{header}\n{body}{end}")).values, POINTS, atol=1e-6)
