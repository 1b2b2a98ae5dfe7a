# Each target sets up what it needs in .venv, and again whenever setup.cfg changes.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: quickstart test lint benchmark

quickstart: .venv/installed-all
	$(BIN)/python examples/quickstart.py

test: .venv/installed-test
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto $(ARGS)

lint: .venv/installed-all .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy torchfit

benchmark: .venv/installed-all
	$(BIN)/python benchmarks/speed.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -e ".[$*]"
	touch $@
