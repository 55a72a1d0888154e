# Each target sets up what it needs. KERAS_BACKEND picks the backend of the examples and benchmarks.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= tests/constraints.txt
export KERAS_BACKEND ?= tensorflow
export TF_CPP_MIN_LOG_LEVEL ?= 3
# The tests start many processes, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

PY = $(VENV)/bin/python
GPU_EXTRAS_tensorflow = $(VENV)/.has-tensorflow-cuda $(VENV)/.has-cuda
GPU_EXTRAS_torch = $(VENV)/.has-cuda
HAS_GPU = $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
BACKEND = $(VENV)/.has-$(KERAS_BACKEND) $(if $(HAS_GPU),$(GPU_EXTRAS_$(KERAS_BACKEND)))
# keras-hub needs an older Keras, and so an environment of its own.
IN_HUB_VENV = $(MAKE) VENV=.venv-keras-3.15 CONSTRAINTS=tests/constraints-keras-3.15.txt

.PHONY: demo stream embeddings fine-tune benchmark lint kernels
.PRECIOUS: $(VENV)/.has-%

# Or TensorFlow announces oneDNN at each import, whatever its log level.
demo: export TF_ENABLE_ONEDNN_OPTS = 0
demo: $(BACKEND) $(VENV)/.has-examples
	-$(PY) -m keras_seqops build $(if $(HAS_GPU),,--cpu)
	$(PY) examples/japanese_vowels.py

stream: $(VENV)/.has-tensorflow $(VENV)/.has-serving
	KERAS_BACKEND=tensorflow $(PY) examples/live_speakers.py

embeddings:
	$(IN_HUB_VENV) hub-example-sentence_embeddings

fine-tune:
	$(IN_HUB_VENV) hub-example-fine_tune

hub-example-%: $(BACKEND) $(VENV)/.has-hub
	$(PY) examples/$*.py

benchmark: $(BACKEND) $(VENV)/.has-benchmarks
	$(PY) -m keras_seqops build
	$(PY) -m benchmarks $(ARGS)

lint: $(VENV)/.has-lint
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

kernels: $(VENV)/.has-tensorflow+jax+torch+examples+test
	$(PY) -m keras_seqops build

include tests/targets.mk

$(PY):
	$(PYTHON) -m venv $(VENV)

# Installs the extras that its name joins with "+".
$(VENV)/.has-%: pyproject.toml $(CONSTRAINTS) | $(PY)
	$(PY) -m pip install -q --no-compile -c $(CONSTRAINTS) -e ".[$$(echo $* | tr + ,)]"
	touch $@
