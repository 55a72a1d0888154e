"""The diagonal of each sample."""

from typing import Any, Literal

from keras_seqops import ops
from keras_seqops._core import arguments
from keras_seqops._layout import Tensor
from keras_seqops.layers._base import OpLayer, mask_if_kept, register

DiagMode = Literal["auto", "embed", "extract"]


@register
class Diag(OpLayer):
    """Builds a matrix from each vector, or extracts a diagonal from each matrix.

    Args:
        k: The diagonal, counted up from the main one.
        mode: `"embed"` builds from the last axis and `"extract"` reads the last two. `"auto"`
            builds from (batch, n) and extracts from (batch, ..., h, w).

    Call arguments:
        inputs: A tensor with a batch axis.

    Returns:
        The matrices or diagonals. The Keras mask is kept if the axes that it covers are.

    Example:

    >>> import keras, numpy as np
    >>> from keras_seqops import layers
    >>> keras.ops.convert_to_numpy(layers.Diag()(np.array([[1, 2]]))).tolist()
    [[[1, 0], [0, 2]]]
    >>> keras.ops.convert_to_numpy(layers.Diag(k=1)(np.array([[[1, 2], [3, 4]]]))).tolist()
    [[2]]
    """

    _options = ("k", "mode")

    def __init__(self, k: int = 0, mode: DiagMode = "auto", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.k = arguments.read_shift("k", k)
        self.mode = arguments.read_choice("mode", mode, DiagMode)

    def _axes_read(self, x: Tensor) -> int:
        return 1 if self.mode == "embed" or (self.mode == "auto" and len(x.shape) <= 2) else 2

    def call(self, inputs: Any, mask: Any = None) -> Tensor:
        x = self._only(inputs)
        embeds = self._axes_read(x) == 1
        if len(x.shape) <= self._axes_read(x):
            expected = "(batch, ..., n)" if embeds else "(batch, ..., h, w)"
            raise ValueError(
                f"`inputs` must have shape {expected} for `mode` {self.mode!r}; "
                f"received {tuple(x.shape)}."
            )
        return ops.diag_embed(x, self.k) if embeds else ops.diag(x, self.k, -2, -1)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return mask_if_kept(previous_mask, len(inputs.shape) - self._axes_read(inputs))
