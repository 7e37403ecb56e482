PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint gpu

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: $(VENV)/.ready
	$(BIN)/sparsexpert demo --overwrite

test: $(VENV)/.ready
	$(BIN)/pytest -q -n 2

# The tests and the benchmark that need a GPU. They download nothing, and need a CUDA build of torch in $(VENV).
gpu: $(VENV)/.ready
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/pytest -q tests/gpu
	$(BIN)/python benchmarks/gpu.py

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The benchmarks' pruning peer, in an environment of its own.
.venv-peer:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet -c constraints.txt llmcompressor==0.14.0.1
