PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*)

# Most modules of the dependencies are never imported. Python compiles the others on first use, and must keep them.
INSTALL := $(BIN)/pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint pytest sanitize

# make demo, or make demo DATA=my/photos. The shell reads DATA from the environment, so any path is safe.
demo: .venv/installed
	@$(BIN)/foveal demo $${DATA:+"$$DATA"}

# Side by side, since the linters use one core.
test: .venv/installed-dev
	@$(MAKE) --no-print-directory -j2 lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Test files run side by side, on a thread each. The kernels' tests ask for more threads themselves.
pytest: .venv/installed-dev
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

# The kernels under AddressSanitizer and UBSan. It needs Linux and g++.
sanitize: .venv/installed-dev
	$(BIN)/pip install -q cmake nanobind
	$(BIN)/python tests/sanitize.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("foveal needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(INSTALL) -e .
	@touch $@

# The fallback for machines with no compiler would hide a broken build.
.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	FOVEAL_REQUIRE_NATIVE=1 $(INSTALL) -e '.[dev]'
	@touch $@ .venv/installed
