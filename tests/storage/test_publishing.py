"""Exports go with their model, and a published folder has what prediction needs and nothing else."""

import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from command_line import call
from conftest import TINY
from interruptions import left_by_kills
from run_folders import assert_private
from saved_folders import CASES, DATA, ROOT, answers
from tiny_jobs import job
from untraced import without_tracing

import foveal
from foveal.errors import ConfigError, ModelError

THOROUGH = bool(os.environ.get("FOVEAL_THOROUGH"))
EXPORTS = {"model.pt2", "model.pt2.json", "large.pt2", "large.pt2.json"}
pytestmark = [pytest.mark.usefixtures("no_charts"), pytest.mark.filterwarnings("ignore:.*has not finished")]


@pytest.fixture
def untraced():
    with without_tracing():
        yield


@pytest.fixture
def exported(untraced, tmp_path):
    out = shutil.copytree(ROOT / "models/bixt", tmp_path / "out")
    foveal.export(out, format="pt2")
    foveal.export(foveal.load(out).model, out=out / "large.pt2")
    return out


def names(folder):
    return {path.name for path in folder.iterdir()}


def other_model():
    return foveal.create_model("bixt", num_classes=5, embed_dim=16, depth=1, num_heads=2)


def test_exports_go_with_their_model_and_other_files_stay(exported):
    foveal.export(ROOT / "models/defocus", out=exported / "another.pt2")
    mine = {"mine.onnx", "mine.onnx.json", "notes.txt"}
    for name in mine:
        (exported / name).write_text("{}")
    foveal.save(other_model(), exported, overwrite=True)
    assert names(exported) == mine | {"another.pt2", "another.pt2.json", "config.json", "model.safetensors"}


def test_a_run_that_fails_leaves_the_exports(exported):
    with pytest.raises(foveal.FovealError):
        foveal.train(exported / "nothing", out=exported, overwrite=True, quiet=True)
    assert names(exported) >= EXPORTS


def test_no_kill_leaves_an_export_beside_another_model_or_loses_it(exported):
    copies = left_by_kills(exported, lambda: foveal.save(other_model(), exported, overwrite=True))
    replaced = [len(foveal.load(copy).classes) == 5 for copy in copies]
    assert set(replaced) == {False, True}
    for copy, new in zip(copies, replaced, strict=True):
        assert not (new and names(copy) & EXPORTS)
        with pytest.raises(ModelError, match="already holds a model"):  # Any writer tidies the folder first.
            foveal.save(other_model(), copy)
        assert {name for name in names(copy) if "pt2" in name} == (set() if new else EXPORTS)


def test_an_export_of_a_stopped_run_goes_when_the_weights_change(untraced, stripes, tmp_path, monkeypatch):
    options = TINY | {
        "data": stripes,
        "epochs": 2,
        "input.train_on_val": True,
        "quiet": True,
    }  # The last epoch is kept.
    out, replace = tmp_path / "out", os.replace

    def stopping(old, new):
        replace(old, new)
        if Path(new).name == "metrics.jsonl":
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", stopping)
    with pytest.raises(KeyboardInterrupt):
        foveal.train(out=out, **options)
    monkeypatch.setattr(os, "replace", replace)
    early = foveal.load(out)
    foveal.export(early, format="pt2")
    foveal.train(out=out, resume=True, **options)
    with pytest.raises(ModelError, match="has been replaced since it was opened"):
        foveal.export(early, format="pt2")
    assert not names(out) & EXPORTS


@pytest.mark.parametrize("name", CASES)
def test_a_published_folder_gives_the_same_answers(name, tmp_path):
    source, case = ROOT / "models" / name, CASES[name]
    moved = {key: value for key, value in case.options.items() if key != "device"}
    foveal.export(source, format="folder", out=tmp_path / "first", include_rows=True, **moved)
    (again,) = foveal.export(tmp_path / "first", format="folder", out=tmp_path / "again", include_rows=True)
    shutil.rmtree(tmp_path / "first")
    record = json.loads((source / "splits.json").read_bytes()) if (source / "splits.json").exists() else {}
    assert_private(again.path, ROOT, tmp_path, *record.get("train", []))
    own, public = foveal.load(source, **case.options), foveal.load(again.path.rename(tmp_path / "moved"), device="cpu")
    assert answers(name, public) == answers(name, own)
    if case.data:
        found, wanted = (x.evaluate(DATA / case.data, split="all", quiet=True) for x in (public, own))
        assert found == wanted | ({} if name.startswith("regress") else {"seen_in_training": None})


@pytest.mark.parametrize("name", ["probe", "match", "detect"] if THOROUGH else ["probe"])
def test_a_published_folder_brings_its_local_backbone_and_none_of_its_history(name, tmp_path, capsys):
    options, public = job(name, tmp_path / "private") | {"epochs": 1}, tmp_path / "public"
    run = foveal.train(out=tmp_path / "private/run", **options)
    local = [options.pop(key) for key in ("backbone", "text_encoder") if key in options]
    for folder in local:
        (folder / "trainer_state.json").write_text("{}")
        settings = json.loads((folder / "config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps(settings | {"_name_or_path": str(folder)}))
    call(capsys, "export", run.folder, "--format", "folder", "--out", public, "--include-rows")
    assert_private(public, tmp_path, "private")
    for folder in (run.folder, *local):
        shutil.rmtree(folder)
    kept = {key: x for key, x in options.items() if not key.startswith("arch") and key != "model"}
    foveal.train(out=tmp_path / "more", init=public, **kept)
    foveal.export(tmp_path / "more", format="folder", out=public, overwrite=True, include_rows=True)
    assert_private(public, tmp_path, "private")
    assert len([path for path in public.iterdir() if path.is_dir()]) == len(local)


def test_a_text_encoder_brings_its_steps_and_no_checkpoint(tmp_path):
    encoder = shutil.copytree(ROOT / "backbones/bert", tmp_path / "bert")
    steps = {"Transformer": "", "Pooling": "pool"}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in steps.items()]
    (encoder / "modules.json").write_text(json.dumps(listed))
    for name in ("pool", "checkpoint-9"):
        (encoder / name).mkdir()
        (encoder / name / "config.json").write_text('{"pooling_mode_mean_tokens": true}')
    foveal.export(ROOT / "models/match", format="folder", out=tmp_path / "public", text_encoder=encoder)
    assert [path.parent.name for path in tmp_path.glob("public/*/*/config.json")] == ["pool"]


def test_publishing_again_replaces_the_model_and_keeps_the_rest(tmp_path):
    (tmp_path / "README.md").write_text("A model card.")
    foveal.export(ROOT / "models/prompts", format="folder", out=tmp_path, backbone=ROOT / "backbones/vit")
    with pytest.raises(ModelError, match="--overwrite"):
        foveal.export(ROOT / "models/bixt", format="folder", out=tmp_path)
    foveal.export(ROOT / "models/regress", format="folder", out=tmp_path, overwrite=True, include_rows=True)
    foveal.export(model := other_model(), format="folder", out=tmp_path, overwrite=True)
    assert names(tmp_path) == {"README.md", "config.json", "model.safetensors"}
    torch.testing.assert_close(foveal.load(tmp_path, device="cpu").model.state_dict(), model.state_dict())


@pytest.mark.parametrize(("format", "name"), [("folder", "public"), ("pt2", "zinc.pt2")])
def test_a_tables_rows_leave_its_folder_only_by_consent(format, name, untraced, tmp_path, capsys, monkeypatch):
    source, out = shutil.copytree(ROOT / "models/regress", tmp_path / "run"), tmp_path / name
    words = "export", source, "--format", format, "--out", out

    def answering(text, *, terminal):
        monkeypatch.setattr(sys, "stdin", type("Input", (io.StringIO,), {"isatty": lambda _: terminal})(text))

    with pytest.raises(ConfigError, match="include_rows=True"):
        foveal.export(source, format=format, out=out)
    answering("y\n", terminal=False)
    assert "--include-rows" in call(capsys, *words, status=2).err
    answering("\n", terminal=True)
    assert re.search(r"training rows.*\[y/N\]", call(capsys, *words, status=2).err)
    assert not out.exists()
    answering("y\n", terminal=True)
    call(capsys, *words)
    assert out.exists()
    assert foveal.export(source, format="pt2")[0].path.parent == source
