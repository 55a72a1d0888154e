"""What `python -m keras_seqops info` prints."""

from collections.abc import Iterator

from keras_seqops.kernels import _verdicts
from keras_seqops.kernels._cache import FRAMEWORKS, Manifest, Unavailable, installed_frameworks
from keras_seqops.kernels._library import Library, load
from keras_seqops.kernels._mode import current_mode
from keras_seqops.kernels._toolchain import find_cxx

_PLACES = {
    "tensorflow": "eager calls and Keras's fit, evaluate and predict, outside XLA",
    "torch": "eager calls, outside torch.compile",
    "jax": "attention and recurrent layers on one CPU device, outside exports",
}


def describe(manifest: Manifest) -> str:
    if not manifest.architectures:
        return f"CPU only ({manifest.cuda})"
    architectures = ", ".join(f"sm_{number}" for number in manifest.architectures)
    return f"CPU, and CUDA {manifest.cuda} for {architectures} with PTX for newer GPUs"


def gpu_problem(library: Library) -> str | None:
    """The driver may show a GPU that the framework cannot use."""
    if library.gpu_problem:
        return library.gpu_problem
    if library.framework == "tensorflow":
        import tensorflow as tf

        if not tf.config.list_physical_devices("GPU"):
            return "TensorFlow sees no GPU. Install the `tensorflow-cuda` extra."
        return None
    import torch

    if torch.version.hip or not torch.cuda.is_available():
        return f"torch {torch.__version__} sees no NVIDIA GPU. Install a build for CUDA."
    return None


def _gpu_state(library: Library) -> str:
    if problem := gpu_problem(library) or _verdicts.objection(library, insist=False):
        return problem
    gpus = _verdicts.models(library).values()
    names = ", ".join(gpu.name for gpu in gpus)
    if all(_verdicts.read(library, gpu) == "" for gpu in gpus):
        return f"ready; the kernels passed their check on {names}"
    return f"{names}, not checked yet; `auto` does that at first use"


def report() -> Iterator[str]:
    mode = current_mode()
    yield f"mode: {mode}"
    for framework in installed_frameworks():
        library = load(framework)
        if isinstance(library, Unavailable):
            yield f"{framework}: not available. {library}"
            continue
        yield f"{framework}: built for {describe(library.manifest)}"
        yield f"  library: {library.path}"
        if library.takes_cuda:
            yield f"  GPU: {_gpu_state(library)}"
    try:
        yield f"compiler: {' '.join(find_cxx())}"
    except Unavailable as problem:
        yield f"compiler: {problem}"
    yield f"in use: {_in_use(mode)}"


def _in_use(mode: str) -> str:
    try:
        import keras
    except ImportError as error:
        return f"nothing, because Keras does not import ({error}). Set KERAS_BACKEND."
    name = keras.config.backend()
    if name not in FRAMEWORKS:
        return f"the portable path, because the {name} backend takes no kernels"
    if mode == "off":
        return "the portable path, because the mode is 'off'"
    if isinstance(load(name), Unavailable):
        result = "nothing (ops raise)" if mode == "always" else "the portable path"
        if mode == "always" and name == "jax":
            result = "the portable path (attention and recurrent layers raise)"
        return f"{result}, because the {name} kernels are not available"
    also = ", and your own tf.function" if mode == "always" and name == "tensorflow" else ""
    return f"the {name} kernels, in {_PLACES[name]}{also}"
