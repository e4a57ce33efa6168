"""Shards from WebDataset's own writer, and a web server for them."""

import io
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import webdataset
from PIL import Image

COLOURS = {"red": (220, 0, 0), "green": (0, 220, 0), "blue": (0, 0, 220), "yellow": (220, 220, 0)}


def square(number):
    """A noisy PNG in the colour of this number."""
    pixels = list(COLOURS.values())[number % 4] + np.random.default_rng(number).integers(0, 30, (16, 16, 3))
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def classed(number):
    return {"cls": number % 4}


def captioned(number):
    name = list(COLOURS)[number % 4]
    return {"txt": f"a {name} square\n{name}", "json": {"caption": name, "url": "x"}}


def write_shard(path, numbers, fields=classed, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file, webdataset.TarWriter(file, compress=path.name.endswith("gz"), **options) as writer:
        for number in numbers:
            sample = {"__key__": f"{number:05}", "png": square(number), **fields(number)}
            writer.write({key: value for key, value in sample.items() if value is not None})
    return str(path)


def write_shards(folder, name, sizes, fields=classed, first=0, suffix=".tar"):
    starts = first + np.cumsum([0, *sizes])
    return [
        write_shard(folder / f"{name}-{i:02}{suffix}", range(starts[i], starts[i + 1]), fields)
        for i in range(len(sizes))
    ]


@contextmanager
def serving(root):
    """`server.faults` has what to do to the next requests for shards: a status, or "cut". `server.asked` is a log."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = root / self.path.partition("?")[0].lstrip("/")
            start = int(re.findall(r"\d+", self.headers.get("Range", "0"))[0]) * server.ranges
            server.asked.append((path.name, start))
            fault = server.faults.pop(0) if server.faults and ".tar" in path.name else None
            if isinstance(fault, int) or not path.is_file():
                return self.send_error(fault or 404)
            content = path.read_bytes()
            self.send_response(206 if start else 200)
            if start:
                self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
            self.send_header("Content-Length", str(len(content) - start))
            self.end_headers()
            self.wfile.write(content[start : start + 5000 if fault else None])

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.faults, server.asked, server.ranges = [], [], True
    server.handle_error = lambda *_: None  # Readers hang up when they have enough.
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
