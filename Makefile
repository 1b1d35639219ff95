BIN := .venv/bin
PYTEST := tests/isolated.sh $(BIN)/python -m pytest

.PHONY: install install-dev demo test slow-test cluster-test lint

install:
	@cluster/install.sh

install-dev:
	@cluster/install.sh dev

demo: install
	$(BIN)/python tune/sweep.py --dataset demo

test: install-dev
	$(PYTEST) --numprocesses 2 --dist loadfile

slow-test: install-dev
	$(BIN)/hf download HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include 'model.safetensors'
	$(PYTEST) -m slow

cluster-test: install-dev
	$(PYTEST) -m cluster --capture=no tests/deployment

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
