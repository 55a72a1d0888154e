"""The `training` flag, which Keras hands down through a context that only a layer can see."""

import keras

from keras_seqops._backends import arrays
from keras_seqops._layout import Tensor


class _Reader(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__(name="training", autocast=False)
        self.built = True

    def call(self, inputs: Tensor, training: bool | None = None) -> list[Tensor]:
        return [] if training is None else [inputs] * (1 + bool(training))


_reader = _Reader()


def current_flag(**given: bool | None) -> bool | None:
    """What a layer called here would get. A flag that is given holds for later layers too."""
    return (None, False, True)[len(_reader(arrays.full((), 0, "float32"), **given))]


def as_option(training: bool | None) -> dict[str, bool]:
    """None is left out, so that a layer's own default holds."""
    return {} if training is None else {"training": training}
