# Each target sets up what it needs. KERAS_BACKEND picks the backend of demo and benchmark.
PYTHON ?= python3
VENV ?= .venv
export KERAS_BACKEND ?= tensorflow
export TF_CPP_MIN_LOG_LEVEL ?= 2

PY = $(VENV)/bin/python
CONSTRAINTS ?= tests/constraints.txt
PYTEST = $(PY) -m pytest -q -p no:cacheprovider
# Backend and kernel mode, the longest first, since two run at a time.
RUNS ?= jax-off torch-off torch-always tensorflow-always tensorflow-off
EVERYTHING = $(addprefix $(VENV)/.has-,tensorflow jax torch examples test)

.PHONY: demo test test-slow test-install test-oldest test-keras-3.15 test-numpy test-cuda-build \
	test-gpu benchmark lint kernels
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-$(KERAS_BACKEND) $(VENV)/.has-examples
	-$(PY) -m keras_seqops build
	$(PY) examples/japanese_vowels.py

test: kernels
	$(MAKE) -j2 --output-sync --no-print-directory $(addprefix pytest-,$(RUNS))

# Exports, many devices, and the example's accuracy.
test-slow:
	$(MAKE) test RUNS="tensorflow-always jax-off torch-always" ARGS="-m slow"

test-install: $(VENV)/.has-torch $(VENV)/.has-test
	KERAS_BACKEND=torch KERAS_SEQOPS_KERNELS=off $(PYTEST) -m install tests/deployment/test_install.py

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=tests/constraints-oldest.txt

test-keras-3.15:
	$(MAKE) test VENV=.venv-keras-3.15 CONSTRAINTS=tests/constraints-keras-3.15.txt

test-numpy: $(EVERYTHING) pytest-numpy-off

# Fails, where `kernels` would go on without CUDA, unless nvcc builds the op and TensorFlow loads it.
test-cuda-build: $(EVERYTHING) $(VENV)/.has-cuda
	$(PY) -m keras_seqops build --arch 75
	$(MAKE) pytest-tensorflow-always ARGS="tests/kernels/test_tensorflow.py -k cuda_build"

# Needs a GPU, a torch built for it, and compute-sanitizer from the CUDA toolkit.
test-gpu: kernels
	$(PY) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(MAKE) pytest-torch-always ARGS="tests/kernels -m 'large or not large'"
	for tool in memcheck racecheck; do \
		KERAS_BACKEND=torch KERAS_SEQOPS_KERNELS=always PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
		compute-sanitizer --tool $$tool --error-exitcode 1 $(PYTEST) tests/kernels/test_parity.py \
		|| exit; done

benchmark: $(VENV)/.has-$(KERAS_BACKEND) $(VENV)/.has-benchmarks
	$(PY) -m keras_seqops build
	$(PY) -m benchmarks $(ARGS)

lint: $(VENV)/.has-lint
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

kernels: $(EVERYTHING)
	$(PY) -m keras_seqops build

# Two runs share the cores, where OpenMP's spinning would slow both.
pytest-%: export OMP_WAIT_POLICY = passive
pytest-%:
	KERAS_BACKEND=$(word 1,$(subst -, ,$*)) KERAS_SEQOPS_KERNELS=$(word 2,$(subst -, ,$*)) $(PYTEST) $(ARGS)

$(PY):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml $(CONSTRAINTS) | $(PY)
	$(PY) -m pip install -q -c $(CONSTRAINTS) -e ".[$*]"
	touch $@
