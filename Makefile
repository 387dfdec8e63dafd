PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-unit lint docs accelerator-check

demo: $(VENV)/.demo
	$(BIN)/python -m surgery demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest

test-unit: $(VENV)/.dev
	$(BIN)/python -m pytest tests/unit

lint: $(VENV)/.dev docs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# It installs nothing, and uses the torch that $(PYTHON) has.
accelerator-check:
	@PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) benchmarks/check_accelerator.py $(ARGS)

# Installs the project with the extra that the stamp file is named after.
$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
