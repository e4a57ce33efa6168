import pytest

from foveal.cli.arguments import parse
from foveal.config import TrainConfig, from_dict
from foveal.errors import ConfigError
from foveal.runs.settings import requested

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
        ("optim: lamb", "optim must be a section"),
        ("epochs: 1\nlr: 1\nepochs: 2", "line 3: epochs is given twice"),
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
        ("epochs: !!python/name:os.getcwd", "line 1"),
        ("arch: " + "[" * 5000, "nested too deeply"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        settings(tmp_path / "run.yaml")
