PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
VENV ?= .venv

BIN := $(VENV)/bin
NATIVE := $(shell find csrc -type f)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE)

.PHONY: serve test lint format bench

serve: $(VENV)/.installed
	$(BIN)/playhead serve $(MODEL) $(FLAGS)

test: lint
	$(BIN)/pytest -q

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

bench: $(VENV)/.installed
	$(BIN)/python benchmarks/ceilings.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed
