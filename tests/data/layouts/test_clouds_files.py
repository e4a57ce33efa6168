import io
import struct
import subprocess
import sys

import numpy as np
import pytest

from foveal.data.layouts.clouds import load_cloud, read_clouds, write_labelled_ply
from foveal.errors import ConfigError, DatasetError

POINTS = np.array([[0.5, -1.25, 2], [3, 4.5, -6], [0.125, 8, 9], [1, 1, 1.5]], dtype=np.float32)
NORMALS = np.array([[0, 0, 1], [0.6, 0.8, 0], [-1, 0, 0], [0, -1, 0]], dtype=np.float32)
BOTH = np.hstack([POINTS, NORMALS])
LABELS = np.array([10, 2, 2, 10])
# A unit square at z = 0 that faces up, and a triangle of three times its area at z = 1 that faces down.
VERTICES = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1], [0, 2, 1], [3, 0, 1]], dtype=np.float32)
TRIANGLES = [[0, 1, 2], [0, 2, 3], [4, 5, 6]]
FACES = "4 0 1 2 3\n3 4 5 6\n"


def rows(values, between=" ", before="", after=""):
    return "".join(before + between.join(f"{value:g}" for value in row) + after + "\n" for row in values)


def ply(kind, count, fields="x y z", faces=0):
    properties = "".join(f"property float {field}\n" for field in fields.split())
    face = f"element face {faces}\nproperty list uchar int vertex_indices\n"
    return (
        f"ply\nformat {kind} 1.0\ncomment end_header\nelement vertex {count}\n{properties}{face}end_header\n".encode()
    )


def binary_mesh(order, polygons):
    faces = b"".join(struct.pack(f"{order}B{len(corners)}i", len(corners), *corners) for corners in polygons)
    kind = "binary_big_endian" if order == ">" else "binary_little_endian"
    return ply(kind, 7, faces=len(polygons)) + VERTICES.astype(order + "f4").tobytes() + faces


def pcd(kind, count=4, fields="x y z"):
    n = len(fields.split())
    return f"# PCD\nFIELDS {fields}\nSIZE{' 4' * n}\nTYPE{' F' * n}\nPOINTS {count}\nDATA {kind}\n".encode()


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


CLOUDS = {
    "plain.xyz": rows(POINTS),
    "upper.XYZ": rows(POINTS, "\t", after="\t\r").encode("utf-16"),
    "commas.txt": rows(POINTS, ", "),
    "european.csv": "Scan 4\n\nX (m);Y (m);Z (m)\n" + rows(POINTS, ";").replace(".", ",") + ";;\n",
    "unused.csv": "x,y,z,label,note\n" + rows(POINTS, ",", after=",,"),
    "decimal.txt": rows(POINTS).replace(".", ","),
    "reordered.csv": "id,z,y,x\n" + rows(POINTS[:, ::-1], ",", before="p,"),
    "pandas.csv": ",0,1,2\n" + rows(POINTS, ",", before="7,"),
    "commented.txt": "# z y x\n" + rows(POINTS[:, ::-1]),
    "colours.xyz": rows(POINTS, after=" 255 128 0"),
    "scans.pts": "3\n" + rows(POINTS[:3], after=" -90 1 2 3") + "1\n" + rows(POINTS[3:], after=" -90 1 2 3"),
    "half.npy": npy(POINTS.astype(np.float16)),
    "text.ply": ply("ascii", 4) + b"\n" + rows(POINTS).encode(),
    "wide.ply": (ply("ascii", 4).decode() + rows(POINTS)).encode("utf-16"),
    "text.pcd": pcd("ascii") + rows(POINTS).encode(),
    "vertices.off": "OFF\n4 0 0\n" + rows(POINTS),
    "vertices.obj": rows(POINTS, before="v "),
}
WITH_NORMALS = {
    "six.txt": rows(BOTH, ","),
    "nine.xyz": rows(np.hstack([POINTS, POINTS * 0 + 9, NORMALS])),
    "compare.txt": "//X Y Z Nx Ny Nz\n4\n" + rows(BOTH),
    "six.npy": npy(np.asfortranarray(BOTH)),
    "long.ply": ply("binary_big_endian", 4, "x y z nx ny nz") + (BOTH * [1, 1, 1, 5, 5, 5]).astype(">f4").tobytes(),
    "padded.pcd": pcd("binary", 4, "x y z normal_x normal_y normal_z") + BOTH.tobytes() + bytes(100),
    "normals.off": "NOFF 4 0 0\n" + rows(BOTH),
}
STL = "".join(
    f"facet normal 0 0 0\nouter loop\n{rows(VERTICES[corners], before=' vertex ')}endloop\nendfacet\n"
    for corners in TRIANGLES
)
MESHES = {
    "fused.off": "OFF7 2 0\n" + rows(VERTICES) + FACES,
    "colours.off": "# made\nCOFF\n\n7 2 9\n" + rows(VERTICES, after=" 1 2 3 255 # red") + FACES.replace("\n", " .5\n"),
    "text.ply": ply("ascii", 7, faces=2) + (rows(VERTICES) + FACES).encode(),
    "triangles.ply": binary_mesh("<", TRIANGLES),
    "mixed.ply": binary_mesh(">", [[0, 1, 2, 3], [4, 5, 6]]),
    "relative.obj": "mtllib absent.mtl\n"
    + rows(VERTICES[:4], "\t", before="v\t")
    + "f -4/1 -3/1 \\\n-2/1 -1/1\n"
    + rows(VERTICES[4:], before="v ")
    + "f 5//1 6//1 7//1\n",
    "text.stl": f"solid a\n{STL}endsolid a\n",
    "binary.stl": b"solid".ljust(80)
    + struct.pack("<I", 3)
    + b"".join(bytes(12) + VERTICES[corners].tobytes() + bytes(2) for corners in TRIANGLES),
}


@pytest.mark.parametrize("name", [*CLOUDS, *WITH_NORMALS])
def test_every_format_gives_the_points_in_order(write, name):
    item = load_cloud(write(name, (CLOUDS | WITH_NORMALS)[name]))
    assert (item.values.dtype, item.labels) == (np.float32, None)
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
    np.testing.assert_array_equal(item.values, [[1, 2, 3, 0, 0, 1], [np.nan] * 6, [4, 5, 6, 0, 0, 0]])
    assert item.labels.tolist() == [0, -1, 1]


def test_a_spreadsheet_error_is_a_gap_and_not_a_comment(write):
    values = load_cloud(write("a.csv", "x,y,z\n#DIV/0!,2,3\n4,5,6\n")).values
    np.testing.assert_array_equal(values, [[np.nan] * 3, [4, 5, 6]])


@pytest.mark.parametrize("offset", [0, 5_400_000.01])
def test_written_labels_and_survey_coordinates_come_back(write, offset):
    points = POINTS.astype(np.float64) + offset
    data = read_clouds(write("a.ply", write_labelled_ply(points, np.array([10, 2, -1, 10]), np.full((4, 3), 200))))
    (item,) = data.splits["train"]
    assert item.values.dtype == (np.float64 if offset else np.float32)
    np.testing.assert_array_equal(item.values, points)
    assert (data.parts, item.labels.tolist()) == (["2", "10"], [1, 0, -1, 1])


@pytest.mark.parametrize("field", ["label", "class", "part", "scalar_Classification", "scalar_Scalar_field"])
def test_a_property_labels_the_points(write, field):
    path = write("a.ply", ply("ascii", 4, f"x y z {field}") + rows(np.c_[POINTS, LABELS]).encode())
    assert read_clouds(path).splits["train"][0].labels.tolist() == [1, 0, 0, 1]


def test_a_mesh_with_labelled_vertices_gives_those_vertices(write):
    path = write("a.ply", ply("ascii", 7, "x y z label", 2) + (rows(VERTICES, after=" 1") + FACES).encode())
    np.testing.assert_array_equal(load_cloud(path).values, VERTICES)


BAD = {
    "empty.xyz": ("", "no rows"),
    "word.xyz": ("1 2 3\n\n4 five 6\n7 8 9\n", "line 3.*'five'"),
    "first.xyz": ("1 2\n4 5 6\n", "line 1"),
    "skipped.csv": ("x,y,z\n?,?,3\n4,5,6\n", "line 2"),
    "ragged.xyz": ("1 2 3\n4 5 6 7\n", "line 2.*3 values, not 4"),
    "thousands.txt": ("1,234\t0.5\t2\n", "two ways"),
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
    "zero.obj": (rows(VERTICES, before="v ") + "f 0 1 2\n", "line 8.*1 to 7"),
    "short.stl": (MESHES["binary.stl"][:-10], "224 bytes where"),
    "open.stl": ("solid a\n" + STL, "endsolid"),
    "short.pcd": (pcd("binary", 49_000_000) + bytes(12), "12 bytes of points where"),
    "huge.pcd": (pcd("binary_compressed") + struct.pack("<II", 1, 2**31), "over the limit"),
    "scan.las": ("LASF", "Convert it"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_by_name_and_cause(write, name):
    content, cause = BAD[name]
    with pytest.raises(DatasetError, match=f"{name}.*{cause}"):
        load_cloud(write(name, content))


def test_arrays_are_copied_and_arguments_checked():
    item = load_cloud(BOTH, name="mine")
    assert item.name == "mine"
    assert not np.shares_memory(item.values, BOTH)
    with pytest.raises(ConfigError, match="mesh_points"):
        load_cloud(POINTS, mesh_points=0)
    with pytest.raises(ConfigError, match="colours must be integers"):
        write_labelled_ply(POINTS, LABELS, np.full((4, 3), 0.5))


def test_reading_clouds_does_not_load_torch():
    subprocess.run(
        [sys.executable, "-c", "import sys, foveal.data.layouts.clouds; assert 'torch' not in sys.modules"], check=True
    )
