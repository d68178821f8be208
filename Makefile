# Python 3.12 gets the newest JAX, so it is preferred. Choose another with `make PYTHON=...`.
PYTHON ?= $(shell for python in python3.12 $(HOME)/.pyenv/versions/3.12*/bin/python python3.11 python3; do \
	$$python -c "import venv" 2>/dev/null && { echo $$python; break; }; done)
VENV ?= .venv
OUT ?= out/quickstart
BIN = $(VENV)/bin

.PHONY: quickstart test lint pins
quickstart: $(VENV)/installed
	$(BIN)/scaling sweep quickstart --out "$(OUT)"

test: $(VENV)/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/installed: setup.cfg pins.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint pins.txt --editable ".[dev]"
	touch $@

# Needs uv. Run the tests on Python 3.11 and 3.12 before committing new pins.
pins:
	uv pip compile setup.cfg --extra dev --universal --python-version 3.11 --upgrade --no-annotate --no-header --output-file pins.txt
