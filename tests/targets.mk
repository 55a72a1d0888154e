# The test targets of the Makefile. docs/architecture.md says what each covers.
.PHONY: test test-long test-hub hub-packages test-cuda-build test-install test-oldest test-keras-3.15 test-gpu

PYTEST = $(PY) -m pytest -q -p no:cacheprovider
# Two runs share the cores, where OpenMP's spinning would slow both.
TWO_AT_A_TIME = OMP_WAIT_POLICY=passive $(MAKE) -j2 --output-sync --no-print-directory
KERNELS = KERAS_SEQOPS_KERNELS=always
PORTABLE = KERAS_SEQOPS_KERNELS=off
X64 = KERAS_X64_MODE=explicit_x64
PRETEND_CUDA = -p tests.devices.pretend_cuda
WITH_SLOW = -m 'not large and not install'

# The runs, from the longest. ARGS goes to pytest.
RUNS = run-jax run-tensorflow run-torch run-tensorflow-portable run-torch-portable
run-jax:
	KERAS_BACKEND=jax $(PORTABLE) $(PYTEST) $(ARGS)
run-tensorflow:
	KERAS_BACKEND=tensorflow $(KERNELS) $(PYTEST) $(ARGS)
run-torch:
	KERAS_BACKEND=torch $(KERNELS) $(PYTEST) --cases all $(ARGS)
run-tensorflow-portable:
	KERAS_BACKEND=tensorflow $(PORTABLE) $(X64) $(PYTEST) $(ARGS)
run-torch-portable:
	KERAS_BACKEND=torch $(PORTABLE) $(X64) $(PYTEST) $(ARGS)
run-pretend-cuda:
	$(PYTEST) $(PRETEND_CUDA) tests/devices tests/ops tests/layers tests/loading tests/models tests/streaming
run-numpy:
	KERAS_BACKEND=numpy $(PORTABLE) $(X64) $(PYTEST) --cases all
run-x64:
	KERAS_BACKEND=jax $(PORTABLE) $(X64) $(PYTEST) -m x64
	KERAS_BACKEND=tensorflow $(KERNELS) $(X64) $(PYTEST) -m x64
	KERAS_BACKEND=torch $(KERNELS) $(X64) $(PYTEST) -m 'x64 and not slow' --cases all
run-large:
	KERAS_BACKEND=torch $(KERNELS) $(X64) $(PYTEST) -m large tests/kernels
run-hub-pretend-cuda:
	$(PYTEST) $(PRETEND_CUDA) tests/models/test_keras_hub.py
run-hub-%:
	KERAS_BACKEND=$* $(PORTABLE) $(PYTEST) $(WITH_SLOW) $(if $(filter torch,$*),--cases all) $(ARGS) tests/models/test_keras_hub.py

test: kernels
	$(TWO_AT_A_TIME) $(RUNS) ARGS="--cases one"

test-long: kernels
	$(TWO_AT_A_TIME) test-hub $(RUNS) run-pretend-cuda run-numpy run-x64 run-large ARGS="$(WITH_SLOW) $(ARGS)"

test-hub:
	$(MAKE) hub-packages
	$(IN_HUB_VENV) -j1 run-hub-torch run-hub-pretend-cuda run-hub-jax run-hub-tensorflow

hub-packages:
	$(IN_HUB_VENV) .venv-keras-3.15/.has-tensorflow+jax+torch+hub+test

# Fails, where `kernels` would go on without CUDA, unless nvcc builds the op and TensorFlow loads it.
test-cuda-build: $(VENV)/.has-cuda kernels
	$(PY) -m keras_seqops build --arch 75
	$(MAKE) run-tensorflow ARGS="tests/kernels $(WITH_SLOW) -k cuda_build"

test-install: $(VENV)/.has-torch+test
	KERAS_BACKEND=torch $(PORTABLE) $(PYTEST) -m install tests/deployment/test_install.py

test-oldest:
	$(MAKE) test VENV=.venv-oldest CONSTRAINTS=tests/constraints-oldest.txt

test-keras-3.15:
	$(IN_HUB_VENV) test

# It installs nothing, and so takes the Python of the system if there is no environment yet.
test-gpu:
	$(or $(wildcard $(PY)),$(PYTHON)) -m tests.devices.report $(ARGS)
