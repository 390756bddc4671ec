VENV ?= .venv
BIN := $(VENV)/bin
SETUP = @PYTHON="$(PYTHON)" sh scripts/setup.sh "$(VENV)"
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 8
# The tests that lean most on other libraries.
USES_LIBRARIES = tests/checkpoint/test_hub.py tests/conversion/test_hub.py tests/util tests/media \
	tests/server/protocols tests/server/test_handler.py tests/cli/test_serve.py \
	tests/cli/test_repl.py tests/cli/test_commands.py tests/text/test_tokenizer.py \
	tests/text/test_token_cache.py tests/engine/test_constraints.py \
	tests/checkpoint/test_mlx_lm_fallback.py tests/cli/test_help.py tests/cli/test_models.py \
	tests/cli/test_files.py tests/cli/test_markdown.py tests/engine/test_disk_format.py \
	tests/engine/test_python_types.py

.PHONY: run test test-slow test-oldest lint setup

run:
	$(SETUP)
	@echo "The command is $(BIN)/mlx-qnext. \`uv tool install .\` or \`pipx install .\` puts it on your PATH." >&2
	@$(BIN)/mlx-qnext chat $(MODEL)

test:
	$(SETUP) test
	$(PYTEST)

test-slow:
	$(SETUP) test,oracle
	@# Its other dependencies serve audio, training and its own server.
	$(BIN)/pip install -q --no-deps "mlx-vlm>=0.8.6"
	$(PYTEST) -m "oracle or hub or install or lengthy"

test-oldest:
	@PYTHON="$(PYTHON)" sh scripts/setup.sh "$(VENV)/oldest" test oldest
	$(VENV)/oldest/bin/pytest -q -n auto --maxprocesses 8 -m "not oracle and not hub" $(USES_LIBRARIES)

lint:
	$(SETUP) lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup:
	$(SETUP)
