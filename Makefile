PYTHON ?= python3
# The release that the project is tested with. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# Many tests start Python, and without bytecode each would parse the whole package again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

NEWEST ?= .venv-newest

.PHONY: install demo test test-slow test-exhaustive test-newest lint gpu-check

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

install: $(VENV)/.installed

demo: install
	$(BIN)/blockloom inspect examples/hybrid.yaml
	$(BIN)/blockloom bench examples/hybrid.yaml

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m "slow and not exhaustive"

# What CI has no time for; README.md lists it. Run it when you change those parts, and before a release.
test-exhaustive: install
	$(PYTEST) -m exhaustive

# What `pip install .` gives a user, with the newest torch, under the tests of compiling, replay and torch's private parts.
test-newest:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade torch pytest pytest-xdist ".[testing]"
	$(NEWEST)/bin/pytest --numprocesses 2 --dist loadgroup -o pythonpath=tests/support \
	    tests/blocks/test_torch_internals.py tests/compile/test_replay.py tests/engine/test_compiled.py::TestOneMixture \
	    tests/engine/test_machines.py -k "not four_graphs and not verify_drafts"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p blockloom
	$(BIN)/lint-imports --no-cache

# It installs nothing. It takes the project's environment if there is one, and else that of PYTHON.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(PARTS)
