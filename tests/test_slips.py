"""Slips that would quietly cost a file or give a wrong answer."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import randomised
from PIL import Image

import foveal
from foveal.cli import main
from foveal.data.io.clouds.columns import read_columns
from foveal.errors import DatasetError
from foveal.models import registry


def test_predictions_never_replace_a_data_sets_own_masks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    foveal.save(foveal.create_model("bixt", task="segment", num_classes=2, depth=1), "model", image_size=16)
    for name in ("images", "masks"):
        Path(name).mkdir()
        Image.new("L", (16, 16), 7).save(f"{name}/a.png")
    own = Path("masks/a.png").read_bytes()
    assert main(["predict", "model", "images", "--overwrite"]) == 2
    assert "would be lost" in capsys.readouterr().err
    assert Path("masks/a.png").read_bytes() == own
    shutil.rmtree("masks")
    assert [main(["predict", "model", "images", "--overwrite"]) for _ in range(2)] == [0, 0]


def test_predictions_never_replace_a_part_of_a_model(stripes, tmp_path, capsys):
    model = foveal.save(foveal.create_model("bixt", num_classes=2, depth=1), tmp_path, image_size=16)
    assert main(["predict", str(model), str(stripes), "--out", str(model / "config.json"), "--overwrite"]) == 2
    assert "a part of the model" in capsys.readouterr().err


@pytest.mark.parametrize("first", [0, 1])
def test_row_numbers_are_not_taken_for_x(tmp_path, first):
    points = np.random.default_rng(0).random((20, 3))
    np.savetxt(path := tmp_path / "a.txt", np.c_[np.arange(20) + first, points])
    with pytest.raises(DatasetError, match="counts the rows"):
        read_columns(path)
    path.write_text("id x y z\n" + path.read_text("utf-8"), "utf-8")
    np.testing.assert_allclose(read_columns(path).points, points, atol=1e-6)


def test_the_manuals_trunk_ignores_padding_and_a_files_name_is_pointed_out(tmp_path):
    page = (Path(__file__).parents[1] / "docs" / "extending.md").read_text("utf-8")
    for _ in range(2):  # As a notebook's cell may be.
        exec(re.search(r"## A trunk.*?```python\n(.*?)```", page, re.DOTALL)[1], {})
    try:
        model = randomised(foveal.create_model("pooling", kind="text", num_classes=2))
        predictor = foveal.load(foveal.save(model, tmp_path / "model"))
        alone, padded = (predictor.predict(texts)[0]["score"] for texts in (["good"], ["good", "long " * 50]))
        assert alone == pytest.approx(padded, abs=1e-5)
        assert 0.5 < alone < 1
        (tmp_path / "a.txt").touch()
        with pytest.warns(UserWarning, match="give a Path"):
            predictor.predict(str(tmp_path / "a.txt"))
    finally:
        del registry.MODELS["pooling"], registry.TRUNKS["pooling"]
