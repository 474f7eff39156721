PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: train test test-oldest lint gpu bench

# torch goes first, because DeepSpeed's set-up imports it. A GPU build brings the Triton that it was made for.
$(READY): requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint requirements.txt torch
	$(BIN)/python -c 'import triton' 2>/dev/null || $(BIN)/pip install --quiet triton==3.9.0
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

# One process for each GPU, or else two on the CPU.
train: $(READY)
	GLOO_SOCKET_IFNAME=lo $(BIN)/torchrun --standalone --local-addr 127.0.0.1 \
		--nproc-per-node $$($(BIN)/python -c 'import torch; print(torch.cuda.device_count() or 2)') \
		integrations/train_deepspeed.py $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

# The oldest versions lie in a folder of their own, in front of the others.
$(VENV)/oldest/.installed: requirements-oldest.txt $(READY)
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --target $(@D) --requirement $<
	touch $@

test-oldest: $(VENV)/oldest/.installed
	PYTHONPATH=$(abspath $(<D)) $(MAKE) test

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
