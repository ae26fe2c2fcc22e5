# Every target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo notebooks docs test lint bench h100

demo: $(VENV)/has-demo
	$(BIN)/python docs/demo.py
	$(BIN)/python -m jaxnorm

notebooks: $(VENV)/has-lab
	$(BIN)/jupyter lab notebooks $(ARGS)

docs: $(VENV)/has-docs
	$(BIN)/sphinx-build --fail-on-warning --fresh-env --quiet --conf-dir docs . site/html
	@echo "Open site/html/index.html in a browser."

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -q $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-test
	$(BIN)/python -m bench $(ARGS)

# This compiles for an H100 without one. It installs JAX's CUDA packages, of about 5 GB, so give it its own VENV.
h100: $(VENV)/has-cuda
	$(BIN)/python -m bench.h100 $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
