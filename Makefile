PYTHON ?= python3.15
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: train test lint gpu gpu-pack bench quality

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

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It installs nothing, so that it runs on an offline machine's own Python. See docs/gpu.md.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) python3)
gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

gpu-pack: $(READY)
	$(BIN)/python -m benchmarks.gpu.pack "$(DATA)"

bench: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.speed --peers
	$(BIN)/python -m benchmarks.speed.hosts
	$(BIN)/python -m benchmarks.speed.host_time
	$(BIN)/python -m benchmarks.speed.muon
	$(BIN)/python -m benchmarks.speed.report

# DATA is the folder of the files that docs/results.md lists.
quality: $(READY)
	for name in unseen hard convex ladder; do $(BIN)/python -m benchmarks.quality.$$name $(DATA) $(ARGS) || exit; done
	$(BIN)/python -m benchmarks.quality.health $(DATA)
