PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint connectors

# For example: make run ARGS="--port 9000"
run: $(VENV)/installed
	$(BIN)/ekiden serve --prefill 1 --decode 1 $(ARGS)

# Tests of NIXL and Mooncake skip until `make connectors`. The slow ones need ARGS="-m slow".
test: $(VENV)/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

connectors: $(VENV)/installed-dev
	$(BIN)/pip install --quiet --editable '.[dev,nixl,mooncake]'

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Ekiden needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

# These packages are large, so only the modules that the tests import are compiled, and those once.
unexport PYTHONDONTWRITEBYTECODE
$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	@touch $@ $(VENV)/installed
