PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: test lint gpu bench

# torch goes first, because DeepSpeed's set-up imports it. A GPU build brings the Triton that it was made for.
$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint requirements.txt torch
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install --quiet triton==3.9.0
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: $(READY)
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.speed.hosts
	$(BIN)/python -m benchmarks.speed.report
