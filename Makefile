# Each target sets up what it needs, in a virtual environment of its own.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
VLLM_VENV ?= .venv-vllm

.PHONY: demo test test-all test-vllm lint lit clean

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py
	$(BIN)/python examples/decoder_layer.py

test: lint lit
	$(BIN)/pytest -n auto --dist loadfile -q -m "not slow and not hub"

# Adds the full-size shapes, the downloaded models, and every execution test on every simulated chip.
test-all: lint lit
	$(BIN)/pytest -n auto -q --all-chips

# Generates with real vLLM on the CPU, with the plugin and without. It downloads SmolLM2-135M.
test-vllm: $(VLLM_VENV)/.installed
	$(VLLM_VENV)/bin/pytest -q test/vllm_plugin

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy -p norm_mlir

lit: $(INSTALLED)
	$(BIN)/lit -sv test

clean:
	rm -rf build dist *.egg-info .mypy_cache .pytest_cache .ruff_cache

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(VLLM_VENV)/.installed: pyproject.toml $(wildcard test/vllm_plugin/*.txt)
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_VENV)/bin/pip install --quiet --editable . --requirement test/vllm_plugin/requirements.txt
	$(VLLM_VENV)/bin/pip install --quiet --no-deps --editable test/vllm_plugin/rig \
		--requirement test/vllm_plugin/requirements-alone.txt
	touch $@
