PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
# The newest patch of each minor release of TRL, and then the other patches.
RELEASES := $(patsubst %,.stacks/releases/%/trl,$(shell cat requirements/trl-releases))
EARLIER_PATCHES := $(patsubst %,.stacks/releases/%/trl,$(shell cat requirements/trl-earlier-patches))
# Tests start processes of their own, and OpenMP threads that spin on a busy machine are 20 times slower.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
SLOW_TESTS := $(addprefix tests/,distributed kernels matrix sweep test_example.py test_gpu_check.py test_install.py)

.PHONY: example test test-slow lint setup gpu-check sweep matrix fingerprints evidence

example: .venv/.built  ## Train SmolLM2-135M on arithmetic
	$(BIN)/python examples/arithmetic.py

test: setup  ## Run all tests but the slow ones
	$(PYTEST) $(addprefix --ignore=,$(SLOW_TESTS))

test-slow: setup  ## Run the tests that start ranks, compile, install, or train a real model
	$(PYTEST) $(SLOW_TESTS)

matrix: setup .stacks/triton/.installed $(EARLIER_PATCHES)  ## Train every TRL release stock and patched, and write the table
	$(BIN)/python -m tests.matrix $(ONLY)

fingerprints: .venv/.built $(RELEASES) $(EARLIER_PATCHES)  ## Note the structure of every listed TRL release
	$(BIN)/python -m tests.matrix.fingerprints

sweep: .venv/.built  ## Check every causal language model in transformers, and write the table in docs/models.md
	$(BIN)/python -m tests.sweep

evidence: .venv/.built .stacks/trl-0.24/.installed  ## Rerun the training benchmarks, and draw the charts in docs/charts
	$(BIN)/python -m benchmarks.evidence $(if $(ROLLOUTS),--rollouts $(ROLLOUTS))

lint: .venv/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

# In an environment that already has requirements/dev.txt, with a CUDA build of torch. Needs no network.
# Without a toolkit it keeps the extension that is installed: PyPI's nvcc is out of reach offline.
gpu-check: GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:  ## Build, test and benchmark on this machine's GPU
	if command -v nvcc; then $(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --editable .; fi
	$(GPU_PYTHON) -m benchmarks.gpu_check $(GPU_CHECK_OPTIONS)

setup: .venv/.built .stacks/bitsandbytes/.installed .stacks/deepspeed/.installed .stacks/trl-0.24/.installed .stacks/trl-0.16/.installed $(RELEASES)

.venv/.installed: requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(PIP) --requirement $<
	touch $@

.venv/.built: .venv/.installed pyproject.toml CMakeLists.txt $(shell find csrc -type f -not -name "*.pyc")
	$(PIP) --editable .
	touch $@

# An older TRL with its libraries, DeepSpeed or bitsandbytes. Tests put the folder in front on PYTHONPATH.
.stacks/%/.installed: requirements/%.txt | .venv/.installed
	rm -rf $(@D)
	$(PIP) --no-deps --target $(@D) --requirement $<
	touch $@

# TRL alone, to go in front of one of the stacks above.
.stacks/releases/%/trl: | .venv/.installed
	$(PIP) --no-deps --no-compile --disable-pip-version-check --upgrade --target $(@D) trl==$*
