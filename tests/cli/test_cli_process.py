"""The command's own process: what it imports, its streams, and Ctrl-C."""

import os
import subprocess
import sys

import pytest

from foveal.cli import flags

HEAVY = {"torch", "numpy", "PIL", "timm", "pandas", "matplotlib"}
RESULT = "from foveal.cli import commands, output; commands.RUN['info'] = lambda: output.to_stdout('猫 é'); "
MAIN = "import sys; from foveal.cli import main; sys.argv[1:] = ['info']; sys.exit(main())"
on_posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX signals or devices")


def python(code, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-c", code], **options)


def test_help_and_usage_errors_load_nothing_heavy():
    lines = [[], ["--version"], ["help", "eval"], ["trian"], ["eval"], ["train", "x", "--epochs", "0"]]
    lines += [[name, "--help"] for name in flags.COMMANDS] + [["train", "--help", "all"]]
    code = f"""
import contextlib, sys
from foveal.cli import main
for line in {lines}:
    with contextlib.suppress(SystemExit):
        main(line)
print(*sys.modules)
"""
    done = python(code, check=True)
    assert (done.stdout.count(b"usage: foveal"), done.stderr.count(b"Error: ")) == (len(lines) - 4, 3)
    assert not HEAVY & set(done.stdout.decode("latin-1").splitlines()[-1].split())


def test_ops_and_layers_load_nothing_heavier_than_torch():
    loaded = python("import sys, foveal; foveal.nn, foveal.ops; print(*sys.modules)", check=True).stdout.split()
    assert not {b"timm", b"PIL", b"matplotlib", b"torchvision"} & set(loaded)


@pytest.mark.parametrize(("encoding", "shown"), [("ascii", rb"\u732b \xe9"), ("cp1252", b"\\u732b \xe9")])
def test_a_terminal_that_lacks_a_script(encoding, shown):
    done = python(RESULT + MAIN, env=os.environ | {"PYTHONIOENCODING": encoding})
    assert (done.returncode, done.stdout.strip()) == (0, shown)


def test_a_closed_pipe_ends_it_quietly():
    read, write = os.pipe()
    os.close(read)
    done = python(RESULT + MAIN, stdout=write)
    os.close(write)
    assert (done.returncode, done.stderr) == (141, b"")


def test_it_runs_with_no_standard_streams():
    assert python(f"import sys; sys.stdout = sys.stderr = None; {RESULT}{MAIN}").returncode == 0


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_under_the_results_is_an_error_and_under_the_notes_is_not():
    note = "from foveal.console import Console; Console().say('Note'); "
    with open("/dev/full", "wb") as full:
        results, notes = python(RESULT + MAIN, stdout=full), python(note + RESULT + MAIN, stderr=full)
    assert (results.returncode, notes.returncode) == (2, 0)
    assert results.stderr.startswith(b"Error: Cannot write to standard output: No space")
    assert results.stderr.count(b"\n") == 1


@on_posix
def test_ctrl_c_inside_an_import_that_would_hide_it(tmp_path):
    slow = "import signal\ntry: signal.raise_signal(signal.SIGINT)\nexcept BaseException: raise ImportError"
    (tmp_path / "slow.py").write_text(slow)
    start = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    start += "from foveal.cli import commands; commands.RUN['info'] = lambda: __import__('slow'); "
    done = python(start + MAIN, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (130, b"Stopped.\n")
