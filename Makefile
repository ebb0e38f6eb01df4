# Needs Python 3.11 or newer and a C++ compiler. Everything else goes into .venv, as each target needs it.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet
NATIVE := $(shell find native -type f \( -name '*.cpp' -o -name '*.h' -o -name '*.inl' \))
BUILT := $(VENV)/leanlstm.built

.PHONY: demo test lint bench build clean
.NOTPARALLEL: # two pips must not write to one environment at once

demo: $(BUILT)
	$(BIN)/leanlstm demo

test: $(BUILT) $(VENV)/test.installed
	$(BIN)/python -m pytest

lint: $(BUILT) $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

bench: $(BUILT) $(VENV)/benchmarks.installed
	$(BIN)/python benchmarks/shapes.py

build: $(BUILT)

clean:
	rm -rf $(VENV) build dist

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "leanlstm needs Python 3.11 or newer: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV) || { rm -f $@; exit 1; }

$(VENV)/%.installed: requirements/%.txt requirements/demo.txt | $(BIN)/python
	$(PIP) -r $<
	@touch $@

# An editable install, so only a change to the native code needs a new build. Folders are listed to notice deletions.
$(BUILT): $(VENV)/demo.installed pyproject.toml CMakeLists.txt $(shell find native)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --no-deps --config-settings build-dir=build/editable --editable .
	@touch $@
