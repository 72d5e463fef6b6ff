PYTHON ?= python3
BIN := .venv/bin
# Bytecode is written on first import, and kept, also in an image that has switched that off. Tests start hundreds of processes.
PIP := $(BIN)/python -m pip install --quiet --no-compile
export PYTHONDONTWRITEBYTECODE :=
# The newest patch of each minor release of TRL, and then the other patches.
RELEASES := $(patsubst %,.stacks/releases/%/trl,$(shell cat requirements/trl-releases))
EARLIER_PATCHES := $(patsubst %,.stacks/releases/%/trl,$(shell cat requirements/trl-earlier-patches))
# Tests start processes of their own, and OpenMP threads that spin on a busy machine are 20 times slower.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: example test test-slow lint setup gpu-check gpu-wheels torch-range torch-oldest torch-newest sweep matrix history fingerprints evidence

example: .venv/.built  ## Train SmolLM2-135M on arithmetic
	$(BIN)/python examples/arithmetic.py

test: setup  ## Test every feature on the newest TRL
	$(PYTEST) -m "not slow"

test-slow: setup  ## Run the tests that start ranks or other releases, compile, install, or train a real model
	$(PYTEST) -m slow

matrix: setup $(EARLIER_PATCHES)  ## Train every TRL release stock and patched, and write the table
	$(BIN)/python -m tests.matrix $(ONLY)

history: setup  ## Train each minor release of TRL, knowing only the fingerprints of those before it
	$(BIN)/python -m tests.matrix.history $(ONLY)

fingerprints: .venv/.built $(RELEASES) $(EARLIER_PATCHES)  ## Note the structure of every listed TRL release
	$(BIN)/python -m tests.matrix.fingerprints

sweep: .venv/.built  ## Check every model type in transformers and adapter in peft, and write the tables in docs/reference/models.md
	$(BIN)/python -m tests.sweep
	$(BIN)/python -m tests.sweep.adapters

evidence: .venv/.built .stacks/trl-0.24/.installed  ## Rerun the training benchmarks, and draw the charts in docs/charts
	$(BIN)/python -m benchmarks.evidence $(if $(ROLLOUTS),--rollouts $(ROLLOUTS))

lint: .venv/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

# In an environment with a CUDA build of torch, and requirements/dev.txt or the wheels of `gpu-wheels`. Needs no network.
# Without a toolkit it keeps the extension that is installed: PyPI's nvcc is out of reach offline.
gpu-check: GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check: OFFLINE_PIP = $(GPU_PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation
gpu-check: export CUDAARCHS ?= $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | head -n 1 | tr -d .)
gpu-check:  ## Build, test and benchmark on this machine's GPU. STEPS chooses among the steps
	$(if $(wildcard .wheels/*.whl),$(OFFLINE_PIP) .wheels/*.whl)
	if command -v nvcc; then $(OFFLINE_PIP) --editable .; fi
	$(GPU_PYTHON) -m benchmarks.gpu_check $(GPU_CHECK_OPTIONS) $(STEPS)

gpu-wheels: GPU_PYTHON_VERSION ?= 3.12
gpu-wheels:  ## Download into .wheels what a GPU machine without a network lacks
	rm -rf .wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(GPU_PYTHON_VERSION) \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 --dest .wheels --requirement requirements/offline-gpu.txt

torch-range: torch-oldest torch-newest  ## Build, train and run the tests of one process on the oldest torch that we serve, and on the newest

torch-oldest torch-newest: torch-%: .stacks/torch-%/.built setup
	.stacks/torch-$*/bin/python -c "import torch; print('torch', torch.__version__)"
	$(subst $(BIN),.stacks/torch-$*/bin,$(PYTEST)) $(addprefix --ignore=tests/,test_gpu_check.py distributed test_example.py test_install.py fusion kernels matrix sweep)
	$(subst $(BIN),.stacks/torch-$*/bin,$(PYTEST)) tests/kernels/test_triton.py

# A whole environment, of several gigabytes: PyPI's torch brings CUDA. A name's first pin wins. Delete it for a newer torch.
# Users of torch 2.5 have an older TRL, such as the tests' 0.24. So that the tests of 1.20 run there too, it is installed
# without its requirements, and that torch is given the one name that it misses.
.stacks/torch-%/.built: requirements/torch-%.txt requirements/dev.txt .venv/.built
	$(PYTHON) -m venv --clear $(@D)
	awk -F == '!seen[$$1]++ && $$1 != "trl"' $(filter %.txt,$^) > $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --no-compile --requirement $(@D)/requirements.txt
	$(@D)/bin/python -m pip install --quiet --no-deps $$(grep ^trl== requirements/dev.txt)
	$(if $(filter oldest,$*),echo 'from torch.distributed._composable.fsdp import FSDPModule' >> $$(echo $(@D)/lib/*/site-packages/torch/distributed/fsdp/__init__.py))
	$(@D)/bin/python -m pip install --quiet --editable .
	touch $@

setup: .venv/.built .stacks/bitsandbytes/.installed .stacks/deepspeed/.installed .stacks/triton/.installed .stacks/trl-0.24/.installed .stacks/trl-0.16/.installed \
	.stacks/transformers-5.0/.installed .stacks/transformers-5.12/.installed $(RELEASES)

.venv/.installed: requirements/dev.txt
	$(PYTHON) -m venv .venv
	$(PIP) --requirement $<
	touch $@

.venv/.built: .venv/.installed pyproject.toml CMakeLists.txt $(shell find csrc -type f -not -name "*.pyc")
	$(PIP) --editable .
	touch $@

# An older TRL or transformers with its libraries, DeepSpeed, Triton or bitsandbytes. Tests put the folder in front on PYTHONPATH.
.stacks/%/.installed: requirements/%.txt | .venv/.installed
	rm -rf $(@D)
	$(PIP) --no-deps --target $(@D) --requirement $<
	$(if $(filter transformers-%,$*),echo 'raise ImportError("too new for this transformers")' > $(@D)/kernels.py)
	touch $@

# TRL alone, to go in front of one of the stacks above.
.stacks/releases/%/trl: | .venv/.installed
	$(PIP) --no-deps --disable-pip-version-check --upgrade --target $(@D) trl==$*
