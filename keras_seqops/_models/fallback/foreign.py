"""State that a layer keeps in torch or TensorFlow itself, where no scope of Keras reaches."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from keras_seqops import _backends


def is_variable(x: Any) -> bool:
    """One of TensorFlow's."""
    return hasattr(type(x), "read_value")


def copy_of(variable: Any) -> Any:
    import tensorflow as tf

    with tf.init_scope():
        return tf.Variable(variable, trainable=False)


@contextlib.contextmanager
def on_copied_buffers(layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Meanwhile this thread works on copies of the buffers of torch's modules."""
    if _backends.NAME != "torch":
        yield
        return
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
