import re
import shlex
from pathlib import Path

import pytest

import foveal
from foveal.cli.arguments import parse
from foveal.config.resolve import requested

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
TEXT = "\n".join(path.read_text(encoding="utf-8") for path in PAGES if path.name != "extending.md")  # It has its own.


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL)


@pytest.mark.parametrize("code", blocks("python"), ids=range(len(blocks("python"))))
def test_python_examples_run(code):
    names = {}
    exec(code, names)
    assert names["foveal"] is foveal


COMMANDS = re.findall(r"^(?:\$ )?foveal ([^#\n]+)", "".join(blocks("sh") + blocks("console")), re.MULTILINE)


@pytest.mark.parametrize("line", COMMANDS)
def test_commands_parse(line):
    assert parse(shlex.split(line))[0] == line.split()[0]


def test_the_config_example_is_valid(tmp_path):
    (tmp_path / "run.yaml").write_text(blocks("yaml")[0])
    assert requested(tmp_path / "run.yaml", {})["optim"] == {"name": "adamw", "accumulate": 2}


def test_the_files_on_the_architecture_page_exist():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    files = re.findall(r"^\| \d+ \| `(\S+)`", page, re.MULTILINE)
    assert files
    assert [file for file in files if not (ROOT / "src" / "foveal" / file).is_file()] == []


def test_every_public_name_is_on_the_api_page():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in [*foveal.__all__, *foveal.nn.__all__, *foveal.ops.__all__] if f".{name}" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], path
