"""Reading what a run leaves in its folder."""

import hashlib
import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from PIL import Image
from safetensors.torch import load_file


def read(run, name):
    return json.loads(Path(run, name).read_bytes())


def history(run):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_bytes().splitlines()]


def weights(run):
    return load_file(Path(run, "model.safetensors"))


def outcome(run):
    """All that a finished run leaves, but for its times."""
    found = {path.name: path.read_bytes() for path in Path(run).iterdir()}
    rows = [row | {"seconds": 0} for row in history(run)]
    scores = read(run, "scores.json") | {"seconds": 0, "waited": 0}
    return found | {"metrics.jsonl": rows, "scores.json": scores, "report.html": None}


def digest_of(path):
    """How splits.json names a small image, in every release."""
    with Image.open(path) as image:
        return hashlib.sha256(f"{image.height} {image.width} {image.mode} ".encode() + image.tobytes()).hexdigest()[:16]


def assert_private(public, *secrets):
    """A published folder holds none of these paths or digests."""
    for path in filter(Path.is_file, public.rglob("*")):
        assert path.name not in ("splits.json", "scores.json", "report.html", "metrics.jsonl", "trainer_state.json")
        for secret in secrets:
            assert json.dumps(str(secret))[1:-1].encode() not in path.read_bytes(), path


@contextmanager
def without_charts():
    """Drawing a report's curves, or a table's maps, takes longer than a tiny run."""
    with (
        mock.patch("foveal.report.page.draw_curves", return_value=[]),
        mock.patch("foveal.report.regression._charts", return_value=[]),
    ):
        yield
