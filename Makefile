VENV ?= .venv
BIN := $(VENV)/bin
SETUP = @PYTHON="$(PYTHON)" sh scripts/setup.sh "$(VENV)"
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8

.PHONY: run test test-slow lint setup

run:
	$(SETUP)
	@$(BIN)/mlx-qnext chat $(MODEL)

test:
	$(SETUP) test
	$(PYTEST)

test-slow:
	$(SETUP) test,oracle
	@# Its other dependencies serve audio, training and its own server.
	$(BIN)/pip install -q --no-deps "mlx-vlm>=0.8.6"
	$(PYTEST) -m "oracle or hub or install or lengthy"

lint:
	$(SETUP) lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup:
	$(SETUP)
