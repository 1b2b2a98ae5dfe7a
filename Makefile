# Each target sets up what it needs in .venv, and again whenever setup.cfg changes.
PYTHON ?= python3
BIN := .venv/bin

PYTEST := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist worksteal

.PHONY: quickstart test test-devices lint docs benchmark gpu-check

quickstart: .venv/installed-all
	$(BIN)/python examples/quickstart.py

test: .venv/installed-test
	$(PYTEST) $(ARGS)

test-devices: .venv/installed-test
	$(PYTEST) --simulate=cuda @tests/device/features.txt
	$(PYTEST) --simulate=mps @tests/device/features.txt @tests/device/cuda_only.txt

# It installs nothing, so that it runs offline with the torch that a machine has.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

lint: .venv/installed-all .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-docs
	$(BIN)/mkdocs build --strict

benchmark: .venv/peers/installed
	.venv/peers/bin/python benchmarks/speed.py $(ARGS)

# The peers get an environment of their own, since TensorFlow's presence changes Keras and TensorBoard.
.venv/peers/installed: setup.cfg benchmarks/requirements.txt
	$(PYTHON) -m venv .venv/peers
	.venv/peers/bin/pip install -e ".[all]" -r benchmarks/requirements.txt
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed-%: setup.cfg | $(BIN)/pip
	$(BIN)/pip install -e ".[$*]"
	touch $@
