PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard csrc/*)

.PHONY: demo test

# make demo, or make demo DATA=my/photos. The shell reads DATA from the environment, so any path is safe.
demo: .venv/installed
	@$(BIN)/foveal demo $${DATA:+"$$DATA"}

# Test files run side by side, on a thread each. The kernels' tests ask for more threads themselves.
test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("foveal needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install -e .
	@touch $@

# The fallback for machines with no compiler would hide a broken build.
.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/pip
	FOVEAL_REQUIRE_NATIVE=1 $(BIN)/pip install -e '.[dev]'
	@touch $@ .venv/installed
