# Every target builds .venv first, if it is missing or out of date.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
TORCH = $(shell $(PYTHON) -I src/sglang_xpu/cli/_torch.py)
# PyTorch's default builds are CUDA's. They do for the simulator; an Intel GPU needs the XPU builds.
TORCH_INDEX = $(shell $(PYTHON) -I src/sglang_xpu/cli/_gpus.py && echo --index-url https://download.pytorch.org/whl/xpu)
# The tests compare SGLang's H3 with diffusers' own, which the release that SGLang pins does not have yet.
REFERENCE := diffusers==0.43.0
# It writes quantised checkpoints for the tests.
AUTO_ROUND := auto-round==0.16.1
# These want packages that SGLang lacks, or other versions, so each gets an environment of its own, on top of .venv.
PRODUCERS := gptqmodel==7.7.0 llmcompressor==0.15.0 nvidia-modelopt==0.47.0
# A file's tests share their engines, so they stay in one process. Each process needs about 3 GB.
PARALLEL := --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-full producers lint intel

demo: $(READY)
	$(BIN)/sglang-xpu demo

test: $(READY)
	$(BIN)/python -m pytest $(PARALLEL)

test-full: producers
	$(BIN)/python -m pytest $(PARALLEL) --full
	$(BIN)/python -m tools.faults
	$(BIN)/python -m tools.intel.execute --all

producers: .venv/producers/.ready .venv/producers/llama.cpp/.ready

.venv/producers/.ready: $(READY)
	$(BIN)/python -m tools.producers $(@D) $(PRODUCERS)
	touch $@

.venv/producers/llama.cpp/.ready: $(READY) tools/llama_cpp.py
	$(BIN)/python -m tools.llama_cpp $(@D)
	touch $@

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src

intel: $(READY)
	$(BIN)/python -m pytest tests/intel
	$(BIN)/python -m tools.intel
	$(BIN)/python -m tools.intel.execute
	$(BIN)/python -m tools.cost.gate
	$(BIN)/python -m tools.cost.record --check

$(READY): Makefile pyproject.toml src/sglang_xpu/cli/setup.py src/sglang_xpu/cli/_torch.py
	$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit("Python 3.11 to 3.13 is needed: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-warn-conflicts $(TORCH) $(TORCH_INDEX)
	$(BIN)/python -m pip install --no-warn-conflicts --editable '.[dev]'
	$(BIN)/sglang-xpu setup --diffusion
	$(BIN)/python -m pip install --no-deps $(REFERENCE)
	$(BIN)/python -m pip install --no-warn-conflicts $(AUTO_ROUND)
	touch $@
