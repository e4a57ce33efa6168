"""Build the kernels with AddressSanitizer and UBSan, and run their property tests. It needs Linux, g++ and CMake.

    python tests/sanitize.py [--build FOLDER] [pytest's arguments]

The installed binary stays as it is. FOVEAL_THOROUGH=1 makes five times as many cases.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind

ROOT = Path(__file__).resolve().parents[1]
# Python frees little at its exit. New memory is filled with NaN, so that a result shows if any was read or left unset.
ASAN_OPTIONS = "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=268435456:malloc_context_size=2"


def tool(name):
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    return found or sys.exit(f"There is no {name}. Install it.")


def build(folder):
    settings = {
        "CMAKE_CXX_COMPILER": tool("g++"),
        "FOVEAL_SANITIZE": "ON",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    defined = [f"-D{name}={value}" for name, value in settings.items()]
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(os.cpu_count())
    for step in (["-S", ROOT, "-B", folder, *defined], ["--build", folder, "--parallel", jobs]):
        if subprocess.run([tool("cmake"), *step]).returncode:
            sys.exit("The build failed.")
    return next(folder.glob("_native*.so"))


def library(name):
    return subprocess.check_output([tool("g++"), f"-print-file-name={name}"], encoding="utf-8").strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--build", type=Path, default=ROOT / "build" / "sanitize", metavar="FOLDER")
    options, rest = parser.parse_known_args()
    if sys.platform != "linux":
        sys.exit("The sanitizers are set up for Linux only.")
    environment = os.environ | {
        "FOVEAL_BINARY": str(build(options.build.resolve())),
        "FOVEAL_SANITIZE": "1",
        # Python itself was built with neither, and ASan has to find C++'s exceptions when it starts.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": ASAN_OPTIONS,
        "UBSAN_OPTIONS": "print_stacktrace=1",
        "OMP_WAIT_POLICY": "PASSIVE",
    }
    # A finding ends the process, and pytest's usual capture would take its report along.
    files = "tests/ops/test_kernel_properties.py", "tests/ops/test_kriging_op.py"
    tests = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *files, *rest]
    sys.exit(subprocess.run(tests, cwd=ROOT, env=environment).returncode)


if __name__ == "__main__":
    main()
