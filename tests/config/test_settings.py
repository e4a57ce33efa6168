import os
import sys

import pytest
from fuzzing import fuzz

from foveal.cli.arguments import parse
from foveal.config import TrainConfig, from_dict
from foveal.config.resolve import requested, require_applicable
from foveal.errors import ConfigError

CLEAN = "# A comment, café\nepochs: 3\nlr: 1e-3\noptim:\n  name: adamw\n  accumulate: 2\n"


def settings(path=None, **arguments):
    return from_dict(TrainConfig, requested(path, arguments))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("  ", "\t").encode(),
        b'{"epochs": 3.0, "lr": 0.001, "optim": {"name": "adamw"}, "optim.accumulate": "2"}',
    ],
)
def test_a_config_file_however_it_was_saved(tmp_path, content):
    (tmp_path / "run.yaml").write_bytes(content)
    assert settings(tmp_path / "run.yaml") == settings(epochs=3, lr=0.001, optim={"name": "adamw", "accumulate": 2})


def test_a_config_file_is_decoded_as_data_files_are(tmp_path):
    (tmp_path / "run.yaml").write_bytes("target: температура воздуха\n".encode("cp1251"))
    assert settings(tmp_path / "run.yaml").target == "температура воздуха"


def test_flags_override_the_file_setting_by_setting(tmp_path):
    (tmp_path / "run.yaml").write_text(CLEAN, encoding="utf-8")
    flags = (
        "train --minutes 2 --optim.weight_decay=0 --augment.flip data --arch.stride 2 --image-size 32x48 --model 007"
    )
    _, arguments = parse(flags.split())
    assert arguments.pop("data") == "data"
    found = settings(tmp_path / "run.yaml", **arguments)
    assert (found.epochs, found.minutes, found.image_size, found.model) == (None, 2, (32, 48), "007")
    assert (found.optim.name, found.optim.weight_decay, found.augment.flip) == ("adamw", 0, True)
    assert found.arch == {"stride": 2}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", r"run\.yaml.*Did you mean epochs"),
        ("optim:\n  nam: lamb", r"Did you mean optim\.name"),
        ("lr: 1\nflip: true", r"Did you mean augment\.flip"),
        ("optim:\n  name: sgd\n  epochs: 3", r"optim\.epochs"),
        ("optim: {name: sgd}\noptim.name: lamb", r"optim\.name is given twice"),
        ("epochs:\n  lr: 1", "indentation"),
        ("data: photos", "on the command line"),
        ('{"format_version": 1}', "--init"),
        ("minutes: 1:30", "minutes must be a number"),
        ("lr: 1e99", "lr must be at most"),
        ("optim: lamb", "optim must be a section"),
        ("epochs: 1\nlr: 1\nepochs: 2", "epochs is given twice"),
        ("optim: {name: sgd}\noptim: {accumulate: 2}", "optim is given twice"),
        ("optimizer: {name: sgd}", "Did you mean optim"),
        ("coords: &a [x]\nfeatures: *a", "aliases may stand only for single values"),
        ('lr: "\\U99999999"', "a character is not allowed"),
        pytest.param("#" * 100_001, "over the limit of 100,000 bytes", id="large"),
        ("epochs: [1", "line 1"),
        ("", "names and values"),
        ("epochs: 2.5", "epochs must be a whole number"),
        ("- epochs", "names and values"),
        ("lr: 0,001", "lr must be a number"),
        ("lr: .nan", "lr must be a number"),
        ("epochs: true", "epochs must be a whole number"),
        ("minutes: 0", "minutes must be above 0"),
        ("epochs: 1\nminutes: 1", "not both"),
        ("input: {fit: zoom}", "one of pad, stretch, crop"),
        ("epochs: !!python/name:os.getcwd", "tags, such as"),
        ("arch: " + "[" * 5000, "nested too deeply"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message) as raised:
        settings(tmp_path / "run.yaml")
    assert "run.yaml" in str(raised.value)


def test_a_value_means_in_a_file_what_it_means_after_a_flag(tmp_path):
    text = "epochs: 010\nimage-size: 32x48\ntarget: 2020\ncoords: [no, 007]\nsegment: {ignore: 255}\noptim:\naugment:\n"
    (tmp_path / "run.yaml").write_text(f"{text}  flip: 'Yes'\narch: {{mlp_ratio: 1e0}}\nlr: ~")
    flags = "--epochs 010 --image-size 32x48 --target 2020 --coords no,007 --segment.ignore 255 --augment.flip Yes"
    arguments = parse(["train", "data", *flags.split(), "--arch.mlp-ratio", "1e0"])[1]
    del arguments["data"]
    found = settings(tmp_path / "run.yaml")
    assert found == settings(**arguments)
    assert (found.epochs, found.image_size, found.target, found.coords) == (10, (32, 48), "2020", ("no", "007"))
    assert (found.segment.ignore, found.augment.flip, found.arch) == (("255",), True, {"mlp_ratio": 1.0})


@pytest.mark.parametrize(
    "text",
    [
        f"{CLEAN}image_size: [8, 16]\ncoords: [x, y]\narch:\n  depth: 2\naugment: {{flip: true}}\n",
        '{"model": "linear", "epochs": 3, "arch": {"depth": 2}, "input": {"channels": 1}, "unseen": ["a"]}',
    ],
    ids=["yaml", "json"],
)
def test_a_damaged_file_gives_settings_or_our_error(tmp_path, text):
    (path := tmp_path / "run.yaml").write_text(text, encoding="utf-8")
    assert fuzz(path, lambda: settings(path, model="linear"), rounds=100).keys() == {"read", "refused"}


def test_only_what_was_asked_for_is_requested(tmp_path):
    (tmp_path / "run.yaml").write_text("seed: 0\noptim: {name: muon}")
    arguments = parse(["train", "data", "--augment.flip", "false", "--coords", "x", "--coords", "y"])[1]
    del arguments["data"]
    asked = {"seed": 0, "optim": {"name": "muon"}, "augment": {"flip": False}, "coords": "x,y"}
    assert requested(tmp_path / "run.yaml", arguments) == asked


@pytest.mark.parametrize(
    "text",
    [
        "optim: {class_path: planted.Optim}",
        "class_path: planted.Optim",
        "optim: other.yaml",
        "arch: other.yaml",
        "coords+: [x]",
    ],
)
def test_a_config_file_imports_nothing_and_reads_no_other_file(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("class Optim: ...")
    (tmp_path / "other.yaml").write_text("name: sgd")
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=r"no setting named|must be a section"):
        requested("run.yaml", {})
    assert "planted" not in sys.modules


def test_a_models_options_and_the_environment_mean_nothing_to_the_parser(tmp_path, monkeypatch):
    for name, value in {"JSONARGPARSE_DEFAULT_ENV": "true", "FOVEAL_SEED": "5", "PYTEST_SEED": "5"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "run.yaml").write_text("arch: {class_path: planted.Optim, __path__: 1}\nmodel: ${oc.env:HOME}")
    asked = {"arch": {"class_path": "planted.Optim", "__path__": 1}, "model": "${oc.env:HOME}"}
    assert requested(tmp_path / "run.yaml", {}) == asked


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="it needs POSIX pipes")
def test_a_shells_pipe_is_read_but_a_named_one_is_not_waited_for(tmp_path):
    read, write = os.pipe()
    os.write(write, b"seed: 3")
    os.close(write)
    assert requested(f"/dev/fd/{read}", {}) == {"seed": 3}
    os.close(read)
    os.mkfifo(tmp_path / "run.yaml")
    with pytest.raises(ConfigError, match="a pipe or device"):
        requested(tmp_path / "run.yaml", {})


@pytest.mark.parametrize(
    ("key", "task", "modality", "message"),
    [
        ("cloud.points", "classify", "images", "for point clouds, but this run is on labelled images"),
        ("augment.flip", "regress", "table", "for images, but this run is on a table"),
        ("augment.mixup", "match", "images", "for labelled images, but this run is on images and captions"),
        ("series.span", "classify", "series", "for series labelled point by point, but this run is on series with one"),
        ("image_size", None, "clouds", r"for images, but this run is on point clouds\."),
    ],
)
def test_a_setting_with_no_effect_is_refused(key, task, modality, message):
    with pytest.raises(ConfigError, match=f"{key} is a setting {message}"):
        require_applicable(requested(None, {key: True if key == "augment.flip" else 4}), task, modality)


def test_a_setting_passes_while_some_task_may_use_it():
    require_applicable({"series": {"span": 8, "warp": 0.1}, "image_size": None}, None, "series")


@pytest.mark.parametrize(
    ("task", "modality"), [("count", "images"), ("classify", "audio"), ("classify", "table"), (None, "audio")]
)
def test_a_job_of_ones_own_may_use_any_setting(task, modality):
    asked = {"epochs": 1, "target": "y", "optim": {"accumulate": 2, "smoothing": 0}, "input": {"workers": 0}}
    require_applicable(asked, task, modality)
