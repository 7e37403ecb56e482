PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CPU_INDEX ?= https://download.pytorch.org/whl/cpu
INSTALL := $(BIN)/python -m pip install -c constraints.txt

.PHONY: demo test test-all lint gpu

# On Linux, PyPI's torch brings CUDA. Without an NVIDIA GPU, take a build that pip has at hand, or else the CPU build.
$(VENV)/.ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' || \
		{ echo "$(PYTHON) is not Python 3.15 or later; name one, as in: make demo PYTHON=python3.15" >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		echo "No NVIDIA GPU was found, so torch needs no CUDA."; \
		$(INSTALL) --no-deps --no-index torch 2>/dev/null || \
		PIP_RETRIES=1 UV_HTTP_RETRIES=0 $(INSTALL) --no-deps --index-url $(CPU_INDEX) torch || \
		echo "The CPU build of torch could not be fetched; taking the default build, with several GB of CUDA."; \
	fi
	$(INSTALL) -e ".[dev]"
	touch $@

demo: $(VENV)/.ready
	$(BIN)/sparsexpert demo --overwrite
	$(BIN)/sparsexpert generate sparsexpert-demo --max-new-tokens 64 --prompt "What does the yield statement do in Python?"

test: $(VENV)/.ready
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-all: $(VENV)/.ready
	$(BIN)/pytest -q -n 2 --dist worksteal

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

# The benchmarks' peers, each in an environment of its own.
# Current releases of llm-compressor have no SparseGPT, and this one has no torch for Python 3.15.
.venv-peer:
	python3.14 -m venv $@
	$@/bin/python -m pip install --quiet llmcompressor==0.14.0.1

.venv-gptq:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet llmcompressor==0.16.0

.venv-autoround:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet -c constraints.txt auto-round==0.17.0
