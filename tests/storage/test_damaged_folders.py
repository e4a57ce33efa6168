"""Whatever a folder holds, using it gives a working model or an error that names the file."""

import json
import os
import random

import pytest
import torch
from folder_damage import GONE, Damage, after, copy_of, damaged, damages
from saved_folders import CASES

import foveal
from foveal.errors import ModelError
from foveal.storage.allocation import AllocationLimit

THOROUGH = bool(os.environ.get("FOVEAL_THOROUGH"))  # Tries every damage, which takes minutes.


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_no_damage_gives_a_traceback_or_nan(name, tmp_path):
    folder, every = copy_of(name, tmp_path / "model"), damages(name)
    faults = [
        (damage, use, outcome)
        for damage in (every if THOROUGH else random.Random(0).sample(every, 1))
        for use, outcome in after(name, folder, damage).items()
        if outcome not in ("works", "refused")
    ]
    assert faults == []


@pytest.mark.parametrize(
    ("name", "file", "place", "change", "message"),
    [
        ("bixt", "config.json", "model.options", GONE, "no entry 'options'"),
        ("bixt", "config.json", "model.options.embed_dim", 8192, "config.json"),
        ("bixt", "config.json", "preprocessing.height", 10**9, "at most 8,?192"),
        ("bixt", "config.json", "classes", ["red", "red"], "not all different"),
        ("bixt", "model.safetensors", "head.weight", "nan", r"model\.safetensors.*not finite"),
        ("bixt", "model.safetensors", "head.weight", "type", r"model\.safetensors.*int64"),
        ("prompts", "config.json", "model.backbone.name", r"\\host\share", "network path"),
        ("match", "config.json", "text_encoder.name", "//host/share", "network path"),
        ("segment", "config.json", "legend.colours", [0, 1, 2**24], "colour"),
        ("series", "config.json", "preprocessing.span", 0, "span"),
        ("series", "config.json", "kind", "sound", "kind.*sound"),
        ("regress", "config.json", "columns.gap", 0, "scales"),
        ("regress", "context.safetensors", "features", "infinite", r"context\.safetensors.*not finite"),
    ],
)
def test_the_cause_is_named(name, file, place, change, message, tmp_path):
    folder, place = copy_of(name, tmp_path / "model"), tuple(place.split(".")) if file.endswith("json") else (place,)
    with damaged(folder, Damage(file, place, change)), pytest.raises(ModelError, match=message):
        foveal.load(folder)


def test_finite_weights_that_give_nan_give_no_label(tmp_path):
    folder = copy_of("bixt", tmp_path / "model")
    with damaged(folder, Damage("model.safetensors", ("trunk.latents",), "huge")):
        predictor = foveal.load(folder)
    with pytest.raises(ModelError, match="answers with NaN"):
        predictor.predict(CASES["bixt"].sources)


def test_a_description_that_was_edited_on_purpose_opens(tmp_path):
    config = copy_of("bixt", tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"classes": ["../b", "CON"]}))
    assert foveal.load(config.parent).predict(CASES["bixt"].sources[0])[0]["label"] == "../b"


def test_building_is_stopped_before_it_outgrows_the_weights():
    weights = [torch.zeros(10, 10)]
    with AllocationLimit(weights), pytest.raises(ValueError, match="far larger"):
        torch.nn.Linear(2**20, 2**20)
    with AllocationLimit(weights), pytest.raises(ValueError, match="far larger"):
        [torch.zeros(1) for _ in range(10**9)]
