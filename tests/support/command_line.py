"""Calling the command line in this process, among the saved models and the data of format_1."""

import shutil

from saved_folders import ROOT

from foveal.cli import main


def call(capsys, *words, status=0):
    found = main([str(word) for word in words])
    printed = capsys.readouterr()
    assert found == status, printed.err
    return printed


def workplace(root):
    """The data under its own names, the models in runs/, and the backbones."""
    shutil.copytree(ROOT / "data", root, dirs_exist_ok=True)
    shutil.copytree(ROOT / "models", root / "runs")
    shutil.copytree(ROOT / "backbones", root, dirs_exist_ok=True)
    shutil.copy(root / "photos/test/red/0.png", root / "a.png")
    return root
