"""Variables that a layer holds of torch or TensorFlow itself, as a wrapped module does.

No scope of Keras reaches them. A probe gets stand-ins, so that their zeros hide nothing from it and
its updates do not last.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from keras_seqops import _backends
from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor


class Foreign(NamedTuple):
    """What a probe asks of a `keras.Variable`."""

    name: str
    path: str
    shape: tuple[int, ...]
    dtype: str
    trainable: bool


StandIn = Callable[[Foreign, Tensor], Tensor]


def _described(name: str, x: Any, trainable: bool) -> Foreign:
    return Foreign(name, name, tuple(x.shape), arrays.dtype(x), trainable)


@contextlib.contextmanager
def on_torch(layers: Sequence[keras.Layer], stand_in: StandIn) -> Iterator[None]:
    """Meanwhile each op of this thread gets the stand-ins."""
    if _backends.NAME != "torch":
        yield
        return
    import torch

    wrappers = [x for x in layers if isinstance(x, keras.layers.TorchModuleWrapper)]
    held = [
        (module, name, x)
        for module in [*layers, *(module for x in wrappers for module in x.module.modules())]
        for members in (torch.nn.Module.named_parameters, torch.nn.Module.named_buffers)
        for name, x in members(module, recurse=False)
    ]
    found = {
        id(x): stand_in(_described(name, x, isinstance(x, torch.nn.Parameter)), x).clone()
        for _, name, x in held
    }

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


def on_tensorflow(layer: keras.Layer, stand_in: StandIn) -> dict[str, Any]:
    """The stand-ins by attribute."""
    if _backends.NAME != "tensorflow":
        return {}
    import tensorflow as tf

    return {
        name: tf.Variable(stand_in(_described(name, x, x.trainable), x), trainable=False)
        for name, x in vars(layer).items()
        if isinstance(x, tf.Variable)
    }
