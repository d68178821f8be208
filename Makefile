# Choose another with `make PYTHON=...`.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
OUT ?= out/quickstart
BIN = $(VENV)/bin

.PHONY: quickstart test lint pins
quickstart: $(VENV)/installed
	$(BIN)/scaling sweep quickstart --out "$(OUT)"

test: $(VENV)/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: setup.cfg pins.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint pins.txt --editable ".[dev]"
	touch $@

# Needs uv. Run the tests before committing new pins.
pins:
	uv pip compile setup.cfg --extra dev --universal --python-version $(shell cat .python-version) --upgrade --no-annotate --no-header --output-file pins.txt
