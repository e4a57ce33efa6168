import subprocess
import sys
from pathlib import Path

from foveal.data.dataset import Dataset


def run(code):
    subprocess.run([sys.executable, "-c", f"import sys; from foveal.registry import LAYOUTS; {code}"], check=True)


def test_no_layout_loads_torch():
    run("list(LAYOUTS.values()); assert 'torch' not in sys.modules")


def test_a_layout_loads_without_the_others():
    others = "{f'foveal.data.layouts.{name}' for name in ('boxes', 'captions', 'clouds', 'labels', 'masks', 'texts')}"
    run(f"LAYOUTS['series'], LAYOUTS['shards']; assert not {others} & sys.modules.keys()")


def test_a_name_of_any_bytes_can_be_printed():
    data = Dataset(Path(), "a list (\udce9.csv)", {}, ["Read \udce9."]).noting("Left out \udce9.")
    assert (data.layout, data.notes) == ("a list (\\xe9.csv)", ["Read \\xe9.", "Left out \\xe9."])
