"""State that a layer keeps in torch or TensorFlow itself, where no scope of Keras reaches."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_seqops import _backends
from keras_seqops._models.fallback import hooks
from keras_seqops._models.graph.overrides import class_behind, fixed, overridden


def on_copies(layers: Sequence[keras.Layer]) -> contextlib.AbstractContextManager[None]:
    """Meanwhile this thread works on copies of it."""
    if _backends.NAME == "torch":
        return _on_torch(layers)
    return _on_tensorflow(layers) if _backends.NAME == "tensorflow" else contextlib.nullcontext()


@contextlib.contextmanager
def _on_torch(layers: Sequence[keras.Layer]) -> Iterator[None]:
    import torch

    wrappers = [x for x in layers if isinstance(x, keras.layers.TorchModuleWrapper)]
    held = [
        (module, name, x)
        for module in [*layers, *(module for x in wrappers for module in x.module.modules())]
        for name, x in torch.nn.Module.named_buffers(module, recurse=False)
    ]
    found = {id(x): x.clone() for _, _, x in held}

    def replaced(x: Any) -> Any:
        return type(x)(map(replaced, x)) if type(x) in (list, tuple) else found.get(id(x), x)

    class Replacing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            return op(*replaced(args), **{name: replaced(x) for name, x in (kwargs or {}).items()})

    try:
        with Replacing() if found else contextlib.nullcontext():
            yield
    finally:
        for module, name, x in held:
            if getattr(module, name) is not x:  # as after `self.count += 1`
                setattr(module, name, x)


def _on_tensorflow(layers: Sequence[keras.Layer]) -> contextlib.AbstractContextManager[None]:
    import tensorflow as tf

    def own(layer: keras.Layer) -> dict[str, Any]:
        return {name: x for name, x in vars(layer).items() if isinstance(x, tf.Variable)}

    def handle(layer: keras.Layer, _: Any, args: Any, kwargs: Any) -> Any:
        copies = {name: fixed(tf.Variable(x, trainable=False)) for name, x in own(layer).items()}
        return class_behind(type(layer)).call(overridden(layer, **copies), *args, **kwargs)

    return hooks.handled(list(filter(own, layers)), handle, "weights")
