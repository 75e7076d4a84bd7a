PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/installed

.PHONY: setup demo test lint parity requirements

setup: $(READY)

$(READY): pyproject.toml requirements.txt
	$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/rsic train --config=demo --workdir=runs/demo
	$(BIN)/rsic evaluate --workdir=runs/demo
	$(BIN)/rsic caption --model=runs/demo --attention=runs/demo/figures runs/demo/scenes/images/1199.png
	@echo "The demo's scenes and captions are generated, so its scores say nothing about real imagery."

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

parity: $(READY)
	$(BIN)/pip install --quiet --constraint requirements.txt --editable '.[parity]'
	$(BIN)/pytest -m parity

# Pins the dependencies in pyproject.toml for every platform and Python version. Requires uv.
requirements:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --no-annotate \
		--custom-compile-command 'make requirements' --quiet --output-file requirements.txt
