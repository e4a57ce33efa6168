"""Writers of tiny detection datasets."""

import json

from PIL import ExifTags, Image

from foveal.data.layouts.boxes import read_boxes

SIZE = (100, 50)
DOG = ("dog", (10.0, 5.0, 50.0, 25.0))
DOG_ROW = "1 0.3 0.3 0.4 0.4\n"
NAMES = "cat\ndog\n"


def photo(path, size=SIZE, orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation or 1
    Image.new("L", size).save(path, **({"exif": exif} if orientation else {}))


def build(root, files):
    """Write each text, and an image for each name whose content is None."""
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            photo(path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def xml(boxes=(DOG,), size=SIZE, filename="", extra=""):
    """The first object's <bndbox> is on line 5."""
    objects = "".join(
        f"<object><name>{label}</name>{extra}\n<bndbox>"
        + "".join(f"<{tag}>{v}</{tag}>" for tag, v in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
        + "</bndbox></object>\n"
        for label, corners in boxes
    )
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>" if size else ""
    return f"<annotation>\n<filename>{filename}</filename>\n{stated}\n{objects}</annotation>\n"


def coco(name="a.jpg", image=None, **annotation):
    data = {
        "images": [{"id": 0, "file_name": name, **(image or {})}],
        "categories": [{"id": 90, "name": "dog"}],
        "annotations": [{"image_id": 0, "category_id": 90, "bbox": [10, 5, 40, 20], **annotation}],
    }
    return json.dumps(data)


def only_boxes(source):
    (scene,) = (record.target for record in read_boxes(source).splits["train"])
    return [box[:2] for box in scene.boxes]


def box_classes(data):
    return sorted({box.label for record in data.records for box in record.target.boxes})
