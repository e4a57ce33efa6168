"""How large the source, the manual and `train --help` are, in this checkout and in any others that are named."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from common import table


def sizes(root: Path) -> dict[str, int]:
    package, found = root / "src" / "foveal", {}
    for path in sorted(package.rglob("*.py")):
        part = path.relative_to(package).parts[0]
        name = f"Lines in {part}/" if (package / part).is_dir() else "Lines in other modules"
        found[name] = found.get(name, 0) + len(path.read_bytes().splitlines())
    command, variables = [sys.executable, "-m", "foveal", "train", "--help"], {"COLUMNS": "80"}
    if (python := root / ".venv" / "bin" / "python").exists():
        command[0] = str(python)
    shown = subprocess.run(command, env=os.environ | variables, capture_output=True, check=True).stdout
    return found | {
        "Lines of Python in src/": sum(found.values()),
        "Lines of train --help": len(shown.splitlines()),
        "Bytes of the manual": sum(path.stat().st_size for path in (root / "README.md", *root.glob("docs/**/*.md"))),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", type=Path, nargs="*", help="Checkouts, each with its .venv.")
    roots = [Path(__file__).parents[1], *parser.parse_args().others]
    columns = [sizes(root) for root in roots]
    names = sorted({name for column in columns for name in column})
    table(("", *(root.resolve().name for root in roots)), ([x, *(f"{c.get(x, 0):,}" for c in columns)] for x in names))
