"""`foveal train --help` is one screen, and the rest comes by section."""

import re
from dataclasses import asdict

import pytest

from foveal.cli import main
from foveal.config import TrainConfig
from foveal.config.resolve import flatten

SETTING_FLAGS = {f"--{key.replace('_', '-')}" for key, _ in flatten(asdict(TrainConfig()))}


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def help_of(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        assert not stopped.value.code
        return capsys.readouterr().out

    return help_of


def listed(text):
    return re.findall(r"^  (--[\w.-]+)", text, re.MULTILINE)


def test_the_first_screen_has_the_common_flags_in_50_lines(help_of):
    text = help_of("train --help")
    assert len(text.splitlines()) <= 50
    assert max(map(len, text.splitlines())) <= 80
    assert {"--out", "--model", "--epochs", "--minutes", "--config", "--resume"} <= set(listed(text))


def test_the_sections_that_it_names_hold_every_flag_once(help_of):
    sections = re.findall(r"\w+", " ".join(help_of("train --help").split()).partition("The sections are")[2])
    flags = [flag for section in sections for flag in listed(help_of(f"train --help {section}"))]
    assert flags == listed(help_of("train --help all"))
    assert sorted(flags) == sorted(
        {*SETTING_FLAGS, "--out", "--config", "--resume", "--overwrite", "--quiet", "--arch.OPTION"}
    )


def test_every_setting_is_described(help_of, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    text = re.sub(r"\n {4,}", "  ", help_of("train --help all"))
    described = re.findall(r"^  (--[\w.-]+) \S+  +(?!Default)\S", text, re.MULTILINE)
    assert set(described) >= SETTING_FLAGS
    assert re.search(r"--optim.weight-decay X .*Default: 0.05\.", text)


@pytest.mark.parametrize(
    "line", ["train -h optim", "train --help=optim", "help train optim", "train data --help Optim"]
)
def test_the_ways_to_ask_for_a_section(help_of, line):
    assert help_of(line) == help_of("train --help optim")


@pytest.mark.parametrize("line", ["help train", "train --help photos/", "train --help --epochs 3", "train --epoch -h"])
def test_the_rest_of_a_command_line_does_not_stand_in_the_way(help_of, line):
    assert help_of(line) == help_of("train --help")
