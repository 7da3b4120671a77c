VENV ?= .venv
# cuda where an NVIDIA GPU answers, else cpu.
EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRA)
UV := $(VENV)/bootstrap/bin/uv
# Without bytecode, every start of a server is slow.
INSTALL := $(UV) pip install --python $(BIN)/python --compile-bytecode
# The tests judge a small fp32 model, which is served on the CPU. See gpu-check.
PYTEST := CUDA_VISIBLE_DEVICES= $(BIN)/python -m pytest
# What fits in a minute: the core, the frontend, the launcher, the seams and the planted races.
QUICK := tests/core tests/engine/frontend tests/engine/launch tests/races/test_faults.py \
	$(patsubst %,tests/engine/test_%.py,admission door fences invariants metrics seams) \
	tests/test_layout.py tests/test_public.py

.PHONY: install demo test test-quick test-all lint soak gpu-check race

install: $(INSTALLED)

$(UV):
	python3 -m pip install --quiet --target $(VENV)/bootstrap uv

$(INSTALLED): pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing $(VENV)
	$(INSTALL) --editable '.[$(EXTRA),dev]'
	$(INSTALL) --no-deps sglang==1.0.1
	touch $@

demo: install
	$(BIN)/sglang-gdn-cache demo

test: install
	$(PYTEST)

test-quick: install
	$(PYTEST) -m 'not (live or slow or heavy)' $(QUICK)

test-all: install
	$(PYTEST) -m ''

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

soak: install
	$(BIN)/python benchmarks/soak.py

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py

race: install
	$(BIN)/python benchmarks/race.py
