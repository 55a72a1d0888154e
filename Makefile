# Each target sets up what it needs. KERAS_BACKEND picks the backend of demo and benchmark.
PYTHON ?= python3
VENV ?= .venv
export KERAS_BACKEND ?= tensorflow
export TF_CPP_MIN_LOG_LEVEL ?= 2
# The tests start many processes, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

PY = $(VENV)/bin/python
COMMA = ,
CONSTRAINTS ?= tests/constraints.txt
PYTEST = $(PY) -m pytest -q -p no:cacheprovider
# Backend, kernel mode and precision. The longest come first, since two run at a time.
RUNS ?= jax-off-default tensorflow-always-default tensorflow-off-x64 torch-always-default torch-off-x64
OTHER_PRECISION = $(subst -was,-x64,$(subst -x64,-default,$(subst -default,-was,$(RUNS))))
TWO_AT_A_TIME = -j2 --output-sync --no-print-directory
HAS_GPU = $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# The extras that let a backend use the GPU and build the CUDA kernels.
FOR_GPU_tensorflow = $(VENV)/.has-tensorflow-cuda $(VENV)/.has-cuda
FOR_GPU_torch = $(VENV)/.has-cuda
ACTIVE_BACKEND = $(VENV)/.has-$(KERAS_BACKEND) $(if $(HAS_GPU),$(FOR_GPU_$(KERAS_BACKEND)))
EVERYTHING = $(VENV)/.has-tensorflow+jax+torch+examples+test
# keras-hub's release does not import on Keras 3.16.
WITH_HUB = VENV=.venv-keras-3.15 CONSTRAINTS=tests/constraints-keras-3.15.txt
HUB_BACKENDS ?= torch jax tensorflow

.PHONY: demo stream embeddings fine-tune test test-long test-large test-install test-oldest test-keras-3.15 \
	test-slow test-precision test-numpy test-hub test-cuda-build test-gpu test-ci benchmark lint kernels hub
.PRECIOUS: $(VENV)/.has-%

demo: $(ACTIVE_BACKEND) $(VENV)/.has-examples
	-$(PY) -m keras_seqops build
	$(PY) examples/japanese_vowels.py

stream: $(VENV)/.has-tensorflow $(VENV)/.has-serving
	KERAS_BACKEND=tensorflow $(PY) examples/live_speakers.py

embeddings:
	$(MAKE) $(WITH_HUB) $(addprefix .venv-keras-3.15/.has-,$(KERAS_BACKEND) hub)
	.venv-keras-3.15/bin/python examples/sentence_embeddings.py

fine-tune:
	$(MAKE) $(WITH_HUB) $(addprefix .venv-keras-3.15/.has-,$(KERAS_BACKEND) hub)
	.venv-keras-3.15/bin/python examples/fine_tune.py

# All cases with torch's kernels. The other runs compile a lot, and take a share of each test's.
EVERY ?= $(if $(filter torch-always-% numpy-%,$*),1,$(if $(filter jax-%,$*),12,5))
test: kernels
	$(MAKE) $(TWO_AT_A_TIME) $(RUNS:%=pytest-%)

# What `test` leaves out, at the other precision, and the checks that need one run only.
REST = $(OTHER_PRECISION:%=rest-%)
test-long: kernels
	$(MAKE) $(TWO_AT_A_TIME) $(REST) full-numpy-off-x64 test-large

# `lint`, `test-cuda-build`, `test`, `test-long` and torch's `test-hub`, so that neither core waits.
test-ci: $(EVERYTHING)+cuda+lint
	touch $(EVERYTHING) $(VENV)/.has-cuda $(VENV)/.has-lint
	$(MAKE) $(TWO_AT_A_TIME) test-cuda-build lint hub full-numpy-off-x64 HUB_BACKENDS=torch
	$(MAKE) $(TWO_AT_A_TIME) $(REST) test-hub $(RUNS:%=pytest-%) test-large HUB_BACKENDS=torch

# Builds, other processes, torch.compile, exports and the examples' accuracy.
test-slow: kernels
	$(MAKE) $(TWO_AT_A_TIME) $(OTHER_PRECISION:%=slow-%)

# All quick cases in every run, at the other precision.
test-precision: kernels
	$(MAKE) $(TWO_AT_A_TIME) $(OTHER_PRECISION:%=full-%)

test-numpy: $(EVERYTHING) pytest-numpy-off-x64

# Needs about 10 GB of memory.
test-large:
	$(MAKE) pytest-torch-always-x64 ARGS="-m large tests/kernels"

test-install: $(VENV)/.has-torch $(VENV)/.has-test
	KERAS_BACKEND=torch KERAS_SEQOPS_KERNELS=off $(PYTEST) -m install tests/deployment/test_install.py

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=tests/constraints-oldest.txt

test-keras-3.15:
	$(MAKE) test $(WITH_HUB)

# Downloads three small pretrained models.
test-hub:
	$(MAKE) hub
	$(MAKE) $(WITH_HUB) $(HUB_BACKENDS:%=pytest-%-off-default) EVERY=1 ARGS="-m '' tests/models/test_keras_hub.py"

# Fails, where `kernels` would go on without CUDA, unless nvcc builds the op and TensorFlow loads it.
test-cuda-build: $(EVERYTHING) $(VENV)/.has-cuda
	$(PY) -m keras_seqops build --arch 75
	$(MAKE) pytest-tensorflow-always-x64 EVERY=1 ARGS="tests/kernels -m '' -k cuda_build"

# Needs a GPU, a torch built for it, and compute-sanitizer from the CUDA toolkit.
test-gpu: $(FOR_GPU_tensorflow) kernels
	$(PY) -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(PY) -c "import tensorflow as tf; assert tf.config.list_physical_devices('GPU'), 'TensorFlow sees no GPU'"
	$(PY) -m keras_seqops check
	$(MAKE) pytest-torch-always-x64 ARGS="tests/kernels -m 'not slow'"
	$(MAKE) pytest-tensorflow-always-x64 EVERY=1 ARGS="tests/kernels/test_parity.py tests/ops/test_against_reference.py"
	for backend in torch tensorflow; do for tool in memcheck racecheck; do \
		KERAS_BACKEND=$$backend KERAS_SEQOPS_KERNELS=always KERAS_X64_MODE=explicit_x64 \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 TF_GPU_ALLOCATOR=cuda_malloc \
		compute-sanitizer --tool $$tool --error-exitcode 1 $(PYTEST) tests/kernels/test_parity.py \
		|| exit; done; done

benchmark: $(ACTIVE_BACKEND) $(VENV)/.has-benchmarks
	$(PY) -m keras_seqops build
	$(PY) -m benchmarks $(ARGS)

lint: $(VENV)/.has-lint
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

kernels: $(EVERYTHING)
	$(PY) -m keras_seqops build

hub:
	$(MAKE) -j1 $(WITH_HUB) $(HUB_BACKENDS:%=.venv-keras-3.15/.has-%+hub+test)

# Two runs share the cores, where OpenMP's spinning would slow both.
pytest-%: export OMP_WAIT_POLICY = passive
pytest-%:
	KERAS_BACKEND=$(word 1,$(subst -, ,$*)) KERAS_SEQOPS_KERNELS=$(word 2,$(subst -, ,$*)) \
		$(if $(findstring -x64,$*),KERAS_X64_MODE=explicit_x64) $(PYTEST) --every $(EVERY) $(ARGS)

# The two that compile most take every twelfth case of a test, and the others without kernels every third.
THIN ?= $(if $(filter jax-% tensorflow-always-%,$*),12,$(if $(findstring -off-,$*),3,1))
rest-%:
	$(MAKE) pytest-$* ARGS="--rest --thin $(THIN) -m 'not large and not install'"

full-%:
	$(MAKE) pytest-$* EVERY=1

slow-%:
	$(MAKE) pytest-$* EVERY=1 ARGS="-m slow"

$(PY):
	$(PYTHON) -m venv $(VENV)

# Installs the extras that its name joins with "+". Python compiles the few modules that are imported.
$(VENV)/.has-%: pyproject.toml $(CONSTRAINTS) | $(PY)
	$(PY) -m pip install -q --no-compile -c $(CONSTRAINTS) -e ".[$(subst +,$(COMMA),$*)]"
	touch $@
