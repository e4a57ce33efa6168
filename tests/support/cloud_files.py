"""One small cloud and one small mesh, in every format."""

import io
import struct

import numpy as np

POINTS = np.array([[0.5, -1.25, 2], [3, 4.5, -6], [0.125, 8, 9], [1, 1, 1.5]], dtype=np.float32)
NORMALS = np.array([[0, 0, 1], [0.6, 0.8, 0], [-1, 0, 0], [0, -1, 0]], dtype=np.float32)
BOTH = np.hstack([POINTS, NORMALS])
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


CLOUDS = {
    "plain.xyz": rows(POINTS),
    "upper.XYZ": rows(POINTS, "\t", after="\t\r").encode("utf-16"),
    "commas.txt": rows(POINTS, ", "),
    "european.csv": "Scan 4\n\nX (m);Y (m);Z (m)\n" + rows(POINTS, ";").replace(".", ",") + ";;\n",
    "unused.csv": "x,y,z,label,note\n" + rows(POINTS, ",", after=",,"),
    "decimal.txt": rows(POINTS).replace(".", ","),
    "reordered.csv": "id,z,y,x\n" + rows(POINTS[:, ::-1], ",", before="p,"),
    "units.csv": "x,y,z\nm,m,m\n" + rows(POINTS, ",").replace("-6", "\u22126"),
    "pandas.csv": ",0,1,2\n" + rows(POINTS, ",", before="7,"),
    "accounts.csv": "```csv\n" + rows(POINTS, ",").replace("-1.25", "(1.25)").replace("-6", "6-") + "```\n",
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
