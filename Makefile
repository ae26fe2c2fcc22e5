# Every target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/has-demo
	$(BIN)/python docs/demo.py
	$(BIN)/python -m jaxnorm

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 -q $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-test
	$(BIN)/python -m bench $(ARGS)

ON_GPU = $(BIN)/python -m pytest -q tests/test_conformance.py tests/test_hard_numbers.py tests/test_fusion.py \
	tests/test_masks.py tests/test_transformations.py tests/test_repeatable.py

gpu-check: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu-check: $(VENV)/has-test $(VENV)/has-cuda $(VENV)/has-torch
	$(BIN)/python -c "import jax; print(jax.devices('gpu'))"
	$(ON_GPU)
	compute-sanitizer --tool memcheck --error-exitcode 1 $(ON_GPU) -k gpu
	compute-sanitizer --tool racecheck --error-exitcode 1 $(ON_GPU) -k gpu
	$(BIN)/python -m bench --suites norms pytorch models --out docs/results/gpu

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
