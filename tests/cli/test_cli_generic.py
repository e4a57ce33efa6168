"""The engine and the command line serve any task, since they name none."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch
from command_line import call, workplace

import foveal
from foveal.console import Console
from foveal.registry import MODALITIES, TASKS
from foveal.tasks.base import Metric, Task

SOURCE = Path(foveal.__file__).parent
GENERIC = [SOURCE / "engine" / f"{name}.py" for name in ("fit", "loop", "predictor", "run", "train")]
GENERIC += sorted(set((SOURCE / "cli").glob("*.py")) - {SOURCE / "cli" / "finding.py"})
OWN_COMMANDS = {"_find", "listops"}  # With finding.py: these commands are for one kind of data.
SPECIFIC_MODULE = re.compile(rf"foveal\.(tasks\.({'|'.join(TASKS)})\b|data\.(modalities|layouts)\.[a-z])")


def names_in(node):
    """A help text or a message is never just a name."""
    if isinstance(node, ast.Constant) and (node.value in TASKS or node.value in MODALITIES):
        yield node.value
    elif isinstance(node, ast.Import | ast.ImportFrom):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        yield from filter(SPECIFIC_MODULE.match, (prefix + alias.name for alias in node.names))
    elif not (isinstance(node, ast.FunctionDef) and node.name in OWN_COMMANDS):
        for child in ast.iter_child_nodes(node):
            yield from names_in(child)


@pytest.mark.parametrize("path", GENERIC, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_no_task_or_modality_is_named_in_code(path):
    verbs = ["detect"] * (path.name == "arguments.py")  # People type `foveal detect` for `foveal find`.
    assert list(names_in(ast.parse(path.read_bytes()))) == verbs


def test_the_scan_finds_names():
    code = "from foveal.tasks import match\nif kind in ('clouds', 'For clouds.'): import foveal.data.modalities.texts"
    assert list(names_in(ast.parse(code))) == ["foveal.tasks.match", "clouds", "foveal.data.modalities.texts"]


class Brightness(Task):
    """It says nothing about the command line."""

    name, annotations, head, metric = "brightness", "classify", "classify", Metric("error", "mean error")

    def predict(self, inputs, *, share=1.0):
        for names, _ in self.modality.read_inputs(inputs, False, Console()):
            yield from ({"input": name, "value": torch.tensor(share) / 4} for name in names)

    def evaluate(self, evaluation):
        return {"error": len(self.select(evaluation).records) / 3}


def test_a_new_task_gets_lines_json_csv_and_the_flags_of_its_methods(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(workplace(tmp_path))
    monkeypatch.setitem(TASKS._entries, Brightness.name, Brightness)
    config = Path("runs/bixt/config.json")
    saved = {key: value for key, value in json.loads(config.read_bytes()).items() if key != "checksum"}
    config.write_text(json.dumps(saved | {"task": Brightness.name}))
    predict = "predict", "runs/bixt", "a.png"
    assert call(capsys, *predict, "--share", 0.5).out == "a.png\t0.125\n"
    assert json.loads(call(capsys, *predict, "--json").out) == {"input": "a.png", "value": 0.25}
    call(capsys, *predict, "--out", "a.csv")
    assert Path("a.csv").read_text(encoding="utf-8-sig") == "input,value\na.png,0.25\n"
    assert "--top-k does not apply" in call(capsys, *predict, "--top-k", 2, status=2).err
    assert call(capsys, "eval", "runs/bixt", "photos").out == "Test mean error: 1.333\n"
    assert call(capsys, "eval", "runs/bixt", "photos", "--split", "all").out == "Mean error: 4\n"
