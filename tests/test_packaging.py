"""What pyproject.toml says is true of the tree."""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
REQUIRED, EXTRAS = SETTINGS["project"]["dependencies"], SETTINGS["project"]["optional-dependencies"]
MODULES = {"pillow": "PIL", "pyyaml": "yaml", "scikit-learn": "sklearn"}
IMPORT = re.compile(r"^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?:  #.*)?$)", re.MULTILINE)


def modules_of(requirements):
    names = (re.match(r"[\w-]+", requirement)[0] for requirement in requirements)
    return {MODULES.get(name, name.replace("-", "_")) for name in names}


def test_the_dependencies_are_what_the_source_imports():
    source = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "src").rglob("*.py"))
    imported = {"".join(names) for names in IMPORT.findall(source)} - sys.stdlib_module_names - {"foveal"}
    optional = modules_of(EXTRAS["export"] + EXTRAS["heic"]) | {"triton"}  # torch brings Triton where it runs.
    optional |= {"openvino"}  # A peer for `foveal bench`.
    assert imported - optional | {"docstring_parser"} == modules_of(REQUIRED)  # jsonargparse uses it.


def test_every_dependency_has_a_lower_bound():
    everything = [*REQUIRED, *SETTINGS["build-system"]["requires"], *(x for extra in EXTRAS.values() for x in extra)]
    assert [x for x in everything if ">=" not in x and not x.startswith("foveal[")] == []


def test_the_tests_of_a_wheel_exist_and_need_the_kernels():
    files = re.findall(r"tests/\S+", " ".join(SETTINGS["tool"]["cibuildwheel"]["test-command"]))
    assert files
    for file in files:
        assert re.search(r"\bisa\b", (ROOT / file).read_text(encoding="utf-8")), file
