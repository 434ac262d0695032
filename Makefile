PYTHON ?= python3
# The release that the project is tested with. `make test TORCH=torch` takes the newest.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test lint gpu-check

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
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

# mypy and import-linter need the folders laid out as one package, as an installation has them.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/site build/lib
	$(BIN)/pip install --quiet --no-deps --target build/site .
	cd build/site && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml --cache-dir ../mypy -p blockloom
	cd build/site && $(abspath $(BIN))/lint-imports --config ../../pyproject.toml --no-cache

gpu-check: install
	$(BIN)/pytest tests/gpu
	$(BIN)/python benchmarks/gpu_check.py
